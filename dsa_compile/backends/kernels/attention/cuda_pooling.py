"""The launcher of pooled_write.cu."""

from typing import Any

from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.formula import IDENTITY
from ....ops.pooling import PooledRun, PooledWrite
from ...codegen import cuda_row_statements
from ...tuning import row_rules
from ..cuda.launch import aligned, are_as_given, build, in_words, launch, struct
from .cache_rows_contracts import POOLED_LAYOUTS
from .cuda_joint_attention import rotation_fields


def _run_fields(run: PooledRun) -> list[Any]:
    bias = None if run.bias is None else in_words(run.bias.float())
    return [bias, 0 if bias is None else bias.stride(0), run.rows, run.values, run.gates]


def _job(write: PooledWrite) -> Any:
    (window, _, context, _), runs, width = write.pooled
    assert context is not None
    table, per_token = context.block_table.int().contiguous(), (*context[1:], write.slots)
    others = [in_words(x.expand(len(write.slots), width)) for x in write.others]
    return struct(
        aligned(window.data),
        table,
        *(x.long().contiguous() for x in per_token),
        window.layout.row_size,
        table.shape[1],
        *_run_fields(runs[0]),
        *_run_fields(runs[-1]),
        *(field for x in others for field in (x, x.stride(0))),
        *[None] * (4 - 2 * len(others)),
        *rotation_fields(write.rotation),
        write.cache.data,
        len(write.cache.data),
    )


def _sizes(write: PooledWrite) -> dict[str, int]:
    """Its entries in the kernel's lists."""
    pooled, layout = write.pooled, write.cache.layout
    return {
        "WIDTHS": pooled.width,
        "ROW_COUNTS": pooled.rows.count,
        "READ_PAGES": pooled.rows.cache.layout.page_size,
        "WRITTEN_PAGES": layout.page_size,
        "LAYOUTS": POOLED_LAYOUTS.index(layout.kind),
        "CODED_COUNTS": layout.coded,
        "OTHER_COUNTS": len(write.others),
    }


def pooled_write(*writes: PooledWrite, early: bool = False) -> list[Tensor]:
    tokens, sizes, jobs = len(writes[0].slots), list(map(_sizes, writes)), list(map(_job, writes))
    settings = row_rules.cuda_pooling(tokens, max(write.pooled.rows.count for write in writes))
    defines: dict[str, Any] = {name: ", ".join(str(own[name]) for own in sizes) for name in sizes[0]}
    defines |= {f"FORMULA_{i}": cuda_row_statements(writes[-i].formula or IDENTITY) for i in (0, 1)}
    early = early and are_as_given([job.fields for job in jobs], writes)
    defines |= {"JOBS": len(writes), "EARLY": int(early)}
    shared_bytes = 96 * settings["THREADS"] + 32  # sizeof(Shared)
    kernel = build("pooled_write.cu", "pool_and_write", writes[0].slots.device, shared_bytes, **settings | defines)
    launch(kernel, (cdiv(tokens, settings["TOKENS"]), len(writes)), settings["THREADS"], jobs[0], jobs[-1], tokens)
    return []
