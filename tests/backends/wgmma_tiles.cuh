// wgmma on a tile of tokens, on a CPU.

#include "warpgroup.cuh"

template <int PENDING>
void wgmma_wait() {
  float unread[1];
  wgmma_wait<PENDING>(unread);
}

template <int SUMS>
void wgmma_rs_lines(float (&c)[SUMS], const uint4& a, u32 b) {
  std::array<uint4, 4> quad;  // the lanes that hold this one's two rows
  for (auto [of, t] = std::pair(exchange(a), 0); t < 4; t++) quad[t] = of(lane_id() / 4 * 4 + t);
  products[threadIdx.x].back().push_back([=, &c] {
    for (int i = 0; i < SUMS; i++)
      for (int k = 0; k < 16; k++) {
        const u32 pair = word(quad[k % 8 / 2], i % 4 / 2 + k / 8 * 2);
        c[i] += (k % 2 ? high_bf16(pair) : low_bf16(pair)) * operand(b, column_of(i), k);
      }
  });
}
