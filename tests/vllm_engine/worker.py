"""A vLLM worker that takes the first card whatever its rank."""

import os

from vllm.v1.worker.gpu_worker import Worker

from tests import one_card


class OnOneCard(Worker):
    def __init__(self, vllm_config, local_rank, rank, **rest):
        os.environ["NCCL_HOSTID"] += f"-{rank}"
        self.replays = one_card.count_replays()
        super().__init__(vllm_config, 0, rank, **rest)

    def count_replays(self):
        return len(self.replays)
