// Flash attention under the bit masks of pick_masks.cu, on keys and values that are expanded for each head. A block
// takes one head of 128 tokens of a run, KEYS (64 or 128) positions at a time, as far as the highest of their picks.
// The build also defines NOPE and VALUE, the widths of a head's own keys and values, TAIL (64 or 0), LONGEST, HELD (how many steps of 16
// query columns stay in registers) and HEAD_GROUP (how many heads run side by side, so that their keys stay in L2).
//
// Keys and values are stored as wgmma reads them: [panels of 64 columns, rows, 64], swizzled. So a tile's panel is
// one TMA copy. One warp loads, and two warpgroups take 64 tokens each. A tile's softmax overlaps the
// sum of the values before it.

#include "common.cuh"
#include "softmax.cuh"
#include "wgmma_tiles.cuh"
#include "ring.cuh"

constexpr int TOKENS = 128, STAGES = 2;
constexpr int PANEL = 64 * 8;  // in units of 8 values
constexpr int KEY_PANELS = (NOPE + TAIL) / 64, VALUE_PANELS = VALUE / 64, STEPS = 4 * KEY_PANELS;
constexpr float SLACK = 8.f;  // log2 of how far a score may pass the running maximum before the sums are scaled down

constexpr int QUERIES_READY = 1;  // a named barrier

struct Shared {
  uint4 queries[2][KEY_PANELS > VALUE_PANELS ? KEY_PANELS : VALUE_PANELS][PANEL];  // the results leave through here too
  uint4 keys[STAGES][KEY_PANELS][KEYS * 8];
  uint4 values[STAGES][KEYS / 64][VALUE_PANELS][PANEL];
  Ring<STAGES> key_ring, value_ring;
};

DEVICE u32 place(u32 line, u32 unit) { return unit / 8 * PANEL + line * 8 + (unit ^ line) % 8; }

// A block's tokens, and where their context starts among the expanded rows.
struct Tokens {
  int first, count, first_row;
};

// Tiles of tokens are numbered through the runs, whose bounds are those of `Runs` in runs.py.
DEVICE Tokens find_tokens(int tile, const int* token_bounds, const int* key_bounds, int runs) {
  for (int run = 0; run < runs; run++) {
    const int first = __ldcg(token_bounds + 2 * run + 1), count = __ldcg(token_bounds + 2 * run + 2) - first;
    if (count == 0) break;
    if (tile * TOKENS < count) return {first + tile * TOKENS, min(TOKENS, count - tile * TOKENS), __ldcg(key_bounds + 2 * run + 1)};
    tile -= (count + TOKENS - 1) / TOKENS;
  }
  return {};
}

// Each pointer is to the first row in the head's first panel. All heads share the `tails`.
DEVICE void load(Shared& s, const uint4* keys, const uint4* tails, const uint4* values, i64 panel_stride, int tiles) {
  for (int tile = 0; tile <= tiles; tile++) {
    if (tile < tiles) {
      Mbarrier& filled = s.key_ring.claim(tile);
      mbarrier_expect_tx(filled, sizeof(s.keys[0]));
#pragma unroll
      for (int i = 0; i < KEY_PANELS; i++)
        tma_load(s.keys[tile % STAGES][i], (i < NOPE / 64 ? keys + i * panel_stride : tails) + tile * KEYS * 8, KEYS * 128, filled);
    }
    if (const int behind = tile - 1; behind >= 0) {
      Mbarrier& filled = s.value_ring.claim(behind);
      mbarrier_expect_tx(filled, sizeof(s.values[0]));
#pragma unroll
      for (int half = 0; half < KEYS / 64; half++)
#pragma unroll
        for (int i = 0; i < VALUE_PANELS; i++)
          tma_load(s.values[behind % STAGES][half][i], values + i * panel_stride + behind * KEYS * 8 + half * PANEL, 64 * 128, filled);
    }
  }
}

// One token's running softmax. Its scores are at `first` and `first` + 1 of every four.
struct Softmax {
  const u32* mask;
  int last;  // the mask is written only as far as this position
  u32 bits = 0;
  float row_max = -1e38f, row_sum = 0.f;

  DEVICE void fetch_bits(int tile) { bits = tile * KEYS <= last ? __ldcg(mask + tile * KEYS / 128 * 4) : 0; }

  // Turns scores into probabilities, and returns what the earlier sums must be multiplied by.
  DEVICE float add(float (&scores)[KEYS / 2], int first, int tile, float gain) {
    const u32 picked = bits >> tile * KEYS % 128 / 4;
    fetch_bits(tile + 1);
    float highest = MINUS_INFINITY;
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) {
      float& score = scores[i / 2 * 4 + first + i % 2];
      score = picked & 1u << i ? score : MINUS_INFINITY;
      highest = fmaxf(highest, score);
    }
    highest = max_over<4>(highest) * gain;
    const float higher = highest > row_max + SLACK ? highest : row_max, rescale = power_of_two(row_max - higher);
    row_max = higher, row_sum *= rescale;
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) {
      float& score = scores[i / 2 * 4 + first + i % 2];
      row_sum += score = power_of_two(fmaf(score, gain, -row_max));
    }
    return rescale;
  }
};

DEVICE void scale_sums(float (&sums)[VALUE / 2], float upper, float lower) {
#pragma unroll
  for (int i = 0; i < VALUE / 2; i++) sums[i] *= i % 4 < 2 ? upper : lower;
}

// Leaves the normalised results of a warpgroup's tokens in `sums`.
DEVICE void attend_tokens(Shared& s, int group, Softmax upper, Softmax lower, int tiles, float gain, float (&sums)[VALUE / 2]) {
  const int lane = threadIdx.x % 32, line = threadIdx.x % WARPGROUP / 32 * 16 + lane % 16;
  uint4 held[HELD + 1], probs[KEYS / 16];
  float scores[KEYS / 2];
#pragma unroll
  for (int i = 0; i < HELD; i++) held[i] = ldmatrix((const u16*)(s.queries[group][0] + place(line, 2 * (STEPS - HELD + i) + lane / 16)));

  const auto add_scores = [&](u32 tile) {
    const u32 queries = smem_descriptor(s.queries[group]), keys = smem_descriptor(s.keys[tile % STAGES]);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const u32 own_keys = keys + step / 4 * KEYS * 8 + step % 4 * 2;
      if (step < STEPS - HELD) wgmma_ss(scores, queries + step / 4 * PANEL + step % 4 * 2, own_keys, step > 0);
      else wgmma_rs_lines(scores, held[step - (STEPS - HELD)], own_keys);
    }
    wgmma_commit();
  };
  const auto add_values = [&](u32 tile) {
    const u32 values = smem_descriptor(s.values[tile % STAGES]);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < KEYS / 16; step++) wgmma_rs(sums, probs[step], values + step / 4 * VALUE_PANELS * PANEL + step % 4 * 16 * 8);
    wgmma_commit();
  };
  const auto pack_probs = [&] {
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) probs[i] = packed(scores + 8 * i);
  };

  s.key_ring.wait(0);
  add_scores(0);
  wgmma_wait<0>(scores);
  s.key_ring.release(0);
  upper.add(scores, 0, 0, gain), lower.add(scores, 2, 0, gain);
  pack_probs();
  for (int tile = 1; tile < tiles; tile++) {
    s.key_ring.wait(tile), s.value_ring.wait(tile - 1);
    add_scores(tile);
    add_values(tile - 1);
    wgmma_wait<1>(scores);
    s.key_ring.release(tile);
    const float rescales[2] = {upper.add(scores, 0, tile, gain), lower.add(scores, 2, tile, gain)};
    wgmma_wait<0>(sums);
    s.value_ring.release(tile - 1);
    if (__ballot_sync(~0u, rescales[0] != 1.f || rescales[1] != 1.f)) scale_sums(sums, rescales[0], rescales[1]);
    pack_probs();
  }
  s.value_ring.wait(tiles - 1);
  add_values(tiles - 1);
  wgmma_wait<0>(sums);
  scale_sums(sums, 1.f / sum_over<4>(upper.row_sum), 1.f / sum_over<4>(lower.row_sum));
}

// A warp's 16 tokens pass through where its queries were, and leave in whole rows. `out` is the warpgroup's first token's.
DEVICE void store(uint4* panels, const float (&sums)[VALUE / 2], uint4* out, i64 token_stride, int count) {
  const int lane = threadIdx.x % 32, first_line = threadIdx.x % WARPGROUP / 32 * 16;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < VALUE / 2; i += 2)
    ((u32*)(panels + place(first_line + lane / 4 + i % 4 * 4, i / 4)))[lane % 4] = to_bf16(sums[i], sums[i + 1]);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 16 * VALUE / 8; i += 32) {
    const int line = first_line + (i + lane) / (VALUE / 8), unit = (i + lane) % (VALUE / 8);
    if (line < count) out[line * token_stride + unit] = panels[place(line, unit)];
  }
}

// A query's columns lie in two tensors. Their strides are in units.
struct Queries {
  const uint4* data;
  i64 token_stride, head_stride;
  DEVICE const uint4* row(i64 token, int head) const { return data + token * token_stride + head * head_stride; }
};

// `out` is [tokens, heads, VALUE]. Only the tokens of runs are written, and each of them has picked something.
extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) attend_masked(
    const uint4* q, i64 q_token_stride, i64 q_head_stride, const uint4* q_tail, i64 tail_token_stride, i64 tail_head_stride,
    const uint4* keys, const uint4* tails, const uint4* values, const u32* masks, const int* lasts,
    const int* token_bounds, const int* key_bounds, uint4* out, int runs, int rows, int heads, float scale) {
  ALIGNED_SHARED(memory);
  Shared& s = *(Shared*)memory;
  const int group = __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0), thread = threadIdx.x % WARPGROUP, lane = thread % 32;
  const int head = blockIdx.y * HEAD_GROUP + blockIdx.x % HEAD_GROUP;
  if (threadIdx.x == 0) s.key_ring.init(1), s.value_ring.init(1);
  __syncthreads();
  pdl_wait();

  // A run's last tokens see the most keys, so they start first.
  const Tokens tokens = find_tokens((gridDim.x - 1 - blockIdx.x) / HEAD_GROUP, token_bounds, key_bounds, runs);
  if (tokens.count == 0 || head >= heads) return;
  const auto token_at = [&](int i) { return (i64)tokens.first + min(i, tokens.count - 1); };
  u32 highest = 0;
#pragma unroll
  for (int i = 0; i < TOKENS; i += 32) highest = max(highest, (u32)__ldcg(lasts + token_at(i + lane)));
  const int tiles = __reduce_max_sync(~0u, highest) / KEYS + 1;

  if (group == 2) {
    setmaxnreg_dec<40>();
    const i64 panel = (i64)rows * 8, start = (i64)tokens.first_row * 8;
    if (thread == 0) load(s, keys + head * (NOPE / 64) * panel + start, tails + start, values + head * VALUE_PANELS * panel + start, panel, tiles);
  } else {
    setmaxnreg_inc<232>();
    const Queries fronts = {q, q_token_stride, q_head_stride}, backs = {q_tail, tail_token_stride, tail_head_stride};
#pragma unroll
    for (int line = thread / 8; line < 64; line += 16) {
      const i64 token = token_at(64 * group + line);
#pragma unroll
      for (int i = 0; i < KEY_PANELS; i++) {
        const uint4* source = i < NOPE / 64 ? fronts.row(token, head) + 8 * i : backs.row(token, head);
        cp_async(s.queries[group][i] + place(line, thread % 8), source + thread % 8);
      }
    }
    const auto softmax = [&](int offset) {
      const i64 token = token_at(64 * group + thread / 32 * 16 + lane / 4 + offset);
      Softmax own = {masks + token * (LONGEST / 32) + lane % 4, __ldcg(lasts + token)};
      own.fetch_bits(0);
      return own;
    };
    const Softmax upper = softmax(0), lower = softmax(8);
    cp_async_wait_all();
    fence_proxy_async();
    bar_sync(QUERIES_READY);

    float sums[VALUE / 2] = {};
    attend_tokens(s, group, upper, lower, tiles, scale * LOG2_E, sums);
    const i64 token_stride = heads * (VALUE / 8);
    store(s.queries[group][0], sums, out + (tokens.first + 64 * group) * token_stride + head * (VALUE / 8), token_stride, tokens.count - 64 * group);
  }
}
