// Latent attention for few heads. A block takes 16 heads of one token through
// every `splits`-th tile of its selected rows. The build defines ROWS (16 or 32 in a tile), STAGES (tiles in shared memory)
// and, for latent.cuh, RANK, TAIL and FP8. With PAGE, the page size, attention is dense: a token's rows are its request's up
// to its position, and `slots` is the block table, `count` pages wide. Unless FILLS, a token with none is left unwritten.
// With SEGMENTS there are always that many splits. If the grid has only one, its block takes them in turn and merges them.
// The build then also defines SHARED_SUMS, for MergedSums.
//
// Rows stay in shared memory as they are stored. Each warp owns 128 latent columns, which is one FP8 group, and 16 of
// the RoPE columns. Its queries and sums stay in registers, and warps exchange only their parts of the scores. FP8
// codes become float16 in one instruction a pair, and their scales are applied to scores and probabilities instead.

#include "common.cuh"
#include "softmax.cuh"
#include "warpgroup.cuh"
#include "latent.cuh"
#include "segments.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, HEADS = 16, VALUE = RANK, WIDTH = RANK + TAIL;
constexpr int GROUP = FP8 ? 8 : 16, ROPE = WARPS * GROUP + FP8;  // in units of 16 bytes; the scales take one
constexpr int UNITS = ROPE + TAIL / 8, PITCH = UNITS | 1;        // an odd pitch spreads rows over the banks
constexpr int OWN = ROWS / WARPS, TILES = ROWS / 8;              // the rows that a warp copies; MMA tiles of rows
constexpr float SLACK = 8.f;  // log2 of how far a score may pass the running maximum before the sums are rescaled
constexpr float GAIN = 64.f;  // keeps small probabilities above float16's subnormals

struct Shared {
  uint4 rows[STAGES][ROWS][PITCH];
  float4 parts[WARPS][TILES][32];
  u32 unused[STAGES][WARPS], lengths[WARPS];
  Mbarrier mbarriers[STAGES][WARPS];
#ifdef SEGMENTS
  float4 merged[SHARED_SUMS][THREADS];
  Merger mergers[HEADS];
#endif
};

// Below rank 512, the last warps have RoPE columns alone.
DEVICE bool has_latent(int warp) { return GROUPS == WARPS || warp < GROUPS; }

// A warp fetches its rows, of which lane l holds slot l % OWN. Unselected rows become zeros and are never read,
// so whatever they hold cannot reach a result.
DEVICE void fetch(Shared& s, int stage, const u8* cache, int slot, int warp, int lane) {
  const u32 unused = __ballot_sync(~0u, slot < 0) & ((1 << OWN) - 1);
  const auto rows = s.rows[stage] + OWN * warp;
  if (unused) {
    for (u32 left = unused; left; left &= left - 1)
      for (int unit = lane; unit < UNITS; unit += 32) rows[__ffs(left) - 1][unit] = make_uint4(0, 0, 0, 0);
    fence_proxy_async();
  }
  if (lane == 0) s.unused[stage][warp] = unused << OWN * warp;
  fetch_rows<OWN>(rows, cache, slot, OWN - __popc(unused), s.mbarriers[stage][warp], lane);
}

// A warp's columns of 16 heads, as A operands. A lane has heads g and g + 8, to be multiplied by `factors`.
struct Queries {
  uint4 latent[8], rope;
  float factors[2];

  DEVICE Queries(const u16* upper, const u16* lower, int warp, int t) {
    const auto fragment = [&](int first) {
      const auto pair = [&](const u16* head, int half) { return __ldcg((const u32*)(head + first) + 4 * half + t); };
      return make_uint4(pair(upper, 0), pair(lower, 0), pair(upper, 1), pair(lower, 1));
    };
    if (TAIL) rope = fragment(VALUE + 16 * warp);
    if (!has_latent(warp)) warp = 0;
#pragma unroll
    for (int k = 0; k < 8; k++) {
      if (FP8) {  // ldmatrix gives a lane four neighbouring codes, so its queries are those columns too
        const uint2 a = __ldcg((const uint2*)upper + 32 * warp + 4 * k + t), b = __ldcg((const uint2*)lower + 32 * warp + 4 * k + t);
        latent[k] = make_uint4(a.x, b.x, a.y, b.y);
      } else {
        latent[k] = fragment(128 * warp + 16 * k);
      }
    }
  }

  // Each head is brought near 2 ** 14 by a power of two, so that bf16's range cannot overflow float16's.
  DEVICE void to_float16() {
#pragma unroll
    for (int head = 0; head < 2; head++) {
      float largest = 1e-30f;
#pragma unroll
      for (int i = 0; i < 16; i++) {
        const u32 pair = word(latent[i / 2], head + i % 2 * 2);
        largest = fmaxf(largest, fmaxf(fabsf(low_bf16(pair)), fabsf(high_bf16(pair))));
      }
      factors[head] = __uint_as_float(__float_as_uint(max_over<4>(largest)) & 0x7f800000u) / 16384.f;
      const float inverse = __fdividef(1.f, factors[head]);
#pragma unroll
      for (int i = 0; i < 16; i++) {
        u32& pair = (&latent[i / 2].x)[head + i % 2 * 2];
        pair = to_f16(low_bf16(pair) * inverse, high_bf16(pair) * inverse);
      }
    }
  }
};

// Units `unit` and `unit` + 1 of 16 rows, as ldmatrix wants them pointed at.
DEVICE const u16* corner(const uint4 (*rows)[PITCH], int unit, int lane) { return (const u16*)&rows[lane % 16][unit + lane / 16]; }

// This warp's part of the scores. A lane has rows 2t and 2t + 1 of each 8.
DEVICE void score(float (&scores)[TILES][4], const Queries& q, const uint4 (*rows)[PITCH], const float (&scales)[TILES][2], int warp, int lane) {
#pragma unroll
  for (int unit = 0; unit < GROUP && has_latent(warp); unit += 2)
#pragma unroll
    for (int n = 0; n < TILES; n += 2) {
      const uint4 b = ldmatrix(corner(rows + 8 * n, GROUP * warp + unit, lane));
      if (FP8) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const uint2 keys = fp8_to_f16(word(b, i));
          mma_f16(scores[n + i % 2], q.latent[(unit + i / 2) % 8], keys.x, keys.y);
        }
      } else {
        mma_bf16(scores[n], q.latent[unit / 2], b.x, b.z), mma_bf16(scores[n + 1], q.latent[unit / 2], b.y, b.w);
      }
    }
#pragma unroll
  for (int i = 0; i < 4 * TILES * FP8; i++) scores[i / 4][i % 4] *= scales[i / 4][i % 2] * q.factors[i % 4 / 2];
#pragma unroll
  for (int n = 0; n < TILES && TAIL; n += 2) {
    const uint4 b = ldmatrix(corner(rows + 8 * n, ROPE + 2 * warp, lane));
    mma_bf16(scores[n], q.rope, b.x, b.z), mma_bf16(scores[n + 1], q.rope, b.y, b.w);
  }
}

// With FP8, sums 2u and 2u + 1 hold the even and the odd columns of unit u.
DEVICE void add_values(float (&sums)[16][4], const float (&probs)[TILES][4], const uint4 (*rows)[PITCH], int warp, int lane) {
#pragma unroll
  for (int n = 0; n < TILES; n += 2) {
    const auto pair = [&](int i) {
      const float* two = probs[n + i / 2] + i % 2 * 2;
      return FP8 ? to_f16(two[0], two[1]) : to_bf16(two[0], two[1]);
    };
    const uint4 a = make_uint4(pair(0), pair(1), pair(2), pair(3));
#pragma unroll
    for (int unit = 0; unit < GROUP; unit += 2) {
      const uint4 b = ldmatrix_trans(corner(rows + 8 * n, GROUP * warp + unit, lane));
#pragma unroll
      for (int i = 0; i < 2; i++) {
        if (FP8) {  // a word has two columns of one row, then of the next
          const uint2 first = fp8_to_f16(__byte_perm(word(b, 2 * i), 0, 0x3120));
          const uint2 second = fp8_to_f16(__byte_perm(word(b, 2 * i + 1), 0, 0x3120));
          mma_f16(sums[2 * (unit + i) % 16], a, first.x, second.x), mma_f16(sums[2 * (unit + i) % 16 + 1], a, first.y, second.y);
        } else {
          mma_bf16(sums[unit + i], a, word(b, 2 * i), word(b, 2 * i + 1));
        }
      }
    }
  }
}

#ifdef SEGMENTS
// Up to the last one that has a selected row. They are left in `s.lengths` too.
DEVICE int used_tiles(Shared& s, const int* slots, int count) {
  u32 length = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += THREADS)
    if (__ldcg(slots + i) >= 0) length = i / ROWS + 1;
  length = __reduce_max_sync(~0u, length);
  if (threadIdx.x % 32 == 0) s.lengths[threadIdx.x / 32] = length;
  __syncthreads();
  return max(max(s.lengths[0], s.lengths[1]), max(s.lengths[2], s.lengths[3]));
}

// The tile that a block takes `turns` after this one, if it goes `step` at a time through `tiles` and then starts over
// one further. NO_TILE has no rows.
constexpr int NO_TILE = 1 << 24;
DEVICE int tile_after(int tile, int turns, int step, int tiles) {
#pragma unroll
  for (int i = 0; i < turns; i++) {
    const int next_first = (u32)tile % SEGMENTS + 1;
    tile = tile + step < tiles ? tile + step : tile < tiles && next_first < min(SEGMENTS, tiles) ? next_first : NO_TILE;
  }
  return tile;
}

// A thread's merged sums. There are too many for its registers, so the first SHARED_SUMS of its 16 vectors are in shared memory.
struct MergedSums {
  Shared& s;
  float4 others[17 - SHARED_SUMS];

  DEVICE float4& operator[](int n) { return n < SHARED_SUMS ? s.merged[n][threadIdx.x] : others[n - SHARED_SUMS]; }
};
#endif

// `out` is [tokens, heads, splits, RANK], each split normalised by itself; `lse` holds log2 of their sums.
extern "C" __global__ void __launch_bounds__(THREADS, 3) attend(
    const u16* q, const u8* cache, const int* slots, const void* sinks, u16* out, float* lse,
    int heads, int count, float scale, const i64* requests, const i64* positions, const int* places) {
  DYNAMIC_SHARED(memory);
  Shared& s = *(Shared*)memory;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int blocks = (heads + HEADS - 1) / HEADS, head = blockIdx.x % blocks * HEADS + g, split = blockIdx.y, splits = gridDim.y;
  const i64 token = blockIdx.x / blocks;
  if (lane < STAGES) mbarrier_init(s.mbarriers[lane][warp]);
  __syncwarp();
  pdl_wait();
#ifdef SKIPS  // a token whose place is -1 is left unwritten
  if (__ldcg(places + token) < 0) return;
#endif

#ifdef PAGE
  const i64 last = __ldcg(positions + token);
  slots += __ldcg(requests + token) * count;
  count = last < 0 ? 0 : last < (i64)count * PAGE ? (int)last + 1 : count * PAGE;
  if (!FILLS && count == 0) return;
  constexpr u32 EACH = PAGE;
#else
  slots += token * count;
  constexpr u32 EACH = 1;
#endif
#ifdef SEGMENTS
  const bool merges = splits == 1;
#ifdef PAGE
  const int step = merges ? SEGMENTS : 1, limit = merges ? (count + ROWS - 1) / ROWS : NO_TILE;
#else
  const int step = merges ? SEGMENTS : 1, limit = merges ? used_tiles(s, slots, count) : NO_TILE;
#endif
  const auto later = [&](int tile, int turns) { return tile_after(tile, turns, step, limit); };
#else
  constexpr bool merges = false;
  const auto later = [](int tile, int turns) { return tile + turns; };
#endif
  // An entry of `slots` stands for EACH rows. It is loaded a tile ahead, and no arithmetic waits for it until then.
  const auto pick_at = [&](int tile, int row) { return (tile * splits + split) * ROWS + row; };
  const auto entry_at = [&](int tile, int row) { return pick_at(tile, row) < count ? __ldcg(slots + pick_at(tile, row) / EACH) : -1; };
  const int own_row = OWN * warp + lane % OWN;
  const auto own_slot = [&](int tile, int entry) { return (int)(entry * EACH + pick_at(tile, own_row) % EACH); };

  int ahead[STAGES];
#pragma unroll
  for (int i = 0; i < STAGES; i++) ahead[i] = entry_at(later(0, i), own_row);
  Queries queries(q + (token * heads + min(head, heads - 1)) * WIDTH, q + (token * heads + min(head + 8, heads - 1)) * WIDTH, warp, t);
#pragma unroll
  for (int i = 0; i < STAGES - 1; i++) fetch(s, i, cache, own_slot(later(0, i), ahead[i]), warp, lane);
  int next_entry = ahead[STAGES - 1];

#ifdef PAGE
  if (FP8) queries.to_float16();
  const int tiles = ((count + ROWS - 1) / ROWS + splits - 1 - split) / splits;
#else
  // A context shorter than the top-k leaves the last tiles empty.
  u32 length = 0;
#pragma unroll 8
  for (int i = threadIdx.x; !merges && i / ROWS * splits * ROWS < count; i += THREADS)
    if (entry_at(i / ROWS, i % ROWS) >= 0) length = i / ROWS + 1;
  length = __reduce_max_sync(~0u, length);
  if (lane == 0 && !merges) s.lengths[warp] = length;
  if (FP8) queries.to_float16();
  __syncthreads();
  const int tiles = max(max(s.lengths[0], s.lengths[1]), max(s.lengths[2], s.lengths[3]));
#endif

  // The sums count in units of `top` / GAIN, where `top` is the largest FP8 scale so far.
  float sums[16][4] = {}, row_maxes[2], row_sums[2], top = FP8 ? 1e-30f : GAIN;
#pragma unroll
  for (int h = 0; h < 2; h++) start_softmax(row_maxes[h], row_sums[h], sinks, min(head + 8 * h, heads - 1));
#ifdef SEGMENTS
  MergedSums merged = {s};
  if (merges) {
#pragma unroll
    for (int n = 0; n < SHARED_SUMS; n++) merged[n] = make_float4(0.f, 0.f, 0.f, 0.f);
    if (warp == 0 && t == 0) s.mergers[g] = s.mergers[g + 8] = Merger();
  }
#endif
  for (int turn = 0, tile = 0, stage = 0; turn < tiles; turn++, tile = later(tile, 1), stage = (stage + 1) % STAGES) {
    mbarrier_wait(s.mbarriers[stage][warp], turn / STAGES);
    __syncthreads();
    if (turn + STAGES - 1 < tiles) fetch(s, (stage + STAGES - 1) % STAGES, cache, own_slot(later(tile, STAGES - 1), next_entry), warp, lane);
    next_entry = entry_at(later(tile, STAGES), own_row);

    float scores[TILES][4] = {}, scales[TILES][2], largest = top;
#pragma unroll
    for (int i = 0; i < 2 * TILES * FP8; i++) {
      scales[i / 2][i % 2] = ((const float*)&s.rows[stage][i / 2 * 8 + 2 * t + i % 2][ROPE - 1])[has_latent(warp) ? warp : 0];
      largest = fmaxf(largest, fabsf(scales[i / 2][i % 2]));
    }
    score(scores, queries, s.rows[stage], scales, warp, lane);
#pragma unroll
    for (int n = 0; n < TILES; n++) s.parts[warp][n][lane] = make_float4(scores[n][0], scores[n][1], scores[n][2], scores[n][3]);
    const u32 unused = s.unused[stage][0] | s.unused[stage][1] | s.unused[stage][2] | s.unused[stage][3];
    __syncthreads();

#pragma unroll
    for (int n = 0; n < TILES; n++) {
#pragma unroll
      for (int other = 1; other < WARPS; other++) {
        const float4 part = s.parts[(warp + other) % WARPS][n][lane];
        scores[n][0] += part.x, scores[n][1] += part.y, scores[n][2] += part.z, scores[n][3] += part.w;
      }
#pragma unroll
      for (int i = 0; i < 4; i++) scores[n][i] = logit(scores[n][i], scale);
    }
    if (__ballot_sync(~0u, unused)) {
#pragma unroll
      for (int i = 0; i < 4 * TILES; i++)
        if (unused >> (i / 4 * 8 + 2 * t + i % 2) & 1) scores[i / 4][i % 4] = MINUS_INFINITY;
    }
    float highest[2] = {MINUS_INFINITY, MINUS_INFINITY};
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++) highest[i % 4 / 2] = fmaxf(highest[i % 4 / 2], scores[i / 4][i % 4]);
    if (__ballot_sync(~0u, highest[0] > row_maxes[0] + SLACK || highest[1] > row_maxes[1] + SLACK || largest > top)) {
      largest = max_over<4>(largest);
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const float higher = fmaxf(row_maxes[h], max_over<4>(highest[h])), rescale = power_of_two(row_maxes[h] - higher);
        const float factor = rescale * __fdividef(top, largest);
        row_maxes[h] = higher, row_sums[h] *= rescale;
#pragma unroll
        for (int i = 0; i < 32; i++) sums[i / 2][2 * h + i % 2] *= factor;
      }
      top = largest;
    }
    const float unit = __fdividef(GAIN, top);
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++) {
      float& share = scores[i / 4][i % 4];
      row_sums[i % 4 / 2] += share = power_of_two(share - row_maxes[i % 4 / 2]);
      if (FP8) share *= scales[i / 4][i % 2] * unit;
    }
    if (has_latent(warp)) add_values(sums, scores, s.rows[stage], warp, lane);

#ifdef SEGMENTS
    if (merges && tile + SEGMENTS >= limit) {  // a segment ends. It is rounded as if it were stored, and the next starts afresh
      float factors[2];
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const float row_sum = sum_over<4>(row_sums[h]);
        factors[h] = __fdividef(top / GAIN, fmaxf(row_sum, 1e-30f));
        // Each warp has rounded the softmax in its own way, and a stored segment has the first one's.
        if (warp == 0 && t == 0) s.mergers[g + 8 * h].next(row_maxes[h] + log2f(row_sum));
        row_maxes[h] = -1e38f, row_sums[h] = 0.f;
      }
      __syncthreads();
      const Merger upper = s.mergers[g], lower = s.mergers[g + 8];
#pragma unroll
      for (int n = 0; n < 16; n++) {
        float4 total = merged[n];
        upper.add(total.x, total.y, to_bf16(sums[n][0] * factors[0], sums[n][1] * factors[0]));
        lower.add(total.z, total.w, to_bf16(sums[n][2] * factors[1], sums[n][3] * factors[1]));
        merged[n] = total, sums[n][0] = sums[n][1] = sums[n][2] = sums[n][3] = 0.f;
      }
      top = FP8 ? 1e-30f : GAIN;
    }
#endif
  }

#pragma unroll
  for (int h = 0; h < 2; h++) {
    float row_sum = sum_over<4>(row_sums[h]), factor = __fdividef(top / GAIN, fmaxf(row_sum, 1e-30f));
#ifdef SEGMENTS
    if (merges) {
      __syncthreads();
      const Merger merger = s.mergers[g + 8 * h];
      row_maxes[h] = merger.highest, row_sum = merger.weight, factor = merger.inverse();
#pragma unroll
      for (int n = 0; n < 16; n++) sums[n][2 * h] = h ? merged[n].z : merged[n].x, sums[n][2 * h + 1] = h ? merged[n].w : merged[n].y;
    }
#endif
    const i64 place = (token * heads + head + 8 * h) * splits + split;
    if (head + 8 * h >= heads || !has_latent(warp)) continue;
    if (warp == 0 && t == 0) lse[place] = row_maxes[h] + log2f(row_sum);
    u32* row = (u32*)(out + place * VALUE + 128 * warp);
#pragma unroll
    for (int n = 0; n < 16; n += 2) {
      const float a = sums[n][2 * h] * factor, b = sums[n][2 * h + 1] * factor;
      const float c = sums[n + 1][2 * h] * factor, d = sums[n + 1][2 * h + 1] * factor;
      if (FP8) *(uint2*)(row + 4 * n + 2 * t) = make_uint2(to_bf16(a, c), to_bf16(b, d));
      else row[4 * n + t] = to_bf16(a, b), row[4 * n + 4 + t] = to_bf16(c, d);
    }
  }
}
