"""The passes, in the order in which they run. A pass is a function of a `Context`, and its name is the function's."""

from collections.abc import Callable

from .absorb import absorb
from .activation_quant import activation_quant
from .between import fuse_pointwise, plain_gemms
from .cache_write import cache_write
from .canonicalise import canonicalise
from .collectives import all_to_all, deal_indexer, fuse_all_reduce, gather_fp8
from .concat_gemms import concat_gemms
from .context import Context
from .dense import dense_mla, expand_prefill
from .epilogues import epilogues
from .fuse_attention import indexer_rope, physical_slots
from .fuse_norm import fuse_norm
from .lower import lower
from .overlap import overlap
from .quantize import quantize
from .quantize_heads import quantize_heads
from .quantize_weights import quantize_weights
from .raising import indexer, moe, rms_norm, rope, routing, shared_expert, sparse_mla
from .split_k import attention_combine, split_k
from .streams import small_matrices, stream_gates

STREAMS = (stream_gates, small_matrices)
RAISE = (canonicalise, *STREAMS, rms_norm, rope, routing, moe, sparse_mla, dense_mla, indexer, all_to_all)
REWRITE = (quantize_weights, shared_expert, quantize, concat_gemms, plain_gemms, cache_write)
ATTENTION = (absorb, quantize_heads, expand_prefill, indexer_rope, deal_indexer, physical_slots)
FUSE = (*ATTENTION, activation_quant, gather_fp8, fuse_all_reduce, fuse_norm, epilogues, fuse_pointwise)
SCHEDULE = (attention_combine, split_k, overlap, lower)  # edits to the launch plan
PASSES: tuple[Callable[[Context], None], ...] = (*RAISE, *REWRITE, *FUSE, *SCHEDULE)
# An extension may already have had one of these names. Ours then runs as `dsa.NAME`.
NEWER = {stream_gates, dense_mla, all_to_all, plain_gemms, expand_prefill, deal_indexer, fuse_all_reduce}
NEWER |= {epilogues, fuse_pointwise, small_matrices}
ESSENTIAL = ("activation_quant", "lower")  # kernels' contracts depend on these
