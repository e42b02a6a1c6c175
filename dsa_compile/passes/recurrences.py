"""Give a model's calls of a short convolution and of the delta rule to our kernels."""

import functools

from torch import Tensor
from torch.fx import Node

from ..graph.nodes import arguments
from ..ops.op import Op
from ..ops.recurrences import IN_MODELS, CarriedStates
from .context import PassContext


def _raise(semantic: Op, context: PassContext, node: Node) -> None:
    own = len(semantic.parameters) - 1

    def build(*tensors: Tensor) -> Tensor:
        return semantic(*tensors[:own], CarriedStates(*tensors[own:]))

    new = context.rewriter.rebuild(node, build, *arguments(node).values())
    context.applied(new, semantic.name.replace("_", " "))


def recurrences(context: PassContext) -> None:
    """A loop over the tokens, in PyTorch -> short_conv(x, states) or delta_rule(v, q, k, states)."""
    for semantic, called in IN_MODELS.items():
        context.try_each(context.rewriter.calls(called), functools.partial(_raise, semantic))
