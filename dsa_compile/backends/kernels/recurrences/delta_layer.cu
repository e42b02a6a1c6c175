// A linear attention layer between its large GEMMs: three short convolutions, the gates, the delta rule and the gated norm.
// A cluster of PARTS blocks has one head of one request, and each block holds ROWS rows of its state in registers. The
// cluster of a request's first token takes them all, GROUP at a time, so no other touches the slot that it starts from.
//
// The build defines PARTS, TAPS, UNIT_EPS, WEIGHTED (whether the norm has a weight) and PRELOAD (all but the activations
// may be read before the kernel ahead has ended). For each of the gates DECAY, RATE and OUTPUT it defines a function's
// body, the count of its _PARAMETERS, and its _RANK, which is 0 if its input needs no expanding.

#include "common.cuh"

constexpr int WIDTH = 128, THREADS = 256, ROWS = WIDTH / PARTS, OWN = ROWS / 32, GROUP = 8;
constexpr float QUERY_SCALE = 0.08838834764831845f;  // WIDTH ** -0.5

DEVICE float rounded(float x) { return low_bf16(to_bf16(x, 0.f)); }

// A matrix whose values take one half word, in bfloat16, or two, in float32.
struct Parameter {
  const u16* data;
  i64 row_stride, column_stride, halves;

  DEVICE float at(int row, int column) const {
    const u16* value = data + (row * row_stride + column * column_stride) * halves;
    const u32 low = value[0], high = value[halves - 1];
    return __uint_as_float(high << 16 | (halves == 2 ? low : 0));
  }
};

struct Convolved {
  const u16* x;
  i64 x_stride;
  u16* states;
  i64 state_stride;
  Parameter weight;
};

struct Gate {
  const u16* x;
  i64 token_stride, head_stride, column_stride;
  const u16* up;
  Parameter parameters[3];

  DEVICE u32 at(i64 token, int head, int column) const { return __ldcg(x + token * token_stride + head * head_stride + column * column_stride); }
};

struct Integers {
  const int* data;
  i64 stride;

  DEVICE int operator[](int i) const { return __ldcg(data + i * stride); }
};

struct States {
  float* data;
  i64 stride;
  Integers starts, requests, slots, real;
};

// A gate's parameters at one column.
template <int COUNT>
struct Constants {
  float values[3] = {};

  DEVICE void load(const Gate& gate, int head, int column) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] = gate.parameters[i].at(head, column);
  }
};

DEVICE float log_decay(float x0, float x1, float x2, float x3) { DECAY }
DEVICE float rate_of(float x0, float x1, float x2, float x3) { RATE }
DEVICE float gated(float x0, float x1, float x2, float x3, float x4) { OUTPUT }

// Lane l knows token `first` + l: its request, which is -1 for padding and outside the step, and where its state is kept.
struct Tokens {
  int request = -1, real = -1, slot = -1;

  DEVICE Tokens(const States& states, int first, int tokens) {
    const int lane = threadIdx.x % 32, token = first + lane;
    if (lane <= GROUP + 1 && token >= 0 && token < tokens) request = states.requests[token], real = states.real[token], slot = states.slots[token];
  }

  DEVICE int owner() const { return real < 0 ? -1 : request; }
};

// One column of a convolution.
struct Window {
  float taps[TAPS];
  u32 earlier[TAPS - 1], coming[GROUP];

  DEVICE void start(const Convolved& of, int column, int slot) {
#pragma unroll
    for (int i = 0; i < TAPS; i++) taps[i] = of.weight.at(column, i);
#pragma unroll
    for (int i = 0; i < TAPS - 1; i++) earlier[i] = slot < 0 ? 0 : __ldcg(of.states + slot * of.state_stride + column * (TAPS - 1) + i);
  }

  DEVICE void load(const Convolved& of, int column, i64 first, int count) {
#pragma unroll
    for (int i = 0; i < GROUP; i++) coming[i] = i < count ? __ldcg(of.x + (first + i) * of.x_stride + column) : 0;
  }

  // Takes in token `i` of the group, and keeps the new state at `slot` unless that is -1.
  DEVICE float next(const Convolved& of, int column, int i, int slot) {
    float sum = low_bf16(coming[i]) * taps[TAPS - 1];
#pragma unroll
    for (int j = 0; j < TAPS - 1; j++) {
      sum += low_bf16(earlier[j]) * taps[j];
      earlier[j] = j + 2 < TAPS ? earlier[(j + 1) % (TAPS - 1)] : coming[i];
      store_if(slot >= 0, of.states + slot * of.state_stride + column * (TAPS - 1) + j, (u16)earlier[j]);
    }
    return rounded(__fdividef(sum, 1.f + __expf(-sum)));
  }
};

// A warp's 16 columns of a gate's input, for a group of tokens. A lane gets columns g and g + 8 of tokens 2t and 2t + 1.
template <int RANK>
struct Expansion {
  static constexpr int STEPS = RANK ? RANK / 32 : 1;
  uint4 upper[STEPS], lower[STEPS], inputs[STEPS];

  DEVICE void start(const Gate& gate, int head, int column) {
    const u16* row = gate.up + (head * WIDTH + column) * RANK + threadIdx.x % 4 * 8;
#pragma unroll
    for (int i = 0; i < RANK / 32; i++) upper[i] = load_streaming(row + 32 * i), lower[i] = load_streaming(row + 8 * RANK + 32 * i);
  }

  DEVICE void load(const Gate& gate, int head, int column, i64 first, int count) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto given = [&](int i) { return gate.at(first + min(2 * t + i % 2, count - 1), head, column + i / 2 * 8); };
    if (RANK == 0) inputs[0] = make_uint4(given(0), given(1), given(2), given(3));
#pragma unroll
    for (int i = 0; i < RANK / 32; i++) inputs[i] = load_cached((const uint4*)(gate.x + (first + min(g, count - 1)) * gate.token_stride) + 4 * i + t);
  }

  DEVICE void finish(float (&values)[4]) const {
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < RANK / 32; i++) {
      mma_bf16(sums[0], make_uint4(upper[i].x, lower[i].x, upper[i].y, lower[i].y), inputs[i].x, inputs[i].y);
      mma_bf16(sums[1], make_uint4(upper[i].z, lower[i].z, upper[i].w, lower[i].w), inputs[i].z, inputs[i].w);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] = RANK ? rounded(sums[0][i] + sums[1][i]) : low_bf16(word(inputs[0], i));
  }
};

// All but `squares` is for the tokens of one group.
struct alignas(16) Shared {
  float queries_and_keys[GROUP][2 * WIDTH], kept[GROUP][WIDTH];
  float lengths[GROUP][8];  // each warp's sum of squares: four of the query, and four of the key
  float values[GROUP][ROWS], gates[GROUP][ROWS], results[GROUP][ROWS], rates[GROUP];
  u32 squares[2][GROUP][PARTS];  // of each block's results. Groups take turns with the two halves
};

DEVICE float dot(const float4& a, const float4& b) { return a.x * b.x + a.y * b.y + (a.z * b.z + a.w * b.w); }

// A thread's share of the state. Eight lanes have a row, and a lane has four columns of every 32.
struct Memory {
  float4 cells[OWN][4];

  DEVICE static float4* at(const States& states, int slot, int first_row, int own, int j) {
    return (float4*)(states.data + slot * states.stride + (first_row + 32 * own + threadIdx.x / 8) * WIDTH) + 8 * j + threadIdx.x % 8;
  }

  DEVICE void load(const States& states, int slot, int first_row) {
#pragma unroll
    for (int i = 0; i < 4 * OWN; i++) cells[i / 4][i % 4] = slot < 0 ? make_float4(0.f, 0.f, 0.f, 0.f) : __ldcg(at(states, slot, first_row, i / 4, i % 4));
  }

  DEVICE void keep(const States& states, int slot, int first_row) const {
    if (slot < 0) return;
#pragma unroll
    for (int i = 0; i < 4 * OWN; i++) *at(states, slot, first_row, i / 4, i % 4) = cells[i / 4][i % 4];
  }

  // Takes in token `i` of the group, and leaves its results in shared memory.
  DEVICE void next(Shared& s, int i) {
    const auto four = [](const float* row, int j) { return ((const float4*)row)[8 * j + threadIdx.x % 8]; };
    const auto inverse_length = [&](int which) {
      const float4 squares = ((const float4*)s.lengths[i])[which];
      return rsqrtf(squares.x + squares.y + (squares.z + squares.w) + UNIT_EPS);
    };
    const float query_scale = inverse_length(0) * QUERY_SCALE, key_scale = inverse_length(1);
    float4 keys[4];
    float known[OWN] = {}, errors[OWN], results[OWN] = {};
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const float4 kept = four(s.kept[i], j);
      keys[j] = four(s.queries_and_keys[i] + WIDTH, j);
#pragma unroll
      for (int own = 0; own < OWN; own++) {
        float4& cell = cells[own][j];
        cell.x *= kept.x, cell.y *= kept.y, cell.z *= kept.z, cell.w *= kept.w;
        known[own] += dot(cell, keys[j]);
      }
    }
#pragma unroll
    for (int own = 0; own < OWN; own++)
      errors[own] = (s.values[i][32 * own + threadIdx.x / 8] - sum_over<8>(known[own]) * key_scale) * (s.rates[i] * key_scale);
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const float4 query = four(s.queries_and_keys[i], j);
#pragma unroll
      for (int own = 0; own < OWN; own++) {
        float4& cell = cells[own][j];
        cell.x += errors[own] * keys[j].x, cell.y += errors[own] * keys[j].y, cell.z += errors[own] * keys[j].z, cell.w += errors[own] * keys[j].w;
        results[own] += dot(cell, query);
      }
    }
#pragma unroll
    for (int own = 0; own < OWN; own++) {
      const float result = rounded(sum_over<8>(results[own]) * query_scale);
      if (threadIdx.x % 8 == 0) s.results[i][32 * own + threadIdx.x / 8] = result;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, DECAY_RANK + OUTPUT_RANK ? 1 : 2) delta_layer(
    Convolved v, Convolved q, Convolved k, Gate decay, Gate rate, Gate output, Parameter norm_weight, States states,
    u16* out, int tokens, float eps) {
  SHARED(Shared, s);
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32, g = lane / 4, t = lane % 4;
  const int head = blockIdx.y, part = blockIdx.x % PARTS, first_row = head * WIDTH + part * ROWS;
  const auto result_at = [&](i64 token, int row) { return out + token * gridDim.y * WIDTH + first_row + row; };
  int first = blockIdx.x / PARTS;
  if (!PRELOAD) pdl_wait();

  Tokens known(states, first - 1, tokens);  // so lane i + 1 knows token i of the group
  const int request = __shfl_sync(~0u, known.owner(), 1), request_before = __shfl_sync(~0u, known.owner(), 0);
  if (request < 0) {
    if (PRELOAD) pdl_wait();
    if (thread < ROWS) *result_at(first, thread) = 0;
    return;
  }
  if (request == request_before) return;

  // Each thread convolves a column of the query or of the key, and the last ones a row's value too. The first warps
  // expand the output's gate. The state of a column is kept by the block that has the row of the same number.
  const Convolved query_or_key = thread < WIDTH ? q : k;
  const int column = head * WIDTH + thread % WIDTH, value_row = thread - (THREADS - ROWS), gate_column = 16 * warp + g;
  const bool keeps_column = thread % WIDTH / ROWS == part, has_value = value_row >= 0, has_gate = 16 * warp < ROWS;
  const int start = states.starts[request];
  Expansion<DECAY_RANK> fading;
  Expansion<OUTPUT_RANK> opening;
  fading.start(decay, head, gate_column);
  if (has_gate) opening.start(output, head, part * ROWS + gate_column);
  Memory memory;
  memory.load(states, start, first_row);
  Window window, value_window;
  window.start(query_or_key, column, start);
  if (has_value) value_window.start(v, first_row + value_row, start);
  Constants<DECAY_PARAMETERS> decay_constants[2];
  Constants<RATE_PARAMETERS> rate_constants;
  Constants<OUTPUT_PARAMETERS> output_constants[OWN];
  float weights[OWN];
  decay_constants[0].load(decay, head, gate_column), decay_constants[1].load(decay, head, gate_column + 8);
  rate_constants.load(rate, head, 0);
#pragma unroll
  for (int own = 0; own < OWN; own++) {
    output_constants[own].load(output, head, part * ROWS + 32 * own + lane);
    weights[own] = WEIGHTED ? norm_weight.at(0, part * ROWS + 32 * own + lane) : 1.f;
  }
  if (PARTS > 1) cluster_arrive(), cluster_wait();  // all blocks have started, and have read the convolutions' states
  if (PRELOAD) pdl_wait();

  for (int turn = 0;; turn++, first += GROUP) {
    const int run = __ffs(~(__ballot_sync(~0u, known.owner() == request) >> 1)) - 1, count = min(run, GROUP), slots = known.slot;
    window.load(query_or_key, column, first, count);
    if (has_value) value_window.load(v, first_row + value_row, first, count);
    fading.load(decay, head, gate_column, first, count);
    if (has_gate) opening.load(output, head, part * ROWS + gate_column, first, count);
    const u32 given_rate = thread < count ? rate.at(first + thread, head, 0) : 0;
    if (run > GROUP) known = Tokens(states, first + GROUP - 1, tokens);

#pragma unroll
    for (int i = 0; i < GROUP; i++) {
      if (i >= count) break;
      const int slot = __shfl_sync(~0u, slots, i + 1);
      const float convolved = window.next(query_or_key, column, i, keeps_column ? slot : -1);
      s.queries_and_keys[i][thread] = convolved;
      if (has_value) s.values[i][value_row] = value_window.next(v, first_row + value_row, i, slot);
    }
    float expanded[4];
    fading.finish(expanded);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float* constants = decay_constants[i / 2].values;
      s.kept[2 * t + i % 2][gate_column + i / 2 * 8] = __expf(log_decay(expanded[i], constants[0], constants[1], constants[2]));
    }
    if (has_gate) {
      opening.finish(expanded);
#pragma unroll
      for (int i = 0; i < 4; i++) s.gates[2 * t + i % 2][gate_column + i / 2 * 8] = expanded[i];
    }
    if (thread < count) s.rates[thread] = rate_of(low_bf16(given_rate), rate_constants.values[0], rate_constants.values[1], rate_constants.values[2]);
    __syncwarp();
    const float4* warps_columns = (const float4*)&s.queries_and_keys[min(g, count - 1)][32 * warp] + 2 * t;
    const float length = sum_over<4>(dot(warps_columns[0], warps_columns[0]) + dot(warps_columns[1], warps_columns[1]));
    if (t == 0) s.lengths[g][warp] = length;
    __syncthreads();

    for (int i = 0; i < count; i++) {
      memory.next(s, i);
      if (i + 1 < count) memory.keep(states, __shfl_sync(~0u, slots, i + 1), first_row);
    }
    __syncthreads();

    // Each warp norms a token. The last state is stored after the arrival, which would wait for it.
    float results[OWN], gates[OWN], squares = 0.f;
#pragma unroll
    for (int own = 0; own < OWN; own++) {
      results[own] = s.results[min(warp, count - 1)][32 * own + lane], gates[own] = s.gates[warp][32 * own + lane];
      squares += results[own] * results[own];
    }
    squares = sum_over<32>(squares);
    if (PARTS > 1) {
      if (lane < PARTS && warp < count) store_in_peer(&s.squares[turn % 2][warp][part], lane, __float_as_uint(squares));
      cluster_arrive();
    }
    memory.keep(states, __shfl_sync(~0u, slots, count), first_row);
    if (PARTS > 1) cluster_wait();
    else __syncthreads();
    if (warp < count) {
      float total = PARTS > 1 ? 0.f : squares;
#pragma unroll
      for (int other = 0; other < PARTS && PARTS > 1; other++) total += __uint_as_float(s.squares[turn % 2][warp][other]);
      const float scale = rsqrtf(total / WIDTH + eps);
#pragma unroll
      for (int own = 0; own < OWN; own++) {
        const float* constants = output_constants[own].values;
        const float result = gated(gates[own], results[own] * scale * weights[own], constants[0], constants[1], constants[2]);
        *result_at(first + warp, 32 * own + lane) = (u16)to_bf16(result, 0.f);
      }
    }
    if (run <= GROUP) return;
  }
}
