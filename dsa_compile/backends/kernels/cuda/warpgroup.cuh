// Hopper's PTX: wgmma, TMA, mbarriers and named barriers. It needs sm_90a.
// The tests emulate this file on a CPU.

constexpr int WARPGROUP = 128;

// Warpgroups trade registers. Every thread of one must ask for the same count.
template <int COUNT> DEVICE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Named barriers 1 to 15, each for one or two warpgroups. One of two may `bar_arrive` and go on without waiting.
template <int THREADS = 2 * WARPGROUP>
DEVICE void bar_sync(int barrier) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory"); }
DEVICE void bar_arrive(int barrier) { asm volatile("bar.arrive %0, 256;" ::"r"(barrier) : "memory"); }

// Tensor cores see a thread's stores to shared memory only after this.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An mbarrier's phase ends when so many threads have arrived, and with them the bytes of TMA loads that they announced.
// One thread initialises it.
using Mbarrier = i64;

DEVICE void mbarrier_init(Mbarrier& mbarrier, int arrivals = 1) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&mbarrier)), "r"(arrivals) : "memory");
  fence_proxy_async();
}

// Whoever waits for the phase then sees this thread's earlier reads and writes as done.
DEVICE void mbarrier_arrive(Mbarrier& mbarrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&mbarrier)) : "memory");
}

DEVICE void mbarrier_expect_tx(Mbarrier& mbarrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&mbarrier)), "r"(bytes) : "memory");
}

DEVICE void tma_load(void* target, const void* source, int bytes, Mbarrier& mbarrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(target)), "l"(source), "r"(bytes), "r"(shared_address(&mbarrier)) : "memory");
}

// To the same place in a block of the cluster, whose mbarrier counts these bytes as it does those of TMA. No fence is needed.
DEVICE void send_to_peer(float* own, int block, float value, Mbarrier& mbarrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
               ::"r"(peer_address((u32*)own, block)), "r"(__float_as_uint(value)), "r"(peer_address((u32*)&mbarrier, block)) : "memory");
}

// A multiple of 16 bytes, from such an address. This reads nothing, so it may come before `pdl_wait`.
DEVICE void prefetch_bytes_to_l2(const void* start, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
}

template <int BYTES>
DEVICE void cp_async_word(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(target)), "l"(source), "n"(BYTES) : "memory");
}

// The phase does not end before this thread's earlier cp.async copies have.
DEVICE void cp_async_mbarrier_arrive(Mbarrier& mbarrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(&mbarrier)) : "memory");
}

DEVICE void mbarrier_wait(Mbarrier& mbarrier, int phase) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               ::"r"(shared_address(&mbarrier)), "r"(phase & 1) : "memory");
}

// An operand in shared memory is made of panels: 64 lines of 128 bytes, on a boundary of 1024 bytes. The 16-byte unit
// u of line i lies in place u ^ i % 8. Adding n to a descriptor moves its start by n units.
#define ALIGNED_SHARED(name) extern __shared__ __align__(1024) uint4 name[]

DEVICE u32 smem_descriptor(const void* panel) {
  u32 descriptor = 512 << 16 | shared_address(panel) >> 4;
  pin(descriptor);  // or every sum made from it is moved out of the loop, and spills
  return descriptor;
}

// The upper word says that lines are 128 bytes, in swizzled groups of 8.
#define WHOLE(name, operand) ".reg .b64 " #name "; mov.b64 " #name ", {" #operand ", 0x40000040}; "

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Wait for all but the last PENDING commits. Naming the sums keeps the compiler from reading them earlier.
template <int PENDING, int N>
DEVICE void wgmma_wait(float (&sums)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

#define SUMS_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define TEN(n) "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "

// Warp w holds rows 16w to 16w + 15 of c, and of an `a` in registers, as a row of the tiles that `mma_bf16` takes.
// c [64, 64] = a [64, 16] @ b [64, 16].T, plus c if `add`.
DEVICE void wgmma_ss(float (&c)[32], u32 a, u32 b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0; " WHOLE(a, %32) WHOLE(b, %33)
               "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
               "{" TEN() TEN(1) TEN(2) "%30, %31}, a, b, add, 1, 1, 0, 0; }"
               : SUMS_32(0) : "r"(a), "r"(b), "r"((int)add));
}

// The same with 128 rows of b, in one long panel.
DEVICE void wgmma_ss(float (&c)[64], u32 a, u32 b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %66, 0; " WHOLE(a, %64) WHOLE(b, %65)
               "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
               "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63}, a, b, add, 1, 1, 0, 0; }"
               : SUMS_32(0), SUMS_32(32) : "r"(a), "r"(b), "r"((int)add));
}

// c [64, 128] += a [64, 16] @ b [16, 128], whose columns run through two panels.
DEVICE void wgmma_rs(float (&c)[64], const uint4& a, u32 b) {
  asm volatile("{ " WHOLE(b, %68) "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
               "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63}, {%64, %65, %66, %67}, b, 1, 1, 1, 1; }"
               : SUMS_32(0), SUMS_32(32) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b));
}

// c [64, 256] += a [64, 16] @ b [16, 256], whose columns run through four panels.
DEVICE void wgmma_rs(float (&c)[128], const uint4& a, u32 b) {
  asm volatile("{ " WHOLE(b, %132) "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 "
               "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
               "%120, %121, %122, %123, %124, %125, %126, %127}, {%128, %129, %130, %131}, b, 1, 1, 1, 1; }"
               : SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b));
}

// c [64, N] = a [64, 32] @ b [N, 32].T in FP8, plus c if `add`. N is 128, 64 or 32. Each word of `a` has four columns.
DEVICE void wgmma_fp8(float (&c)[64], const uint4& a, u32 b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %69, 0; " WHOLE(b, %68) "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 "
               "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63}, {%64, %65, %66, %67}, b, add, 1, 1; }"
               : SUMS_32(0), SUMS_32(32) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b), "r"((int)add));
}

DEVICE void wgmma_fp8(float (&c)[32], const uint4& a, u32 b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %37, 0; " WHOLE(b, %36) "wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "
               "{" TEN() TEN(1) TEN(2) "%30, %31}, {%32, %33, %34, %35}, b, add, 1, 1; }"
               : SUMS_32(0) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b), "r"((int)add));
}

DEVICE void wgmma_fp8(float (&c)[16], const uint4& a, u32 b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %21, 0; " WHOLE(b, %20) "wgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e4m3 "
               "{" TEN() "%10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, b, add, 1, 1; }"
               : SUMS_16(0) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b), "r"((int)add));
}

// c [64, 8] = a [64, 16] @ b [8, 16].T in bfloat16, plus c if `add`.
DEVICE void wgmma_ss(float (&c)[4], u32 a, u32 b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %6, 0; " WHOLE(a, %4) WHOLE(b, %5)
               "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, a, b, add, 1, 1, 0, 0; }"
               : SUMS_4(0) : "r"(a), "r"(b), "r"((int)add));
}

// c [64, 8] = a [64, 32] @ b [8, 32].T in FP8, plus c if `add`.
DEVICE void wgmma_fp8_ss(float (&c)[4], u32 a, u32 b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %6, 0; " WHOLE(a, %4) WHOLE(b, %5)
               "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%0, %1, %2, %3}, a, b, add, 1, 1; }"
               : SUMS_4(0) : "r"(a), "r"(b), "r"((int)add));
}
