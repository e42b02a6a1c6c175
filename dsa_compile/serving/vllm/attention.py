"""Have vLLM allocate and page our caches, and hand over each step's metadata untouched."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MLAAttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from .adapter import Adapter
from .metadata import Metadata


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True  # lets vLLM capture all draft steps after the first in one graph

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any) -> Metadata:
        given = common_attn_metadata
        return Metadata(
            given.query_start_loc, given.seq_lens, given.block_table_tensor, given.slot_mapping, given.max_seq_len
        )

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """It holds only views of the buffers that vLLM has just updated."""


class Backend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "DSA_COMPILE"

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Those in which a layer's pages lie side by side."""
        return KVCacheLayout.LBNHC, KVCacheLayout.LBHNC


class Cache(nn.Module, AttentionLayerBase):
    """What vLLM takes for an attention layer: the `latent` or the `keys` cache of one of the adapter's layers."""

    def __init__(self, adapter: Adapter, layer: int, field: str) -> None:
        super().__init__()
        self.kv_cache, self.adapter, self.layer, self.field = torch.empty(0), adapter, layer, field
        self.name, like = f"layers.{layer}.{field}", getattr(adapter.runner.caches[layer], field)
        self.spec = MLAAttentionSpec(
            block_size=like.layout.page_size,
            num_kv_heads=1,
            max_tp_shards=1,  # every rank holds the same rows
            head_size=like.layout.row_size,
            dtype=like.data.dtype,
        )

    def get_attn_backend(self) -> type[Backend]:
        return Backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        return FullAttentionManager.layer_config(self.spec)

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = kv_cache
        self.adapter.bind(self.layer, self.field, kv_cache)

    def metadata(self) -> Metadata | None:
        """This step's. All our caches share one block table, so one of them speaks for the others."""
        by_cache = get_forward_context().attn_metadata
        return by_cache[self.name] if by_cache else None


def declare_caches(config: VllmConfig, adapter: Adapter, layers: Iterable[int]) -> list[Cache]:
    """Tell vLLM which caches these layers need."""
    held = ((i, field) for i in layers for field, cache in adapter.runner.caches[i]._asdict().items() if cache)
    caches = [Cache(adapter, i, field) for i, field in held]
    config.compilation_config.static_forward_context.update({cache.name: cache for cache in caches})
    return caches
