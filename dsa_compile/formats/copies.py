"""Quantized copies of unquantized weights. A copy lives as long as its weight, and is renewed in place."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .errors import DsaError
from .packs import pack_of
from .weights import Weight, describe
from .writes import watch, write_stamp

logger = logging.getLogger(__name__)
_COPIES: WeakIdKeyDictionary = WeakIdKeyDictionary()
_IS_MANUAL = ContextVar("manual_refresh", default=False)


class HeadPart(NamedTuple):
    """Rows `start` to `start + size` of each head's share of a matrix, or each head's transpose of them."""

    heads: int
    start: int
    size: int
    transposed: bool

    def of(self, weight: Tensor) -> Tensor:
        rows = weight.unflatten(0, (self.heads, -1)).narrow(1, self.start, self.size)
        return (rows.mT if self.transposed else rows).flatten(0, 1)


def empty_copy(weight: Tensor, format: str, device: torch.device | str) -> tuple[Tensor, Tensor]:
    spec, (*lead, rows, columns) = describe(format), weight.shape
    data = torch.empty(*lead, *spec.data_shape(rows, columns), dtype=spec.data_dtype, device=device)
    return data, torch.empty(*lead, *spec.scale_shape(rows, columns), dtype=spec.scale_dtype, device=device)


def _state(weight: Tensor) -> tuple[object, ...] | None:
    """It changes whenever the weight's values may have. None if there is no telling."""
    stamp, version = write_stamp(weight), 0 if weight.is_inference() else weight._version
    return None if stamp is None else (stamp, version, weight.storage_offset(), weight.stride(), weight.dtype)


class Copy:
    def __init__(self, weight: Tensor, format: str, part: HeadPart | None) -> None:
        self.format, self.part, self.shape = format, part, weight.shape
        self.state: tuple[object, ...] | None = None  # the weight's, when it was last quantized
        with torch.inference_mode(False):
            self.tensors = empty_copy(self._source(weight), format, weight.device)

    def fits(self, weight: Tensor) -> bool:
        return self.shape == weight.shape and self.tensors[0].device == weight.device

    def _source(self, weight: Tensor) -> Tensor:
        return self.part.of(weight.detach()) if self.part else weight

    def renew(self, weight: Tensor) -> None:
        block = describe(self.format).block_rows
        with torch.no_grad():
            for source, data, scale in zip(
                *(t.unsqueeze(0).flatten(0, -3) for t in (self._source(weight), *self.tensors))
            ):
                step = max(1, (1 << 24) // (block * source.shape[1]))  # which bounds the scratch memory
                for start in range(0, len(scale), step):
                    part, rows = slice(start, start + step), slice(start * block, (start + step) * block)
                    data[rows], scale[part] = Weight.encode(source[rows], self.format)[:2]

    def follow(self, weight: Tensor) -> None:
        """Quantize the weight again, unless it is sure to be as it was."""
        state = _state(weight)
        if state is None:
            why = "something outside torch can write to its memory"
            if pack_of(weight):  # such a slice of an allocation cannot be watched
                why = "the model has run without `quantize` before, which packed that weight with others"
            _warn_once(f"a weight is quantized on every call, because {why}")
        if state is None or state != self.state:
            self.renew(weight)
            self.state = state
            watch(weight)  # reading it may have looked like a write


@functools.cache
def _warn_once(cost: str) -> None:
    logger.warning("dsa: %s. To avoid that, use manual_refresh() and call refresh(model) after each update", cost)


def copy_of(format: str, weight: Tensor, part: HeadPart | None = None) -> tuple[Tensor, Tensor]:
    """Runs on every call of a compiled graph."""
    copies = _COPIES.setdefault(weight, {})
    copy = copies.get((format, part))
    capturing = weight.is_cuda and torch.cuda.is_current_stream_capturing()
    if copy is None or not copy.fits(weight):
        if capturing:
            raise DsaError(
                "weights cannot be quantized during CUDA graph capture: call the model once before capturing"
            )
        copy = copies[format, part] = Copy(weight, format, part)
        if _IS_MANUAL.get():
            copy.renew(weight)
    if _IS_MANUAL.get():
        return copy.tensors
    if capturing:  # no Python runs in a replay, so nothing could notice an update
        _warn_once("this CUDA graph quantizes its weights on every replay")
        copy.renew(weight)
    else:
        copy.follow(weight)
    return copy.tensors


def makes_copy(resolve: object) -> bool:
    """Whether a function that derives a graph's inputs is `copy_of`."""
    return getattr(resolve, "func", None) is copy_of


def keep_watching(weights: Iterable[Tensor]) -> None:
    """For after a graph that only read these weights. Inductor checks their addresses, which looks like a write."""
    if not _IS_MANUAL.get():
        for weight in weights:
            watch(weight)


@contextlib.contextmanager
def manual_refresh() -> Iterator[None]:
    """Calls and CUDA graph captures in this block use quantized copies as they are, without looking for updates.

    It is for an engine that calls `refresh` after each update of the weights.
    """
    token = _IS_MANUAL.set(True)
    try:
        yield
    finally:
        _IS_MANUAL.reset(token)


def refresh(model: nn.Module) -> None:
    """Quantize the model's weights again, into the copies that the `quantize` option made.

    The copies keep their addresses, so captured CUDA graphs stay valid.
    """
    if not isinstance(model, nn.Module):
        raise DsaError(f"refresh takes the module that owns the weights, got {type(model).__name__}")
    for weight in (*model.parameters(), *model.buffers()):
        for copy in _COPIES.get(weight, {}).values():
            if copy.fits(weight):  # or else the next call makes another
                is_watched = copy.state is not None
                copy.renew(weight)
                copy.state = _state(weight) if is_watched else None
