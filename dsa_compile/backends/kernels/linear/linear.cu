// A GEMM of up to 8 tokens that holds its weights in registers. A block asks for its weights as it starts, which is
// while the kernel ahead still runs. Loads arrive in order, so a warp asks for AHEAD groups, then for the tokens, and then
// for its other groups. It multiplies the first ones while those are on their way.
//
// A warp has a tile of rows, 16 in FP8 or 8 in bfloat16, and DEPTH groups of 128 columns. A block is WARPS_M tiles, each
// shared by WARPS_K warps, and blockIdx.y is its split of the columns. The build also defines TOKENS (the most), FP8,
// SIDE (whether a bfloat16 GEMM rides along), OUT (u16 for bfloat16, or float), RESIDENT (blocks to an SM) and PRELOAD
// (the weights may be read before the kernel ahead has ended). With POSITION, an integer type, it heeds `Unread`.

#include "common.cuh"
#include "operands.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_K, GROUPS = WARPS_K * DEPTH;
constexpr int OWN_TOKENS = (TOKENS + WARPS_M - 1) / WARPS_M;  // those that a warp copies

struct Shared {
  uint4 inputs[GROUPS][TOKENS][17];  // 128 values of 16 bits. An odd pitch spreads tokens over the banks
  float input_scales[GROUPS][8];
  float sums[WARPS_K][TOKENS][16 * WARPS_M];
};

// A tile's 128 columns. A lane has 2 x 16 bytes of FP8 rows g and g + 8, or of both halves of bfloat16 row g. The order
// of the columns within a product is free.
template <bool IN_FP8>
struct Group {
  static constexpr int ROWS = IN_FP8 ? 16 : 8, BYTES = IN_FP8 ? 128 : 256;
  uint4 upper[2], lower[2];

  DEVICE void load(const u8* upper_row, const u8* lower_row) {
#pragma unroll
    for (int i = 0; i < 2; i++) upper[i] = load_streaming(upper_row + 64 * i), lower[i] = load_streaming(lower_row + 64 * i);
  }

  // Step `i` of 8, as an A operand.
  DEVICE uint4 operand(int i) const {
    if (IN_FP8) {
      const uint2 a = fp8_to_f16(word(upper[i / 4], i % 4)), b = fp8_to_f16(word(lower[i / 4], i % 4));
      return make_uint4(a.x, b.x, a.y, b.y);
    }
    const uint4 own = i < 4 ? upper[i / 2 % 2] : lower[i / 2 % 2];
    return make_uint4(word(own, i % 2 * 2), 0, word(own, i % 2 * 2 + 1), 0);
  }

  // `inputs` are those of token g.
  DEVICE void multiply(float (&sums)[4], const uint4* inputs, int t) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint4 first = operand(2 * i), second = operand(2 * i + 1);
      const uint4 b = inputs[IN_FP8 ? i / 2 * 8 + 2 * t + i % 2 : 4 * i + t];
      if (IN_FP8) mma_f16(sums, first, b.x, b.y), mma_f16(sums, second, b.z, b.w);
      else mma_bf16(sums, first, b.x, b.y), mma_bf16(sums, second, b.z, b.w);
    }
  }
};

// The warps that have the same columns copy those of the tokens to shared memory, with FP8 widened to float16.
template <bool IN_FP8, typename Work>
DEVICE void copy_inputs(Shared& s, const Operands& of, int tokens, int first_group, int warp_m, int warp_k, int lane, Work meanwhile) {
  const auto token_of = [&](int i) { return warp_m + i * WARPS_M; };
  u32 scales[DEPTH];
  uint2 given[DEPTH][OWN_TOKENS];
#pragma unroll
  for (int d = 0; d < DEPTH; d++) {
    if (IN_FP8) scales[d] = load_cached((const u32*)of.x_scales + (first_group + d) * ((tokens + 3) / 4 * 4) + min(lane, tokens - 1));
#pragma unroll
    for (int i = 0; i < OWN_TOKENS; i++) {
      const u8* source = of.x + min(token_of(i), tokens - 1) * of.x_stride + (first_group + d) * Group<IN_FP8>::BYTES;
      if (IN_FP8) given[d][i].x = load_cached((const u32*)source + lane);
      else given[d][i] = load_cached((const uint2*)source + lane);
    }
  }
  meanwhile();
#pragma unroll
  for (int d = 0; d < DEPTH; d++) {
    if (IN_FP8 && warp_m == 0 && lane < 8) s.input_scales[warp_k * DEPTH + d][lane] = __uint_as_float(scales[d]);
#pragma unroll
    for (int i = 0; i < OWN_TOKENS; i++)
      if (token_of(i) < TOKENS) ((uint2*)s.inputs[warp_k * DEPTH + d][token_of(i)])[lane] = IN_FP8 ? fp8_to_f16(given[d][i].x) : given[d][i];
  }
  if (WARPS_M > 1) __syncthreads();
  else __syncwarp();
}

template <bool IN_FP8>
DEVICE void multiply_rows(Shared& s, const Operands& of, int block, int tokens, OUT* out, int out_stride) {
  constexpr int ROWS = Group<IN_FP8>::ROWS, BYTES = Group<IN_FP8>::BYTES;
  const int warp_m = threadIdx.x / 32 / WARPS_K, warp_k = threadIdx.x / 32 % WARPS_K, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int first_row = block * WARPS_M * ROWS, first_group = blockIdx.y * GROUPS + warp_k * DEPTH;
  const auto row_of = [&](int local) { return min(first_row + warp_m * ROWS + local, (int)of.rows - 1); };
  const auto start_of = [&](int local) { return of.weight + row_of(local) * of.weight_stride + first_group * BYTES + 16 * t; };

  if (!PRELOAD) pdl_wait();
  Group<IN_FP8> groups[DEPTH];
  const u8 *upper = start_of(g), *lower = IN_FP8 ? start_of(g + 8) : upper + 128;
  const auto load_groups = [&](int first, int stop) {
#pragma unroll
    for (int d = first; d < stop; d++) groups[d].load(upper + d * BYTES, lower + d * BYTES);
  };
  load_groups(0, AHEAD);
  // Lane d holds the scale of group d.
  const float scale = IN_FP8 ? __ldcg(of.weight_scales + row_of(0) / 128 * of.scale_stride + first_group + min(lane, DEPTH - 1)) : 1.f;
  if (PRELOAD) pdl_wait();
  copy_inputs<IN_FP8>(s, of, tokens, first_group, warp_m, warp_k, lane, [&] { load_groups(AHEAD, DEPTH); });

  float total[4] = {};
#pragma unroll
  for (int d = 0; d < DEPTH; d++) {
    float sums[4] = {};
    groups[d].multiply(sums, s.inputs[warp_k * DEPTH + d][min(g, TOKENS - 1)], t);
    const float own_scale = IN_FP8 ? __shfl_sync(~0u, scale, d) : 1.f;
#pragma unroll
    for (int i = 0; i < 4; i++) total[i] += sums[i] * (IN_FP8 ? own_scale * s.input_scales[warp_k * DEPTH + d][2 * t + i % 2] : 1.f);
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int token = 2 * t + i % 2, local = g + i / 2 * 8;
    if (i % 2 < TOKENS && token < TOKENS && local < ROWS) s.sums[warp_k][token][warp_m * ROWS + local] = total[i];
  }
  __syncthreads();

#pragma unroll
  for (int done = 0; done < TOKENS * WARPS_M * ROWS; done += THREADS) {
    const int token = (done + threadIdx.x) / (WARPS_M * ROWS), local = (done + threadIdx.x) % (WARPS_M * ROWS);
    if (token >= tokens || first_row + local >= of.rows) continue;
    float sum = 0.f;
#pragma unroll
    for (int k = 0; k < WARPS_K; k++) sum += s.sums[k][token][local];
    out[(i64)(blockIdx.y * tokens + token) * out_stride + first_row + local] = sizeof(OUT) == 4 ? (OUT)sum : (OUT)to_bf16(sum, 0.f);
  }
}

// As `Unread` in launches.py. No launch writes the positions.
struct Unread {
  const void* positions;
  i64 least, start, stop;
};

// Whether this block's rows are not needed in this step. It has then filled their results with zeros.
DEVICE bool skips(const Unread& unread, OUT* out, int out_stride, int tokens) {
#ifdef POSITION
  constexpr int ROWS = WARPS_M * Group<FP8>::ROWS;
  const int first_row = blockIdx.x * ROWS;
  if (first_row < unread.start || first_row + ROWS > unread.stop) return false;
  const POSITION position = __ldcg((const POSITION*)unread.positions + min((int)threadIdx.x % 32, tokens - 1));
  if (__ballot_sync(~0u, position >= unread.least)) return false;
  pdl_wait();
  for (int i = threadIdx.x; i < tokens * ROWS; i += THREADS) out[(i64)(i / ROWS) * out_stride + first_row + i % ROWS] = 0;
  return true;
#else
  return false;
#endif
}

// `out` is [splits, tokens, rows of both]. The side GEMM's blocks come first, and its results last.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) linear(Operands own, Operands side, OUT* out, int tokens, Unread unread) {
  if (skips(unread, out, own.rows, tokens)) return;
  DYNAMIC_SHARED(memory);
  Shared& s = *(Shared*)memory;
  const int side_rows = SIDE ? side.rows : 0, side_blocks = (side_rows + 8 * WARPS_M - 1) / (8 * WARPS_M);
  if ((int)blockIdx.x < side_blocks) multiply_rows<false>(s, side, blockIdx.x, tokens, out + own.rows, own.rows + side_rows);
  else multiply_rows<FP8>(s, own, blockIdx.x - side_blocks, tokens, out, own.rows + side_rows);
}
