// A stack of 4-bit matrices, as `matrix_argument` in fp4_experts.py passes it. Include fp4.cuh first.

struct Matrix {
  const u8 *data, *scale;
  const float* tensor_scale;
  i64 data_stride, scale_stride, tensor_stride;  // between experts, in elements

  DEVICE const u8* codes_of(i64 expert) const { return data + expert * data_stride; }
  DEVICE const u8* scales_of(i64 expert) const { return scale + expert * scale_stride * SCALE_SIZE; }

  // What sums of `unpack`ed weights must be multiplied by.
  DEVICE float gain_of(i64 expert) const { return UNPACKED_GAIN * (FORMAT == NVFP4 ? tensor_scale[expert * tensor_stride] : 1.f); }
};
