// The mbarriers of a pipeline, in which a loader fills stages of shared memory and warpgroups use them.
// It has SIZE stages. Both sides count the turns from zero. Include warpgroup.cuh first.

template <int SIZE>
struct Ring {
  Mbarrier filled[SIZE], freed[SIZE];

  // With how many threads arrive for each stage, on either side.
  DEVICE void init(int loaders, int users = 2 * WARPGROUP) {
    for (int stage = 0; stage < SIZE; stage++) mbarrier_init(filled[stage], loaders), mbarrier_init(freed[stage], users);
  }

  // Waits until the turn's stage is free, and returns the mbarrier that says when it is filled.
  DEVICE Mbarrier& claim(u32 turn) {
    if (turn >= SIZE) mbarrier_wait(freed[turn % SIZE], turn / SIZE - 1);
    return filled[turn % SIZE];
  }

  DEVICE void wait(u32 turn) { mbarrier_wait(filled[turn % SIZE], turn / SIZE); }
  DEVICE void release(u32 turn) { mbarrier_arrive(freed[turn % SIZE]); }
};
