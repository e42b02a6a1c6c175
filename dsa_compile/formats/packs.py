"""Weights that live side by side in one allocation, with no second copy.

Each member keeps a storage object of its own, cut from the pack's, so saving, copying and other compilers see ordinary
tensors, and in-place updates land in the pack. One compiled graph serves every instance of a module, so the pack is
looked up from each call's own arguments.
"""

import functools
import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .errors import DsaError
from .sharing import other_viewer

logger = logging.getLogger(__name__)
ALIGNMENT = 16  # compiled GPU code assumes that an input starts on such a boundary


@dataclass
class Pack:
    tensor: Tensor
    rows: tuple[int, ...]
    pointers: tuple[int, ...]
    members: tuple[Any, ...]  # weak references
    runs: dict[tuple[int, ...], Tensor]  # the views handed out so far, by their members' addresses
    is_captured: bool = False  # whether a CUDA graph reads it

    @property
    def is_intact(self) -> bool:
        members = [reference() for reference in self.members]
        return all(m is not None and m.data_ptr() == pointer for m, pointer in zip(members, self.pointers))

    def run_of(self, pointers: tuple[int, ...], rows: int) -> Tensor | None:
        """The rows of consecutive members."""
        if pointers not in self.runs and pointers[0] in self.pointers:
            first = self.pointers.index(pointers[0])
            if self.pointers[first : first + len(pointers)] == pointers:
                self.runs[pointers] = self.tensor.narrow(
                    0, sum(self.rows[:first]), sum(self.rows[first:][: len(pointers)])
                )
        run = self.runs.get(pointers)
        return run if run is not None and run.shape[0] == rows else None


def pack_of(weight: Tensor) -> Pack | None:
    return getattr(weight.untyped_storage(), "_dsa_pack", None)


def _found(members: Sequence[Tensor]) -> Tensor | None:
    """Runs on every call. Dynamo may not notice `p.data = p.data.T`, which keeps the address."""
    pack, pointers = pack_of(members[0]), tuple([m.is_contiguous() and m.data_ptr() for m in members])
    run = pack.run_of(pointers, sum([m.shape[0] for m in members])) if pack else None
    return run if run is not None and run.dtype is members[0].dtype else None


def obstacle(members: Sequence[Tensor]) -> str | None:
    """Why these tensors, in this order, can be neither found in a pack nor moved into one."""
    packs = [pack_of(m) for m in members]
    rows = tuple(len(m) for m in members)
    if any(m.untyped_storage().nbytes() != m.nbytes or not m.is_contiguous() for m in members):
        return "a weight is a view of a larger tensor, which moving it would cut it off from"
    if len({id(m.untyped_storage()) for m in members}) < len(members):
        return "two of the weights are tied"
    if _found(members) is not None:
        return None
    if any(pack and (pack.rows != rows or pack.is_captured) and pack.is_intact for pack in packs):
        return "another compiled graph has packed one of these weights with different neighbours"
    for member, pack in zip(members, packs):
        if viewer := other_viewer(member, ours=bool(pack and member.data_ptr() in pack.pointers)):
            return f"{viewer}, which moving the weight would cut it off from"
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("dsa: weights are concatenated on every call, because %s", reason)


def concatenated(members: Sequence[Tensor]) -> Tensor:
    return torch.cat([m.view(torch.uint8) if m.itemsize == 1 else m for m in members]).view(members[0].dtype)


def packed(*members: Tensor) -> tuple[Tensor]:
    """The members' rows as one tensor. The first call moves them into it."""
    capturing = members[0].is_cuda and torch.cuda.is_current_stream_capturing()
    if (run := _found(members)) is not None:
        if capturing and (pack := pack_of(members[0])):
            pack.is_captured = True
        return (run,)
    if reason := obstacle(members):
        _warn_once(reason)
        with torch.no_grad():
            return (concatenated(members),)
    if capturing:
        raise DsaError("weights cannot be packed during CUDA graph capture: call the model once before capturing")
    # Packing in the caller's inference mode would make the parameters unusable for autograd.
    with torch.inference_mode(all(m.is_inference() for m in members)), torch.no_grad():
        whole = concatenated(members)
        storage, start = whole.untyped_storage(), 0
        for member in members:
            member.data = whole.new_empty(0).set_(
                storage[start : start + member.nbytes], 0, member.shape, member.stride()
            )
            start += member.nbytes
    pointers = tuple(m.data_ptr() for m in members)
    pack = Pack(whole, tuple(map(len, members)), pointers, tuple(map(weakref.ref, members)), {pointers: whole})
    for member in members:
        member.untyped_storage()._dsa_pack = pack  # type: ignore[attr-defined]
    return (whole,)
