"""One launch for a norm, the residual add before it and the quantization after it.

total = x + residual; y = norm(total); q = quantize(y)    ->    total, y, q = fused_norm(x, residual)
"""

from typing import Any

import torch
from torch.fx import Node

from ..ops.rows import Row, fused_norm, norm, quantize_activations
from ..patterns.aliases import accessors
from ..patterns.nodes import arguments, require, same, value
from ..patterns.operand import Operand
from ..patterns.pieces import as_rows
from .context import Context


def _residual_add(context: Context, node: Node) -> Node | None:
    """The add that makes a norm's input, if it can be delayed until the norm."""
    x: Any = node.args[0]
    total = Operand.of(x)
    if not total.result_of(torch.ops.aten.add.Tensor) or arguments(total.node)["alpha"] != 1:
        return None
    add, like = total.node, value(total.node)
    alike = all(isinstance(a, Node) and isinstance(value(a), torch.Tensor) for a in add.args[:2]) and all(
        value(a).dtype == like.dtype and same(value(a).shape, like.shape) for a in add.all_input_nodes
    )
    fits = alike and like.is_contiguous() and like.dtype == value(node).dtype and same(like.shape[-1], total.shape[-1])
    written = any(context.rewriter.aliases.writers(n) for n in (add, *add.all_input_nodes))
    return add if fits and not written and accessors(add)[0] is node else None


def _fuse(context: Context, node: Node) -> None:
    rewriter, (x, how, dtype) = context.rewriter, node.args
    assert isinstance(x, Node) and isinstance(dtype, torch.dtype)
    context.require_kernel(fused_norm, Row(x, dtype, norm=how))
    require(value(node).is_contiguous(), "")
    add, readers = _residual_add(context, node), accessors(node)

    def quantizes(reader: Any) -> bool:
        plain = reader.target is quantize_activations and reader.args[1] is None
        return plain and Operand.of(reader.args[0]).equals(Operand.of(node)) and not rewriter.aliases.writers(node)

    quantizer = next(filter(quantizes, readers), None)
    wanted = {"sum": add and len(accessors(add)) > 1, "value": readers != [quantizer], "fp8": quantizer}
    emits = tuple(name for name, needed in wanted.items() if needed)
    sources = [as_rows(Operand.of(a)) for a in add.args[:2]] if add else [Operand.of(x)]

    def build(how: Any) -> dict[str, Any]:
        first, residual, *_ = *(source.build(rewriter.tensors) for source in sources), None
        results = dict(zip(emits, fused_norm(Row(first, dtype, residual, norm=how, emits=emits))))
        return results | ({"sum": results["sum"].view(value(add).shape)} if add and "sum" in emits else {})

    results = rewriter.emit(node, build, how)
    for name, old in (("fp8", quantizer), ("value", node), ("sum", add)):
        if name in emits and not old._erased:  # type: ignore[union-attr]
            rewriter.replace(old, results[name])
    context.applied(node, " + ".join(["add"] * bool(add) + ["norm"] + ["quantization"] * bool(quantizer)))


def fuse_norm(context: Context) -> None:
    for node in context.rewriter.calls(norm):
        with context.attempt(node):
            _fuse(context, node)
