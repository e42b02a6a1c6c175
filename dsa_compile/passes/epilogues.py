"""Give a GEMM the epilogue that does what follows it, where its kernel has one."""

from ..graph.nodes import require
from ..patterns.linear.epilogues import FUSED, fuse
from .context import Context


def epilogues(context: Context) -> None:
    chooser, stochastic = context.chooser, context.stochastic_rounding
    for node in reversed(context.rewriter.calls(*FUSED)):
        with context.attempt(node):
            chain, forced = chooser.chain(FUSED[node.target].name), chooser.forced.get(node.target.name)
            require(chain and forced in (None, *chain), "its kernel has no stochastic rounding" * stochastic)
            context.applied(node, *fuse(context.rewriter, node, context.require_kernel, stochastic))
