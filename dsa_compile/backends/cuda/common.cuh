// What the kernels share. NVRTC has no headers, so number formats are handled as bits.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define MINUS_INFINITY __int_as_float(0xff800000)

// A kernel may start before the one ahead of it ends. This waits for that one's results, then lets the next one start.
DEVICE void wait_for_inputs() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// For weights that are read once.
DEVICE uint4 load_streaming(const void* pointer) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(pointer));
  return v;
}

DEVICE u32 word(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

DEVICE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }

DEVICE u32 to_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float2 from_fp8(u16 pair) {
  float2 v;
  asm("{ .reg .b32 both; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 both, %2; mov.b32 {low, high}, both;"
      "cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }" : "=f"(v.x), "=f"(v.y) : "h"(pair));
  return v;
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

// c [16, 8] += a [16, 16] @ b [16, 8]. With g = lane / 4 and t = lane % 4, a lane holds rows g (a.x, a.z) and g + 8
// (a.y, a.w) of a, column g of b, and columns 2t and 2t + 1 of rows g (c[0], c[1]) and g + 8 (c[2], c[3]).
#define DEFINE_MMA(name, type)                                                                                  \
  DEVICE void name(float (&c)[4], const uint4& a, u32 b0, u32 b1) {                                             \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "      \
        "{%8, %9}, {%0, %1, %2, %3};"                                                                           \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                        \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));                                            \
  }
DEFINE_MMA(mma_bf16, "bf16")
DEFINE_MMA(mma_f16, "f16")
