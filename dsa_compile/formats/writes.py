"""Notice any write that torch makes to a tensor's memory, without reading the memory.

Version counters miss writes through `.data`, by fused optimizers and to inference tensors. So the storage is marked
copy-on-write, with no second owner. Torch clears that mark whenever it hands out a pointer that can be written through,
and with no other owner it copies and moves nothing.
"""

import torch
from torch import Tensor


def watch(tensor: Tensor) -> bool:
    """Set the mark, and forget what has cleared it. False for memory that torch's allocator does not own alone."""
    if torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
        return True
    if not tensor.untyped_storage().resizable():  # it is borrowed, or a NumPy array was made of it
        return False
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # it is shared with another process
        return False
    return True


def is_owned_by_torch(tensor: Tensor) -> bool:
    """Whether only torch, in this process, has been given the tensor's memory."""
    is_owned = watch(tensor)
    tensor.data_ptr()  # clears the mark, which would hide an earlier write
    return is_owned


def write_stamp(tensor: Tensor) -> object | None:
    """An object that stays the same until the tensor's memory may have been written. None if that cannot be told."""
    storage = tensor.untyped_storage()
    if torch._C._is_cow_tensor(tensor) and (stamp := getattr(storage, "_dsa_stamp", None)):  # type: ignore[attr-defined]
        return stamp
    stamp = storage._dsa_stamp = object() if watch(tensor) else None  # type: ignore[attr-defined]
    return stamp
