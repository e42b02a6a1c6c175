// Update residual streams and read them, in one pass over many tokens.
//
// The gates' weights take eight SMs to hold. So each block of a cluster owns an eighth of every stream's columns, and the
// cluster takes 8 tokens at a time. A warp updates and reads one of them. In between, it takes an eighth of the block's
// values of all 8 through the tensor cores. What must be summed over a whole row, the blocks send to each other.
//
// Like stream_mix.cu it leaves each block's sums in `products`, from which stream_gates.cu makes the small results.
//
// Beside what the header asks for, the build defines GATED, EACH, READING and QUANTIZE as for stream_gates.cu, and READS,
// a list with the kind of each of the reading's inputs. There, new stream i has the kind -1 - i.

#include "common.cuh"
#include "warpgroup.cuh"
#include "stream_update.cuh"

constexpr int CLUSTER = 8, WARPS = 8, COLUMNS = WIDTH / CLUSTER;
constexpr int GROUPS = COLUMNS / 128, OWN = 4 * GROUPS;  // a lane has four columns of each group of 128
constexpr int STEPS = STREAMS * COLUMNS / WARPS / 16;    // of a warp's product
constexpr int ROW_UNITS = COLUMNS / 8, LINE_PLACES = PLACES > STREAMS ? PLACES : STREAMS;
static_assert(WIDTH % (128 * CLUSTER) == 0 && STEPS % 2 == 0);

DEVICE constexpr int read_kind(int input) {
  constexpr int kinds[] = {READS};
  return kinds[input];
}

DEVICE constexpr bool reads_gates() {
  for (int i = 0; i < READ_INPUTS; i++)
    if (read_kind(i) >= GATE) return true;
  return false;
}

struct ReadInputs { Input of[READ_INPUTS]; };

struct Results {
  u16* streams;
  float* products;
  u16* values;
  u8* codes;
  float* scales;
};

// A token's inputs. The new streams take the first places of its rows.
struct Line {
  uint4 rows[LINE_PLACES][ROW_UNITS];
  float numbers[INPUTS | 1][4];  // for each stream. An odd count spreads the lines over the banks

  DEVICE uint2& four(int place, int group, int lane) { return ((uint2*)rows[place])[32 * group + lane]; }
};

struct Shared {
  Line lines[2][WARPS];
  uint4 remainders[STEPS][32 * WARPS];  // see `Weights`
  float sums[WARPS][8][SUMS + 4];       // each warp's part for each token
  float received[WARPS][2][CLUSTER][32];
  Mbarrier has_received[WARPS][2];
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

// Sums over the same warp of every block, in a fixed order. A block can be at most one turn ahead of another.
struct ClusterSums {
  Shared& s;
  int warp, lane, block;
  u32 turn = 0;

  // `send` stores this block's parts, of which there are `count`. The result is the sum of part `own`.
  template <typename Send>
  DEVICE float exchange(int count, int own, Send send) {
    const auto received = s.received[warp][turn % 2];
    Mbarrier& has_received = s.has_received[warp][turn % 2];
    if (lane == 0) mbarrier_expect_tx(has_received, 4 * CLUSTER * count);
    send(received[block], has_received);
    mbarrier_wait(has_received, turn++ / 2);
    float total = 0.f;
    UNROLLED for (int i = 0; i < CLUSTER; i++) total += received[i][own];
    __syncwarp();
    return total;
  }

  // Of a value that all lanes have.
  DEVICE float of_warp(float value) {
    return exchange(1, 0, [&](float* parts, Mbarrier& mbarrier) {
      if (lane < CLUSTER) send_to_peer(parts, lane, value, mbarrier);
    });
  }

  // Of each lane's own, for the lanes of the gates and of the squares.
  DEVICE float of_lanes(float value) {
    const bool is_wanted = lane < GATED || lane == SQUARES;
    return exchange(GATED + 1, is_wanted ? lane : 0, [&](float* parts, Mbarrier& mbarrier) {
      UNROLLED for (int i = 0; i < CLUSTER; i++)
        if (is_wanted) send_to_peer(parts + lane, i, value, mbarrier);
    });
  }
};

// A warp's A operands. Each weight is two bfloat16 terms, so 24 gates make three tiles of 16 rows: the first terms of gates 0 to 15,
// both terms of gates 16 to 23, and in shared memory the second terms of gates 0 to 15.
struct Weights {
  uint4 early[STEPS], late[STEPS];

  DEVICE void load(Shared& s, const float* weight, int first_column, int warp, int g, int t) {
    UNROLLED for (int step = 0; step < STEPS; step++) {
      const int value = 16 * (warp * STEPS + step), column = value / COLUMNS * WIDTH + first_column + value % COLUMNS + 2 * t;
      uint2 terms[3][2];
      UNROLLED for (int i = 0; i < 6; i++)
        terms[i / 2][i % 2] = two_terms(__ldcg((const uint2*)(weight + min(i / 2 * 8 + g, GATES - 1) * STREAMS * WIDTH + column + i % 2 * 8)));
      early[step] = make_uint4(terms[0][0].x, terms[1][0].x, terms[0][1].x, terms[1][1].x);
      late[step] = make_uint4(terms[2][0].x, terms[2][0].y, terms[2][1].x, terms[2][1].y);
      s.remainders[step][threadIdx.x] = make_uint4(terms[0][0].y, terms[1][0].y, terms[0][1].y, terms[1][1].y);
      pin(early[step]), pin(late[step]);
    }
  }

  DEVICE void multiply(Shared& s, const Line* lines, int warp, int lane) const {
    float of_early[4] = {}, of_late[4] = {}, of_remainders[4] = {};
    UNROLLED for (int first = 0; first < STEPS; first += 2) {
      const uint4 values = ldmatrix((const u16*)((const uint4*)lines[lane % 8].rows + 2 * (warp * STEPS + first) + lane / 8));
      UNROLLED for (int i = 0; i < 2; i++) {
        const u32 a = word(values, 2 * i), b = word(values, 2 * i + 1);
        mma_bf16(of_early, early[first + i], a, b), mma_bf16(of_late, late[first + i], a, b);
        mma_bf16(of_remainders, s.remainders[first + i][threadIdx.x], a, b);
      }
    }
    UNROLLED for (int i = 0; i < 2; i++) {
      float* own = s.sums[warp][lane % 4 * 2 + i] + lane / 4;
      own[0] = of_early[i] + of_remainders[i], own[8] = of_early[2 + i] + of_remainders[2 + i], own[16] = of_late[i] + of_late[2 + i];
    }
  }
};

DEVICE void fetch_line(Line& line, const Inputs& inputs, i64 token, int first_column, int lane) {
  UNROLLED for (int i = 0; i < INPUTS; i++) {
    const Input& input = inputs.of[i];
    const u8* row = input.data + token * input.token_stride;
    if (kind_of(i) == NUMBER) {
      cp_async_streaming_if<4>(lane < STREAMS, line.numbers[i] + lane, row + lane * input.stream_stride);
      continue;
    }
    UNROLLED for (int stream = 0; stream < copies_of(i); stream++) {
      const uint4* source = (const uint4*)(row + stream * input.stream_stride + 2 * first_column) + lane;
      UNROLLED for (int done = 0; done < ROW_UNITS; done += 32) cp_async_if(done + lane < ROW_UNITS, line.rows[place_of(i) + stream] + done + lane, source + done);
    }
  }
}

DEVICE uint4 widened(uint2 four) { return make_uint4(four.x, four.y, 0, 0); }

// Gives the sum of the squares of the block's new values. `out` is where the lane's first ones go, or null.
DEVICE float update_line(Line& line, u16* out, int lane) {
  float squares = 0.f;
  UNROLLED for (int group = 0; group < GROUPS; group++) {
    uint2 rows[PLACES];
    UNROLLED for (int place = 0; place < PLACES; place++) rows[place] = line.four(place, group, lane);
    UNROLLED for (int stream = 0; stream < STREAMS; stream++) {
      float values[4];
      UNROLLED for (int j = 0; j < 4; j++) {
        float x[INPUTS];
        UNROLLED for (int i = 0; i < INPUTS; i++)
          x[i] = kind_of(i) == ROW ? value_of(widened(rows[place_of(i) + stream % copies_of(i)]), ROW, j) : line.numbers[i][stream];
        values[j] = update(x);
      }
      const uint2 pairs = make_uint2(to_bf16(values[0], values[1]), to_bf16(values[2], values[3]));
      line.four(stream, group, lane) = pairs;
      store_if(out, out + stream * WIDTH + 128 * group, pairs);
      UNROLLED for (int j = 0; j < 4; j++) squares = fmaf(value_of(widened(pairs), ROW, j), value_of(widened(pairs), ROW, j), squares);
    }
  }
  return sum_over<32>(squares);
}

#define EACH_COLUMN UNROLLED for (int i = 0; i < OWN; i++)

DEVICE void read(ClusterSums& cluster_sums, const float (&x)[READ_INPUTS][OWN], float (&result)[OWN]) {
  const auto row_sum = [&](const float (&terms)[OWN]) {
    float total = 0.f;
    EACH_COLUMN total += terms[i];
    return cluster_sums.of_warp(sum_over<32>(total));
  };
  READING
}

DEVICE void store_row(const Results& out, const float (&row)[OWN], i64 token, int tokens, int first_column, int lane) {
  UNROLLED for (int group = 0; group < GROUPS; group++) {
    const uint2 pairs = make_uint2(to_bf16(row[4 * group], row[4 * group + 1]), to_bf16(row[4 * group + 2], row[4 * group + 3]));
    const i64 at = token * WIDTH + first_column + 128 * group + 4 * lane;
    store_if(out.values, out.values + at, pairs);
    if (!QUANTIZE) continue;
    float step;
    *(u32*)(out.codes + at) = quantize_group(pairs, step);
    store_if(lane == 0, out.scales + (first_column / 128 + group) * (i64)((tokens + 3) / 4 * 4) + token, __float_as_uint(step));
  }
}

// The grid is a cluster wide. Past the last token, warps repeat it.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) mix_and_read(
    Inputs inputs, const float* weight, const float* scale, const float* bias, ReadInputs read_inputs, Results out, int tokens, float eps) {
  DYNAMIC_SHARED(memory);
  Shared& s = *(Shared*)memory;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, block = blockIdx.x, first_column = block * COLUMNS;
  const auto first_token = [&](int turn) { return WARPS * (int)(blockIdx.y + turn * gridDim.y); };
  const auto token_of = [&](int turn) { return (i64)min(first_token(turn) + warp, tokens - 1); };
  const auto fetch = [&](u32 turn) {
    if (first_token(turn) < tokens) fetch_line(s.lines[turn % 2][warp], inputs, token_of(turn), first_column, lane);
    cp_async_commit();
  };

  if (lane < 2) mbarrier_init(s.has_received[warp][lane]);
  cluster_arrive();
  Weights weights;
  if (PRELOAD) weights.load(s, weight, first_column, warp, lane / 4, lane % 4);
  pdl_wait();
  fetch(0), fetch(1);
  if (!PRELOAD) weights.load(s, weight, first_column, warp, lane / 4, lane % 4);
  const int gate = min(lane, GATED - 1);
  const float factor = __ldcg(scale + gate / EACH), offset = __ldcg(bias + gate);
  ClusterSums cluster_sums = {s, warp, lane, block};
  cluster_wait();

#pragma unroll 1
  for (u32 turn = 0; first_token(turn) < tokens; turn++) {
    const i64 token = token_of(turn);
    Line& line = s.lines[turn % 2][warp];
    uint2 others[READ_INPUTS][GROUPS];
    UNROLLED for (int i = 0; i < READ_INPUTS; i++) {
      const u8* row = read_inputs.of[i].data + token * read_inputs.of[i].token_stride;
      if (read_kind(i) == NUMBER) others[i][0].x = load_cached((const u32*)row);
      UNROLLED for (int group = 0; group < GROUPS; group++)
        if (read_kind(i) == ROW) others[i][group] = load_cached((const uint2*)(row + 2 * first_column) + 32 * group + lane);
    }
    cp_async_wait<1>();
    __syncwarp();
    const float squares = update_line(line, out.streams ? out.streams + token * STREAMS * WIDTH + first_column + 4 * lane : nullptr, lane);
    __syncthreads();
    weights.multiply(s, s.lines[turn % 2], warp, lane);
    __syncthreads();

    float part = 0.f, opening = 0.f;
    UNROLLED for (int other = 0; other < WARPS; other++) part += s.sums[other][warp][min(lane, SQUARES - 1)];
    if (lane == SQUARES) part = squares;
    out.products[(token * CLUSTER + block) * SUMS + lane] = part;
    uint2 streams[READ_INPUTS][GROUPS];
    UNROLLED for (int i = 0; i < READ_INPUTS * GROUPS; i++)
      if (read_kind(i / GROUPS) < 0) streams[i / GROUPS][i % GROUPS] = line.four(-1 - read_kind(i / GROUPS), i % GROUPS, lane);
    __syncwarp();
    fetch(turn + 2);
    if (reads_gates()) opening = gate_of(normed_product(cluster_sums.of_lanes(part), STREAMS * WIDTH, eps), factor, offset);

    float x[READ_INPUTS][OWN], result[OWN];
    UNROLLED for (int input = 0; input < READ_INPUTS; input++) {
      const int kind = read_kind(input);
      const float number = kind >= GATE ? __shfl_sync(~0u, opening, kind - GATE) : kind == NUMBER ? __uint_as_float(others[input][0].x) : 0.f;
      EACH_COLUMN x[input][i] = kind > ROW ? number : value_of(widened((kind == ROW ? others : streams)[input][i / 4]), ROW, i % 4);
    }
    read(cluster_sums, x, result);
    store_row(out, result, token, tokens, first_column, lane);
  }
}
