"""How the caches of several tables share vLLM's one pool of blocks.

vLLM lends each block to one table at a time. Its own placement would interleave caches whose pages differ in size, and
our kernels want a cache's pages side by side. So the pool is cut into regions, each with one block's worth of one cache
for every block. Caches of different tables take the same region if their blocks are alike.
"""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder, _bucket_layers
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, KVCacheLayerConfig, KVCacheTensor

from ...formats.fp8 import cdiv
from ...ops.storage import PagedCache, StateCache
from .metadata import Block

SCALES = (1, 2, 4, 8, 16, 32)  # pages to a block that are tried
TYPICAL_CONTEXT, TYPICAL_REQUESTS = 8192, 32


def _blocks(
    caches: Iterable[PagedCache], page_size: int, scale: int, window_scale: int, drafts: int
) -> dict[str, Block]:
    blocks = {}
    for cache in caches:
        if isinstance(cache, StateCache):
            blocks[cache.table] = Block(scale * page_size, pages=drafts + 1, holds_states=True)
        elif cache.window:
            blocks[cache.table] = Block(window_scale * page_size, window_scale)
        else:
            pages = max(1, scale // cache.ratio)
            blocks[cache.table] = Block(pages * page_size * cache.ratio, pages, cache.ratio)
    return blocks


def _regions(tables: Iterable[Iterable[Any]]) -> collections.Counter[Any]:
    """How many regions of each kind the pool needs: as many as the table that has the most caches of that kind."""
    regions: collections.Counter[Any] = collections.Counter()
    for kinds in tables:
        regions |= collections.Counter(kinds)
    return regions


def _pool_bytes(caches: Sequence[PagedCache], blocks: Mapping[str, Block], context: int, in_flight: int = 0) -> int:
    """What the typical count of requests needs, while steps are computing `in_flight` tokens."""
    sizes = ([c.data[0].nbytes * block.pages for c in caches if c.table == name] for name, block in blocks.items())
    held = {}
    for cache in caches:
        block, reach = blocks[cache.table], 2 if isinstance(cache, StateCache) else cache.window
        of_a_request = cdiv(min(reach, context), block.tokens) + 1 if reach else cdiv(context, block.tokens)
        held[cache.table] = TYPICAL_REQUESTS * of_a_request + (cdiv(in_flight, block.tokens) if reach else 0)
    return sum(_regions(sizes).elements()) * sum(held.values())


def choose_blocks(caches: Sequence[PagedCache], page_size: int, max_len: int, drafts: int) -> dict[str, Block]:
    """A block leaves the other tables' regions unused. Beside large states or windows, longer blocks waste less.

    They also make the prefix cache coarser, so a block grows only while that saves a quarter of the memory.
    A window keeps the blocks of two whole steps, so where it is a small part of a block, it takes longer ones too.
    """
    context = min(max_len, TYPICAL_CONTEXT)
    needs = {scale: _pool_bytes(caches, _blocks(caches, page_size, scale, 1, drafts), context) for scale in SCALES}
    best = SCALES[0]
    for scale in SCALES:
        if 4 * needs[scale] < 3 * needs[best]:
            best = scale
    choices = (
        _blocks(caches, page_size, best, window_scale, drafts) for window_scale in SCALES if window_scale <= best
    )
    return min(choices, key=lambda blocks: _pool_bytes(caches, blocks, context, in_flight=2 * context))


class Placement(DefaultKVCacheConfigBuilder):
    """One group for each kind of paging, however unlike their pages are."""

    def get_kv_cache_groups(
        self, vllm_config: VllmConfig, layer_configs: dict[str, KVCacheLayerConfig]
    ) -> list[KVCacheGroup]:
        return [KVCacheGroup.from_layers(layers) for layers in _bucket_layers(layer_configs)]

    def get_kv_cache_config_from_groups(
        self, vllm_config: VllmConfig, kv_cache_groups: list[KVCacheGroup], num_blocks: int
    ) -> KVCacheConfig:
        if len(kv_cache_groups) <= 1:
            return super().get_kv_cache_config_from_groups(vllm_config, kv_cache_groups, num_blocks)
        names: list[dict[Any, list[str]]] = [collections.defaultdict(list) for _ in kv_cache_groups]
        for of_kind, group in zip(names, kv_cache_groups):
            for name, spec in group.kv_cache_specs.items():
                # With one dtype and row width, what another table left in a page is still finite numbers.
                of_kind[spec.page_size_bytes, spec.dtype, spec.state_content_size_bytes].append(name)
        regions = _regions([kind for kind in of_kind for _ in of_kind[kind]] for of_kind in names)
        size = num_blocks * sum(page for page, *_ in regions.elements())
        tensors, start = [], 0
        for kind in sorted(regions, key=lambda kind: -math.gcd(kind[0], 256)):  # so that each starts well aligned
            page, region = kind[0], kind[0] * num_blocks
            for of_kind in names:
                for i, name in enumerate(of_kind.get(kind, ())):
                    tensors.append(KVCacheTensor(size, [name], region, page, offset=start + i * region))
            start += regions[kind] * region
        return KVCacheConfig(
            num_blocks=num_blocks,
            kv_cache_tensors=tensors,
            kv_cache_groups=kv_cache_groups,
            prefix_cache_retention_interval=vllm_config.cache_config.prefix_cache_retention_interval,
        )
