"""What can ride in a GEMM's epilogue.

(x @ W.T) * c          ->    epilogue_linear(x, None, W, alpha=c)
(x @ A.T) @ W.T        ->    epilogue_linear(x, A, W)
route(x @ W.T, ...)    ->    linear_route(x, W, ...)
"""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from ...graph.aliases import accessors, laid_out_alike
from ...graph.nodes import name_of, require, same, value
from ...graph.rewriter import Rewriter
from ...ops.epilogues import Epilogue, epilogue_linear, linear_route
from ...ops.experts import route
from ...ops.linear import quantized_linear
from ...ops.op import Op
from ..engine.operand import Operand
from .weights import router_gemm

FUSED: dict[Any, Op] = {quantized_linear: epilogue_linear, route: linear_route}
Accept = Callable[..., None]  # takes an op and its arguments, and may decline


def _scaling(node: Node) -> tuple[Node, float] | None:
    """The result's only reader and its factor, if it just multiplies all of it by a constant."""
    readers = accessors(node)
    if len(readers) != 1 or name_of(reader := readers[0]) not in ("mul", "div") or reader.kwargs:
        return None
    x, factor = reader.args
    if not isinstance(x, Node) or type(factor) not in (int, float) or not Operand.of(x).result_of(quantized_linear):
        return None
    assert isinstance(factor, int | float)
    if not (1e-30 < abs(factor) < 1e30 and laid_out_alike(value(x), value(reader))):  # alpha is a float32
        return None
    return reader, float(factor) if name_of(reader) == "mul" else 1 / factor


def _gemm_ahead(node: Node) -> Any:
    """The GEMM whose result is this one's input, and nothing else's."""
    source = Operand.of(node.args[0])
    ahead = source.node
    whole = source.result_of(quantized_linear) and same(source.shape, value(ahead).shape)
    plain = whole and isinstance(ahead.args[0], Node) and ahead.args[2] is None
    return ahead if plain and accessors(ahead) == [node] else None


def _linear(rewriter: Rewriter, node: Node, accept: Accept, stochastic: bool) -> tuple[str, bool]:
    x, weight, bias = node.args
    require(isinstance(x, Node) and bias is None, "the kernel has no bias" * stochastic)
    ahead, scaling = _gemm_ahead(node), None if stochastic else _scaling(node)  # a GEMM has one epilogue
    require(ahead or scaling or stochastic, "")
    epilogue = Epilogue(scaling[1] if scaling else 1.0, stochastic)
    args = (*ahead.args[:2], weight, epilogue) if ahead else (x, None, weight, epilogue)
    accept(epilogue_linear, *args)
    if ahead:
        rewriter.aliases.require_movable([ahead], node)
    rewriter.rebuild(node, epilogue_linear, *args)
    if scaling:
        rewriter.replace(scaling[0], scaling[0].args[0])
    done = {"FP8 quantization for the next GEMM": ahead, "alpha": scaling, "stochastic rounding": stochastic}
    return "epilogue: " + ", ".join(text for text, used in done.items() if used), bool(ahead)


def _routing(rewriter: Rewriter, node: Node, accept: Accept) -> tuple[str, bool]:
    gemm = router_gemm(node)
    rewriter.aliases.require_movable(gemm.match.nodes, node)

    def build(*rest: Any) -> Any:
        accept(linear_route, x := gemm.match["x"].build(rewriter.tensors), *rest)
        return linear_route(x, *rest)

    rewriter.rebuild(node, build, gemm.weight, *node.args[1:])
    return "epilogue: routing", False


def fuse(rewriter: Rewriter, node: Node, accept: Accept, stochastic: bool) -> tuple[str, bool]:
    """Rewrite a call of one of the `FUSED` ops. Returns what was done, and whether that is lossy."""
    require(not node._erased, "")  # the GEMM after it took it in
    return _routing(rewriter, node, accept) if node.target is route else _linear(rewriter, node, accept, stochastic)
