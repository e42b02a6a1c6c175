"""Have vLLM allocate and page our caches, and hand over each step's metadata untouched."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MLAAttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from ...formats.errors import DsaError
from ...model.caches import declared
from ...ops.batch import Batch
from ..engine_model import EngineModel, by_name, is_same_on_all_ranks
from . import NAME
from .metadata import Block, Metadata, translate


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

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        """`VLLM_BATCH_INVARIANT` turns on the backend's option `batch_invariant`."""
        return True


class Cache(nn.Module, AttentionLayerBase):
    """What vLLM takes for an attention layer: one of the model's caches."""

    def __init__(self, plain: EngineModel, name: str, blocks: Mapping[str, Block], is_replicated: bool) -> None:
        super().__init__()
        self.kv_cache, self.plain, self.name, self.blocks = torch.empty(0), plain, name, blocks
        like = plain.caches[name]
        self.block = block = blocks[like.table]
        self.spec = MLAAttentionSpec(
            block_size=block.tokens,
            tokens_per_state=block.tokens if block.holds_states else block.ratio,
            num_kv_heads=1,
            max_tp_shards=1 if is_replicated else None,
            head_size=like.layout.row_size * (block.pages if block.holds_states else 1),
            dtype=like.data.dtype,
        )

    def get_attn_backend(self) -> type[Backend]:
        return Backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        if self.block.holds_states:
            # A step needs the block of the token before it. It reads all its states before it writes any.
            return SlidingWindowManager.layer_config(self.spec, sliding_window=2, same_step_hits=False)
        if window := self.plain.caches[self.name].window:
            return SlidingWindowManager.layer_config(self.spec, sliding_window=window)
        return FullAttentionManager.layer_config(self.spec)

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        if kv_cache.shape[2] != self.spec.num_states:  # vLLM has cut the blocks, and its block table with them
            raise DsaError(f"the drafter's attention needs shorter pages: start with --block-size {kv_cache.shape[2]}")
        self.kv_cache = kv_cache
        self.plain.bind(self.name, kv_cache)


def any_cache_of(config: VllmConfig) -> Cache:
    """vLLM loads a drafter with no word of the main model, which the drafter finds through its caches."""
    return next(
        layer for layer in config.compilation_config.static_forward_context.values() if isinstance(layer, Cache)
    )


class Tables:
    """The caches of the model, or those of its drafter, once vLLM has been told of them."""

    def __init__(self, config: VllmConfig, plain: EngineModel, blocks: Mapping[str, Block], *, drafters: bool) -> None:
        declarations = by_name(plain.model, list(declared(plain.model).values()))
        self.blocks, self.speakers = blocks, dict[str, str]()  # one cache speaks for all others on its table
        for name in plain.cache_names(drafters=drafters):
            table, known_as = declarations[name].table, f"{NAME}.{name}"
            cache = Cache(plain, name, blocks, is_same_on_all_ranks(declarations[name]))
            config.compilation_config.static_forward_context[known_as] = cache
            self.speakers.setdefault(table, known_as)

    def step(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Batch | None]:
        """The tokens and the batch of the step that vLLM is running. It has no batch while vLLM measures memory."""
        context = get_forward_context()
        if context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE:  # it may fall back to them for a drafter's sake
            raise DsaError(f"the {NAME} plugin does not support piecewise CUDA graphs: set another cudagraph_mode")
        if not context.attn_metadata:
            return tokens, None
        by_table = {table: context.attn_metadata[name] for table, name in self.speakers.items()}
        return translate(tokens, positions, by_table, self.blocks)
