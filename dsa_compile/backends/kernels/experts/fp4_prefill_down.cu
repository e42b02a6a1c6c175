// Down of narrow 4-bit experts on many tokens. A block holds one tile's hidden rows, and makes one of PARTS runs of the results'
// columns. Its warpgroups take steps of 64 columns, each at its own pace, so that some store while others multiply. A warp
// copies its own 16 weight rows, a step ahead.

#include "fp4_prefill.cuh"

constexpr int WARPS = MULTIPLIERS / 32, STEPS = WIDTH / 64 / PARTS;
constexpr int ROW_SCALE_BYTES = INNER_GROUPS * GROUP_SCALE_BYTES;
constexpr int ROUND = 32;  // lines of results that pass through shared memory at a time
static_assert(WIDTH % (64 * PARTS) == 0 && ROW_SCALE_BYTES <= 32 && TILE % ROUND == 0);

// A lane's rows g and g + 8 are the warp's rows 2g and 2g + 1, whose results are neighbours.
struct Weights {
  uint4 codes[16][INNER_GROUPS | 1];  // the even rows, then the odd ones. An odd length spreads them over the banks
  uint4 scales[ROW_SCALE_BYTES];      // as they are stored

  DEVICE void copy(const uint4* own_codes, const uint4* own_scales, u32 lane) {
#pragma unroll
    for (int done = 0; done < 16 * INNER_GROUPS; done += 32) {
      const u32 unit = done + lane, row = unit / INNER_GROUPS;
      cp_async_streaming_if(row < 16, &codes[row / 2 + row % 2 * 8][unit % INNER_GROUPS], own_codes + unit);
    }
    cp_async_streaming_if(lane < ROW_SCALE_BYTES, scales + lane, own_scales + lane);
  }

  // On the fewest LINES that hold `size` picks.
  template <int LINES = 16>
  DEVICE void multiply(float (&all_sums)[TILE / 2], int size, u32 hidden, u32 lane) const {
    if constexpr (LINES < TILE)
      if (size > LINES) return multiply<LINES + 16>(all_sums, size, hidden, lane);
    auto& sums = (float (&)[LINES / 2])all_sums;
    const u8* own_scales = (const u8*)scales + lane / 4 * 2 * ROW_SCALE_BYTES;
#pragma unroll
    for (int first = 0; first < INNER_GROUPS; first += 2) {
      const uint4 words = ldmatrix((const u16*)&codes[lane % 16][first + (first + 1 < INNER_GROUPS ? lane / 16 : 0)]);
#pragma unroll
      for (int i = 0; i < 2 && first + i < INNER_GROUPS; i++) {
        const u8* upper = own_scales + (first + i) * GROUP_SCALE_BYTES;
        multiply_group(sums, word(words, 2 * i), word(words, 2 * i + 1), upper, upper + ROW_SCALE_BYTES, hidden, first + i);
      }
    }
    wgmma_wait<0>(sums);
  }
};

struct Shared {
  Panel hidden[HIDDEN_PANELS];
  uint4 results[WARPGROUPS][2][ROUND][8];  // swizzled
  Weights weights[WARPS][2];
  int picks[TILE];
  Mbarrier has_hidden;
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

// A warp has 32 bytes of each line, and the warpgroup stores whole lines of 128. `rounds` counts those that it has made.
DEVICE void store(Shared& s, const float (&sums)[TILE / 2], float gain, uint4* out, int size, int warpgroup, u32& rounds) {
  const int thread = threadIdx.x % WARPGROUP, warp = thread / 32, g = thread % 32 / 4, t = thread % 4;
#pragma unroll
  for (int first = 0; first < TILE; first += ROUND) {
    if (first >= size) break;
    const auto results = s.results[warpgroup][rounds++ % 2];
#pragma unroll
    for (int i = 0; i < ROUND / 4; i++) {
      const float* own = sums + first / 2 + i / 2 * 4 + i % 2;
      const u32 pair = to_bf16(own[0] * gain, own[2] * gain);
      const int line = i / 2 * 8 + 2 * t + i % 2;
      ((u32*)&results[line][(2 * warp + g / 4) ^ 2 * t])[g % 4] = pair;
    }
    bar_sync<WARPGROUP>(1 + warpgroup);
#pragma unroll
    for (int done = 0; done < ROUND; done += 16) {
      const int line = done + thread / 8, pick = s.picks[first + line];
      store_if(pick >= 0, out + (i64)pick * (WIDTH / 8) + thread % 8, results[line][thread % 8 ^ (line & 6)]);
    }
  }
}

// `hidden` is [tiles, HIDDEN_PANELS] panels, and `out` is [picks, WIDTH].
extern "C" __global__ void __launch_bounds__(MULTIPLIERS, 1) fp4_prefill_down(const Panel* hidden, Tiles tiles, uint4* out, Matrix down) {
  ALIGNED_SHARED(memory);
  Shared& s = *(Shared*)memory;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4, lane = threadIdx.x % 32;
  // The kernel ahead lets this one start only once the tiles are made.
  const int tile = blockIdx.x / PARTS, first_step = blockIdx.x % PARTS * STEPS, expert = tiles.expert(tile);
  if (expert < 0) return pdl_wait();
  const auto fetch = [&](int step, int stage) {
    const int first_row = 64 * (first_step + step) + warp % 4 * 16;
    const uint4* codes = (const uint4*)down.codes_of(expert) + first_row * INNER_GROUPS;
    const uint4* scales = (const uint4*)(down.scales_of(expert) + first_row * ROW_SCALE_BYTES);
    if (step < STEPS) s.weights[warp][stage].copy(codes, scales, lane);
    cp_async_commit();
  };
  fetch(warpgroup, 0);
  const int size = tiles.size(tile, expert);
  const float gain = down.gain_of(expert);
  for (int line = threadIdx.x; line < TILE; line += MULTIPLIERS) s.picks[line] = __ldcg(tiles.picks + tile * TILE + line);
  if (threadIdx.x == 0) mbarrier_init(s.has_hidden);
  __syncthreads();
  pdl_wait();
  if (threadIdx.x == 0) {
    mbarrier_expect_tx(s.has_hidden, HIDDEN_PANELS * size * 128);
    for (int i = 0; i < HIDDEN_PANELS; i++) tma_load(s.hidden[i], hidden[tile * HIDDEN_PANELS + i], size * 128, s.has_hidden);
  }
  mbarrier_wait(s.has_hidden, 0);

  u32 rounds = 0;
#pragma unroll 1
  for (int step = warpgroup, stage = 0; step < STEPS; step += WARPGROUPS, stage ^= 1) {
    __syncwarp();
    fetch(step + WARPGROUPS, stage ^ 1);
    cp_async_wait<1>();
    __syncwarp();
    float sums[TILE / 2] = {};
    s.weights[warp][stage].multiply(sums, size, smem_descriptor(s.hidden), lane);
    store(s, sums, gain, out + 8 * (first_step + step), size, warpgroup, rounds);
  }
}
