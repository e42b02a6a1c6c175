// The experts of a few tokens on 16-bit activations, in two launches. Weights go straight to registers, and
// picks are not grouped. `few_up` makes each token's hidden row: its picks' activations side by side, each times its
// weight, and then the shared expert's. `few_down` multiplies that row by the picked matrices side by side.
//
// The build defines WIDTH, INNER, SHARED_INNER (or 0), TOP_K, ACTIVATION (the body of a function of a gate value x0 and
// an up value x1) and PRELOAD (the shared gate and up may be read before the kernel ahead has ended). KIND and
// SHARED_KIND say how the weights are stored. A block of `few_up` makes SHARED_VALUES values, or VALUES in each of
// ROUNDS, and RESIDENT of them share an SM. One of `few_down` has DOWN_WARPS warps and makes DOWN_ROWS values, with
// DOWN_PIECES of each row in a lane.

#include "common.cuh"
#include "fp4.cuh"

enum Kind { PLAIN, FP8_BLOCKS, PACKED };  // the first is bfloat16, and the last fp4.cuh's FORMAT

constexpr int HIDDEN = TOP_K * INNER + SHARED_INNER;

struct Matrix {
  const u8 *data, *scale;
  const float* tensor_scale;
  i64 data_stride, scale_stride, tensor_scale_stride;  // between experts, in elements

  template <Kind OF>
  DEVICE float scale_of(i64 expert) const { return OF == PACKED && FORMAT == NVFP4 ? tensor_scale[expert * tensor_scale_stride] : 1.f; }
};

// What a sum of products with unpacked weights lacks, beside the whole tensor's scale.
template <Kind OF>
constexpr float GAIN = OF == PACKED ? UNPACKED_GAIN : 1.f;

DEVICE float activation(float x0, float x1) { ACTIVATION }

// The columns in 16 bytes of a row.
template <Kind OF>
constexpr int PIECE = OF == PACKED ? 32 : OF == FP8_BLOCKS ? 16 : 8;

// The activations that meet a lane's PIECES pieces. `column_of(piece)` is -1 past the end of `x`.
template <Kind OF, int PIECES>
struct Inputs {
  static constexpr int WORDS = PIECE<OF> / 8;
  uint4 eights[PIECES][WORDS];

  template <typename Columns>
  DEVICE Inputs(const u16* x, Columns column_of) {
#pragma unroll
    for (int i = 0; i < PIECES * WORDS; i++) {
      const int column = column_of(i / WORDS);
      eights[i / WORDS][i % WORDS] = column < 0 ? make_uint4(0, 0, 0, 0) : load_cached((const uint4*)(x + column) + i % WORDS);
    }
  }

  DEVICE const Inputs& in_weights_order() {
#pragma unroll
    for (int i = 0; i < PIECES * WORDS && OF == PACKED; i++) eights[i / WORDS][i % WORDS] = paired(eights[i / WORDS][i % WORDS]);
    return *this;
  }
};

// A lane's PIECES pieces of ROWS rows. Every lane has other columns, so in a tensor core's product the eight groups of
// lanes take the place of both rows and tokens. The wanted sums are then on the diagonal.
template <Kind OF, int ROWS, int PIECES>
struct Tile {
  uint4 codes[ROWS][PIECES];
  u32 scales[ROWS][PIECES];

  // From row `source` and `column` of an expert's matrix. A piece that is not wanted is zeros.
  template <int COLUMNS>
  DEVICE void load(int row, int piece, bool wanted, const Matrix& of, i64 expert, u32 source, u32 column) {
    codes[row][piece] = make_uint4(0, 0, 0, 0), scales[row][piece] = 0;
    if (!wanted) return;
    const i64 at = (i64)source * (COLUMNS / PIECE<OF>) + column / PIECE<OF>;  // in pieces
    codes[row][piece] = load_streaming((const uint4*)(of.data + expert * of.data_stride * (OF == PLAIN ? 2 : 1)) + at);
    const u8* scale = of.scale + expert * of.scale_stride * SCALE_SIZE + at * (SCALE_BYTES / 4);
    if (OF == PACKED) scales[row][piece] = FORMAT == MXFP4 ? __ldcg(scale) : __ldcg((const u16*)scale);
    if (OF == FP8_BLOCKS) scales[row][piece] = __ldcg((const u32*)of.scale + source / 128 * ((COLUMNS + 127) / 128) + column / 128);
  }

  // Eight weights of a piece, in bfloat16.
  DEVICE uint4 weights(int row, int piece, int j) const {
    if (OF == PLAIN) return codes[row][piece];
    if (OF == PACKED) return unpack(word(codes[row][piece], j), load_scales((const u8*)&scales[row][piece]), j);
    const float scale = __uint_as_float(scales[row][piece]);
    const uint2 low = dequantize(word(codes[row][piece], 2 * j), scale), high = dequantize(word(codes[row][piece], 2 * j + 1), scale);
    return make_uint4(low.x, low.y, high.x, high.y);
  }

  // Leaves each row's eight sums of this warp at `sums[row]`.
  template <int PITCH>
  DEVICE void multiply(float (*sums)[PITCH], const Inputs<OF, PIECES>& inputs) const {
    constexpr int WORDS = PIECE<OF> / 8;
    const int g = threadIdx.x % 32 / 4;
#pragma unroll
    for (int row = 0; row < ROWS; row += 2) {
      float products[4] = {};
#pragma unroll
      for (int i = 0; i < PIECES * WORDS; i++) {
        const int piece = i / WORDS, j = i % WORDS;
        const uint4 upper = weights(row, piece, j), lower = weights(row + 1, piece, j), b = inputs.eights[piece][j];
        mma_bf16(products, make_uint4(upper.x, lower.x, upper.y, lower.y), b.x, b.y);
        mma_bf16(products, make_uint4(upper.z, lower.z, upper.w, lower.w), b.z, b.w);
      }
      if (threadIdx.x % 4 != g / 2) continue;
      sums[row][threadIdx.x / 4] = g % 2 ? products[1] : products[0];
      sums[row + 1][threadIdx.x / 4] = g % 2 ? products[3] : products[2];
    }
  }
};

// For a warp in which each row has 32 / ROWS neighbouring lanes: the total of a row's sums FIRST to END.
template <int ROWS, int FIRST, int END, int PITCH>
DEVICE float row_total(const float (*sums)[PITCH]) {
  constexpr int LANES = 32 / ROWS;
  float total = 0.f;
#pragma unroll
  for (int i = FIRST; i < END; i += LANES)
    if (i + threadIdx.x % LANES < END) total += sums[threadIdx.x % 32 / LANES][i + threadIdx.x % LANES];
  return sum_over<LANES>(total);
}

// A pick of weight 0 is skipped.
struct Pick {
  i64 expert = 0;
  float weight = 1.f;

  DEVICE void load(const i64* experts, const float* weights, int index, int count) {
    expert = __ldcg(experts + index), weight = __ldcg(weights + index);
    expert += expert < 0 ? count : 0;
  }
};

constexpr int UP_WARPS = (WIDTH + 1023) / 1024, MOST_TOKENS = 8;
static_assert(ROUNDS % 2 == 0 && ROUNDS <= MOST_TOKENS);

// The sums of each round, or for the shared expert of each token.
struct UpShared {
  float sums[MOST_TOKENS][2 * (VALUES > SHARED_VALUES ? VALUES : SHARED_VALUES)][8 * UP_WARPS + 4];
};

// A lane has 32 columns of the gate and up rows of COUNT values.
template <Kind OF, int COUNT>
struct GateAndUp : Tile<OF, 2 * COUNT, 32 / PIECE<OF>> {
  static constexpr int ROWS = 2 * COUNT, PIECES = 32 / PIECE<OF>;

  DEVICE static int column_of(int piece) {
    const int column = ((threadIdx.x / 32 * PIECES + piece) * 32 + threadIdx.x % 32) * PIECE<OF>;
    return WIDTH % 1024 == 0 || column < WIDTH ? column : -1;
  }

  DEVICE static Inputs<OF, PIECES> inputs_of(const u16* x) { return Inputs<OF, PIECES>(x, [](int piece) { return column_of(piece); }); }

  DEVICE void load_rows(const Matrix& gate, const Matrix& up, i64 expert, int first) {
#pragma unroll
    for (int i = 0; i < ROWS * PIECES; i++) {
      const int row = i / PIECES, column = column_of(i % PIECES);
      this->template load<WIDTH>(row, i % PIECES, column >= 0, row % 2 ? up : gate, expert, first + row / 2, column);
    }
  }

  // Each of `turns` sets of sums gives COUNT values, `step` apart in `hidden`.
  DEVICE static void activate(UpShared& s, int turns, u16* hidden, int step, const Matrix* mlp, i64 expert, float weight) {
    constexpr int LANES = 32 / ROWS;
    const float gate_gain = GAIN<OF> * mlp[0].scale_of<OF>(expert), up_gain = GAIN<OF> * mlp[1].scale_of<OF>(expert);
    weight *= mlp[2].scale_of<OF>(expert);
    __syncthreads();
    for (int turn = threadIdx.x / 32; turn < turns; turn += UP_WARPS) {
      const float own = row_total<ROWS, 0, 8 * UP_WARPS>(s.sums[turn]), next = __shfl_xor_sync(~0u, own, LANES);
      const float value = activation(own * gate_gain, next * up_gain) * weight;
      if (threadIdx.x % (2 * LANES) == 0) hidden[turn * step + threadIdx.x % 32 / (2 * LANES)] = (u16)to_bf16(value, 0.f);
    }
  }
};

// The shared expert's blocks come first, since they need no routing. Each of those takes every token.
extern "C" __global__ void __launch_bounds__(32 * UP_WARPS, RESIDENT) few_up(
    const u16* x, const i64* experts, const float* weights, u16* hidden, Matrix gate, Matrix up, Matrix down,
    Matrix shared_gate, Matrix shared_up, Matrix shared_down, int tokens, int count) {
  SHARED(UpShared, s);
  constexpr int SHARED_BLOCKS = SHARED_INNER / SHARED_VALUES, BLOCKS_OF_A_PICK = INNER / (VALUES * ROUNDS);
  if ((int)blockIdx.x < SHARED_BLOCKS) {
    const int first = blockIdx.x * SHARED_VALUES;
    GateAndUp<SHARED_KIND, SHARED_VALUES> rows;
    if (!PRELOAD) pdl_wait();
    rows.load_rows(shared_gate, shared_up, 0, first);
    if (PRELOAD) pdl_wait();
#pragma unroll 1
    for (int token = 0; token < tokens; token++) rows.multiply(s.sums[token], rows.inputs_of(x + token * WIDTH).in_weights_order());
    const Matrix mlp[] = {shared_gate, shared_up, shared_down};
    rows.activate(s, tokens, hidden + TOP_K * INNER + first, HIDDEN, mlp, 0, 1.f);
    return;
  }
  const u32 block = blockIdx.x - SHARED_BLOCKS, index = block / BLOCKS_OF_A_PICK, first = block % BLOCKS_OF_A_PICK * VALUES * ROUNDS;
  u16* values = hidden + index / TOP_K * HIDDEN + index % TOP_K * INNER + first;
  pdl_wait();
  Pick pick;
  pick.load(experts, weights, index, count);
  GateAndUp<KIND, VALUES> even, odd;
  auto inputs = even.inputs_of(x + index / TOP_K * WIDTH);
  if (pick.weight == 0.f) {
    if (threadIdx.x < VALUES * ROUNDS) values[threadIdx.x] = 0;
    return;
  }
  even.load_rows(gate, up, pick.expert, first), odd.load_rows(gate, up, pick.expert, first + VALUES);
  inputs.in_weights_order();
#pragma unroll 1
  for (int round = 0; round < ROUNDS; round += 2) {
    even.multiply(s.sums[round], inputs);
    if (round + 2 < ROUNDS) even.load_rows(gate, up, pick.expert, first + (round + 2) * VALUES);
    odd.multiply(s.sums[round + 1], inputs);
    if (round + 2 < ROUNDS) odd.load_rows(gate, up, pick.expert, first + (round + 3) * VALUES);
  }
  const Matrix mlp[] = {gate, up, down};
  even.activate(s, ROUNDS, values, VALUES, mlp, pick.expert, pick.weight);
}

template <Kind OF, int COLUMNS>
constexpr int WARPS_FOR = (COLUMNS / PIECE<OF> + 32 * DOWN_PIECES - 1) / (32 * DOWN_PIECES);
constexpr int ROUTED_WARPS = WARPS_FOR<KIND, TOP_K * INNER>;
static_assert(DOWN_WARPS == ROUTED_WARPS + WARPS_FOR<SHARED_KIND, SHARED_INNER>);

struct DownShared {
  float sums[DOWN_ROWS][8 * DOWN_WARPS + 4];
};

// A warp's share of the products with PICKS matrices side by side, each COLUMNS wide. `pick_of` gives their experts.
// Only `hidden` comes from the kernel ahead, which let this one start once all else was complete.
template <Kind OF, int PICKS, int COLUMNS, typename Picks>
DEVICE void multiply_down(DownShared& s, const Matrix& down, const u16* hidden, int warp, int first_row, Picks pick_of) {
  const auto column_of = [&](int piece) {
    const int column = ((warp * DOWN_PIECES + piece) * 32 + threadIdx.x % 32) * PIECE<OF>;
    return column < PICKS * COLUMNS ? column : -1;
  };
  Pick picks[DOWN_PIECES];
#pragma unroll
  for (int piece = 0; piece < DOWN_PIECES; piece++) picks[piece] = pick_of(max(column_of(piece), 0) / COLUMNS);
  Tile<OF, DOWN_ROWS, DOWN_PIECES> tile;
#pragma unroll
  for (int i = 0; i < DOWN_ROWS * DOWN_PIECES; i++) {
    const int row = i % DOWN_ROWS, piece = i / DOWN_ROWS, column = column_of(piece);
    const bool wanted = column >= 0 && picks[piece].weight != 0.f;
    tile.template load<COLUMNS>(row, piece, wanted, down, picks[piece].expert, first_row + row, (u32)column % COLUMNS);
  }
  pdl_wait();
  tile.multiply(s.sums, Inputs<OF, DOWN_PIECES>(hidden, column_of).in_weights_order());
}

extern "C" __global__ void __launch_bounds__(32 * DOWN_WARPS) few_down(
    const u16* hidden, const i64* experts, const float* weights, u16* out, Matrix down, Matrix shared_down, int count, int rows) {
  SHARED(DownShared, s);
  const int token = blockIdx.x, first_row = blockIdx.y * DOWN_ROWS, warp = threadIdx.x / 32;
  hidden += token * HIDDEN;
  if (warp < ROUTED_WARPS) {
    multiply_down<KIND, TOP_K, INNER>(s, down, hidden, warp, first_row, [&](int choice) {
      Pick pick;
      pick.load(experts, weights, token * TOP_K + choice, count);
      return pick;
    });
  } else if constexpr (SHARED_INNER > 0) {
    multiply_down<SHARED_KIND, 1, SHARED_INNER ? SHARED_INNER : 1>(s, shared_down, hidden + TOP_K * INNER, warp - ROUTED_WARPS, first_row, [](int) { return Pick(); });
  }
  __syncthreads();
  if (warp > 0) return;
  const float routed = row_total<DOWN_ROWS, 0, 8 * ROUTED_WARPS>(s.sums) * GAIN<KIND>;
  const float shared = row_total<DOWN_ROWS, 8 * ROUTED_WARPS, 8 * DOWN_WARPS>(s.sums) * GAIN<SHARED_KIND>;
  constexpr int LANES = 32 / DOWN_ROWS;
  if (threadIdx.x % LANES == 0) out[(i64)token * rows + first_row + threadIdx.x / LANES] = (u16)to_bf16(routed + shared, 0.f);
}
