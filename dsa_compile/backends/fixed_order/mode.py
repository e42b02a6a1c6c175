"""A dispatch mode under which every torch op is batch invariant, or is refused by name."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves, tree_map

from ...formats.errors import DsaError
from . import arithmetic, collectives
from .formulas import FORMULAS

Function = Callable[..., Any]
aten = torch.ops.aten

# These move or compare values, or round once as IEEE 754 prescribes. A name stands for its in-place form too.
_EXACT = """
    _unsafe_view _to_copy clone copy set resize fill zero cat stack flip roll repeat tril triu constant_pad_nd
    empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones new_full lift_fresh_copy
    index _unsafe_index index_select gather take embedding masked_select unsafe_split unsafe_split_with_sizes
    index_put index_copy index_fill scatter masked_fill masked_scatter slice_scatter select_scatter where
    amax amin aminmax max min argmax argmin cummax cummin any all equal nonzero count_nonzero isin searchsorted
    bucketize _unique2 _local_scalar_dense _assert_async _assert_tensor_metadata record_stream is_pinned _pin_memory
    eq ne lt le gt ge isnan isinf maximum minimum clamp clamp_min clamp_max relu abs neg sign floor ceil trunc
    add sub mul div
    wait_tensor all_gather_into_tensor all_gather_into_tensor_coalesced all_to_all_single broadcast
"""
EXACT = frozenset(_EXACT.split())
# With one of these arguments, such an op adds in no fixed order, or may round once or twice.
INEXACT_WITH = {"accumulate": False, "reduce": None, "alpha": 1, "rounding_mode": None}
UNTAGGED_POINTWISE = frozenset(["gelu", "glu", "hardswish", "log_sigmoid_forward", "floor_divide", "rsub", "polar"])
# These sum in the order of the elements on a CPU. A GPU's order follows its tiles and its atomics.
SERIAL_ON_CPU = frozenset(("cumsum", "cumprod", "index_add", "scatter_add"))
SELECTIONS: dict[Any, Function] = {
    aten.topk.default: arithmetic.stable_topk,
    aten.sort.default: arithmetic.stable_sort,
    aten.sort.stable: arithmetic.stable_sort,
}
PRODUCTS = aten.mm.default, aten.mm.dtype, aten.bmm.default, aten.bmm.dtype
SUMS: dict[Any, Function] = dict.fromkeys(PRODUCTS, arithmetic.matmul) | {
    aten.sum.default: arithmetic.summed,
    aten.sum.dim_IntList: arithmetic.summed,
    torch.ops._c10d_functional.reduce_scatter_tensor.default: collectives.reduce_scatter,
}


def refusal(what: str, why: str = "it has no form with a fixed order of sums") -> DsaError:
    return DsaError(f"batch_invariant cannot be kept for {what}: {why}")


def _stem(op: Any) -> str:
    return op.overloadpacket.__name__.removesuffix("_")


def _named(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((argument.name for argument in op._schema.arguments), args)) | kwargs


def _is_all_reduce(op: Any) -> bool:
    """torch's, or an engine's op of the same name and arguments."""
    names = [argument.name for argument in op._schema.arguments]
    return op.overloadpacket.__name__ == "all_reduce" and names[1:] == ["reduce_op", "group_name"]


@functools.cache
def _has_kernel(op: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def is_exact(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether any implementation of this call gives the same bits."""
    if op in SELECTIONS or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    if op.namespace in ("prim", "profiler"):
        return True
    if op.namespace not in ("aten", "_c10d_functional"):
        return False
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    on_integers = not any(x.is_floating_point() or x.is_complex() for x in tensors)
    on_integers &= torch.Tag.pointwise not in op.tags or _stem(op).startswith(("bitwise", "logical", "remainder", "__"))
    if op.is_view or (on_integers and not _has_kernel(op, "CompositeImplicitAutograd")):
        return True
    given = _named(op, args, kwargs)
    return _stem(op) in EXACT and all(given.get(name, usual) == usual for name, usual in INEXACT_WITH.items())


def _one_at_a_time(op: Any, *args: Any, **kwargs: Any) -> Any:
    """A pointwise op on a CPU."""
    result = op(*tree_map(arithmetic.with_gaps, args), **kwargs)
    return args[0].copy_(result) if op.overloadpacket.__name__.endswith("_") else result


def _distinct_index_add(op: Any, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if torch.cuda.is_current_stream_capturing() or len(index.unique()) < index.numel():
        raise refusal(op.name(), "a GPU adds to one row in any order")
    return op(x, dim, index, *args, **kwargs)


class FixedOrder(TorchDispatchMode):
    """Inside, what a torch op gives for a row depends neither on the other rows nor on zeros that pad a sum."""

    def run(self, op: Any, replacement: Function, args: Any, kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    def run_body(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Of a storage or exchange op of ours, which is plain PyTorch."""
        with self:
            return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_exact(op, args, kwargs):
            return op(*args, **kwargs)
        if op in SUMS or op in SELECTIONS:
            return self.run(op, SUMS.get(op) or SELECTIONS[op], args, kwargs)
        if _is_all_reduce(op):
            return self.run(op, collectives.all_reduce, args, kwargs)
        if op in FORMULAS:
            with self:
                return FORMULAS[op](*args, **kwargs)
        if _has_kernel(op, "CompositeImplicitAutograd"):
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if op.namespace == "dsa":
            return self.run_body(op, args, kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise refusal(op.name(), "it draws random numbers")
        on_gpu = any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in tree_leaves(args))
        if torch.Tag.pointwise in op.tags or (op.namespace == "aten" and _stem(op) in UNTAGGED_POINTWISE):
            if on_gpu:
                return op(*args, **kwargs)
            return self.run(op, functools.partial(_one_at_a_time, op), args, kwargs)
        if op.namespace == "aten" and _stem(op) in SERIAL_ON_CPU and not on_gpu:
            return self.run(op, op, args, kwargs)
        if op.namespace == "aten" and _stem(op) == "index_add":
            return self.run(op, functools.partial(_distinct_index_add, op), args, kwargs)
        raise refusal(op.name())


class Survey(FixedOrder):
    """On fake tensors: notes the ops that `FixedOrder` would replace, and refuses the same ones."""

    def __init__(self) -> None:
        super().__init__()
        self.replaced: list[Any] = []

    def run(self, op: Any, replacement: Function, args: Any, kwargs: Any) -> Any:
        self.replaced.append(op)
        return op(*args, **kwargs)

    def run_body(self, op: Any, args: Any, kwargs: Any) -> Any:
        return self.run(op, op, args, kwargs)


def outside_fixed_order() -> contextlib.AbstractContextManager[Any]:
    """For calling compiled code, which keeps the order by itself. Dynamo traces under no dispatch mode."""
    is_inside = isinstance(_get_current_dispatch_mode(), FixedOrder)
    return _pop_mode_temporarily() if is_inside else contextlib.nullcontext()
