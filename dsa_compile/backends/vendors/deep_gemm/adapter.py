"""DeepGEMM: dense and grouped GEMMs, and indexer scores.

On Hopper the compiler hands the GEMMs FP8 rows. On Blackwell they get 16-bit rows, and quantize them here to scales
that are powers of two.
"""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ....formats.caches import Pages
from ....formats.fp8 import GROUP, Activations
from ....formats.weights import Weight
from ....ops.epilogues import Epilogue
from ....ops.experts import Mlp, Routing
from ....ops.formula import SWIGLU, Formula
from ....ops.indexer import Context, Queries, Select
from ...kernels.attention.runs import find_runs
from ...kernels.experts.routing import group
from ...kernels.experts.triton_experts import gather_rows, weighted_sum
from ...kernels.indexer.scores import in_chunks, write_scores
from ...kernels.staging.indexer_inputs import fp4_queries, gathered_keys, key_ranges, quantized_queries
from ...kernels.staging.quantize import quantize_activations
from ...table import DECODE_TOKENS
from ...targets import find_module

library: Any = importlib.import_module(str(find_module("deep_gemm")))
GATHERED_KEYS = 1 << 20  # room for keys copied out of their pages, 138 MB, unless one context may be longer
SHORTEST_RUN = 128  # tokens of one request, for which that copy pays
MX_ONES = 0x7F7F7F7F  # four scales of 1


def _in_fp8(x: Tensor | Activations) -> Activations:
    return x if isinstance(x, Activations) else quantize_activations(x, None, power_of_two=True)


def _operands(x: Activations, weight: Weight) -> dict[str, Any]:
    assert weight.scale is not None
    a, scale = (x.codes, x.scales.T[: len(x.codes)]), weight.scale.contiguous()
    if weight.base != "mxfp4":
        return {"a": a, "b": (weight.data, scale), "compiled_dims": "nk"}
    b = weight.data.view(torch.int8), scale.view(torch.int32).mT.clone(memory_format=torch.contiguous_format).mT
    return {"a": a, "b": b, "compiled_dims": "nk", "recipe_a": (1, 128), "recipe_b": (1, 32)}


@contextlib.contextmanager
def _few_tile_sizes(wanted: bool) -> Iterator[None]:
    """Left alone on Hopper, DeepGEMM fits its tiles to each token count, and spends seconds in nvcc on each fit."""
    library.set_block_size_multiple_of(128 if wanted else 1)
    try:
        yield
    finally:
        library.set_block_size_multiple_of(1)


def quantized_linear(x: Tensor | Activations, weight: Weight, bias: None) -> Tensor:
    hopper, x = isinstance(x, Activations), _in_fp8(x)
    out = x.codes.new_empty((len(x.codes), weight.rows), dtype=torch.bfloat16)
    with _few_tile_sizes(hopper):
        library.fp8_fp4_gemm_nt(d=out, **_operands(x, weight))
    return out


def epilogue_linear(x: Tensor, ahead: Weight | None, weight: Weight, epilogue: Epilogue) -> Tensor:
    classes, rows = library.epilogue, _in_fp8(x)
    if ahead:
        # The scales are as ours, transposed and padded, but each word holds the exponents of four groups of 32.
        between = Activations.empty(x, len(x), ahead.rows, x.dtype)
        between = between._replace(scales=between.scales.view(torch.int32))
        to_fp8 = classes.FP8CastWithClamp(between.scales.T[: len(x)])
        library.fp8_fp4_gemm_nt(d=between.codes, epilogue=to_fp8, **_operands(rows, ahead))
        rows = between
    operands = _operands(rows, weight)
    if ahead:
        operands = {"recipe_b": (GROUP, GROUP)} | operands | {"recipe_a": (1, 32)}
    if epilogue.stochastic:
        last = classes.BF16StochasticRounding()
    else:
        last = classes.Identity() if epilogue.alpha == 1 else classes.Alpha(epilogue.alpha)
    library.fp8_fp4_gemm_nt(d=(out := x.new_empty((len(x), weight.rows))), epilogue=last, **operands)
    return out


def linear_route(x: Tensor, weight: Weight, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Mega Gate."""
    experts, weights = library.bf16_mega_gate(
        x.contiguous(),
        weight.data,
        routing.k,
        use_shared_as_routed=False,
        num_shared_experts=0,
        routed_scaling_factor=routing.scale,
        ep_rank=0,
        scoring_func="sqrtsoftplus",
        bias=None if bias is None else bias.float().contiguous(),
    )
    return weights, experts


def moe(
    x: Tensor | Activations,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula = SWIGLU,
    biases: None = None,
) -> Tensor:
    count, tile = len(routed.gate.data), library.get_mk_alignment_for_contiguous_layout()
    groups, exponents, x = group(experts, weights, count, tile), isinstance(x, Tensor), _in_fp8(x)

    def grouped(rows: Activations, weight: Weight) -> Tensor:
        if exponents:  # any other scale trips an assertion on the device, even in padding
            rows.scales.masked_fill_(groups.picks < 0, 1)
        out = rows.codes.new_empty((len(rows.codes), weight.rows), dtype=torch.bfloat16)
        library.m_grouped_fp8_fp4_gemm_nt_contiguous(
            d=out,
            grouped_layout=groups.ends,
            use_psum_layout=True,
            expected_m_for_psum_layout=max(1, experts.numel() // count),
            **_operands(rows, weight),
        )
        return out

    gate, up = grouped(gather_rows(x, groups.picks, experts.shape[1]), routed.gate.followed_by(routed.up)).chunk(2, 1)
    results, extra = grouped(quantize_activations(up, gate, groups.picks, exponents), routed.down), None
    if shared:
        gate, up = (quantized_linear(x, weight, None) for weight in shared[:2])
        extra = quantized_linear(quantize_activations(up, gate, None, exponents), shared.down, None)
    return weighted_sum(results, extra, groups.rows, weights, tile)


def _queries(queries: Queries, kind: str, mx: bool) -> tuple[Tensor, Tensor | None, Tensor]:
    """Codes, their scales and the heads' weights. In FP8 those hold the true scales."""
    if kind == "fp4_keys":
        codes, scales, weights = fp4_queries(queries)
    else:
        codes, weights = quantized_queries(queries)
        if not mx:
            return codes, None, weights
        scales = torch.full_like(weights, MX_ONES, dtype=torch.int32)
    # SGLang's build has no such parameter, and on sm100 works in bfloat16.
    takes_floats = not mx or "logits_dtype" in inspect.signature(library.fp8_fp4_mqa_logits).parameters
    return codes, scales, weights if takes_floats else weights.bfloat16()


def indexer(
    queries: Queries, cache: Pages, context: Context, k: int, *, select: Select, mx: bool = False
) -> tuple[Tensor, Tensor]:
    """Past a row's end the scores are uninitialised. `select` never looks there."""
    page_size, (requests, pages) = cache.layout.page_size, context.block_table.shape
    length, kind = pages * page_size, cache.layout.kind

    def paged(rows: slice, part: Context) -> Tensor:
        codes, scales, weights = _queries(queries.rows(rows), kind, mx)
        lengths = (part.positions[:, None] + 1).clamp(1, length).int()
        owners = torch.arange(len(codes), dtype=torch.int32, device=codes.device) if mx else None
        schedule = library.get_paged_mqa_logits_metadata(lengths, page_size, library.get_num_sms(), indices=owners)
        q, table = (codes[:, None], None if scales is None else scales[:, None]), part.block_table[part.requests].int()
        args = q, cache.data[:, :, None], weights, lengths, table, schedule, length
        return library.fp8_fp4_paged_mqa_logits(*args, indices=owners).float()

    if len(queries.q) <= DECODE_TOKENS:
        return in_chunks(paged, context, page_size, k, select)

    # The dense kernel wants keys copied out of their pages, which pays only for the long runs of tokens of a prompt.
    # They are found on the device, so that a CUDA graph serves any step. Our own kernel scores the other tokens.
    room = min(requests * length, max(length, GATHERED_KEYS))
    runs = find_runs(context, page_size, SHORTEST_RUN, room, repeats=True)
    starts, ends, positions_outside = key_ranges(context.positions.contiguous(), runs, room, k)
    keys = gathered_keys(cache, context.block_table, runs, room)

    def dense(rows: slice, part: Context) -> Tensor:
        codes, scales, weights = _queries(queries.rows(rows), kind, mx)
        args = (codes, scales), keys, weights, starts[rows], ends[rows]
        scores = library.fp8_fp4_mqa_logits(*args, max_seqlen_k=length).float()
        write_scores(queries.rows(rows), cache, part._replace(positions=positions_outside[rows]), k, scores)
        return scores

    return in_chunks(dense, context, page_size, k, select)


# There its kernels are of another design, with MX scales and each row's request.
sm100_indexer = functools.partial(indexer, mx=True)
