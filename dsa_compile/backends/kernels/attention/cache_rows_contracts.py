"""The contracts of the kernels for attention over several caches, and for softmax pooling."""

from typing import Any

import torch
from torch import Tensor

from ....formats.caches import Pages
from ....formats.fp8 import GROUP
from ....ops.cache_rows import AroundAttention, CacheRows
from ....ops.formula import IDENTITY
from ....ops.pooling import Pooled, PooledWrite
from ....ops.rows import Rotation
from ...contract import Reason, bf16, first, half, static
from ...targets import current
from ...tuning import attention_rules
from ..contracts import in_cuda, own_kernel

FP8_KINDS = "fp8_plain", "fp8_scaled"
POOLED_LAYOUTS = "plain", "fp8_scaled", "fp8_keys"  # in the order of pooled_write.cu


def _is_readable(cache: Pages, dtype: torch.dtype) -> bool:
    kind = cache.layout.kind
    return (kind == "plain" and cache.data.dtype == dtype) or (kind in FP8_KINDS and not cache.layout.fnuz)


def _joint_attention(
    q: Tensor, sources: tuple[CacheRows, ...], scale: float, sinks: Tensor | None, around: AroundAttention
) -> Reason:
    caches, rotations = [source.cache for source in sources], [r for r in (around.before, around.after) if r]
    return first(half(q), static(*q.shape[1:])) or first(
        (
            all(_is_readable(cache, q.dtype) for cache in caches),
            f"takes rows of {q.dtype}, or in {' or '.join(FP8_KINDS)}",
        ),
        (q.shape[2] <= 512, "takes rows up to 512 wide"),
        (all(r.interleaved and r.start % 2 == 0 for r in rotations), "rotates only neighbouring columns"),
        (not around.quantize or q.shape[2] % GROUP == 0, f"heads are not in groups of {GROUP}"),
    )


def _joint_launches(tokens: int, q: Tensor, sources: tuple[CacheRows, ...], *_: Any) -> list[str]:
    counts = [source.count if isinstance(source.count, int) else 1 << 20 for source in sources]
    splits = attention_rules.joint_attention(tokens, q.shape[1], q.shape[2], counts, current().hopper)["splits"]
    return ["attend_jointly", *["combine_jointly"] * (splits > 1)]


def _turns_neighbours(rotation: Rotation) -> bool:
    return rotation.interleaved and rotation.start % 2 == 0 and 2 * rotation.cos.shape[-1] == rotation.width


def _cuda_joint_attention(
    q: Tensor, sources: tuple[CacheRows, ...], scale: float, sinks: Tensor | None, around: AroundAttention
) -> Reason:
    layouts, rotations = [source.cache.layout for source in sources], [r for r in (around.before, around.after) if r]
    plain = all(layout.kind == "plain" for layout in layouts)
    scaled = all((layout.kind, layout.tail, layout.page_size % 2) == ("fp8_scaled", 64, 0) for layout in layouts)
    return _joint_attention(q, sources, scale, sinks, around) or first(
        bf16(q),
        (q.shape[2] == 512, "takes rows 512 wide"),
        (plain or scaled, "takes plain rows, or fp8_scaled ones with a tail of 64 in pages of an even size"),
        (scale > 0, "needs a positive scale"),
        (all(map(_turns_neighbours, rotations)), "takes one angle for each pair of columns"),
        (all(r.start % 8 == r.width % 8 == 0 for r in rotations), "rotates columns in 8s"),
    )


def _cuda_joint_launches(tokens: int, q: Tensor, sources: tuple[CacheRows, ...], *_: Any) -> list[str]:
    if attention_rules.joint_prefill(tokens, q.shape[1], sources[0].cache.layout.kind):
        return ["attend_by_warps"]
    counts = [source.fixed_count if isinstance(source.fixed_count, int) else None for source in sources]
    splits = attention_rules.cuda_joint_attention(tokens, q.shape[1], counts)["SPLITS"]
    return ["attend_jointly", *["combine_jointly"] * (splits > 1)]


def _softmax_pool(pooled: Pooled) -> Reason:
    cache, biases = pooled.rows.cache, [run.bias for run in pooled.runs if run.bias is not None]
    return first(
        static(pooled.width, *(run.rows for run in pooled.runs)),
        (cache.layout.kind == "plain", f"cannot read rows in {cache.layout.kind}"),
        (all(x.dtype != torch.float64 for x in (cache.data, *biases)), "cannot compute in float64"),
    )


def _pooled_write(*writes: PooledWrite) -> Reason:
    dtypes = [dtype for write in writes for dtype in (write.dtype, *(x.dtype for x in write.others))]
    return next(filter(None, (_softmax_pool(write.pooled) for write in writes)), None) or first(
        (torch.float64 not in dtypes, "cannot compute in float64"),
        (all(write.pooled.width <= 2048 for write in writes), "takes rows up to 2048 wide"),
    )


def _in_cuda_pooling(write: PooledWrite) -> Reason:
    (rows, runs, width), layout, rotation = write.pooled, write.cache.layout, write.rotation
    dtypes = {write.dtype, rows.cache.data.dtype, *(x.dtype for x in write.others)}
    dtypes |= {write.cache.data.dtype} if layout.kind == "plain" else set()
    columns = [width, rows.cache.layout.width, *(column for run in runs for column in (run.values, run.gates))]
    is_writable = layout.kind in POOLED_LAYOUTS and not layout.fnuz and (width <= 128 or not layout.holds_keys)
    return in_cuda(write.formula or IDENTITY, ["sum"]) or first(
        (dtypes == {torch.bfloat16}, "takes bfloat16"),
        (len(runs) <= 2 and len(write.others) <= 2, "takes two runs of rows, and two other inputs"),
        (width <= 512 and rows.count <= 256, "takes up to 256 rows of 512 columns"),
        (not any(column % 8 for column in columns), "needs columns in 8s"),
        (is_writable, f"cannot write rows in {layout}"),
        (rotation is None or _turns_neighbours(rotation), "rotates neighbouring columns, by one angle for each pair"),
    )


def _cuda_pooled_write(*writes: PooledWrite) -> Reason:
    reasons = first((len(writes) <= 2, "takes two writes")), _pooled_write(*writes)
    return next(filter(None, reasons), None) or next(filter(None, map(_in_cuda_pooling, writes)), None)


KERNELS = (
    own_kernel(
        "joint_attention",
        "kernels.attention.cache_rows:joint_attention",
        _joint_attention,
        _joint_launches,
        invariant=True,
    ),
    own_kernel(
        "joint_attention",
        "kernels.attention.cuda_joint_attention:joint_attention",
        _cuda_joint_attention,
        _cuda_joint_launches,
        invariant=True,
        preloads=lambda q, sources, scale, sinks, around: [[source.context for source in sources], sinks, around],
    ),
    own_kernel(
        "pooled_write",
        "kernels.attention.cuda_pooling:pooled_write",
        _cuda_pooled_write,
        "pool_and_write",
        invariant=True,
    ),
    own_kernel("softmax_pool", "kernels.attention.pooling:softmax_pool", _softmax_pool, "pool", invariant=True),
    own_kernel(
        "pooled_write", "kernels.attention.pooling:pooled_write", _pooled_write, "pool_and_write", invariant=True
    ),
)
