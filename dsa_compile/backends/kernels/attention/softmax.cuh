// What a model may change in attention's softmax. The build may define SCORE_MOD, the body of a function of a scaled
// score x0, and SINK, the type of the sinks: float, or u16 for bf16.

constexpr float LOG2_E = 1.4426950408889634f;

// A score as an exponent of two.
#ifdef SCORE_MOD
DEVICE float score_mod(float x0) { SCORE_MOD }
DEVICE float logit(float dot, float scale) { return score_mod(dot * scale) * LOG2_E; }
#else
DEVICE float logit(float dot, float scale) { return dot * (scale * LOG2_E); }
#endif

// A head's running maximum and sum before its first row. Four lanes share the sum, and the first split has the sink.
DEVICE void start_softmax(float& row_max, float& row_sum, const void* sinks, int head) {
  row_max = -1e38f, row_sum = 0.f;
#ifdef SINK
  const SINK sink = __ldcg((const SINK*)sinks + head);
  if (blockIdx.y == 0) row_max = fmaxf(row_max, (sizeof(SINK) == 2 ? low_bf16(sink) : sink) * LOG2_E);
  if (row_max > -1e38f) row_sum = 0.25f;
#endif
}
