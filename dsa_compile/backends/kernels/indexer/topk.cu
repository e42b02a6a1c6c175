// An exact top-k by radix selection. A cluster of CLUSTER blocks shares each row and keeps it in registers, up to 32 keys
// a thread. A longer row is read again for each pass; a lone block stops that once few keys are left, and gathers those.
// A pass costs a cluster much more than a lone block, so it first tries a single one, over even bins.
// The work follows each row's own length, however wide the scores are, and a short row is left to one block. Results
// are placed by prefix sums, so they repeat bit for bit.
// The build defines CLUSTER, THREADS, PAGE (the page size) and INDEX, the integer type of the requests and positions.
// With PAGE 0 there are no requests, positions or pages: whole rows are ranked, and a pick is its own slot.
// With ASCENDING the picks are in the order of their positions, and then the ties, whatever the size of the cluster.

#include "common.cuh"

constexpr int BINS = 2048, PASSES = 3, SHARE = BINS / THREADS, SPAN = CLUSTER * THREADS;
constexpr int FEW = 8;  // gathered keys a thread
constexpr int MOST_PICKS = 8192;  // as the contract says
constexpr int MOST_RIVALS = 256;  // the keys in the even bin that holds the cut
constexpr u32 NO_SCORE = 0xff800000;  // minus infinity
constexpr int COPIED_PAGES = 2048;

enum Keys { HELD, LONG, GATHERED };

// A score's bin is `offset` - `slope` * score, cut to 0 to 1 and then stretched over THREADS bins. The best are in the first.
struct EvenBins {
  float slope, offset;

  static constexpr u32 FIRST = 0x4b000000, LAST = FIRST + THREADS - 1;  // the bits of 2 ** 23, where floats are integers

  // NaN saturates to 0.
  DEVICE u32 of(u32 score) const {
    const float depth = __saturatef(fmaf(__uint_as_float(score), -slope, offset));
    return __float_as_uint(fmaf(depth, THREADS - 1, __uint_as_float(FIRST)));
  }
};

// The even bin of the k-th best key. `earlier` counts in the blocks before this one.
struct CutBin {
  u32 index, above, size, earlier_above, earlier_size;
};

struct Shared {
  union {
    u32 histograms[1 + PASSES][BINS + 1], places[MOST_PICKS];
  };
  u32 sums[2][32], found[3], counts[CLUSTER];
  u32 sizes[THREADS], rival_keys[MOST_RIVALS], rival_places[MOST_RIVALS], own_rivals;
  EvenBins bins;
  CutBin cut;
  int pages[PAGE ? COPIED_PAGES : 1];
};

// So many picks are still to be made among the keys that equal `key`.
struct Ties {
  u32 key, count;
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

// The sum over all threads, from what `sum_before` left in `sums`.
DEVICE u32 total_of(const u32* sums) {
  return __reduce_add_sync(~0u, threadIdx.x % 32 < THREADS / 32 ? sums[threadIdx.x % 32] : 0);
}

// Where a thread's item sits in the row. It has RUN neighbours at a time, and its picks follow those of the thread before.
// Blocks interleave, so a short row still spreads over the cluster.
template <int ITEMS> constexpr int RUN = ASCENDING ? ITEMS : 4;
template <int BLOCKS, int ITEMS> DEVICE int offset(u32 item) { return item / RUN<ITEMS> * (BLOCKS * THREADS * RUN<ITEMS>) + item % RUN<ITEMS>; }
template <int BLOCKS, int ITEMS> DEVICE int position(int item, int rank) { return (rank * THREADS + threadIdx.x) * RUN<ITEMS> + offset<BLOCKS, ITEMS>(item); }

#if PAGE
DEVICE int slot_of(const int* pages, u32 at) { return pages[at / PAGE] * PAGE + (int)(at % PAGE); }
#else
DEVICE int slot_of(const int*, u32 at) { return at; }
#endif

// Positions past the end get key 0, so they are never taken.
template <int BLOCKS, int ITEMS>
DEVICE void load(u32 (&keys)[ITEMS], const float* row, int round, int rank, int end) {
  const int first = position<BLOCKS, ITEMS>(round * ITEMS, rank);
  uint4 bits[ITEMS / 4];
  row += first, end -= first;
#pragma unroll
  for (int i = 0; i < ITEMS / 4; i++)
    bits[i] = offset<BLOCKS, ITEMS>(4 * i) < end ? __ldcg((const uint4*)(row + offset<BLOCKS, ITEMS>(4 * i))) : make_uint4(0, 0, 0, 0);
#pragma unroll
  for (int i = 0; i < ITEMS; i++) keys[i] = offset<BLOCKS, ITEMS>(i) < end ? key_of(word(bits[i / 4], i % 4)) : 0u;
}

// Lists in `places` the positions whose keys reach `least`, and gives their number.
template <int ITEMS>
DEVICE int gather(Shared& shared, const float* row, int rounds, int end, u32 least) {
  u32 keys[ITEMS], count = 0;
  for (int round = 0; round < rounds; round++) {
    load<1>(keys, row, round, 0, end);
    u32 items = 0, *sums = shared.sums[round % 2];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) items |= (u32)(keys[i] >= least) << i;
    for (u32 next = count + sum_before((u32)__popc(items), sums); items; items &= items - 1)
      shared.places[next++] = position<1, ITEMS>(round * ITEMS + __ffs(items) - 1, 0);
    count += total_of(sums);
  }
  __syncthreads();
  return count;
}

// A row of k keys or more, of which each thread of BLOCKS blocks holds ITEMS. A LONG one has several rounds, and a
// GATHERED one is the first `end` of `places`. It picks the keys above the cut, and leaves the ties.
template <int BLOCKS, int ITEMS, Keys KEYS = HELD>
DEVICE Ties select_row(Shared& shared, const float* row, const int* pages, int* picks, int* slots, int end, int k) {
  u32 *own = shared.histograms[0], *found = shared.found;
  const auto totals = shared.histograms + 1;
  auto& sums = shared.sums;
  auto& counts = shared.counts;
  const int thread = threadIdx.x, rank = blockIdx.x % BLOCKS;
  u32 keys[ITEMS], places[ITEMS];
  if (KEYS == GATHERED) {
    const auto entry = [&](int i) { return ASCENDING ? thread * ITEMS + i : i * THREADS + thread; };
#pragma unroll
    for (int i = 0; i < ITEMS; i++) places[i] = entry(i) < end ? shared.places[entry(i)] : 0;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) keys[i] = entry(i) < end ? key_of(__ldcg((const u32*)row + places[i])) : 0;
    __syncthreads();
  }
  for (int bin = thread; bin < BINS; bin += THREADS) own[bin] = totals[0][bin] = totals[1][bin] = totals[2][bin] = 0;
  __syncthreads();
  if (BLOCKS > 1) cluster_arrive();
  if (KEYS != GATHERED) {
    pdl_wait();
    if (KEYS == HELD) load<BLOCKS>(keys, row, 0, rank, end);
    if (BLOCKS > 1) cluster_wait();
    for (int page = thread * 32; PAGE && page * PAGE < end; page += THREADS * 32) prefetch(pages + page);
  }

  // Keys above `cut` are taken, and `ties` of those that equal it. Each pass finds the bits of it from `shift` up.
  const int rounds = KEYS == LONG ? (end + BLOCKS * THREADS * ITEMS - 1) / (BLOCKS * THREADS * ITEMS) : 1;
  u32 cut = 0, ties = k;
  int shift = 32;
  bool few = false;
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int bits = pass < 2 ? 11 : 10;
    shift -= bits;
    u32* histogram = BLOCKS > 1 ? own : totals[pass];
    for (int round = 0; round < rounds; round++) {
      if (KEYS == LONG) load<BLOCKS>(keys, row, round, rank, end);
#pragma unroll
      for (int i = 0; i < ITEMS; i++) {
        const u32 bin = (keys[i] >> shift) - (cut << bits);
        atomicAdd(histogram + (bin < 1u << bits ? bin : BINS), 1u);  // a spare bin is cheaper than a branch
      }
    }
    __syncthreads();
    if (BLOCKS > 1) {
      for (int bin = thread; bin < BINS; bin += THREADS) {
        if (const u32 count = own[bin]) {
          own[bin] = 0;
#pragma unroll
          for (int block = 0; block < BLOCKS; block++) add_in_peer(&totals[pass][bin], block, count);
        }
      }
      cluster_arrive();
      cluster_wait();
    }
    const int highest = BINS - 1 - SHARE * thread;
    u32 sizes[SHARE], total = 0;
#pragma unroll
    for (int i = 0; i < SHARE; i++) total += sizes[i] = totals[pass][highest - i];
    u32 above = sum_before(total, sums[0]);
#pragma unroll
    for (int i = 0; i < SHARE; above += sizes[i++])
      if (above < ties && ties <= above + sizes[i]) found[0] = highest - i, found[1] = above, found[2] = sizes[i];
    __syncthreads();
    cut = (cut << bits) + found[0], ties -= found[1];
    if (KEYS == LONG && BLOCKS == 1 && (few = k - ties + found[2] <= FEW * THREADS)) break;
    if (found[2] == ties) {  // the whole bin is taken, so its order does not matter
      cut = (cut << shift) - 1, ties = 0;
      break;
    }
  }
  if constexpr (KEYS == LONG && BLOCKS == 1) {
    if (few) {
      const int count = gather<ITEMS>(shared, row, rounds, end, max(cut << shift, 1u));
      return select_row<1, FEW, GATHERED>(shared, row, pages, picks, slots, count, k);
    }
  }

  u32 count = 0, items = 0;
  const auto classify = [&](int round) {
    if (KEYS == LONG) load<BLOCKS>(keys, row, round, rank, end);
    items = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) items |= (u32)(keys[i] > cut) << i;
  };
  constexpr bool BY_ROUND = ASCENDING && KEYS == LONG;  // a lone block places one round's picks after another's
  for (int round = 0; round < rounds && !BY_ROUND; round++) {
    classify(round);
    count += __popc(items);
  }
  u32 next = sum_before(count, sums[1]);
  count = total_of(sums[1]);
  if (BLOCKS > 1) {
    if (thread > rank && thread < BLOCKS) store_in_peer(&counts[rank], thread, count);
    cluster_arrive();
  }
  // The block lists its picks in shared memory first, so that neighbouring threads store neighbouring ones.
  for (int round = 0; round < rounds; round++) {
    if (KEYS == LONG) classify(round);
    if (BY_ROUND) next = count + sum_before((u32)__popc(items), sums[round % 2]), count += total_of(sums[round % 2]);
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
      if (items >> i & 1) shared.places[next++] = KEYS == GATHERED ? places[i] : position<BLOCKS, ITEMS>(round * ITEMS + i, rank);
  }
  __syncthreads();
  if (BLOCKS > 1) {
    cluster_wait();
    for (int block = 0; block < rank; block++) picks += counts[block], slots += counts[block];
  }
#pragma unroll 2
  for (u32 i = thread; i < count; i += THREADS) picks[i] = shared.places[i], slots[i] = slot_of(pages, shared.places[i]);
  return {cut, ties};
}

// Fills the last picks with the earliest of the tied keys, which are those that torch.topk takes. Few rows have any.
DEVICE void take_ties(Shared& shared, const float* row, const int* pages, int* picks, int* slots, int end, int k, Ties ties) {
  u32 keys[4], taken = k - ties.count;
  for (int round = 0; taken < k && round * 4 * THREADS < end; round++) {
    load<1>(keys, row, round, 0, end);
    u32 items = 0, *sums = shared.sums[round % 2];
#pragma unroll
    for (int i = 0; i < 4; i++) items |= (u32)(keys[i] == ties.key) << i;
    for (u32 next = taken + sum_before((u32)__popc(items), sums); items && next < k; items &= items - 1, next++) {
      const int at = position<1, 4>(round * 4 + __ffs(items) - 1, 0);
      picks[next] = at, slots[next] = slot_of(pages, at);
    }
    taken += total_of(sums);
  }
}

// One warp spreads the bins over 128 samples of a row. Any bins give the right picks, since they keep the scores' order.
DEVICE EvenBins bins_for(const float* row, int end, int k) {
  const float none = -MINUS_INFINITY;
  float samples[4], highest = -none, lowest = none;
#pragma unroll
  for (int i = 0; i < 4; i++) samples[i] = __ldcg(row + (2 * (32 * i + threadIdx.x) + 1) * (u32)end / 256);
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (fabsf(samples[i]) < none) highest = fmaxf(highest, samples[i]), lowest = fminf(lowest, samples[i]);
  // Nearly always, more than a quarter of a row is above the least of the lanes' highest samples.
  if (end >= 4 * k && lowest < none) lowest = highest;
  highest = max_over<32>(highest), lowest = -max_over<32>(-lowest);
  const float range = highest - lowest, slope = __fdividef(1.f, range * (end >= 4 * k ? 1.5f : 2.f));
  const float offset = (highest + range / 2) * slope;
  return slope > 0.f && fabsf(offset) < none ? EvenBins{slope, offset} : EvenBins{0.f, 1.f};
}

// From every block's `sizes`. If the cut is in the last bin, which has the places past the row's end too, `size` stays as it was.
DEVICE CutBin find_cut(Shared& shared, int k) {
  constexpr int BITS = 18;  // two sums share a word
  u32 size = 0, earlier = 0;
#pragma unroll
  for (int block = 0; block < CLUSTER; block++) {
    const u32 its = load_from_peer(&shared.sizes[threadIdx.x], block);
    size += its, earlier += block < blockIdx.x % CLUSTER ? its : 0;
  }
  const u32 both = sum_before(size + (earlier << BITS), shared.sums[0]), above = both % (1 << BITS);
  if (above < k && k <= above + size && threadIdx.x < THREADS - 1) shared.cut = {threadIdx.x, above, size, both >> BITS, earlier};
  __syncthreads();
  return shared.cut;
}

// The last picks are the best of the cut's bin. A warp counts the rivals that beat one, and a tie goes to the earlier.
DEVICE void take_rivals(const Shared& shared, const int* pages, int* picks, int* slots, CutBin cut, int k) {
  for (u32 own = threadIdx.x / 32; own < cut.size; own += THREADS / 32) {
    const u32 key = shared.rival_keys[own], at = shared.rival_places[own];
    u32 better = 0;
    for (u32 other = threadIdx.x % 32; other < cut.size; other += 32)
      better += shared.rival_keys[other] > key - (shared.rival_places[other] < at);
    const u32 place = cut.above + __reduce_add_sync(~0u, better);
    if (place < k && threadIdx.x % 32 == 0) picks[place] = at, slots[place] = slot_of(pages, at);
  }
}

// A row of more than k keys, of which each thread of the cluster holds ITEMS. It picks nothing, and gives false, if too
// many keys are in the bin of the cut.
template <int ITEMS>
DEVICE bool select_in_one_pass(Shared& shared, const float* row, const int* pages, int* picks, int* slots, int end, int k) {
  const int thread = threadIdx.x, rank = blockIdx.x % CLUSTER;
  shared.sizes[thread] = 0;
  if (thread == 0) shared.own_rivals = 0, shared.cut.size = ~0u;
  if (PAGE && end <= COPIED_PAGES * PAGE) {  // each barrier of the cluster would empty L1 of them
    for (int page = thread; page * PAGE < end; page += THREADS) cp_async_streaming_if<4>(true, shared.pages + page, pages + page);
    pages = shared.pages;
  }
  pdl_wait();

  uint4 bits[ITEMS / 4];
#pragma unroll
  for (int i = 0; i < ITEMS / 4; i++) {
    const int first = position<CLUSTER, ITEMS>(4 * i, rank);
    bits[i] = first < end ? __ldcg((const uint4*)(row + first)) : make_uint4(NO_SCORE, NO_SCORE, NO_SCORE, NO_SCORE);
  }
  if (thread < 32) {
    const EvenBins bins = bins_for(row, end, k);
    if (thread == 0) shared.bins = bins;
  }
  cp_async_wait_all();
  __syncthreads();

  const EvenBins bins = shared.bins;
  u32 own_bins[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++) own_bins[i] = bins.of(word(bits[i / 4], i % 4));
  if (end % 4) {
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
      if (i % 4 && position<CLUSTER, ITEMS>(i, rank) >= end) own_bins[i] = EvenBins::LAST;
  }
#pragma unroll
  for (int i = 0; i < ITEMS; i++) atomicAdd(&shared.sizes[own_bins[i] - EvenBins::FIRST], 1u);
  sync_blocks<CLUSTER>();
  const CutBin cut = find_cut(shared, k);
  if (cut.size > MOST_RIVALS || bins.slope == 0.f) {
    sync_blocks<CLUSTER>();
    return false;
  }

  // The first block gets the rivals, in any order.
  u32 taken = 0, rivals = 0;
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    if (own_bins[i] < EvenBins::FIRST + cut.index) taken |= 1u << i;
    if (own_bins[i] == EvenBins::FIRST + cut.index) rivals |= 1u << i;
  }
  for (; rivals; rivals &= rivals - 1) {
    const u32 item = __ffs(rivals) - 1, at = position<CLUSTER, ITEMS>(item, rank);
    u32 score = ITEMS > 8 ? __ldcg((const u32*)row + at) : 0;
#pragma unroll
    for (int i = 0; ITEMS <= 8 && i < ITEMS; i++) score = i == item ? word(bits[i / 4], i % 4) : score;
    const u32 key = key_of(score), next = cut.earlier_size + atomicAdd(&shared.own_rivals, 1u);
    store_in_peer(&shared.rival_keys[next], 0, key), store_in_peer(&shared.rival_places[next], 0, at);
  }
  cluster_arrive();

  for (u32 next = sum_before((u32)__popc(taken), shared.sums[1]); taken; taken &= taken - 1)
    shared.places[next++] = position<CLUSTER, ITEMS>(__ffs(taken) - 1, rank);
  const u32 count = total_of(shared.sums[1]);
  __syncthreads();
  for (u32 i = thread; i < count; i += THREADS)
    picks[cut.earlier_above + i] = shared.places[i], slots[cut.earlier_above + i] = slot_of(pages, shared.places[i]);
  cluster_wait();
  if (rank == 0) take_rivals(shared, pages, picks, slots, cut, k);
  return true;
}

// The whole cluster's work on a row.
DEVICE Ties select_together(Shared& shared, const float* row, const int* pages, int* picks, int* slots, int end, int k) {
  const bool is_done = end <= 4 * SPAN    ? select_in_one_pass<4>(shared, row, pages, picks, slots, end, k)
                       : end <= 8 * SPAN  ? select_in_one_pass<8>(shared, row, pages, picks, slots, end, k)
                       : end <= 12 * SPAN ? select_in_one_pass<12>(shared, row, pages, picks, slots, end, k)
                       : end <= 20 * SPAN ? select_in_one_pass<20>(shared, row, pages, picks, slots, end, k)
                                          : end <= 32 * SPAN && select_in_one_pass<32>(shared, row, pages, picks, slots, end, k);
  if (is_done) return {};
  if (end <= 12 * SPAN) return select_row<CLUSTER, 12>(shared, row, pages, picks, slots, end, k);
  return select_row<CLUSTER, 24, LONG>(shared, row, pages, picks, slots, end, k);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) select_top_k(
    const float* scores, const int* table, const INDEX* requests, const INDEX* positions, int* picks, int* slots,
    i64 stride, i64 table_stride, int length, int k) {
  SHARED(Shared, shared);
  const i64 token = blockIdx.x / CLUSTER;
  // Only the scores come from the kernel ahead.
  const i64 last = PAGE ? __ldcg(positions + token) : length - 1, request = PAGE ? __ldcg(requests + token) : 0;
  const float* row = scores + token * stride;
  const int rank = blockIdx.x % CLUSTER, end = (int)max(0ll, min((i64)length, last + 1));
  const int* pages = table + request * table_stride;
  picks += token * k, slots += token * k;
  Ties ties = {};
  if (end <= k) {
    pdl_wait();
    for (int at = rank * THREADS + threadIdx.x; at < k; at += SPAN) {
      picks[at] = at < end ? at : -1;
      slots[at] = at < end ? slot_of(pages, at) : -1;
    }
  } else if (end <= 12 * THREADS) {
    if (rank > 0) return;
    if (end <= 4 * THREADS) ties = select_row<1, 4>(shared, row, pages, picks, slots, end, k);
    else if (end <= 8 * THREADS) ties = select_row<1, 8>(shared, row, pages, picks, slots, end, k);
    else ties = select_row<1, 12>(shared, row, pages, picks, slots, end, k);
  } else if constexpr (CLUSTER > 1 && !ASCENDING) {
    ties = select_together(shared, row, pages, picks, slots, end, k);
  } else if (CLUSTER > 1 && end <= 8 * SPAN) {
    ties = select_row<CLUSTER, 8>(shared, row, pages, picks, slots, end, k);
  } else if (CLUSTER > 1 && end <= 12 * SPAN) {
    ties = select_row<CLUSTER, 12>(shared, row, pages, picks, slots, end, k);
  } else if (end <= 20 * SPAN) {
    ties = select_row<CLUSTER, 20>(shared, row, pages, picks, slots, end, k);
  } else if (end <= 32 * SPAN) {
    ties = select_row<CLUSTER, 32>(shared, row, pages, picks, slots, end, k);
  } else {
    if (ASCENDING && rank > 0) return;
    ties = select_row<ASCENDING ? 1 : CLUSTER, 24, LONG>(shared, row, pages, picks, slots, end, k);
  }
  if (ties.count && rank == 0) take_ties(shared, row, pages, picks, slots, end, k, ties);
}
