"""The launchers of attention.cu, wide_attention.cu and project.cu."""

from ctypes import c_float, c_longlong

import torch
from torch import Tensor

from ...formats.fp8 import Activations, cdiv
from ...ops.attention import Selected
from ...ops.linear import Projection
from .. import tuning
from ..generate import cuda_body
from ..launches import SplitKV
from ..triton.heads import combine_splits
from .launch import aligned, launch, runtime

THREADS, WIDE_ROWS = 256, 64
SHARED = 227 * 1024  # all that a block can have


def _project(latent: Tensor, lse: Tensor | None, projection: Projection) -> Tensor | Activations:
    (tokens, heads, splits, rank), (weight, _, start, size) = latent.shape, projection.rows
    assert weight.scale is not None
    out, blocks = projection.empty(latent), heads * size // 128
    each = tuning.cuda_project(tokens, blocks)["TOKENS"]
    early = all(isinstance(t, torch.nn.Parameter) for t in weight[:2])  # no kernel of this step writes those
    defines = {
        "RANK": rank,
        "TOKENS": each,
        "SPLITS": splits,
        "QUANTIZE": int(projection.quantize),
        "EARLY": int(early),
    }
    kernel = runtime().function("project.cu", "project", latent.device, each * (max(rank, 256) + 8) * 2, **defines)
    outputs = out[:2] if isinstance(out, Activations) else (out, None)
    strides = map(c_longlong, (*latent.stride()[:2], weight.scale.stride(0)))
    inputs, sizes = (
        (latent, lse, aligned(weight.data), weight.scale),
        (tokens, heads, weight.rows // heads, start, size),
    )
    launch(kernel, (blocks, cdiv(tokens, each)), THREADS, *inputs, *outputs, *strides, *sizes)
    return out


def project_values(latent: Tensor | SplitKV, projection: Projection) -> Tensor | Activations:
    if isinstance(latent, SplitKV):
        return _project(*latent, projection)
    readable = latent.stride(2) == 1 and latent.stride(0) % 8 == latent.stride(1) % 8 == latent.data_ptr() % 16 == 0
    return _project((latent if readable else aligned(latent))[:, :, None], None, projection)


def sparse_mla(q: Tensor, selected: Selected, scale: float, *, combine: bool = True) -> Tensor | SplitKV:
    (tokens, heads, _), count, (data, layout) = q.shape, selected.slots.shape[1], selected.cache
    settings, fp8 = tuning.cuda_attention(tokens, heads, layout.kind), int(layout.kind != "plain")
    sizes, (score_mod, sinks) = [heads, count], selected.softmax or (None, None)
    defines: dict[str, int | str] = {"RANK": selected.value_width, "FP8": fp8}
    defines |= {"SCORE_MOD": cuda_body(score_mod)} if score_mod else {}
    if sinks is not None:
        sinks = (sinks if sinks.dtype == torch.bfloat16 else sinks.float()).contiguous()
        defines["SINK"] = "u16" if sinks.itemsize == 2 else "float"
    if settings["TILES"] == 4:
        sizes.append(cdiv(cdiv(count, WIDE_ROWS), settings["splits"]) * WIDE_ROWS)
        splits, blocks, threads = cdiv(count, sizes[-1]), cdiv(heads, 64), 384
        kernel = runtime().function("wide_attention.cu", "attend", q.device, SHARED, **defines)
    else:
        rows, stages = settings["ROWS"], settings["STAGES"]
        splits, blocks, threads = min(settings["splits"], cdiv(count, rows)), cdiv(heads, 16), 128
        shared = stages * (rows * (656 if fp8 else 1168) + 48) + 256 * rows + 16  # sizeof(Shared)
        kernel = runtime().function("attention.cu", "attend", q.device, shared, ROWS=rows, STAGES=stages, **defines)
    out = q.new_empty((tokens, heads, splits, selected.value_width))
    lse = q.new_empty((tokens, heads, splits), dtype=torch.float32)
    tensors = aligned(q), aligned(data), selected.slots.contiguous(), sinks, out, lse
    launch(kernel, (tokens * blocks, splits), threads, *tensors, *sizes, c_float(scale))
    return combine_splits(SplitKV(out, lse)) if combine else SplitKV(out, lse)
