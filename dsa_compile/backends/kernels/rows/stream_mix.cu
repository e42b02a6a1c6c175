// Update residual streams, and sum their products with the gates' weights, and their squares, in splits of the columns.
//
// A warp owns 32 columns of every stream. It keeps their weights in registers, each as two bfloat16 terms, and takes 8
// tokens at a time through the tensor cores. A block of WARPS warps is one split, and takes every gridDim.y-th tile of
// tokens.
//
// The build also defines STREAMS, WIDTH, GATES (up to 24), PLACES, UPDATE (the body of a function of the inputs `x`), BY_STREAM (a
// bit for each input that differs between streams), RESIDENT (blocks to an SM), STAGES (tiles of inputs in shared memory)
// and PRELOAD (the weights may be read before the kernel ahead has ended).

#include "common.cuh"
#include "stream_inputs.cuh"

constexpr int THREADS = 32 * WARPS, TILES = (GATES + 7) / 8;

DEVICE constexpr int copies_of(int input) { return BY_STREAM >> input & 1 ? STREAMS : 1; }

// Each stream of an input of rows, or the whole input if all streams share it, has a place in a stage.
DEVICE constexpr int place_of(int input) {
  int place = 0;
  for (int i = 0; i < INPUTS; i++) place += i < input && kind_of(i) == ROW ? copies_of(i) : 0;
  return place;
}

struct Shared {
  uint4 rows[STAGES][PLACES][THREADS];  // each thread reads what it has copied itself
  float4 numbers[STAGES][INPUTS][8];    // for each token, those of its streams
  float sums[2][WARPS][8][SUMS + 4];
};

static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE void fetch_tile(Shared& s, const Inputs& inputs, int stage, i64 token, int column, int warp, int g, int t) {
  UNROLLED for (int i = 0; i < INPUTS; i++) {
    const Input& input = inputs.of[i];
    const u8* row = input.data + token * input.token_stride;
    if (kind_of(i) == NUMBER) {
      cp_async_streaming_if<4>(warp == i % WARPS && t < STREAMS, (float*)&s.numbers[stage][i][g] + t, row + t * input.stream_stride);
      continue;
    }
    UNROLLED for (int stream = 0; stream < copies_of(i); stream++)
      cp_async_streaming_if(true, &s.rows[stage][place_of(i) + stream][threadIdx.x], row + stream * input.stream_stride + 2 * column);
  }
}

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
  DYNAMIC_SHARED(memory);
  Shared& s = *(Shared*)memory;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int column = (blockIdx.x * WARPS + warp) * 32 + 8 * t;
  const auto first_token = [&](int turn) { return 8 * (int)(blockIdx.y + turn * gridDim.y); };
  const auto fetch = [&](u32 turn) {
    if (first_token(turn) < tokens) fetch_tile(s, inputs, turn % STAGES, min(first_token(turn) + g, tokens - 1), column, warp, g, t);
    cp_async_commit();
  };
  const auto store_sums = [&](u32 turn) {
    UNROLLED for (int done = 0; done < 8; done += WARPS) {
      const int local = done + warp, token = first_token(turn) + local;
      if (token >= tokens) break;
      float total = 0.f;
      if (lane < 8 * TILES || lane == SQUARES) {
        UNROLLED for (int other = 0; other < WARPS; other++) total += s.sums[turn % 2][other][local][lane];
      }
      products[((i64)token * gridDim.x + blockIdx.x) * SUMS + lane] = total;
    }
  };

  Weights weights;
  if (PRELOAD) weights.load(weight, column, g);
  pdl_wait();
#pragma unroll 1
  for (int turn = 0; turn < STAGES - 1; turn++) fetch(turn);
  if (!PRELOAD) weights.load(weight, column, g);
  weights.split();

  for (u32 turn = 0;; turn++) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    fetch(turn + STAGES - 1);
    if (turn > 0) store_sums(turn - 1);
    if (first_token(turn) >= tokens) break;

    const i64 token = first_token(turn) + g;
    float sums[TILES][4] = {}, squares[4] = {};
    UNROLLED for (int stream = 0; stream < STREAMS; stream++) {
      uint4 loaded[INPUTS];
      UNROLLED for (int i = 0; i < INPUTS; i++) {
        if (kind_of(i) == ROW) loaded[i] = s.rows[turn % STAGES][place_of(i) + stream % copies_of(i)][threadIdx.x];
        else loaded[i].x = word(*(const uint4*)&s.numbers[turn % STAGES][i][g], stream);
      }
      float values[8];
      UNROLLED for (int j = 0; j < 8; j++) {
        float x[INPUTS];
        UNROLLED for (int i = 0; i < INPUTS; i++) x[i] = value_of(loaded[i], kind_of(i), j);
        values[j] = update(x);
      }
      const uint4 pairs = packed(values);
      store_if(streams && token < tokens, streams + (token * STREAMS + stream) * WIDTH + column, pairs);
      UNROLLED for (int half = 0; half < 2; half++) {
        const u32 a = word(pairs, 2 * half), b = word(pairs, 2 * half + 1);
        UNROLLED for (int tile = 0; tile < TILES; tile++) mma_bf16(sums[tile], weights.operands[tile][stream][half], a, b);
        mma_bf16(squares, make_uint4(a, 0, b, 0), a, b);  // each token with each: the squares are on the diagonal
      }
    }
    const auto own = s.sums[turn % 2][warp];
    UNROLLED for (int i = 0; i < 2 * TILES; i++) own[2 * t + i % 2][8 * (i / 2) + g] = sums[i / 2][i % 2] + sums[i / 2][2 + i % 2];
    if (g / 2 == t) own[g][SQUARES] = g % 2 ? squares[1] : squares[0];
  }
}
