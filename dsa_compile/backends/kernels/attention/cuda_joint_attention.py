"""The launcher of joint_attention.cu and joint_prefill.cu."""

from ctypes import c_float, c_longlong
from typing import Any

import torch
from torch import Tensor

from ....formats.fp8 import Activations, cdiv
from ....ops.cache_rows import AroundAttention, CacheRows
from ....ops.rows import Rotation
from ...tuning import attention_rules
from ..cuda.launch import aligned, are_as_given, build, in_words, launch, struct

SOURCE = "joint_attention.cu"
PREFILL_SHARED_BYTES = 2 * 16 * 592 + 640 * 12  # sizeof(Shared) in joint_prefill.cu


def _source(rows: CacheRows) -> list[Any]:
    """The fields of a `Source`."""
    where: list[Tensor | None]
    if rows.context is None:
        assert rows.slots is not None
        index, where = rows.slots, [None, None]
    else:
        index, where = rows.context.block_table, [t.long().contiguous() for t in rows.context[1:]]
    return [aligned(rows.cache.data), index.int().contiguous(), *where, index.shape[1]]


def rotation_fields(rotation: Rotation | None) -> list[Any]:
    if rotation is None:
        return [None, None, 0, 0, 0, 0]
    cos, sin = (in_words(table.float()) for table in (rotation.cos, rotation.sin))
    return [cos, sin, cos.stride(0), sin.stride(0), rotation.start, rotation.width]


def _shared_bytes(defines: dict[str, Any]) -> int:
    """sizeof(Shared)."""
    stage, located = 2 * 128 * ((3 if defines["SCALED"] else 4) * 16 + 4), 128 * (1 if defines["SPLITS"] >= 5 else 5)
    return defines["STAGES"] * stage + 12 * located + 8 * defines["HEAD_TILES"] * (1040 + 512) + 16


def _shared_defines(sources: tuple[CacheRows, ...], sinks: Tensor | None, around: AroundAttention) -> dict[str, Any]:
    """Those of joint_attention.cuh."""
    defines: dict[str, Any] = {
        "SOURCES": len(sources),
        "SCALED": int(sources[0].cache.layout.kind == "fp8_scaled"),
        "NORM": int(around.eps is not None),
        "QUANTIZE": int(around.quantize),
        "PAGE_SIZES": ", ".join(str(source.cache.layout.page_size) for source in sources),
        "WINDOWS": ", ".join(str(-1 if source.context is None else source.window or 0) for source in sources),
    }
    for name, rotation in (("BEFORE", around.before), ("AFTER", around.after)):
        start, width = (rotation.start, rotation.width) if rotation else (0, 0)
        defines |= {f"{name}_START": start, f"{name}_END": start + width}
    if sinks is not None:
        defines["SINK"] = "u16" if sinks.dtype == torch.bfloat16 else "float"
    return defines


def joint_attention(
    q: Tensor,
    sources: tuple[CacheRows, ...],
    scale: float,
    sinks: Tensor | None,
    around: AroundAttention,
    *,
    preload: bool = False,
) -> Tensor | Activations:
    q, (tokens, heads, width) = in_words(q), q.shape
    given, defines = (sources, sinks, around), _shared_defines(sources, sinks, around)
    fields = [field for source in sources for field in _source(source)]
    before, after = (rotation_fields(rotation)[:4] for rotation in (around.before, around.after))
    if sinks is not None:
        sinks = (sinks if sinks.dtype == torch.bfloat16 else sinks.float()).contiguous()
    out = Activations.empty(q, tokens, heads * width, q.dtype) if around.quantize else q.new_empty(q.shape)
    output = struct(*(out[:2] if isinstance(out, Activations) else (out, None)), tokens, heads)
    tensors = q, *map(c_longlong, q.stride()[:2]), struct(*fields), sinks, struct(*before), struct(*after), output
    numbers = c_float(scale), c_float(around.eps or 0)

    if settings := attention_rules.joint_prefill(tokens, heads, sources[0].cache.layout.kind):
        defines |= settings | {"SHARED_BYTES": PREFILL_SHARED_BYTES}
        kernel = build("joint_prefill.cu", "attend_by_warps", q.device, PREFILL_SHARED_BYTES, **defines)
        launch(kernel, (tokens * cdiv(heads, 8), 1), 32, *tensors, *numbers)
        return out

    defines |= attention_rules.cuda_joint_attention(tokens, heads, [source.fixed_count for source in sources])
    defines["SHARED_BYTES"] = _shared_bytes(defines)
    defines["PRELOAD"] = int(preload and are_as_given((fields, sinks, before, after), given))
    splits, parts, lse = defines["SPLITS"], None, None
    if splits > 1:
        parts = q.new_empty((tokens, heads, splits, width))
        lse = q.new_empty((tokens, heads, splits), dtype=torch.float32)
    kernel = build(SOURCE, "attend_jointly", q.device, defines["SHARED_BYTES"], **defines)
    launch(kernel, (tokens * cdiv(heads, 8 * defines["HEAD_TILES"]), splits), 128, *tensors, parts, lse, *numbers)
    if splits > 1:
        warps, combine = defines["WARPS_TO_COMBINE"], build(SOURCE, "combine_jointly", q.device, **defines)
        launch(combine, (4 * tokens * heads // warps, 1), 32 * warps, parts, lse, struct(*after), output)
    return out
