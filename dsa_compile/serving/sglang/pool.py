"""The model's caches as SGLang's pool. SGLang hands out the pages and shares them, and never looks inside one."""

from typing import Any, NoReturn

from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.mem_cache.memory_pool import KVCache
from sglang.srt.runtime_context import get_exec

from ...formats.errors import DsaError
from ..engine_model import EngineModel


class Pool(KVCache):
    def __init__(self, configurator: KVCacheConfigurator, size: int) -> None:
        """`size` counts tokens. Before them lies page 0, which SGLang gives to no request."""
        super().__init__(
            size,
            configurator.page_size,
            configurator.kv_cache_dtype,
            layer_num=1,
            device=configurator.device,
            enable_memory_saver=get_exec().features.enable_memory_saver,
        )
        self.plain: EngineModel = configurator.model.plain
        self.names = self.plain.cache_names(drafters=configurator.is_draft_worker)
        with self.memory_saver_adapter.region(GPU_MEMORY_TYPE_KV_CACHE):
            for name in self.names:
                stand_in = self.plain.caches[name].data
                self.plain.bind(name, stand_in.new_zeros(size // self.page_size + 1, *stand_in.shape[1:]))
        self._finalize_allocation_log(size)

    def get_kv_size_bytes(self) -> int:
        return sum(self.plain.caches[name].data.nbytes for name in self.names)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise DsaError("only the model reads and writes its caches, which are not in SGLang's layouts")

    get_key_buffer = get_value_buffer = get_kv_buffer = set_kv_buffer = _refuse


def bytes_per_token(_: Any, configurator: KVCacheConfigurator, *__: Any, **___: Any) -> int:
    """SGLang divides the free memory by this. It covers the drafter's pool too."""
    return sum(cache.data[0, 0].nbytes for cache in configurator.model.plain.caches.values())


def build_pool(configurator: KVCacheConfigurator, *, sizes: Any, **_: Any) -> Pool:
    return Pool(configurator, sizes.max_total_num_tokens)
