// A cache of states, and where each token finds and leaves its own, as `states_argument` in cuda_states.py passes them.

// Only the low word of each is read, so they may have 32 bits or 64.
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

// What a step says of one token. Its `owner` is its request, or -1 for padding and outside the step.
struct Token {
  int request = -1, real = -1, slot = -1;

  DEVICE Token(const States& states, int token, int tokens) {
    if (token >= 0 && token < tokens) request = states.requests[token], real = states.real[token], slot = states.slots[token];
  }

  DEVICE int owner() const { return real < 0 ? -1 : request; }
};
