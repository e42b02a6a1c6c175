"""Give a GEMM the epilogue that does what follows it, where its kernel has one.

(x @ W.T) * c          ->    epilogue_linear(x, None, W, alpha=c)
(x @ A.T) @ W.T        ->    epilogue_linear(x, A, W)
route(x @ W.T, ...)    ->    linear_route(x, W, ...)
"""

from typing import Any

from torch import Tensor
from torch.fx import Node

from ..formats.weights import Weight
from ..graph.aliases import accessors, laid_out_alike
from ..graph.nodes import arguments, input_of, name_of, require, same, value
from ..ops.epilogues import Epilogue, epilogue_linear, linear_route
from ..ops.experts import route
from ..ops.linear import quantized_linear
from ..ops.op import Op
from ..patterns.engine.operand import Operand
from ..patterns.linear.weights import router_gemm
from .context import PassContext


def _scaling(gemm: Node) -> tuple[Node, float] | None:
    """The result's only reader and its factor, if it just multiplies all of it by a constant."""
    readers = accessors(gemm)
    if len(readers) != 1 or name_of(reader := readers[0]) not in ("mul", "div") or reader.kwargs:
        return None
    x, factor = arguments(reader)["self"], arguments(reader)["other"]
    if not isinstance(x, Node) or type(factor) not in (int, float) or not Operand.of(x).result_of(quantized_linear):
        return None
    if not (1e-30 < abs(factor) < 1e30 and laid_out_alike(value(x), value(reader))):  # alpha is a float32
        return None
    return reader, float(factor) if name_of(reader) == "mul" else 1 / factor


def _is_bare(gemm: Node) -> bool:
    """Whether it takes unquantized rows and adds no bias."""
    given = arguments(gemm)
    return isinstance(given["x"], Node) and given["bias"] is None


def _gemm_ahead(gemm: Node) -> Node | None:
    """The GEMM whose result is this one's input, and nothing else's."""
    source = Operand.of(arguments(gemm)["x"])
    ahead = source.node
    whole = source.result_of(quantized_linear) and same(source.shape, value(ahead).shape)
    return ahead if whole and _is_bare(ahead) and accessors(ahead) == [gemm] else None


def _may_become(context: PassContext, op: Op, fused: Op) -> bool:
    """Whether `fused` has a kernel, from the provider that the options ask for `op` if they ask for one."""
    providers = context.chooser.chain(fused.name)
    return bool(providers) and context.chooser.forced.get(op.name) in (None, *providers)


def _linear_epilogue(context: PassContext, gemm: Node) -> None:
    rewriter, stochastic = context.rewriter, context.stochastic_rounding
    has_kernel = _may_become(context, quantized_linear, epilogue_linear)
    if stochastic:
        require(has_kernel, "its kernel has no stochastic rounding")
        require(_is_bare(gemm), "the kernel has no bias")
    if not (has_kernel and _is_bare(gemm)):
        return
    ahead = _gemm_ahead(gemm)
    scaled, alpha = (None if stochastic else _scaling(gemm)) or (None, 1.0)  # a GEMM has one epilogue
    if not (ahead or scaled or stochastic):
        return
    first_weight = arguments(ahead)["weight"] if ahead else None
    args = arguments(ahead or gemm)["x"], first_weight, arguments(gemm)["weight"], Epilogue(alpha, stochastic)
    context.require_kernel(epilogue_linear, *args)
    if ahead:
        rewriter.aliases.require_movable([ahead], gemm)
    rewriter.rebuild(gemm, epilogue_linear, *args)
    if scaled:
        rewriter.replace(scaled, input_of(scaled))
    steps = {"FP8 quantization for the next GEMM": ahead, "alpha": scaled, "stochastic rounding": stochastic}
    context.applied(gemm, "epilogue: " + ", ".join(step for step, is_done in steps.items() if is_done), bool(ahead))


def _routing_epilogue(context: PassContext, node: Node) -> None:
    rewriter, given, gemm = context.rewriter, arguments(node), router_gemm(node)
    if gemm is None:
        return
    rewriter.aliases.require_movable(gemm.match.nodes, node)

    def build(weight: Weight, bias: Tensor | None) -> Any:
        args = gemm.match["x"].build(rewriter.tensors), weight, bias, given["routing"]
        context.require_kernel(linear_route, *args)
        return linear_route(*args)

    rewriter.rebuild(node, build, gemm.weight, given["bias"])
    context.applied(node, "epilogue: routing")


def epilogues(context: PassContext) -> None:
    calls = context.rewriter.calls
    context.try_each(reversed(calls(quantized_linear)), _linear_epilogue)  # a GEMM may take in the one ahead of it
    if _may_become(context, route, linear_route):
        context.try_each(calls(route), _routing_epilogue)
