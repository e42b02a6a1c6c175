// The inputs of a formula on rows. The build defines INPUTS, their number, and KINDS, a list with the kind of each.

#define UNROLLED _Pragma("unroll")

// A row of bfloat16 values, or one float32 for a whole row. From GATE on, a kind is the number of a gate.
constexpr int ROW = 0, NUMBER = 1, GATE = 2;

// Strides are in bytes.
struct Input {
  const u8* data;
  i64 token_stride, stream_stride;
};

struct Inputs { Input of[INPUTS]; };

DEVICE constexpr int kind_of(int input) {
  constexpr int kinds[] = {KINDS};
  return kinds[input];
}

// `loaded` is eight columns of a row, or a number.
DEVICE float value_of(const uint4& loaded, int kind, int i) {
  return kind != ROW ? __uint_as_float(loaded.x) : i % 2 ? high_bf16(word(loaded, i / 2)) : low_bf16(word(loaded, i / 2));
}

// For each token and split of the columns, `products` has so many floats: one for each gate, and then the sum of squares.
constexpr int SUMS = 32, SQUARES = 24;

// From a token's whole sums, one a lane, over so many `values`: the lane's product with the normed streams.
DEVICE float normed_product(float total, int values, float eps) { return total * rsqrtf(__shfl_sync(~0u, total, SQUARES) * (1.f / values) + eps); }

DEVICE float gate_of(float product, float factor, float offset) { return __fdividef(1.f, 1.f + __expf(-(product * factor + offset))); }
