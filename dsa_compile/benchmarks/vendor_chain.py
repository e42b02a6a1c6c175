"""Baselines assembled by hand from DeepGEMM, FlashMLA, cuBLAS and `torch.topk`, with one small kernel for each step
between them. Importing this needs DeepGEMM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends.kernels.experts.routing import group
from ..backends.kernels.rows.rows import run_rows
from ..backends.kernels.staging.quantize import quantize_activations
from ..backends.vendors.deep_gemm import adapter as deep_gemm
from ..formats.caches import Pages
from ..formats.fp8 import Activations
from ..formats.weights import Weight
from ..model.layers import Linear
from ..ops.attention import Selected
from ..ops.indexer import Context, Queries, topk
from ..ops.rows import Norm, Rotation, Row


def _merged(*linears: Linear) -> Weight:
    parts = [linear.stored("weight") for linear in linears]
    data = torch.cat([part.data.view(torch.uint8) for part in parts]).view(parts[0].data.dtype)
    return Weight(data, torch.cat([part.scale for part in parts]), None, parts[0].format)  # type: ignore[misc]


def _gemm(x: Any, weight: Weight) -> Tensor:
    return deep_gemm.quantized_linear(quantize_activations(x, None), weight, None)


def attention(block: Any, select: Callable[..., Any] = topk.formula) -> Callable[..., tuple[Tensor, ...]]:
    from ..backends.vendors.flash_mla import adapter as flash_mla

    attn, index, dtype = block.self_attn, block.self_attn.indexer, torch.bfloat16
    first, second = _merged(attn.q_a_proj, index.wk, attn.kv_a_proj_with_mqa), _merged(attn.q_b_proj, index.wq_b)
    per_head = attn.kv_b_proj.matrix("weight", dtype).unflatten(0, (attn.heads, -1))
    to_key, to_value = (part.contiguous() for part in per_head.split([attn.nope, attn.value], 1))
    widths = [attn.q_a_proj.weight.shape[0], index.width, attn.rank, attn.rope_width]

    def norm(module: Any) -> Norm:
        return Norm(module.weight, getattr(module, "bias", None), module.eps, hasattr(module, "bias"))

    def run(hidden: Tensor, residual: Tensor, _: None, angles: Any, batch: Any, cache: Any) -> tuple[Tensor, ...]:
        tokens, (latent_cache, key_cache) = len(hidden), (Pages(c.data, c.layout) for c in cache)
        turn = Rotation(*angles, attn.interleaved, 0, attn.rope_width)  # type: ignore[call-arg]
        index_turn = turn._replace(interleaved=index.interleaved)
        x, total = run_rows(norm(block.input_layernorm).row(hidden, dtype, residual, emits=("value",)))
        q_latent, key, latent, k_rope = _gemm(x, first).split(widths, 1)
        tail = {"tail": Row(k_rope, dtype), "rotation": turn._replace(start=attn.rank)}
        (q_latent,) = run_rows(
            norm(attn.q_a_layernorm).row(q_latent, dtype, emits=("value",)),
            norm(attn.kv_a_layernorm).row(latent, dtype, None, cache=latent_cache, slots=batch.slots, **tail),
            norm(index.k_norm).row(key, dtype, rotation=index_turn, cache=key_cache, slots=batch.slots),
        )
        q, index_q = _gemm(q_latent, second).split([len(attn.q_b_proj.weight), index.heads * index.width], 1)
        scale = (index.heads * index.width) ** -0.5
        queries = Queries(index_q.view(tokens, index.heads, -1), index.weights_proj(x), scale, index_turn)
        context = Context(batch.block_table, batch.requests, batch.positions)
        picks, slots = deep_gemm.indexer(queries, key_cache, context, index.topk, select=select)
        q_nope, q_rope = q.view(tokens, attn.heads, -1).split([attn.nope, attn.rope_width], 2)
        absorbed = q.new_empty(tokens, attn.heads, latent_cache.layout.width)
        torch.bmm(q_nope.transpose(0, 1), to_key, out=absorbed[..., : attn.rank].transpose(0, 1))
        pairs = torch.view_as_complex(q_rope.float().unflatten(2, (-1, 2))) * torch.complex(*angles)[:, None]
        absorbed[..., attn.rank :] = torch.view_as_real(pairs).flatten(2)
        mixed = flash_mla.sparse_mla(absorbed, Selected(latent_cache, slots, attn.rank), attn.scale)
        values = q.new_empty(tokens, attn.heads, attn.value)
        torch.bmm(mixed.transpose(0, 1), to_value.mT, out=values.transpose(0, 1))
        return _gemm(values.flatten(1), attn.o_proj.stored("weight")), total, picks  # type: ignore[return-value]

    return run


def grouped_gemms(block: Any, x: Tensor) -> Callable[[], Any]:
    """DeepGEMM's two grouped GEMMs alone, on the block's own routing, with the shared expert as one more."""
    shared, stacks = block.shared_experts, []
    for name, extra in (("gate_up_proj", (shared.gate_proj, shared.up_proj)), ("down_proj", (shared.down_proj,))):
        routed, last = block.experts.stored(name), _merged(*extra)
        data = torch.cat([routed.data.view(torch.uint8), last.data.view(torch.uint8)[None]]).view(last.data.dtype)
        stacks.append((data, torch.cat([routed.scale.flatten(1, -2), last.scale[None]])))  # type: ignore[index]
    count, tile = len(stacks[0][0]), deep_gemm.library.get_mk_alignment_for_contiguous_layout()
    experts = torch.nn.functional.pad(block.gate(x)[1], (0, 1), value=count - 1)
    groups = group(experts, torch.ones_like(experts, dtype=torch.float32), count, tile)
    rows = int((groups.experts >= 0).sum()) * tile
    layout = groups.experts.repeat_interleave(tile).masked_fill(groups.picks < 0, -1)[:rows]
    inputs = [
        Activations.encode(torch.randn(rows, data.shape[2], device=x.device, dtype=x.dtype)) for data, _ in stacks
    ]
    outputs = [x.new_empty(rows, data.shape[1]) for data, _ in stacks]

    def run() -> None:
        for a, b, out in zip(inputs, stacks, outputs):
            deep_gemm.library.m_grouped_fp8_gemm_nt_contiguous((a.codes, a.scales.T), b, out, layout)

    return run
