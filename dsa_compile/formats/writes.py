"""Notice any write that torch makes to a tensor's memory, without reading the memory.

Version counters miss writes through `.data`, by fused optimizers and to inference tensors. So the storage is marked
copy-on-write, with no second owner. Torch clears that mark whenever it hands out a pointer that can be written through,
and with no other owner it copies and moves nothing.
"""

import functools
from typing import Any

import torch
from torch import Tensor


def _clear_marks_and_run(op: Any, written: list[int], keys: Any, *args: Any, **kwargs: Any) -> Any:
    for position in written:
        for tensor in args[position]:
            if tensor.layout == torch.strided and not tensor.is_meta:
                tensor.data_ptr()
    return op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)


@functools.cache
def watch_list_ops() -> torch.library.Library:
    """On CUDA, the foreach ops and fused optimizers write through read-only pointers. Have them clear the mark first.

    The result holds the registrations. Every call passes their dispatch key, also in inference mode.
    """
    library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if packet.startswith(("_foreach_", "_fused_")) and packet.endswith("_"):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            lists = [(i, arg) for i, arg in enumerate(op._schema.arguments) if isinstance(arg.type, torch.ListType)]
            if written := [i for i, arg in lists if arg.is_write]:
                kernel = functools.partial(_clear_marks_and_run, op, written)
                library.impl(op, kernel, "BackendSelect", with_keyset=True)
    return library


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
    if tensor.is_cuda:
        watch_list_ops()
    storage = tensor.untyped_storage()
    if torch._C._is_cow_tensor(tensor) and (stamp := getattr(storage, "_dsa_stamp", None)):  # type: ignore[attr-defined]
        return stamp
    stamp = storage._dsa_stamp = object() if watch(tensor) else None  # type: ignore[attr-defined]
    return stamp
