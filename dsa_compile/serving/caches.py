"""Allocate a model's paged caches in the layouts that its kernels read."""

import torch

from ..backends.targets import fp8_layouts, target_of
from ..formats.caches import CacheLayout
from ..formats.errors import DsaError
from ..model.checkpoints.build import require_memory
from ..model.families.deepseek.attention import LayerCache
from ..model.families.deepseek.config import Config
from ..model.families.deepseek.transformer import CausalLM
from ..ops.storage import PagedCache

PAGE_SIZE = 64  # the one size that every vendor's kernels accept
KV_CACHES = ("auto", "fp8", "auto+fp4_keys", "fp8+fp4_keys")


def layouts(config: Config, target: str, dtype: torch.dtype, kv_cache: str, page_size: int) -> tuple[CacheLayout, ...]:
    """The layouts of the latent cache and of the indexer's keys. On a GPU, 16-bit models keep those keys in FP8."""
    if kv_cache not in KV_CACHES:
        raise DsaError(f"unknown cache type {kv_cache!r}; known: {', '.join(KV_CACHES)}")
    if kv_cache != "auto" and dtype.itemsize > 2:
        raise DsaError(f"an FP8 cache needs a 16-bit model: nothing is quantized in {dtype}")
    latent, keys = fp8_layouts(target, page_size).at(config, page_size)
    if kv_cache.endswith("fp4_keys"):
        keys = keys._replace(kind="fp4_keys", fnuz=False)
    elif kv_cache == "auto" and (target == "cpu" or dtype.itemsize > 2):
        keys = keys.unquantized()
    chosen = latent if kv_cache.startswith("fp8") else latent.unquantized(), keys
    for layout in chosen:
        layout.check()
    return chosen


def _owns_indexer(model: CausalLM) -> list[bool]:
    config = model.config
    return [config.has_indexer(i) for i in range(config.num_hidden_layers)] + [config.is_sparse] * bool(model.mtp)


def cache_bytes(model: CausalLM, pages: int, target: str, kv_cache: str, page_size: int) -> int:
    latent, keys = (
        layout.row_size * (model.dtype.itemsize if layout.kind == "plain" else 1)
        for layout in layouts(model.config, target, model.dtype, kv_cache, page_size)
    )
    return pages * page_size * sum(latent + keys * owns for owns in _owns_indexer(model))


def allocate_caches(
    model: CausalLM, pages: int, *, kv_cache: str = "auto", page_size: int = PAGE_SIZE, target: str | None = None
) -> list[LayerCache]:
    """One cache for each layer, and a last one for the multi-token prediction layer if the model has it."""
    target = target or target_of(model.device)
    require_memory({"cache": cache_bytes(model, pages, target, kv_cache, page_size)}, model.device)
    latent, keys = layouts(model.config, target, model.dtype, kv_cache, page_size)
    return [
        LayerCache(
            PagedCache.allocate(latent, pages, model.dtype, model.device),
            PagedCache.allocate(keys, pages, model.dtype, model.device) if owns else None,
        )
        for owns in _owns_indexer(model)
    ]
