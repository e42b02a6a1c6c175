"""The last step of `verify`: run Inductor's code, and hold it to the same graph run eagerly."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from ...graph.aliases import storages
from ...graph.nodes import is_aten, leaves, name_of, value
from ...ops.block_indexer import block_indexer
from ...ops.indexer import indexer
from ...ops.op import Op
from .. import torch_internals
from ..backend import compile_module, compile_rewritten, inductor_settings
from ..emit import emit
from ..options import Options
from ..pipeline import Rewritten, describe, device_of, must_propagate
from ..regions import example
from .differences import FLOAT32, HALF, differs, error, input_differs
from .replay import copied, with_derived, written_inputs

CHOICES = {"topk", "sort", "argsort", "argmax", "argmin", "max", "min"}


class RunOutcome(NamedTuple):
    results: list[Any]
    inputs: list[Any]  # as the run left them


class Finding(NamedTuple):
    """A fault of Inductor's, or with `is_tie`, a difference that rounding explains."""

    reason: str
    node: Node | None = None
    is_tie: bool = False


class _Forcing(Interpreter):
    """Runs a graph eagerly, but goes on from the given values of some nodes. `own` keeps what it had there."""

    def __init__(self, module: GraphModule, forced: dict[Node, Tensor]) -> None:
        super().__init__(module)
        self.forced, self.own = forced, dict[Node, Tensor]()

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if node in self.forced:
            self.own[node] = result
        return self.forced.get(node, result)


class InductorCheck:
    """Runs of one graph, each on its own copy of every input but the weights that nothing writes to."""

    def __init__(self, graph: GraphModule, examples: Sequence[Any], result: Rewritten) -> None:
        self.graph, self.examples = graph, examples
        self.result, self.context = result, result.context
        written = written_inputs(result.context, len(examples))
        self.private = written | {i for i, x in enumerate(examples) if not isinstance(x, torch.nn.Parameter)}
        tensors = leaves([example(node) for node in graph.graph.nodes], Tensor)
        halves = torch.is_autocast_enabled(device_of(examples).type) or any(
            t.dtype in (torch.half, torch.bfloat16) for t in tensors
        )
        self.tolerance = HALF if halves else FLOAT32

    def run(self, function: Callable[..., Any], rewritten: bool = False) -> RunOutcome:
        inputs, device = copied(self.examples, self.private), device_of(self.examples)
        args = with_derived(self.context, inputs).values() if rewritten and self.context else inputs
        with torch.random.fork_rng([device] * (device.type == "cuda")), torch.no_grad():
            return RunOutcome(leaves(function(*args), object), inputs)

    def difference(self, got: RunOutcome, want: RunOutcome) -> str | None:
        unordered = self.context and self.context.calls_of(indexer, block_indexer)  # its picks come in any order
        for i, (mine, theirs) in enumerate(zip(got.results, want.results)):
            if isinstance(theirs, Tensor):
                if unordered and not theirs.is_floating_point() and mine.shape == theirs.shape:
                    mine, theirs = mine.sort().values, theirs.sort().values
                if differs(mine, theirs, self.tolerance):
                    return (
                        f"result {i} differs from eager's, with a relative error of {error(mine, theirs):.2g} in a row"
                    )
        originals = self.graph.graph.find_nodes(op="placeholder")
        for i in sorted(i for i in self.private if isinstance(self.examples[i], Tensor)):
            pair = got.inputs[i], want.inputs[i], self.tolerance
            if input_differs(self.context, self.context.rewriter.inputs[i], *pair) if self.context else differs(*pair):
                name = torch_internals.input_marks(originals[i], None)["name"]
                return f"{name} holds other values than after eager"
        return None

    def _probes(self) -> list[Node]:
        """The computed floats that kernels and choices read. They are in memory anyway, so returning them as well
        changes no rounding.
        """
        if self.context is None:
            return []
        rewriter = self.context.rewriter
        held = set().union(*map(storages, rewriter.inputs))
        readers = (n for n in rewriter.graph.nodes if isinstance(n.target, Op) or name_of(n) in CHOICES)
        sources = dict.fromkeys(source for reader in readers for source in reader.all_input_nodes)
        floats = (n for n in sources if isinstance(value(n), Tensor) and value(n).is_floating_point())
        return sorted(n for n in floats if not storages(n) & held and not rewriter.aliases.writers(n))

    def _explain(self, got: RunOutcome, reason: str, patches: dict[str, Any]) -> Finding:
        """A last bit may flip a top-k or an FP8 code, and all that follows. So eager goes on from Inductor's values at
        each such place, and has only to agree from one to the next.
        """
        module, probes = self.result.module, self._probes()
        if module is None or not probes:
            return Finding(reason)
        output = module.graph.output_node()
        output.args = ((*leaves(output.args, object), *probes),)
        seen = self.run(compile_module(module, self.graph, patches), rewritten=True).results[-len(probes) :]
        eager = emit(module)
        twins = eager.graph.output_node().args[0][-len(probes) :]
        forcing = _Forcing(eager, dict(zip(twins, seen)))
        want = self.run(forcing.run, rewritten=True)
        for probe, twin, mine in zip(probes, twins, seen):
            if differs(mine, forcing.own[twin], self.tolerance):
                return Finding(reason, probe)
        if remaining := self.difference(got, want):
            return Finding(remaining)
        return Finding("rounding changes a choice or a quantized value, and all else agrees", is_tie=True)

    def inductor(self, options: Options) -> Finding | None:
        options = dataclasses.replace(options, cuda_graphs=False, require=())
        module, changed = self.result.module, bool(self.context and self.context.changed)
        patches = inductor_settings(self.graph, options)
        nodes = module.graph.nodes if module else ()
        if module is None or any(is_aten(n) and torch.Tag.nondeterministic_seeded in n.target.tags for n in nodes):
            patches["fallback_random"] = True  # draw what eager draws
        compiled = compile_rewritten(self.result, self.graph, patches, options)
        changed &= compiled is not None
        want = self.run(emit(module) if module and changed else self.graph, changed)
        try:
            got = self.run(compiled or torch_internals.stock_inductor(self.graph, self.examples, patches), changed)
        except Exception as failure:
            if must_propagate(failure):
                raise
            return Finding(f"it raised {describe(failure)}")
        reason = self.difference(got, want)
        return self._explain(got, reason, patches) if reason else None
