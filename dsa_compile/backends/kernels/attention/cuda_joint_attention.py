"""The launcher of joint_attention.cu."""

from ctypes import c_float, c_longlong
from typing import Any

import torch
from torch import Tensor

from ....formats.fp8 import Activations, cdiv
from ....ops.cache_rows import AroundAttention, CacheRows
from ....ops.rows import Rotation
from ... import tuning
from ..common import dense_rows
from ..cuda.launch import aligned, build, in_words, launch, struct

SOURCE = "joint_attention.cu"


def _source(rows: CacheRows) -> list[Any]:
    """The fields of a `Source`."""
    data, layout = rows.cache
    where: list[Tensor | None]
    if rows.context is None:
        assert rows.slots is not None
        index, where = rows.slots, [None, None]
    else:
        index, where = rows.context.block_table, [t.long().contiguous() for t in rows.context[1:]]
    return [aligned(data), index.int().contiguous(), *where, index.shape[1], layout.page_size, rows.window or 0]


def _rotation(rotation: Rotation | None) -> list[Any]:
    if rotation is None:
        return [None] * 6
    cos, sin = (dense_rows(table.float()) for table in (rotation.cos, rotation.sin))
    return [cos, sin, cos.stride(0), sin.stride(0), rotation.start, rotation.width]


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
    settings = tuning.cuda_joint_attention(tokens, heads, [source.fixed_count for source in sources])
    splits, fields = settings["SPLITS"], [_source(source) for source in sources]
    tables = ((own[1:4], source.context) for own, source in zip(fields, sources) if source.context)
    converted = any(new is not given for own, context in tables for new, given in zip(own, context))
    defines: dict[str, Any] = settings | {
        "SOURCES": len(sources),
        "SCALED": int(sources[0].cache.layout.kind == "fp8_scaled"),
        "NORM": int(around.eps is not None),
        "QUANTIZE": int(around.quantize),
        "PRELOAD": int(preload and not converted),
    }
    if sinks is not None:
        sinks = (sinks if sinks.dtype == torch.bfloat16 else sinks.float()).contiguous()
        defines["SINK"] = "u16" if sinks.itemsize == 2 else "float"

    out = Activations.empty(q, tokens, heads * width, q.dtype) if around.quantize else q.new_empty(q.shape)
    output = struct(*(out[:2] if isinstance(out, Activations) else (out, None)), tokens, heads)
    parts = lse = None
    if splits > 1:
        parts = q.new_empty((tokens, heads, splits, width))
        lse = q.new_empty((tokens, heads, splits), dtype=torch.float32)
    before, after = _rotation(around.before), _rotation(around.after)
    launch(
        build(SOURCE, "attend_jointly", q.device, **defines),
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
