"""The model's caches as SGLang's pool. SGLang hands out the pages and shares them, and never looks inside one."""

from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.mem_cache.memory_pool import KVCache

from ...formats.errors import DsaError
from ..engine_model import EngineModel


class Pool(KVCache):
    def __init__(self, plain: EngineModel, size: int, page_size: int, dtype: torch.dtype, device: str) -> None:
        """`size` counts tokens. Before them lies page 0, which SGLang gives to no request."""
        super().__init__(size, page_size, dtype, layer_num=1, device=device, enable_memory_saver=False)
        self.plain, pages = plain, size // page_size + 1
        for name, cache in list(plain.caches.items()):
            plain.bind(name, cache.data.new_zeros(pages, *cache.data.shape[1:]))
        self._finalize_allocation_log(size)

    def get_kv_size_bytes(self) -> int:
        return sum(cache.data.nbytes for cache in self.plain.caches.values())

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise DsaError("only the model reads and writes its caches, which are not in SGLang's layouts")

    get_key_buffer = get_value_buffer = get_kv_buffer = set_kv_buffer = _refuse


def bytes_per_token(_: Any, configurator: KVCacheConfigurator, *__: Any, **___: Any) -> int:
    """SGLang divides the free memory by this."""
    return sum(cache.data[0, 0].nbytes for cache in configurator.model.plain.caches.values())


def build_pool(configurator: KVCacheConfigurator, *, sizes: Any, **_: Any) -> Pool:
    plain, size = configurator.model.plain, sizes.max_total_num_tokens
    return Pool(plain, size, configurator.page_size, configurator.kv_cache_dtype, configurator.device)
