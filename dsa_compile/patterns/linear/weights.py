"""Products with a stored weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...formats.arrangements import traits_of, without
from ...formats.weights import PLAIN, Weight, describe
from ...graph.nodes import arguments, name_of, require, same, value
from ...ops.linear import HeadRows
from ...ops.storage import dequantize
from ..engine.matcher import Search
from ..engine.operand import Operand
from ..engine.pattern import Match, Template

CONTRACTIONS = {"linear", "matmul", "mm", "addmm", "bmm", "einsum"}
_LINEAR = Template(lambda x, weight: F.linear(x, weight), {"x": "t k", "weight": "n k"})
_BIASED = Template(lambda x, weight, bias: F.linear(x, weight, bias), {"x": "t k", "weight": "n k", "bias": "n"})
PER_HEAD = Template(lambda x, weight: torch.einsum("thi,hio->tho", x, weight), {"x": "t h i", "weight": "h i o"})


def stored(node: Node) -> Weight:
    """The nodes that hold the weight which `node` is, or dequantizes."""
    if node.target is not dequantize:
        return Weight(node)
    given = arguments(node)
    return Weight(*(given[name] for name in Weight._fields))


class Gemm(NamedTuple):
    """x [tokens, columns] times a 2-D graph input or dequantized weight, transposed."""

    node: Node
    match: Match

    @property
    def weight(self) -> Any:
        return stored(self.match["weight"].node)


def gemm_at(node: Node) -> Gemm | None:
    """A node as a linear layer, however it is spelled. Of two operands, the one more like a weight is the weight."""
    if name_of(node) not in CONTRACTIONS or not isinstance(value(node), Tensor):
        return None

    def rank(match: Match) -> tuple[bool, ...]:
        weight = match["weight"].node
        return weight.target is dequantize, bool(weight.meta.get("static")), weight.op == "placeholder", match.in_order

    has_bias = name_of(node) == "addmm" or (name_of(node) == "linear" and len(node.all_input_nodes) > 2)
    found = [m for m in Search(_BIASED if has_bias else _LINEAR, node).matches() if value(m["weight"].node).ndim == 2]
    best = max(reversed(found), key=rank, default=None)
    return Gemm(node, best) if best and any(rank(best)[:3]) and best["weight"].through is None else None


def is_plain(gemm: Gemm | None) -> bool:
    """A product of 16-bit rows and a whole stored matrix of their dtype, with no bias."""
    if gemm is None or gemm.weight.format != PLAIN or "bias" in gemm.match.operands:
        return False
    x, weight = gemm.match["x"], gemm.match["weight"]
    whole = weight.is_whole and same(weight.shape, value(weight.node).shape) and weight.node.op == "placeholder"
    return whole and x.dtype == weight.dtype and same(value(gemm.node).shape, (x.shape[0], weight.shape[0]))


def router_gemm(route: Node) -> Gemm | None:
    """The plain product that a call of `route` takes its float32 logits from."""
    source = Operand.of(arguments(route)["logits"])
    gemm = gemm_at(source.node) if source.is_whole and source.dtype == torch.float32 else None
    return gemm if is_plain(gemm) and same(source.shape, value(source.node).shape) else None


def head_rows(weight: Operand, rows_axis: int) -> HeadRows | None:
    """A per-head operand as some rows of every head's share of a stored [heads * n, columns] matrix."""
    shape, heads = value(weight.node).shape, weight.shape[0]
    if len(shape) != 2 or weight.through or not all(isinstance(n, int) for n in (*shape, *weight.shape)):
        return None
    share, size = shape[0] // heads, weight.shape[rows_axis]
    strides = (shape[1], 1) if rows_axis == 1 else (1, shape[1])
    whole_rows = weight.shape[3 - rows_axis] == shape[1] and weight.offset % shape[1] == 0
    fits = whole_rows and shape[0] % heads == 0 and weight.has_strides(share * shape[1], *strides)
    start = weight.offset // shape[1]
    return HeadRows(stored(weight.node), heads, start, size) if fits and start + size <= share else None


def expert_weight(tensors: Callable[[Any], Any], operand: Operand) -> Weight:
    """An operand [experts, rows, columns] or [rows, columns] as a weight: all of a matrix, or a stacked part of it."""
    if operand.node.target is not dequantize:
        return Weight(operand.build(tensors))
    weight: Any = tensors(stored(operand.node))
    *_, rows, columns = operand.shape
    *lead, total, width = value(operand.node).shape
    strides = (total * width,) * len(lead) + (width, 1)
    fits = same(operand.shape, (*lead, rows, width)) and operand.has_strides(*strides)
    require(fits and operand.offset % (rows * columns) == 0, "a quantized weight is used transposed or in part")
    part = operand.offset // (rows * columns)
    scales: tuple[Any, Any]
    if weight.scale is None:
        scales = None, None
    elif weight.scale.ndim > weight.data.ndim:
        require(weight.scale.shape[-3] * rows == total, "a weight is not cut where its scales are")
        if "up_first" in traits_of(weight.format):
            part, weight = total // rows - 1 - part, weight._replace(format=without("up_first", weight.format))
        scales = weight.scale.select(-3, part), None if weight.tensor_scale is None else weight.tensor_scale[..., part]
    elif rows == total:
        return weight
    else:
        block = describe(weight.format).block_rows
        require(rows % block == 0, "a weight is cut inside a block of scales")
        scales = weight.scale.narrow(-2, part * rows // block, rows // block), weight.tensor_scale
    return Weight(weight.data.narrow(-2, part * rows, rows), *scales, *weight[3:])
