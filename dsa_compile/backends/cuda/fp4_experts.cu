// One token's experts on FP4 weights, unpacked in registers. A block takes 32 weight rows of one expert, and its warps
// share the columns. The build defines COLUMNS, NVFP4 (0 for MXFP4), and GATED: 1 for 16 gate rows and their 16 up
// rows, 0 for down rows. ACTIVATION is as for fp8_experts.cu.
//
// No weight is multiplied by its scale. One token leaves 7 of the tensor cores' 8 columns idle, so each of 8 groups of
// 16 inputs gets a column of its own, and the scales are applied to those sums.

#include "common.cuh"

DEVICE float activation(float x0, float x1) { ACTIVATION }

constexpr int WARPS = GATED ? 8 : 4, THREADS = 32 * WARPS, STEPS = COLUMNS / 128, GROUP = NVFP4 ? 16 : 32;
constexpr int ROUNDS = (STEPS + WARPS - 1) / WARPS, CHUNKS = (COLUMNS / 8 + THREADS - 1) / THREADS;

struct Matrix {
  const u8 *data, *scale;
  const float* tensor_scale;
  i64 data_stride, scale_stride, tensor_stride;  // between experts
};

struct Shared {
  uint4 inputs[COLUMNS / 8];
  float peaks[WARPS], sums[WARPS][32];
};

struct Step {
  uint4 codes[4];  // of rows g and g + 8 in each of two tiles
  u32 scales[4];
};

// A code's bits at the bottom of a float16's exponent are its value times 2 ** -14. Gives values (0, 2), (4, 6), (1, 3)
// and (5, 7) of the eight in a word.
DEVICE uint4 unpack(u32 codes) {
  const u32 even = (codes << 4 & 0x80808080u) | (codes << 1 & 0x0e0e0e0eu), odd = (codes & 0x80808080u) | (codes >> 3 & 0x0e0e0e0eu);
  return make_uint4(__byte_perm(even, 0, 0x1404), __byte_perm(even, 0, 0x3424), __byte_perm(odd, 0, 0x1404), __byte_perm(odd, 0, 0x3424));
}

// `x` is [COLUMNS] if GATED, else one row for each pick. Pick `k` is the shared expert.
extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS) fp4_experts(
    const u16* x, const i64* experts, const float* weights, u16* out,
    Matrix first, Matrix second, Matrix shared_first, Matrix shared_second, int k, int count, int rows) {
  SHARED(Shared, shared);
  auto& [inputs, peaks, sums] = shared;
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32, g = lane / 4, t = lane % 4, pick = blockIdx.y;
  pdl_wait();

  i64 expert = pick < k ? __ldcg(experts + pick) : 0;
  if (pick < k && __ldcg(weights + pick) == 0.f) return;
  expert += expert < 0 ? count : 0;
  const u8 *data[2], *scale[2];
  float gains[2];
#pragma unroll
  for (int tile = 0; tile < 2; tile++) {
    const Matrix m = pick < k ? (tile ? second : first) : (tile ? shared_second : shared_first);
    const i64 row = (GATED ? 16 * blockIdx.x : 32 * blockIdx.x + 16 * tile) + g;
    data[tile] = m.data + expert * m.data_stride + row * (COLUMNS / 2) + 16 * t;
    scale[tile] = m.scale + expert * m.scale_stride + row * (COLUMNS / GROUP) + 32 * t / GROUP;
    gains[tile] = NVFP4 ? m.tensor_scale[expert * m.tensor_stride] : 1.f;
  }
  const auto load = [&](Step& s, int step) {
    if (STEPS % WARPS && step >= STEPS) return;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      s.codes[i] = load_streaming(data[i / 2] + i % 2 * 8 * (COLUMNS / 2) + 64 * step);
      const u8* at = scale[i / 2] + i % 2 * 8 * (COLUMNS / GROUP) + 128 / GROUP * step;
      s.scales[i] = NVFP4 ? *(const u16*)at : *at;
    }
  };
  Step steps[2];
  load(steps[0], warp);

  // The inputs go to float16, brought near 2 ** 14 by a power of two so that bf16's range cannot overflow it.
  uint4 own[CHUNKS];
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < CHUNKS; i++) {
    own[i] = __ldcg((const uint4*)(x + (GATED ? 0 : pick * COLUMNS)) + min(thread + i * THREADS, COLUMNS / 8 - 1));
#pragma unroll
    for (int j = 0; j < 4; j++) largest = max(largest, max(word(own[i], j) & 0x7f800000u, word(own[i], j) << 16 & 0x7f800000u));
  }
  largest = __reduce_max_sync(~0u, largest);
  if (lane == 0) peaks[warp] = __uint_as_float(largest);
  __syncthreads();
  const float peak = fmaxf(max_over<WARPS>(peaks[lane % WARPS]), 1e-30f), up = 16384.f / peak;
#pragma unroll
  for (int i = 0; i < CHUNKS; i++) {
    const uint4 v = own[i];
    if (thread + i * THREADS < COLUMNS / 8)
      inputs[thread + i * THREADS] = make_uint4(
          to_f16(low_bf16(v.x) * up, low_bf16(v.y) * up), to_f16(low_bf16(v.z) * up, low_bf16(v.w) * up),
          to_f16(high_bf16(v.x) * up, high_bf16(v.y) * up), to_f16(high_bf16(v.z) * up, high_bf16(v.w) * up));
  }
  __syncthreads();

  float total[4] = {};
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    const int step = warp + round * WARPS;
    if (round + 1 < ROUNDS) load(steps[(round + 1) % 2], step + WARPS);
    if (STEPS % WARPS && step >= STEPS) break;
    const Step& s = steps[round % 2];
    uint4 b[2] = {};
    if (g / 2 == t) b[0] = inputs[16 * step + 2 * g], b[1] = inputs[16 * step + 2 * g + 1];
#pragma unroll
    for (int tile = 0; tile < 2; tile++) {
      float groups[2][4] = {};  // a lane's first 16 columns meet their inputs in column 2t, its other 16 in 2t + 1
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const uint4 upper = unpack(word(s.codes[2 * tile], j)), lower = unpack(word(s.codes[2 * tile + 1], j));
        mma_f16(groups[j / 2], make_uint4(upper.x, lower.x, upper.y, lower.y), b[j % 2].x, b[j % 2].y);
        mma_f16(groups[j / 2], make_uint4(upper.z, lower.z, upper.w, lower.w), b[j % 2].z, b[j % 2].w);
      }
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const u32 bits = s.scales[2 * tile + half];
        const float exponent = __uint_as_float(max(bits << 23, 0x400000u));
        const float2 factors = NVFP4 ? from_fp8((u16)bits) : make_float2(exponent, exponent);
        total[2 * tile + half] += groups[0][2 * half] * factors.x + groups[1][2 * half + 1] * factors.y;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float sum = sum_over<4>(total[i]) * (gains[i / 2] * peak);
    if (t == 0) sums[warp][8 * i + g] = sum;
  }
  __syncthreads();
  if (warp == 0) {
    float sum = 0.f;
#pragma unroll
    for (int w = 0; w < WARPS; w++) sum += sums[w][lane];
    if (GATED) sum = activation(sum, __shfl_down_sync(~0u, sum, 16));
    if (lane < (GATED ? 16 : 32)) out[(i64)pick * rows + blockIdx.x * (GATED ? 16 : 32) + lane] = (u16)to_bf16(sum, 0.f);
  }
}
