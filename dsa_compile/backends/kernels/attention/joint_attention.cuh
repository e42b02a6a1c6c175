// What joint_attention.cu and joint_prefill.cu share: finding a token's rows in SOURCES caches, and the work on each head
// before and after attention.
//
// For each source the build defines an entry in PAGE_SIZES and in WINDOWS: 0 for a whole context, and -1 for a list of
// slots. It also defines SCALED (rows are in fp8_scaled with a tail of 64, or else in bfloat16), NORM (queries get an
// RMSNorm), the columns that RoPE turns from BEFORE_START to BEFORE_END and AFTER_START to AFTER_END, and QUANTIZE. It
// may define SINK, as softmax.cuh says.

#include "common.cuh"
#include "softmax.cuh"

constexpr int WIDTH = 512, GROUPS = WIDTH / 128, ROWS = 16;  // GROUPS of FP8 results, and the ROWS of a tile
constexpr int CODED = SCALED ? 448 : 0, VALUE_BYTES = 2 * WIDTH - CODED, SCALE_BYTES = SCALED ? 8 : 0;
constexpr float SLACK = 8.f;  // log2 of how far a score may pass the running maximum before the sums are rescaled

// An FP8 code's bits, put at the bottom of a bfloat16's exponent, are its value times 2 ** -120. That times a scale would
// not fit a bfloat16 factor, so rows are held at 2 ** -SHRINK of their values.
constexpr int SHRINK = SCALED ? 56 : 0;
constexpr float GROWTH = 1ll << SHRINK;

// From two codes that are each widened to 16 bits by their sign.
DEVICE u32 as_tiny_bf16(u32 widened) { return widened << 4 & 0x87f087f0u; }

// `index` lists `width` slots for each token, or else it is a block table, `width` pages wide.
struct Source {
  const u8* data;
  const int* index;
  const i64 *requests, *positions;
  i64 width;
};

struct Sources { Source of[SOURCES]; };

DEVICE constexpr int page_size_of(int source) {
  constexpr int sizes[] = {PAGE_SIZES};
  return sizes[source];
}

DEVICE constexpr int window_of(int source) {
  constexpr int windows[] = {WINDOWS};
  return windows[source];
}

// An angle for each pair of neighbouring columns. Rows start on 16 bytes.
struct Rotation {
  const float *cos, *sin;
  i64 cos_stride, sin_stride;
};

struct Output {
  u8* values;
  float* scales;
  i64 tokens, heads;
};

// Those of PAIRS pairs from `column` on, which are all inside the columns from START to END or all outside.
template <int PAIRS, int START, int END>
struct Angles {
  float cos[PAIRS], sin[PAIRS];
  bool turns;

  DEVICE void load(const Rotation& rotation, i64 token, int column) {
    turns = column >= START && column < END;
    if (!turns) return;
#pragma unroll
    for (int i = 0; i < PAIRS; i += 2) {
      const float2 c = __ldcg((const float2*)(rotation.cos + token * rotation.cos_stride + (column - START) / 2 + i));
      const float2 s = __ldcg((const float2*)(rotation.sin + token * rotation.sin_stride + (column - START) / 2 + i));
      cos[i] = c.x, cos[i + 1] = c.y, sin[i] = s.x, sin[i + 1] = s.y;
    }
  }

  DEVICE u32 rotated(u32 pair, int i) const {
    const float even = low_bf16(pair), odd = high_bf16(pair);
    return turns ? to_bf16(even * cos[i] - odd * sin[i], odd * cos[i] + even * sin[i]) : pair;
  }
};

using AnglesAfter = Angles<2, AFTER_START, AFTER_END>;

// A warp has one FP8 group of a head's results, four columns a lane.
DEVICE void store_group(const Output& out, uint2 pairs, const AnglesAfter& angles, i64 token, int head, int group, int lane) {
  pairs = make_uint2(angles.rotated(pairs.x, 0), angles.rotated(pairs.y, 1));
  const i64 at = ((token * out.heads + head) * GROUPS + group) * 32 + lane;
  if (QUANTIZE) {
    float step;
    ((u32*)out.values)[at] = quantize_group(pairs, step);
    if (lane == 0) out.scales[(head * GROUPS + group) * ((out.tokens + 3) / 4 * 4) + token] = step;
  } else {
    ((uint2*)out.values)[at] = pairs;
  }
}

// A token's entries, numbered through all the sources in turn.
struct Entries {
  const int* index[SOURCES];
  int first[SOURCES], count[SOURCES], total = 0;

  DEVICE Entries(const Sources& sources, i64 token) {
#pragma unroll
    for (int i = 0; i < SOURCES; i++) {
      const Source& source = sources.of[i];
      index[i] = source.index + (window_of(i) >= 0 ? __ldcg(source.requests + token) : token) * source.width;
      first[i] = 0, count[i] = source.width;
      if (window_of(i) >= 0) {
        const int end = __ldcg(source.positions + token) + 1;
        first[i] = window_of(i) ? max(end - window_of(i), 0) : 0;
        count[i] = max(min(end, (int)source.width * page_size_of(i)) - first[i], 0);
      }
      total += count[i];
    }
  }

  // The slot of an entry, if it comes from a block table (or else from a list), and otherwise `slot` as it is.
  DEVICE int slot_of(int entry, bool from_table, int slot) const {
#pragma unroll
    for (int i = 0; i < SOURCES; entry -= count[i++]) {
      if (entry < 0 || entry >= count[i] || from_table != (window_of(i) >= 0)) continue;
      const u32 position = first[i] + entry, page_size = from_table ? page_size_of(i) : 1;
      slot = __ldcg(index[i] + position / page_size) * page_size + position % page_size;
    }
    return slot;
  }

  // Where an entry's values lie, and how far on its exponents do.
  DEVICE const u8* row_of(const Sources& sources, int entry, int slot, int& to_exponents) const {
    const u8* data = sources.of[0].data;
    int page_size = page_size_of(0), offset = (u32)slot % page_size_of(0);
#pragma unroll
    for (int i = 1; i < SOURCES; i++)
      if ((entry -= count[i - 1]) >= 0) data = sources.of[i].data, page_size = page_size_of(i), offset = (u32)slot % page_size_of(i);
    to_exponents = (page_size - offset) * VALUE_BYTES + offset * SCALE_BYTES;
    return slot < 0 ? nullptr : data + (i64)slot * (VALUE_BYTES + SCALE_BYTES) - offset * SCALE_BYTES;
  }
};

// A head's queries or results in shared memory. The spare unit spreads the heads over the banks.
using HeadRow = uint4[WIDTH / 8 + 1];

// A warp norms and rotates OWN whole heads. A lane has 8 columns in each half of one.
template <int OWN>
struct RawQueries {
  uint4 words[OWN][2];
  Angles<4, BEFORE_START, BEFORE_END> angles[2];

  DEVICE void load_angles(const Rotation& rotation, i64 token, u32 lane) {
    angles[0].load(rotation, token, 8 * (lane % 32)), angles[1].load(rotation, token, 256 + 8 * (lane % 32));
  }

  DEVICE void load(const u16* q, i64 head_stride, int heads_left, int warp, int lane) {
#pragma unroll
    for (int i = 0; i < 2 * OWN; i++)
      words[i / 2][i % 2] = __ldcg((const uint4*)(q + min(OWN * warp + i / 2, heads_left - 1) * head_stride) + 32 * (i % 2) + lane);
  }

  DEVICE void prepare(HeadRow* heads, float eps, int warp, int lane) {
#pragma unroll
    for (int head = 0; head < OWN; head++) {
      u32 pairs[8];
      float squares = 0.f;
#pragma unroll
      for (int i = 0; i < 8; i++) {
        pairs[i] = word(words[head][i / 4], i % 4);
        squares += low_bf16(pairs[i]) * low_bf16(pairs[i]) + high_bf16(pairs[i]) * high_bf16(pairs[i]);
      }
      const float factor = NORM ? rsqrtf(sum_over<32>(squares) * (1.f / WIDTH) + eps) : 1.f;
#pragma unroll
      for (int i = 0; i < 8; i++) {
        if (NORM) pairs[i] = to_bf16(low_bf16(pairs[i]) * factor, high_bf16(pairs[i]) * factor);
        pairs[i] = angles[i / 4].rotated(pairs[i], i % 4);
      }
      heads[OWN * warp + head][lane] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
      heads[OWN * warp + head][32 + lane] = make_uint4(pairs[4], pairs[5], pairs[6], pairs[7]);
    }
  }
};
