// Merges attention's splits one after the other. Every product and sum is written out, so each kernel that does it this
// way gets the same bits. A split with no rows changes nothing.

struct Merger {
  float highest = -1e38f, weight = 0.f, earlier = 0.f, latest = 0.f;

  // `log` is log2 of the next split's softmax sum.
  DEVICE void next(float log) {
    const float higher = fmaxf(highest, log);
    earlier = power_of_two(highest - higher), latest = power_of_two(log - higher);
    highest = higher, weight = fmaf(weight, earlier, latest);
  }

  // Two of that split's values, in bf16.
  DEVICE void add(float& first, float& second, u32 pair) const {
    first = fmaf(first, earlier, low_bf16(pair) * latest);
    second = fmaf(second, earlier, high_bf16(pair) * latest);
  }

  DEVICE float inverse() const { return __fdividef(1.f, fmaxf(weight, 1e-30f)); }
};

// 1 or 4 WORDS of one head's result, from its COUNT stored splits of RANK values.
template <int COUNT, int WORDS>
DEVICE void merge_segments(u32* out, const u16* parts, const float* logs) {
  constexpr int AT_ONCE = WORDS == 1 || COUNT % 8 ? COUNT : 8;
  Merger merger;
  float totals[WORDS][2] = {};
#pragma unroll 1
  for (int first = 0; first < COUNT; first += AT_ONCE) {
    uint4 values[AT_ONCE];
    float own_logs[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const u16* part = parts + (first + i) * RANK;
      values[i] = WORDS == 1 ? make_uint4(__ldcg((const u32*)part), 0, 0, 0) : __ldcg((const uint4*)part);
      own_logs[i] = __ldcg(logs + first + i);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      merger.next(own_logs[i]);
#pragma unroll
      for (int j = 0; j < WORDS; j++) merger.add(totals[j][0], totals[j][1], word(values[i], j));
    }
  }
#pragma unroll
  for (int j = 0; j < WORDS; j++) out[j] = to_bf16(totals[j][0] * merger.inverse(), totals[j][1] * merger.inverse());
}
