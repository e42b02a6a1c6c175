// Which rows a block multiplies, and by which expert. A tile is up to TILE picks of one expert.
//
// The build defines TILE, TOP_K, and SORTED: 1 if a kernel ahead has sorted the picks into tiles. Otherwise there are
// at most UNSORTED_PICKS, and each has a tile, which is empty unless the pick is the first of TILE of its expert.

constexpr int UNSORTED_PICKS = 128;

struct Routing {
  const i64* experts;    // [tokens, TOP_K]
  const float* weights;  // likewise. A pick of weight 0 is in no tile
  const int* tile_experts;  // if SORTED: [tiles]
  const int* tile_picks;    // if SORTED: [tiles, TILE], with -1 after a tile's last
  i64 tokens, expert_count;
  i64 shared_tiles;  // the shared expert's, which come first

  // A pick is token * TOP_K + choice. Those of the shared expert follow, one for each token.
  DEVICE int routed_picks() const { return (int)tokens * TOP_K; }
  DEVICE int token_of(int pick) const { return pick < routed_picks() ? pick / TOP_K : pick - routed_picks(); }

  // Or -1.
  DEVICE int expert_of(int pick) const {
    const int at = min(pick, routed_picks() - 1), expert = (int)__ldcg(experts + at);
    const bool live = __ldcg(weights + at) != 0.f && pick == at;
    return !live ? -1 : expert < 0 ? expert + (int)expert_count : expert;
  }
};

struct Tile {
  int expert, size, picks[TILE];

  // One whole warp calls this.
  DEVICE void find(const Routing& routing, int index, int lane) {
    const int routed_index = index - (int)routing.shared_tiles;
    if (routed_index < 0) take_tokens(routing, index * TILE, lane);
    else if (SORTED) read_sorted(routing, routed_index, lane);
    else search(routing, routed_index, lane);
  }

  DEVICE void take_tokens(const Routing& routing, int first, int lane) {
    for (int i = lane; i < TILE; i += 32) picks[i] = routing.routed_picks() + first + i;
    if (lane == 0) expert = 0, size = min(TILE, (int)routing.tokens - first);
  }

  DEVICE void read_sorted(const Routing& routing, int index, int lane) {
    const int own = __ldcg(routing.tile_experts + index);
    u32 found = 0;
#pragma unroll
    for (int first = 0; first < TILE; first += 32) {
      if (first + lane >= TILE) break;
      const int pick = __ldcg(routing.tile_picks + index * TILE + first + lane);
      picks[first + lane] = pick, found += pick >= 0;
    }
    found = __reduce_add_sync(~0u, found);
    if (lane == 0) expert = own, size = found;
  }

  DEVICE void search(const Routing& routing, int first, int lane) {
    const int own = routing.expert_of(first);
    int experts[UNSORTED_PICKS / 32], earlier = 0, found = 0;
#pragma unroll
    for (int i = 0; i < UNSORTED_PICKS / 32; i++) experts[i] = routing.expert_of(32 * i + lane);
#pragma unroll
    for (int i = 0; i < UNSORTED_PICKS / 32; i++) {
      const int pick = 32 * i + lane;
      const bool same = experts[i] == own, joins = same && pick >= first;
      const u32 joining = __ballot_sync(~0u, joins);
      const int place = found + __popc(joining & ((1u << lane) - 1));
      if (joins && place < TILE) picks[place] = pick;
      found += __popc(joining), earlier += __popc(__ballot_sync(~0u, same && pick < first));
    }
    if (lane == 0) expert = own, size = own < 0 || earlier % TILE ? 0 : min(found, TILE);
  }
};
