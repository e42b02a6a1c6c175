// An exact top-k by radix selection. A cluster of CLUSTER blocks shares each row and keeps it in registers, ITEMS keys
// a thread; a longer row is read again for each pass. Results are placed by prefix sums, so they repeat bit for bit.
// The build defines CLUSTER, ITEMS, PAGE (the page size) and INDEX, the integer type of the requests and positions.

#include "common.cuh"

constexpr int THREADS = 1024, BINS = 2048, PASSES = 3;
constexpr int ROUND = CLUSTER * THREADS * ITEMS;

struct Shared {
  u32 own[BINS + 1], totals[PASSES][BINS + 1], sums[2][32], found[3], counts[CLUSTER][2];
};

// The sum of `value` over the threads before this one. `sums` must not be in use since the last barrier.
template <typename T>
DEVICE T sum_before(T value, T* sums) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  T running = value;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const T lower = __shfl_up_sync(~0u, running, step);
    if (lane >= step) running += lower;
  }
  if (lane == 31) sums[warp] = running;
  __syncthreads();
  return running - value + __reduce_add_sync(~0u, lane < warp ? sums[lane] : 0);
}

// Where a thread's item sits in the row. Blocks interleave, so a short row still spreads over the cluster.
DEVICE int offset(u32 item) { return item / 4 * (CLUSTER * THREADS * 4) + item % 4; }
DEVICE int position(int round, int item, int rank) { return round * ROUND + (rank * THREADS + threadIdx.x) * 4 + offset(item); }

// Scores as unsigned keys in the same order. Key 0 is kept for positions past the end, so they are never taken.
DEVICE void load(u32 (&keys)[ITEMS], const float* row, int round, int rank, int readable, int end) {
  const int first = position(round, 0, rank);
  uint4 bits[ITEMS / 4];
  row += first, readable -= first, end -= first;
#pragma unroll
  for (int i = 0; i < ITEMS / 4; i++)
    bits[i] = offset(4 * i) < readable ? __ldcg((const uint4*)(row + offset(4 * i))) : make_uint4(0, 0, 0, 0);
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    const u32 one = word(bits[i / 4], i % 4);
    keys[i] = offset(i) < end ? max(one ^ (((int)one >> 31) | 0x80000000u), 1u) : 0u;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) select_top_k(
    const float* scores, const int* table, const INDEX* requests, const INDEX* positions, int* picks, int* slots,
    i64 stride, i64 table_stride, int length, int k) {
  SHARED(Shared, shared);
  auto& [own, totals, sums, found, counts] = shared;
  const int thread = threadIdx.x, rank = blockIdx.x % CLUSTER;
  const i64 token = blockIdx.x / CLUSTER;
  for (int bin = thread; bin < BINS; bin += THREADS) own[bin] = totals[0][bin] = totals[1][bin] = totals[2][bin] = 0;
  __syncthreads();
  if (CLUSTER > 1) cluster_arrive();
  wait_for_inputs();

  const float* row = scores + token * stride;
  const int end = (int)max(0ll, min((i64)length, (i64)positions[token] + 1));
  const int* pages = table + requests[token] * table_stride;
  const auto slot_of = [&](u32 at) { return pages[at / PAGE] * PAGE + (int)(at % PAGE); };
  picks += token * k, slots += token * k;
  u32 keys[ITEMS];
  load(keys, row, 0, rank, ITEMS <= 8 ? length : end, end);  // few loads need not wait to learn where the row ends
  if (CLUSTER > 1) cluster_wait();
  if (end <= k) {
    for (int at = rank * THREADS + thread; at < k; at += CLUSTER * THREADS) {
      picks[at] = at < end ? at : -1;
      slots[at] = at < end ? slot_of(at) : -1;
    }
    return;
  }
  for (int page = thread * 32; page * PAGE < end; page += THREADS * 32) prefetch(pages + page);

  // Keys above `cut` are taken, and `ties` of those that equal it. Each pass finds the bits of it from `shift` up.
  const int rounds = (end + ROUND - 1) / ROUND;
  u32 cut = 0, ties = k;
  int shift = 32;
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int bits = pass < 2 ? 11 : 10;
    shift -= bits;
    u32* histogram = CLUSTER > 1 ? own : totals[pass];
    for (int round = 0; round < rounds; round++) {
      if (rounds > 1) load(keys, row, round, rank, end, end);
#pragma unroll
      for (int i = 0; i < ITEMS; i++) {
        const u32 bin = (keys[i] >> shift) - (cut << bits);
        atomicAdd(histogram + (bin < 1u << bits ? bin : BINS), 1u);  // a spare bin is cheaper than a branch
      }
    }
    __syncthreads();
    if (CLUSTER > 1) {
      for (int bin = thread; bin < BINS; bin += THREADS) {
        if (const u32 count = own[bin]) {
          own[bin] = 0;
#pragma unroll
          for (int block = 0; block < CLUSTER; block++) add_in_peer(&totals[pass][bin], block, count);
        }
      }
      cluster_arrive();
      cluster_wait();
    }
    const int bin = BINS - 1 - 2 * thread;
    const u32 upper = totals[pass][bin], lower = totals[pass][bin - 1];
    const u32 above = sum_before(upper + lower, sums[0]);
    if (above < ties && ties <= above + upper + lower) {
      const bool first = ties <= above + upper;
      found[0] = first ? bin : bin - 1, found[1] = first ? above : above + upper, found[2] = first ? upper : lower;
    }
    __syncthreads();
    cut = (cut << bits) + found[0], ties -= found[1];
    if (found[2] == ties) {  // the whole bin is taken, so its order does not matter
      cut = (cut << shift) - 1, ties = 0;
      break;
    }
  }

  u32 greater = 0, equal = 0, greater_items = 0, equal_items = 0;
  const auto classify = [&](int round) {
    if (rounds > 1) load(keys, row, round, rank, end, end);
    greater_items = equal_items = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) greater_items |= (u32)(keys[i] > cut) << i;
    if (ties) {
#pragma unroll
      for (int i = 0; i < ITEMS; i++) equal_items |= (u32)(keys[i] == cut) << i;
    }
  };
  for (int round = 0; round < rounds; round++) {
    classify(round);
    greater += __popc(greater_items), equal += __popc(equal_items);
  }
  u32 next_greater = sum_before(greater, sums[1]), next_equal = ties ? sum_before(equal, sums[0]) : 0;
  if (CLUSTER > 1) {
    if (thread == THREADS - 1) {
      for (int block = rank + 1; block < CLUSTER; block++) {
        store_in_peer(&counts[rank][0], block, next_greater + greater);
        store_in_peer(&counts[rank][1], block, next_equal + equal);
      }
    }
    cluster_arrive();
    cluster_wait();
    for (int block = 0; block < rank; block++) next_greater += counts[block][0], next_equal += counts[block][1];
  }
  for (int round = 0; round < rounds; round++) {
    if (rounds > 1) classify(round);
    for (u32 items = greater_items | (next_equal < ties ? equal_items : 0); items; items &= items - 1) {
      const int item = __ffs(items) - 1, at = position(round, item, rank);
      const u32 place = greater_items >> item & 1 ? next_greater++ : k - ties + next_equal++;
      if (place < k) picks[place] = at, slots[place] = slot_of(at);
    }
  }
}
