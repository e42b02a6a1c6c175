// A stack of FP8 matrices, as `matrix_argument` in fp4_experts.py passes it.

struct Matrix {
  const u8* data;
  const float* scale;
  i64 data_stride, scale_stride;  // between experts
};
