"""Fill a model's parameters from files. Threads read ahead, while the caller copies to the device.

A checkpoint has tens of thousands of tensors, so most get no torch call of their own: those that are neighbours in a
parameter, as experts are, are read into one buffer, and are checked and copied together.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...formats.arrangements import DATA
from . import convert
from .entries import WeightEntry
from .tensor_parts import Fields, Stored

THREADS = 8
AHEAD = THREADS + 2  # reads that may be under way or waiting, each with a buffer
BUFFER_BYTES = 32 << 20
Progress = Callable[[Sequence[Any]], Iterable[Any]]
Result = TypeVar("Result")


def read_ahead(reads: Iterable[Callable[[Tensor], Result]], device: torch.device, size: int) -> Iterator[Result]:
    """Each read's result, in order. A read is lent a buffer of `size` bytes, until the next result is asked for.

    The buffers are used again and again, since fresh memory costs more than the read, and are pinned for a GPU.
    """
    pinned = device.type == "cuda"
    buffers = (torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned) for _ in range(AHEAD))
    started: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(THREADS) as pool:
        for read, buffer in zip(reads, itertools.cycle(buffers)):
            started.append(pool.submit(read, buffer))
            if len(started) == AHEAD:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


class Piece(NamedTuple):
    """Stored values, and the parameter's memory that they go to."""

    address: int
    size: int  # in values
    part: Stored
    target: Tensor  # a view of the parameter
    field: int


@dataclass
class JoinedCopy:
    """Pieces of one stored dtype that follow each other in a parameter."""

    pieces: list[Piece]
    size: int

    def takes(self, piece: Piece) -> bool:
        first = self.pieces[0]
        return (
            piece.address == first.address + self.size * first.target.itemsize
            and piece.part.dtype == first.part.dtype
            and (self.size + piece.size) * piece.part.itemsize <= BUFFER_BYTES
        )

    def read(self, buffer: Tensor) -> Callable[[], Any]:
        """Returns what is left to do on the device."""
        address, _, first, view, field = self.pieces[0]
        target = view.as_strided([self.size], [1], view.storage_offset() + (address - view.data_ptr()) // view.itemsize)
        # On a CPU too, since a parameter whose memory NumPy has seen can no longer be packed.
        staged = buffer[: self.size * first.itemsize]
        array, start = staged.numpy(), 0
        for piece in self.pieces:
            piece.part.read_into(array[start : (start := start + piece.size * first.itemsize)])
        values = staged.view(first.dtype)  # type: ignore[arg-type]
        if field != DATA:
            names = [(piece.part.name, piece.size) for piece in self.pieces]
            values = convert.checked_scales(values, target.dtype, names)
        elif values.itemsize == target.itemsize == 1:
            values = values.view(target.dtype)
        return lambda: target.copy_(values)


class Conversion(NamedTuple):
    """A weight that the model holds in another format than the files do."""

    entry: WeightEntry
    given: Fields
    format: str

    def read(self, buffer: Tensor) -> Callable[[], Any]:
        share = convert.read_share(self.entry, self.given, self.format, buffer)
        return lambda: convert.write(self.entry, convert.as_held(self.entry, share))


def _pieces(part: Stored, target: Tensor, field: int) -> Iterator[Piece]:
    """What does not fit into a buffer is cut into runs of rows."""
    shape, address = part.shape, target.data_ptr()
    count = math.prod(shape)
    if count < target.numel():  # a rank's share may run past the tensor's end
        target[shape[0] :].zero_()
    if count * part.itemsize <= BUFFER_BYTES:
        yield from [Piece(address, count, part, target, field)] if count else []
        return
    width = count // shape[0]
    step = max(1, BUFFER_BYTES // (width * part.itemsize))
    for row in range(0, shape[0], step):
        rows = part.part(0, slice(row, row + step))
        yield Piece(address + row * width * target.itemsize, rows.shape[0] * width, rows, target, field)


def _jobs(weights: Iterable[tuple[WeightEntry, Fields, str]]) -> list[JoinedCopy | Conversion]:
    """Parameters keep their order, so that ranks on one machine go through the files together."""
    jobs: list[JoinedCopy | Conversion] = []
    by_parameter: dict[int, list[Piece]] = {}
    for entry, given, format in weights:
        if format != entry.weight.format:
            jobs.append(Conversion(entry, given, format))
            continue
        for field, (part, target) in enumerate(zip(convert.stored_share(entry, given, format), entry.weight)):
            assert isinstance(target, Tensor)
            by_parameter.setdefault(target.untyped_storage().data_ptr(), []).extend(_pieces(part, target, field))
    for pieces in by_parameter.values():
        copy = None
        for piece in sorted(pieces, key=lambda piece: piece.address):
            if copy is None or not copy.takes(piece):
                jobs.append(copy := JoinedCopy([], 0))
            copy.pieces.append(piece)
            copy.size += piece.size
    return jobs


@torch.no_grad()
def fill(weights: Iterable[tuple[WeightEntry, Fields, str]], device: torch.device, progress: Progress = iter) -> None:
    """Write each entry's share of what is given for it, which is stored in the named format."""
    jobs = _jobs(weights)
    sizes = (job.size * job.pieces[0].part.itemsize if isinstance(job, JoinedCopy) else BUFFER_BYTES for job in jobs)
    for write in read_ahead((job.read for job in progress(jobs)), device, max(sizes, default=0)):
        write()
