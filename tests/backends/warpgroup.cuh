// Warpgroups on a CPU. A product runs only when it is waited for, so a buffer that is freed too early gives wrong sums.

#include <array>
#include <deque>

#define ALIGNED_SHARED DYNAMIC_SHARED

constexpr int WARPGROUP = 128;
static std::deque<std::vector<std::function<void()>>> products[1024];  // each thread's commits, then its open group

template <int COUNT> void setmaxnreg_inc() {}
template <int COUNT> void setmaxnreg_dec() {}
static void fence_proxy_async() {}
static void prefetch_bytes_to_l2(const void* start, int bytes) { if (((size_t)start | bytes) % 16) abort(); }

static int bar_arrive(int barrier) { return arrive_at(blocks[self->block].named[barrier], 2 * WARPGROUP); }
template <int THREADS = 2 * WARPGROUP>
void bar_sync(int barrier) { wait_at(blocks[self->block].named[barrier], arrive_at(blocks[self->block].named[barrier], THREADS)); }

struct Mbarrier { int missing; u32 round : 10, arrivals : 11, arrived : 11; };
static void mbarrier_init(Mbarrier& mbarrier, int arrivals = 1) { mbarrier = {0, 0, (u32)arrivals, 0}; }

static void mbarrier_arrive(Mbarrier& mbarrier) {
  if (++mbarrier.arrived == mbarrier.arrivals) mbarrier.arrived = 0, mbarrier.round++;
}

static void mbarrier_expect_tx(Mbarrier& mbarrier, int bytes) { mbarrier.round += !(mbarrier.missing += bytes); }

static void tma_load(void* target, const void* source, int bytes, Mbarrier& mbarrier) {
  for (int i = 0; i < bytes / 16; i++) cp_async((uint4*)target + i, (const uint4*)source + i);
  mbarrier.round += !(mbarrier.missing -= bytes);
}

static void send_to_peer(float* own, int block, float value, Mbarrier& mbarrier) {
  in_peer((u32*)own, block) = __float_as_uint(value);
  Mbarrier& theirs = (Mbarrier&)in_peer((u32*)&mbarrier, block);
  theirs.round += !(theirs.missing -= 4);
}

template <int BYTES>
void cp_async_word(void* target, const void* source) {
  if (((size_t)target | (size_t)source) % BYTES) abort();
  memcpy(target, source, BYTES);
}

static void cp_async_mbarrier_arrive(Mbarrier&) {}

static void mbarrier_wait(Mbarrier& mbarrier, int round) {
  while (mbarrier.round % 2 == round % 2) swapcontext(&self->context, &scheduler);
}

static u32 smem_descriptor(const void* panel) { return (const uint4*)panel - blocks[self->block].memory.data(); }

// The value in a line and a column, counted from a descriptor's start.
static float operand(u32 descriptor, int line, int column) {
  const u32 unit = descriptor + column / 64 * 512 + line * 8 + column % 64 / 8;
  return __uint_as_float(((const u16*)&blocks[self->block].memory[unit ^ unit / 8 % 8])[column % 8] << 16);
}

static void wgmma_fence() { products[threadIdx.x].emplace_back(); }
static void wgmma_commit() {}

template <int PENDING, int N>
void wgmma_wait(float (&)[N]) {
  for (auto& queue = products[threadIdx.x]; queue.size() > PENDING; queue.pop_front())
    for (auto& product : queue.front()) product();
}

static int column_of(int sum) { return sum / 4 * 8 + lane_id() % 4 * 2 + sum % 2; }

template <int N>
void wgmma_ss(float (&c)[N], u32 a, u32 b, bool add) {
  products[threadIdx.x].back().push_back([=, &c] {
    for (int i = 0; i < N; i++) {
      const int row = threadIdx.x % WARPGROUP / 32 * 16 + lane_id() / 4 + i % 4 / 2 * 8;
      if (!add) c[i] = 0;
      for (int k = 0; k < 16; k++) c[i] += operand(a, row, k) * operand(b, column_of(i), k);
    }
  });
}

template <int N>
void wgmma_rs(float (&c)[N], const uint4& a, u32 b) {
  std::array<float, 32> rows;  // this lane's two
  for (auto [of, i] = std::pair(exchange(a), 0); i < 32; i++) {
    const uint4 held = of(lane_id() / 4 * 4 + i % 8 / 2);
    rows[i] = __uint_as_float((&held.x)[i / 16 + i % 16 / 8 * 2] >> i % 2 * 16 << 16);
  }
  products[threadIdx.x].back().push_back([=, &c] {
    for (int i = 0; i < N; i++)
      for (int k = 0; k < 16; k++) c[i] += rows[i % 4 / 2 * 16 + k] * operand(b, k, column_of(i));
  });
}

template <int N>
void wgmma_fp8(float (&c)[N], const uint4& a, u32 b, bool add) {
  std::array<float, 64> rows;  // this lane's two
  for (auto [of, i] = std::pair(exchange(a), 0); i < 64; i++) {
    const uint4 held = of(lane_id() / 4 * 4 + i % 16 / 4);
    rows[i] = decode((&held.x)[i / 32 + i % 32 / 16 * 2] >> i % 4 * 8 & 255, 4, 3);
  }
  products[threadIdx.x].back().push_back([=, &c] {
    for (int i = 0; i < N; i++) {
      if (!add) c[i] = 0;
      for (int k = 0; k < 32; k++) {
        const u32 unit = b + column_of(i) * 8 + k / 16;
        const u8 code = ((const u8*)&blocks[self->block].memory[unit ^ unit / 8 % 8])[k % 16];
        c[i] += rows[i % 4 / 2 * 32 + k] * decode(code, 4, 3);
      }
    }
  });
}

static void wgmma_fp8_ss(float (&c)[4], u32 a, u32 b, bool add) {
  const auto code = [](u32 panel, int line, int k) {
    const u32 unit = panel + line * 8 + k / 16;
    return decode(((const u8*)&blocks[self->block].memory[unit ^ unit / 8 % 8])[k % 16], 4, 3);
  };
  products[threadIdx.x].back().push_back([=, &c] {
    for (int i = 0; i < 4; i++) {
      const int row = threadIdx.x % WARPGROUP / 32 * 16 + lane_id() / 4 + i / 2 * 8;
      if (!add) c[i] = 0;
      for (int k = 0; k < 32; k++) c[i] += code(a, row, k) * code(b, column_of(i), k);
    }
  });
}
