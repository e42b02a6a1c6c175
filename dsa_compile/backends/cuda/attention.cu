// Sparse latent attention for rows of 512 + 64 columns. A block takes 16 * TILES heads of one token through one split
// of its selected rows, 64 rows at a time, so 16 heads are not padded to the 64 that Hopper's wide instructions need.
// The build defines TILES (1 or 2) and FP8 (1 for the fp8_latent layout, 0 for bf16 rows).

#include "common.cuh"

constexpr int THREADS = 256, ROWS = 64, HEADS = 16 * TILES, VALUE = 512, WIDTH = 576;
constexpr int PITCH = WIDTH + 8;  // the padding spreads rows over the banks
constexpr i64 ROW_BYTES = FP8 ? VALUE + 16 + 128 : 2 * WIDTH;
constexpr int TEAM = THREADS / HEADS, SHARE = ROWS / TEAM;  // threads in a head's softmax, and the scores of each

struct Shared {
  u16 keys[ROWS][PITCH], queries[HEADS][PITCH], shares[HEADS][ROWS + 8];
  float scores[HEADS][ROWS + 8], hidden[ROWS], factors[HEADS];
};

// A warp's 8 rows on their way from memory, while the tile before them is worked on.
struct Fetched {
  uint4 latent[8][FP8 ? 1 : 2], tail[2];
  float scales[8];
  int slot;
};

// Unselected rows are never read, so whatever they hold cannot reach a result.
DEVICE void fetch(Fetched& f, const u8* cache, int own_slot, int lane) {
  const uint4 zeros = make_uint4(0, 0, 0, 0);
  f.slot = own_slot;
#pragma unroll
  for (int r = 0; r < 8; r++) {
    const int slot = __shfl_sync(~0u, own_slot, r);
    const u8* row = cache + slot * ROW_BYTES;
#pragma unroll
    for (int part = 0; part < (FP8 ? 1 : 2); part++)
      f.latent[r][part] = slot >= 0 ? __ldcg((const uint4*)row + 32 * part + lane) : zeros;
    if (FP8) f.scales[r] = slot >= 0 ? __ldcg((const float*)(row + VALUE) + lane / 8) : 0.f;
  }
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int slot = __shfl_sync(~0u, own_slot, 4 * half + lane / 8);
    const u8* tail = cache + slot * ROW_BYTES + (FP8 ? VALUE + 16 : 2 * VALUE);
    f.tail[half] = slot >= 0 ? __ldcg((const uint4*)tail + lane % 8) : zeros;
  }
}

DEVICE void stage(const Fetched& f, Shared& s, int warp, int lane) {
#pragma unroll
  for (int r = 0; r < 8; r++) {
    uint4* row = (uint4*)s.keys[8 * warp + r];
#pragma unroll
    for (int part = 0; part < 2; part++) {
      if (FP8) {
        const int half = part ^ (lane >> 2 & 1);  // half of the lanes go in the other order, which avoids bank conflicts
        const uint4 codes = f.latent[r][0];
        const uint2 a = dequantize(half ? codes.z : codes.x, f.scales[r]), b = dequantize(half ? codes.w : codes.y, f.scales[r]);
        row[2 * lane + half] = make_uint4(a.x, a.y, b.x, b.y);
      } else {
        row[32 * part + lane] = f.latent[r][FP8 ? 0 : part];
      }
    }
  }
#pragma unroll
  for (int half = 0; half < 2; half++) ((uint4*)&s.keys[8 * warp + 4 * half + lane / 8][VALUE])[lane % 8] = f.tail[half];
  if (lane < 8) s.hidden[8 * warp + lane] = f.slot >= 0 ? 0.f : MINUS_INFINITY;
}

// `out` is [tokens, heads, splits, 512], each split normalised by itself; `logsums` holds log2 of their sums.
// `scale` includes log2(e).
extern "C" __global__ void __launch_bounds__(THREADS, TILES == 1 && FP8 ? 2 : 1) attend(
    const u16* q, const u8* cache, const int* slots, u16* out, float* logsums,
    int heads, int count, int per_split, float scale) {
  DYNAMIC_SHARED(memory);
  Shared& s = *(Shared*)memory;
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32, g = lane / 4, t = lane % 4;
  const int blocks = (heads + HEADS - 1) / HEADS, first_head = blockIdx.x % blocks * HEADS, split = blockIdx.y;
  const i64 token = blockIdx.x / blocks;
  const int start = split * per_split, end = min(count, start + per_split);
  const auto slot_at = [&](int first) {
    const int pick = first + 8 * warp + lane % 8;
    return pick < end ? __ldcg(slots + token * count + pick) : -1;
  };
  wait_for_inputs();

  const int first_slot = slot_at(start);
  int next_slot = slot_at(start + ROWS);
  for (int i = thread; i < HEADS * WIDTH / 8; i += THREADS) {
    const int head = i / (WIDTH / 8), column = i % (WIDTH / 8) * 8;
    const u16* source = q + (token * heads + min(first_head + head, heads - 1)) * WIDTH + column;
    start_copy(&s.queries[head][column], source);
  }
  Fetched fetched;
  fetch(fetched, cache, first_slot, lane);
  finish_copies();

  float total[TILES][8][4] = {}, peak = -1e38f, mass = 0.f;
  const int own_head = thread / TEAM, own_rows = thread % TEAM * SHARE;
  for (int first = start; first < end; first += ROWS) {
    stage(fetched, s, warp, lane);
    if (first + ROWS < end) fetch(fetched, cache, next_slot, lane);
    next_slot = slot_at(first + 2 * ROWS);
    __syncthreads();

    // Scores: a warp takes 16 heads and 8 * TILES rows.
    const int tile = warp % TILES, rows = warp / TILES * 8 * TILES;
    float dots[TILES][2][4] = {};
#pragma unroll 6
    for (int column = 0; column < WIDTH; column += 32) {
      const u16* queries = &s.queries[16 * tile + lane % 16][column + lane / 16 * 8];
      const uint4 a = load_matrices(queries), later = load_matrices(queries + 16);
#pragma unroll
      for (int n = 0; n < TILES; n++) {
        const uint4 b = load_matrices(&s.keys[rows + 8 * n + lane % 8][column + lane / 8 * 8]);
        mma_bf16(dots[n][0], a, b.x, b.y);
        mma_bf16(dots[n][1], later, b.z, b.w);  // a second chain hides the latency
      }
    }
#pragma unroll
    for (int n = 0; n < TILES; n++)
#pragma unroll
      for (int i = 0; i < 4; i += 2)
        *(float2*)&s.scores[16 * tile + g + 4 * i][rows + 8 * n + 2 * t] =
            make_float2(dots[n][0][i] + dots[n][1][i], dots[n][0][i + 1] + dots[n][1][i + 1]);
    __syncthreads();

    float scores[SHARE], higher = peak, sum = 0.f;
#pragma unroll
    for (int i = 0; i < SHARE; i++) {
      scores[i] = s.scores[own_head][own_rows + i] * scale + s.hidden[own_rows + i];
      higher = fmaxf(higher, scores[i]);
    }
    higher = max_over<TEAM>(higher);
#pragma unroll
    for (int i = 0; i < SHARE; i += 2) {
      const float a = exp2f(scores[i] - higher), b = exp2f(scores[i + 1] - higher);
      *(u32*)&s.shares[own_head][own_rows + i] = to_bf16(a, b);
      sum += a + b;
    }
    const float fade = exp2f(peak - higher);
    peak = higher, mass = mass * fade + sum;
    if (own_rows == 0) s.factors[own_head] = fade;
    __syncthreads();

    // Values: a warp takes every head and 64 columns.
#pragma unroll
    for (int m = 0; m < TILES; m++)
#pragma unroll
      for (int i = 0; i < 32; i++) total[m][i / 4][i % 4] *= s.factors[16 * m + g + i % 4 / 2 * 8];
#pragma unroll
    for (int row = 0; row < ROWS; row += 16) {
      uint4 a[TILES];
#pragma unroll
      for (int m = 0; m < TILES; m++) a[m] = load_matrices(&s.shares[16 * m + lane % 16][row + lane / 16 * 8]);
#pragma unroll
      for (int n = 0; n < 8; n += 2) {
        const uint4 b = load_transposed(&s.keys[row + lane % 16][64 * warp + 8 * n + lane / 16 * 8]);
#pragma unroll
        for (int m = 0; m < TILES; m++) mma_bf16(total[m][n], a[m], b.x, b.y), mma_bf16(total[m][n + 1], a[m], b.z, b.w);
      }
    }
    __syncthreads();
  }

  const auto place = [&](int head) { return (token * heads + first_head + head) * gridDim.y + split; };
  mass = sum_over<TEAM>(mass);
  if (own_rows == 0) {
    s.factors[own_head] = 1.f / fmaxf(mass, 1e-30f);
    if (first_head + own_head < heads) logsums[place(own_head)] = peak + log2f(mass);
  }
  __syncthreads();
#pragma unroll
  for (int m = 0; m < TILES; m++)
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      const int head = 16 * m + g + i % 4 / 2 * 8;
      *(u32*)&s.keys[head][64 * warp + i / 4 * 8 + 2 * t] =
          to_bf16(total[m][i / 4][i % 4] * s.factors[head], total[m][i / 4][i % 4 + 1] * s.factors[head]);
    }
  __syncthreads();
#pragma unroll
  for (int i = thread; i < HEADS * VALUE / 8; i += THREADS)
    if (first_head + i / 64 < heads) ((uint4*)out)[place(i / 64) * 64 + i % 64] = ((const uint4*)s.keys[i / 64])[i % 64];
}
