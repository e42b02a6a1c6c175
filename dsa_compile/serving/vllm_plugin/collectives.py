"""The model's collectives, on vLLM's communicators."""

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from ...model.ranks import Ranks


@torch.library.custom_op("dsa_vllm::all_reduce", mutates_args=())
def all_reduce(x: Tensor) -> Tensor:
    return get_tp_group().all_reduce(x if x.is_cuda else x.clone())  # on a CPU, vLLM sums in place


all_reduce.register_fake(lambda x: torch.empty_like(x))


class VllmRanks(Ranks):
    """vLLM's own collectives, which it has tuned for small messages and prepares for its CUDA graphs."""

    def sum(self, x: Tensor) -> Tensor:
        return all_reduce(x)

    def gather(self, x: Tensor) -> Tensor:
        return get_tp_group().all_gather(x, 0)
