// The experts of a few tokens on FP8 block weights, which stream from memory through registers. Picks are not grouped:
// the blocks of two picks of one expert run together, so the second finds the weights in L2.
// The build defines WIDTH and INNER (the columns of gate and up, and of down), PICKS (a token's, with the shared
// expert last), UP_DEPTH and DOWN_DEPTH (how many steps ahead a warp loads), UP_VALUES, UP_RING, DOWN_TILES, and
// ACTIVATION, the body of a function of a gate value x0 and an up value x1. SHARED_INNER is the shared expert's INNER,
// and no larger. With PRELOAD its gate and up may be read before the kernel ahead has ended.

#include "common.cuh"
#include "expert_matrix.cuh"

DEVICE float activation(float x0, float x1) { ACTIVATION }

// 128 columns of 16 rows. A lane has 2 x 16 columns of rows g and g + 8; their order within a product is free.
struct Step {
  uint4 upper[2], lower[2];

  DEVICE void load(const u8* upper_row, const u8* lower_row, int t) {
#pragma unroll
    for (int i = 0; i < 2; i++) upper[i] = load_streaming(upper_row + 64 * i + 16 * t), lower[i] = load_streaming(lower_row + 64 * i + 16 * t);
  }

  // The two rows' products with 128 float16 inputs.
  DEVICE float2 times(const uint4* inputs, int t) const {
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint4 b = inputs[i / 2 * 8 + 2 * t + i % 2];
#pragma unroll
      for (int j = 0; j < 2; j++) {
        const uint2 a = fp8_to_f16(word(upper[i / 2], i % 2 * 2 + j)), c = fp8_to_f16(word(lower[i / 2], i % 2 * 2 + j));
        mma_f16(sums[j], make_uint4(a.x, c.x, a.y, c.y), word(b, 2 * j), word(b, 2 * j + 1));
      }
    }
    return make_float2(sums[0][0] + sums[1][0], sums[0][2] + sums[1][2]);
  }
};

// Use `count` steps, of which the first DEPTH are on their way. Unrolled, ptxas would issue all loads first, and spill.
template <int DEPTH, typename Load, typename Use>
DEVICE void stream(Step (&ring)[DEPTH], int count, Load load, Use use) {
#pragma unroll 1
  for (int first = 0; first < count; first += DEPTH)
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      if (first + i < count) use(ring[i], first + i);
      if (first + i + DEPTH < count) load(ring[i], first + i + DEPTH);
    }
}

// Pick `k` is the shared expert. A pick of weight 0 is skipped.
struct Pick {
  i64 expert = 0;
  float weight = 1.f;

  DEVICE Pick(const i64* experts, const float* weights, int token, int pick, int k, int count) {
    if (pick < k) expert = __ldcg(experts + token * k + pick), weight = __ldcg(weights + token * k + pick);
    expert += expert < 0 ? count : 0;
  }
};

constexpr int WARPS = 8, GROUPS = WIDTH / 128, ROUNDS = (GROUPS + WARPS - 1) / WARPS;

struct UpShared {
  uint4 inputs[GROUPS][16];
  float2 sums[WARPS][8];
};

// A block makes 8 values of activation(gate, up) for one pick, and its warps share the columns.
extern "C" __global__ void __launch_bounds__(32 * WARPS, UP_DEPTH <= 3 ? 3 : 2) experts_up(
    const u32* codes, const float* steps, const i64* experts, const float* weights, u16* hidden,
    Matrix gate, Matrix up, Matrix shared_gate, Matrix shared_up, int k, int count) {
  SHARED(UpShared, s);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int token = blockIdx.x / PICKS, tokens = gridDim.x / PICKS, row = 8 * blockIdx.y + g;
  if (blockIdx.x % PICKS == k) gate = shared_gate, up = shared_up;
  pdl_wait();

  const Pick pick(experts, weights, token, blockIdx.x % PICKS, k, count);
  const auto group_of = [&](int round) { return GROUPS % WARPS ? min(warp + round * WARPS, GROUPS - 1) : warp + round * WARPS; };
  u32 own[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) own[round] = __ldcg(codes + (token * GROUPS + group_of(round)) * 32 + lane);
  if (pick.weight == 0.f || (SHARED_INNER < INNER && blockIdx.x % PICKS == k && row >= SHARED_INNER)) return;
  const u8* gates = gate.data + pick.expert * gate.data_stride + (i64)row * WIDTH;
  const u8* ups = up.data + pick.expert * up.data_stride + (i64)row * WIDTH;
  Step ring[UP_DEPTH];
  const auto load = [&](Step& step, int round) { step.load(gates + 128 * group_of(round), ups + 128 * group_of(round), t); };
#pragma unroll
  for (int round = 0; round < UP_DEPTH && round < ROUNDS; round++) load(ring[round], round);

  // Lane r holds the scales of round r.
  const int group = group_of(min(lane, ROUNDS - 1)), at = row / 128 * GROUPS + group;
  const float step = __ldcg(steps + group * ((tokens + 3) / 4 * 4) + token);
  const float gate_scale = gate.scale[pick.expert * gate.scale_stride + at] * step, up_scale = up.scale[pick.expert * up.scale_stride + at] * step;
#pragma unroll
  for (int round = 0; round < ROUNDS; round++)
    if (GROUPS % WARPS == 0 || warp + round * WARPS < GROUPS) ((uint2*)s.inputs[warp + round * WARPS])[lane] = fp8_to_f16(own[round]);
  __syncwarp();

  float2 total = make_float2(0.f, 0.f);
  stream(ring, (GROUPS - warp + WARPS - 1) / WARPS, load, [&](const Step& step, int round) {
    const float2 part = step.times(s.inputs[warp + round * WARPS], t);
    total.x += part.x * __shfl_sync(~0u, gate_scale, round), total.y += part.y * __shfl_sync(~0u, up_scale, round);
  });
  if (t == 0) s.sums[warp][g] = total;
  __syncthreads();
  if (threadIdx.x < 8) {
    float opening = 0.f, passing = 0.f;
#pragma unroll
    for (int w = 0; w < WARPS; w++) opening += s.sums[w][lane].x, passing += s.sums[w][lane].y;
    hidden[(i64)blockIdx.x * INNER + 8 * blockIdx.y + lane] = (u16)to_bf16(activation(opening, passing), 0.f);
  }
}

constexpr int UP_WARPS = (GROUPS + 7) / 8;

struct AtOnceShared {
  float2 sums[UP_VALUES][8 * UP_WARPS];
};

// A block makes UP_VALUES values of activation(gate, up) for one pick, and asks for the weights of UP_RING at once. Blocks
// then end one after the other, and the next ones, or those of `experts_down`, keep the memory busy.
//
// A warp has 8 groups of 128 columns. They take the place of a step's rows, gate's above up's, and those of the token take
// the place of the tokens. The wanted products are then on the diagonals.
extern "C" __global__ void __launch_bounds__(32 * UP_WARPS, (UP_RING <= 2 ? 28 : UP_RING == 3 ? 21 : 16) / UP_WARPS) experts_up_at_once(
    const u8* codes, const float* steps, const i64* experts, const float* weights, u16* hidden,
    Matrix gate, Matrix up, Matrix shared_gate, Matrix shared_up, int k, int count, int tokens) {
  SHARED(AtOnceShared, s);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  // The shared expert's blocks come first, since they need no routing.
  const u32 shared_blocks = PICKS > k ? tokens * (SHARED_INNER / UP_VALUES) : 0;
  const bool is_shared = blockIdx.x < shared_blocks, waits_late = PRELOAD && is_shared;
  const u32 index = is_shared ? blockIdx.x : blockIdx.x - shared_blocks, choices = is_shared ? 1 : k;
  const int token = index % (tokens * choices) / choices, choice = is_shared ? k : index % choices;
  const int first = index / (tokens * choices) * UP_VALUES, group = min(8 * warp + g, GROUPS - 1);
  if (is_shared) gate = shared_gate, up = shared_up;
  if (!waits_late) pdl_wait();

  const Pick pick(experts, weights, token, choice, k, count);
  if (pick.weight == 0.f) return;
  const u8* gates = gate.data + pick.expert * gate.data_stride + (i64)first * WIDTH + 128 * group;
  const u8* ups = up.data + pick.expert * up.data_stride + (i64)first * WIDTH + 128 * group;
  const float gate_scale = __ldcg(gate.scale + pick.expert * gate.scale_stride + first / 128 * GROUPS + group);
  const float up_scale = __ldcg(up.scale + pick.expert * up.scale_stride + first / 128 * GROUPS + group);
  Step ring[UP_RING];
  const auto load = [&](Step& step, int value) { step.load(gates + value * WIDTH, ups + value * WIDTH, t); };
#pragma unroll
  for (int i = 0; i < UP_RING; i++) load(ring[i], i);
  if (waits_late) pdl_wait();

  uint4 given[2];
#pragma unroll
  for (int i = 0; i < 2; i++) given[i] = load_cached((const uint4*)(codes + (i64)token * WIDTH + 128 * group + 64 * i) + t);
  const float step = __uint_as_float(load_cached((const u32*)steps + group * ((tokens + 3) / 4 * 4) + token));
  uint2 inputs[8];
#pragma unroll
  for (int j = 0; j < 8; j++) inputs[j] = fp8_to_f16(word(given[j / 4], j % 4));
  stream(ring, UP_VALUES, load, [&](const Step& rows, int value) {
    float sums[4] = {};
#pragma unroll
    for (int j = 0; j < 8; j++) {
      const uint2 a = fp8_to_f16(word(rows.upper[j / 4], j % 4)), c = fp8_to_f16(word(rows.lower[j / 4], j % 4));
      mma_f16(sums, make_uint4(a.x, c.x, a.y, c.y), inputs[j].x, inputs[j].y);
    }
    const float opening = g % 2 ? sums[1] : sums[0], passing = g % 2 ? sums[3] : sums[2];
    if (t == g / 2) s.sums[value][8 * warp + g] = make_float2(opening * (gate_scale * step), passing * (up_scale * step));
  });
  __syncthreads();

  // Eight lanes add up a value's groups.
  for (int value = 4 * warp + lane / 8; value < UP_VALUES; value += 4 * UP_WARPS) {
    float opening = 0.f, passing = 0.f;
#pragma unroll
    for (int i = 0; i < UP_WARPS; i++)
      if (const int own = 8 * i + lane % 8; own < GROUPS) opening += s.sums[value][own].x, passing += s.sums[value][own].y;
    const float result = activation(sum_over<8>(opening), sum_over<8>(passing));
    if (lane % 8 == 0) hidden[((i64)token * PICKS + choice) * INNER + first + value] = (u16)to_bf16(result, 0.f);
  }
}

constexpr int INNER_GROUPS = INNER / 128, DOWN_ROWS = 16 * DOWN_TILES;

struct DownShared {
  uint4 inputs[PICKS][INNER_GROUPS][16];
  float sums[PICKS][DOWN_ROWS];
};

// A block makes DOWN_ROWS values of one token's weighted sum. Each warp takes a pick, and rounds its hidden row to FP8.
extern "C" __global__ void __launch_bounds__(32 * PICKS, PICKS > 9 ? 1 : DOWN_DEPTH <= 2 ? 3 : INNER <= 256 ? 2 : 1) experts_down(
    const uint2* hidden, const i64* experts, const float* weights, u16* out, Matrix down, Matrix shared_down, int k, int count, int rows) {
  SHARED(DownShared, s);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int token = blockIdx.x, first = DOWN_ROWS * blockIdx.y;
  if (warp == k) down = shared_down;
  const int inner = warp == k ? SHARED_INNER : INNER, groups = inner / 128, steps = DOWN_TILES * groups;

  // Only `hidden` comes from the kernel ahead, which let this one start once all else was complete.
  const Pick pick(experts, weights, token, warp, k, count);
  const bool live = pick.weight != 0.f;
  const u8* data = down.data + pick.expert * down.data_stride + (i64)(first + g) * inner;
  Step ring[DOWN_DEPTH];
  const auto load = [&](Step& step, u32 i) {
    const u8* upper = data + i / groups * 16 * inner + i % groups * 128;
    step.load(upper, upper + 8 * inner, t);
  };
  float scale = 0.f;  // lane i holds that of group i
  if (live) {
#pragma unroll
    for (int i = 0; i < DOWN_DEPTH && i < steps; i++) load(ring[i], i);
    scale = __ldcg(down.scale + pick.expert * down.scale_stride + first / 128 * groups + min(lane, groups - 1));
  }
  pdl_wait();

  if (live) {
    float own_step = 0.f;
#pragma unroll 4
    for (int group = 0; group < groups; group++) {
      const uint2 pairs = __ldcg(hidden + (((i64)token * PICKS + warp) * INNER_GROUPS + group) * 32 + lane);
      float step;
      ((uint2*)s.inputs[warp][group])[lane] = fp8_to_f16(quantize_group(pairs, step));
      if (lane == group) own_step = step;
    }
    __syncwarp();
    scale *= own_step * pick.weight;
    float2 total = make_float2(0.f, 0.f);
    stream(ring, steps, load, [&](const Step& step, u32 i) {
      const float2 part = step.times(s.inputs[warp][i % groups], t);
      const float factor = __shfl_sync(~0u, scale, i % groups);
      total.x += part.x * factor, total.y += part.y * factor;
      if ((i + 1) % groups) return;
      if (t == 0) s.sums[warp][i / groups * 16 + g] = total.x, s.sums[warp][i / groups * 16 + 8 + g] = total.y;
      total = make_float2(0.f, 0.f);
    });
  } else {
    for (int row = lane; row < DOWN_ROWS; row += 32) s.sums[warp][row] = 0.f;
  }
  __syncthreads();
  for (int row = threadIdx.x; row < DOWN_ROWS; row += 32 * PICKS) {
    float sum = 0.f;
#pragma unroll
    for (int w = 0; w < PICKS; w++) sum += s.sums[w][row];
    out[(i64)token * rows + first + row] = (u16)to_bf16(sum, 0.f);
  }
}
