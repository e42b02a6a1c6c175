"""The last edits to a plan under `batch_invariant`: kernels that suit a size and give the same bits, and a fixed order
for the ops that are left to Inductor.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.node import map_aggregate

from ..backends.fixed_order.formulas import FORMULAS
from ..backends.fixed_order.mode import PRODUCTS, Survey, is_exact, refusal
from ..formats.errors import DsaError
from ..graph.aliases import written_by
from ..graph.nodes import (
    arguments,
    input_of,
    is_all_reduce,
    is_aten,
    leaves,
    name_of,
    size_hint,
    source_line,
    value,
    values,
)
from ..graph.rewriter import restrided
from ..ops.exchange import c10d
from ..ops.op import op
from ..passes.context import PassContext, is_kernel


def same_bits(context: PassContext) -> None:
    """An invariant kernel -> the table's usual choice at this size, where its contract says that the bits are equal."""
    for node in [node for node in context.rewriter.graph.nodes if context.chooser.invariant and is_kernel(node)]:
        launch = context.chooser.stand_in(context.launch(node), values(node.args))
        if launch.stands_in_for:
            context.rewriter.retarget(node, launch)
            context.applied(node, f"{launch.provider} stands in for {launch.stands_in_for}")


def _writes_first(target: Any) -> bool:
    first = target._schema.arguments[0].alias_info
    return bool(first and first.is_write)


def _written_out(target: Any) -> Any:
    """A composite op such as SDPA would pick a fused kernel before any dispatch mode sees it."""
    return FORMULAS.get(target, target)


def _call(args: tuple[Any, ...], kwargs: Mapping[str, Any], target: Any) -> Any:
    results = _written_out(target)(*args, **kwargs)
    if _writes_first(target):
        return []
    return map_aggregate(results, lambda x: x.contiguous())


@op(shapes=_call, writes=lambda args, kwargs, target: [args[0]] * _writes_first(target))
def fixed_order(args: tuple[Any, ...], kwargs: Mapping[str, Any], target: Any) -> Any:
    """One of torch's ops. As any reference of an invariant launch does, it runs under `FixedOrder`."""
    return _call(args, kwargs, target)


def exchanged_by(node: Node) -> str | None:
    """The name of the collective behind a call of `fixed_order`, if it is one."""
    name = arguments(node)["target"].overloadpacket.__name__
    return name if name in ("all_reduce", "reduce_scatter_tensor", "combine") else None


def _of_fixed_size(item: Any) -> Any:
    """Running a composite op on symbolic sizes would add guards."""
    if isinstance(item, Tensor):
        shape, strides = (list(map(size_hint, sizes)) for sizes in (item.shape, item.stride()))
        return torch.empty_strided(shape, strides, dtype=item.dtype, device=item.device)
    return item.node.hint if isinstance(item, torch.SymInt | torch.SymFloat) else item


def _inexact_parts(context: PassContext, node: Node) -> list[Any]:
    """The ops behind a node that `FixedOrder` replaces. Raises if it refuses one."""
    args, kwargs = values((node.args, node.kwargs))
    if is_exact(node.target, args, kwargs):
        return []
    with context.rewriter.fake_mode:
        args, kwargs = map_aggregate((args, kwargs), _of_fixed_size)
        with Survey() as survey:
            results = _written_out(node.target)(*args, **kwargs)
    if [x.dtype for x in leaves(results, Tensor)] != [x.dtype for x in leaves(value(node), Tensor)]:
        raise refusal(name_of(node), "it runs under autocast")
    return survey.replaced


def _sums_over_dynamic_size(node: Node) -> bool:
    shapes = [x.shape for x in leaves(values(node.all_input_nodes), Tensor)]
    return bool(free_symbols(shapes) - free_symbols([x.shape for x in leaves(value(node), Tensor)]))


def _take_out(context: PassContext, node: Node, parts: list[Any]) -> None:
    rewriter, written = context.rewriter, written_by(node)
    on_gpu = any(x.is_cuda for x in leaves(value(node), Tensor))
    if on_gpu and not set(parts).isdisjoint(PRODUCTS) and _sums_over_dynamic_size(node):
        raise refusal(name_of(node), "it sums over a size that differs between steps, and no kernel takes it")
    if written not in ([], [input_of(node)]):
        raise refusal(name_of(node), "it writes its result to an argument")

    def build(args: Any, kwargs: Any) -> Any:
        args, kwargs = map_aggregate((args, kwargs), lambda x: float(x) if isinstance(x, torch.SymFloat) else x)
        results, like = fixed_order(tuple(args), dict(kwargs), node.target), value(node)
        if written:
            return args[0]
        return restrided(results, like) if isinstance(like, Tensor) else list(map(restrided, results, like))

    context.applied(node, f"{name_of(node)} in a fixed order")
    for wait in [user for user in node.users if user.target is c10d.wait_tensor.default]:
        rewriter.replace(wait, node)
    rewriter.rebuild(node, build, node.args, node.kwargs)


def fix_orders(context: PassContext) -> None:
    """Take out each op whose bits could depend on the sizes.

    On a GPU that leaves Inductor the pointwise ones, which it is told to round one by one.
    """
    context.changed = True
    for node in list(context.rewriter.graph.nodes):
        if node._erased or not is_aten(node) or value(node) is None:
            continue
        try:
            if parts := [node.target] if is_all_reduce(node) else _inexact_parts(context, node):
                _take_out(context, node, parts)
        except DsaError as error:
            raise DsaError(f"{error} ({source_line(node) or name_of(node)})") from None
