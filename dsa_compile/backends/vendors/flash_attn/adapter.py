"""FlashAttention 3, as vLLM bundles it, for the long runs of a dense prefill."""

import functools
import importlib
from typing import Any

from torch import Tensor

from ...kernels.attention import expanded
from ...kernels.attention.cuda_attention import dense_mla
from ...kernels.attention.runs import Runs
from ...targets import find_module

library: Any = importlib.import_module(str(find_module("flash_attn")))


def _causal(q: Tensor, keys: Tensor, values: Tensor, out: Tensor, runs: Runs, scale: float, nope: int) -> None:
    """Its mask ends at the last key, so a run's tokens see all that came before them. With no keys it writes zeros."""
    lengths = {
        "max_seqlen_q": len(q),
        "cu_seqlens_q": runs.tokens,
        "max_seqlen_k": len(keys),
        "cu_seqlens_k": runs.keys,
    }
    library.flash_attn_varlen_func(
        q, keys, values, **lengths, softmax_scale=scale, causal=True, out=out, num_splits=1, fa_version=3
    )


expanded_mla = functools.partial(expanded.expanded_mla, causal=_causal, absorbed=dense_mla)
