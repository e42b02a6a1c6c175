// One token's down projections and their weighted sum, with the bits of the two Triton kernels, for `batch_invariant`.
// A block makes 32 values. It asks for all of its weights as it starts, which is while gate and up still run.
// The build defines INNER (an expert's hidden values), TOP_K, and PICKS, which counts the shared expert as the last.

#include "common.cuh"
#include "warpgroup.cuh"
#include "expert_matrix.cuh"

// A part is one group of 128 hidden values of one pick. Two parts' rows fill a panel, and a part's inputs are one line.
constexpr int ROWS = 32, GROUPS = INNER / 128, PARTS = PICKS * GROUPS, PANELS = (PARTS + 1) / 2, OWN_PARTS = (PARTS + 3) / 4;

struct Shared {
  uint4 weights[2 * PANELS][ROWS][8], inputs[(PARTS + 7) / 8 * 8][8];
  float dots[2 * PANELS][ROWS], scales[2 * PANELS];
};

// A pick of weight 0 is skipped, and its row of `hidden` holds anything.
extern "C" __global__ void __launch_bounds__(WARPGROUP) down_and_sum(
    const u16* hidden, const i64* experts, const float* pick_weights, u16* out, Matrix down, Matrix shared_down, int count, int hidden_stride) {
  ALIGNED_SHARED(memory);
  Shared& s = *(Shared*)memory;
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32, first = blockIdx.x * ROWS;

  // Only `hidden` comes from the kernel ahead, which let this one start once all else was complete.
  i64 own_expert = lane < TOP_K ? __ldcg(experts + lane) : 0;
  const float own_weight = lane < TOP_K ? __ldcg(pick_weights + lane) : 1.f;
  own_expert += own_expert < 0 ? count : 0;
  float weights[PICKS], scales[OWN_PARTS];
#pragma unroll
  for (int pick = 0; pick < PICKS; pick++) {
    const i64 expert = __shfl_sync(~0u, (int)own_expert, pick);
    const u8* rows = (pick < TOP_K ? down.data + expert * down.data_stride : shared_down.data) + (i64)first * INNER;
    weights[pick] = __shfl_sync(~0u, own_weight, pick);
#pragma unroll
    for (int done = 0; done < ROWS * GROUPS * 8; done += WARPGROUP) {
      const u32 item = done + thread, row = item / 8 / GROUPS;
      if (weights[pick] != 0.f) cp_async(&s.weights[pick * GROUPS + item / 8 % GROUPS][row][(item ^ row) % 8], rows + 16 * item);
    }
  }
  const auto part_at = [&](int i) { return min(warp + 4 * i, PARTS - 1); };
#pragma unroll
  for (int i = 0; i < OWN_PARTS; i++) {
    const int pick = part_at(i) / GROUPS;
    const i64 expert = __shfl_sync(~0u, own_weight != 0.f ? (int)own_expert : 0, pick);
    const float* own = pick < TOP_K ? down.scale + expert * down.scale_stride : shared_down.scale;
    scales[i] = __ldcg(own + first / 128 * GROUPS + part_at(i) % GROUPS);
  }
  pdl_wait();

  uint2 values[OWN_PARTS];
#pragma unroll
  for (int i = 0; i < OWN_PARTS; i++)
    values[i] = load_cached((const uint2*)(hidden + part_at(i) / GROUPS * hidden_stride + part_at(i) % GROUPS * 128) + lane);
#pragma unroll
  for (int i = 0; i < OWN_PARTS; i++) {
    const int part = warp + 4 * i;
    float step;
    const u32 codes = quantize_group(values[i], step);
    if (part < PARTS) ((u32*)&s.inputs[part][lane / 4 ^ part % 8])[lane % 4] = codes;
    if (part < PARTS && lane == 0) s.scales[part] = step * scales[i];
  }
  cp_async_wait_all();
  fence_proxy_async();
  __syncthreads();

  // Each panel meets eight lines, of which each of its parts wants one.
  float dots[4 * PANELS];
  const u32 a = smem_descriptor(s.weights), b = smem_descriptor(s.inputs);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4 * PANELS; i++) {
    const int panel = i % PANELS, step = i / PANELS;
    wgmma_fp8_ss((float (&)[4])dots[4 * panel], a + panel * 64 * 8 + 2 * step, b + panel / 4 * 8 * 8 + 2 * step, step > 0);
  }
  wgmma_commit();
  wgmma_wait<0>(dots);
#pragma unroll
  for (int i = 0; i < 2 * PANELS; i++) {
    const int panel = i / 2, row = warp % 2 * 16 + i % 2 * 8 + lane / 4;
    if (lane % 4 == panel % 4) s.dots[2 * panel + warp / 2][row] = warp < 2 ? dots[2 * i] : dots[2 * i + 1];
  }
  __syncthreads();
  if (thread >= ROWS) return;

  const auto result_of = [&](int pick) {
    float total = 0.f;
#pragma unroll
    for (int group = 0; group < GROUPS; group++) total = fmaf(s.dots[pick * GROUPS + group][thread], s.scales[pick * GROUPS + group], total);
    return low_bf16(to_bf16(total, 0.f));
  };
  float sum = PICKS > TOP_K ? 0.f + result_of(PICKS - 1) : 0.f;
#pragma unroll
  for (int pick = 0; pick < TOP_K; pick++) sum = weights[pick] != 0.f ? fmaf(result_of(pick), weights[pick], sum) : sum;
  out[first + thread] = (u16)to_bf16(sum, 0.f);
}
