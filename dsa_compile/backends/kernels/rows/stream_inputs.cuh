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
