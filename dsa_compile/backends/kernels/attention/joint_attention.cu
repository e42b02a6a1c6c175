// Attention of a few heads over rows of 512 columns that are both keys and values, from SOURCES caches.
//
// A block takes 8 * HEAD_TILES heads of one token through every SPLITS-th tile of 16 rows. Each warp owns 128 columns.
// Its lanes copy them into shared memory of their own, STAGES - 1 tiles ahead, and unpack them into the tensor cores' tall
// operand, so 8 heads waste nothing. The warps exchange only their parts of the scores.
//
// Beside what the header asks for, the build defines RESIDENT (blocks to an SM) and PRELOAD (all but the queries, lists and
// rows may be read before the kernel ahead has ended).

#include "joint_attention.cuh"

constexpr int WARPS = GROUPS, THREADS = 32 * WARPS, HEADS = 8 * HEAD_TILES;
constexpr int ROUNDS = SPLITS >= 5 ? 1 : 5, BATCH = ROUNDS * THREADS;  // the rows that a block locates at a time

// A lane copies these 16-byte words of each of its two rows. In fp8_scaled, only the last warp needs a third.
constexpr int WORDS = SCALED ? 3 : 4;

struct Shared {
  uint4 words[STAGES][2][WORDS][THREADS];
  u32 exponents[STAGES][2][THREADS];
  const u8* rows[BATCH];    // null for an unused entry
  int to_exponents[BATCH];  // from the row's start
  HeadRow heads[HEADS];     // the queries, and at last the results
  float4 parts[2][WARPS][HEADS][4];
  int lengths[WARPS];
};

static_assert(sizeof(Shared) == SHARED_BYTES);

// A warp has two groups of 64 columns. Of each, a lane has 8 pairs, in the order in which 16-byte loads bring them.
DEVICE bool is_coded(int warp, int group) { return SCALED && (group == 0 || warp < WARPS - 1); }

DEVICE int column_of(int warp, int group, int t, int pair) {
  return 128 * warp + 64 * group + (is_coded(warp, group) ? 16 * t + 2 * pair : pair / 4 * 32 + 8 * t + pair % 4 * 2);
}

// Start copying a lane's share of rows g and g + 8 of a tile. An unused row becomes zeros.
DEVICE void fetch_tile(Shared& s, int tile, int stage, int warp, int g, int t) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int local = ROWS * tile + 8 * half + g;
    const u8* row = s.rows[local];
    const auto words = s.words[stage][half];
    if (SCALED) {
      const u8* start = row + 128 * warp + 16 * t;
      cp_async_or_zero(row, &words[0][threadIdx.x], start), cp_async_or_zero(row, &words[1][threadIdx.x], start + 64);
      if (warp == WARPS - 1) cp_async_or_zero(row, &words[2][threadIdx.x], start + 128);
      cp_async_streaming_if<4>(row, &s.exponents[stage][half][threadIdx.x], row + s.to_exponents[local] + warp / 2 * 4);
    } else {
#pragma unroll
      for (int i = 0; i < WORDS; i++) cp_async_or_zero(row, &words[i][threadIdx.x], row + 256 * warp + 16 * t + 64 * i);
    }
  }
}

// A lane's share of one row as pairs of bfloat16.
DEVICE void unpack_row(u32 (&pairs)[2][8], const Shared& s, int stage, int half, bool is_used, int warp) {
  const auto words = s.words[stage][half];
  const u32 exponents = SCALED && is_used ? s.exponents[stage][half][threadIdx.x] >> warp % 2 * 16 : 0;
#pragma unroll
  for (int group = 0; group < 2; group++) {
    const int first = SCALED ? group : 2 * group;
    const uint4 stored = words[first][threadIdx.x];
    if (is_coded(warp, group)) {
      const u32 factor = min((exponents >> 8 * group & 255) + 120 - SHRINK, 255u) * 0x00800080u;
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const u32 codes = word(stored, i / 2);
        pairs[group][i] = mul_bf16(as_tiny_bf16(i % 2 ? sign_extended<2, 3>(codes) : sign_extended<0, 1>(codes)), factor);
      }
    } else {
      const uint4 more = words[first + 1][threadIdx.x];
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const u32 pair = word(i < 4 ? stored : more, i % 4);
        pairs[group][i] = SCALED ? mul_bf16(pair, (127 - SHRINK) * 0x00800080u) : pair;
      }
    }
  }
}

// Pairs 2 * step and 2 * step + 1 of 16 rows, with the rows and the columns exchanged.
DEVICE uint4 transposed_tile(const u32 (&upper)[8], const u32 (&lower)[8], int step) {
  return make_uint4(movmatrix(upper[2 * step]), movmatrix(upper[2 * step + 1]), movmatrix(lower[2 * step]), movmatrix(lower[2 * step + 1]));
}

// The running softmax of 8 heads. A lane has the maximum and a share of the sum of head g. Of the sums of values it has
// heads 2t and 2t + 1, and column g of each tile that `transposed_tile` gives.
struct HeadTile {
  u32 queries[2][8];
  float sums[2][4][4] = {}, row_max, row_sum;

  // The products' column n stands for head n / 2 + n % 2 * 4, which spreads `score`'s stores over the banks.
  DEVICE void load_queries(const HeadRow* heads, int warp, int g, int t) {
#pragma unroll
    for (int i = 0; i < 16; i++) queries[i / 8][i % 8] = ((const u32*)heads[g / 2 + g % 2 * 4])[column_of(warp, i / 8, t, i % 8) / 2];
  }

  // This warp's part. For each head, `parts` has rows 0, 8, 1, 9 and so on.
  DEVICE void score(float4 (*parts)[4], const u32 (&upper)[2][8], const u32 (&lower)[2][8], const bool (&used)[2], int g, int t) const {
    float scores[2][4] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int group = i % 2, pair = i / 2 * 2;
      const uint4 rows = make_uint4(upper[group][pair], lower[group][pair], upper[group][pair + 1], lower[group][pair + 1]);
      mma_bf16(scores[group], rows, queries[group][pair], queries[group][pair + 1]);
    }
    const auto total = [&](int i) { return used[i / 2] ? scores[0][i] + scores[1][i] : MINUS_INFINITY; };
    ((float2*)parts[t])[g] = make_float2(total(0), total(2));
    ((float2*)parts[4 + t])[g] = make_float2(total(1), total(3));
  }

  // From the scores of head g, its shares of the rows as a B operand.
  DEVICE uint2 shares(const float4 (*parts)[HEADS][4], int head, float scale, int t) {
    float4 total = parts[0][head][t];
#pragma unroll
    for (int warp = 1; warp < WARPS; warp++) {
      const float4 part = parts[warp][head][t];
      total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
    }
    float scores[4] = {total.x * scale, total.z * scale, total.y * scale, total.w * scale};
    const float highest = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
    if (__ballot_sync(~0u, highest > row_max + SLACK)) {
      const float higher = fmaxf(row_max, max_over<4>(highest)), rescale = power_of_two(row_max - higher);
      row_max = higher, row_sum *= rescale;
      multiply_sums(rescale, t);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) row_sum += scores[i] = power_of_two(scores[i] - row_max);
    return make_uint2(to_bf16(scores[0], scores[1]), to_bf16(scores[2], scores[3]));
  }

  // `factor` is that of head g.
  DEVICE void multiply_sums(float factor, int t) {
    const float factors[2] = {__shfl_sync(~0u, factor, 8 * t), __shfl_sync(~0u, factor, 8 * t + 4)};
#pragma unroll
    for (int i = 0; i < 32; i++) sums[i / 16][i / 4 % 4][i % 4] *= factors[i % 2];
  }

  DEVICE void store_results(HeadRow* heads, int warp, int g, int t) {
    row_sum = sum_over<4>(row_sum);
    multiply_sums(__fdividef(GROWTH, fmaxf(row_sum, 1e-15f)), t);
#pragma unroll
    for (int i = 0; i < 32; i++) {
      const int group = i / 16, step = i / 4 % 4, column = column_of(warp, group, g / 2, 2 * step + i % 4 / 2) + g % 2;
      ((u16*)heads[2 * t + i % 2])[column] = to_bf16(sums[group][step][i % 4], 0.f);
    }
  }
};

#ifdef attend_jointly  // a build names its kernel by such a macro
// With several splits, `parts` is [tokens, heads, SPLITS, 512], each normalised by itself, and `lse` has log2 of their sums.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) attend_jointly(
    const u16* q, i64 token_stride, i64 head_stride, Sources sources, const void* sinks, Rotation before, Rotation after,
    Output out, u16* parts, float* lse, float scale, float eps) {
  DYNAMIC_SHARED(memory);
  Shared& s = *(Shared*)memory;
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32, g = lane / 4, t = lane % 4, split = blockIdx.y;
  const int heads = out.heads, blocks = (heads + HEADS - 1) / HEADS, first_head = blockIdx.x % blocks * HEADS;
  const i64 token = gridDim.x / blocks - 1 - blockIdx.x / blocks;  // a prompt's last tokens see the most, and go first

  if (!PRELOAD) pdl_wait();
  const Entries entries(sources, token);
  int slots[ROUNDS];
  const auto entry_of = [&](int done, int round) {
    const int local = done + round * THREADS + thread;
    return (local / ROWS * SPLITS + split) * ROWS + local % ROWS;
  };
  const auto find_slots = [&](int done, bool from_table) {
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) slots[round] = entries.slot_of(entry_of(done, round), from_table, from_table ? -1 : slots[round]);
  };
  // Gives the number of tiles up to the last one that has a row.
  const auto publish_rows = [&](int done) {
    u32 length = 0;
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      const int local = round * THREADS + thread;
      s.rows[local] = entries.row_of(sources, entry_of(done, round), slots[round], s.to_exponents[local]);
      if (slots[round] >= 0) length = local / ROWS + 1;
    }
    length = __reduce_max_sync(~0u, length);
    if (lane == 0) s.lengths[warp] = length;
    __syncthreads();
    return max(max(s.lengths[0], s.lengths[1]), max(s.lengths[2], s.lengths[3]));
  };
  const auto fetch = [&](int tile, int tiles) {
    if (tile < tiles) fetch_tile(s, tile, tile % STAGES, warp, g, t);
    cp_async_commit();
  };

  find_slots(0, true);
  RawQueries<HEADS / WARPS> raw;
  AnglesAfter angles;
  HeadTile head_tiles[HEAD_TILES];
  raw.load_angles(before, token, lane);
  if (SPLITS == 1) angles.load(after, token, 4 * thread);
#pragma unroll
  for (int h = 0; h < HEAD_TILES; h++) start_softmax(head_tiles[h].row_max, head_tiles[h].row_sum, sinks, min(first_head + 8 * h + g, heads - 1));
  if (PRELOAD && ROUNDS == 1 && slots[0] >= 0 && thread < 2 * ROWS) {  // a short run of tiles is all waiting, and no streaming
    int to_exponents;
    const u8* row = entries.row_of(sources, entry_of(0, 0), slots[0], to_exponents);
#pragma unroll
    for (int i = 0; i < VALUE_BYTES; i += 64) prefetch_to_l2(row + i);
    if (SCALED) prefetch_to_l2(row + to_exponents);
  }
  if (PRELOAD) pdl_wait();
  find_slots(0, false);
  raw.load(q + token * token_stride + first_head * head_stride, head_stride, heads - first_head, warp, lane);

  int tiles = publish_rows(0);
#pragma unroll
  for (int tile = 0; tile < STAGES - 1; tile++) fetch(tile, tiles);
  raw.prepare(s.heads, eps, warp, lane);
  __syncthreads();
#pragma unroll
  for (int h = 0; h < HEAD_TILES; h++) head_tiles[h].load_queries(s.heads + 8 * h, warp, g, t);

  for (int done = 0;;) {
    for (u32 tile = 0; (int)tile < tiles; tile++) {
      fetch(tile + STAGES - 1, tiles);
      const bool used[2] = {s.rows[ROWS * tile + g] != nullptr, s.rows[ROWS * tile + 8 + g] != nullptr};
      cp_async_wait<STAGES - 1>();
      u32 upper[2][8], lower[2][8];
      unpack_row(upper, s, tile % STAGES, 0, used[0], warp), unpack_row(lower, s, tile % STAGES, 1, used[1], warp);
#pragma unroll
      for (int h = 0; h < HEAD_TILES; h++) head_tiles[h].score(s.parts[tile % 2][warp] + 8 * h, upper, lower, used, g, t);
      uint4 values[8];
#pragma unroll
      for (int i = 0; i < 8; i++) values[i] = transposed_tile(upper[i / 4], lower[i / 4], i % 4);
      __syncthreads();
#pragma unroll
      for (int h = 0; h < HEAD_TILES; h++) {
        const uint2 shares = head_tiles[h].shares(s.parts[tile % 2], 8 * h + g, scale * (LOG2_E * GROWTH), t);
#pragma unroll
        for (int i = 0; i < 8; i++) mma_bf16(head_tiles[h].sums[i / 4][i % 4], values[i], shares.x, shares.y);
      }
    }
    if ((done += BATCH) * SPLITS >= entries.total) break;
    find_slots(done, true), find_slots(done, false);
    __syncthreads();
    tiles = publish_rows(done);
#pragma unroll 1
    for (int tile = 0; tile < STAGES - 1; tile++) fetch(tile, tiles);
  }

  // Each warp overwrites only the columns that it has read itself.
  __syncwarp();
#pragma unroll
  for (int h = 0; h < HEAD_TILES; h++) {
    head_tiles[h].store_results(s.heads + 8 * h, warp, g, t);
    const int head = first_head + 8 * h + g;
    if (SPLITS > 1 && warp == 0 && t == 0 && head < heads)
      lse[(token * heads + head) * SPLITS + split] = head_tiles[h].row_max + log2f(head_tiles[h].row_sum);
  }
  __syncwarp();
#pragma unroll
  for (int local = 0; local < HEADS; local++) {
    const int head = first_head + local;
    if (head >= heads) break;
    const uint2 pairs = ((const uint2*)s.heads[local])[thread];
    if (SPLITS == 1) store_group(out, pairs, angles, token, head, warp, lane);
    else ((uint2*)parts)[((token * heads + head) * SPLITS + split) * THREADS + thread] = pairs;
  }
}
#else
// A warp takes 128 columns of one head through all the splits. A block is WARPS_TO_COMBINE warps.
extern "C" __global__ void __launch_bounds__(32 * WARPS_TO_COMBINE, 1) combine_jointly(const u16* parts, const float* lse, Rotation after, Output out) {
  constexpr int OWN = (SPLITS + 31) / 32;
  const int lane = threadIdx.x % 32, unit = blockIdx.x * WARPS_TO_COMBINE + threadIdx.x / 32, group = unit % WARPS;
  const i64 row = unit / WARPS, token = (int)row / (int)out.heads;
  AnglesAfter angles;
  angles.load(after, token, 128 * group + 4 * lane);  // the attention ahead has waited for whatever made them
  pdl_wait();
  float weights[OWN], highest = -1e38f, total = 0.f, sums[4] = {};
  uint2 values[SPLITS];
#pragma unroll
  for (int i = 0; i < OWN; i++) weights[i] = 32 * i + lane < SPLITS ? __ldcg(lse + row * SPLITS + 32 * i + lane) : MINUS_INFINITY;
#pragma unroll
  for (int i = 0; i < SPLITS; i++) values[i] = __ldcg((const uint2*)parts + (row * SPLITS + i) * THREADS + 32 * group + lane);

#pragma unroll
  for (int i = 0; i < OWN; i++) highest = fmaxf(highest, weights[i]);
  highest = max_over<32>(highest);
#pragma unroll
  for (int i = 0; i < OWN; i++) weights[i] = power_of_two(weights[i] - highest);
#pragma unroll
  for (int i = 0; i < SPLITS; i++) {
    const float weight = __shfl_sync(~0u, weights[i / 32], i % 32);
    total += weight;
    sums[0] += weight * low_bf16(values[i].x), sums[1] += weight * high_bf16(values[i].x);
    sums[2] += weight * low_bf16(values[i].y), sums[3] += weight * high_bf16(values[i].y);
  }
  const float inverse = __fdividef(1.f, fmaxf(total, 1e-30f));
  const uint2 pairs = make_uint2(to_bf16(sums[0] * inverse, sums[1] * inverse), to_bf16(sums[2] * inverse, sums[3] * inverse));
  store_group(out, pairs, angles, token, row - token * out.heads, group, lane);
}
#endif
