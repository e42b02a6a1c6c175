"""Whether anything but a tensor itself can see its memory. Only then may the tensor be moved unnoticed."""

import functools
import sys
from pathlib import Path

import torch
from torch import Tensor

from .writes import is_owned_by_torch


def _references(tensor: Tensor) -> tuple[int, int]:
    """To its storage: from other tensors, and from Python."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


@functools.cache
def _references_when_alone() -> tuple[int, int]:
    return _references(torch.empty(1, device="cpu"))


def has_alias(tensor: Tensor) -> bool:
    return any(count > alone for count, alone in zip(_references(tensor), _references_when_alone()))


def _in_private_file_mapping(address: int) -> bool:
    """As a checkpoint that was loaded with mmap is. Writes to such memory reach nobody else."""
    maps = Path("/proc/self/maps")
    for line in maps.read_text(errors="replace").splitlines() if maps.exists() else ():
        span, permissions, _, _, inode, *_ = line.split()
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end:
            return permissions.endswith("p") and inode != "0"
    return False


def other_viewer(weight: Tensor, ours: bool) -> str | None:
    """Who else sees a weight's memory, as a clause. `ours` says that its storage is one that we cut from a pack."""
    if has_alias(weight):
        return "another tensor shares a weight's memory (a view, a tied weight or a state_dict)"
    on_host = weight.device.type == "cpu"
    if on_host and (weight.is_shared() or weight.is_pinned()):
        return f"a weight is in {'shared' if weight.is_shared() else 'pinned'} memory"
    if ours or is_owned_by_torch(weight) or (on_host and _in_private_file_mapping(weight.data_ptr())):
        return None
    return "a weight's memory belongs to something outside torch, such as a NumPy array or another process"
