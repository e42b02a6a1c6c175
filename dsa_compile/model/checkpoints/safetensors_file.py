"""Read parts of the tensors in safetensors files straight into a given buffer, from any number of threads."""

import functools
import json
import math
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from ...formats.errors import DsaError

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu, "U8": torch.uint8, "I8": torch.int8}
DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "BOOL": torch.bool}
OPEN_FILES = 64
Where = Sequence[int | range]  # for each axis, one index or a run of them


class _Descriptor:
    """An open file, which closes when the last thread lets go of it."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


class Files:
    """The files of one checkpoint. Those last used stay open."""

    def __init__(self) -> None:
        self.versions: dict[Path, tuple[int, int]] = {}
        self.opened = functools.lru_cache(OPEN_FILES)(_Descriptor)

    def tensors(self, path: Path) -> Iterator[tuple[str, "FileTensor"]]:
        """From the header alone, once the safetensors library has found that it fits the file."""
        try:
            self.versions[path], file = _version(path), self.opened(path)
            safe_open(path, "numpy")
            length = int.from_bytes(os.pread(file.number, 8, 0), "little")
            header = json.loads(os.pread(file.number, length, 8))
        except (SafetensorError, OSError) as error:
            raise DsaError(f"{path} is truncated or damaged: {error}") from None
        header.pop("__metadata__", None)
        for name, found in header.items():
            dtype, start = DTYPES.get(found["dtype"], found["dtype"]), 8 + length + found["data_offsets"][0]
            yield name, FileTensor(self, path, start, dtype, found["shape"])

    def check_unchanged(self) -> None:
        """A file that was saved again may hold its tensors elsewhere than its old header said."""
        for path, version in self.versions.items():
            if not path.exists() or _version(path) != version:
                raise DsaError(f"{path} has changed since its header was read")


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class FileTensor(NamedTuple):
    files: Files
    path: Path
    start: int
    dtype: torch.dtype | str  # safetensors' name, for a type that no format uses
    shape: Sequence[int]

    def read_into(self, buffer: np.ndarray, where: Where) -> None:
        """Fill a flat array of bytes with a part of the tensor."""
        assert isinstance(self.dtype, torch.dtype)
        start, stride = self.start, self.dtype.itemsize
        counts, strides = [stride], [1]  # of bytes
        for size, run in zip(reversed(self.shape), reversed(where)):
            start += stride * (run if isinstance(run, int) else run.start)
            counts.insert(0, 1 if isinstance(run, int) else len(run))
            strides.insert(0, stride)
            stride *= size
        span = 1 + sum((count - 1) * stride for count, stride in zip(counts, strides))
        assert len(buffer) == math.prod(counts)
        try:
            file = self.files.opened(self.path)
            if span == len(buffer):
                _read_run(file, start, buffer)
            else:
                _read_columns(file, start, span, strides, buffer.reshape(counts))
        except (OSError, EOFError, ValueError) as error:
            raise DsaError(f"cannot read {self.path}: {error}") from None


def _read_run(file: _Descriptor, start: int, buffer: np.ndarray) -> None:
    done = 0
    while done < len(buffer):
        if not (count := os.preadv(file.number, [buffer[done:].data], start + done)):
            raise EOFError("it ends too early")
        done += count


def _read_columns(file: _Descriptor, start: int, span: int, strides: list[int], buffer: np.ndarray) -> None:
    """The rows are mapped, not read, so that only the wanted columns are copied out of the page cache."""
    skipped = start % mmap.ALLOCATIONGRANULARITY
    flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)  # one call fetches all pages, with no fault for each
    with mmap.mmap(file.number, skipped + span, flags, mmap.PROT_READ, offset=start - skipped) as rows:
        np.copyto(buffer, np.ndarray(buffer.shape, np.uint8, rows, skipped, strides))
