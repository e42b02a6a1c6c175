// Finish one token's gates from stream_mix.cu's SPLITS sums, and run the code that reads them.
//
// The build defines VALUES (the values in all streams), GATES, GATED (how many of the first products become gates) and EACH
// (the gates that share a scale). With READING, the statements of a formula on a row of WIDTH, the block's first 8 warps
// compute that row. With MIXING, the body of a function of the MIXING_INPUTS `x`, its last warp meanwhile computes a matrix
// of MATRIX_ROWS x EACH, up to 4 x 4, from the products from FIRST_MIXED on.

#include "common.cuh"
#include "warpgroup.cuh"
#include "stream_inputs.cuh"

constexpr int ROW_WARPS = 8, ROW_THREADS = 32 * ROW_WARPS, VECTORS = (WIDTH + 8 * ROW_THREADS - 1) / (8 * ROW_THREADS);
constexpr int OWN = 8 * VECTORS;  // a thread's columns

struct Shared {
  float sums[ROW_WARPS][SUMS];
  float4 row_sums[2][ROW_WARPS / 4];
};

struct Results {
  float *gates, *products, *matrices;
  u16* values;
  u8* codes;
  float* scales;
};

// Strides are in floats.
struct MatrixInput {
  const float* data;
  i64 token_stride, row_stride, column_stride;
};

struct MatrixInputs { MatrixInput of[MIXING_INPUTS]; };

#ifdef MIXING
// Lane 4r + c holds row r and column c. The other three lanes' values are asked for at once, which halves the wait.
DEVICE bool is_in_matrix() { return threadIdx.x % 16 / 4 < MATRIX_ROWS && threadIdx.x % 4 < EACH; }

template <int STEP, typename Combine>
DEVICE float reduced(float x, float neutral, Combine combine) {
  if (MATRIX_ROWS * EACH < 16 && !is_in_matrix()) x = neutral;
  const float a = __shfl_xor_sync(~0u, x, STEP), b = __shfl_xor_sync(~0u, x, 2 * STEP), c = __shfl_xor_sync(~0u, x, 3 * STEP);
  return combine(combine(x, a), combine(b, c));
}

template <int STEP> DEVICE float sum_along(float x) { return reduced<STEP>(x, 0.f, [](float a, float b) { return a + b; }); }
template <int STEP> DEVICE float amax_along(float x) { return reduced<STEP>(x, MINUS_INFINITY, [](float a, float b) { return a < b || b != b ? b : a; }); }

DEVICE float mixing(const float (&x)[MIXING_INPUTS]) { MIXING }
#endif

DEVICE uint4 load_input(const u8* row, int kind, int column) {
  return kind == ROW ? load_streaming(row + 2 * column) : make_uint4(load_cached((const u32*)row), 0, 0, 0);
}

DEVICE int first_column(int vector) { return 8 * (vector * ROW_THREADS + threadIdx.x); }
DEVICE bool is_in_row(int vector) { return WIDTH % (8 * ROW_THREADS) == 0 || first_column(vector) < WIDTH; }

#ifdef READING
#define EACH_COLUMN UNROLLED for (int i = 0; i < OWN; i++)

DEVICE void read(Shared& s, const float (&x)[INPUTS][OWN], float (&result)[OWN]) {
  int turn = 0;
  const auto row_sum = [&](const float (&terms)[OWN]) {
    float total = 0.f;
    EACH_COLUMN total += is_in_row(i / 8) ? terms[i] : 0.f;
    total = sum_over<32>(total);
    if (threadIdx.x % 32 == 0) ((float*)s.row_sums[turn])[threadIdx.x / 32] = total;
    bar_sync(1);
    const float4 a = s.row_sums[turn][0], b = s.row_sums[turn][1];
    turn ^= 1;
    return (a.x + a.y + (a.z + a.w)) + (b.x + b.y + (b.z + b.w));
  };
  READING
}

// Sixteen lanes share an FP8 group. This is `Activations.encode`.
DEVICE void store_row(const Results& out, const float (&row)[OWN], i64 token, int tokens) {
  UNROLLED for (int vector = 0; vector < VECTORS; vector++) {
    const uint4 pairs = packed(row + 8 * vector);
    const i64 at = token * WIDTH + first_column(vector);
    if (out.values && is_in_row(vector)) *(uint4*)(out.values + at) = pairs;
    if (!QUANTIZE) continue;
    float x[8], largest = 1e-10f;
    UNROLLED for (int i = 0; i < 8; i++) largest = fmaxf(largest, fabsf(x[i] = value_of(pairs, ROW, i)));
    const float step = max_over<16>(largest) * (1.f / 448), inverse = __fdividef(1.f, step);
    const auto codes = [&](int i) { return to_fp8(x[i] * inverse, x[i + 1] * inverse) | (u32)to_fp8(x[i + 2] * inverse, x[i + 3] * inverse) << 16; };
    if (is_in_row(vector)) *(uint2*)(out.codes + at) = make_uint2(codes(0), codes(4));
    if (is_in_row(vector) && threadIdx.x % 16 == 0) out.scales[first_column(vector) / 128 * (i64)((tokens + 3) / 4 * 4) + token] = step;
  }
}
#endif

extern "C" __global__ void __launch_bounds__(ROW_THREADS + 32, RESIDENT) gates(
    const float* products, const float* scale, const float* bias, Inputs inputs, MatrixInputs matrix_inputs, Results out, float eps) {
  SHARED(Shared, s);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = min(lane % 16 / 4, MATRIX_ROWS - 1), column = min(lane % 4, EACH - 1);
  const int gate = min(lane, GATED - 1);
  const i64 token = gridDim.x - 1 - blockIdx.x;  // the last tokens' streams are still in L2
  const auto matrix_input = [&](int i) {
    const MatrixInput& input = matrix_inputs.of[i];
    return input.data + token * input.token_stride + row * input.row_stride + column * input.column_stride;
  };

  // Parameters are on their way while the kernel ahead runs.
  if (blockIdx.x == 0) {
    prefetch_to_l2(scale + gate / EACH), prefetch_to_l2(bias + gate);
    UNROLLED for (int i = 1; i < MIXING_INPUTS; i++) prefetch_to_l2(matrix_input(i));
    UNROLLED for (int i = 0; i < INPUTS; i++)
      if (threadIdx.x == 0 && kind_of(i) == ROW && inputs.of[i].token_stride == 0) prefetch_bytes_to_l2(inputs.of[i].data, 2 * WIDTH);
  }
  pdl_wait();

  constexpr int OWN_SPLITS = (SPLITS + ROW_WARPS - 1) / ROW_WARPS;
  const float factor = __ldcg(scale + gate / EACH), offset = __ldcg(bias + gate);
  float matrix[MIXING_INPUTS];
  uint4 loaded[INPUTS][VECTORS];
  if (warp == ROW_WARPS) {
    UNROLLED for (int i = 1; i < MIXING_INPUTS; i++) matrix[i] = __ldcg(matrix_input(i));
  } else {
    float parts[OWN_SPLITS], total = 0.f;
    UNROLLED for (int i = 0; i < OWN_SPLITS; i++) {
      const int split = i * ROW_WARPS + warp;
      parts[i] = SPLITS % ROW_WARPS == 0 || split < SPLITS ? __ldcg(products + (token * SPLITS + split) * SUMS + lane) : 0.f;
    }
    UNROLLED for (int i = 0; i < INPUTS * VECTORS; i++) {
      const Input& input = inputs.of[i / VECTORS];
      if (kind_of(i / VECTORS) < GATE)
        loaded[i / VECTORS][i % VECTORS] = load_input(input.data + token * input.token_stride, kind_of(i / VECTORS), min(first_column(i % VECTORS), WIDTH - 8));
    }
    UNROLLED for (int i = 0; i < OWN_SPLITS; i++) total += parts[i];
    s.sums[warp][lane] = total;
  }
  __syncthreads();

  float total = 0.f;
  UNROLLED for (int i = 0; i < ROW_WARPS; i++) total += s.sums[i][lane];
  const float product = total * rsqrtf(__shfl_sync(~0u, total, SQUARES) * (1.f / VALUES) + eps);
  const float opening = __fdividef(1.f, 1.f + __expf(-(product * factor + offset)));
  if (warp == 0 && lane < GATED) out.gates[token * GATED + lane] = opening;
  if (warp == 0 && lane < GATES && out.products) out.products[token * GATES + lane] = product;
  if (warp == ROW_WARPS) {
#ifdef MIXING
    matrix[0] = __shfl_sync(~0u, product, FIRST_MIXED + row * EACH + column);
    const float mixed = mixing(matrix);
    if (lane < 16 && is_in_matrix()) out.matrices[(token * MATRIX_ROWS + row) * EACH + column] = mixed;
#endif
  } else {
#ifdef READING
    float x[INPUTS][OWN], result[OWN];
    UNROLLED for (int input = 0; input < INPUTS; input++) {
      const int kind = kind_of(input);
      const float own_gate = kind >= GATE ? __shfl_sync(~0u, opening, kind - GATE) : 0.f;
      EACH_COLUMN x[input][i] = kind >= GATE ? own_gate : value_of(loaded[input][i / 8], kind, i % 8);
    }
    read(s, x, result);
    store_row(out, result, token, gridDim.x);
#endif
  }
}
