// Sparse latent attention for rows of 512 + 64 columns, on Hopper's wide instructions. A block takes 64 heads of one
// token through one split of its selected rows, 64 rows at a time. The build defines FP8, as for attention.cu.
//
// Its three warpgroups each have a job. The loader lays out a tile of rows in bf16. The scorer takes the tile's softmax
// and sums the left half of its values, and the follower sums the right half. The halves are filled and freed apart.

#include "common.cuh"
#include "softmax.cuh"
#include "warpgroup.cuh"

constexpr int ROWS = 64, HEADS = 64, UNITS = 72;  // a unit is 8 values, and a row has 72
constexpr int PANEL = 64 * 8;                     // in units. The left half has 4 panels; the right has the tail too
constexpr int ROW_BYTES = FP8 ? 656 : 16 * UNITS;
constexpr int RIGHTS = FP8 ? 1 : 2;  // FP8 rows wait in the room of the second right half
constexpr float SLACK = 8.f;         // log2 of how far a score may pass the peak before the sums are scaled down

enum Signal { SHARES_READY = 1, SHARES_TAKEN, QUERIES_READY, FILLED, FREED = FILLED + 4 };

struct Shared {
  uint4 queries[9 * PANEL], left[2][4 * PANEL], right[RIGHTS][5 * PANEL], shares[4][WARPGROUP];
  float2 factors[WARPGROUP];
#if FP8
  uint4 stored[ROWS][ROW_BYTES / 16];
  Arrival arrivals[4];
#endif
  DEVICE uint4* keys(int tile, int half) { return half ? right[tile % RIGHTS] : left[tile % 2]; }
};

DEVICE int depth(int half) { return half ? RIGHTS : 2; }
DEVICE int of_half(Signal first, int tile, int half) { return first + tile % depth(half) * 2 + half; }
DEVICE u32 place(u32 line, u32 unit) { return unit / 8 * PANEL + line * 8 + (unit ^ line) % 8; }

// A slot of -1 gives a row of zeros. Unselected rows are never read, so whatever they hold cannot reach a result.
struct Split {
  const u8* cache;
  const int* slots;
  int count, tiles;
  DEVICE int slot(int pick) const { return pick < count ? __ldcg(slots + pick) : -1; }
  DEVICE const uint4* row(int slot) const { return (const uint4*)(cache + (i64)max(slot, 0) * ROW_BYTES); }
};

DEVICE void claim(int tile, int half) {
  if (tile >= depth(half)) meet(of_half(FREED, tile, half));
}

DEVICE void hand_over(int tile, int half) {
  publish();
  notify(of_half(FILLED, tile, half));
}

DEVICE void release(const Split& split, int tile, int half) {
  if (tile + depth(half) < split.tiles) notify(of_half(FREED, tile, half));
}

#if FP8
DEVICE uint4 widened(uint2 codes, float scale) {
  const uint2 a = dequantize(codes.x, scale), b = dequantize(codes.y, scale);
  return make_uint4(a.x, a.y, b.x, b.y);
}

// A warp has the copy engine fetch its 16 rows. Eight lanes then share a row, and a thread has a `part` of four.
DEVICE void load(Shared& s, const Split& split, u32 thread) {
  const u32 lane = thread % 32, own = thread / 32 * 16 + lane % 16, line = thread / 8 * 4, part = thread % 8;
  Arrival& arrival = s.arrivals[thread / 32];
  const auto fetch = [&](int slot) {
    const int count = __popc(__ballot_sync(~0u, slot >= 0) & 0xffff);
    if (lane == 0) expect(arrival, count * ROW_BYTES);
    if (slot < 0)
      for (int unit = lane / 16; unit < ROW_BYTES / 16; unit += 2) s.stored[own][unit] = make_uint4(0, 0, 0, 0);
    __syncwarp();
    if (slot >= 0 && lane < 16) start_bulk_copy(s.stored[own], split.row(slot), ROW_BYTES, arrival);
  };
  int slot = split.slot(own);
  if (lane == 0) prepare(arrival);
  fetch(slot);
  for (int tile = 0; tile < split.tiles; tile++) {
    slot = split.slot((tile + 1) * ROWS + own);
    wait_for(arrival, tile);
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
          start_copy_if(slots[r] >= 0, s.keys(tile, half) + place(line + r, part) + i * PANEL,
                        split.row(slots[r]) + part + 32 * half + 8 * i);
    }
    finish_copies();
    hand_over(tile, 0), hand_over(tile, 1);
  }
}
#endif

// A thread holds sums of two heads, and `factors` has one for each.
DEVICE void scale_sums(float (&sums)[128], float2 factors) {
#pragma unroll
  for (int i = 0; i < 128; i++) sums[i] *= i % 4 < 2 ? factors.x : factors.y;
}

DEVICE void add_values(float (&sums)[128], float2 fade, const uint4 (&shares)[4], const uint4* panels) {
  if (__ballot_sync(~0u, fade.x != 1.f || fade.y != 1.f)) scale_sums(sums, fade);
  const u32 values = describe(panels);
  begin_products();
#pragma unroll
  for (int step = 0; step < 4; step++) multiply_panels(sums, shares[step], values + 16 * 8 * step);
  commit_products();
}

DEVICE void add_scores(float (&scores)[32], Shared& s, int tile, int half) {
  meet(of_half(FILLED, tile, half));
  const u32 queries = describe(s.queries + 4 * half * PANEL), keys = describe(s.keys(tile, half));
  begin_products();
#pragma unroll
  for (int step = 0; step < 16 + 4 * half; step++) {
    const int at = step / 4 * PANEL + step % 4 * 2;
    multiply_lines(scores, queries + at, keys + at, half || step);
  }
  commit_products();
}

// One head's running softmax. Its scores are at `first` and `first` + 1 of every four.
struct Softmax {
  float peak, mass;

  DEVICE Softmax(const void* sinks, int head) { start_softmax(peak, mass, sinks, head); }

  // Turns scores into shares, and returns what the earlier sums must be multiplied by.
  DEVICE float add(float (&scores)[32], int first) {
    float highest = MINUS_INFINITY;
#pragma unroll
    for (int i = first; i < 32; i += 4) highest = fmaxf(highest, fmaxf(scores[i], scores[i + 1]));
    highest = max_over<4>(highest);
    const float higher = highest > peak + SLACK ? highest : peak, fade = power_of_two(peak - higher);
    peak = higher, mass *= fade;
#pragma unroll
    for (int i = 0; i < 16; i++) {
      float& score = scores[i / 2 * 4 + first + i % 2];
      mass += score = power_of_two(score - peak);
    }
    return fade;
  }
};

// Returns log2 of the two heads' sums of shares, and leaves their inverses in `factors`.
DEVICE float2 score(Shared& s, const Split& split, float scale, Softmax upper, Softmax lower, float (&sums)[128], int thread) {
  int slots[2] = {split.slot(thread % 32), split.slot(32 + thread % 32)};
  float scores[32];
  add_scores(scores, s, 0, 0);
  add_scores(scores, s, 0, 1);
  finish_products<0>(scores);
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
    const float2 fade = make_float2(upper.add(scores, 0), lower.add(scores, 2));
    uint4 shares[4];
#pragma unroll
    for (int i = 0; i < 4; i++) s.shares[i][thread] = shares[i] = packed(scores + 8 * i);
    s.factors[thread] = fade;
    notify(SHARES_READY);
    if (tile + 1 < split.tiles) {  // ptxas overlaps products only if they begin and end in one branch
      add_values(sums, fade, shares, s.keys(tile, 0));
      add_scores(scores, s, tile + 1, 0);
      finish_products<1>(sums);
      release(split, tile, 0);
      add_scores(scores, s, tile + 1, 1);
      finish_products<0>(scores);
    } else {
      add_values(sums, fade, shares, s.keys(tile, 0));
      finish_products<0>(sums);
    }
    meet(SHARES_TAKEN);
  }
  const float2 mass = make_float2(sum_over<4>(upper.mass), sum_over<4>(lower.mass));
  s.factors[thread] = make_float2(1.f / fmaxf(mass.x, 1e-30f), 1.f / fmaxf(mass.y, 1e-30f));
  notify(SHARES_READY);
  return make_float2(upper.peak + log2f(mass.x), lower.peak + log2f(mass.y));
}

DEVICE void follow(Shared& s, const Split& split, float (&sums)[128], int thread) {
  for (int tile = 0; tile < split.tiles; tile++) {
    meet(SHARES_READY);
    const uint4 shares[4] = {s.shares[0][thread], s.shares[1][thread], s.shares[2][thread], s.shares[3][thread]};
    const float2 fade = s.factors[thread];
    notify(SHARES_TAKEN);
    add_values(sums, fade, shares, s.keys(tile, 1));
    finish_products<0>(sums);
    release(split, tile, 1);
  }
  meet(SHARES_READY);
}

// A warp's 16 heads pass through where the queries were, and leave in whole rows. `out` is its first head's.
DEVICE void store(Shared& s, float (&sums)[128], uint4* out, i64 head_stride, int heads) {
  const int lane = threadIdx.x % 32;
  const auto rows = (uint4(*)[33])s.queries + threadIdx.x / 32 * 16;
  scale_sums(sums, s.factors[threadIdx.x % WARPGROUP]);
#pragma unroll
  for (int i = 0; i < 128; i += 2) ((u32*)&rows[lane / 4 + i % 4 * 4][i / 4])[lane % 4] = to_bf16(sums[i], sums[i + 1]);
  __syncwarp();
#pragma unroll
  for (int head = 0; head < 16; head++) {
    const uint4 values = rows[head][lane];
    if (head < heads) out[head * head_stride + lane] = values;
  }
}

// The results are those of attention.cu, but a split is a run of `per_split` picks.
extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) attend(
    const uint4* q, const u8* cache, const int* slots, const void* sinks, uint4* out, float* logsums,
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
      const uint4* source = q + (token * heads + min(first_head + head, heads - 1)) * UNITS + part;
#pragma unroll
      for (int i = 0; i < 9; i++) start_copy(s.queries + place(head, part) + i * PANEL, source + 8 * i);
    }
    finish_copies();
    publish();
    meet(QUERIES_READY);
  };
  const int warp_head = first_head + thread / 32 * 16;
  const auto result = [&](int head) { return (token * heads + head) * gridDim.y + blockIdx.y; };
  wait_for_inputs();

  if (job == 0) {
    take_registers<208>();
    load_queries();
    float sums[128] = {};
    const auto softmax = [&](int offset) { return Softmax(sinks, min(warp_head + thread % 32 / 4 + offset, heads - 1)); };
    const float2 logs = score(s, split, scale, softmax(0), softmax(8), sums, thread);
    if (const int head = warp_head + thread % 32 / 4 + thread % 2 * 8; thread % 4 < 2 && head < heads)
      logsums[result(head)] = thread % 2 ? logs.y : logs.x;
    store(s, sums, out + result(warp_head) * 64, gridDim.y * 64, heads - warp_head);
  } else if (job == 1) {
    take_registers<176>();
    load_queries();
    float sums[128] = {};
    follow(s, split, sums, thread);
    store(s, sums, out + result(warp_head) * 64 + 32, gridDim.y * 64, heads - warp_head);
  } else {
    spare_registers<120>();
    load(s, split, thread);
  }
}
