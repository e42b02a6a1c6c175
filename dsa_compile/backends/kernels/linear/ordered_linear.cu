// A GEMM of up to 8 tokens with the bits of the Triton kernel, for `batch_invariant`. Like linear.cu it asks for all of its
// weights as it starts. It holds them in shared memory, so that wgmma sums the same columns together as it does there.
//
// A block has 64 rows in FP8 or 32 in bfloat16, and GROUPS groups of 128 columns. blockIdx.y is its split of the columns.
// The build also defines FP8, SIDE, OUT and PRELOAD, as for linear.cu.

#include "common.cuh"
#include "warpgroup.cuh"
#include "operands.cuh"

// A block of 32 rows multiplies whatever follows them too, and drops those results.
struct Shared {
  uint4 weights[GROUPS * 64][8], inputs[FP8 && !SIDE ? 8 * GROUPS : 16 * GROUPS + 16][8];
};

// Each run of 128 bytes of LINES rows becomes a panel. The lines past the `last` keep what they held.
template <int LINES, int PANELS>
DEVICE void copy_panels(uint4 (*target)[8], const u8* rows, i64 stride, int last) {
  const int unit = threadIdx.x % 8;
#pragma unroll 1
  for (int line = threadIdx.x / 8; line < LINES && line <= last; line += WARPGROUP / 8) {
    const u8* source = rows + line * stride + 16 * unit;
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) cp_async(&target[panel * LINES + line][unit ^ line % 8], source + 128 * panel);
  }
}

template <bool IN_FP8>
DEVICE void multiply_rows(Shared& s, const Operands& of, int block, int tokens, OUT* out, int out_stride) {
  constexpr int ROWS = IN_FP8 ? 64 : 32, PANELS = IN_FP8 ? GROUPS : 2 * GROUPS;
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first_row = block * ROWS, first_group = blockIdx.y * GROUPS, first_byte = blockIdx.y * PANELS * 128;

  if (!PRELOAD) pdl_wait();
  copy_panels<ROWS, PANELS>(s.weights, of.weight + first_row * of.weight_stride + first_byte, of.weight_stride, of.rows - 1 - first_row);
  float scales[GROUPS], input_scales[GROUPS][2];
#pragma unroll
  for (int group = 0; IN_FP8 && group < GROUPS; group++)
    scales[group] = __ldcg(of.weight_scales + first_row / 128 * of.scale_stride + first_group + group);
  if (PRELOAD) pdl_wait();
  copy_panels<8, PANELS>(s.inputs, of.x + first_byte, of.x_stride, tokens - 1);
#pragma unroll
  for (int i = 0; IN_FP8 && i < 2 * GROUPS; i++) {
    const float* own = of.x_scales + (first_group + i / 2) * ((tokens + 3) / 4 * 4) + min(2 * t + i % 2, tokens - 1);
    input_scales[i / 2][i % 2] = __uint_as_float(load_cached((const u32*)own));
  }
  cp_async_wait_all();
  fence_proxy_async();
  __syncthreads();

  // Each FP8 group has a product of its own. In bfloat16 one sum runs through all columns.
  float dots[IN_FP8 ? 4 * GROUPS : 4];
  const u32 weights = smem_descriptor(s.weights), inputs = smem_descriptor(s.inputs);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4 * PANELS; i++) {
    const int panel = IN_FP8 ? i % PANELS : i / 4, step = IN_FP8 ? i / PANELS : i % 4;
    const u32 a = weights + panel * ROWS * 8 + 2 * step, b = inputs + panel * 8 * 8 + 2 * step;
    if constexpr (IN_FP8) wgmma_fp8_ss((float (&)[4])dots[4 * panel], a, b, step > 0);
    else wgmma_ss(dots, a, b, i > 0);
  }
  wgmma_commit();
  wgmma_wait<0>(dots);

#pragma unroll
  for (int i = 0; i < 4; i++) {
    float total = IN_FP8 ? 0.f : dots[i];
#pragma unroll
    for (int group = 0; IN_FP8 && group < GROUPS; group++) total = fmaf(dots[4 * group + i], input_scales[group][i % 2] * scales[group], total);
    const int token = 2 * t + i % 2, local = 16 * warp + g + i / 2 * 8;
    if (token < tokens && local < ROWS && first_row + local < of.rows)
      out[(i64)(blockIdx.y * tokens + token) * out_stride + first_row + local] = sizeof(OUT) == 4 ? (OUT)total : (OUT)to_bf16(total, 0.f);
  }
}

// `out` is [splits, tokens, rows of both]. The side GEMM's blocks come first, and its results last.
extern "C" __global__ void __launch_bounds__(WARPGROUP) linear(Operands own, Operands side, OUT* out, int tokens) {
  ALIGNED_SHARED(memory);
  Shared& s = *(Shared*)memory;
  const int side_rows = SIDE ? side.rows : 0, side_blocks = (side_rows + 31) / 32;
  if (SIDE && (int)blockIdx.x < side_blocks) multiply_rows<false>(s, side, blockIdx.x, tokens, out + own.rows, own.rows + side_rows);
  else multiply_rows<FP8>(s, own, blockIdx.x - side_blocks, tokens, out, own.rows + side_rows);
}
