// The experts on 4-bit weights, which stay in the checkpoint's order. The weights are the tensor cores' M side, unpacked
// in registers, and a tile's few tokens are the N side. A block multiplies one tile by some rows of its expert.
//
// Beside what the headers ask for, the build defines:
//   GATED                        1 for gate and up with the ACTIVATION (as for fp8_experts.cu), 0 for down
//   ROWS, COLUMNS                of a routed expert's matrix; SHARED_ROWS and SHARED_COLUMNS are no larger
//   INNER, SHARED_INNER          the hidden values of each, in 32s. The four sizes above count them rounded up to 128s,
//                                and a hidden row is filled up with zeros
//   M_TILES                      1 or 2: a warp's mma tiles, of 16 weight rows each
//   WARPS_M, WARPS_K             the warps side by side, and those that share the columns
//   STEPS                        how many times 128 columns a warp takes from each stage
//   STAGES, SHARED_BYTES         of the cp.async pipeline
//   SCALE_CHUNKS                 the stages whose scales are copied at once, so that L2 sends whole sectors
//   PASSES                       how many sets of rows a block takes in turn; 1 if GATED
//   GRAIN                        a tile's size is rounded up to a multiple of this, and each has its own main loop
//   WGMMA                        1 for wgmma, which needs WARPS_M in fours and permuted inputs; 0 for mma
// The hidden rows are permuted (see fp4.cuh). If SORTED, so are the tokens, by `fp4_experts_permute`.

#include "common.cuh"
#include "expert_tiles.cuh"
#include "fp4.cuh"
#include "fp4_matrix.cuh"
#include "wgmma_tiles.cuh"

DEVICE float activation(float x0, float x1) { ACTIVATION }

constexpr int WARPS = WARPS_M * WARPS_K, THREADS = 32 * WARPS;
constexpr int CHUNK = 128 * STEPS * WARPS_K, CHUNKS = COLUMNS / CHUNK;  // a stage holds one chunk of the columns
constexpr int LANE_ROWS = 2 * M_TILES, LANE_OUTPUTS = GATED ? M_TILES : LANE_ROWS;
constexpr int PASS_OUTPUTS = WARPS_M * 8 * LANE_OUTPUTS, BLOCK_OUTPUTS = PASSES * PASS_OUTPUTS;
constexpr int WIDEST = TILE < GRAIN ? GRAIN : TILE;
constexpr bool PERMUTED = SORTED || !GATED;
constexpr bool RAGGED = INNER % 128 != 0 || SHARED_INNER % 128 != 0;
constexpr bool RESIDENT = CHUNKS <= STAGES;  // the inputs are loaded once, and serve every pass

// A row's scales are copied in pieces of up to 16 bytes, into a ring of their own.
constexpr int CHUNK_SCALES = CHUNK / 128 * SCALE_BYTES, COPIED_SCALES = SCALE_CHUNKS * CHUNK_SCALES;
constexpr int PIECE = COPIED_SCALES % 16 == 0 ? 16 : COPIED_SCALES % 8 == 0 ? 8 : 4, PIECES = COPIED_SCALES / PIECE;
constexpr int SCALE_SLOTS = (STAGES + SCALE_CHUNKS - 2) / SCALE_CHUNKS + 1;
// In a ragged row they are not aligned for that. So a block of down copies those of all its rows at once, as they lie.
constexpr bool SCALES_IN_ONE_COPY = RAGGED && !GATED;

// With g = lane / 4, a lane works on rows g and g + 8 of each mma tile. The weight rows behind them are chosen so that its
// results are neighbours in memory. The first half of them are the first matrix's: if GATED, the gate's.
struct Shared {
  uint4 inputs[RESIDENT ? CHUNKS : STAGES][CHUNK / 64][TILE][8];  // swizzled panels, as warpgroup.cuh describes them
  uint4 codes[STAGES][WARPS][STEPS][LANE_ROWS][32];               // a lane reads what it copied itself
  union {
    u8 scales[SCALE_SLOTS][PIECES][WARPS_M][LANE_ROWS][8][PIECE];
    uint4 all_scales[SCALES_IN_ONE_COPY ? BLOCK_OUTPUTS / 16 * INNER / COLUMNS_PER_SCALE_BYTE : 1];
  };
  float partial_sums[(WARPS - WARPS_M) * M_TILES * WIDEST / 2 + 1][32];
  Tile tile;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
static_assert(COLUMNS % (SCALE_CHUNKS * CHUNK) == 0 && SHARED_COLUMNS % (SCALE_CHUNKS * CHUNK) == 0);
static_assert(ROWS % BLOCK_OUTPUTS == 0 && SHARED_ROWS % BLOCK_OUTPUTS == 0 && (PASSES == 1 || !GATED));
static_assert(!WGMMA || (PERMUTED && WARPS_M % 4 == 0 && TILE % 8 == 0));

// Where a thread stands in its block.
struct Place {
  int warp = threadIdx.x / 32, warp_m = warp % WARPS_M, warp_k = warp / WARPS_M;
  int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
};

// A thread's own distance from places in shared memory. It is pinned, or the main loop would work it out every time.
struct Offset {
  u32 bytes;

  DEVICE Offset(u32 distance) : bytes(distance) { pin(bytes); }
  template <typename T> DEVICE T* from(T* place) const { return (T*)((u8*)place + bytes); }

  // In a panel, for the unit whose number differs from the thread's own in the given bits.
  template <typename T> DEVICE T* from(T* place, int flipped) const { return (T*)((u8*)place + (bytes ^ 16 * flipped)); }
};

DEVICE Offset in_panels(int unit, int line) { return 16 * ((unit / 8 * TILE + line) * 8 + (unit ^ line) % 8); }

// Where, among the 16 units of a step that is not permuted, the inputs lie that meet a word of lane t. This order keeps
// the lanes' reads from conflicting.
DEVICE int unpermuted_unit(int word, int t) { return word / 2 * 8 + 2 * t + word % 2; }

// Counts chunks, to say where in the rings of weights and of scales one lies.
struct Cursor {
  u32 stage = 0, scale_count = 0;

  DEVICE u32 scale_slot() const { return scale_count / SCALE_CHUNKS; }
  DEVICE u32 scale_part() const { return scale_count % SCALE_CHUNKS; }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0;
    if (++scale_count == SCALE_SLOTS * SCALE_CHUNKS) scale_count = 0;
  }
};

// A warp's weights: it copies them to shared memory, chunk after chunk and pass after pass, and reads them from there.
struct Weights : Place {
  static constexpr int ROW_GAP = GATED ? 4 : 1;  // between a lane's two rows of one matrix
  static constexpr int ROW_LANES = 4 / M_TILES;  // that copy one row's scales
  static constexpr int PIECE_STRIDE = WARPS_M * LANE_ROWS * 8 * PIECE;
  static_assert(PIECES <= ROW_LANES * WARPS_K);
  const u8 *data[2], *scale[2];
  int columns, piece = warp_k * ROW_LANES + t % ROW_LANES;
  bool has_rows;  // false where the lane's results only fill up a hidden row
  Offset own_codes = 16 * (warp * STEPS * LANE_ROWS * 32 + lane);
  Offset copied_scales = piece * PIECE_STRIDE + ((warp_m * LANE_ROWS + t / ROW_LANES) * 8 + g) * PIECE;
  Offset own_scales = (warp_m * LANE_ROWS * 8 + g) * PIECE + t * SCALE_BYTES / 4;

  // `output` is the first of the lane's results.
  DEVICE Weights(const Matrix& first, const Matrix& second, i64 expert, int output, int inner)
      : columns(GATED ? COLUMNS : inner), has_rows(!RAGGED || !GATED || permuted_column(output) < inner) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const Matrix& matrix = i ? second : first;
      const i64 row = GATED ? permuted_column(output) : output + i * M_TILES;
      data[i] = matrix.codes_of(expert) + row * (columns / 2) + 64 * STEPS * warp_k + 16 * t;
      scale[i] = matrix.scales_of(expert) + (row + t / ROW_LANES * ROW_GAP) * (columns / COLUMNS_PER_SCALE_BYTE) + piece * PIECE;
    }
  }

  DEVICE int chunks() const { return (columns + CHUNK - 1) / CHUNK; }
  DEVICE int column_of(int chunk, int step) const { return chunk * CHUNK + 128 * (STEPS * warp_k + step) + 32 * t; }

  // Past a ragged row's end, a stage keeps the codes that it held. They are finite, and meet zeros.
  DEVICE void copy_next(bool wanted, Shared& shared, Cursor to, int chunk) {
    const bool ends_pass = PASSES > 1 && chunk + 1 == chunks();
    const u32 ahead = CHUNK + (ends_pass ? PASS_OUTPUTS * columns - chunks() * CHUNK : 0);
    wanted = wanted && has_rows;
    const bool copies_scales = !SCALES_IN_ONE_COPY && wanted && to.scale_part() == 0 && piece < PIECES;
#pragma unroll
    for (int i = 0; i < 2; i++) {
#pragma unroll
      for (int row = 0; row < M_TILES; row++)
#pragma unroll
        for (int step = 0; step < STEPS; step++)
          cp_async_streaming_if(wanted && (!SCALES_IN_ONE_COPY || column_of(chunk, step) < columns),
                                own_codes.from(shared.codes[to.stage][0][step][i * M_TILES + row]),
                                data[i] + row * ROW_GAP * (columns / 2) + 64 * step);
      if (!SCALES_IN_ONE_COPY)
        cp_async_streaming_if<PIECE>(copies_scales, copied_scales.from(shared.scales[to.scale_slot()][0][0][i * M_TILES][0]), scale[i]);
      data[i] += ahead / 2, scale[i] += ahead / COLUMNS_PER_SCALE_BYTE;
    }
  }

  DEVICE uint4 codes(const Shared& shared, Cursor at, int step, int row) const {
    return *own_codes.from(shared.codes[at.stage][0][step][row]);
  }

  DEVICE Scales scales(const Shared& shared, Cursor at, int pass, int chunk, int step, int row) const {
    if (SCALES_IN_ONE_COPY) {
      const int in_block = pass * PASS_OUTPUTS + (8 * warp_m + g) * LANE_OUTPUTS + row;
      const int column = min(column_of(chunk, step), columns - 32);
      return load_scales((const u8*)shared.all_scales + (u32)(in_block * columns + column) / COLUMNS_PER_SCALE_BYTE);
    }
    const u32 first = at.scale_part() * CHUNK_SCALES + (WARPS_K > 1 ? warp_k : 0) * STEPS * SCALE_BYTES;
    const u8* own = own_scales.from(shared.scales[at.scale_slot()][first / PIECE][0][row][0]);
    return load_scales(own + first % PIECE + step * SCALE_BYTES);
  }
};

// Copies a tile's rows of the input. The lines past its last keep what they held, and their results are dropped.
template <int WIDTH>
struct Inputs {
  static constexpr int UNITS = CHUNK / 8, LINES_AT_ONCE = THREADS / UNITS;
  static constexpr int TURNS = ((WIDTH < TILE ? WIDTH : TILE) + LINES_AT_ONCE - 1) / LINES_AT_ONCE;
  const uint4* x;
  int size, first_line = threadIdx.x / UNITS, unit = threadIdx.x % UNITS;
  Offset target = in_panels(PERMUTED ? unit : unit / 16 * 16 + unpermuted_unit(unit % 4, unit / 4 % 4), first_line);
  u32 starts[TURNS];

  DEVICE Inputs(const uint4* x, const Routing& routing, const Tile& tile) : x(x), size(tile.size) {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const int pick = tile.picks[min(first_line + turn * LINES_AT_ONCE, size - 1)];
      starts[turn] = (u32)(GATED ? routing.token_of(pick) : pick) * (COLUMNS / 8) + unit;
      pin(starts[turn]);
    }
  }

  DEVICE void copy(bool wanted, Shared& shared, int slot, u32 chunk) const {
    const int lines_left = wanted ? size - first_line : 0;
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const int lines = turn * LINES_AT_ONCE;
      cp_async_if(lines < lines_left, target.from(shared.inputs[slot][0][lines], lines % 8), x + (starts[turn] + chunk * UNITS));
    }
  }
};

// A block's product, for a tile of at most WIDTH tokens.
template <int WIDTH>
struct Product : Place {
  Shared& shared;
  Weights weights;
  const Inputs<WIDTH> inputs;
  const int chunks;
  const Offset own_inputs = in_panels(16 * STEPS * warp_k + (PERMUTED ? lane / 8 : 2 * t), (PERMUTED ? lane % 8 : g) % TILE);
  Cursor next;  // to load, as are these
  int next_pass = 0, next_chunk = 0;
  float sums[M_TILES][WIDTH / 2];

  DEVICE Product(Shared& shared, const Weights& weights, const uint4* x, const Routing& routing)
      : shared(shared), weights(weights), inputs(x, routing, shared.tile), chunks(weights.chunks()) {}

  static constexpr int SUMS = M_TILES * WIDTH / 2;
  DEVICE float& sum(int i) { return sums[i % M_TILES][i / M_TILES]; }

  DEVICE void load_next(bool with_weights, bool with_inputs) {
    if (with_weights) weights.copy_next(next_pass < PASSES, shared, next, next_chunk);
    if (with_inputs) {
      inputs.copy(next_pass < (RESIDENT ? 1 : PASSES), shared, RESIDENT ? next_chunk : next.stage, next_chunk);
      cp_async_commit();
    }
    next.advance();
    if (++next_chunk == chunks) next_chunk = 0, next_pass++;
  }

  // Only the hidden rows come from the kernel just ahead of down, so its first weights are loaded before the wait.
  DEVICE void fill_pipeline() {
    if (!GATED) {
#pragma unroll 1
      for (int i = 0; i < STAGES - 1; i++) load_next(true, false);
      next = {}, next_pass = next_chunk = 0;
      pdl_wait();
    }
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; i++) load_next(GATED, true);
  }

  // a[mma tile][half] are the fragments of one word of each lane's rows.
  DEVICE void multiply_word(uint4 (&a)[M_TILES][2], int slot, int step, int word) {
    const int panel = 2 * step + word / 2;
    if constexpr (WGMMA) {
      const u32 b = smem_descriptor(shared.inputs[slot][WARPS_K > 1 ? 2 * STEPS * warp_k : 0]) + panel * TILE * 8 + word % 2 * 4;
#pragma unroll
      for (int m = 0; m < M_TILES; m++) pin(a[m][0]), pin(a[m][1]);
      wgmma_fence();
#pragma unroll
      for (int half = 0; half < 2; half++)
#pragma unroll
        for (int m = 0; m < M_TILES; m++) wgmma_rs_lines(sums[m], a[m][half], b + 2 * half);
      wgmma_commit();
      wgmma_wait<1>();
    } else {
#pragma unroll
      for (int n = 0; n < WIDTH / 8; n++) {
        const uint4* from = own_inputs.from(shared.inputs[slot][panel][8 * n], word % 2 * (PERMUTED ? 4 : 1));
        const uint4 b = PERMUTED ? ldmatrix((const u16*)from) : paired(*from);
#pragma unroll
        for (int half = 0; half < 2; half++)
#pragma unroll
          for (int m = 0; m < M_TILES; m++) mma_bf16((float (&)[4])sums[m][4 * n], a[m][half], half ? b.z : b.x, half ? b.w : b.y);
      }
    }
  }

  // `shares_inputs` is false where a warp depends on no other's copies.
  DEVICE void multiply_chunk(Cursor at, int pass, int chunk, bool shares_inputs) {
    cp_async_wait<STAGES - 2>();
    if (WGMMA) fence_proxy_async();
    shares_inputs ? __syncthreads() : __syncwarp();
    if (!WGMMA || RESIDENT) load_next(true, true);
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      uint4 codes[LANE_ROWS];
      Scales scales[LANE_ROWS];
#pragma unroll
      for (int row = 0; row < LANE_ROWS; row++)
        codes[row] = weights.codes(shared, at, step, row), scales[row] = weights.scales(shared, at, pass, chunk, step, row);
#pragma unroll
      for (int j = 0; j < 4; j++) {
        uint4 a[M_TILES][2];
#pragma unroll
        for (int m = 0; m < M_TILES; m++) {
          const uint4 upper = unpack(word(codes[2 * m], j), scales[2 * m], j);
          const uint4 lower = unpack(word(codes[2 * m + 1], j), scales[2 * m + 1], j);
          a[m][0] = make_uint4(upper.x, lower.x, upper.y, lower.y), a[m][1] = make_uint4(upper.z, lower.z, upper.w, lower.w);
        }
        multiply_word(a, RESIDENT ? chunk : at.stage, step, j);
        if (WGMMA && !RESIDENT && step == 0 && j == 0) {  // only now has wgmma finished with the stage before
          __syncthreads();
          load_next(true, true);
        }
      }
    }
  }

  // Into the warps whose `warp_k` is 0, in a fixed order.
  DEVICE void add_partial_sums() {
    const auto partial = [&](int k, int i) -> float& { return shared.partial_sums[((k - 1) * WARPS_M + warp_m) * SUMS + i][lane]; };
    if (warp_k > 0) {
#pragma unroll
      for (int i = 0; i < SUMS; i++) partial(warp_k, i) = sum(i);
    }
    __syncthreads();
    if (warp_k == 0) {
#pragma unroll
      for (int k = 1; k < WARPS_K; k++)
#pragma unroll
        for (int i = 0; i < SUMS; i++) sum(i) += partial(k, i);
    }
  }

  // `out` points at the lane's first result in row 0.
  DEVICE void store(u16* out, float2 gains) const {
#pragma unroll
    for (int i = 0; i < WIDTH / 4; i++) {
      const int line = i / 2 * 8 + 2 * t + i % 2;
      float v[4] = {};
#pragma unroll
      for (int row = 0; row < LANE_ROWS; row++) v[row] = sums[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2] * (row < M_TILES ? gains.x : gains.y);
#pragma unroll
      for (int row = 0; GATED && row < M_TILES; row++) v[row] = weights.has_rows ? activation(v[row], v[M_TILES + row]) : 0.f;
      const bool real = line < inputs.size;
      u16* target = out + (i64)shared.tile.picks[TILE < 8 ? line % TILE : line] * ROWS;
      if (LANE_OUTPUTS == 1) store_if(real, target, (u16)to_bf16(v[0], 0.f));
      if (LANE_OUTPUTS == 2) store_if(real, target, to_bf16(v[0], v[1]));
      if (LANE_OUTPUTS == 4) store_if(real, target, make_uint2(to_bf16(v[0], v[1]), to_bf16(v[2], v[3])));
    }
  }

  DEVICE void run(u16* out, float2 gains) {
    fill_pipeline();
    Cursor at;
#pragma unroll 1
    for (int pass = 0; pass < PASSES; pass++) {
#pragma unroll
      for (int i = 0; i < SUMS; i++) sum(i) = 0.f;
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; chunk++) {
        multiply_chunk(at, pass, chunk, !RESIDENT || pass == 0 || WARPS_K > 1);
        at.advance();
      }
      if (WGMMA) wgmma_wait<0>(sums[0]), wgmma_wait<0>(sums[M_TILES - 1]);
      if (WARPS_K > 1) add_partial_sums();
      if (warp_k == 0) store(out + pass * PASS_OUTPUTS, gains);
    }
  }
};

template <int WIDTH>
DEVICE void run_narrowest(Shared& shared, const Weights& weights, const uint4* x, const Routing& routing, u16* out, float2 gains) {
  if constexpr (WIDTH < WIDEST)
    if (shared.tile.size > WIDTH) return run_narrowest<WIDTH + GRAIN>(shared, weights, x, routing, out, gains);
  Product<WIDTH>(shared, weights, x, routing).run(out, gains);
}

// As many blocks as fit an SM's shared memory, if each thread can then have registers for its sums and the rest.
constexpr int REGISTERS = 48 + M_TILES * (WIDEST / 2 + (WGMMA ? 24 : 12));
constexpr int BY_MEMORY = 228 * 1024 / (SHARED_BYTES + 1024), BY_REGISTERS = 65536 / THREADS / REGISTERS;
constexpr int RESIDENT_BLOCKS = BY_REGISTERS < 1 ? 1 : BY_MEMORY < BY_REGISTERS ? BY_MEMORY : BY_REGISTERS;

#if GATED
#define KERNEL fp4_experts_up
#else
#define KERNEL fp4_experts_down
#endif

// `out` has a row for each pick. So has `x`, unless GATED: then it has one for each token.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) KERNEL(
    const uint4* x, u16* out, Routing routing, Matrix first, Matrix second, Matrix shared_first, Matrix shared_second) {
  ALIGNED_SHARED(memory);
  Shared& shared = *(Shared*)memory;
  const Place place;
  const int tile = blockIdx.x / (ROWS / BLOCK_OUTPUTS), first_output = blockIdx.x % (ROWS / BLOCK_OUTPUTS) * BLOCK_OUTPUTS;
  const bool is_shared = tile < routing.shared_tiles;
  if (is_shared) first = shared_first, second = shared_second;
  if (GATED) pdl_wait();

  if (place.warp == 0) shared.tile.find(routing, tile, place.lane);
  __syncthreads();
  if (shared.tile.size == 0 || (is_shared && first_output >= SHARED_ROWS)) {
    if (!GATED) pdl_wait();
    return;
  }
  const i64 expert = shared.tile.expert;
  const int output = first_output + (8 * place.warp_m + place.g) * LANE_OUTPUTS;
  const Weights weights(first, second, expert, output, is_shared ? SHARED_INNER : INNER);
  if (SCALES_IN_ONE_COPY) {  // they arrive with the first stage
    const int row_bytes = weights.columns / COLUMNS_PER_SCALE_BYTE;
    const uint4* source = (const uint4*)(first.scales_of(expert) + first_output * row_bytes);
    for (int i = threadIdx.x; i < BLOCK_OUTPUTS / 16 * row_bytes; i += THREADS) cp_async_streaming_if(true, shared.all_scales + i, source + i);
  }
  run_narrowest<GRAIN>(shared, weights, x, routing, out + output, make_float2(first.gain_of(expert), second.gain_of(expert)));
}

// A thread permutes the 32 values that meet one word of each of four lanes. There are `count` such threads.
extern "C" __global__ void __launch_bounds__(128) fp4_experts_permute(const uint4* x, uint4* out, int count) {
  const i64 thread = (i64)blockIdx.x * 128 + threadIdx.x;
  pdl_wait();
  if (thread >= count) return;
  uint4 lanes[4];
#pragma unroll
  for (int t = 0; t < 4; t++) lanes[t] = paired(__ldcg(x + thread / 4 * 16 + 4 * t + thread % 4));
#pragma unroll
  for (int pair = 0; pair < 4; pair++)
    out[4 * thread + pair] = make_uint4(word(lanes[0], pair), word(lanes[1], pair), word(lanes[2], pair), word(lanes[3], pair));
}
