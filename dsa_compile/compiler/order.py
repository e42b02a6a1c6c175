"""The passes, in the order in which they run, and the rewrites that each applies.

A rewrite is a function of a `PassContext`. The options and the report know it by the function's name.
"""

from collections.abc import Callable, Collection

from ..passes import cache_rows, raising
from ..passes.absorb import absorb
from ..passes.activation_quant import activation_quant
from ..passes.block_indexer import block_indexer
from ..passes.cache_write import cache_write
from ..passes.canonicalise import canonicalise
from ..passes.collectives import all_to_all, deal_indexer, fuse_all_reduce, gather_fp8
from ..passes.concat_gemms import concat_gemms
from ..passes.context import PassContext
from ..passes.delta_layer import delta_layer
from ..passes.dense_attention import dense_mla, expand_prefill
from ..passes.epilogues import epilogues
from ..passes.fuse_all_to_all import fuse_all_to_all
from ..passes.fuse_indexer import indexer_rope, physical_slots
from ..passes.fuse_rows import fuse_into_kernels, fuse_norm, fuse_pointwise
from ..passes.plain_gemms import plain_gemms
from ..passes.quantize import quantize
from ..passes.quantize_heads import quantize_heads
from ..passes.quantize_weights import quantize_weights
from ..passes.recurrences import recurrences
from ..passes.streams import small_matrices, stream_gates
from ..schedule.gate_readers import gate_readers
from ..schedule.invariance import same_bits
from ..schedule.lower import lower
from ..schedule.overlap import overlap
from ..schedule.pooling import overlap_pooling
from ..schedule.preload import preload_weights
from ..schedule.split_k import attention_combine, split_k
from ..schedule.unread import skip_unread

Rewrite = Callable[[PassContext], None]

PASSES: dict[str, tuple[Rewrite, ...]] = {
    "canonicalise": (canonicalise,),
    "raise_ops": (
        stream_gates,
        small_matrices,
        recurrences,
        raising.rms_norm,
        raising.rope,
        raising.routing,
        raising.moe,
        cache_rows.joint_attention,
        cache_rows.softmax_pool,
        raising.sparse_mla,
        dense_mla,
        raising.grouped_attention,
        raising.indexer,
        block_indexer,
        raising.top_k,
        all_to_all,
    ),
    "fuse_gemms": (quantize_weights, raising.shared_expert, quantize, delta_layer, concat_gemms, plain_gemms),
    "fuse_attention": (
        cache_write,
        absorb,
        cache_rows.around_attention,
        quantize_heads,
        expand_prefill,
        indexer_rope,
        deal_indexer,
        physical_slots,
    ),
    "activation_quant": (activation_quant,),
    "fuse_collectives": (gather_fp8, fuse_all_to_all, fuse_all_reduce),
    "epilogues": (epilogues, cache_rows.quantize_attention),
    "fuse_rows": (fuse_into_kernels, cache_rows.pool_stored_rows, fuse_norm, fuse_pointwise),
    "schedule": (
        attention_combine,
        split_k,
        gate_readers,
        overlap,
        overlap_pooling,
        same_bits,
        preload_weights,
        skip_unread,
    ),
    "lower": (lower,),
}
REWRITES: dict[str, Rewrite] = {rewrite.__name__: rewrite for rewrites in PASSES.values() for rewrite in rewrites}
PASS_OF: dict[str, str] = {rewrite.__name__: name for name, rewrites in PASSES.items() for rewrite in rewrites}
ESSENTIAL = ("activation_quant", "lower")  # kernels' contracts depend on these


def rewrites_named(name: str, known: Collection[str]) -> list[str]:
    """What a name in the options stands for: one of the `known` rewrites, or else all those of a pass."""
    return [name] if name in known else [rewrite.__name__ for rewrite in PASSES[name]]
