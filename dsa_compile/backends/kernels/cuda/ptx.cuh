// The PTX instructions that the kernels use, one function each. The tests emulate this file on a CPU.

#define DEVICE __device__ __forceinline__
#define SHARED(type, name) __shared__ type name
#define DYNAMIC_SHARED(name) extern __shared__ uint4 name[]

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// The compiler must have the value in a register here, and forgets what it knew of it.
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)); }

// A kernel may start before the one ahead of it ends. This waits for that one's results, then lets the next one start.
DEVICE void pdl_wait() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

// The same, but the next kernel starts only when this one ends. Its blocks then spread over an empty GPU.
DEVICE void pdl_wait_and_hold() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// For weights that are read once.
DEVICE uint4 load_streaming(const void* pointer) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(pointer));
  return v;
}

// For a result of the kernel ahead that every block reads: an SM's blocks share it in L1. It stays below `pdl_wait`.
DEVICE u32 load_cached(const u32* pointer) {
  u32 v;
  asm volatile("ld.global.ca.u32 %0, [%1];" : "=r"(v) : "l"(pointer) : "memory");
  return v;
}

DEVICE uint2 load_cached(const uint2* pointer) {
  uint2 v;
  asm volatile("ld.global.ca.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(pointer) : "memory");
  return v;
}

DEVICE uint4 load_cached(const uint4* pointer) {
  uint4 v;
  asm volatile("ld.global.ca.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(pointer) : "memory");
  return v;
}

DEVICE void prefetch(const void* pointer) { asm volatile("prefetch.global.L1 [%0];" ::"l"(pointer)); }

// This reads nothing, so it may come before `pdl_wait`.
DEVICE void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

DEVICE float power_of_two(float exponent) {
  float v;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(v) : "f"(exponent));
  return v;
}

// 16 bytes from global to shared memory.
DEVICE void cp_async(void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

// Or else zeros, and the source is not read.
DEVICE void cp_async_or_zero(bool wanted, void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(shared_address(target)), "l"(source), "r"(16 * wanted) : "memory");
}

// Or else nothing, with no branch: one between two wgmma would make ptxas wait for each.
#define IF_WANTED "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p "
DEVICE void cp_async_if(bool wanted, void* target, const void* source) {
  asm volatile(IF_WANTED "cp.async.cg.shared.global [%1], [%2], 16; }"
               ::"r"((int)wanted), "r"(shared_address(target)), "l"(source) : "memory");
}

// 4, 8 or 16 bytes of weights, which are read in order: L2 fetches the whole line. An eviction policy would suit them
// too, but with one ptxas 13.0 can emit an illegal instruction.
template <int BYTES = 16>
DEVICE void cp_async_streaming_if(bool wanted, void* target, const void* source) {
  if constexpr (BYTES == 16)
    asm volatile(IF_WANTED "cp.async.cg.shared.global.L2::128B [%1], [%2], 16; }"
                 ::"r"((int)wanted), "r"(shared_address(target)), "l"(source) : "memory");
  else
    asm volatile(IF_WANTED "cp.async.ca.shared.global.L2::128B [%1], [%2], %3; }"
                 ::"r"((int)wanted), "r"(shared_address(target)), "l"(source), "n"(BYTES) : "memory");
}

// Copies are committed in groups, and a thread waits for all but its last PENDING groups.
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Stores with no branch, so that what many of them need is loaded and worked out side by side.
DEVICE void store_if(bool wanted, void* target, u16 v) {
  asm volatile(IF_WANTED "st.global.u16 [%1], %2; }" ::"r"((int)wanted), "l"(target), "h"(v));
}

DEVICE void store_if(bool wanted, void* target, u32 v) {
  asm volatile(IF_WANTED "st.global.u32 [%1], %2; }" ::"r"((int)wanted), "l"(target), "r"(v));
}

DEVICE void store_if(bool wanted, void* target, uint2 v) {
  asm volatile(IF_WANTED "st.global.v2.u32 [%1], {%2, %3}; }" ::"r"((int)wanted), "l"(target), "r"(v.x), "r"(v.y));
}

DEVICE void store_if(bool wanted, void* target, uint4 v) {
  asm volatile(IF_WANTED "st.global.v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"((int)wanted), "l"(target), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

// One instruction. A subnormal number counts as zero.
DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE u32 to_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Two products. Subnormal values are kept.
DEVICE u32 mul_bf16(u32 a, u32 b) {
  u32 pair;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// a * b + c on pairs, rounded once. Subnormal values are kept.
DEVICE u32 fma_bf16(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// One half of a pair in both halves. As an operand of `mul_bf16` it costs no instruction.
#define DEFINE_TWICE(half)                                                                                    \
  DEVICE u32 half##_twice(u32 pair) {                                                                         \
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {" #half ", " #half "}; }" : "+r"(pair)); \
    return pair;                                                                                              \
  }
DEFINE_TWICE(low)
DEFINE_TWICE(high)

// The bits of `set` where the mask has ones, and of `clear` elsewhere, in one instruction.
DEVICE u32 select_bits(u32 mask, u32 set, u32 clear) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(bits) : "r"(set), "r"(clear), "r"(mask));
  return bits;
}

DEVICE u32 to_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u16 to_fp8(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// Four codes as two pairs.
DEVICE uint2 fp8_to_f16(u32 codes) {
  uint2 v;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(v.x), "=r"(v.y) : "r"(codes));
  return v;
}

DEVICE float2 from_fp8(u16 pair) {
  float2 v;
  asm("{ .reg .b32 both; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 both, %2; mov.b32 {low, high}, both;"
      "cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }" : "=f"(v.x), "=f"(v.y) : "h"(pair));
  return v;
}

// Four 8 x 8 matrices of 16-bit values, whose rows lanes 0-7, 8-15, 16-23 and 24-31 point at.
#define DEFINE_LOAD(name, modifier)                                                                           \
  DEVICE uint4 name(const u16* row) {                                                                         \
    uint4 v;                                                                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];"               \
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(shared_address(row)) : "memory");         \
    return v;                                                                                                 \
  }
DEFINE_LOAD(ldmatrix, "")
DEFINE_LOAD(ldmatrix_trans, ".trans")

// The transpose of one such matrix that the lanes hold.
DEVICE u32 movmatrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Bytes LOW and HIGH, each widened to 16 bits by its sign.
template <int LOW, int HIGH>
DEVICE u32 sign_extended(u32 bytes) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(bytes) : "n"(0x8080 + 0x11 * LOW + 0x1100 * HIGH));
  return bytes;
}

// With no branch. The source is not read unless it is wanted.
DEVICE uint4 load_or_zeros(bool wanted, const void* source) {
  uint4 v = make_uint4(0, 0, 0, 0);
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%5]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "r"((int)wanted), "l"(source));
  return v;
}

// c [16, 8] += a [16, 16] @ b [16, 8]. With g = lane / 4 and t = lane % 4, a lane holds rows g (a.x, a.z) and g + 8
// (a.y, a.w) of a, column g of b, and columns 2t and 2t + 1 of rows g (c[0], c[1]) and g + 8 (c[2], c[3]).
#define DEFINE_MMA(name, type)                                                                                \
  DEVICE void name(float (&c)[4], const uint4& a, u32 b0, u32 b1) {                                           \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "    \
        "{%8, %9}, {%0, %1, %2, %3};"                                                                         \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                      \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));                                          \
  }
DEFINE_MMA(mma_bf16, "bf16")
DEFINE_MMA(mma_f16, "f16")

// The blocks of a cluster reach each other's shared memory.
DEVICE u32 peer_address(const u32* own, int block) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(block));
  return address;
}

DEVICE void add_in_peer(u32* own, int block, u32 value) {
  asm volatile("red.relaxed.cluster.shared::cluster.add.u32 [%0], %1;" ::"r"(peer_address(own, block)), "r"(value) : "memory");
}

DEVICE void store_in_peer(u32* own, int block, u32 value) {
  asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(peer_address(own, block)), "r"(value) : "memory");
}

DEVICE u32 load_from_peer(u32* own, int block) {
  u32 value;
  asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(value) : "r"(peer_address(own, block)) : "memory");
  return value;
}

DEVICE void cluster_arrive() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
}

DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// The instructions of `_fixed_swiglu` in triton_experts.py, so that no compiler chooses them.
DEVICE float fixed_sigmoid(float x) {
  float y;
  asm("{ .reg .f32 t; mul.rn.f32 t, %1, 0fBFB8AA3B; ex2.approx.ftz.f32 t, t; add.rn.f32 t, t, 0f3F800000; rcp.approx.ftz.f32 %0, t; }"
      : "=f"(y) : "f"(x));
  return y;
}
