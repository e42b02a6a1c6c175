// What the kernels share. NVRTC has no headers, so number formats are handled as bits.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

#include "ptx.cuh"

#define MINUS_INFINITY __int_as_float(0xff800000)

DEVICE u32 word(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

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
