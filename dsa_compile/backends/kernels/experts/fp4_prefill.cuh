// What the two kernels share that run narrow 4-bit experts on many tokens.
//
// A tile is up to TILE picks of one expert. They are wgmma's N side, rounded up to 16s, and each such width has its own
// main loop. The M side is 64 weight rows for each of WARPGROUPS, unpacked in registers.
//
// Columns go in groups of 32, which are 16 bytes of a weight's row. Lane t of four unpacks word t. So a group's activations
// are permuted: place 8p + g holds column 4g + p. They lie in swizzled panels of TILE lines, as warpgroup.cuh describes
// them, and so do the hidden rows in global memory.
//
// The build also defines FORMAT, WIDTH and INNER (the model's and an expert's widths) and SHARED_BYTES.

#include "common.cuh"
#include "fp4.cuh"
#include "fp4_matrix.cuh"
#include "wgmma_tiles.cuh"

constexpr int MULTIPLIERS = WARPGROUPS * WARPGROUP;  // threads
constexpr int INNER_GROUPS = INNER / 32, HIDDEN_PANELS = (INNER_GROUPS + 1) / 2;
constexpr int GROUP_SCALE_BYTES = SCALE_BYTES / 4;

using Panel = uint4[TILE][8];

// The fields of `Groups` in routing.py.
struct Tiles {
  const int *picks, *experts, *ends;
  i64 count;

  // -1 past the last tile.
  DEVICE int expert(int tile) const { return tile < count ? __ldcg(experts + tile) : -1; }
  DEVICE int size(int tile, int expert) const { return min(TILE, __ldcg(ends + expert) - tile * TILE); }
};

// Adds one group's products, from a lane's word and scales of rows g and g + 8. `inputs` is the descriptor of the panel of
// group 0. On return, only this group's wgmma may still be running.
// Of each 8 lines, a lane's sums are 2t and 2t + 1 with row g, and then with row g + 8.
template <int SUMS>
DEVICE void multiply_group(float (&sums)[SUMS], u32 upper_codes, u32 lower_codes, const u8* upper_scales, const u8* lower_scales, u32 inputs, int group) {
  const int t = threadIdx.x % 4;
  const uint4 upper = unpack(upper_codes, load_scales(upper_scales), t), lower = unpack(lower_codes, load_scales(lower_scales), t);
  uint4 a[2] = {make_uint4(upper.x, lower.x, upper.y, lower.y), make_uint4(upper.z, lower.z, upper.w, lower.w)};
  pin(a[0]), pin(a[1]);
  wgmma_fence();
#pragma unroll
  for (int half = 0; half < 2; half++) wgmma_rs_lines(sums, a[half], inputs + group / 2 * TILE * 8 + group % 2 * 4 + 2 * half);
  wgmma_commit();
  wgmma_wait<1>();
}
