// One GEMM's tensors, as `_Operands` in cuda_linear.py passes them.

struct Operands {
  const u8 *x, *weight;
  const float *x_scales, *weight_scales;
  i64 x_stride, weight_stride, scale_stride;  // between rows, the first two in bytes
  i64 rows;
};
