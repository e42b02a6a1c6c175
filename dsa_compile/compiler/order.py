"""The passes, in the order in which they run. A pass is a function of a `Context`, and its name is the function's."""

from collections.abc import Callable

from ..passes.absorb import absorb
from ..passes.activation_quant import activation_quant
from ..passes.cache_write import cache_write
from ..passes.canonicalise import canonicalise
from ..passes.collectives import all_to_all, deal_indexer, fuse_all_reduce, gather_fp8
from ..passes.concat_gemms import concat_gemms
from ..passes.context import Context
from ..passes.dense import dense_mla, expand_prefill
from ..passes.epilogues import epilogues
from ..passes.fuse_all_to_all import fuse_all_to_all
from ..passes.fuse_attention import indexer_rope, physical_slots
from ..passes.fuse_norm import fuse_norm
from ..passes.quantize import quantize
from ..passes.quantize_heads import quantize_heads
from ..passes.quantize_weights import quantize_weights
from ..passes.raising import grouped_attention, indexer, moe, rms_norm, rope, routing, shared_expert, sparse_mla, top_k
from ..passes.row_regions import fuse_pointwise, plain_gemms
from ..passes.streams import small_matrices, stream_gates
from ..schedule.lower import lower
from ..schedule.overlap import overlap
from ..schedule.split_k import attention_combine, split_k

STREAMS = (stream_gates, small_matrices)
SOFTMAX = (sparse_mla, dense_mla, grouped_attention)
RAISE = (canonicalise, *STREAMS, rms_norm, rope, routing, moe, *SOFTMAX, indexer, top_k, all_to_all)
REWRITE = (quantize_weights, shared_expert, quantize, concat_gemms, plain_gemms, cache_write)
ATTENTION = (absorb, quantize_heads, expand_prefill, indexer_rope, deal_indexer, physical_slots)
COLLECTIVES = (gather_fp8, fuse_all_to_all, fuse_all_reduce)
FUSE = (*ATTENTION, activation_quant, *COLLECTIVES, fuse_norm, epilogues, fuse_pointwise)
SCHEDULE = (attention_combine, split_k, overlap, lower)  # edits to the launch plan
PASSES: tuple[Callable[[Context], None], ...] = (*RAISE, *REWRITE, *FUSE, *SCHEDULE)
# An extension may already have had one of these names. Ours then runs as `dsa.NAME`.
NEWER = {stream_gates, dense_mla, all_to_all, plain_gemms, expand_prefill, deal_indexer, fuse_all_reduce}
NEWER |= {epilogues, fuse_pointwise, small_matrices, grouped_attention, top_k, fuse_all_to_all}
ESSENTIAL = ("activation_quant", "lower")  # kernels' contracts depend on these
