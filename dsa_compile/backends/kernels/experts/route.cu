// Choose a token's experts, with a thread for each expert. Choices are made on integer keys, so even NaN scores give
// distinct, valid experts, and a tie goes to the first.
// The build defines EXPERTS, TOP_K, SPLITS (of the logits), NORMALIZE, and SCORING, the body of a function of a logit x0.
// Only experts of the KEPT best groups can win. A group is a warp's 32, and is ranked by the sum of its RANKED_BY best.

#include "common.cuh"

constexpr int WARPS = (EXPERTS + 31) / 32;

struct Shared {
  u32 keys[WARPS][32], group_keys[WARPS];
  float scores[TOP_K];
};

DEVICE float scoring(float x0) { SCORING }

// The first lane with the warp's largest key.
DEVICE int best_lane(u32 key, u32& best) {
  best = __reduce_max_sync(~0u, key);
  return __ffs(__ballot_sync(~0u, key == best)) - 1;
}

// Whether a key at one index comes before another.
DEVICE bool beats(u32 key, int index, u32 other_key, int other_index) { return key > other_key - (index < other_index); }

// A bit for each group that is kept.
DEVICE u32 kept_groups(const Shared& s, int lane) {
  const u32 own = s.group_keys[min(lane, WARPS - 1)];
  int better = 0;
#pragma unroll
  for (int group = 0; group < WARPS; group++) better += beats(s.group_keys[group], group, own, lane);
  return __ballot_sync(~0u, better < KEPT);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) route(
    const float* logits, const float* bias, float* weights, i64* experts, i64 split_stride, i64 token_stride, float scale, float eps) {
  SHARED(Shared, s);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, expert = min((int)threadIdx.x, EXPERTS - 1);
  const i64 token = blockIdx.x;
  if (bias && lane == 0) prefetch_to_l2(bias + expert);
  pdl_wait();

  float parts[SPLITS], logit = 0.f;
#pragma unroll
  for (int split = 0; split < SPLITS; split++) parts[split] = __ldcg(logits + split * split_stride + token * token_stride + expert);
  const float offset = bias ? __ldcg(bias + expert) : 0.f;
#pragma unroll
  for (int split = 0; split < SPLITS; split++) logit += parts[split];
  const float score = scoring(logit), choice = bias ? score + offset : score;
  u32 key = s.keys[warp][lane] = threadIdx.x < EXPERTS ? key_of(__float_as_uint(choice)) : 0;

  if (KEPT < WARPS) {
    const float lifted = choice != choice ? -MINUS_INFINITY : choice;  // a NaN lifts its group
    u32 left = key_of(__float_as_uint(lifted)), best;
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < RANKED_BY; i++) {
      const int at = best_lane(left, best);
      sum += __shfl_sync(~0u, lifted, at);
      if (lane == at) left = 0;
    }
    if (lane == 0) s.group_keys[warp] = key_of(__float_as_uint(sum));
  }
  __syncthreads();

  const u32 kept = KEPT < WARPS ? kept_groups(s, lane) : ~0u, dropped = key_of(__float_as_uint(MINUS_INFINITY));
  u32 rivals[WARPS];
#pragma unroll
  for (int group = 0; group < WARPS; group++) rivals[group] = kept >> group & 1 ? s.keys[group][lane] : dropped;
  if (!(kept >> warp & 1)) key = dropped;

  // A warp goes through its experts from the best down, and counts those that beat each, until one is not picked.
  int place = -1;
  while (true) {
    u32 best, better = 0;
    const int at = best_lane(key, best);
#pragma unroll
    for (int group = 0; group < WARPS; group++) better += beats(rivals[group], 32 * group + lane, best, 32 * warp + at);
    better = __reduce_add_sync(~0u, better);
    if (best == 0 || better >= TOP_K) break;
    if (lane == at) key = 0, place = better;
  }
  if (NORMALIZE && place >= 0) s.scores[place] = score;
  if (NORMALIZE) __syncthreads();
  if (place < 0) return;
  float total = 0.f;
#pragma unroll
  for (int i = 0; NORMALIZE && i < TOP_K; i++) total += s.scores[i];
  weights[token * TOP_K + place] = (NORMALIZE ? score / (total + eps) : score) * scale;
  experts[token * TOP_K + place] = expert;
}
