"""The model's collectives, on SGLang's group and communicators."""

import torch
from sglang.srt.runtime_context import get_parallel
from torch import Tensor, nn

from ...model.ranks import Ranks
from ...model.sharding import shard


@torch.library.custom_op("dsa_sglang::all_reduce", mutates_args=())
def all_reduce(x: Tensor, reduce_op: str, group_name: str) -> Tensor:
    """It has the arguments of torch's own, by which the passes know it."""
    return get_parallel().tp_group.all_reduce(x.clone())  # some of SGLang's communicators sum in place


all_reduce.register_fake(lambda x, *_: torch.empty_like(x))


class SglangRanks(Ranks):
    """SGLang's own collectives, which it has tuned for small messages and prepares for its CUDA graphs."""

    def sum(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else all_reduce(x, "sum", self.group)

    def gather(self, x: Tensor) -> Tensor:
        return get_parallel().tp_group.all_gather(x.contiguous(), 0)


def shard_as_configured(model: nn.Module, *, whole_experts: bool) -> None:
    group = get_parallel().tp_group
    ranks = SglangRanks(group.rank_in_group, group.world_size, group.device_group.group_name)
    shard(model, "expert" if whole_experts else "tensor", ranks)
