"""Allocate the caches that a model declares, in the layouts that its kernels read."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..backends.targets import fp8_layouts, target_of
from ..formats.caches import CacheLayout
from ..formats.errors import DsaError
from ..model import protocol
from ..model.caches import Compressed, Declaration, RequestState, Rows, Windowed, declared, leaves
from ..model.checkpoints.build import require_memory
from ..ops.batch import PAGED, Batch, PageTable
from ..ops.storage import PagedCache, StateCache

PAGE_SIZE = 64  # the one size that every vendor's kernels accept
KV_CACHES = ("auto", "fp8", "auto+fp4_keys", "fp8+fp4_keys")
PageCounts = int | Mapping[str, int]  # for every table alike, or by the table's name


def layout_of(declaration: Declaration, target: str, dtype: torch.dtype, kv_cache: str, page_size: int) -> CacheLayout:
    """On a GPU, 16-bit models keep an indexer's keys in FP8. A state is never quantized, and is a page by itself."""
    if kv_cache not in KV_CACHES:
        raise DsaError(f"unknown cache type {kv_cache!r}; known: {', '.join(KV_CACHES)}")
    if kv_cache != "auto" and dtype.itemsize > 2:
        raise DsaError(f"an FP8 cache needs a 16-bit model: nothing is quantized in {dtype}")
    if isinstance(declaration, RequestState):
        return CacheLayout("plain", declaration.width, 1)
    layout, fp8 = CacheLayout("plain", declaration.width, page_size), fp8_layouts(target, page_size)
    if declaration.holds == "index_keys":
        if kv_cache.endswith("fp4_keys"):
            layout = layout._replace(kind="fp4_keys")
        elif kv_cache != "auto" or (target != "cpu" and dtype.itemsize == 2):
            layout = layout._replace(kind=fp8.keys, fnuz=fp8.fnuz)
    elif kv_cache.startswith("fp8") and declaration.holds == "keys_as_values":
        layout = layout._replace(kind="fp8_scaled", tail=declaration.tail)
    elif kv_cache.startswith("fp8") and declaration.holds != "exact":
        kind = fp8.latent if declaration.holds == "latent" else "fp8_plain"
        layout = layout._replace(kind=kind, tail=declaration.tail * (kind == "fp8_latent"), fnuz=fp8.fnuz)
    layout.check()
    return layout


def _pages_of(declaration: Declaration, pages: PageCounts) -> int:
    if not isinstance(pages, Mapping):
        return pages
    if declaration.table not in pages:
        raise DsaError(f"pages has no count for the table {declaration.table!r}, only for {', '.join(pages)}")
    return pages[declaration.table]


def _dtype_of(declaration: Declaration, dtype: torch.dtype) -> torch.dtype:
    return declaration.dtype or dtype if isinstance(declaration, RequestState) else dtype


def cache_bytes(model: nn.Module, pages: PageCounts, target: str, kv_cache: str, page_size: int) -> int:
    total, dtype = 0, protocol.dtype_of(model)
    for declaration in leaves(declared(model)):
        layout = layout_of(declaration, target, dtype, kv_cache, page_size)
        itemsize = _dtype_of(declaration, dtype).itemsize if layout.kind == "plain" else 1
        total += _pages_of(declaration, pages) * layout.page_size * layout.row_size * itemsize
    return total


def allocate_caches(
    model: nn.Module,
    pages: PageCounts,
    *,
    kv_cache: str = "auto",
    page_size: int = PAGE_SIZE,
    target: str | None = None,
) -> list[Any]:
    """One entry for each module that declares a `cache`, in the shape of its declaration. The drafter's come last."""
    protocol.check(model)
    device, dtype = protocol.device_of(model), protocol.dtype_of(model)
    target = target or target_of(device)
    require_memory({"cache": cache_bytes(model, pages, target, kv_cache, page_size)}, device)

    def allocate(declaration: Declaration) -> PagedCache:
        layout = layout_of(declaration, target, dtype, kv_cache, page_size)
        data = PagedCache.allocate(layout, _pages_of(declaration, pages), _dtype_of(declaration, dtype), device).data
        if isinstance(declaration, RequestState):
            return StateCache(data, layout, table=declaration.table, shape=declaration.shape)
        window = declaration.window if isinstance(declaration, Windowed) else 0
        ratio = declaration.ratio if isinstance(declaration, Compressed) else 1
        return PagedCache(data, layout, table=declaration.table, window=window, ratio=ratio)

    return tree_map_only((Rows, RequestState), allocate, list(declared(model).values()))


def padding_batch(caches: Sequence[Any], size: int, requests: int = 1, pages: int = 1) -> tuple[Tensor, Batch]:
    """The tokens and the batch of a step that writes nothing, with block tables of `requests` by `pages`."""
    stored = leaves(caches)
    tokens, positions, owners = (torch.zeros(size, dtype=torch.int64, device=stored[0].data.device) for _ in range(3))
    tables = {
        name: PageTable(tokens - 1, tokens.new_zeros(requests, pages, dtype=torch.int32))
        for name in dict.fromkeys((PAGED, *(cache.table for cache in stored)))
    }
    return tokens, Batch.from_tables(positions, owners, tables)
