"""AITER's GEMMs, experts, indexer scores and sparse attention. Its arguments change places, so all go by keyword."""

import importlib
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....formats.caches import Pages
from ....formats.fp8 import FNUZ, Activations, cdiv, halved_to_fnuz, saturate
from ....formats.weights import Weight
from ....ops.attention import Selected
from ....ops.experts import Mlp, live_picks
from ....ops.formula import SWIGLU, Formula
from ....ops.indexer import Context, Queries, Select
from ....ops.linear import Projection
from ...kernels.indexer.scores import in_chunks
from ...kernels.staging.indexer_inputs import quantized_queries

library: Any = importlib.import_module("aiter")
FP8 = library.dtypes.fp8
GAIN = 2 if FP8 == FNUZ else 1  # on gfx942 a byte is worth half of what it is in e4m3fn
FP8_BATCHED = "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant"
ALL_EXPERTS = 256  # every published model has this many, so a smaller stack is taken for one rank's share


def _function(module: str, name: str | None = None) -> Any:
    return getattr(importlib.import_module(f"aiter.{module}"), name or module.rpartition(".")[2])


def _native(codes: Tensor) -> Tensor:
    return halved_to_fnuz(codes) if FP8 == FNUZ else codes


def quantized_linear(x: Tensor | Activations, weight: Weight, bias: None) -> Tensor:
    assert weight.scale is not None
    if isinstance(x, Activations):
        scales = x.scales.T[: len(x.codes)].contiguous()
        return library.gemm_a8w8_blockscale(
            XQ=_native(x.codes),
            WQ=weight.data.view(FP8),
            x_scale=scales if GAIN == 1 else scales * GAIN**2,
            w_scale=weight.scale.contiguous(),
            dtype=x.dtype,
        )
    codes, scales = _function("ops.triton.quant", "dynamic_mxfp4_quant")(x=x.contiguous())
    gemm = _function("ops.triton.gemm.basic.gemm_afp4wfp4")
    return gemm(x=codes, w=weight.data, x_scales=scales, w_scales=weight.scale.contiguous(), dtype=x.dtype)


def project_values(latent: Tensor, projection: Projection) -> Tensor:
    weight, heads, _, size = projection.rows
    assert weight.scale is not None
    x, data = latent.transpose(0, 1), weight.data.unflatten(0, (heads, size))
    out = latent.new_empty((len(latent), heads, size))
    if weight.format == "mxfp4":
        gemm, scales = _function("ops.triton.gemm.batched.batched_gemm_a16wfp4"), weight.scale.view(heads, size, -1)
        gemm(x=x, w=data, w_scales=scales, dtype=x.dtype, y=out, transpose_bm=True)
    else:
        gemm, scale = _function(f"ops.triton.gemm.batched.{FP8_BATCHED}"), weight.scale.view(()) * GAIN
        gemm(X=x, WQ=data.view(FP8), w_scale=scale, dtype=x.dtype, YQ=out, transpose_bm=True)
    return out.flatten(1)


def _shuffled(weight: Weight) -> tuple[Tensor, Tensor]:
    assert weight.scale is not None
    if weight.base == "mxfp4":
        data, scale = weight.data.view(library.dtypes.fp4x2), weight.scale.view(library.dtypes.fp8_e8m0)
    else:
        data, scale = weight.data.view(FP8), weight.scale if GAIN == 1 else weight.scale * GAIN
    data.is_shuffled = True  # type: ignore[attr-defined]
    return data, scale.contiguous()


def _routing(experts: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Ids, weights and `expert_mask`. Both forms are right for any stack, so `ALL_EXPERTS` decides only the speed.

    A mask puts AITER on its expert-parallel path, which skips the picks of weight 0, and those are most of a rank's.
    But some of the kernels tuned for whole stacks raise at a mask, and some ignore it and would read expert `count`.
    """
    ids, weights, k = live_picks(experts, weights, count), weights.float().contiguous(), experts.shape[1]
    if count < max(ALL_EXPERTS, k):  # that path looks up its kernel as if the last pick were of a masked expert
        return F.pad(ids, (0, 1), value=count), F.pad(weights, (0, 1)), F.pad(ids.new_ones(count), (0, 1))
    # Each pick of weight 0 needs an expert that the token has not picked. The first k hold enough of those.
    dead, taken = ids == count, (ids[:, :, None] == torch.arange(k, device=ids.device)).any(1)
    spare = taken.byte().argsort(dim=1, stable=True).gather(1, (dead.cumsum(1) - 1).clamp_min(0))
    return torch.where(dead, spare, ids).int(), weights, None


def moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: None,
    activation: Formula = SWIGLU,
    biases: None = None,
) -> Tensor:
    (first, first_scale), (second, second_scale) = _shuffled(routed.gate.followed_by(routed.up)), _shuffled(routed.down)
    ids, weights, mask = _routing(experts, weights, len(first))
    return _function("fused_moe")(
        hidden_states=x.contiguous(),
        w1=first,
        w2=second,
        topk_weight=weights,
        topk_ids=ids,
        expert_mask=mask,
        quant_type=library.QuantType.per_1x32 if routed.gate.base == "mxfp4" else library.QuantType.per_128x128,
        w1_scale=first_scale,
        w2_scale=second_scale,
    )


def indexer(queries: Queries, cache: Pages, context: Context, k: int, *, select: Select) -> tuple[Tensor, Tensor]:
    page_size = cache.layout.page_size
    length = context.block_table.shape[1] * page_size

    def score(rows: slice, part: Context) -> Tensor:
        codes, weights = quantized_queries(queries.rows(rows)._replace(scale=queries.scale * GAIN))
        out = weights.new_empty((len(codes), cdiv(length, 256) * 256))[:, :length]  # it works in runs of 256 keys
        _function("ops.triton.attention.pa_mqa_logits", "deepgemm_fp8_paged_mqa_logits")(
            q_fp8=_native(codes)[:, None],
            kv_cache=cache.data[:, :, None],
            weights=weights,
            out_logits=out,
            context_lens=(part.positions + 1).clamp(1, length).int(),
            kv_indices=part.block_table[part.requests].int(),
            max_model_len=length,
            Preshuffle=cache.layout.shuffled,
            KVBlockSize=page_size,
        )
        return out

    return in_chunks(score, context, page_size, k, select)


def _ragged(slots: Tensor) -> tuple[Tensor, Tensor]:
    """Every row's slots without the -1s, one row after another, and where each row starts."""
    used = slots.flatten() >= 0
    ends = used.cumsum(0)
    flat = slots.new_zeros(len(used) + 1).scatter_(0, ends * used, slots.flatten())
    return flat[1:].int(), F.pad(ends.view(slots.shape)[:, -1], (1, 0)).int()


def _padded_heads(heads: int, coded: bool) -> int:
    """The next head count that has a split-KV kernel. On gfx942 the lookup for 64 finds none, and aborts."""
    counts = (16, 128) if coded else (16, 32, 128) if FP8 == FNUZ else (16, 32, 64, 128)
    return next(count for count in counts if count >= heads)


def _splits(q: Tensor, slots: int) -> tuple[int, Tensor]:
    """How many KV splits a token gets, and where each token's splits start.

    AITER's own starts live in an LRU cache, which would free them while a captured graph still reads them. So its
    rule is called without the cache. On gfx950, the bf16 kernel for 32 heads gets ragged tails wrong if it splits.
    """
    tokens, heads, _ = q.shape
    return inspect.unwrap(_function("mla", "get_meta_param"))(
        num_kv_splits=1 if heads == 32 and FP8 != FNUZ else None,
        bs=tokens,
        total_kv=slots,
        nhead=heads,
        max_seqlen_q=1,
        dtype=q.dtype,
    )


def sparse_mla(q: Tensor, selected: Selected, scale: float) -> Tensor:
    (tokens, heads, width), (data, layout) = q.shape, selected.cache
    padded = _padded_heads(heads, bool(layout.coded))
    out, (slots, starts) = q.new_empty((tokens, padded, selected.value_width)), _ragged(selected.slots)
    q, unit = F.pad(q, (0, 0, 0, padded - heads)).contiguous(), None
    if layout.coded:  # FP8 rows need FP8 queries, unscaled as the rows are
        q, data, unit = _native(saturate(q * GAIN)), data.view(FP8), q.new_ones(1, dtype=torch.float32)
    splits, split_starts = _splits(q, len(slots))
    _function("mla", "mla_decode_fwd")(
        q=q,
        kv_buffer=data.view(-1, 1, 1, width),
        o=out,
        qo_indptr=torch.arange(tokens + 1, dtype=torch.int32, device=q.device),
        kv_indptr=starts,
        kv_indices=slots,
        kv_last_page_lens=starts.new_ones(tokens),
        max_seqlen_q=1,
        sm_scale=scale,
        num_kv_splits=splits,
        num_kv_splits_indptr=split_starts,
        q_scale=unit,
        kv_scale=unit,
    )
    return out[:, :heads].masked_fill((starts.diff() == 0)[:, None, None], 0)
