// The delta rule on tensor cores, for heads 128 wide. It is the algorithm of chunked.py, on tiles of 16 tokens, which a
// warp holds in registers. `prepare` leaves a Record for each head's tile, and `carry` takes the states through them.
// The build defines UNIT_EPS, DECAY_IN_FLOAT and RATE_IN_FLOAT (or else in bfloat16), and for `carry` WARPS,
// STAGES and AT_ONCE.
//
// A tile [16 tokens, 128 columns] lies as a tensor core's A operand or result does: a lane has tokens g and g + 8. The
// order of the columns is free, so a lane has the eight from 8t of every 32. Word j of its 16 is columns 2j and 2j + 1 of those.

#include "common.cuh"
#include "warpgroup.cuh"
#include "states.cuh"

constexpr int WIDTH = 128, TILE = 16, LEVELS = 4, SLICES = WIDTH / 16;
constexpr float QUERY_SCALE = 0.08838834764831845f;  // WIDTH ** -0.5
constexpr float LOG2_E = 1.4426950408889634f, LEAST_EXPONENT = -200.f;

// All in the order in which the lanes of `carry` take it. Slice s of the keys' columns is words 2s and 2s + 1.
struct alignas(16) Common {
  uint4 readers[SLICES][32];  // -W
  uint4 queries[SLICES][32], keys[SLICES][32], scores[32];
  float kept[WIDTH];  // over the segment that ends with the tile
  int slots[TILE], ends, unused[3];  // a bit of `ends` for each token that ends a segment before the tile does
};

struct Record {
  Common common;
  uint4 values[SLICES][32];  // U transposed. Row g of a slice is its column 4 * (g / 2) + g % 2, and row g + 8 two further
};

struct Rows {
  const u8* data;
  i64 token_stride, head_stride;  // in bytes

  DEVICE const u8* at(i64 token, int head) const { return data + token * token_stride + head * head_stride; }
};

// A 16 x 16 result of the tensor cores. Value i of `halves[n]` is in row g + 8 * (i / 2) and column 8n + 2t + i % 2.
struct Square {
  float halves[2][4] = {};

  DEVICE float& operator[](int i) { return halves[i / 4][i % 4]; }
  DEVICE static int row(int i) { return threadIdx.x % 32 / 4 + i % 4 / 2 * 8; }
  DEVICE static int column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  // As an A operand.
  template <bool IN_BF16 = false>
  DEVICE uint4 packed() const {
    const auto pair = [&](int i) {
      const float* two = halves[i / 2] + i % 2 * 2;
      return IN_BF16 ? to_bf16(two[0], two[1]) : to_f16(two[0], two[1]);
    };
    return make_uint4(pair(0), pair(1), pair(2), pair(3));
  }

  // += a b', where `b` is as `on_the_right` gives it.
  template <bool IN_BF16 = false>
  DEVICE void add_product(const uint4& a, const uint4& b) {
    if (IN_BF16) mma_bf16(halves[0], a, b.x, b.y), mma_bf16(halves[1], a, b.z, b.w);
    else mma_f16(halves[0], a, b.x, b.y), mma_f16(halves[1], a, b.z, b.w);
  }

  template <typename Function>
  DEVICE static Square of(Function function) {
    Square square;
#pragma unroll
    for (int i = 0; i < 8; i++) square[i] = function(i);
    return square;
  }
};

DEVICE uint4 transposed(const uint4& a) { return make_uint4(movmatrix(a.x), movmatrix(a.z), movmatrix(a.y), movmatrix(a.w)); }

// An A operand as two B operands, each in neighbouring registers.
DEVICE uint4 on_the_right(const uint4& a) { return make_uint4(a.x, a.z, a.y, a.w); }

// a b'
DEVICE Square product(const uint4& a, const uint4& b) {
  Square square;
  square.add_product(a, on_the_right(b));
  return square;
}

DEVICE Square widened(const uint4& a) { return Square::of([&](int i) { return i % 2 ? high_bf16(word(a, i / 2)) : low_bf16(word(a, i / 2)); }); }

DEVICE bool is_finite(float x) { return fabsf(x) <= 3.4028234e38f; }

// A tile of queries or keys, and the factors that give its rows length 1.
struct Units {
  uint4 rows[2][4];
  float scales[2];

  DEVICE void load(const Rows& from, i64 token, int head, const bool (&real)[2]) {
#pragma unroll
    for (int i = 0; i < 8; i++) rows[i / 4][i % 4] = load_or_zeros(real[i / 4], from.at(token + i / 4 * 8, head) + i % 4 * 64 + threadIdx.x % 4 * 16);
  }

  // A row that is not finite is spoiled. It becomes zeros, since a product would spread it to other requests.
  DEVICE void measure(bool (&spoiled)[2]) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float squares = 0.f;
#pragma unroll
      for (int j = 0; j < 16; j++) {
        const u32 pair = word(rows[h][j / 4], j % 4);
        squares += low_bf16(pair) * low_bf16(pair) + high_bf16(pair) * high_bf16(pair);
      }
      squares = sum_over<4>(squares);
      scales[h] = is_finite(squares) ? rsqrtf(squares + UNIT_EPS) : 0.f;
      if (is_finite(squares)) continue;
      spoiled[h] = true;
#pragma unroll
      for (int c = 0; c < 4; c++) rows[h][c] = make_uint4(0, 0, 0, 0);
    }
  }

  DEVICE Square slice(int s) const {
    const auto at = [&](int i) { return word(rows[i % 2][s / 2], s % 2 * 2 + i / 2); };
    Square values = widened(make_uint4(at(0), at(1), at(2), at(3)));
    return Square::of([&](int i) { return values[i] * scales[i % 4 / 2]; });
  }
};

// Slice `s` of the log decays, in base 2.
DEVICE uint4 load_exponents(const Rows& from, i64 token, int head, int s, const bool (&real)[2], bool (&spoiled)[2]) {
  const int column = s / 2 * 32 + threadIdx.x % 4 * 8 + s % 2 * 4;
  Square logs;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const uint4 bits = load_or_zeros(real[h], from.at(token + 8 * h, head) + (DECAY_IN_FLOAT ? 4 * column : column / 8 * 16));
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const u32 pair = word(bits, s % 2 * 2 + i / 2);
      const float given = DECAY_IN_FLOAT ? __uint_as_float(word(bits, i)) : i % 2 ? high_bf16(pair) : low_bf16(pair);
      spoiled[h] |= !(given < -LEAST_EXPONENT);
      logs.halves[i / 2][2 * h + i % 2] = fminf(fmaxf(given * LOG2_E, LEAST_EXPONENT), -LEAST_EXPONENT);
    }
  }
  return logs.packed();
}

// `spans` gets each request's first and last token, and `kept` [heads, tokens, WIDTH] what a segment keeps that ends early.
extern "C" __global__ void __launch_bounds__(64, 4) prepare(
    Rows v, Rows q, Rows k, Rows log_decay, Rows rate, States states, Record* records, float* kept, int* spans, u16* out, int tokens, int heads) {
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, tiles = (tokens + TILE - 1) / TILE;
  const int item = blockIdx.x * 2 + threadIdx.x / 32, head = item % heads, first = item / heads * TILE;
  pdl_wait_and_hold();  // two blocks of `carry` on one SM would slow each other from start to end
  if (first >= tokens) return;
  Record& record = records[(i64)head * tiles + first / TILE];

  // Lane l looks at token l of the tile, and the last lane at the one before it.
  const Token own(states, lane <= TILE ? first + lane : lane == 31 ? first - 1 : -1, tokens);
  const bool inside[2] = {first + g < tokens, first + g + 8 < tokens};
  Units queries, keys;
  queries.load(q, first + g, head, inside), keys.load(k, first + g, head, inside);
  uint2 values[SLICES][2];
  float rates[2];
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const int token = min(first + g + 8 * h, tokens - 1);
    rates[h] = RATE_IN_FLOAT ? __ldcg((const float*)rate.at(token, head)) : low_bf16(__ldcg((const u16*)rate.at(token, head)));
    prefetch_to_l2(v.at(token, head) + 64 * t);
  }
  bool spoiled[2] = {!is_finite(rates[0]), !is_finite(rates[1])};
  uint4 exponents[SLICES];
#pragma unroll
  for (int s = 0; s < SLICES; s++) exponents[s] = load_exponents(log_decay, first + g, head, s, inside, spoiled);
  queries.measure(spoiled), keys.measure(spoiled);

  const int owner = own.owner(), before = __shfl_sync(~0u, owner, (lane + 31) % 32), after = __shfl_sync(~0u, owner, (lane + 1) % 32);
  const u32 ends = __ballot_sync(~0u, lane < TILE - 1 && (owner != after || own.slot >= 0));
  if (lane < TILE) {
    record.common.slots[lane] = own.slot;
    if (head == 0 && owner >= 0 && owner != before) spans[2 * owner] = first + lane;
    if (head == 0 && owner >= 0 && owner != after) spans[2 * owner + 1] = first + lane;
  }
  if (lane == 0) record.common.ends = ends;
  for (u32 padding = __ballot_sync(~0u, lane < TILE && owner < 0 && first + lane < tokens); padding; padding &= padding - 1)
    ((uint2*)out)[((i64)(first + __ffs(padding) - 1) * heads + head) * 32 + lane] = make_uint2(0, 0);

  // Which tokens' exponents add up to a token's factor: at each level, from the start of its segment, and to its end.
  const auto together = [&](int i) { return __popc(ends & ((1 << Square::row(i)) - 1)) == __popc(ends & ((1 << Square::column(i)) - 1)); };
  uint4 to_cut[LEVELS];
#pragma unroll
  for (int level = 0; level < LEVELS; level++)
    to_cut[level] = Square::of([&](int i) {
      const int row = Square::row(i), cut = (row | ((2 << level) - 1)) - (1 << level);
      return Square::column(i) > min(row, cut) && Square::column(i) <= max(row, cut);
    }).packed();
  const uint4 from_start = Square::of([&](int i) { return together(i) && Square::column(i) <= Square::row(i); }).packed();
  const uint4 to_end = Square::of([&](int i) { return together(i) && Square::column(i) > Square::row(i); }).packed();

  Square overlaps[LEVELS], scores[LEVELS];
  float own_scores[2] = {};
  uint4 readers[SLICES];
#pragma unroll
  for (int s = 0; s < SLICES; s++) {
    const uint4 by_column = transposed(exponents[s]);
    const auto factors_of = [&](const uint4& wanted) {
      Square sums = product(wanted, by_column);
      return Square::of([&](int i) { return power_of_two(sums[i]); });
    };
    const auto faded = [](Square x, Square factors) { return Square::of([&](int i) { return x[i] * factors[i]; }); };
    Square query = queries.slice(s), key = keys.slice(s);
#pragma unroll
    for (int i = 0; i < 8; i++) own_scores[i % 4 / 2] += query[i] * key[i];
#pragma unroll
    for (int level = 0; level < LEVELS; level++) {
      const Square factors = factors_of(to_cut[level]);
      const uint4 faded_key = faded(key, factors).packed(), earlier = on_the_right(faded_key);
      overlaps[level].add_product(faded_key, earlier), scores[level].add_product(faded(query, factors).packed(), earlier);
    }
    const Square so_far = factors_of(from_start);
    readers[s] = transposed(faded(key, so_far).packed());
    record.common.queries[s][lane] = on_the_right(faded(query, so_far).packed<true>());
    record.common.keys[s][lane] = on_the_right(transposed(faded(key, factors_of(to_end)).packed<true>()));
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const int token = g + 8 * h;
      float* row = token == TILE - 1 ? record.common.kept : kept + ((i64)head * tokens + first + token) * WIDTH;
      const float4 four = make_float4(so_far.halves[0][2 * h], so_far.halves[0][2 * h + 1], so_far.halves[1][2 * h], so_far.halves[1][2 * h + 1]);
      if (token == TILE - 1 || ends >> token & 1) ((float4*)row)[s / 2 * 8 + 2 * t + s % 2] = four;
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * SLICES; i++) values[i / 2][i % 2] = __ldcg((const uint2*)v.at(min(first + g + i % 2 * 8, tokens - 1), head) + 4 * (i / 2) + t);

  own_scores[0] = sum_over<4>(own_scores[0]), own_scores[1] = sum_over<4>(own_scores[1]);
#pragma unroll
  for (int h = 0; h < 2; h++) rates[h] = is_finite(rates[h]) ? rates[h] : 0.f;
  const auto on_diagonal = [](int i) { return Square::row(i) == Square::column(i); };
  Square inverse = Square::of(on_diagonal), all_scores = Square::of([&](int i) { return on_diagonal(i) ? own_scores[i % 4 / 2] : 0.f; });
#pragma unroll
  for (int level = 0; level < LEVELS; level++) {
    const auto meet = [&](int i) { return together(i) && Square::row(i) > Square::column(i) && (Square::row(i) ^ Square::column(i)) >> level == 1; };
    all_scores = Square::of([&](int i) { return meet(i) ? scores[level][i] : all_scores[i]; });
    const uint4 parted = Square::of([&](int i) { return meet(i) ? -overlaps[level][i] * rates[i % 4 / 2] : 0.f; }).packed(), halves = inverse.packed();
    inverse.add_product(product(halves, transposed(parted)).packed(), on_the_right(transposed(halves)));
  }
  record.common.scores[lane] = on_the_right(all_scores.packed<true>());

  const auto of_column = [&](const float* by_row, int i) { return __shfl_sync(~0u, by_row[i / 4], Square::column(i) % 8 * 4); };
  Square weighted = Square::of([&](int i) { return inverse[i] * of_column(rates, i); });
  const uint4 negated = Square::of([&](int i) { return -weighted[i]; }).packed();
#pragma unroll
  for (int s = 0; s < SLICES; s++) record.common.readers[s][lane] = on_the_right(product(negated, readers[s]).packed<true>());

  // A spoiled token's correction is NaN, which then reaches only its own request.
  float poison[2];
#pragma unroll
  for (int h = 0; h < 2; h++) {
    u32 zeros = 0;
#pragma unroll
    for (int s = 0; s < SLICES; s++) zeros = fma_bf16(values[s][h].x, 0, fma_bf16(values[s][h].y, 0, zeros));
    poison[h] = sum_over<4>(spoiled[h] ? __uint_as_float(0x7fc00000) : low_bf16(zeros) + high_bf16(zeros));
  }
  const Square start = Square::of([&](int i) { return of_column(poison, i); });
#pragma unroll
  for (int s = 0; s < SLICES; s++) {
    const auto clean = [&](int h) { return poison[h] == 0.f ? values[s][h] : make_uint2(0, 0); };
    Square mixed = start;
    mixed.add_product<true>(transposed(make_uint4(clean(0).x, clean(1).x, clean(0).y, clean(1).y)), on_the_right(weighted.packed<true>()));
    record.values[s][lane] = mixed.packed<true>();
  }
}

struct alignas(16) Stage {
  Common common;
  uint4 values[WARPS][32];
};

static_assert(STAGES % AT_ONCE == 0);

struct Shared {
  Stage stages[STAGES];
  Mbarrier full[STAGES], empty[STAGES];
};

// A warp's 16 rows of a head's state.
struct Memory {
  Square slices[SLICES];

  // The four columns of slice `s` in a lane's upper or lower row.
  DEVICE static float4* at(float* first_row, int s, int h) {
    const int g = threadIdx.x % 32 / 4, row = g / 2 * 4 + g % 2 + 2 * h;
    return (float4*)(first_row + row * WIDTH) + s / 2 * 8 + threadIdx.x % 4 * 2 + s % 2;
  }

  DEVICE void load(float* first_row) {
#pragma unroll
    for (int i = 0; i < 2 * SLICES; i++) {
      const float4 four = __ldcg(at(first_row, i / 2, i % 2));
      float* cells = &slices[i / 2].halves[0][i % 2 * 2];
      cells[0] = four.x, cells[1] = four.y, cells[4] = four.z, cells[5] = four.w;
    }
  }

  DEVICE void keep(float* first_row) const {
#pragma unroll
    for (int i = 0; i < 2 * SLICES; i++) {
      const float* cells = &slices[i / 2].halves[0][i % 2 * 2];
      *at(first_row, i / 2, i % 2) = make_float4(cells[0], cells[1], cells[4], cells[5]);
    }
  }

  // Takes in the tile's tokens from `first` to `last`, which are all of them if WHOLE. `results` is for the lane's token g.
  template <bool WHOLE>
  DEVICE void next(const Stage& stage, int warp, const float* kept, int first, int last, u16* results, i64 token_stride) {
    const int lane = threadIdx.x % 32, g = lane / 4;
    const Common& tile = stage.common;
    Square errors[2] = {widened(stage.values[warp][lane]), Square()}, recalled[2];
    uint4 before[SLICES];
#pragma unroll
    for (int s = 0; s < SLICES; s++) before[s] = slices[s].packed<true>(), errors[s % 2].add_product<true>(before[s], tile.readers[s][lane]);
#pragma unroll
    for (int s = 0; s < SLICES; s++) {
      const float4 four = ((const float4*)kept)[s / 2 * 8 + lane % 4 * 2 + s % 2];
#pragma unroll
      for (int i = 0; i < 8; i++) slices[s][i] *= i < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z);
      recalled[s % 2].add_product<true>(before[s], tile.queries[s][lane]);
    }
    const auto is_own = [&](int token) { return WHOLE || (token >= first && token <= last); };
    const uint4 corrections = Square::of([&](int i) { return is_own(Square::column(i)) ? errors[0][i] + errors[1][i] : 0.f; }).template packed<true>();
    recalled[0].add_product<true>(corrections, tile.scores[lane]);
#pragma unroll
    for (int s = 0; s < SLICES; s++) slices[s].add_product<true>(corrections, tile.keys[s][lane]);
    const uint4 by_token = transposed(Square::of([&](int i) { return (recalled[0][i] + recalled[1][i]) * QUERY_SCALE; }).template packed<true>());
    store_if(is_own(g), results, make_uint2(by_token.x, by_token.z));
    store_if(is_own(g + 8), results + 8 * token_stride, make_uint2(by_token.y, by_token.w));
  }
};

// A block has WARPS slices of one head's rows, and a last warp that fetches the records. The last requests come
// first, as engines put the long ones there.
extern "C" __global__ void __launch_bounds__(32 * WARPS + 32) carry(
    const Record* records, const float* kept, const int* spans, States states, u16* out, int tokens, int heads) {
  DYNAMIC_SHARED(shared);
  Shared& s = *(Shared*)shared;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, request = gridDim.y - 1 - blockIdx.y;
  const int head = blockIdx.x / (SLICES / WARPS), first_slice = blockIdx.x % (SLICES / WARPS) * WARPS;
  if (threadIdx.x < STAGES) mbarrier_init(s.full[lane]), mbarrier_init(s.empty[lane], 32 * WARPS);
  __syncthreads();
  pdl_wait_and_hold();

  const int first = __ldcg(spans + 2 * request), last = __ldcg(spans + 2 * request + 1), start = states.starts[request];
  if (Token(states, first, tokens).owner() != request) return;  // it has no token, and its span is any numbers
  const int first_tile = first / TILE, count = last / TILE - first_tile + 1;
  if (warp == WARPS) {
    const Record* record = records + (i64)head * ((tokens + TILE - 1) / TILE) + first_tile;
    for (int turn = 0; turn < count && lane == 0; turn++) {
      const int stage = turn % STAGES;
      if (turn + 2 * STAGES < count && first_slice == 0) prefetch_bytes_to_l2(record + turn + 2 * STAGES, sizeof(Record));
      if (turn >= STAGES) mbarrier_wait(s.empty[stage], turn / STAGES - 1);
      mbarrier_expect_tx(s.full[stage], sizeof(Stage));
      tma_load(&s.stages[stage].common, &record[turn].common, sizeof(Common), s.full[stage]);
      tma_load(s.stages[stage].values, record[turn].values[first_slice], sizeof(Stage::values), s.full[stage]);
    }
    return;
  }

  const int first_row = head * WIDTH + (first_slice + warp) * 16;
  const auto rows_at = [&](int slot) { return states.data + slot * states.stride + first_row * WIDTH; };
  Memory memory;
  if (start >= 0) memory.load(rows_at(start));
  const i64 token_stride = heads * WIDTH;
  u16* results = out + (first_tile * TILE + lane / 4) * token_stride + first_row + lane % 4 * 4;
  const auto stage_of = [&](u32 turn) -> const Stage& { return s.stages[turn % STAGES]; };
  const auto wait_for = [&](u32 turn) { mbarrier_wait(s.full[turn % STAGES], turn / STAGES); };
  const auto results_of = [&](u32 turn) { return results + turn * TILE * token_stride; };
  for (u32 turn = 0; turn < count;) {
    // Tiles with no end in them run as straight code, in which one tile's results overlap the next one's start.
    if (turn % AT_ONCE == 0 && turn + AT_ONCE <= count) {
      bool is_plain = true;
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) wait_for(turn + i);
      const Stage* stages = &stage_of(turn);
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) is_plain &= (stages[i].common.ends == 0) & (stages[i].common.slots[TILE - 1] < 0);
      if (is_plain) {
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) memory.next<true>(stages[i], warp, stages[i].common.kept, 0, TILE - 1, results_of(turn + i), token_stride);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) mbarrier_arrive(s.empty[turn++ % STAGES]);
        continue;
      }
    }
    const int base = (first_tile + turn) * TILE;
    const Stage& stage = stage_of(turn);
    wait_for(turn);
    const u32 ends = stage.common.ends | 1 << (TILE - 1);
    for (int from = max(first - base, 0); from < TILE && base + from <= last;) {
      const int to = from + __ffs(ends >> from) - 1, slot = stage.common.slots[to];
      const float* share = to == TILE - 1 ? stage.common.kept : kept + ((i64)head * tokens + base + to) * WIDTH;
      memory.next<false>(stage, warp, share, from, to, results_of(turn), token_stride);
      if (slot >= 0) memory.keep(rows_at(slot));
      from = to + 1;
    }
    mbarrier_arrive(s.empty[turn++ % STAGES]);
  }
}
