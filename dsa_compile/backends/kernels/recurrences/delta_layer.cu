// A linear attention layer between its large GEMMs: three short convolutions, the gates, the delta rule and the gated norm.
// A cluster of PARTS blocks has one head. Each block holds ROWS rows of a state in registers, and makes as many columns
// of the query, the key and the decay, which it sends to the others. A cluster has the requests that begin among its SPAN
// tokens. It takes all their tokens, GROUP at a time, so no other touches the slots that they start from.
//
// The build defines PARTS (4 or 8), SPAN (up to 16), TAPS, UNIT_EPS, SHARED_BYTES, RESIDENT (blocks to an SM), RANK (of
// the gates that have a weight to expand them) and PRELOAD (all but the activations may be read before the kernel ahead
// has ended). DECAY, RATE and OUTPUT are bodies of functions. For those and the NORM, _PARAMETERS is a count, and bit i
// of _FLOATS marks one in float32.

#include "common.cuh"
#include "warpgroup.cuh"
#include "states.cuh"

constexpr int WIDTH = 128, THREADS = 128, ROWS = WIDTH / PARTS, TILES = ROWS / 16;
constexpr int COLUMNS_OF_MMA = 8, GROUP = SPAN == 1 ? COLUMNS_OF_MMA : 4;
constexpr int GOES_ON = -2;  // in place of a slot to start from
constexpr float QUERY_SCALE = 0.08838834764831845f;  // WIDTH ** -0.5

DEVICE float rounded(float x) { return low_bf16(to_bf16(x, 0.f)); }

struct Parameter {
  const void* data;
  i64 head_stride, column_stride;
};

struct Convolved {
  const u16* x;
  i64 x_stride;
  u16* states;
  i64 state_stride;
  const float* weight;
  i64 weight_stride;
};

struct GateInput {
  const u16* x;
  i64 token_stride, head_stride, column_stride;
  const u16* up;

  DEVICE u32 at(i64 token, int head, int column) const { return __ldcg(x + token * token_stride + head * head_stride + column * column_stride); }
};

struct Gate {
  GateInput input;
  Parameter parameters[3];
};

// Parameters at one column. They stay as they are stored until they are used, so that nothing waits for their loads.
template <int COUNT, int FLOATS>
struct Constants {
  u32 bits[3] = {};

  DEVICE void load(const Parameter* of, int head, int column) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const i64 at = head * of[i].head_stride + column * of[i].column_stride;
      bits[i] = FLOATS >> i & 1 ? __ldcg((const u32*)of[i].data + at) : __ldcg((const u16*)of[i].data + at);
    }
  }

  DEVICE float operator[](int i) const { return FLOATS >> i & 1 ? __uint_as_float(bits[i]) : low_bf16(bits[i]); }
};

DEVICE float log_decay(float x0, float x1, float x2, float x3) { DECAY }
DEVICE float rate_of(float x0, float x1, float x2, float x3) { RATE }
DEVICE float gated(float x0, float x1, float x2, float x3, float x4) { OUTPUT }

enum Sent { QUERY, KEY, KEPT };

// For the tokens of one group. Groups take turns with the two halves of `squares`.
struct alignas(16) Shared {
  float sent[GROUP][3][WIDTH];
  float values[GROUP][ROWS], gates[COLUMNS_OF_MMA][ROWS], results[GROUP][ROWS], rates[GROUP];
  float squares[2][GROUP][PARTS];  // the sum over each block's results
  Mbarrier have_inputs, have_squares, have_states;
  alignas(16) float4 states[SPAN > 1 ? GROUP : 1][SPAN > 1 ? ROWS * WIDTH / 4 : 1];  // of the requests that begin
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void send_to_all(Shared& s, float& place, float value) {
#pragma unroll
  for (int part = 0; part < PARTS; part++) send_to_peer(&place, part, value, s.have_inputs);
}

// One column of a convolution.
struct Window {
  Convolved of;
  float taps[TAPS];
  u32 earlier[TAPS - 1], coming[GROUP], others[GROUP][TAPS - 1];  // the last are the states of requests that begin

  DEVICE void start(int column, int slot) {
    of.x += column, of.states += column * (TAPS - 1);
#pragma unroll
    for (int i = 0; i < TAPS; i++) taps[i] = __ldcg(of.weight + column * of.weight_stride + i);
    load_state(earlier, slot);
  }

  DEVICE void load_state(u32 (&inputs)[TAPS - 1], int slot) const {
#pragma unroll
    for (int i = 0; i < TAPS - 1; i++) inputs[i] = slot < 0 ? 0 : __ldcg(of.states + slot * of.state_stride + i);
  }

  DEVICE void load(i64 first, int count) {
#pragma unroll
    for (int i = 0; i < GROUP; i++) coming[i] = i < count ? __ldcg(of.x + (first + i) * of.x_stride) : 0;
  }

  // Takes in token `i` of the group, and keeps the new state at `slot` unless that is -1.
  DEVICE float next(int i, bool begins, int slot) {
#pragma unroll
    for (int j = 0; j < TAPS - 1; j++) earlier[j] = begins ? others[i][j] : earlier[j];
    float sum = low_bf16(coming[i]) * taps[TAPS - 1];
    u16* kept = of.states + slot * of.state_stride;
#pragma unroll
    for (int j = 0; j < TAPS - 1; j++) {
      sum += low_bf16(earlier[j]) * taps[j];
      earlier[j] = j + 2 < TAPS ? earlier[(j + 1) % (TAPS - 1)] : coming[i];
      store_if(slot >= 0, kept + j, (u16)earlier[j]);
    }
    return rounded(__fdividef(sum, 1.f + __expf(-sum)));
  }
};

// A warp's 16 columns of a gate's input, for a group of tokens. A lane gets columns g and g + 8 of tokens 2t and 2t + 1.
struct Expansion {
  static constexpr int STEPS = RANK / 32;
  GateInput of;
  uint4 upper[STEPS + !STEPS], lower[STEPS + !STEPS], inputs[STEPS + !STEPS];

  DEVICE bool has_weight() const { return RANK && of.up; }

  DEVICE void start(int head, int column) {
    const u16* row = of.up + (head * WIDTH + column) * RANK + threadIdx.x % 4 * 8;
    if (!has_weight()) return;
#pragma unroll
    for (int i = 0; i < STEPS; i++) upper[i] = load_streaming(row + 32 * i), lower[i] = load_streaming(row + 8 * RANK + 32 * i);
  }

  DEVICE void load(int head, int column, i64 first, int count) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto given = [&](int i) { return of.at(first + min(2 * t + i % 2, count - 1), head, column + i / 2 * 8); };
    if (has_weight()) {
#pragma unroll
      for (int i = 0; i < STEPS; i++) inputs[i] = load_cached((const uint4*)(of.x + (first + min(g, count - 1)) * of.token_stride) + 4 * i + t);
    } else {
      inputs[0] = make_uint4(given(0), given(1), given(2), given(3));
    }
  }

  DEVICE void finish(float (&values)[4]) const {
    float sums[2][4] = {};
    if (has_weight()) {
#pragma unroll
      for (int i = 0; i < STEPS; i++) {
        mma_bf16(sums[0], make_uint4(upper[i].x, lower[i].x, upper[i].y, lower[i].y), inputs[i].x, inputs[i].y);
        mma_bf16(sums[1], make_uint4(upper[i].z, lower[i].z, upper[i].w, lower[i].w), inputs[i].z, inputs[i].w);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] = has_weight() ? rounded(sums[0][i] + sums[1][i]) : low_bf16(word(inputs[0], i));
  }
};

DEVICE float dot(const float4& a, const float4& b) { return a.x * b.x + a.y * b.y + (a.z * b.z + a.w * b.w); }

// A thread's share of the state: OWN rows, eight apart. Sixteen lanes have a row, and a lane has four columns of each half.
struct Memory {
  static constexpr int OWN = ROWS / 8;
  float4 cells[OWN][2];

  DEVICE static float4* start_of(const States& states, int slot, int first_row) {
    return (float4*)(states.data + slot * states.stride + (first_row + threadIdx.x / 16) * WIDTH) + threadIdx.x % 16;
  }

  DEVICE void load(const States& states, int slot, int first_row) {
    const float4* start = start_of(states, slot, first_row);
#pragma unroll
    for (int i = 0; i < 2 * OWN; i++) cells[i / 2][i % 2] = slot < 0 ? make_float4(0.f, 0.f, 0.f, 0.f) : __ldcg(start + i / 2 * 256 + i % 2 * 16);
  }

  DEVICE void take(const float4* rows, bool is_new) {
    const float4* start = rows + threadIdx.x / 16 * 32 + threadIdx.x % 16;
#pragma unroll
    for (int i = 0; i < 2 * OWN; i++) cells[i / 2][i % 2] = is_new ? make_float4(0.f, 0.f, 0.f, 0.f) : start[i / 2 * 256 + i % 2 * 16];
  }

  DEVICE void keep(const States& states, int slot, int first_row) const {
    if (slot < 0) return;
    float4* start = start_of(states, slot, first_row);
#pragma unroll
    for (int i = 0; i < 2 * OWN; i++) start[i / 2 * 256 + i % 2 * 16] = cells[i / 2][i % 2];
  }

  // Takes in token `i` of the group, and leaves its results in shared memory. Those follow from the faded state, so
  // all sums over a row are taken at once.
  DEVICE void next(Shared& s, int i) {
    float4 keys[2];
    float known[OWN] = {}, recalled[OWN] = {}, key_squares = 0.f, query_squares = 0.f, overlap = 0.f;
#pragma unroll
    for (int j = 0; j < 2; j++) {
      const auto four = [&](Sent which) { return ((const float4*)s.sent[i][which])[16 * j + threadIdx.x % 16]; };
      const float4 query = four(QUERY), key = keys[j] = four(KEY), kept = four(KEPT);
      key_squares += dot(key, key), query_squares += dot(query, query), overlap += dot(query, key);
#pragma unroll
      for (int own = 0; own < OWN; own++) {
        float4& cell = cells[own][j];
        cell.x *= kept.x, cell.y *= kept.y, cell.z *= kept.z, cell.w *= kept.w;
        known[own] += dot(cell, key), recalled[own] += dot(cell, query);
      }
    }
    float values[OWN];
    const float rate = s.rates[i];
#pragma unroll
    for (int own = 0; own < OWN; own++) values[own] = s.values[i][8 * own + threadIdx.x / 16];
#pragma unroll
    for (int distance = 1; distance < 16; distance *= 2) {
      const auto add_other = [&](float& sum) { sum += __shfl_xor_sync(~0u, sum, distance); };
      add_other(key_squares), add_other(query_squares), add_other(overlap);
#pragma unroll
      for (int own = 0; own < OWN; own++) add_other(known[own]), add_other(recalled[own]);
    }
    const float key_scale = rsqrtf(key_squares + UNIT_EPS), step = rate * key_scale;
    const float query_scale = rsqrtf(query_squares + UNIT_EPS) * QUERY_SCALE;
#pragma unroll
    for (int own = 0; own < OWN; own++) {
      const float error = (values[own] - known[own] * key_scale) * step;
#pragma unroll
      for (int j = 0; j < 2; j++) {
        float4& cell = cells[own][j];
        cell.x += error * keys[j].x, cell.y += error * keys[j].y, cell.z += error * keys[j].z, cell.w += error * keys[j].w;
      }
      if (threadIdx.x % 16 == 0) s.results[i][8 * own + threadIdx.x / 16] = rounded((recalled[own] + error * overlap) * query_scale);
    }
  }
};

// Bit i is set if the token of lane i + 1 is its request's first, or padding.
DEVICE u32 beginnings_in(const Token& known) {
  return __ballot_sync(~0u, known.owner() != __shfl_up_sync(~0u, known.owner(), 1) || known.owner() < 0) >> 1;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) delta_layer(
    Convolved v, Convolved q, Convolved k, Gate decay, Gate rate, Gate output, Parameter norm_weight, States states,
    u16* out, int tokens, float eps) {
  DYNAMIC_SHARED(shared);
  Shared& s = *(Shared*)shared;
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32, g = lane / 4, t = lane % 4;
  const int head = blockIdx.y, part = blockIdx.x % PARTS, first_row = head * WIDTH + part * ROWS;
  const auto result_at = [&](i64 token, int row) { return out + token * gridDim.y * WIDTH + first_row + row; };
  const auto look_at = [&](int first) { return Token(states, lane <= max(GROUP + 1, SPAN) ? first - 1 + lane : -1, tokens); };
  int first = blockIdx.x / PARTS * SPAN;
  const int span_end = min(first + SPAN, tokens);
  if (!PRELOAD) pdl_wait();

  Token known = look_at(first);  // lane i + 1 knows token i of the group
  const u32 beginnings = beginnings_in(known) & ((1 << (span_end - first)) - 1);
  if (!beginnings) return;
  if (beginnings % 2 == 0) known = look_at(first += __ffs(beginnings) - 1);
  const int request = __shfl_sync(~0u, known.owner(), 1), start = request < 0 ? -1 : states.starts[request];
  if (thread == 0) mbarrier_init(s.have_inputs), mbarrier_init(s.have_squares), mbarrier_init(s.have_states);
  cluster_arrive();

  // The first warps expand the decay, and the next ones the output's gate. The last threads each convolve a column.
  const bool fades = warp < TILES, expands = warp < 2 * TILES, convolves = thread >= THREADS - 3 * ROWS;
  const int gate_row = warp % TILES * 16 + g, gate_column = part * ROWS + gate_row;
  const int which = (THREADS - 1 - thread) / ROWS, own_row = thread % ROWS;
  Expansion expansion;
  expansion.of = fades ? decay.input : output.input;
  if (expands) expansion.start(head, gate_column);
  Constants<DECAY_PARAMETERS, DECAY_FLOATS> decay_constants[2];
  Constants<RATE_PARAMETERS, RATE_FLOATS> rate_constants;
  Constants<OUTPUT_PARAMETERS, OUTPUT_FLOATS> output_constants[TILES];
  Constants<NORM_PARAMETERS, NORM_FLOATS> weights[TILES];
  decay_constants[0].load(decay.parameters, head, gate_column), decay_constants[1].load(decay.parameters, head, gate_column + 8);
  rate_constants.load(rate.parameters, head, 0);
#pragma unroll
  for (int i = 0; i < TILES; i++) {
    const int column = part * ROWS + 16 * i + thread % 16;
    output_constants[i].load(output.parameters, head, column), weights[i].load(&norm_weight, head, column);
  }
  Memory memory;
  memory.load(states, start, first_row);
  Window window;
  window.of = which == QUERY ? q : which == KEY ? k : v;
  if (convolves) window.start(first_row + own_row, start);
  cluster_wait();  // all blocks have their barriers
  if (PRELOAD) pdl_wait();

  for (int turn = 0;; turn++, first += GROUP) {
    const u32 begins = beginnings_in(known), padding = __ballot_sync(~0u, known.owner() < 0) >> 1;
    const int run = __ffs(begins & ~0u << max(span_end - first, 0)) - 1, count = min(run, GROUP), slots = known.slot;
    const bool restarts = SPAN > 1 && lane > (turn == 0) && lane <= count && begins >> (lane - 1) & 1;
    const int starts = !restarts ? GOES_ON : known.owner() < 0 ? -1 : states.starts[known.owner()];
    const auto start_of = [&](int i) { return SPAN > 1 ? __shfl_sync(~0u, starts, i + 1) : GOES_ON; };
    if (convolves) window.load(first, count);
    if (expands) expansion.load(head, gate_column, first, count);
    const bool has_rate = warp == 1 && lane < count;
    const u32 given_rate = has_rate ? rate.input.at(first + lane, head, 0) : 0;
    if (run > GROUP) known = look_at(first + GROUP);
    if (SPAN > 1) {
      const int fetched = __popc(__ballot_sync(~0u, starts >= 0)), from[] = {start_of(0), start_of(1), start_of(2), start_of(3)};
      if (thread == 0) mbarrier_expect_tx(s.have_states, fetched * sizeof s.states[0]);
      __syncwarp();
      if (warp == 0 && starts >= 0) tma_load(s.states[lane - 1], states.data + starts * states.stride + first_row * WIDTH, sizeof s.states[0], s.have_states);
      if (convolves) {
#pragma unroll
        for (int i = 0; i < 4; i++) window.load_state(window.others[i], from[i]);
      }
    }
    if (thread == 0) mbarrier_expect_tx(s.have_inputs, count * sizeof s.sent[0]), mbarrier_expect_tx(s.have_squares, count * sizeof s.squares[0][0]);

    if (expands) {
      float expanded[4];
      expansion.finish(expanded);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int token = 2 * t + i % 2, offset = i / 2 * 8;
        const auto& constants = decay_constants[i / 2];
        if (!fades) s.gates[token][gate_row + offset] = expanded[i];
        else if (token < count) send_to_all(s, s.sent[token][KEPT][gate_column + offset], __expf(log_decay(expanded[i], constants[0], constants[1], constants[2])));
      }
    }
#pragma unroll
    for (int i = 0; i < GROUP; i++) {
      if (i >= count) break;
      const int slot = __shfl_sync(~0u, slots, i + 1), from = start_of(i);
      if (!convolves) continue;
      const float convolved = window.next(i, from != GOES_ON, slot);
      if (which <= KEY) send_to_all(s, s.sent[i][which][part * ROWS + own_row], convolved);
      else s.values[i][own_row] = convolved;
    }
    if (has_rate) s.rates[lane] = rate_of(low_bf16(given_rate), rate_constants[0], rate_constants[1], rate_constants[2]);
    __syncthreads();
    mbarrier_wait(s.have_inputs, turn);
    if (SPAN > 1) mbarrier_wait(s.have_states, turn);

    // Sixteen lanes will norm each token.
    const int token = thread / 16;
    float gates[TILES], results[TILES], squares = 0.f;
#pragma unroll
    for (int i = 0; i < TILES; i++) gates[i] = s.gates[token][16 * i + thread % 16];
    for (int i = 0; i < count; i++) {
      if (const int from = start_of(i); from != GOES_ON) memory.take(s.states[i], from < 0);
      memory.next(s, i);
      memory.keep(states, __shfl_sync(~0u, slots, i + 1), first_row);
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < TILES; i++) results[i] = s.results[min(token, count - 1)][16 * i + thread % 16], squares += results[i] * results[i];
    squares = sum_over<16>(squares);
    if (token < count && thread % 16 < PARTS) send_to_peer(&s.squares[turn % 2][token][part], thread % 16, squares, s.have_squares);
    mbarrier_wait(s.have_squares, turn);
    if (token < count) {
      float total = 0.f;
#pragma unroll
      for (int other = 0; other < PARTS; other++) total += s.squares[turn % 2][token][other];
      const float scale = rsqrtf(total / WIDTH + eps);
#pragma unroll
      for (int i = 0; i < TILES; i++) {
        const float normed = results[i] * scale * (NORM_PARAMETERS ? weights[i][0] : 1.f);
        const auto& constants = output_constants[i];
        const float result = padding >> token & 1 ? 0.f : gated(gates[i], normed, constants[0], constants[1], constants[2]);
        *result_at(first + token, 16 * i + thread % 16) = (u16)to_bf16(result, 0.f);
      }
    }
    if (run <= GROUP) return;
  }
}
