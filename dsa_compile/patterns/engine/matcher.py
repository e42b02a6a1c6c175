"""Match a plain PyTorch function against a graph, and say why when it nearly does.

The function is traced and put in canonical form just as the graph is. Structure is matched first, with backtracking.
Axes are matched last: a graph axis plays the role of the pattern axis that occurs in the same places, so a role may be
played by several axes (batch and sequence) or by none (one token).
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...graph.aliases import is_view, writers_of
from ...graph.nodes import Declined, call_of, index_of, input_of, is_item, name_of, require, same, value
from ...ops.formula import Formula
from ...ops.op import Op
from .axes import CASTS, VIEWS, Axis, Index, View, atoms, hint, walk_back
from .capture import captures
from .operand import Operand
from .pattern import HOLE, KINDS, Leaf, Match, Template, multiplied
from .terms import COMMUTATIVE, CREATORS, LENGTHS, Apply, Product, negated, read

SCALINGS = 6  # how many a product is read through; the rest stay in its operands, which keeps the search linear


class AxisLink(NamedTuple):
    """Axes of the pattern and of the graph that occur in one place."""

    place: str
    pattern: tuple[Index, ...]
    graph: tuple[Index, ...]
    ordered: bool = False
    leaf: str | None = None


class Flaw(NamedTuple):
    """One wrong function. Matching goes on past it, to learn whether it is all that is wrong."""

    reason: str


class Miss(NamedTuple):
    """How much of the pattern had matched, from 0 to 1, and what went wrong then. With no reason, nothing did."""

    progress: float
    reason: str | None

    @property
    def is_whole(self) -> bool:
        """Whether the structure was all there, and an axis, a dtype or one function is what differs."""
        return self.progress >= 1


class Bound(NamedTuple):
    """A leaf or a function of the pattern, and the graph's value that it matched."""

    wanted: Any
    found: Any


class Constant(NamedTuple):
    """A constant of the graph's, and the name of the pattern's argument that captured it, if one did."""

    name: str | None
    number: float


NO_MISS = Miss(-1, None)
ONE_FLAW, TURNED_DOWN = 1.5, 2  # the progress of misses whose structure was all there
# What a search has learned so far: the nodes that it passed, the pattern's terms that it matched, each `Formula` that
# fills a hole, and records of the kinds above.
Facts = tuple[Any, ...]


def _of_kind(facts: Facts, kind: Any) -> list[Any]:
    return [fact for fact in facts if isinstance(fact, kind)]


def _describe(term: Any) -> str:
    if isinstance(term, View):
        return name_of(term.node)
    if isinstance(term, Apply):
        return "a mask" if term.op == "where" else term.op
    return "a product" if isinstance(term, Product) else f"{term:g}"


def _is_unary(term: Any) -> bool:
    """A pointwise function of one tensor."""
    if not isinstance(term, Apply) or not term.args or term.along:
        return False
    _, *others = term.args
    return all(isinstance(other, float) for other in others)


def _read_with(node: Node, depth: int = 3) -> Iterator[Node]:
    """Inputs that a rule may have folded into a node's form, as in `x * sigmoid(x)` and `1 / sqrt(x)`."""
    for source in node.all_input_nodes:
        if name_of(source) in ("sigmoid", "sqrt", "exp", *LENGTHS):
            yield source
        elif depth and name_of(source) in VIEWS | {"mul", "div"}:
            yield from _read_with(source, depth - 1)


def _cone(root: Node, operands: Collection[Operand]) -> set[Node]:
    """Every node whose value goes into `root`'s, back to the operands."""
    ends = {operand.node for operand in operands if operand.through != "rows"}
    found, pending = set(), [root]
    while pending:
        node = pending.pop()
        if node in found or node in ends or node.op != "call_function":
            continue
        found.add(node)
        if name_of(node) in VIEWS | CASTS:  # any other tensor that they take gives only a shape or a dtype
            pending.append(input_of(node))
        elif name_of(node) not in CREATORS:
            pending += node.all_input_nodes
    return found


def _counterpart(extra: Node, wanted: Node, found: Node) -> Node | None:
    """The graph's node for a further result of a pattern, given that the pattern's `wanted` matched `found`."""
    if extra is wanted:
        return found
    if not all(map(is_item, (extra, wanted, found))) or call_of(extra) is not call_of(wanted):
        return None
    siblings = call_of(found).users  # such as a top-k's other half
    return next((item for item in siblings if index_of(item) == index_of(extra)), None)


def _count(indices: Sequence[Index]) -> Any:
    return math.prod(axis.size for axis in atoms(indices))


class Search:
    """All ways in which a pattern matches at one root. `miss` is the closest failure."""

    def __init__(self, pattern: Template, root: Node, anchor: Node | None = None) -> None:
        self.pattern, self.traced, self.root, self.anchor = pattern, pattern.traced, root, anchor
        self.miss = NO_MISS
        # Rounding to the result's own precision along the way is the kernel's to keep or skip; any other is meaning.
        self.rounds_to = value(root).dtype

    def reaches_anchor(self, facts: Facts) -> bool:
        if self.anchor and isinstance(self.anchor.target, Op):  # a semantic op can only be an operand
            return any(isinstance(b.wanted, Leaf) and b.found.node is self.anchor for b in _of_kind(facts, Bound))
        seen = (n for fact in facts if isinstance(fact, Node) for n in (fact, *_read_with(fact)))
        return self.anchor is None or any(node is self.anchor for node in seen)

    def fail(self, facts: Facts, reason: str) -> None:
        if not self.reaches_anchor(facts) or any(isinstance(fact, Flaw) for fact in facts):
            return
        progress = sum(isinstance(f, Leaf | Apply) for f in facts) / self.traced.size
        self.refuse(reason, progress)

    def canonical(self, term: Any) -> tuple[Any, Facts]:
        """A term of the graph in canonical form, and the nodes that were passed to read it so."""
        seen: list[Node] = []
        while True:
            if isinstance(term, View):
                view = walk_back(term, self.rounds_to, seen.append)
                if (term := read(view)) is None:
                    return view, tuple(seen)
                seen += [view.node, *(view.node.all_input_nodes if name_of(view.node) == "topk" else ())]
            elif isinstance(term, Product) and len(term.factors) == 1 and term.scale == 1 and not atoms(term.summed):
                term = term.factors[0]
            else:
                return term, tuple(seen)

    def products(
        self, done: Product, todo: tuple[Any, ...], count: int, seen: Facts, scalings: int = SCALINGS
    ) -> Iterator[tuple[Product, Facts]]:
        """Ways to read a term as a product of `count` factors, the most opened-up first."""
        if not todo:
            if len(done.factors) == count:
                yield done, seen
        elif len(done.factors) + len(todo) <= count:
            inner, nodes = self.canonical(todo[0])
            if isinstance(inner, Product) and inner.factors and (left := scalings - (len(inner.factors) == 1)) >= 0:
                opened = multiplied(done, inner._replace(factors=()))
                yield from self.products(opened, inner.factors + todo[1:], count, seen + nodes, left)
            if not isinstance(todo[0], Product):
                yield from self.products(multiplied(done, todo[0]), todo[1:], count, seen, scalings)

    def number(self, wanted: float, found: float, facts: Facts) -> Iterator[Facts]:
        name = None
        if marker := self.traced.markers.get(wanted):
            name, found = marker.name, marker.form(found)
            wanted = next((earlier.number for earlier in _of_kind(facts, Constant) if earlier.name == name), found)
        if math.isclose(wanted, found, rel_tol=1e-9):
            yield (*facts, Constant(name, found))
        else:
            self.fail(facts, f"found the constant {found:g} where {wanted:g} was expected")

    def each(self, patterns: Sequence[Any], terms: Sequence[Any], facts: Facts, any_order: bool) -> Iterator[Facts]:
        """Ways to match each of `patterns` with one of `terms`."""
        if not patterns:
            yield facts
            return
        for i in range(len(terms) if any_order else 1):
            for more in self.unify(patterns[0], terms[i], facts):
                yield from self.each(patterns[1:], (*terms[:i], *terms[i + 1 :]), more, any_order)

    def unify(self, pattern: Any, term: Any, facts: Facts) -> Iterator[Facts]:
        """Ways to match one term of the pattern with one of the graph, each as `facts` and what it adds to them."""
        if isinstance(pattern, Leaf):
            yield from self.unify_leaf(pattern, term, facts)
        elif isinstance(pattern, Product):
            yield from self.unify_product(pattern, term, facts)
        elif isinstance(pattern, Apply) and pattern.op == HOLE:
            if isinstance(term, View):
                yield from self.unify_hole(pattern, term, facts)
        else:
            found, nodes = self.canonical(term)
            if isinstance(pattern, float) and isinstance(found, float):
                yield from self.number(pattern, found, facts + nodes)
            elif isinstance(pattern, Apply) and isinstance(found, Apply) and pattern.op == found.op:
                yield from self.unify_function(pattern, found, facts + nodes)
            else:
                yield from self.pass_over_flaw(pattern, found, facts + nodes)

    def unify_leaf(self, pattern: Leaf, term: Any, facts: Facts) -> Iterator[Facts]:
        if not isinstance(term, View):
            self.fail(facts, f"found {_describe(term)} where the tensor {pattern.name} was expected")
            return
        seen: list[Node] = []
        view = walk_back(term, None, seen.append)
        link = AxisLink(pattern.name, pattern.dims, view.dims, leaf=pattern.name)
        yield (*facts, *seen, pattern, link, Bound(pattern, view))

    def unify_function(self, pattern: Apply, found: Apply, facts: Facts) -> Iterator[Facts]:
        pairs = zip(pattern.along, found.along)
        links = (AxisLink(f"what {found.op} {role}", (a,), (b,), True) for (role, a), (_, b) in pairs)
        facts = (*facts, pattern, *links, Bound(pattern.source, found.source))
        if len(pattern.args) == len(found.args):
            yield from self.each(pattern.args, found.args, facts, found.op in COMMUTATIVE)
        if found.op == "where":
            condition, chosen, other = found.args
            yield from self.each(pattern.args, (negated(condition), other, chosen), facts, False)

    def pass_over_flaw(self, pattern: Any, found: Any, facts: Facts) -> Iterator[Facts]:
        wanted = "a constant" if isinstance(pattern, float) else _describe(pattern)
        flaw = Flaw(f"found {_describe(found)} where {wanted} was expected")
        self.fail(facts, flaw.reason)
        if _is_unary(pattern) and _is_unary(found) and not _of_kind(facts, Flaw):
            (wanted_input, *_), (found_input, *_) = pattern.args, found.args
            yield from self.unify(wanted_input, found_input, (*facts, flaw))

    def unify_hole(self, pattern: Apply, term: View, facts: Facts) -> Iterator[Facts]:
        """Inputs take the hole's arguments in the order in which they lie. One that is missing repeats another."""
        for found in captures(term, self.rounds_to, len(pattern.args)):
            inputs = sorted(found.inputs, key=lambda view: (view.node, [hint(i.offset) for i in view.dims]))
            for order in itertools.permutations(inputs):
                formula = found.formula().on_inputs([order.index(view) for view in found.inputs])
                terms = list(itertools.islice(itertools.cycle(order), len(pattern.args)))
                filled = (*facts, *found.nodes, *found.passed, pattern, formula)
                yield from self.each(pattern.args, terms, filled, False)

    def unify_product(self, pattern: Product, term: Any, facts: Facts) -> Iterator[Facts]:
        wanted = sorted(pattern.factors, key=lambda factor: isinstance(factor, Leaf))
        for found, nodes in self.products(Product(()), (term,), len(wanted), ()):
            ratio = _count(found.summed if pattern.averaged else ()), _count(found.averaged)
            if not same(*ratio) and not all(isinstance(n, int) and n for n in ratio):
                continue
            scale = found.scale * (1 if same(*ratio) else ratio[0] / ratio[1])
            summing = AxisLink("what is summed", pattern.summed, found.summed)
            for more in self.each(wanted, found.factors, (*facts, *nodes, summing), True):
                yield from self.number(pattern.scale, scale, more)
        found = self.canonical(term)[0]
        self.fail(facts, f"found {_describe(found)} where a product of {len(wanted)} was expected")

    def roles(self, links: list[AxisLink]) -> dict[Axis, list[Axis]]:
        """The graph axes that play each pattern axis."""
        places: tuple[dict[Axis, set[int]], ...] = defaultdict(set), defaultdict(set)
        for i, link in enumerate(links):
            for side, indices in zip(places, (link.pattern, link.graph)):
                for axis in atoms(indices):
                    side[axis].add(i)
        optional = {i for i, link in enumerate(links) if link.leaf in self.pattern.broadcast}
        roles: dict[Axis, list[Axis]] = {axis: [] for axis in places[0]}
        for axis, where in reversed(places[1].items()):
            fitting = [role for role, wanted in places[0].items() if wanted == where]
            fitting = fitting or [role for role, wanted in places[0].items() if wanted - optional <= where <= wanted]
            if not fitting:
                nearest = min(places[0].values(), key=lambda wanted: len(wanted ^ where))
                differing = dict.fromkeys(links[i].place for i in sorted(nearest ^ where))
                raise Declined(
                    f"an axis of size {axis.size} is not where the formula has it: see {', '.join(differing)}"
                )
            # Among roles that look alike, the inner ones take one axis each and the outermost takes the rest.
            roles[next((role for role in fitting[:0:-1] if not roles[role]), fitting[0])].insert(0, axis)
        for link in links:
            played = [axis for role in atoms(link.pattern) for axis in roles[role]]
            require(not link.ordered or played == list(atoms(link.graph)), f"{link.place} is in another order")
        return roles

    def bind_operand(self, name: str, uses: list[tuple[Leaf, Operand]], links: list[AxisLink]) -> Operand:
        """The one tensor that stands for an argument in all the places where the formula uses it."""

        def blurred(operand: Operand, leaf: Leaf) -> Operand:
            """Merge neighbouring dimensions that occur in the same places, as nothing tells where one ends."""
            places = [[set(index.axes) <= set(atoms(link.pattern)) for link in links] for index in leaf.dims]
            for dim in reversed(range(len(places) - 1)):
                operand = operand.merged(dim, dim + 1) if places[dim] == places[dim + 1] else operand
            return operand

        operand = max((use for _, use in uses), key=lambda use: sum(map(bool, use.dims)))
        agree = all(operand.equals(use) or blurred(operand, leaf).equals(blurred(use, leaf)) for leaf, use in uses)
        require(agree, f"two different tensors stand for {name}")
        kind = KINDS[self.pattern.shapes[name].rpartition(":")[0]]
        is_float = operand.dtype.is_floating_point or operand.dtype.is_complex
        fits = is_float == kind.is_floating_point and (operand.dtype == torch.bool) == (kind == torch.bool)
        require(fits, f"{name} is {operand.dtype}")
        return operand

    def conclude(self, start: View, facts: Facts) -> Match:
        """Once the structure has matched: give the axes their roles, and bind the arguments and results."""
        links = _of_kind(facts, AxisLink)
        roles = self.roles(links)

        def played(*indices: Index) -> list[Axis]:
            return [axis for role in atoms(indices) for axis in roles[role]]

        uses: dict[str, list[tuple[Leaf, Operand]]] = defaultdict(list)
        further: dict[Node, dict[Node, Any]] = {extra: {} for extra in self.traced.extras}
        for wanted, found in _of_kind(facts, Bound):
            if isinstance(wanted, Leaf):
                uses[wanted.name].append((wanted, Operand.bind(found, [played(index) for index in wanted.dims])))
            elif wanted:
                for extra in self.traced.extras:
                    if node := _counterpart(extra, wanted.node, found.node):
                        further[extra].setdefault(node, (found._replace(node=node), played(*wanted.dims)))
        operands = {name: self.bind_operand(name, places, links) for name, places in uses.items()}

        results = {self.root: (start, played(*self.traced.root.dims))}
        for candidates in further.values():
            require(candidates, "one of its results is missing")
            require(len(candidates) == 1, "one of its results is computed twice")
            results |= candidates

        integers = {marker.name for marker in self.traced.markers.values() if marker.is_integer}
        captured = [constant for constant in _of_kind(facts, Constant) if constant.name]
        scalars = {name: int(number) if name in integers else number for name, number in captured}
        nodes = _cone(self.root, operands.values()) | set(_of_kind(facts, Node))
        dims = [played(index) for index in self.traced.root.dims]
        return Match(self.root, operands, scalars, nodes, list(results.values()), _of_kind(facts, Formula), dims)

    def matches(self) -> Iterator[Match]:
        for match in self.unguarded():
            match.guard_floats()
            yield match

    def unguarded(self) -> Iterator[Match]:
        """For a caller that may decline, and calls `guard_floats` on the match that it uses."""
        start = View.of(self.root)
        return self.starting_at(start, AxisLink("the result", self.traced.root.dims, start.dims))

    def starting_at(self, start: View, *links: AxisLink) -> Iterator[Match]:
        for facts in self.unify(self.traced.term, start, links):
            try:
                match = self.conclude(start, facts)
            except Declined as declined:
                self.fail(facts, str(declined))
                continue
            flaw = next((fact for fact in facts if isinstance(fact, Flaw)), None)
            if self.reaches_anchor(facts) and flaw:
                self.refuse(flaw.reason, ONE_FLAW)
            elif self.reaches_anchor(facts):
                yield match

    def refuse(self, reason: str | None, progress: float = TURNED_DOWN) -> None:
        """Note that a whole match was turned down."""
        self.miss = max(self.miss, Miss(progress, reason), key=lambda miss: miss.progress)


def first_match(pattern: Template, root: Node) -> Match | None:
    """How a value was made. One that the graph changes in place, or changes on the way, has no formula."""
    matches = Search(pattern, root).matches()
    return next((m for m in matches if not any(writers_of(node) and not is_view(node) for node in m.nodes)), None)


def match_window(pattern: Template, window: Operand) -> Match | None:
    """A match that computes an operand of another match, dimension for dimension: a part of a long formula."""
    if window.node.op != "call_function" or (found := window.as_view()) is None:
        return None
    start, dims = found
    pairs = zip(pattern.traced.root.dims, dims, strict=True)
    links = (AxisLink("the result", (wanted,), (given,), ordered=True) for wanted, given in pairs)
    match = next(Search(pattern, window.node).starting_at(start, *links), None)
    if match:
        match.guard_floats()
    return match


def own_miss(pattern: Template) -> str | None:
    """Why a pattern does not match its own formula at other sizes and constants, or None if it does."""
    search = Search(pattern, pattern.trace(1).root.node)
    if (match := next(search.unguarded(), None)) is None:
        return f"{search.miss.reason}. A constant may be negated or inverted, but not combined with another or a size"
    names = (*pattern.shapes, *(marker.name for marker in pattern.traced.markers.values()))
    return next((f"it never uses {name}" for name in names if name not in match.operands | match.scalars), None)
