// Update residual streams, and sum their products with the gates' weights, and their squares, in splits of the columns.
//
// A warp owns 32 columns of every stream. It keeps their weights in registers, each as two bfloat16 terms, and takes 8
// tokens at a time through the tensor cores. A block of WARPS warps is one split, and takes every gridDim.y-th tile of
// tokens.
//
// The build also defines STREAMS, WIDTH, GATES (up to 24), UPDATE (the body of a function of the inputs `x`), BY_STREAM (a
// bit for each input that differs between streams), RESIDENT (blocks to an SM), AHEAD (how many of its tiles ahead a block
// has rows brought into L2) and PRELOAD (the weights may be read before the kernel ahead has ended).

#include "common.cuh"
#include "warpgroup.cuh"
#include "stream_inputs.cuh"

constexpr int THREADS = 32 * WARPS, TILES = (GATES + 7) / 8;

struct Shared { float sums[2][WARPS][8][SUMS + 4]; };

DEVICE float update(const float (&x)[INPUTS]) { UPDATE }

// Eight gates' weights as A operands: rows 0 to 7 have each weight rounded to bfloat16, and rows 8 to 15 what that left.
struct Weights {
  uint4 operands[TILES][STREAMS][2];

  DEVICE void load(const float* weight, int column, int g) {
    UNROLLED for (int i = 0; i < TILES * STREAMS * 2; i++) {
      const int tile = i / (2 * STREAMS), stream = i / 2 % STREAMS, gate = min(8 * tile + g, GATES - 1);
      operands[tile][stream][i % 2] = __ldcg((const uint4*)(weight + (gate * STREAMS + stream) * WIDTH + column) + i % 2);
    }
  }

  DEVICE void split() {
    const auto terms = [](u32 a, u32 b) {
      const u32 high = to_bf16(__uint_as_float(a), __uint_as_float(b));
      return make_uint2(high, to_bf16(__uint_as_float(a) - low_bf16(high), __uint_as_float(b) - high_bf16(high)));
    };
    UNROLLED for (int i = 0; i < TILES * STREAMS * 2; i++) {
      uint4& operand = operands[i / (2 * STREAMS)][i / 2 % STREAMS][i % 2];
      const uint2 first = terms(operand.x, operand.y), second = terms(operand.z, operand.w);
      operand = make_uint4(first.x, first.y, second.x, second.y);
      pin(operand);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) mix(Inputs inputs, const float* weight, u16* streams, float* products, int tokens) {
  SHARED(Shared, s);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int column = (blockIdx.x * WARPS + warp) * 32 + 8 * t;

  Weights weights;
  if (!PRELOAD) {
    for (int row = lane; row < GATES * STREAMS && blockIdx.y == 0; row += 32) prefetch_bytes_to_l2(weight + row * WIDTH + column - 8 * t, 128);
    pdl_wait();
  }
  weights.load(weight, column, g);
  weights.split();
  if (PRELOAD) pdl_wait();

  for (int first = 8 * blockIdx.y, turn = 0; first < tokens; first += 8 * gridDim.y, turn ^= 1) {
    const i64 token = min(first + g, tokens - 1);
    uint4 loaded[INPUTS][STREAMS];
    UNROLLED for (int i = 0; i < INPUTS; i++) {
      const Input& input = inputs.of[i];
      UNROLLED for (int stream = 0; stream < STREAMS; stream++) {
        const u8* row = input.data + token * input.token_stride + stream * input.stream_stride;
        const bool is_new = stream == 0 || (BY_STREAM >> i & 1);
        loaded[i][stream] = is_new ? load_input(row, kind_of(i), column) : loaded[i][0];
        if (AHEAD && is_new && kind_of(i) == ROW && t == 0 && warp == (i + stream) % WARPS && token + 8 * AHEAD * gridDim.y < tokens)
          prefetch_bytes_to_l2(row + 8 * AHEAD * gridDim.y * input.token_stride + 64 * WARPS * blockIdx.x, 64 * WARPS);
      }
    }

    float sums[TILES][4] = {}, squares[4] = {};
    UNROLLED for (int stream = 0; stream < STREAMS; stream++) {
      float values[8];
      UNROLLED for (int j = 0; j < 8; j++) {
        float x[INPUTS];
        UNROLLED for (int i = 0; i < INPUTS; i++) x[i] = value_of(loaded[i][stream], kind_of(i), j);
        values[j] = update(x);
      }
      const uint4 pairs = packed(values);
      if (streams && first + g < tokens) *(uint4*)(streams + (token * STREAMS + stream) * WIDTH + column) = pairs;
      UNROLLED for (int half = 0; half < 2; half++) {
        const u32 a = word(pairs, 2 * half), b = word(pairs, 2 * half + 1);
        UNROLLED for (int tile = 0; tile < TILES; tile++) mma_bf16(sums[tile], weights.operands[tile][stream][half], a, b);
        mma_bf16(squares, make_uint4(a, 0, b, 0), a, b);  // each token with each: the squares are on the diagonal
      }
    }

    UNROLLED for (int i = 0; i < 2 * TILES; i++) s.sums[turn][warp][2 * t + i % 2][8 * (i / 2) + g] = sums[i / 2][i % 2] + sums[i / 2][2 + i % 2];
    if (g / 2 == t) s.sums[turn][warp][g][SQUARES] = g % 2 ? squares[1] : squares[0];
    __syncthreads();
    UNROLLED for (int local = warp; local < 8; local += WARPS) {
      if (first + local >= tokens) break;
      float total = 0.f;
      if (lane < 8 * TILES || lane == SQUARES) {
        UNROLLED for (int other = 0; other < WARPS; other++) total += s.sums[turn][other][local][lane];
      }
      products[((i64)(first + local) * gridDim.x + blockIdx.x) * SUMS + lane] = total;
    }
  }
}
