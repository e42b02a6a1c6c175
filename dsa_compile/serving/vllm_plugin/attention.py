"""Have vLLM allocate and page our caches, and hand over each step's metadata untouched."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from ...ops.storage import PagedCache
from .adapter import Metadata


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any) -> Metadata:
        given = common_attn_metadata
        return Metadata(given.query_start_loc, given.block_table_tensor, given.slot_mapping, given.max_seq_len)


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
    """What vLLM takes for an attention layer: one cache, whose tensor goes to `bind`."""

    def __init__(self, like: PagedCache, bind: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.kv_cache, self.bind = torch.empty(0), bind
        self.spec = MLAAttentionSpec(
            block_size=like.layout.page_size,
            num_kv_heads=1,
            max_tp_shards=1,  # every rank holds the same rows
            head_size=like.layout.row_size,
            dtype=like.data.dtype,
        )

    def get_attn_backend(self) -> type[Backend]:
        return Backend

    def get_kv_cache_spec(self, vllm_config: Any) -> MLAAttentionSpec:
        """vLLM 0.32 asks this."""
        return self.spec

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        """vLLM 0.35 asks this."""
        return FullAttentionManager.layer_config(self.spec)

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = kv_cache
        self.bind(kv_cache)
