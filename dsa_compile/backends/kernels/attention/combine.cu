// Merges attention's splits in order. A block takes one head of one token. The build defines RANK and SPLITS.

#include "common.cuh"
#include "segments.cuh"

extern "C" __global__ void __launch_bounds__(RANK / 2) combine(const u16* parts, const float* lse, u32* out) {
  const i64 head = blockIdx.x;
  pdl_wait();
  merge_segments<SPLITS, 1>(out + head * (RANK / 2) + threadIdx.x, parts + head * SPLITS * RANK + 2 * threadIdx.x, lse + head * SPLITS);
}
