// A cached row of RANK + TAIL columns, in bf16 or, if FP8 is 1, in the fp8_latent layout. RANK is a multiple of 128, up
// to 512. TAIL is 64, or 0 in a model with no RoPE. In shared memory every row is laid out as one of rank 512 is.

constexpr int GROUPS = RANK / 128;
constexpr int ROW_BYTES = (FP8 ? RANK + 4 * GROUPS : 2 * RANK) + 2 * TAIL;
constexpr int WORD = ROW_BYTES % 16 == 0 ? 16 : ROW_BYTES % 8 == 0 ? 8 : 4;

// A warp fetches COUNT rows, of which lane l has slot l % COUNT, and skips those of slot -1. The mbarrier's phase ends
// when all have arrived. TMA takes only rows that need no gaps; the others may not even start on 16 bytes.
template <int COUNT, int PITCH>
DEVICE void fetch_rows(uint4 (*rows)[PITCH], const u8* cache, int slot, int wanted, Mbarrier& mbarrier, int lane) {
  if (RANK < 512) {
#pragma unroll
    for (int row = 0; row < COUNT; row++) {
      const int own = __shfl_sync(~0u, slot, row);
#pragma unroll
      for (int first = 0; first < ROW_BYTES; first += 32 * WORD) {
        const int at = first + lane * WORD;
        const int gap = at >= ROW_BYTES - 2 * TAIL ? (FP8 ? 656 : 1152) - ROW_BYTES : FP8 && at >= RANK ? 512 - RANK : 0;
        if (own >= 0 && at < ROW_BYTES) cp_async_word<WORD>((u8*)rows[row] + at + gap, cache + (i64)own * ROW_BYTES + at);
      }
    }
    cp_async_mbarrier_arrive(mbarrier);
    __syncwarp();
  }
  if (lane == 0) mbarrier_expect_tx(mbarrier, RANK < 512 ? 0 : wanted * ROW_BYTES);
  __syncwarp();
  if (RANK == 512 && lane < COUNT && slot >= 0) tma_load(rows[lane], cache + (i64)slot * ROW_BYTES, ROW_BYTES, mbarrier);
}
