// The update of residual streams, and the weights with which the new streams are then multiplied.
//
// Beside what stream_inputs.cuh asks for, the build defines STREAMS, WIDTH, GATES (up to 24), UPDATE (the body of a function
// of the inputs `x`), BY_STREAM (a bit for each input that differs between streams), PLACES and PRELOAD (the weights may be
// read before the kernel ahead has ended).

#include "stream_inputs.cuh"

DEVICE constexpr int copies_of(int input) { return BY_STREAM >> input & 1 ? STREAMS : 1; }

// Each stream of an input of rows, or the whole input if all streams share it, has a place in a stage.
DEVICE constexpr int place_of(int input) {
  int place = 0;
  for (int i = 0; i < INPUTS; i++) place += i < input && kind_of(i) == ROW ? copies_of(i) : 0;
  return place;
}

DEVICE float update(const float (&x)[INPUTS]) { UPDATE }

// Two float32 weights as two pairs of bfloat16: rounded, and what that left.
DEVICE uint2 two_terms(uint2 weights) {
  const float a = __uint_as_float(weights.x), b = __uint_as_float(weights.y);
  const u32 high = to_bf16(a, b);
  return make_uint2(high, to_bf16(a - low_bf16(high), b - high_bf16(high)));
}
