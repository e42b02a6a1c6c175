// Turns each token's picks into a bit mask over its context, for masked_attention.cu. A block takes one token.
// The build defines LONGEST, the positions that a mask covers (a multiple of 128), and PAGE, the page size.

#include "common.cuh"

constexpr int THREADS = 128, WORDS = LONGEST / 32, AT_ONCE = 16;

struct Shared {
  uint4 mask[WORDS / 4];
  u32 ends[THREADS / 32];
};

// Of 128 positions, word t has those whose scores a wgmma leaves with lanes t, t + 4 and so on, in their order.
DEVICE u32 word_of(u32 position) { return position / 128 * 4 + position % 8 / 2; }
DEVICE u32 bit_of(u32 position) { return 1u << (position % 128 / 8 * 2 + position % 2); }

// `lasts` gets each token's highest pick. It is -1 for a token that no mask can stand for: one that picks nothing, or a
// position twice, or one past LONGEST.
extern "C" __global__ void __launch_bounds__(THREADS) mask_picks(
    const int* picks, const int* table, const i64* requests, uint4* masks, int* lasts, int count, int width) {
  SHARED(Shared, s);
  constexpr u32 UNFIT = ~0u;
  const i64 token = blockIdx.x;
  for (int i = threadIdx.x; i < WORDS / 4; i += THREADS) s.mask[i] = make_uint4(0, 0, 0, 0);
  __syncthreads();
  pdl_wait();

  const int* pages = table + __ldcg(requests + token) * width;
  const int limit = (int)min((i64)LONGEST, (i64)width * PAGE);
  u32 end = 0;
  for (int first = 0; first < count; first += AT_ONCE * THREADS) {
    int own[AT_ONCE], page[AT_ONCE], highest = -1;
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int at = first + i * THREADS + threadIdx.x;
      own[i] = at < count ? __ldcg(picks + token * count + at) : -1;
      highest = max(highest, own[i]);
    }
    if (__ballot_sync(~0u, highest >= limit)) {
      end = UNFIT;
      break;
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) page[i] = own[i] >= 0 ? pages[(u32)own[i] / PAGE] : -1;
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      if (page[i] < 0) continue;
      const bool is_repeated = atomicOr((u32*)s.mask + word_of(own[i]), bit_of(own[i])) & bit_of(own[i]);
      end = max(end, is_repeated ? UNFIT : (u32)own[i] + 1);
    }
  }
  end = __reduce_max_sync(~0u, end);
  if (threadIdx.x % 32 == 0) s.ends[threadIdx.x / 32] = end;
  __syncthreads();
  end = max(max(s.ends[0], s.ends[1]), max(s.ends[2], s.ends[3]));
  if (threadIdx.x == 0) lasts[token] = end == UNFIT ? -1 : (int)end - 1;
  if (end == UNFIT) return;
  for (int i = threadIdx.x; i * 128 < (int)end; i += THREADS) masks[token * (WORDS / 4) + i] = s.mask[i];
}
