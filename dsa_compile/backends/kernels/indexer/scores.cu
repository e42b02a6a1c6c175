// Indexer scores on FP8 keys of width 128: the sum over heads of weight * relu(q . key).
//
// A block rotates and quantizes its queries into shared memory. Each warp copies its own keys there, and hands them to
// wgmma in registers. Up to RUN neighbouring tokens of one request, such as a token and its drafts, pool their blocks:
// each block then scores all of those tokens on a smaller share of the keys, so a key is read once.
//
// The build defines HEADS (32 or 64), PAGE (a multiple of 16), WARPGROUPS, STAGES (tiles of keys on their way), RUN,
// INDEX and WEIGHT (the types of the positions and of the heads' weights), ROPE_START, ROPE_WIDTH and INTERLEAVED.

#include "common.cuh"
#include "warpgroup.cuh"

constexpr int THREADS = WARPGROUPS * WARPGROUP, WARPS = THREADS / 32, OWN_HEADS = HEADS / WARPS;
constexpr int WIDTH = 128, TILE = 64, PAGE_BYTES = PAGE * (WIDTH + 4);

struct Shared {
  uint4 queries[RUN][HEADS][8];  // panels
  uint4 keys[STAGES][WARPS][16][8];  // unit u of key i lies in place u ^ i % 8
  float4 weights[RUN][4][HEADS / 16];  // for each lane t, those of heads 2t and 2t + 1 of every 8
};

struct Queries {
  const u16* values;
  const WEIGHT* weights;
  const float *cos, *sin;  // [tokens, ROPE_WIDTH / 2]
  i64 token_stride, head_stride, weight_stride;
};

DEVICE float as_float(float value) { return value; }
DEVICE float as_float(u16 bits) { return low_bf16(bits); }

// A warp's heads of one token. A lane has four neighbouring columns of each.
struct Heads {
  uint2 pairs[OWN_HEADS];
  float cos[4], sin[4], weight;  // lane i has the weight of head i

  DEVICE static int rope_column(int lane) { return 4 * lane - ROPE_START; }
  DEVICE static bool is_rotated(int lane) { return rope_column(lane) >= 0 && rope_column(lane) < ROPE_WIDTH; }

  DEVICE void load(const Queries& q, i64 token, int warp, int lane) {
#pragma unroll
    for (int i = 0; i < OWN_HEADS; i++)
      pairs[i] = __ldcg((const uint2*)(q.values + token * q.token_stride + (warp * OWN_HEADS + i) * q.head_stride) + lane);
    weight = as_float(__ldcg(q.weights + token * q.weight_stride + warp * OWN_HEADS + lane % OWN_HEADS));
    if constexpr (ROPE_WIDTH > 0) {
      const int column = is_rotated(lane) ? rope_column(lane) : 0;
      const i64 first = token * (ROPE_WIDTH / 2) + (INTERLEAVED ? column / 2 : column % (ROPE_WIDTH / 2));
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const int pair = INTERLEAVED ? j / 2 : j;
        cos[j] = __uint_as_float(load_cached((const u32*)q.cos + first + pair));
        sin[j] = __uint_as_float(load_cached((const u32*)q.sin + first + pair));
      }
    }
  }

  // RoPE in float32, rounded to bfloat16 again.
  DEVICE uint2 rotated(uint2 own, int lane) const {
    if (ROPE_WIDTH == 0) return own;
    const bool in_first_half = rope_column(lane) < ROPE_WIDTH / 2;
    const int partner = (lane + (in_first_half ? ROPE_WIDTH : -ROPE_WIDTH) / 8) & 31;
    const auto turned = [&](u32 pair, int j) {
      const float a = low_bf16(pair), b = high_bf16(pair);
      if (INTERLEAVED) return to_bf16(a * cos[j] - b * sin[j], b * cos[j] + a * sin[j]);
      const u32 other = __shfl_sync(~0u, pair, partner) ^ (in_first_half ? 0x80008000u : 0);
      return to_bf16(a * cos[j] + low_bf16(other) * sin[j], b * cos[j + 1] + high_bf16(other) * sin[j + 1]);
    };
    const uint2 result = make_uint2(turned(own.x, 0), turned(own.y, 2));
    return is_rotated(lane) ? result : own;
  }

  // As `quantize_vectors` does it. A head's scale goes into its weight, with a half for the way that relu is taken.
  DEVICE void store(Shared& s, int member, float scale, int warp, int lane) const {
    float own_step = 0.f;
#pragma unroll
    for (int i = 0; i < OWN_HEADS; i++) {
      const uint2 turned = rotated(pairs[i], lane);
      const float x[4] = {low_bf16(turned.x), high_bf16(turned.x), low_bf16(turned.y), high_bf16(turned.y)};
      const float largest = fmaxf(fmaxf(fmaxf(fabsf(x[0]), fabsf(x[1])), fmaxf(fabsf(x[2]), fabsf(x[3]))), 1e-4f);
      // The power of two at or above largest / 448, where 448 is 1.75 * 2 ** 8.
      const u32 step = ((__reduce_max_sync(~0u, __float_as_uint(largest)) + 0x1fffff) & 0x7f800000u) - (8 << 23);
      const float inverse = __uint_as_float((254 << 23) - step);
      const int head = warp * OWN_HEADS + i;
      ((u32*)&s.queries[member][head][lane / 4 ^ head % 8])[lane % 4] =
          to_fp8(x[0] * inverse, x[1] * inverse) | (u32)to_fp8(x[2] * inverse, x[3] * inverse) << 16;
      if (lane == i) own_step = __uint_as_float(step);
    }
    const int head = warp * OWN_HEADS + lane;
    if (lane < OWN_HEADS) ((float*)s.weights[member][head % 8 / 2])[head / 8 * 2 + head % 2] = weight * scale * own_step * 0.5f;
  }
};

// A warp's 16 keys of a tile. Loads into registers would pass through L1, which can have too little room for them when
// the kernel ahead has taken most of it as shared memory.
DEVICE void copy_keys(uint4 (*keys)[8], const u8* source, int lane) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int key = 4 * i + lane / 8;
    cp_async_streaming_if(true, &keys[key][lane % 8 ^ key % 8], source + 512 * i + 16 * lane);
  }
}

// Step `i` of 4, as an A operand.
DEVICE uint4 operand(const uint4 (*keys)[8], int i, int lane) { return ldmatrix((const u16*)&keys[lane % 16][(2 * i + lane / 16) ^ lane % 8]); }

// The score of key g + 8 * (t % 2), before its scale. x + |x| is twice relu(x), and keeps a NaN.
DEVICE float score(const Shared& s, int member, const uint4 (&keys)[4], int t) {
  float dots[HEADS / 2], sums[4] = {};
  const u32 queries = smem_descriptor(s.queries[member]);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; i++) wgmma_fp8(dots, keys[i], queries + 2 * i, i > 0);
  wgmma_commit();
  wgmma_wait<0>(dots);
#pragma unroll
  for (int i = 0; i < HEADS / 16; i++) {
    const float4 four = s.weights[member][t][i];
    const float weights[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int j = 0; j < 8; j++) sums[j % 4] += (dots[8 * i + j] + fabsf(dots[8 * i + j])) * weights[j / 4 * 2 + j % 2];
  }
  const float upper = sums[0] + sums[1], lower = sums[2] + sums[3];
  const float half = (t % 2 ? lower : upper) + __shfl_xor_sync(~0u, t % 2 ? upper : lower, 1);
  return half + __shfl_xor_sync(~0u, half, 2);
}

// The tokens that a block scores, and the end of the longest one's context.
struct Run {
  int first, size, request, end;

  // A run lies within an aligned 32 tokens, and only those that see `least` keys join one.
  DEVICE Run(const INDEX* requests, const INDEX* positions, int length, int least, int lane) {
    const int own = blockIdx.x % 32, token = min(blockIdx.x - own + lane, gridDim.x - 1);
    const int its_request = (int)__ldcg(requests + token);
    const int its_end = (int)max(0ll, min((i64)length, (i64)__ldcg(positions + token) + 1));
    first = own, size = 1, request = __shfl_sync(~0u, its_request, own);
    const u32 joining = __ballot_sync(~0u, its_request == request && its_end >= least && token % 32 == lane);
    if (RUN > 1 && joining >> own & 1) {
      const int start = 32 - __clz(~joining & ((1u << own) - 1));
      first = start + (own - start) / RUN * RUN;
      size = __ffs(~(joining >> first) | 1 << RUN) - 1;
    }
    end = __reduce_max_sync(~0u, lane >= first && lane < first + size ? its_end : 0);
    first += blockIdx.x - own;
  }
};

// The grid is tokens by splits. A token that sees at most `kept` keys gets no scores, since the top-k keeps them all.
extern "C" __global__ void __launch_bounds__(THREADS, 4 / WARPGROUPS) scores(
    Queries q, const u8* cache, const int* table, const INDEX* requests, const INDEX* positions, float* out,
    i64 out_stride, i64 table_stride, int length, int kept, int least_for_a_run, float scale) {
  ALIGNED_SHARED(memory);
  Shared& s = *(Shared*)memory;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;

  // No kernel that lets this one start early writes a block table, requests or positions.
  const Run run(requests, positions, length, max(least_for_a_run, kept + 1), lane);
  const int tiles = (run.end + TILE - 1) / TILE, parts = gridDim.y * run.size, share = (tiles + parts - 1) / parts;
  const int first_tile = (blockIdx.y * run.size + blockIdx.x - run.first) * share, stop = min(tiles, first_tile + share);
  if (run.request < 0 || run.end <= kept || first_tile >= stop) {
    if (blockIdx.y == 0) pdl_wait();  // the next kernel counts on this one's wait
    return;
  }

  // A warp whose keys lie past the end repeats the last ones.
  const auto first_key = [&](int tile) { return (u32)min(tile * TILE + warp % 4 * 16, (run.end - 1) / 16 * 16); };
  const auto entry_of = [&](int tile) { return __ldcg(table + run.request * table_stride + first_key(tile) / PAGE); };
  const auto page_at = [&](int entry) { return cache + (i64)entry * PAGE_BYTES; };
  const int own_tile = first_tile + __shfl_sync(~0u, warp / 4, 0);
  int entries[STAGES];
#pragma unroll
  for (int i = 0; i < STAGES; i++) entries[i] = entry_of(own_tile + i * WARPGROUPS);
#pragma unroll
  for (int i = 0; i < STAGES; i++) {
    const int tile = own_tile + i * WARPGROUPS, first = first_key(tile) % PAGE;
    if (tile < stop && lane <= 16) prefetch_to_l2(page_at(entries[i]) + (lane < 16 ? (first + lane) * WIDTH : PAGE * WIDTH + 4 * first));
  }
  pdl_wait();

  Heads heads;
  heads.load(q, run.first, warp, lane);
  float key_scales[STAGES];  // of key g + 8 * (t % 2)
  const auto fetch = [&](int stage, int tile) {
    if (tile < stop) {
      const u8* page = page_at(entries[stage]);
      const int first = first_key(tile) % PAGE;
      copy_keys(s.keys[stage][warp], page + first * WIDTH, lane);
      key_scales[stage] = __ldcg((const float*)(page + PAGE * WIDTH) + first + g + t % 2 * 8);
      entries[stage] = entry_of(tile + STAGES * WARPGROUPS);
    }
    cp_async_commit();
  };
#pragma unroll
  for (int i = 0; i < STAGES; i++) fetch(i, own_tile + i * WARPGROUPS);
#pragma unroll 1
  for (int member = 0; member < run.size; member++) {
    const Heads loaded = heads;
    if (RUN > 1 && member + 1 < run.size) heads.load(q, run.first + member + 1, warp, lane);
    loaded.store(s, member, scale, warp, lane);
  }
  fence_proxy_async();
  __syncthreads();

#pragma unroll 1
  for (int round = own_tile; round < stop; round += STAGES * WARPGROUPS) {
#pragma unroll
    for (int i = 0; i < STAGES; i++) {
      const int tile = round + i * WARPGROUPS, key = tile * TILE + warp % 4 * 16 + g + t % 2 * 8;
      if (tile >= stop) break;
      cp_async_wait<STAGES - 1>();
      __syncwarp();
      uint4 keys[4];
#pragma unroll
      for (int step = 0; step < 4; step++) keys[step] = operand(s.keys[i][warp], step, lane);
      const float key_scale = key_scales[i];
      __syncwarp();
      fetch(i, tile + STAGES * WARPGROUPS);
#pragma unroll 1
      for (int member = 0; member < run.size; member++) {
        const float result = score(s, member, keys, t) * key_scale;
        store_if(t < 2 && key < run.end, out + (run.first + member) * out_stride + key, __float_as_uint(result));
      }
    }
  }
}
