// Narrow FP8 experts for many tokens, on wgmma. A tile is up to 128 picks of one expert, and each of a block's two
// multiplying warpgroups takes 64 of them. A third warpgroup loads. Blocks share out the tiles in turn, and a block's
// loader runs ahead into its next one.
//
// The build defines WIDTH and INNER, the model's and an expert's widths, TOP_K, ACTIVATION (as for fp8_experts.cu),
// STAGES, and SPAN: how many times 128 columns of the result make one piece of work for `experts_down_tiles`.

#include "common.cuh"
#include "expert_matrix.cuh"
#include "warpgroup.cuh"
#include "ring.cuh"

DEVICE float activation(float x0, float x1) { ACTIVATION }

constexpr int TILE = 128, PANEL = 128 * 8;  // a panel is 128 lines of 128 codes, in units of 16
constexpr int WIDTH_GROUPS = WIDTH / 128, INNER_GROUPS = INNER / 128;

// The shared expert's tiles come first, then those of `group` in routing.py. Pick token * TOP_K + j is a token's choice
// j, and the shared expert's picks follow all of those. Hidden rows and results are stored by pick.
struct Tiles {
  const int *experts, *picks;
  i64 tokens, shared, routed;  // the last two count tiles

  DEVICE bool is_shared(int tile) const { return tile < shared; }
  // -1 past the last tile.
  DEVICE int expert(int tile) const { return is_shared(tile) ? 0 : tile < shared + routed ? __ldcg(experts + tile - shared) : -1; }
  // -1 past the tile's last pick.
  DEVICE int pick(int tile, int line) const {
    if (!is_shared(tile)) return __ldcg(picks + (tile - shared) * TILE + line);
    return tile * TILE + line < tokens ? (int)tokens * TOP_K + tile * TILE + line : -1;
  }
  DEVICE int token(int tile, int line) const {
    const int own = pick(tile, line);
    return own < 0 ? -1 : is_shared(tile) ? tile * TILE + line : own / TOP_K;
  }
};

// 128 rows of an expert's matrix, from `band` * 128 on.
template <int COLUMNS>
struct Band {
  const u8* data;
  const float* scales;

  // Each thread copies one unit of every 16th line. The rows are dealt to the lines so that the sums of a lane, which
  // are 2 of every 8 lines, are 8 of every 32 rows.
  DEVICE Band(const Matrix& matrix, i64 expert, int band, int thread) {
    const int line = thread / 8, row = line % 8 / 2 * 8 + line / 8 * 2 + line % 2;
    data = matrix.data + expert * matrix.data_stride + (i64)(band * 128 + row) * COLUMNS + thread % 8 * 16;
    scales = matrix.scale + expert * matrix.scale_stride + band * (COLUMNS / 128);
  }

  // Group `group` of the columns, so many bands further down.
  DEVICE void copy(uint4* panel, float& scale, int further, int group, int thread) const {
    uint4* target = panel + thread / 8 * 8 + (thread ^ thread / 8) % 8;
    const u8* source = data + further * 128 * COLUMNS + group * 128;
#pragma unroll
    for (int i = 0; i < 8; i++) cp_async(target + i * 16 * 8, source + (i / 2 * 32 + i % 2 * 4) * COLUMNS);
    if (thread == 0) cp_async_word<4>(&scale, scales + further * (COLUMNS / 128) + group);
  }
};

// sums += (a @ panel.T) * the scales of the lane's two rows. `done` is called as soon as the panel has been read.
template <typename Done>
DEVICE void add_product(float (&sums)[64], const uint4 (&a)[4], const uint4* panel, float upper, float lower, Done done) {
  float product[64];
  const u32 b = smem_descriptor(panel);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; step++) wgmma_fp8(product, a[step], b + 2 * step, step > 0);
  wgmma_commit();
  wgmma_wait<0>(product);
  done();
#pragma unroll
  for (int i = 0; i < 64; i++) sums[i] = fmaf(product[i], i % 4 < 2 ? upper : lower, sums[i]);
}

// Where, among a lane's sums, result `i` of its 32 in row `half` is. Each 8 of those are neighbours.
DEVICE int sum_at(int half, int i) { return i / 2 * 4 + 2 * half + i % 2; }

struct UpShared {
  uint4 inputs[STAGES][PANEL], gates[STAGES][PANEL], ups[STAGES][PANEL];
  float input_scales[2][TILE][4], gate_scales[STAGES], up_scales[STAGES];  // a token's come for four turns at a time
  Ring<STAGES> ring;
};

// A lane's part of one row of 128 hidden values, as `Activations.encode` makes it from their bf16 values.
DEVICE void store_hidden(const float (&gates)[64], const float (&ups)[64], int half, bool wanted, u8* codes, float* scale) {
  float values[32], largest = 1e-10f;
#pragma unroll
  for (int i = 0; i < 32; i += 2) {
    const int at = sum_at(half, i);
    const u32 pair = to_bf16(activation(gates[at], ups[at]), activation(gates[at + 1], ups[at + 1]));
    values[i] = low_bf16(pair), values[i + 1] = high_bf16(pair);
    largest = fmaxf(largest, fmaxf(fabsf(values[i]), fabsf(values[i + 1])));
  }
  const float step = max_over<4>(largest) * (1.f / 448), inverse = __fdividef(1.f, step);
  const auto four = [&](const float* v) { return to_fp8(v[0] * inverse, v[1] * inverse) | (u32)to_fp8(v[2] * inverse, v[3] * inverse) << 16; };
#pragma unroll
  for (int i = 0; i < 4; i++) store_if(wanted, codes + 32 * i + threadIdx.x % 4 * 8, make_uint2(four(values + 8 * i), four(values + 8 * i + 4)));
  store_if(wanted && threadIdx.x % 4 == 0, scale, __float_as_uint(step));
}

// A piece of work is 128 hidden values of a tile. `x_scales` is [tokens, WIDTH / 128], `hidden` [picks, INNER], and
// `hidden_scales` [picks, INNER / 128].
extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) experts_up_tiles(
    const uint4* x, const float* x_scales, Tiles tiles, u8* hidden, float* hidden_scales,
    Matrix gate, Matrix up, Matrix shared_gate, Matrix shared_up) {
  static_assert(WIDTH_GROUPS % 4 == 0);
  ALIGNED_SHARED(memory);
  UpShared& s = *(UpShared*)memory;
  const int job = __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0), thread = threadIdx.x % WARPGROUP, lane = thread % 32;
  if (threadIdx.x == 0) s.ring.init(WARPGROUP);
  __syncthreads();
  pdl_wait();

  if (job == 2) {
    setmaxnreg_dec<56>();
    u32 turn = 0;
    for (int piece = blockIdx.x;; piece += gridDim.x) {
      const int tile = piece / INNER_GROUPS, expert = tiles.expert(tile);
      if (expert < 0) break;
      const Band<WIDTH> gates(tiles.is_shared(tile) ? shared_gate : gate, expert, piece % INNER_GROUPS, thread);
      const Band<WIDTH> ups(tiles.is_shared(tile) ? shared_up : up, expert, piece % INNER_GROUPS, thread);
      const int scaled_token = tiles.token(tile, thread);
      int tokens[8];
#pragma unroll
      for (int i = 0; i < 8; i++) tokens[i] = tiles.token(tile, thread / 8 + 16 * i);
#pragma unroll 1
      for (int group = 0; group < WIDTH_GROUPS; group++, turn++) {
        Mbarrier& filled = s.ring.claim(turn);
        const u32 stage = turn % STAGES;
        gates.copy(s.gates[stage], s.gate_scales[stage], 0, group, thread);
        ups.copy(s.ups[stage], s.up_scales[stage], 0, group, thread);
        uint4* target = s.inputs[stage] + thread / 8 * 8 + (thread ^ thread / 8) % 8;
#pragma unroll
        for (int i = 0; i < 8; i++) cp_async_if(tokens[i] >= 0, target + i * 16 * 8, x + (i64)tokens[i] * (WIDTH / 16) + group * 8 + thread % 8);
        cp_async_if(scaled_token >= 0 && turn % 4 == 0, s.input_scales[turn / 4 % 2][thread], x_scales + (i64)scaled_token * WIDTH_GROUPS + group);
        cp_async_mbarrier_arrive(filled), mbarrier_arrive(filled);
      }
    }
    cp_async_wait_all();
  } else {
    setmaxnreg_inc<224>();
    const int first_line = 64 * job + thread / 32 * 16;
    u32 turn = 0;
    for (int piece = blockIdx.x;; piece += gridDim.x) {
      const int tile = piece / INNER_GROUPS;
      if (tiles.expert(tile) < 0) break;
      if (tiles.pick(tile, 64 * job) < 0) {
        for (int group = 0; group < WIDTH_GROUPS; group++, turn++) s.ring.wait(turn), s.ring.release(turn);
        continue;
      }
      float gates[64] = {}, ups[64] = {};
#pragma unroll 1
      for (int group = 0; group < WIDTH_GROUPS; group++, turn++) {
        const u32 stage = turn % STAGES;
        s.ring.wait(turn);
        fence_proxy_async();
        uint4 a[4];
#pragma unroll
        for (int step = 0; step < 4; step++) a[step] = ldmatrix((const u16*)(s.inputs[stage] + (first_line + lane % 16) * 8 + ((2 * step + lane / 16) ^ lane % 8)));
        const auto input_scales = s.input_scales[turn / 4 % 2] + first_line + lane / 4;
        const float upper = input_scales[0][turn % 4], lower = input_scales[8][turn % 4];
        const float gate_scale = s.gate_scales[stage], up_scale = s.up_scales[stage];
        add_product(gates, a, s.gates[stage], upper * gate_scale, lower * gate_scale, [] {});
        add_product(ups, a, s.ups[stage], upper * up_scale, lower * up_scale, [&] { s.ring.release(turn); });
      }
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const i64 pick = tiles.pick(tile, first_line + lane / 4 + 8 * half), at = pick * INNER_GROUPS + piece % INNER_GROUPS;
        store_hidden(gates, ups, half, pick >= 0, hidden + at * 128, hidden_scales + at);
      }
    }
  }
}

struct DownShared {
  uint4 weights[STAGES][PANEL];
  float scales[STAGES];
  Ring<STAGES> ring;
};

// A piece of work is SPAN bands of a tile's results, while its hidden rows stay in registers. `out` is [picks, WIDTH].
extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) experts_down_tiles(
    const u32* hidden, const float* hidden_scales, Tiles tiles, uint4* out, Matrix down, Matrix shared_down) {
  ALIGNED_SHARED(memory);
  DownShared& s = *(DownShared*)memory;
  constexpr int PIECES = WIDTH_GROUPS / SPAN;
  const int job = __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0), thread = threadIdx.x % WARPGROUP, lane = thread % 32;
  if (threadIdx.x == 0) s.ring.init(WARPGROUP);
  __syncthreads();
  pdl_wait();

  if (job == 2) {
    setmaxnreg_dec<56>();
    u32 turn = 0;
    for (int piece = blockIdx.x;; piece += gridDim.x) {
      const int tile = piece / PIECES, expert = tiles.expert(tile);
      if (expert < 0) break;
      const Band<INNER> weights(tiles.is_shared(tile) ? shared_down : down, expert, piece % PIECES * SPAN, thread);
#pragma unroll 1
      for (int i = 0; i < SPAN * INNER_GROUPS; i++, turn++) {
        Mbarrier& filled = s.ring.claim(turn);
        weights.copy(s.weights[turn % STAGES], s.scales[turn % STAGES], i / INNER_GROUPS, i % INNER_GROUPS, thread);
        cp_async_mbarrier_arrive(filled), mbarrier_arrive(filled);
      }
    }
    cp_async_wait_all();
  } else {
    setmaxnreg_inc<224>();
    u32 turn = 0;
    for (int piece = blockIdx.x;; piece += gridDim.x) {
      const int tile = piece / PIECES, line = 64 * job + thread / 32 * 16 + lane / 4;
      if (tiles.expert(tile) < 0) break;
      if (tiles.pick(tile, 64 * job) < 0) {
        for (int i = 0; i < SPAN * INNER_GROUPS; i++, turn++) s.ring.wait(turn), s.ring.release(turn);
        continue;
      }
      const i64 picks[2] = {tiles.pick(tile, line), tiles.pick(tile, line + 8)};
      uint4 a[INNER_GROUPS][4];
      float scales[INNER_GROUPS][2];
#pragma unroll
      for (int group = 0; group < INNER_GROUPS; group++) {
        const auto codes = [&](int half, int word) { return picks[half] < 0 ? 0 : __ldcg(hidden + picks[half] * (INNER / 4) + group * 32 + word + lane % 4); };
#pragma unroll
        for (int step = 0; step < 4; step++) a[group][step] = make_uint4(codes(0, 8 * step), codes(1, 8 * step), codes(0, 8 * step + 4), codes(1, 8 * step + 4));
#pragma unroll
        for (int half = 0; half < 2; half++) scales[group][half] = picks[half] < 0 ? 0.f : __ldcg(hidden_scales + picks[half] * INNER_GROUPS + group);
      }
#pragma unroll 1
      for (int band = piece % PIECES * SPAN, end = band + SPAN; band < end; band++) {
        float sums[64] = {};
#pragma unroll
        for (int group = 0; group < INNER_GROUPS; group++, turn++) {
          s.ring.wait(turn);
          fence_proxy_async();
          const float scale = s.scales[turn % STAGES];
          add_product(sums, a[group], s.weights[turn % STAGES], scales[group][0] * scale, scales[group][1] * scale, [&] { s.ring.release(turn); });
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const auto pair = [&](int i) { return to_bf16(sums[sum_at(half, i)], sums[sum_at(half, i + 1)]); };
          uint4* row = out + picks[half] * (WIDTH / 8) + band * 16 + lane % 4;
#pragma unroll
          for (int i = 0; i < 32; i += 8)
            if (picks[half] >= 0) row[i / 2] = make_uint4(pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
        }
      }
    }
  }
}
