"""AITER's GEMMs, experts, indexer scores and sparse attention. Its arguments change places, so all go by keyword."""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats.caches import Pages
from ..formats.fp8 import FNUZ, Activations, cdiv, halved_to_fnuz, saturate
from ..formats.weights import Weight
from ..ops.attention import Selected
from ..ops.experts import Mlp, live_picks
from ..ops.indexer import Context, Queries, Select
from ..ops.linear import Projection
from .triton.indexer import in_chunks
from .triton.indexer_inputs import quantized_queries

library: Any = importlib.import_module("aiter")
FP8 = library.dtypes.fp8
GAIN = 2 if FP8 == FNUZ else 1  # on gfx942 a byte is worth half of what it is in e4m3fn
FP8_BATCHED = "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant"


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


def moe(x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, shared: None) -> Tensor:
    (first, first_scale), (second, second_scale) = _shuffled(routed.gate.followed_by(routed.up)), _shuffled(routed.down)
    return _function("fused_moe")(
        hidden_states=x.contiguous(),
        w1=first,
        w2=second,
        topk_weight=weights.float().contiguous(),
        topk_ids=live_picks(experts, weights, len(first)),
        expert_mask=F.pad(experts.new_ones(len(first), dtype=torch.int32), (0, 1)),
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


def sparse_mla(q: Tensor, selected: Selected, scale: float, projection: None) -> Tensor:
    (tokens, heads, width), (data, layout) = q.shape, selected.cache
    padded = next(n for n in ((16, 128) if layout.coded else (16, 32, 64, 128)) if n >= heads)
    out, (slots, starts) = q.new_empty((tokens, padded, selected.value_width)), _ragged(selected.slots)
    q, unit = F.pad(q, (0, 0, 0, padded - heads)).contiguous(), None
    if layout.coded:  # FP8 rows need FP8 queries, unscaled as the rows are
        q, data, unit = _native(saturate(q * GAIN)), data.view(FP8), q.new_ones(1, dtype=torch.float32)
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
        q_scale=unit,
        kv_scale=unit,
    )
    return out[:, :heads].masked_fill((starts.diff() == 0)[:, None, None], 0)
