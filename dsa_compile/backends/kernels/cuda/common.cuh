// What the kernels share. NVRTC has no headers, so number formats are handled as bits.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

#include "ptx.cuh"

#define MINUS_INFINITY __int_as_float(0xff800000)

DEVICE u32 word(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

DEVICE void pin(uint4& v) { pin(v.x), pin(v.y), pin(v.z), pin(v.w); }

DEVICE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }

DEVICE uint4 packed(const float* v) {
  return make_uint4(to_bf16(v[0], v[1]), to_bf16(v[2], v[3]), to_bf16(v[4], v[5]), to_bf16(v[6], v[7]));
}

// Four FP8 values times a scale, as two pairs of bf16.
DEVICE uint2 dequantize(u32 codes, float scale) {
  const float2 a = from_fp8((u16)codes), b = from_fp8((u16)(codes >> 16));
  return make_uint2(to_bf16(a.x * scale, a.y * scale), to_bf16(b.x * scale, b.y * scale));
}

// A float32 score as an unsigned key in the same order, with NaN of either sign on top. No score has key 0.
DEVICE u32 key_of(u32 bits) {
  const float score = __uint_as_float(bits);
  return score != score ? ~0u : bits ^ (((int)bits >> 31) | 0x80000000u);
}

// A barrier for a cluster of BLOCKS blocks.
template <int BLOCKS>
DEVICE void sync_blocks() {
  if (BLOCKS > 1) cluster_arrive(), cluster_wait();
  else __syncthreads();
}

// Over groups of LANES neighbouring lanes.
template <int LANES>
DEVICE float max_over(float v) {
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) v = fmaxf(v, __shfl_xor_sync(~0u, v, step));
  return v;
}

template <int LANES>
DEVICE float sum_over(float v) {
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) v += __shfl_xor_sync(~0u, v, step);
  return v;
}

// A warp's 128 bf16 values, four a lane, as FP8 codes and the scale `step`. This is `Activations.encode`.
DEVICE u32 quantize_group(uint2 pairs, float& step) {
  const float x[4] = {low_bf16(pairs.x), high_bf16(pairs.x), low_bf16(pairs.y), high_bf16(pairs.y)};
  const float largest = fmaxf(fmaxf(fmaxf(fabsf(x[0]), fabsf(x[1])), fmaxf(fabsf(x[2]), fabsf(x[3]))), 1e-10f);
  step = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(largest))) * (1.f / 448);
  const float inverse = __fdividef(1.f, step);
  return to_fp8(x[0] * inverse, x[1] * inverse) | (u32)to_fp8(x[2] * inverse, x[3] * inverse) << 16;
}
