"""FlashAttention 3 as vLLM bundles it."""

import itertools
from types import SimpleNamespace

import torch

from . import BF16, I32, expect

TILE = 128


def flash_attn_varlen_func(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, *, softmax_scale=None, causal=False,
    out=None, num_splits=0, fa_version=2,
):  # fmt: skip
    (tokens, heads, _), bounds = q.shape, len(cu_seqlens_q)
    assert fa_version == 3 and causal and all(t.stride(2) == 1 and t.stride(0) % 8 == 0 for t in (q, k, v, out))
    for tensor, rows, width in ((q, tokens, 192), (k, len(k), 192), (v, len(k), 128), (out, tokens, 128)):
        expect(tensor, BF16, rows, heads, width, contiguous=False)
    spans = (itertools.pairwise(expect(t, I32, bounds).tolist()) for t in (cu_seqlens_q, cu_seqlens_k))
    for (start, end), (first, last) in zip(*spans):
        assert 0 <= end - start <= max_seqlen_q and 0 <= last - first <= max_seqlen_k
        loaded = slice(first, last + -(last - first) % TILE)  # whole tiles, whose masked values are multiplied by 0
        scores = torch.einsum("thc,khc->htk", q[start:end].float(), k[loaded].float()) * softmax_scale
        future = torch.arange(scores.shape[2]) > torch.arange(last - first - (end - start), last - first)[:, None]
        out[start:end] = torch.einsum(
            "htk,khv->thv", scores.masked_fill(future, -torch.inf).softmax(-1), v[loaded].float()
        )
    return out


def modules():
    return {"flash_attn": SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func)}
