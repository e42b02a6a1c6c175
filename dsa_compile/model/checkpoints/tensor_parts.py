"""Parts of tensors, in files or in memory, which are cut first and read last."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ...formats.errors import DsaError
from .safetensors_file import FileTensor, Where


class LazyTensor(Protocol):
    """Values that are put together as they are read, as if a file held them."""

    @property
    def dtype(self) -> torch.dtype | str: ...

    @property
    def shape(self) -> Sequence[int]: ...

    def read_into(self, buffer: np.ndarray, where: Where) -> None: ...


class Stored(NamedTuple):
    """A part of a tensor. Nothing is read before `read`, and then no more than the part."""

    name: str
    source: Tensor | FileTensor | LazyTensor
    where: tuple[int | range, ...]
    halved: bool = False  # these are the first or the last rows of one grid of scales for gate and up

    @staticmethod
    def of(name: str, tensor: Tensor | FileTensor | LazyTensor) -> "Stored":
        return Stored(name, tensor, tuple(map(range, tensor.shape)))

    @property
    def dtype(self) -> torch.dtype | str:
        return self.source.dtype

    @property
    def itemsize(self) -> int:
        dtype = self.source.dtype
        assert isinstance(dtype, torch.dtype)
        return dtype.itemsize

    @property
    def shape(self) -> list[int]:
        return [len(run) for run in self.where if isinstance(run, range)]

    def part(self, axis: int, which: int | slice) -> "Stored":
        where: list[Any] = list(self.where)
        at = [i for i, run in enumerate(where) if isinstance(run, range)][axis]
        where[at] = where[at][which]
        return Stored(self.name, self.source, tuple(where), self.halved)

    def read(self, buffer: Tensor | None = None) -> Tensor:
        """A view, if the tensor is in memory. From a file it goes into the `buffer` of bytes, if it fits."""
        if isinstance(self.source, Tensor):
            index = tuple(slice(run.start, run.stop) if isinstance(run, range) else run for run in self.where)
            return self.source[index]
        if not isinstance(self.dtype, torch.dtype):
            raise DsaError(f"{self.name} has dtype {self.dtype}, which belongs to no known quantization")
        size = math.prod(self.shape) * self.itemsize
        if not size:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if buffer is None or len(buffer) < size:
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.read_into(buffer[:size].numpy())
        return buffer[:size].view(self.dtype).view(self.shape)

    def read_into(self, buffer: np.ndarray) -> None:
        """Fill a flat array of bytes."""
        if isinstance(self.source, Tensor):
            torch.from_numpy(buffer).view(self.source.dtype).view(self.shape).copy_(self.read())
        else:
            self.source.read_into(buffer, self.where)


class JoinedRows(NamedTuple):
    """Parts of a tensor in a file, one below the other, as if they were stored so."""

    parts: Sequence[Stored]

    @property
    def dtype(self) -> torch.dtype | str:
        return self.parts[0].dtype

    @property
    def shape(self) -> list[int]:
        rows, *rest = self.parts[0].shape
        return [rows * len(self.parts), *rest]

    def read_into(self, buffer: np.ndarray, where: Where) -> None:
        """`where` may leave out rows, and nothing else."""
        wanted, length = where[0], self.parts[0].shape[0]
        assert isinstance(wanted, range)
        rows = buffer.reshape(len(wanted), -1)
        for number, part in enumerate(self.parts):
            first = number * length
            start, stop = max(wanted.start, first), min(wanted.stop, first + length)
            if start < stop:
                own = rows[start - wanted.start : stop - wanted.start]
                part.part(0, slice(start - first, stop - first)).read_into(own.reshape(-1))


def joined(parts: Sequence[Stored]) -> Stored:
    """Equally many rows from several places in one tensor."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0].source, Tensor):
        return Stored.of(parts[0].name, torch.cat([part.read() for part in parts]))
    return Stored.of(parts[0].name, JoinedRows(parts))


Fields = dict[int, Stored]  # by DATA, SCALE and TENSOR_SCALE


def add(fields: Fields, name: str, field: int, part: Stored) -> None:
    if field in fields:
        raise DsaError(f"{name} is given twice, in {fields[field].name} and in {part.name}")
    fields[field] = part
