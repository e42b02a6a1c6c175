// CUDA on a CPU, enough to check our kernels' indexing and arithmetic: each thread of a cluster is a coroutine that
// yields at barriers and warp-wide instructions. It cannot show races or timing.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <ucontext.h>
#include <utility>
#include <vector>

using std::max, std::min;
struct alignas(16) uint4 { u32 x, y, z, w; };
struct uint2 { u32 x, y; };
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };

#define DEVICE inline
#define __global__
#define __launch_bounds__(...)
#define make_uint4(...) (uint4{__VA_ARGS__})
#define make_uint2(...) (uint2{__VA_ARGS__})
#define make_float2(...) (float2{__VA_ARGS__})
#define __uint_as_float(x) std::bit_cast<float>((u32)(x))
#define __float_as_uint(x) std::bit_cast<u32>((float)(x))
#define make_float4(...) (float4{__VA_ARGS__})
#define __int_as_float __uint_as_float
#define __expf expf
#define __fdividef(a, b) ((a) / (b))
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __clz(x) std::countl_zero((u32)(x))
#define SHARED(type, name) auto& name = *(type*)blocks[self->block].memory.data()
#define DYNAMIC_SHARED(name) uint4* name = blocks[self->block].memory.data()
#define threadIdx (self->thread)
#define blockIdx (self->position)

struct Barrier { int arrived = 0, round = 0; };
struct Warp { Barrier barrier; u32 lanes[2][32][6]; };
struct Block { Barrier barrier, named[16]; std::vector<uint4> memory; std::vector<Warp> warps; };
struct Position { int x, y; };
struct Thread { ucontext_t context; Position thread, position; int block, turn, cluster_round; bool done; };

static Position gridDim;
static std::vector<Block> blocks;
static Barrier cluster_barrier;
static Thread* self;
static ucontext_t scheduler;
static int block_size;

static int arrive_at(Barrier& barrier, int count) {
  const int round = barrier.round;
  if (++barrier.arrived == count) barrier = {0, round + 1};
  return round;
}

static void wait_at(Barrier& barrier, int round) {
  while (barrier.round == round) swapcontext(&self->context, &scheduler);
}

static void __syncthreads() { wait_at(blocks[self->block].barrier, arrive_at(blocks[self->block].barrier, block_size)); }
static void cluster_arrive() { self->cluster_round = arrive_at(cluster_barrier, block_size * blocks.size()); }
static void cluster_wait() { wait_at(cluster_barrier, self->cluster_round); }
static int lane_id() { return self->thread.x % 32; }

// What every lane of the warp passed.
template <typename T>
static auto exchange(const T& value) {
  Warp& warp = blocks[self->block].warps[self->thread.x / 32];
  auto& lanes = warp.lanes[self->turn++ % 2];
  memcpy(lanes[lane_id()], &value, sizeof value);
  wait_at(warp.barrier, arrive_at(warp.barrier, 32));
  return [&lanes](int lane) { T other; memcpy(&other, lanes[lane], sizeof other); return other; };
}

template <typename T> T __shfl_sync(u32, T v, int lane) { return exchange(v)(lane); }
template <typename T> T __shfl_xor_sync(u32, T v, int mask) { return exchange(v)(lane_id() ^ mask); }
template <typename T> T __shfl_up_sync(u32, T v, int n) { return exchange(v)(lane_id() >= n ? lane_id() - n : lane_id()); }
template <typename T> T __shfl_down_sync(u32, T v, int n) { return exchange(v)(lane_id() + n < 32 ? lane_id() + n : lane_id()); }

static u32 __reduce_add_sync(u32, u32 v) {
  u32 total = 0;
  for (auto [of, lane] = std::pair(exchange(v), 0); lane < 32; lane++) total += of(lane);
  return total;
}

static u32 __reduce_max_sync(u32, u32 v) {
  for (auto [of, lane] = std::pair(exchange(v), 0); lane < 32; lane++) v = max(v, of(lane));
  return v;
}

static void __syncwarp() { exchange(0); }
static u32 __ballot_sync(u32, bool vote) { return __reduce_add_sync(~0u, (u32)vote << lane_id()); }

static u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 out = 0;
  for (int i = 0; i < 4; i++) out |= (u32)((low | (i64)high << 32) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return out;
}

template <typename T> T __ldcg(const T* pointer) { return (size_t)pointer % sizeof(T) ? throw "misaligned" : *pointer; }
static uint4 load_streaming(const void* pointer) { return __ldcg((const uint4*)pointer); }
template <typename T> void store_if(bool wanted, void* target, T value) { if (wanted) __ldcg((T*)target), *(T*)target = value; }
static u32 atomicOr(u32* target, u32 value) { return std::exchange(*target, *target | value); }
static u32 atomicAdd(u32* target, u32 value) { return std::exchange(*target, *target + value); }
static float __saturatef(float x) { return x > 0.f ? min(x, 1.f) : 0.f; }
template <typename T> T load_cached(const T* pointer) { return __ldcg(pointer); }
static void prefetch_to_l2(const void*) {}
static void pdl_wait() {}
static void pdl_wait_and_hold() {}
static float fixed_sigmoid(float x) { return 1.f / (1.f + expf(-x)); }
static void prefetch(const void*) {}
static void cp_async(void* target, const void* source) { *(uint4*)target = load_streaming(source); }
static void cp_async_or_zero(bool wanted, void* target, const void* source) { *(uint4*)target = wanted ? load_streaming(source) : uint4{}; }
static void pin(u32&) {}
static float power_of_two(float exponent) { return exp2f(exponent); }
static void cp_async_commit() {}
template <int PENDING> void cp_async_wait() {}
static void cp_async_wait_all() {}

template <int BYTES = 16>
void cp_async_streaming_if(bool wanted, void* target, const void* source) {
  if (!wanted) return;
  if (((size_t)target | (size_t)source) % BYTES) abort();
  memcpy(target, source, BYTES);
}

static void cp_async_if(bool wanted, void* target, const void* source) { cp_async_streaming_if(wanted, target, source); }

static u32 select_bits(u32 mask, u32 set, u32 clear) { return set & mask | clear & ~mask; }
static u32 low_twice(u32 pair) { return (pair & 0xffff) * 0x10001; }
static u32 high_twice(u32 pair) { return (pair >> 16) * 0x10001; }

static u32& in_peer(u32* own, int block) { return ((u32*)blocks[block].memory.data())[own - (u32*)blocks[self->block].memory.data()]; }
static void add_in_peer(u32* own, int block, u32 value) { in_peer(own, block) += value; }
static u32 load_from_peer(u32* own, int block) { return in_peer(own, block); }
static void store_in_peer(u32* own, int block, u32 value) { in_peer(own, block) = value; }

// Small float formats with `exponent` and `mantissa` bits.
static float decode(u32 bits, int exponent, int mantissa) {
  const int bias = (1 << (exponent - 1)) - 1, e = bits >> mantissa & ((1 << exponent) - 1), m = bits & ((1 << mantissa) - 1);
  const float size = e ? ldexpf((1 << mantissa) + m, e - bias - mantissa) : ldexpf(m, 1 - bias - mantissa);
  return exponent == 4 && (bits & 127) == 127 ? NAN : bits >> (exponent + mantissa) & 1 ? -size : size;
}

static u32 encode(float x, int exponent, int mantissa) {
  if (std::isnan(x)) return (1 << (exponent + mantissa)) - 1;
  const int bias = (1 << (exponent - 1)) - 1, e = max(x ? ilogbf(x) : -200, 1 - bias);
  return std::signbit(x) << (exponent + mantissa) | (((e + bias - 1) << mantissa) + (u32)nearbyintf(ldexpf(fabsf(x), mantissa - e)));
}

static u32 to_bf16(float low, float high) { return encode(low, 8, 7) | encode(high, 8, 7) << 16; }
static u32 mul_bf16(u32 a, u32 b) {
  const auto rounded = [](float x) { return std::isnan(x) ? 0x7fff : (__float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1)) >> 16; };
  const auto product = [&](int shift) { return rounded(__uint_as_float(a >> shift << 16) * __uint_as_float(b >> shift << 16)); };
  return product(0) | product(16) << 16;
}
static u32 fma_bf16(u32 a, u32 b, u32 c) {
  const auto half = [](u32 pair, int shift) { return __uint_as_float(pair >> shift << 16); };
  const auto result = [&](int shift) { return fmaf(half(a, shift), half(b, shift), half(c, shift)); };
  return to_bf16(result(0), result(16));
}
static u32 to_f16(float low, float high) { return encode(low, 5, 10) | encode(high, 5, 10) << 16; }
static u16 to_fp8(float low, float high) { return encode(std::clamp(low, -448.f, 448.f), 4, 3) | encode(std::clamp(high, -448.f, 448.f), 4, 3) << 8; }
static float2 from_fp8(u16 pair) { return {decode(pair & 255, 4, 3), decode(pair >> 8, 4, 3)}; }
static u32 pair_to_f16(u16 pair) { return to_f16(from_fp8(pair).x, from_fp8(pair).y); }
static uint2 fp8_to_f16(u32 codes) { return {pair_to_f16(codes), pair_to_f16(codes >> 16)}; }

static uint4 load_tiles(const u16* row, bool transposed) {
  const auto rows = exchange(row);
  const int g = lane_id() / 4, t = lane_id() % 4;
  u32 out[4];
  for (int m = 0; m < 4; m++)
    out[m] = transposed ? rows(8 * m + 2 * t)[g] | rows(8 * m + 2 * t + 1)[g] << 16 : ((const u32*)rows(8 * m + g))[t];
  return {out[0], out[1], out[2], out[3]};
}

static uint4 ldmatrix(const u16* row) { return load_tiles(row, false); }
static uint4 ldmatrix_trans(const u16* row) { return load_tiles(row, true); }

static u32 movmatrix(u32 pair) {
  const auto of = exchange(pair);
  const auto element = [&](int row, int column) { return of(4 * row + column / 2) >> column % 2 * 16 & 0xffff; };
  return element(lane_id() % 4 * 2, lane_id() / 4) | element(lane_id() % 4 * 2 + 1, lane_id() / 4) << 16;
}

template <int LOW, int HIGH> u32 sign_extended(u32 bytes) { return (u16)(signed char)(bytes >> 8 * LOW) | (u32)(u16)(signed char)(bytes >> 8 * HIGH) << 16; }
static uint4 load_or_zeros(bool wanted, const void* source) { return wanted ? load_streaming(source) : uint4{}; }
static float reciprocal(float x) { return 1.f / x; }
static float rsqrtf(float x) { return 1.f / sqrtf(x); }

template <typename Decode>
static void mma(float (&c)[4], const uint4& a, u32 b0, u32 b1, Decode value) {
  struct Fragments { u32 a[4], b[2]; };
  const auto of = exchange(Fragments{{a.x, a.y, a.z, a.w}, {b0, b1}});
  for (int i = 0; i < 4; i++)
    for (int t = 0; t < 4; t++) {
      const Fragments left = of(lane_id() / 4 * 4 + t), right = of((lane_id() % 4 * 2 + i % 2) * 4 + t);
      for (int k = 0; k < 4; k++)
        c[i] += value(left.a[k / 2 * 2 + i / 2] >> k % 2 * 16 & 0xffff) * value(right.b[k / 2] >> k % 2 * 16 & 0xffff);
    }
}

static void mma_bf16(float (&c)[4], const uint4& a, u32 b0, u32 b1) { mma(c, a, b0, b1, [](u32 x) { return __uint_as_float(x << 16); }); }
static void mma_f16(float (&c)[4], const uint4& a, u32 b0, u32 b1) { mma(c, a, b0, b1, [](u32 x) { return decode(x, 5, 10); }); }

static std::function<void()> body;

// Shared memory starts as NaNs, so reading what was never written shows. Returns whether all writes stayed inside
// it, and no barrier was left half met.
template <typename... Args>
static bool run(void (*kernel)(Args...), void** args, Position grid, int threads, int cluster, int shared_bytes) {
  constexpr int STACK = 16384;
  body = [&] { [&]<size_t... I>(std::index_sequence<I...>) { kernel(*(Args*)args[I]...); }(std::index_sequence_for<Args...>{}); };
  gridDim = grid, block_size = threads;
  std::vector<Thread> all(threads * cluster);
  std::vector<char> stacks(all.size() * STACK);
  bool inside = true;
  for (int first = 0; first < grid.x * grid.y; first += cluster) {
    blocks.assign(cluster, {{}, {}, std::vector<uint4>(16384, {~0u, ~0u, ~0u, ~0u}), std::vector<Warp>(threads / 32)});
    for (int i = 0; i < (int)all.size(); i++) {
      const int block = first + i / threads;
      all[i] = {{}, {i % threads, 0}, {block % grid.x, block / grid.x}, i / threads};
      getcontext(&all[i].context);
      all[i].context.uc_stack = {&stacks[(size_t)i * STACK], 0, STACK}, all[i].context.uc_link = &scheduler;
      makecontext(&all[i].context, [] { body(), self->done = true; }, 0);
    }
    while (!std::all_of(all.begin(), all.end(), [](Thread& thread) { return thread.done; }))
      for (Thread& thread : all)
        if (!thread.done) self = &thread, swapcontext(&scheduler, &thread.context);
    for (Block& block : blocks)
      for (Barrier& barrier : block.named) inside &= !barrier.arrived;
    for (Block& block : blocks)
      inside &= std::all_of((u8*)block.memory.data() + shared_bytes, (u8*)(block.memory.data() + 16384), [](u8 b) { return b == 255; });
  }
  return inside;
}
