"""Let a kernel load its weights while the launch ahead of it still runs, where it declares that it `preloads`.

Under programmatic dependent launch (PDL) a kernel starts once the one ahead has seen all earlier ones end. So it may
read at once whatever none of this graph's launches writes.
"""

from torch.fx import Node
from torch.nn import Parameter

from ..backends.choose import is_decode, tokens_of
from ..graph.nodes import leaves, values
from ..ops.rows import Row
from ..passes.context import PassContext
from ..patterns.engine.operand import Operand
from .overlap import producers


def is_constant(context: PassContext, weight: Node) -> bool:
    return not producers([weight]) and not context.rewriter.aliases.writers(weight)


def _is_parameter(context: PassContext, weight: Node) -> bool:
    """No kernel that lets the next one start early writes to one of those."""
    return isinstance(context.examples.get(Operand.of(weight).node), Parameter)


def _follows_a_launch(context: PassContext, node: Node) -> bool:
    """Or else the kernel ahead is unknown, and may be the one that made the weights."""
    made_here = (context.declares(producer, "run") for producer in producers(node.all_input_nodes))
    return context.launch(node).source is not None or any(made_here)


def _is_in_decode(node: Node) -> bool:
    """A token may have several rows. A guard on their number would give the graph one more variant."""
    args = values(node.args)
    return is_decode(args[0].x.shape[0] if isinstance(args[0], Row) else tokens_of(args))


def preload_weights(context: PassContext) -> None:
    for node in [node for node in context.rewriter.graph.nodes if context.declares(node, "preloads")]:
        kernel = context.launch(node).kernel
        assert kernel is not None and kernel.preloads is not None
        weights = leaves(kernel.preloads(*node.args), Node)
        if not weights or context.launch(node).early or not _is_in_decode(node):
            continue
        is_settled = _follows_a_launch(context, node) or all(_is_parameter(context, weight) for weight in weights)
        if all(is_constant(context, weight) for weight in weights) and is_settled:
            context.schedule(node, node.args, preload=True)
            context.applied(node, "its weights are loaded while the launch ahead runs")
