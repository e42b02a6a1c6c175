// Sparse latent attention on wgmma. A block takes 64 heads of one
// token through one split of its selected rows, 64 rows at a time. The build defines RANK, TAIL and FP8, for latent.cuh.
// Below rank 512, zeros stand for the missing columns.
//
// Its three warpgroups each have a job. The loader lays out a tile of rows in bf16. The scorer takes the tile's softmax
// and sums the left half of its values, and the follower sums the right half. The halves are filled and freed apart.

#include "common.cuh"
#include "softmax.cuh"
#include "warpgroup.cuh"
#include "latent.cuh"

constexpr int ROWS = 64, HEADS = 64, UNITS = RANK / 8;  // a unit is 8 values. A row has 8 more for RoPE
constexpr int PANEL = 64 * 8;                     // in units. The left half has 4 panels; the right has the tail too
constexpr int RIGHTS = FP8 ? 1 : 2;  // FP8 rows wait in the room of the second right half
constexpr float SLACK = 8.f;         // log2 of how far a score may pass the running maximum before the sums are scaled down

enum Signal { QUERIES_READY = 1, FILLED, FREED = FILLED + 4 };

struct Shared {
  uint4 queries[9 * PANEL], left[2][4 * PANEL], right[RIGHTS][5 * PANEL], probs[4][WARPGROUP];
  float2 factors[WARPGROUP];
#if FP8
  uint4 stored[ROWS][41];
  Mbarrier mbarriers[4];
#endif
  Mbarrier probs_ready, probs_taken;  // a phase for each tile. Unlike bar.arrive, these are followed by racecheck
  DEVICE uint4* keys(int tile, int half) { return half ? right[tile % RIGHTS] : left[tile % 2]; }
};

DEVICE int depth(int half) { return half ? RIGHTS : 2; }
DEVICE int of_half(Signal first, int tile, int half) { return first + tile % depth(half) * 2 + half; }
DEVICE u32 place(u32 line, u32 unit) { return unit / 8 * PANEL + line * 8 + (unit ^ line) % 8; }

// Of the 9 panels: whether one has values, and the unit of a row at which they start.
DEVICE bool is_stored(int panel) { return panel < RANK / 64 || panel == 8; }
DEVICE int first_unit(int panel) { return panel < RANK / 64 ? 8 * panel : UNITS; }

// A slot of -1 gives a row of zeros. Unselected rows are never read, so whatever they hold cannot reach a result.
struct Split {
  const u8* cache;
  const int* slots;
  int count, tiles;
  DEVICE int slot(int pick) const { return pick < count ? __ldcg(slots + pick) : -1; }
  DEVICE const uint4* row(int slot) const { return (const uint4*)(cache + (i64)max(slot, 0) * ROW_BYTES); }
};

DEVICE void claim(int tile, int half) {
  if (tile >= depth(half)) bar_sync(of_half(FREED, tile, half));
}

DEVICE void hand_over(int tile, int half) {
  fence_proxy_async();
  bar_arrive(of_half(FILLED, tile, half));
}

DEVICE void release(const Split& split, int tile, int half) {
  if (tile + depth(half) < split.tiles) bar_arrive(of_half(FREED, tile, half));
}

#if FP8
DEVICE uint4 widened(uint2 codes, float scale) {
  const uint2 a = dequantize(codes.x, scale), b = dequantize(codes.y, scale);
  return make_uint4(a.x, a.y, b.x, b.y);
}

// A warp fetches its 16 rows. Eight lanes then share a row, and a thread has a `part` of four.
DEVICE void load(Shared& s, const Split& split, u32 thread) {
  const u32 lane = thread % 32, own = thread / 32 * 16 + lane % 16, line = thread / 8 * 4, part = thread % 8;
  Mbarrier& mbarrier = s.mbarriers[thread / 32];
  const auto clear = [&] {
    for (int unit = lane / 16; unit < 41; unit += 2) s.stored[own][unit] = make_uint4(0, 0, 0, 0);
  };
  const auto fetch = [&](int slot) {
    const int count = __popc(__ballot_sync(~0u, slot >= 0) & 0xffff);
    __syncwarp();  // the other lanes have read what is overwritten
    if (slot < 0) clear();
    fetch_rows<16>(s.stored + thread / 32 * 16, split.cache, slot, count, mbarrier, lane);
  };
  int slot = split.slot(own);
  if (lane == 0) mbarrier_init(mbarrier);
  if (RANK < 512) clear();
  __syncwarp();
  fetch(slot);
  for (int tile = 0; tile < split.tiles; tile++) {
    slot = split.slot((tile + 1) * ROWS + own);
    mbarrier_wait(mbarrier, tile);
    uint2 codes[4][4];
    float4 scales[4];
    uint4 right[4][5];
    const auto read = [&](int half) {
#pragma unroll
      for (int i = 0; i < 16; i++) codes[i / 4][i % 4] = ((const uint2*)s.stored[line + i / 4])[32 * half + i % 4 * 8 + part];
    };
#pragma unroll
    for (int r = 0; r < 4; r++) scales[r] = *(const float4*)&s.stored[line + r][32];
    read(0);
    claim(tile, 0);
#pragma unroll
    for (int r = 0; r < 4; r++)
#pragma unroll
      for (int i = 0; i < 4; i++)
        (s.keys(tile, 0) + place(line + r, part))[i * PANEL] = widened(codes[r][i], i < 2 ? scales[r].x : scales[r].y);
    read(1);
#pragma unroll
    for (int r = 0; r < 4; r++) right[r][4] = s.stored[line + r][33 + part];
    hand_over(tile, 0);
    if (tile + 1 < split.tiles) fetch(slot);
    // The scorer needs the right half soon after it is freed, so only its stores wait for that. The wait is a loop
    // because ptxas moves the arithmetic below a plain one.
#pragma unroll
    for (int r = 0; r < 4; r++)
#pragma unroll
      for (int i = 0; i < 4; i++) right[r][i] = widened(codes[r][i], i < 2 ? scales[r].z : scales[r].w);
#pragma unroll
    for (int i = 0; i < 64; i++) pin((&right[i / 16][i / 4 % 4].x)[i % 4]);
    u32 waits = tile > 0;
#pragma unroll 1
    for (pin(waits); waits; waits--) claim(tile, 1);
#pragma unroll
    for (int r = 0; r < 4; r++)
#pragma unroll
      for (int i = 0; i < 5; i++) (s.keys(tile, 1) + place(line + r, part))[i * PANEL] = right[r][i];
    hand_over(tile, 1);
  }
}
#else
// Eight lanes share a row, and a thread has a `part` of four.
DEVICE void load(Shared& s, const Split& split, u32 thread) {
  const u32 line = thread / 8 * 4, part = thread % 8;
  int slots[4], next[4];
#pragma unroll
  for (int r = 0; r < 4; r++) next[r] = split.slot(line + r);
  for (int tile = 0; tile < split.tiles; tile++) {
#pragma unroll
    for (int r = 0; r < 4; r++) slots[r] = next[r], next[r] = split.slot((tile + 1) * ROWS + line + r);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      claim(tile, half);
#pragma unroll
      for (int r = 0; r < 4; r++)
#pragma unroll
        for (int i = 0; i < 4 + half; i++)
          cp_async_or_zero(slots[r] >= 0 && is_stored(4 * half + i), s.keys(tile, half) + place(line + r, part) + i * PANEL,
                        split.row(slots[r]) + part + first_unit(4 * half + i));
    }
    cp_async_wait_all();
    hand_over(tile, 0), hand_over(tile, 1);
  }
}
#endif

// A thread holds sums of two heads, and `factors` has one for each.
DEVICE void scale_sums(float (&sums)[128], float2 factors) {
#pragma unroll
  for (int i = 0; i < 128; i++) sums[i] *= i % 4 < 2 ? factors.x : factors.y;
}

DEVICE void add_values(float (&sums)[128], float2 rescale, const uint4 (&probs)[4], const uint4* panels) {
  if (__ballot_sync(~0u, rescale.x != 1.f || rescale.y != 1.f)) scale_sums(sums, rescale);
  const u32 values = smem_descriptor(panels);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; step++) wgmma_rs(sums, probs[step], values + 16 * 8 * step);
  wgmma_commit();
}

DEVICE void add_scores(float (&scores)[32], Shared& s, int tile, int half) {
  bar_sync(of_half(FILLED, tile, half));
  const u32 queries = smem_descriptor(s.queries + 4 * half * PANEL), keys = smem_descriptor(s.keys(tile, half));
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 16 + 4 * half; step++) {
    const int at = step / 4 * PANEL + step % 4 * 2;
    wgmma_ss(scores, queries + at, keys + at, half || step);
  }
  wgmma_commit();
}

// One head's running softmax. Its scores are at `first` and `first` + 1 of every four.
struct Softmax {
  float row_max, row_sum;

  DEVICE Softmax(const void* sinks, int head) { start_softmax(row_max, row_sum, sinks, head); }

  // Turns scores into probabilities, and returns what the earlier sums must be multiplied by.
  DEVICE float add(float (&scores)[32], int first) {
    float highest = MINUS_INFINITY;
#pragma unroll
    for (int i = first; i < 32; i += 4) highest = fmaxf(highest, fmaxf(scores[i], scores[i + 1]));
    highest = max_over<4>(highest);
    const float higher = highest > row_max + SLACK ? highest : row_max, rescale = power_of_two(row_max - higher);
    row_max = higher, row_sum *= rescale;
#pragma unroll
    for (int i = 0; i < 16; i++) {
      float& score = scores[i / 2 * 4 + first + i % 2];
      row_sum += score = power_of_two(score - row_max);
    }
    return rescale;
  }
};

// Returns log2 of the two heads' softmax sums, and leaves their inverses in `factors`.
DEVICE float2 score(Shared& s, const Split& split, float scale, Softmax upper, Softmax lower, float (&sums)[128], int thread) {
  int slots[2] = {split.slot(thread % 32), split.slot(32 + thread % 32)};
  float scores[32];
  add_scores(scores, s, 0, 0);
  add_scores(scores, s, 0, 1);
  wgmma_wait<0>(scores);
  for (int tile = 0; tile < split.tiles; tile++) {
    const u32 hidden[2] = {__ballot_sync(~0u, slots[0] < 0), __ballot_sync(~0u, slots[1] < 0)};
#pragma unroll
    for (int i = 0; i < 2; i++) slots[i] = split.slot((tile + 1) * ROWS + 32 * i + thread % 32);
#pragma unroll
    for (int i = 0; i < 32; i++) scores[i] = logit(scores[i], scale);
    if (hidden[0] | hidden[1]) {
#pragma unroll
      for (int i = 0; i < 32; i++)
        if (hidden[i / 16] >> (i / 4 % 4 * 8 + thread % 4 * 2 + i % 2) & 1) scores[i] = MINUS_INFINITY;
    }
    const float2 rescale = make_float2(upper.add(scores, 0), lower.add(scores, 2));
    uint4 probs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) s.probs[i][thread] = probs[i] = packed(scores + 8 * i);
    s.factors[thread] = rescale;
    mbarrier_arrive(s.probs_ready);
    if (tile + 1 < split.tiles) {  // ptxas overlaps wgmmas only if they begin and end in one branch
      add_values(sums, rescale, probs, s.keys(tile, 0));
      add_scores(scores, s, tile + 1, 0);
      wgmma_wait<1>(sums);
      release(split, tile, 0);
      add_scores(scores, s, tile + 1, 1);
      wgmma_wait<0>(scores);
    } else {
      add_values(sums, rescale, probs, s.keys(tile, 0));
      wgmma_wait<0>(sums);
    }
    mbarrier_wait(s.probs_taken, tile);
  }
  const float2 row_sum = make_float2(sum_over<4>(upper.row_sum), sum_over<4>(lower.row_sum));
  s.factors[thread] = make_float2(1.f / fmaxf(row_sum.x, 1e-30f), 1.f / fmaxf(row_sum.y, 1e-30f));
  mbarrier_arrive(s.probs_ready);
  return make_float2(upper.row_max + log2f(row_sum.x), lower.row_max + log2f(row_sum.y));
}

DEVICE void follow(Shared& s, const Split& split, float (&sums)[128], int thread) {
  for (int tile = 0; tile < split.tiles; tile++) {
    mbarrier_wait(s.probs_ready, tile);
    const uint4 probs[4] = {s.probs[0][thread], s.probs[1][thread], s.probs[2][thread], s.probs[3][thread]};
    const float2 rescale = s.factors[thread];
    mbarrier_arrive(s.probs_taken);
    add_values(sums, rescale, probs, s.keys(tile, 1));
    wgmma_wait<0>(sums);
    release(split, tile, 1);
  }
  mbarrier_wait(s.probs_ready, split.tiles);
}

// A warp's 16 heads pass through where the queries were, and leave in whole rows. `out` is its first head's.
DEVICE void store(Shared& s, float (&sums)[128], uint4* out, i64 head_stride, int heads, int units) {
  const int lane = threadIdx.x % 32;
  const auto rows = (uint4(*)[33])s.queries + threadIdx.x / 32 * 16;
  scale_sums(sums, s.factors[threadIdx.x % WARPGROUP]);
#pragma unroll
  for (int i = 0; i < 128; i += 2) ((u32*)&rows[lane / 4 + i % 4 * 4][i / 4])[lane % 4] = to_bf16(sums[i], sums[i + 1]);
  __syncwarp();
#pragma unroll
  for (int head = 0; head < 16; head++) {
    const uint4 values = rows[head][lane];
    if (head < heads && lane < units) out[head * head_stride + lane] = values;
  }
}

// The results are those of attention.cu, but a split is a run of `per_split` picks.
extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) attend(
    const uint4* q, const u8* cache, const int* slots, const void* sinks, uint4* out, float* lse,
    int heads, int count, int per_split, float scale) {
  ALIGNED_SHARED(memory);
  Shared& s = *(Shared*)memory;
  const int job = __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0), thread = threadIdx.x % WARPGROUP;
  const int blocks = (heads + HEADS - 1) / HEADS, first_head = blockIdx.x % blocks * HEADS;
  const i64 token = blockIdx.x / blocks;
  const int start = blockIdx.y * per_split, own = min(count - start, per_split);
  const Split split = {cache, slots + token * count + start, own, (own + ROWS - 1) / ROWS};
  const auto load_queries = [&] {
#pragma unroll
    for (int round = 0; round < 2; round++) {
      const int head = threadIdx.x / 8 + 32 * round, part = threadIdx.x % 8;
      const uint4* source = q + (token * heads + min(first_head + head, heads - 1)) * (UNITS + 8) + part;
#pragma unroll
      for (int i = 0; i < 9; i++) cp_async_or_zero(is_stored(i), s.queries + place(head, part) + i * PANEL, source + first_unit(i));
    }
    cp_async_wait_all();
    fence_proxy_async();
    bar_sync(QUERIES_READY);
  };
  const int warp_head = first_head + thread / 32 * 16;
  const auto result = [&](int head) { return (token * heads + head) * gridDim.y + blockIdx.y; };
  if (threadIdx.x == 0) mbarrier_init(s.probs_ready, WARPGROUP), mbarrier_init(s.probs_taken, WARPGROUP);
  pdl_wait();

  if (job == 0) {
    setmaxnreg_inc<208>();
    load_queries();
    float sums[128] = {};
    const auto softmax = [&](int offset) { return Softmax(sinks, min(warp_head + thread % 32 / 4 + offset, heads - 1)); };
    const float2 logs = score(s, split, scale, softmax(0), softmax(8), sums, thread);
    if (const int head = warp_head + thread % 32 / 4 + thread % 2 * 8; thread % 4 < 2 && head < heads)
      lse[result(head)] = thread % 2 ? logs.y : logs.x;
    store(s, sums, out + result(warp_head) * UNITS, gridDim.y * UNITS, heads - warp_head, UNITS);
  } else if (job == 1) {
    setmaxnreg_inc<176>();
    load_queries();
    float sums[128] = {};
    follow(s, split, sums, thread);
    store(s, sums, out + result(warp_head) * UNITS + 32, gridDim.y * UNITS, heads - warp_head, UNITS - 32);
  } else {
    setmaxnreg_dec<120>();
    load(s, split, thread);
  }
}
