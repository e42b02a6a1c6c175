"""FlashMLA's sparse and dense attention kernels for Hopper."""

import functools
import importlib
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....ops.attention import Selected
from ....ops.dense import Visible
from ...kernels.attention.triton_attention import as_bfloat16
from ...targets import find_module
from ..workspace import outside_pools

library: Any = importlib.import_module(str(find_module("flash_mla")))
if not hasattr(library, "flash_mla_sparse_fwd"):  # vLLM's copy exports nothing
    library = importlib.import_module(f"{library.__name__}.flash_mla_interface")
# One fork keeps the Hopper kernels behind this keyword.
LEGACY = {"use_legacy": True} if "use_legacy" in inspect.signature(library.flash_mla_sparse_fwd).parameters else {}
_prefill = functools.partial(library.flash_mla_sparse_fwd, **LEGACY)
_decode = functools.partial(library.flash_mla_with_kvcache, **LEGACY)
# The bf16 kernel is faster than the FP8 one. Expanding the cache for it pays below this many rows a token, and the
# copy is held to 600 MB.
ROWS_PER_TOKEN, MOST_ROWS = 256, 1 << 19
_SCHEDULES: dict[tuple[Any, ...], Any] = {}


def _keep(key: tuple[Any, ...], schedule: Any) -> None:
    """FlashMLA fills a schedule on first use, and it depends on shapes alone. Captured graphs keep pointing at it."""
    filled = schedule.tile_scheduler_metadata, schedule.num_splits
    kept = outside_pools(lambda: [torch.empty_like(tensor) for tensor in filled])
    schedule.tile_scheduler_metadata, schedule.num_splits = (new.copy_(old) for new, old in zip(kept, filled))
    _SCHEDULES[key] = schedule


def sparse_mla(q: Tensor, selected: Selected, scale: float) -> Tensor:
    (tokens, heads, _), cache = q.shape, selected.cache
    q = F.pad(q, (0, 0, 0, -heads % 64)) if heads % 64 else q.contiguous()
    slots, rows = selected.slots.contiguous()[:, None], cache.data.shape[0] * cache.layout.page_size
    if cache.layout.kind == "plain" or rows <= min(MOST_ROWS, ROWS_PER_TOKEN * tokens):
        keys = cache.data if cache.layout.kind == "plain" else as_bfloat16(cache, selected.slots)
        return _prefill(q, keys.view(rows, 1, -1), slots, scale)[0][:, :heads]
    key = q.device, *q.shape, slots.shape[-1], cache.layout.page_size
    schedule = _SCHEDULES.get(key) or library.get_mla_metadata()[0]
    out, _ = _decode(
        q[:, None],
        cache.data[:, :, None],
        None,
        None,
        selected.value_width,
        schedule,
        softmax_scale=scale,
        is_fp8_kvcache=True,
        indices=slots,
    )
    if key not in _SCHEDULES and tokens <= 1024 and not (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        _keep(key, schedule)
    return out[:, 0, :heads]


def dense_mla(q: Tensor, visible: Visible, scale: float) -> Tensor:
    """Each token is a request of its own. The schedule depends on the lengths, so the device makes one each call."""
    (table, requests, positions), (data, layout) = visible.context, visible.cache
    lengths = (positions + 1).clamp(0, table.shape[1] * layout.page_size).int()
    out, _ = _decode(
        q.contiguous()[:, None],
        data[:, :, None],
        table.int()[requests],
        lengths,
        visible.value_width,
        library.get_mla_metadata()[0],
        softmax_scale=scale,
        is_fp8_kvcache=False,
    )
    return out[:, 0]
