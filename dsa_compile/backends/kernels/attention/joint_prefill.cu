// Attention of a few heads over rows in fp8_scaled, for a step of many tokens. A block is one warp, which takes 8 heads of
// one token through all its rows, so nothing is exchanged or worked out twice. The heads are the tensor cores' narrow side.
//
// The warp first lists the rows that exist, so a token with none costs next to nothing. It copies a tile of 16 while it
// works on the tile before. Codes are multiplied as they are: a group's scale goes on its part of the scores, and on the
// shares with which its values are summed.
//
// Beside what the header asks for, the build defines ROW_LANES, the lanes that copy one row side by side.

#include "joint_attention.cuh"

static_assert(SCALED);
constexpr int HEADS = 8, BATCH = 640;  // BATCH entries are listed at a time
// A row is copied in units of 16 bytes: four for each group of codes, then the tail's. One more holds the exponents.
constexpr int CODED_UNITS = CODED / 16, UNITS = VALUE_BYTES / 16, CODED_GROUPS = CODED / 64, TAIL_STEPS = (WIDTH - CODED) / 16;

using Tile = uint4[ROWS][UNITS + 1];

struct Shared {
  Tile tiles[2];  // the queries and the results pass through the second
  const u8* rows[BATCH];
  int to_exponents[BATCH];  // from the row's start
};

static_assert(sizeof(Shared) == SHARED_BYTES && HEADS * sizeof(HeadRow) <= sizeof(Tile));

// Lists the rows among BATCH entries, and gives their number. The last row fills up its tile.
DEVICE int list_rows(Shared& s, const Sources& sources, const Entries& entries, int first, int lane) {
  constexpr int AT_ONCE = 10;
  int count = 0;
#pragma unroll 1
  for (int start = first; start < min(first + BATCH, entries.total); start += 32 * AT_ONCE) {
    int slots[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) slots[i] = entries.slot_of(start + 32 * i + lane, false, entries.slot_of(start + 32 * i + lane, true, -1));
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const u32 used = __ballot_sync(~0u, slots[i] >= 0);
      const int place = count + __popc(used & ((1u << lane) - 1));
      if (slots[i] >= 0) s.rows[place] = entries.row_of(sources, start + 32 * i + lane, slots[i], s.to_exponents[place]);
      count += __popc(used);
    }
  }
  __syncwarp();
  if (lane < (-count & (ROWS - 1))) s.rows[count + lane] = s.rows[count - 1], s.to_exponents[count + lane] = s.to_exponents[count - 1];
  __syncwarp();
  return count;
}

// Starts to copy the tile whose rows are listed from `first` on, if there are any.
DEVICE void fetch_tile(Shared& s, u32 first, int count, u32 lane) {
  if ((int)first < count) {
    Tile& tile = s.tiles[first / ROWS % 2];
    const u8* const* rows = s.rows + first;
#pragma unroll
    for (int done = 0; done < ROWS; done += 32 / ROW_LANES) {
      const int row = done + lane / ROW_LANES;
      const uint4* source = (const uint4*)rows[row] + lane % ROW_LANES;
#pragma unroll
      for (int unit = 0; unit < 32; unit += ROW_LANES) cp_async(tile[row] + unit + lane % ROW_LANES, source + unit);
    }
#pragma unroll
    for (int done = 0; done < ROWS; done += 8) cp_async(tile[done + lane / 4] + 32 + lane % 4, (const uint4*)rows[done + lane / 4] + 32 + lane % 4);
    const int row = lane % ROWS;
    cp_async_streaming_if<8>(lane < ROWS, tile[row] + UNITS, rows[row] + s.to_exponents[first + row]);
  }
  cp_async_commit();
}

// For `ldmatrix`: rows 0 to 7 and 8 to 15 of a unit, and then those of the next unit.
DEVICE const u16* two_units(const Tile& tile, int unit, u32 lane) { return (const u16*)(tile[lane % ROWS] + unit + lane / ROWS); }

// B operands, of which a lane holds head g's. Codes become float16 in one instruction, so the queries that meet them are
// float16 too, under a power of two that fits them to its range.
struct Queries {
  uint2 coded[CODED_UNITS], tail[TAIL_STEPS];
  float gains[2];  // which undo that power for heads 2t and 2t + 1

  DEVICE void load(const HeadRow* heads, int g, int t) {
    float largest = 0.f;
#pragma unroll
    for (int unit = 0; unit < CODED_UNITS; unit++) {
      const uint2 four = coded[unit] = ((const uint2*)heads[g])[4 * unit + t];
      largest = fmaxf(largest, fmaxf(fmaxf(fabsf(low_bf16(four.x)), fabsf(high_bf16(four.x))), fmaxf(fabsf(low_bf16(four.y)), fabsf(high_bf16(four.y)))));
    }
    const u32 gain = (max(__float_as_uint(max_over<4>(largest)) >> 23, 15u) - 14) << 23;
    const float inverse = __uint_as_float((254u << 23) - gain);
    const auto fitted = [&](u32 pair) { return to_f16(low_bf16(pair) * inverse, high_bf16(pair) * inverse); };
#pragma unroll
    for (int unit = 0; unit < CODED_UNITS; unit++) coded[unit] = make_uint2(fitted(coded[unit].x), fitted(coded[unit].y));
#pragma unroll
    for (int step = 0; step < TAIL_STEPS; step++) {
      const u32* pairs = (const u32*)heads[g] + CODED / 2 + 8 * step + t;
      tail[step] = make_uint2(pairs[0], pairs[4]);
    }
#pragma unroll
    for (int i = 0; i < 2; i++) gains[i] = __uint_as_float(__shfl_sync(~0u, gain, 8 * t + 4 * i));
  }

  // Of rows g and g + 8, each with heads 2t and 2t + 1.
  DEVICE void score(float (&scores)[4], const Tile& tile, u32 lane) const {
    const uint2 exponents[2] = {*(const uint2*)&tile[lane / 4][UNITS], *(const uint2*)&tile[lane / 4 + 8][UNITS]};
    float of_codes[4] = {}, of_tail[4] = {};
#pragma unroll
    for (int group = 0; group < CODED_GROUPS; group++) {
      float part[4] = {};
#pragma unroll
      for (int unit = 4 * group; unit < 4 * group + 4; unit += 2) {
        const uint4 codes = ldmatrix(two_units(tile, unit, lane));
#pragma unroll
        for (int i = 0; i < 2; i++) {
          const uint2 upper = fp8_to_f16(word(codes, 2 * i)), lower = fp8_to_f16(word(codes, 2 * i + 1));
          mma_f16(part, make_uint4(upper.x, lower.x, upper.y, lower.y), coded[unit + i].x, coded[unit + i].y);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32 exponent = (group < 4 ? exponents[i / 2].x : exponents[i / 2].y) >> group % 4 * 8 & 255;
        of_codes[i] = fmaf(part[i], __uint_as_float(exponent << 23), of_codes[i]);
      }
    }
#pragma unroll
    for (int step = 0; step < TAIL_STEPS; step++) mma_bf16(of_tail, ldmatrix(two_units(tile, CODED_UNITS + 2 * step, lane)), tail[step].x, tail[step].y);
#pragma unroll
    for (int i = 0; i < 4; i++) scores[i] = fmaf(of_codes[i], gains[i % 2], of_tail[i]);
  }
};

// The running softmax of heads 2t and 2t + 1. Eight lanes share `row_sum`. Of each 16 columns' sums a lane has columns 2g and
// 2g + 1, or in the tail g and g + 8.
struct Softmax {
  float sums[WIDTH / 16][4] = {}, row_max[2], row_sum[2];

  template <typename Combine>
  DEVICE static float over_rows(float v, Combine combine) {
#pragma unroll
    for (int step = 4; step < 32; step *= 2) v = combine(v, __shfl_xor_sync(~0u, v, step));
    return v;
  }

  DEVICE void multiply_sums(int head, float factor) {
#pragma unroll
    for (int i = 0; i < WIDTH / 16; i++) sums[i][head] *= factor, sums[i][head + 2] *= factor;
  }

  // From scores that are exponents of two, the rows' shares as a B operand.
  DEVICE uint2 shares(float (&scores)[4]) {
    const float highest[2] = {fmaxf(scores[0], scores[2]), fmaxf(scores[1], scores[3])};
    if (__ballot_sync(~0u, highest[0] > row_max[0] + SLACK || highest[1] > row_max[1] + SLACK)) {
#pragma unroll
      for (int head = 0; head < 2; head++) {
        const float higher = fmaxf(row_max[head], over_rows(highest[head], [](float a, float b) { return fmaxf(a, b); }));
        const float rescale = power_of_two(row_max[head] - higher);
        row_max[head] = higher, row_sum[head] *= rescale;
        multiply_sums(head, rescale);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) row_sum[i % 2] += scores[i] = power_of_two(scores[i] - row_max[i % 2]);
    return make_uint2(movmatrix(to_bf16(scores[0], scores[1])), movmatrix(to_bf16(scores[2], scores[3])));
  }

  DEVICE void add_values(const Tile& tile, uint2 shares, u32 lane) {
    constexpr u32 BOTH_EXPONENTS = 0x00800080;  // times a biased exponent, that power of two in both halves
    const uint2 grown = make_uint2(mul_bf16(shares.x, (127 + 120 - SHRINK) * BOTH_EXPONENTS), mul_bf16(shares.y, (127 + 120 - SHRINK) * BOTH_EXPONENTS));
#pragma unroll
    for (int group = 0; group < CODED_GROUPS; group++) {
      const auto scales = [&](int row) {  // of this row and the next
        const u32 own = ((const u32*)&tile[row][UNITS])[group / 4], next = ((const u32*)&tile[row + 1][UNITS])[group / 4];
        return __byte_perm(own, next, 0x0400 + 0x0101 * (group % 4)) << 7 & 0x7f807f80;
      };
      const u32 early = mul_bf16(grown.x, scales(lane % 4 * 2)), late = mul_bf16(grown.y, scales(lane % 4 * 2 + 8));
#pragma unroll
      for (int unit = 4 * group; unit < 4 * group + 4; unit += 2) {
        const uint4 codes = ldmatrix_trans(two_units(tile, unit, lane));  // a word has two columns of two rows
        const auto even = [&](int i) { return as_tiny_bf16(sign_extended<0, 2>(word(codes, i))); };
        const auto odd = [&](int i) { return as_tiny_bf16(sign_extended<1, 3>(word(codes, i))); };
#pragma unroll
        for (int i = 0; i < 2; i++) mma_bf16(sums[unit + i], make_uint4(even(2 * i), odd(2 * i), even(2 * i + 1), odd(2 * i + 1)), early, late);
      }
    }
    const u32 early = mul_bf16(shares.x, (127 - SHRINK) * BOTH_EXPONENTS), late = mul_bf16(shares.y, (127 - SHRINK) * BOTH_EXPONENTS);
#pragma unroll
    for (int step = 0; step < TAIL_STEPS; step++) {
      const uint4 values = ldmatrix_trans(two_units(tile, CODED_UNITS + 2 * step, lane));
      mma_bf16(sums[CODED_UNITS + step], make_uint4(values.x, values.z, values.y, values.w), early, late);
    }
  }

  DEVICE void store_results(HeadRow* heads, int g, int t) {
#pragma unroll
    for (int head = 0; head < 2; head++) {
      multiply_sums(head, __fdividef(GROWTH, fmaxf(over_rows(row_sum[head], [](float a, float b) { return a + b; }), 1e-15f)));
#pragma unroll
      for (int i = 0; i < WIDTH / 16; i++) {
        u16* columns = (u16*)heads[2 * t + head] + 16 * i;
        const u32 pair = to_bf16(sums[i][head], sums[i][head + 2]);
        if (i < CODED_UNITS) ((u32*)columns)[g] = pair;
        else columns[g] = pair, columns[g + 8] = pair >> 16;
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(32, 8) attend_by_warps(
    const u16* q, i64 token_stride, i64 head_stride, Sources sources, const void* sinks, Rotation before, Rotation after,
    Output out, float scale, float eps) {
  DYNAMIC_SHARED(memory);
  Shared& s = *(Shared*)memory;
  HeadRow* staged = (HeadRow*)s.tiles[1];
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int heads = out.heads, blocks = (heads + HEADS - 1) / HEADS, first_head = blockIdx.x % blocks * HEADS;
  const i64 token = gridDim.x / blocks - 1 - blockIdx.x / blocks;  // a prompt's last tokens see the most, and go first
  pdl_wait();

  const Entries entries(sources, token);
  int count = list_rows(s, sources, entries, 0, lane);
  fetch_tile(s, 0, count, lane);
  Queries queries;
  if (count > 0 || entries.total > BATCH) {
    RawQueries<HEADS> raw;
    raw.load_angles(before, token, lane);
    raw.load(q + token * token_stride + first_head * head_stride, head_stride, heads - first_head, 0, lane);
    raw.prepare(staged, eps, 0, lane);
    __syncwarp();
    queries.load(staged, g, t);
  }
  Softmax softmax;
#pragma unroll
  for (int head = 0; head < 2; head++) {
    start_softmax(softmax.row_max[head], softmax.row_sum[head], sinks, min(first_head + 2 * t + head, heads - 1));
    softmax.row_sum[head] *= 0.5f;  // eight lanes share it, and not four
  }

  for (int done = BATCH;; done += BATCH) {
#pragma unroll 1
    for (u32 first = 0; (int)first < count; first += ROWS) {
      __syncwarp();
      fetch_tile(s, first + ROWS, count, lane);
      cp_async_wait<1>();
      __syncwarp();
      const Tile& tile = s.tiles[first / ROWS % 2];
      float scores[4];
      queries.score(scores, tile, lane);
#pragma unroll
      for (int i = 0; i < 4; i++) scores[i] = (int)first + g + i / 2 * 8 < count ? scores[i] * (scale * LOG2_E) : MINUS_INFINITY;
      softmax.add_values(tile, softmax.shares(scores), lane);
    }
    __syncwarp();
    if (done >= entries.total) break;
    count = list_rows(s, sources, Entries(sources, token), done, lane);  // made afresh, since the loop has no registers to spare
    fetch_tile(s, 0, count, lane);
  }

  softmax.store_results(staged, g, t);
  __syncwarp();
#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    AnglesAfter angles;
    angles.load(after, token, 128 * group + 4 * lane);
#pragma unroll
    for (int local = 0; local < HEADS; local++)
      if (first_head + local < heads) store_group(out, ((const uint2*)staged[local])[32 * group + lane], angles, token, first_head + local, group, lane);
  }
}
