// Gate and up of narrow 4-bit experts on many tokens. A piece of work is one tile, and a group of 32 hidden values for each
// multiplying warpgroup. One more warpgroup loads, and runs ahead into the block's next piece. Tiles differ in size, so
// blocks take pieces from a counter.
//
// Beside what the header asks for, the build defines TOP_K, ACTIVATION (as for fp8_experts.cu) and STAGES.

#include "fp4_prefill.cuh"
#include "ring.cuh"

#ifdef fp4_prefill_permute  // a build names its kernel by such a macro
// A thread takes 8 of the `count` times 8 values, and four threads a group. It also resets the counter of pieces.
extern "C" __global__ void __launch_bounds__(256) fp4_prefill_permute(const uint4* x, uint4* out, u32* taken, int count) {
  const int first = blockIdx.x * 512 + threadIdx.x;
  pdl_wait();
  if (first == 0) *taken = 0;
  uint4 loaded[2];
#pragma unroll
  for (int i = 0; i < 2; i++) loaded[i] = load_or_zeros(first + 256 * i < count, x + first + 256 * i);
#pragma unroll
  for (int i = 0; i < 2; i++) {
    // Four lanes transpose their four pairs.
    const auto trade = [](u32& low, u32& high, int lanes_apart) {
      const bool is_later = threadIdx.x & lanes_apart;
      const u32 theirs = __shfl_xor_sync(~0u, is_later ? low : high, lanes_apart);
      low = is_later ? theirs : low, high = is_later ? high : theirs;
    };
    uint4 v = paired(loaded[i]);
    trade(v.x, v.y, 1), trade(v.z, v.w, 1), trade(v.x, v.z, 2), trade(v.y, v.w, 2);
    store_if(first + 256 * i < count, out + first + 256 * i, v);
  }
}
#else

DEVICE float activation(float x0, float x1) { ACTIVATION }

constexpr int CHUNKS = WIDTH / 128;  // a stage holds one chunk of the columns
constexpr int OUTPUTS = 32 * WARPGROUPS, PIECES = (INNER + OUTPUTS - 1) / OUTPUTS;
// A row's scales come 16 bytes at a time, which serve several turns.
constexpr int SCALE_TURNS = 16 / SCALE_BYTES, SCALE_SLOTS = (STAGES + SCALE_TURNS - 2) / SCALE_TURNS + 1;
constexpr int LOADERS_AGREE = 1;  // a named barrier
static_assert(CHUNKS % SCALE_TURNS == 0);

struct Piece {
  int tile, expert, size, first_group;  // `size` is 0 after the last

  DEVICE bool has_group(int warpgroup) const { return INNER_GROUPS % WARPGROUPS == 0 || first_group + warpgroup < INNER_GROUPS; }
};

// Weights lie by the place of their hidden value.
struct Shared {
  Panel inputs[STAGES][2];
  uint4 codes[STAGES][OUTPUTS][8];  // four units of the gate's row and four of up's, swizzled as in a panel
  uint4 scales[SCALE_SLOTS][2][OUTPUTS];
  Piece pieces[STAGES];  // each comes with its first turn
  u32 numbers[2];        // of the loaders' piece
  Ring<STAGES> ring;
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

// The weight row whose hidden value lies at a place.
DEVICE int row_at(int place) { return place / 32 * 32 + place % 8 * 4 + place / 8 % 4; }

// A loader copies one unit of every 16th line. Lines past a tile's last keep what they held, and their results are dropped.
DEVICE void load(Shared& s, const uint4* x, const Tiles& tiles, u32* taken, const Matrix& gate, const Matrix& up) {
  const int thread = threadIdx.x % WARPGROUP, line = thread / 8, unit = thread % 8, place = (unit ^ line) % 8;
  for (u32 turn = 0, round = 0;; round++) {
    if (thread == 0) s.numbers[round % 2] = atomicAdd(taken, 1u);
    bar_sync<WARPGROUP>(LOADERS_AGREE);
    const int number = s.numbers[round % 2], tile = number / PIECES, expert = tiles.expert(tile);
    if (expert < 0) {
      Mbarrier& filled = s.ring.claim(turn);
      if (thread == 0) s.pieces[turn % STAGES].size = 0;
      mbarrier_arrive(filled);
      return cp_async_wait_all();
    }
    const Piece piece = {tile, expert, tiles.size(tile, expert), number % PIECES * WARPGROUPS};
    u32 starts[TILE / 16];
#pragma unroll
    for (int i = 0; i < TILE / 16; i++) starts[i] = (u32)__ldcg(tiles.picks + tile * TILE + 16 * i + line) / TOP_K * (WIDTH / 8) + unit;
    const i64 first_row = 32 * piece.first_group;
    const u8* codes = (unit < 4 ? gate.codes_of(expert) : up.codes_of(expert)) + (first_row + row_at(line)) * (WIDTH / 2) + unit % 4 * 16;
    const i64 scale_start = (first_row + row_at(thread)) * CHUNKS * SCALE_BYTES;
    const u8* scales[2] = {gate.scales_of(expert) + scale_start, up.scales_of(expert) + scale_start};

#pragma unroll 1
    for (u32 chunk = 0; chunk < CHUNKS; chunk++, turn++) {
      Mbarrier& filled = s.ring.claim(turn);
      const u32 stage = turn % STAGES;
      if (chunk == 0 && thread == 0) s.pieces[stage] = piece;
#pragma unroll
      for (int i = 0; i < OUTPUTS / 16; i++)
        cp_async_streaming_if(piece.has_group(i / 2), &s.codes[stage][16 * i + line][place], codes + row_at(16 * i) * (WIDTH / 2) + 64 * chunk);
      const bool copies_scales = chunk % SCALE_TURNS == 0 && thread < OUTPUTS && piece.has_group(thread / 32);
#pragma unroll
      for (int i = 0; i < 2; i++) cp_async_streaming_if(copies_scales, &s.scales[turn / SCALE_TURNS % SCALE_SLOTS][i][thread], scales[i] + chunk * SCALE_BYTES);
#pragma unroll
      for (int i = 0; i < TILE / 16; i++) {
        const uint4* source = x + (starts[i] + 16 * chunk);
#pragma unroll
        for (int half = 0; half < 2; half++) cp_async_if(16 * i + line < piece.size, &s.inputs[stage][half][16 * i + line][place], source + 8 * half);
      }
      cp_async_mbarrier_arrive(filled), mbarrier_arrive(filled);
    }
  }
}

// Rows g and g + 8 of a warp are the gate's and up's for one hidden value.
template <int SUMS>
DEVICE void multiply(Shared& s, float (&sums)[SUMS], u32 turn) {
  const int lane = threadIdx.x % 32, first_place = threadIdx.x / 32 * 8;
#pragma unroll 1
  for (const u32 end = turn + CHUNKS; turn < end; turn++) {
    const u32 stage = turn % STAGES;
    s.ring.wait(turn);
    fence_proxy_async();
    uint4 codes[2];  // a word for each group
    u32 scales[2][SCALE_BYTES / 4];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      codes[i] = ldmatrix((const u16*)&s.codes[stage][first_place + lane % 8][(4 * i + lane / 8) ^ lane % 8]);
      const u32* own = (const u32*)&s.scales[turn / SCALE_TURNS % SCALE_SLOTS][i][first_place + lane / 4] + turn % SCALE_TURNS * (SCALE_BYTES / 4);
#pragma unroll
      for (int j = 0; j < SCALE_BYTES / 4; j++) scales[i][j] = own[j];
    }
    const u32 inputs = smem_descriptor(s.inputs[stage]);
#pragma unroll
    for (int group = 0; group < 4; group++) {
      const auto scales_of = [&](int i) { return (const u8*)scales[i] + group * GROUP_SCALE_BYTES; };
      multiply_group(sums, word(codes[0], group), word(codes[1], group), scales_of(0), scales_of(1), inputs, group);
    }
    wgmma_wait<0>(sums);  // the other warpgroups keep the tensor cores busy
    s.ring.release(turn);
  }
}

// On the fewest LINES that hold `size` picks. A warp's eight hidden values are one unit of each line.
template <int LINES = 16>
DEVICE void make_hidden(Shared& s, u32 turn, int size, float2 gains, Panel& panel, int unit) {
  if constexpr (LINES < TILE)
    if (size > LINES) return make_hidden<LINES + 16>(s, turn, size, gains, panel, unit);
  float sums[LINES / 2] = {};
  multiply(s, sums, turn);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int first = 0; first < LINES / 2; first += 4) {
    const auto value = [&](int i) { return activation(sums[first + i] * gains.x, sums[first + 2 + i] * gains.y); };
    ((u32*)&panel[2 * first + g][unit ^ g])[t] = movmatrix(to_bf16(value(0), value(1)));
  }
}

// `hidden` is [tiles, HIDDEN_PANELS] panels. `x` is permuted, and `taken` starts at 0.
extern "C" __global__ void __launch_bounds__(MULTIPLIERS + WARPGROUP, 1) fp4_prefill_up(
    const uint4* x, Tiles tiles, u32* taken, Panel* hidden, Matrix gate, Matrix up) {
  ALIGNED_SHARED(memory);
  Shared& s = *(Shared*)memory;
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0);
  if (threadIdx.x == 0) s.ring.init(WARPGROUP, MULTIPLIERS);
  __syncthreads();
  pdl_wait();

  static_assert(WARPGROUPS == 3);  // for these shares of the registers
  if (warpgroup == WARPGROUPS) {
    setmaxnreg_dec<56>();
    load(s, x, tiles, taken, gate, up);
  } else {
    setmaxnreg_inc<152>();
    for (u32 turn = 0;; turn += CHUNKS) {
      s.ring.wait(turn);
      const Piece piece = s.pieces[turn % STAGES];
      if (piece.size == 0) break;
      if (!piece.has_group(warpgroup)) {
        for (int chunk = 0; chunk < CHUNKS; chunk++) s.ring.wait(turn + chunk), s.ring.release(turn + chunk);
        continue;
      }
      const float2 gains = make_float2(gate.gain_of(piece.expert), up.gain_of(piece.expert));
      const int group = piece.first_group + warpgroup;
      make_hidden(s, turn, piece.size, gains, hidden[piece.tile * HIDDEN_PANELS + group / 2], group % 2 * 4 + threadIdx.x / 32 % 4);
    }
  }
}
#endif
