"""The launcher of joint_attention.cu."""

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
    settings = attention_rules.cuda_joint_attention(tokens, heads, [source.fixed_count for source in sources])
    splits, fields = settings["SPLITS"], [_source(source) for source in sources]
    (*before, before_start, before_width), (*after, after_start, after_width) = map(rotation_fields, around[1:3])
    defines: dict[str, Any] = settings | {
        "SOURCES": len(sources),
        "SCALED": int(sources[0].cache.layout.kind == "fp8_scaled"),
        "NORM": int(around.eps is not None),
        "QUANTIZE": int(around.quantize),
        "PAGE_SIZES": ", ".join(str(source.cache.layout.page_size) for source in sources),
        "WINDOWS": ", ".join(str(-1 if source.context is None else source.window or 0) for source in sources),
        "BEFORE_START": before_start,
        "BEFORE_END": before_start + before_width,
        "AFTER_START": after_start,
        "AFTER_END": after_start + after_width,
    }
    defines["SHARED_BYTES"] = _shared_bytes(defines)
    given = sources, sinks, around
    if sinks is not None:
        sinks = (sinks if sinks.dtype == torch.bfloat16 else sinks.float()).contiguous()
        defines["SINK"] = "u16" if sinks.itemsize == 2 else "float"
    defines["PRELOAD"] = int(preload and are_as_given((fields, sinks, before, after), given))

    out = Activations.empty(q, tokens, heads * width, q.dtype) if around.quantize else q.new_empty(q.shape)
    output = struct(*(out[:2] if isinstance(out, Activations) else (out, None)), tokens, heads)
    parts = lse = None
    if splits > 1:
        parts = q.new_empty((tokens, heads, splits, width))
        lse = q.new_empty((tokens, heads, splits), dtype=torch.float32)
    launch(
        build(SOURCE, "attend_jointly", q.device, defines["SHARED_BYTES"], **defines),
        (tokens * cdiv(heads, 8 * settings["HEAD_TILES"]), splits),
        128,
        q,
        *map(c_longlong, q.stride()[:2]),
        struct(*(field for own in fields for field in own)),
        sinks,
        struct(*before),
        struct(*after),
        output,
        parts,
        lse,
        c_float(scale),
        c_float(around.eps or 0),
    )
    if splits > 1:
        warps, combine = settings["WARPS_TO_COMBINE"], build(SOURCE, "combine_jointly", q.device, **defines)
        launch(combine, (4 * tokens * heads // warps, 1), 32 * warps, parts, lse, struct(*after), output)
    return out
