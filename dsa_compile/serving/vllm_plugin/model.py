"""The model class that vLLM loads."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.utils.torch_utils import set_default_torch_dtype, set_torch_threads_for_runtime

from ...backends.targets import default_device
from ...formats.errors import DsaError
from ...model.ranks import Ranks
from ...model.sharding import shard
from ...model.source import Source
from ..arrange import arrange_weights
from . import NAME
from .adapter import Adapter
from .attention import Cache
from .loader import folder_of
from .settings import kv_cache_of, options_of

logger = init_logger(f"vllm.plugins.{NAME}")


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


class DsaForCausalLM(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.vllm_config = vllm_config
        self.source = Source.open(Path(folder_of(vllm_config.model_config, vllm_config.load_config)).absolute())
        mode, group = "expert" if vllm_config.parallel_config.enable_expert_parallel else "tensor", get_tp_group()
        ranks = VllmRanks(group.rank_in_group, group.world_size)
        self.model = shard(self.source.plan(vllm_config.model_config.dtype), mode, ranks)
        self.caches = nn.ModuleList()

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        raise DsaError(f"the {NAME} plugin does not support replacing weights")

    def load(self) -> None:
        """Read this rank's share, compile it, and tell vLLM which caches it needs."""
        config = self.vllm_config
        sizes = config.cache_config.block_size, config.model_config.max_model_len
        # Dynamo guards the default dtype and the number of threads, so both must be as they will be during steps.
        with set_default_torch_dtype(torch.float32):
            if self.source.load(self.model, default_device()).device.type == "cuda":
                set_torch_threads_for_runtime()
            arrange_weights(self.model, options_of(config))
            self.adapter = Adapter(self.model, kv_cache_of(config), *sizes, options_of(config))
            logger.info("Compiling %s with the dsa backend", self.source.name)
            with torch.inference_mode():
                self.adapter.warm_up()
        for i, pair in enumerate(self.adapter.runner.caches):
            for field, cache in pair._asdict().items():
                if cache:
                    self.caches.append(Cache(cache, functools.partial(self.adapter.bind, i, field)))
                    config.compilation_config.static_forward_context[f"layers.{i}.{field}"] = self.caches[-1]

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.model.embed_tokens(input_ids)

    def forward(self, input_ids: Tensor, positions: Tensor, **_: Any) -> Tensor:
        by_cache = get_forward_context().attn_metadata  # all our caches share one block table
        return self.adapter.hidden(input_ids, positions, by_cache["layers.0.latent"] if by_cache else None)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.model.logits(hidden_states)
