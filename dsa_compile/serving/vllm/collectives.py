"""The model's collectives, on vLLM's groups and communicators."""

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import GroupCoordinator, get_dp_group, get_tp_group

from ...model.ranks import Ranks
from ...model.sharding import shard


@torch.library.custom_op("dsa_vllm::all_reduce", mutates_args=())
def all_reduce(x: Tensor, reduce_op: str, group_name: str) -> Tensor:
    """It has the arguments of torch's own, by which the passes know it."""
    return get_tp_group().all_reduce(x if x.is_cuda else x.clone())  # on a CPU, vLLM sums in place


all_reduce.register_fake(lambda x, *_: torch.empty_like(x))


class VllmRanks(Ranks):
    """vLLM's own collectives, which it has tuned for small messages and prepares for its CUDA graphs."""

    def sum(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else all_reduce(x, "sum", self.group)

    def gather(self, x: Tensor) -> Tensor:
        return get_tp_group().all_gather(x, 0)


def ranks_of(group: GroupCoordinator) -> Ranks:
    return Ranks(group.rank_in_group, group.world_size, group.device_group.group_name)


def shard_as_configured(model: nn.Module, config: VllmConfig) -> None:
    """With data parallelism the experts are dealt out over its ranks, and tensor parallelism cuts each one."""
    peers = ranks_of(get_dp_group())
    whole = config.parallel_config.enable_expert_parallel and peers.size == 1
    shard(model, "expert" if whole else "tensor", VllmRanks(*ranks_of(get_tp_group())))
    shard(model, "data", peers)
