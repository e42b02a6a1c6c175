// One token's SwiGLU of gate and up, with the bits of the Triton kernel, for `batch_invariant`. A block makes 4 values of
// one pick. The build defines WIDTH, INNER, TOP_K, PICKS and PRELOAD, as for fp8_experts.cu and ordered_down.cu.
//
// A panel has 8 groups of 128 columns of the block's 8 rows, and meets the same groups of the token. The wanted products
// are then on the diagonals. Once all are there, each row adds its own in order.

#include "common.cuh"
#include "warpgroup.cuh"
#include "expert_matrix.cuh"

constexpr int VALUES = 4, GROUPS = WIDTH / 128, PANELS = (GROUPS + 7) / 8;

struct Shared {
  uint4 weights[PANELS][2 * VALUES][8][8], inputs[8 * PANELS][8];
  float dots[2 * VALUES][8 * PANELS + 1], scales[2][8 * PANELS];
};

// `line_of` gives the line for each group of the row.
template <typename Lines>
DEVICE void copy_row(const u8* row, Lines line_of) {
  const u32 unit = threadIdx.x % 8;
#pragma unroll
  for (int done = 0; done < GROUPS; done += WARPGROUP / 8) {
    const u32 group = done + threadIdx.x / 8;
    if (group < GROUPS) cp_async(line_of(group) + (unit ^ group % 8), row + 128 * group + 16 * unit);
  }
}

// `hidden` is [PICKS, INNER]. The shared expert's blocks come first, since they need no routing.
extern "C" __global__ void __launch_bounds__(WARPGROUP) gate_and_up(
    const u8* codes, const float* steps, const i64* experts, const float* weights, u16* hidden,
    Matrix gate, Matrix up, Matrix shared_gate, Matrix shared_up, int count) {
  ALIGNED_SHARED(memory);
  Shared& s = *(Shared*)memory;
  const int thread = threadIdx.x, warp = thread / 32, g = thread % 32 / 4, t = thread % 4;
  const int pick = (blockIdx.x / (INNER / VALUES) + TOP_K) % PICKS, first = blockIdx.x % (INNER / VALUES) * VALUES;
  const bool is_shared = pick == TOP_K, waits_late = PRELOAD && is_shared;
  if (is_shared) gate = shared_gate, up = shared_up;
  if (!waits_late) pdl_wait();

  i64 expert = is_shared ? 0 : __ldcg(experts + pick);
  if (!is_shared && __ldcg(weights + pick) == 0.f) return;
  expert += expert < 0 ? count : 0;
#pragma unroll
  for (int row = 0; row < 2 * VALUES; row++) {
    const Matrix& matrix = row < VALUES ? gate : up;
    const u8* source = matrix.data + expert * matrix.data_stride + (i64)(first + row % VALUES) * WIDTH;
    copy_row(source, [&](u32 group) { return s.weights[group / 8][row][group % 8]; });
  }
  const int own_group = min(thread, GROUPS - 1), at = first / 128 * GROUPS + own_group;
  const float gate_scale = __ldcg(gate.scale + expert * gate.scale_stride + at), up_scale = __ldcg(up.scale + expert * up.scale_stride + at);
  if (waits_late) pdl_wait();
  copy_row(codes, [&](u32 group) { return s.inputs[group]; });
  const float step = __ldcg(steps + 4 * own_group);
  if (thread < GROUPS) s.scales[0][thread] = step * gate_scale, s.scales[1][thread] = step * up_scale;
  cp_async_wait_all();
  fence_proxy_async();
  __syncthreads();

  float dots[4 * PANELS];
  const u32 a = smem_descriptor(s.weights), b = smem_descriptor(s.inputs);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4 * PANELS; i++) {
    const int panel = i % PANELS, quarter = i / PANELS;
    wgmma_fp8_ss((float (&)[4])dots[4 * panel], a + panel * 64 * 8 + 2 * quarter, b + panel * 8 * 8 + 2 * quarter, quarter > 0);
  }
  wgmma_commit();
  wgmma_wait<0>(dots);
#pragma unroll
  for (int i = 0; i < 2 * PANELS; i++)
    if (t == g / 2) s.dots[2 * warp + i % 2][i / 2 * 8 + g] = g % 2 ? dots[2 * i + 1] : dots[2 * i];
  __syncthreads();
  if (warp > 0) return;

  const int row = thread % (2 * VALUES);
  float total = 0.f;
#pragma unroll
  for (int group = 0; group < GROUPS; group++) total = fmaf(s.dots[row][group], s.scales[row / VALUES][group], total);
  const float passing = __shfl_xor_sync(~0u, total, VALUES);
  if (thread < VALUES) hidden[pick * INNER + first + thread] = (u16)to_bf16(total * fixed_sigmoid(total) * passing, 0.f);
}
