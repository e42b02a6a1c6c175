"""The delta rule in its chunked form, as a loop over the chunks of a prompt leaves it in the graph.

In a chunk, G is the running sum of the log decays, and token j reaches a later token i faded by exp(G[i] - G[j]). From
the state S before the chunk:

    A = rate * k k' * faded                                 only what lies below its diagonal counts
    N = (1 + A)^-1 (rate * v - rate * k * exp(G) S)         what each token adds along its key
    results = q * exp(G) S + (q k' * faded) N
    next state = S * exp(G[-1]) + (k * exp(G[-1] - G))' N

Each line is a template of its own, since a search tries the factors of all a template's products in every order.
Operands are [heads, tokens, width], where the heads are those of the whole batch.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...graph.nodes import Declined, name_of
from ..engine.apply import after
from ..engine.matcher import Search, first_match, match_window
from ..engine.operand import Operand
from ..engine.pattern import Match, Template

BY_TOKEN = "v", "q", "k", "log_decay", "rate"
_SHAPES = {"v": "h t v", "q": "h t k", "k": "h t k", "log_decay": "h t k", "rate": "h t"}
_SHAPES |= {"state": "h k v", "system": "h t t", "added": "h t v"}


def _is_later(rows: Tensor) -> Tensor:
    index = torch.arange(rows.shape[1])
    return index > index[:, None]


def _overlaps(left: Tensor, k: Tensor, log_decay: Tensor) -> Tensor:
    total = log_decay.cumsum(1)
    faded = (total[:, :, None] - total[:, None]).masked_fill(_is_later(k)[..., None], -torch.inf).exp()
    return (left[:, :, None] * k[:, None] * faded).sum(3)


def _system(k: Tensor, log_decay: Tensor, rate: Tensor) -> Tensor:
    return _overlaps(k * rate[..., None], k, log_decay)


def _added(v: Tensor, k: Tensor, log_decay: Tensor, rate: Tensor, state: Tensor, system: Tensor) -> Tensor:
    def solved(rows: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(system, rows * rate[..., None], upper=False, unitriangular=True)

    return solved(v) - solved(k * log_decay.cumsum(1).exp()) @ state


def _results(q: Tensor, k: Tensor, log_decay: Tensor, state: Tensor, added: Tensor, scale: float) -> Tensor:
    return (q * log_decay.cumsum(1).exp()) @ state * scale + _overlaps(q, k, log_decay) @ added * scale


def _masked_results(q: Tensor, k: Tensor, log_decay: Tensor, state: Tensor, added: Tensor, scale: float) -> Tensor:
    """Its mask changes nothing: `faded` is 0 there already."""
    scores = _overlaps(q * scale, k, log_decay).masked_fill(_is_later(k), 0)
    return (q * log_decay.cumsum(1).exp()) @ state * scale + scores @ added


def _next_state(k: Tensor, log_decay: Tensor, state: Tensor, added: Tensor) -> Tensor:
    to_end = log_decay.sum(1, keepdim=True) - log_decay.cumsum(1)
    return state * log_decay.sum(1).exp()[..., None] + (k * to_end.exp()).mT @ added


def _template(formula: Callable[..., Tensor]) -> Template:
    """A head may have one decay for all its columns."""
    names = [name for name in inspect.signature(formula).parameters if name in _SHAPES]
    return Template(formula, {name: _SHAPES[name] for name in names}, broadcast=("log_decay",))


SYSTEM, ADDED, NEXT_STATE = _template(_system), _template(_added), _template(_next_state)
RESULTS = _template(_results), _template(_masked_results)


class Chunk(NamedTuple):
    """`next_state` is None where nothing reads it. `nodes` are those of all the parts."""

    operands: dict[str, Operand]
    results: Match
    next_state: Match | None
    nodes: set[Node]

    @property
    def scale(self) -> float:
        return self.results.scalars["scale"]


def _agrees(part: Match, operands: dict[str, Operand]) -> bool:
    return all(operands[name].equals(own) for name, own in part.operands.items() if name in operands)


def _part_after(added: Node, templates: Sequence[Template], operands: dict[str, Operand]) -> Match | None:
    sums = (root for root in reversed(after(3)(added)) if name_of(root) == "add")
    matches = (match for root in sums for template in templates for match in Search(template, root).matches())
    return next((match for match in matches if _agrees(match, operands)), None)


def chunk_at(node: Node) -> Chunk | None:
    """The chunk whose N is this node, or None if it is no such thing."""
    added = first_match(ADDED, node)
    if added is None:
        return None
    operands = added.operands | {"added": added.window}
    system = match_window(SYSTEM, added["system"])
    if not (system and _agrees(system, operands)):
        raise Declined("a chunk's triangular system is not the delta rule's")
    results, next_state = (_part_after(node, templates, operands) for templates in (RESULTS, [NEXT_STATE]))
    if results is None:
        raise Declined("a chunk's results are not the delta rule's")
    parts = filter(None, (added, system, results, next_state))
    return Chunk(operands | results.operands, results, next_state, set().union(*(part.nodes for part in parts)))


def _follows(chunk: Chunk, before: Chunk) -> bool:
    """Whether it starts from that chunk's state, and has the next tokens of the same tensors."""
    if before.next_state is None or chunk.scale != before.scale:
        return False
    size = chunk.operands["rate"].shape[1]
    shifted = all(
        len(own.dims[1]) == 1 and own.narrowed(1, size, size).equals(chunk.operands[name])
        for name, own in before.operands.items()
        if name in BY_TOKEN
    )
    return shifted and chunk.operands["state"].equals(before.next_state.window)


def runs_of(chunks: Sequence[Chunk]) -> list[list[Chunk]]:
    """Each loop's chunks, in order."""
    runs: list[list[Chunk]] = []
    for chunk in chunks:
        if run := next((run for run in runs if _follows(chunk, run[-1])), None):
            run.append(chunk)
        else:
            runs.append([chunk])
    return runs
