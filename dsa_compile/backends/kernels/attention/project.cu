// Combine attention's splits and take the result out of the latent space. A block makes 128 values of one head, which is
// one FP8 group, for TOKENS tokens. The build defines FP8 (the weights are FP8 blocks, and not bfloat16), RANK, TOKENS,
// SPLITS, QUANTIZE and PRELOAD (the weights may be read before the kernel ahead has ended). A cluster of PARTS blocks
// shares the latent columns, and each then finishes every PARTS-th token.
// It may define EPILOGUE, the body of a function of a value x0 and of x1 from `other`.
// With IN_ORDER the splits are merged as segments.cuh does it, which gives the same bits for every TOKENS.

#include "common.cuh"
#include "segments.cuh"

constexpr int THREADS = 256, LATENT = RANK / PARTS, UNITS = LATENT / 8, PITCH = LATENT + 8, TILES = (TOKENS + 7) / 8;
constexpr int OWNED = (TOKENS + PARTS - 1) / PARTS, OWNED_TILES = (OWNED + 7) / 8;  // the tokens that a block finishes
constexpr int WAYS = TOKENS >= 4 * PARTS || SPLITS == 1 ? 1 : 4 * PARTS / TOKENS;  // threads that share the splits of 8 columns
constexpr int OWN = (SPLITS + WAYS - 1) / WAYS, ITEMS = (TOKENS * UNITS * WAYS + THREADS - 1) / THREADS;
constexpr int ROOM = (TOKENS > 8 ? 16 : 8) / OWN;  // the items whose loads fit in registers together
constexpr int BATCH = ROOM < 1 ? 1 : ROOM < ITEMS ? ROOM : ITEMS;

// An exact division has a branch, which would keep the work around it from overlapping.
DEVICE float inverse_of(float x) { return __fdividef(1.f, x); }

// Eight columns over all the splits, of which this thread has OWN.
DEVICE uint4 combined(const uint4 (&parts)[OWN], const float (&logs)[OWN]) {
  float row_max = -1e38f, row_sum = 0.f, sums[8] = {};
#pragma unroll
  for (int i = 0; i < OWN; i++) row_max = fmaxf(row_max, logs[i]);
  row_max = max_over<WAYS>(row_max);
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    const float part = power_of_two(logs[i] - row_max);
    row_sum += part;
#pragma unroll
    for (int j = 0; j < 4; j++)
      sums[2 * j] += part * low_bf16(word(parts[i], j)), sums[2 * j + 1] += part * high_bf16(word(parts[i], j));
  }
  const float inverse = inverse_of(fmaxf(sum_over<WAYS>(row_sum), 1e-30f));
#pragma unroll
  for (int j = 0; j < 8; j++) sums[j] = sum_over<WAYS>(sums[j]) * inverse;
  return packed(sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, FP8 && TOKENS <= 8 && SPLITS <= 32 ? 2 : 1) project(
    const u16* latent, const float* lse, const u8* weight, const float* scale, const u16* other, u8* out, float* out_scales,
    i64 token_stride, i64 head_stride, i64 scale_stride, i64 other_stride, int tokens, int heads, int share, int start, int size) {
  DYNAMIC_SHARED(memory);
  const auto mixed = (u16(*)[PITCH])memory;
  const auto results = (float(*)[OWNED][132])(mixed + (PARTS > 1) * TOKENS);
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32, g = lane / 4, t = lane % 4;
  const int group = blockIdx.x / PARTS, part = blockIdx.x % PARTS, head = group / (size / 128), first_token = blockIdx.y * TOKENS;
  const auto owned = [&](int n) { return (8 * n + warp) * PARTS + part; };
  latent += part * LATENT;
  if (PARTS > 1) cluster_arrive();

  // The order of the columns within a product is free, so a lane takes 16 bytes from each 64.
  if (!PRELOAD) pdl_wait();
  constexpr int ROW_BYTES = FP8 ? LATENT : 2 * LATENT;
  uint4 codes[2][ROW_BYTES / 64];
  float scales[2][LATENT / 128];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const i64 row = head * share + start + group % (size / 128) * 128 + 16 * warp + 8 * half + g;
#pragma unroll
    for (int j = 0; j < ROW_BYTES / 64; j++) codes[half][j] = load_streaming(weight + (row * PARTS + part) * ROW_BYTES + 64 * j + 16 * t);
#pragma unroll
    for (int j = 0; j < LATENT / 128 && FP8; j++) scales[half][j] = __ldcg(scale + row / 128 * scale_stride + part * (LATENT / 128) + j);
  }
  // Step `i` of LATENT / 16, as an A operand. A cluster's block has room to unpack them all before it waits.
  const auto unpacked = [&](int i) {
    const auto four_weights = [&](int half) {
      if (FP8) return dequantize(word(codes[half][i / 4], i % 4), scales[half][i / 8]);
      const uint4 eight = codes[half][i / 2 % (ROW_BYTES / 64)];
      return make_uint2(word(eight, i % 2 * 2), word(eight, i % 2 * 2 + 1));
    };
    const uint2 upper = four_weights(0), lower = four_weights(1);
    return make_uint4(upper.x, lower.x, upper.y, lower.y);
  };
  uint4 operands[LATENT / 16];
#pragma unroll
  for (int i = 0; PARTS > 1 && i < LATENT / 16; i++) operands[i] = unpacked(i), pin(operands[i]);
  if (PARTS > 1) cluster_wait();  // its peers have started
  if (PRELOAD) pdl_wait();
#ifdef EPILOGUE
  const auto epilogue = [](float x0, float x1) -> float { EPILOGUE };
  uint2 others[OWNED_TILES] = {};
#pragma unroll
  for (int n = 0; n < OWNED_TILES; n++) {
    const i64 token = min(first_token + owned(n), tokens - 1);
    if (other) others[n] = __ldcg((const uint2*)(other + token * other_stride) + group * 32 + lane);
  }
#endif

#ifdef IN_ORDER
  constexpr int WORDS = TOKENS < 4 ? 1 : 4, SHARES = LATENT / 2 / WORDS;
  for (int item = thread; item < TOKENS * SHARES; item += THREADS) {
    const int local = item / SHARES, column = item % SHARES * 2 * WORDS;
    const i64 token = min(first_token + local, tokens - 1);
    const u16* source = latent + token * token_stride + head * head_stride + column;
    merge_segments<SPLITS, WORDS>((u32*)&mixed[local][column], source, lse + (token * heads + head) * SPLITS);
  }
#else
#pragma unroll 1
  for (int done = 0; done < ITEMS; done += BATCH) {
    uint4 parts[BATCH][OWN];
    float logs[BATCH][OWN];
    const int way = thread % WAYS;
    const auto local = [&](int item) { return ((done + item) * THREADS + thread) / WAYS / UNITS; };
    const auto column = [&](int item) { return (u32)((done + item) * THREADS + thread) / WAYS % UNITS * 8; };
#pragma unroll
    for (int item = 0; item < BATCH; item++) {
      const i64 token = min(first_token + local(item), tokens - 1);
      const u16* source = latent + token * token_stride + head * head_stride + column(item);
#pragma unroll
      for (int i = 0; i < OWN; i++) {
        const int split = way + i * WAYS;
        parts[item][i] = __ldcg((const uint4*)(source + min(split, SPLITS - 1) * RANK));
        if (SPLITS > 1)
          logs[item][i] = split < SPLITS ? __ldcg(lse + (token * heads + head) * SPLITS + split) : MINUS_INFINITY;
      }
    }
#pragma unroll
    for (int item = 0; item < BATCH; item++) {
      const uint4 values = SPLITS > 1 ? combined(parts[item], logs[item]) : parts[item][0];
      if (way == 0 && local(item) < TOKENS) *(uint4*)&mixed[local(item)][column(item)] = values;
    }
  }
#endif
  __syncthreads();

  float total[TILES][4] = {};
#pragma unroll
  for (int j = 0; j < LATENT / 32; j++) {
    uint4 a[2];
#pragma unroll
    for (int i = 0; i < 2; i++) a[i] = PARTS > 1 ? operands[2 * j + i] : unpacked(2 * j + i);
#pragma unroll
    for (int n = 0; n < TILES; n++) {
      const uint4 b = *(const uint4*)&mixed[min(8 * n + g, TOKENS - 1)][FP8 ? j / 2 * 64 + 16 * t + j % 2 * 8 : 32 * j + 8 * t];
      mma_bf16(total[n], a[0], b.x, b.y), mma_bf16(total[n], a[1], b.z, b.w);
    }
  }
  if (PARTS == 1) __syncthreads();
#pragma unroll
  for (int i = 0; i < 4 * TILES; i++) {
    const int local = i / 4 * 8 + 2 * t + i % 2;
    if (local >= TOKENS) continue;
    float* place = &results[part][local / PARTS][16 * warp + g + i % 4 / 2 * 8];
    if (PARTS > 1) store_in_peer((u32*)place, local % PARTS, __float_as_uint(total[i / 4][i % 4]));
    else *place = total[i / 4][i % 4];
  }
  sync_blocks<PARTS>();

#pragma unroll
  for (int n = 0; n < OWNED_TILES; n++) {
    const int index = min(8 * n + warp, OWNED - 1);
    const bool real = owned(n) < TOKENS && first_token + owned(n) < tokens;
    float4 v = ((const float4*)results[0][index])[lane];
#pragma unroll
    for (int i = 1; i < PARTS; i++) {
      const float4 more = ((const float4*)results[i][index])[lane];
      v.x += more.x, v.y += more.y, v.z += more.z, v.w += more.w;
    }
    uint2 rounded = make_uint2(to_bf16(v.x, v.y), to_bf16(v.z, v.w));
#ifdef EPILOGUE
    const auto both = [&](u32 a, u32 b) { return to_bf16(epilogue(low_bf16(a), low_bf16(b)), epilogue(high_bf16(a), high_bf16(b))); };
    rounded = make_uint2(both(rounded.x, others[n].x), both(rounded.y, others[n].y));
#endif
    const i64 token = first_token + owned(n), at = (token * (gridDim.x / PARTS) + group) * 32 + lane;
    if (QUANTIZE) {
      float step;
      const u32 codes = quantize_group(rounded, step);
      if (real) ((u32*)out)[at] = codes;
      if (real && lane == 0) out_scales[group * (i64)((tokens + 3) / 4 * 4) + token] = step;
    } else if (real) {
      ((uint2*)out)[at] = rounded;
    }
  }
}
