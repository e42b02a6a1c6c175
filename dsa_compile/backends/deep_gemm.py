"""DeepGEMM: dense and grouped FP8 GEMMs, and indexer scores in either generation of its API."""

import importlib
from typing import Any

import torch
from torch import Tensor

from ..formats.caches import Pages
from ..formats.fp8 import Activations
from ..formats.weights import Weight
from ..ops.experts import Mlp
from ..ops.indexer import Context, Queries, Select
from .targets import find_module
from .triton.experts import gather_rows, weighted_sum
from .triton.indexer import in_chunks, key_fields, quantized_queries
from .triton.routing import group
from .triton.rows import quantize_activations

library: Any = importlib.import_module(str(find_module("deep_gemm")))
# Only the older generation has this name. It must be told to leave logits compressed and unmasked, as the newer does.
OLD_API = {"clean_logits": False} if hasattr(library, "fp8_mqa_logits") else {}
GATHERED_KEYS = 1 << 20  # the most keys to copy out of their pages for the dense kernel: 138 MB


def _operand(x: Activations) -> tuple[Tensor, Tensor]:
    return x.codes, x.scales.T[: len(x.codes)]


def quantized_linear(x: Activations, weight: Weight, bias: None) -> Tensor:
    assert weight.scale is not None
    out = x.codes.new_empty((len(x.codes), weight.rows), dtype=torch.bfloat16)
    library.fp8_gemm_nt(_operand(x), (weight.data, weight.scale.contiguous()), out, compiled_dims="nk")
    return out


def _grouped(x: Activations, data: Tensor, scale: Tensor, ends: Tensor, expected: int) -> Tensor:
    out = x.codes.new_empty((len(x.codes), data.shape[1]), dtype=torch.bfloat16)
    library.m_grouped_fp8_gemm_nt_contiguous(
        _operand(x), (data, scale), out, ends, use_psum_layout=True, expected_m_for_psum_layout=expected
    )
    return out


def _stacked(gate: Any, up: Any) -> Tensor:
    """The tensor whose halves these are. Only scales, which are small, can turn out not to be."""
    count, rows, columns = gate.shape
    if gate.stride() == (2 * rows * columns, columns, 1) and up.data_ptr() - gate.data_ptr() == gate[0].nbytes:
        return gate.as_strided((count, 2 * rows, columns), gate.stride())
    return torch.cat([gate, up], 1)


def moe(x: Activations, experts: Tensor, weights: Tensor, routed: Mlp, shared: Mlp | None) -> Tensor:
    count, tile = len(routed.gate.data), library.get_mk_alignment_for_contiguous_layout()
    groups, expected = group(experts, weights, count, tile), max(1, experts.numel() // count)
    gate_up = _stacked(routed.gate.data, routed.up.data), _stacked(routed.gate.scale, routed.up.scale)
    gate, up = _grouped(gather_rows(x, groups.picks, experts.shape[1]), *gate_up, groups.ends, expected).chunk(2, 1)
    assert routed.down.scale is not None
    hidden = quantize_activations(up, gate, groups.picks)
    results = _grouped(hidden, routed.down.data, routed.down.scale.contiguous(), groups.ends, expected)
    extra = None
    if shared:
        hidden = quantize_activations(quantized_linear(x, shared.up, None), quantized_linear(x, shared.gate, None))
        extra = quantized_linear(hidden, shared.down, None)
    return weighted_sum(results, extra, groups.rows, weights, tile)


def indexer(queries: Queries, cache: Pages, context: Context, k: int, *, select: Select) -> tuple[Tensor, Tensor]:
    page_size, (requests, pages) = cache.layout.page_size, context.block_table.shape
    length = pages * page_size

    def paged(rows: slice, part: Context) -> Tensor:
        codes, weights = quantized_queries(queries.rows(rows))
        lengths = (part.positions[:, None] + 1).clamp(1, length).int()
        schedule = library.get_paged_mqa_logits_metadata(lengths, page_size, library.get_num_sms())
        table = part.block_table[part.requests].int()
        args = (codes[:, None], None), cache.data[:, :, None], weights, lengths, table, schedule, length
        return library.fp8_fp4_paged_mqa_logits(*args, **OLD_API)

    def dense(rows: slice, part: Context) -> Tensor:
        codes, weights = quantized_queries(queries.rows(rows))
        starts = (part.requests * length).int()
        ends = (starts + (part.positions + 1).clamp(1, length)).int()
        return library.fp8_fp4_mqa_logits((codes, None), keys, weights, starts, ends, max_seqlen_k=length, **OLD_API)

    # Tokens of one request share their keys in the dense kernel, which pays once requests have several tokens each.
    if len(queries.q) < 8 * requests or requests * length > GATHERED_KEYS:
        return in_chunks(paged, context, page_size, k, select)
    values, scales = key_fields(cache)
    assert scales is not None
    used = context.block_table.flatten().clamp(0, len(values) - 1)  # entries past a request's end may hold anything
    keys = values.view(torch.int64)[used].view(values.dtype).flatten(0, 1), scales[used].flatten()
    return in_chunks(dense, context, page_size, k, select)
