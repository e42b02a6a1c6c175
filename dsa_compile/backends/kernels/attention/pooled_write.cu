// Softmax pooling over a window of bfloat16 rows, a formula on the result, RoPE, and the write to another cache.
//
// A block takes TOKENS tokens, and works on those that have a slot. blockIdx.y is its job, of JOBS: one or two. For each job the
// build defines an entry in the lists WIDTHS (up to 512), ROW_COUNTS, READ_PAGES and WRITTEN_PAGES (page sizes), LAYOUTS,
// CODED_COUNTS (FP8 values in a row) and OTHER_COUNTS, and FORMULA_0 or FORMULA_1. It also defines THREADS and EARLY: the
// kernel ahead touches nothing that this one does, and is waited for only to keep the order.

#include "common.cuh"

#define UNROLLED _Pragma("unroll")
#define EACH_COLUMN UNROLLED for (int i = 0; i < OWN; i++)

enum Layout { PLAIN, FP8_SCALED, FP8_KEYS };
constexpr int OWN = 4, MOST_OTHERS = 2;  // a thread's columns of the pooled row; inputs of a formula beside that row

// Strides and columns count values. The second run starts after the first one's `rows`.
struct Run {
  const float* bias;
  i64 bias_stride, rows, values, gates;
};

struct Job {
  const u16* window;
  const int* table;
  const i64 *requests, *positions, *slots;
  i64 row_size, table_width;
  Run runs[2];
  struct { const u16* data; i64 stride; } others[MOST_OTHERS];
  const float *cos, *sin;
  i64 cos_stride, sin_stride, rope_start, rope_width;
  u8* cache;
  i64 cache_pages;
};

// Threads lie in lanes of rows, with 8 columns each. Every lane keeps a softmax of its own.
struct Shared {
  float4 largest[2 * THREADS], totals[2 * THREADS], weights[2 * THREADS];
  float4 row_sums[2];
};

DEVICE constexpr int entry_of(int job, int first, int second = 0) { return job ? second : first; }
#define OF_JOB(list) entry_of(JOB, list)

template <int JOB>
struct Pooling {
  static constexpr int WIDTH = OF_JOB(WIDTHS), ROWS = OF_JOB(ROW_COUNTS), READ_PAGE = OF_JOB(READ_PAGES);
  static constexpr int PAGE = OF_JOB(WRITTEN_PAGES), LAYOUT = OF_JOB(LAYOUTS), CODED = OF_JOB(CODED_COUNTS), OTHERS = OF_JOB(OTHER_COUNTS);
  static constexpr int ACROSS = WIDTH / 8, LANES = THREADS / ACROSS < ROWS ? THREADS / ACROSS : ROWS;
  static constexpr int TURNS = (ROWS + LANES - 1) / LANES, BATCH = TURNS < 4 ? TURNS : 4;  // a lane's rows; those loaded at once

  struct Place {
    const u16 *values, *gates;
    const float* bias;  // or null
  };

  // Of a token's row of that number, which lies in `slot`.
  static DEVICE Place place_of(const Job& job, int row, int slot, int column) {
    const bool is_first = row < job.runs[0].rows;
    const Run run = is_first ? job.runs[0] : job.runs[1];
    const float* bias = run.bias + (is_first ? row : row - job.runs[0].rows) * run.bias_stride + column;
    const u16* start = job.window + slot * job.row_size + column;
    return {start + run.values, start + run.gates, run.bias && row < ROWS ? bias : nullptr};
  }

  static DEVICE void pool_lanes(Shared& s, const Job& job, i64 request, int position) {
    const int lane = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * 8;
    if (lane >= LANES) return;
    int slots[TURNS];
    UNROLLED for (int turn = 0; turn < TURNS; turn++) {
      const int row = turn * LANES + lane, at = position + 1 - ROWS + row;
      const bool exists = row < ROWS && at >= 0 && at < job.table_width * READ_PAGE;
      slots[turn] = exists ? __ldcg(job.table + request * job.table_width + (u32)at / READ_PAGE) * READ_PAGE + at % READ_PAGE : -1;
    }
    // The later batches are on their way meanwhile. One thread asks for each 64 bytes.
    UNROLLED for (int turn = BATCH; turn < TURNS; turn++) {
      const Place place = place_of(job, turn * LANES + lane, slots[turn], column);
      if (slots[turn] >= 0 && column % 32 == 0) prefetch_to_l2(place.values), prefetch_to_l2(place.gates);
      if (place.bias && column % 16 == 0) prefetch_to_l2(place.bias);
    }
    float largest[8], totals[8] = {}, weights[8] = {};
    UNROLLED for (int i = 0; i < 8; i++) largest[i] = -1e38f;
    UNROLLED for (int done = 0; done < TURNS; done += BATCH) {
      uint4 values[BATCH], gates[BATCH], biases[BATCH][2];
      const auto exists = [&](int n) { return done + n < TURNS && slots[min(done + n, TURNS - 1)] >= 0; };
      UNROLLED for (int n = 0; n < BATCH; n++) {
        const Place place = place_of(job, (done + n) * LANES + lane, slots[min(done + n, TURNS - 1)], column);
        UNROLLED for (int half = 0; half < 2; half++) biases[n][half] = load_or_zeros(place.bias, place.bias + 4 * half);
        values[n] = load_or_zeros(exists(n), place.values), gates[n] = load_or_zeros(exists(n), place.gates);
      }
      UNROLLED for (int i = 0; i < 8; i++) {
        const auto value_of = [&](const uint4& pairs) { return i % 2 ? high_bf16(word(pairs, i / 2)) : low_bf16(word(pairs, i / 2)); };
        float logits[BATCH], higher = largest[i];
        UNROLLED for (int n = 0; n < BATCH; n++) {
          logits[n] = exists(n) ? value_of(gates[n]) + __uint_as_float(word(biases[n][i / 4], i % 4)) : MINUS_INFINITY;
          higher = fmaxf(higher, logits[n]);
        }
        const float rescale = exponential(largest[i] - higher);
        largest[i] = higher, totals[i] *= rescale, weights[i] *= rescale;
        UNROLLED for (int n = 0; n < BATCH; n++) {
          const float share = exponential(logits[n] - higher);
          totals[i] += share * value_of(values[n]), weights[i] += share;
        }
      }
    }
    UNROLLED for (int half = 0; half < 2; half++) {
      const auto four = [&](const float* v) { return make_float4(v[4 * half], v[4 * half + 1], v[4 * half + 2], v[4 * half + 3]); };
      const int at = 2 * threadIdx.x + half;
      s.largest[at] = four(largest), s.totals[at] = four(totals), s.weights[at] = four(weights);
    }
  }

  static DEVICE float exponential(float x) { return power_of_two(x * 1.4426950408889634f); }

  static DEVICE void merge_lanes(const Shared& s, int column, float (&pooled)[OWN]) {
    EACH_COLUMN {
      const auto of = [&](const float4* lanes, int lane) { return ((const float*)lanes)[lane * WIDTH + column + i]; };
      float largest = -1e38f, total = 0.f, weight = 0.f;
      UNROLLED for (int lane = 0; lane < LANES; lane++) largest = fmaxf(largest, of(s.largest, lane));
      UNROLLED for (int lane = 0; lane < LANES; lane++) {
        const float rescale = exponential(of(s.largest, lane) - largest);
        total += rescale * of(s.totals, lane), weight += rescale * of(s.weights, lane);
      }
      pooled[i] = __fdividef(total, weight);
    }
  }

  static DEVICE void apply_formula(Shared& s, const float (&x)[1 + MOST_OTHERS][OWN], float (&result)[OWN]) {
    int turn = 0;
    const auto row_sum = [&](const float (&terms)[OWN]) {
      const float total = sum_over<32>(OWN * threadIdx.x < WIDTH ? terms[0] + terms[1] + (terms[2] + terms[3]) : 0.f);
      if (threadIdx.x % 32 == 0 && threadIdx.x < 128) ((float*)&s.row_sums[turn])[threadIdx.x / 32] = total;
      __syncthreads();
      const float4 parts = s.row_sums[turn];
      turn ^= 1;
      return parts.x + parts.y + (parts.z + parts.w);
    };
    if constexpr (JOB == 0) { FORMULA_0 } else { FORMULA_1 }
  }

  // As `CacheLayout.encode`. The lanes of one scale are neighbours in a warp.
  static DEVICE void store(u8* cache, i64 slot, uint2 pairs, int column, bool is_own) {
    if (LAYOUT == PLAIN) {
      if (is_own) *(uint2*)(cache + 2 * (slot * WIDTH + column)) = pairs;
      return;
    }
    constexpr int GROUP = LAYOUT == FP8_KEYS ? 128 : 64, VALUE_BYTES = 2 * WIDTH - CODED;
    constexpr int SCALE_BYTES = LAYOUT == FP8_KEYS ? 4 : (CODED + 255) / 256 * 4;
    const float x[OWN] = {low_bf16(pairs.x), high_bf16(pairs.x), low_bf16(pairs.y), high_bf16(pairs.y)};
    float largest = 1e-4f;
    EACH_COLUMN largest = fmaxf(largest, is_own && column < CODED ? fabsf(x[i]) : 0.f);
    const u32 scale = (__float_as_uint(max_over<GROUP / OWN>(largest) / 448.f) + 0x7fffff) & 0x7f800000u;
    const float inverse = __uint_as_float(0x7f000000u - scale);
    if (!is_own) return;
    u8* page = cache + slot / PAGE * (PAGE * (VALUE_BYTES + SCALE_BYTES));
    u8 *row = page + slot % PAGE * VALUE_BYTES, *scales = page + PAGE * VALUE_BYTES + slot % PAGE * SCALE_BYTES;
    if (column >= CODED) {
      ((u32*)(row + 2 * column - CODED))[0] = pairs.x, ((u32*)(row + 2 * column - CODED))[1] = pairs.y;
      return;
    }
    *(u32*)(row + column) = to_fp8(x[0] * inverse, x[1] * inverse) | (u32)to_fp8(x[2] * inverse, x[3] * inverse) << 16;
    if (LAYOUT == FP8_KEYS && column == 0) *(u32*)scales = scale;
    if (LAYOUT == FP8_SCALED && column % GROUP == 0) scales[column / GROUP] = scale >> 23;
  }

  static DEVICE void write_token(Shared& s, const Job& job, i64 token, i64 slot, i64 request, int position) {
    const bool is_own = OWN * threadIdx.x < WIDTH;
    const int column = min(OWN * (int)threadIdx.x, WIDTH - OWN);
    uint2 others[MOST_OTHERS] = {};
    float cos[2] = {1.f, 1.f}, sin[2] = {};
    UNROLLED for (int n = 0; n < OTHERS; n++) others[n] = __ldcg((const uint2*)(job.others[n].data + token * job.others[n].stride + column));
    UNROLLED for (int n = 0; n < 2; n++) {
      const int pair = ((column - (int)job.rope_start) >> 1) + n;
      if (pair >= 0 && 2 * pair < job.rope_width) cos[n] = __ldcg(job.cos + token * job.cos_stride + pair), sin[n] = __ldcg(job.sin + token * job.sin_stride + pair);
    }
    pool_lanes(s, job, request, position);
    __syncthreads();

    float x[1 + MOST_OTHERS][OWN] = {}, result[OWN];
    if (is_own) merge_lanes(s, column, x[0]);
    UNROLLED for (int n = 0; n < OTHERS; n++)
      x[n + 1][0] = low_bf16(others[n].x), x[n + 1][1] = high_bf16(others[n].x), x[n + 1][2] = low_bf16(others[n].y), x[n + 1][3] = high_bf16(others[n].y);
    apply_formula(s, x, result);
    const auto rotated = [&](int n) {
      const u32 pair = to_bf16(result[2 * n], result[2 * n + 1]);
      return to_bf16(low_bf16(pair) * cos[n] - high_bf16(pair) * sin[n], high_bf16(pair) * cos[n] + low_bf16(pair) * sin[n]);
    };
    store(job.cache, slot, make_uint2(rotated(0), rotated(1)), column, is_own);
  }

  // Every warp asks for all of the block's tokens at once, one a lane.
  static DEVICE void write_tokens(Shared& s, const Job& job, int tokens) {
    const int first = blockIdx.x * TOKENS, lane = threadIdx.x % 32, own = min(first + min(lane, TOKENS - 1), tokens - 1);
    const i64 slot = __ldcg(job.slots + own), request = __ldcg(job.requests + own), position = __ldcg(job.positions + own);
    for (u32 left = __ballot_sync(~0u, own == first + lane && slot >= 0 && slot < job.cache_pages * PAGE); left; left &= left - 1) {
      const int next = __ffs(left) - 1;
      write_token(s, job, first + next, __shfl_sync(~0u, slot, next), __shfl_sync(~0u, request, next), __shfl_sync(~0u, position, next));
      if (TOKENS > 1) __syncthreads();
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, THREADS > 256 ? 1 : 2) pool_and_write(Job first, Job second, int tokens) {
  DYNAMIC_SHARED(memory);
  if (!EARLY) pdl_wait();
  if (blockIdx.y == 0) Pooling<0>::write_tokens(*(Shared*)memory, first, tokens);
#if JOBS > 1
  else Pooling<1>::write_tokens(*(Shared*)memory, second, tokens);
#endif
  if (EARLY) pdl_wait();
}
