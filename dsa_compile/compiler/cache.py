"""Call a function's compiled graphs without Dynamo, in this process and in later ones.

A call that no known variant fits goes through Dynamo, and we watch which graph runs on which of the arguments. That is
kept under the call's key, with the graph's guards on sizes. What cannot be kept goes on through Dynamo.
"""

import contextlib
import dataclasses
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from ..patterns.nodes import Declined, require
from . import progress, saved, store, torch_internals
from .backend import compile_graph
from .cache_key import Arguments, environment
from .emit import Slot, filler
from .options import Options
from .outline import CodeOutline, Outline, SettingsOutline, digest
from .pipeline import describe, must_propagate


class _Graph(NamedTuple):
    """`t[a, n]` in its expressions is loose tensor n of argument a."""

    guard: str
    sizes: dict[int, str]  # by their positions among the graph's inputs
    code: bytes


@dataclasses.dataclass
class _Watched:
    arguments: Arguments
    extensions: Sequence[Any]
    runs: list[tuple[_Graph | str, Sequence[Any], Sequence[Any]]] = dataclasses.field(default_factory=list)


_WATCHED: ContextVar[_Watched | None] = ContextVar("watched", default=None)
# For each function, the code and settings that Dynamo's variants of it were traced under.
_TRACED_UNDER: dict[Any, dict[str, Any]] = {}


def keeping_backend(graph: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None) -> Any:
    """The dsa backend, for a `Cached` function."""
    inlined = {name for name in torch_internals.inlined_ops(graph) if not name.startswith(("dsa::", "vllm::"))}
    with torch_internals.decomposing_afresh() if inlined else torch_internals.serializable():
        compiled = compile_graph(graph, examples, None, options, direct=True)
    function, watched = compiled.function(), _WATCHED.get()
    kept: _Graph | str
    try:
        require(watched, "it was traced for a call that is not cached")
        require(not compiled.setbacks, "; ".join(compiled.setbacks))
        require(not inlined, f"no key covers the code behind {', '.join(sorted(inlined))}")
        assert watched is not None
        loose, starts = watched.arguments.loose, watched.arguments.starts
        spans = enumerate(zip(starts, [*starts[1:], len(loose)]))
        named = {f"t[{a}, {i - start}]": loose[i] for a, (start, end) in spans for i in range(start, end)}
        kept = _Graph(*torch_internals.size_guards(graph, named), saved.dumps(compiled, watched.extensions))
    except Exception as error:  # the graph runs all the same
        if must_propagate(error):
            raise
        kept = describe(error)

    def run(*inputs: Any) -> Any:
        outputs = function(*inputs)
        if watched := _WATCHED.get():
            watched.runs.append((kept, inputs, outputs))
        return outputs

    return run


class _Recipe(NamedTuple):
    """What is on disk. `t[i]` is one of `Arguments.tensors`; slots of the result are outputs (0) or those (1)."""

    inputs: str  # an expression for the graph's inputs, which is False unless the guards hold
    result: Any
    code: bytes


def _recipe(watched: _Watched, result: Any) -> _Recipe:
    require(len(watched.runs) == 1, "it does not run as one graph of ours")
    (graph, inputs, outputs), arguments = watched.runs[0], watched.arguments
    if isinstance(graph, str):
        raise Declined(graph)
    places = {id(tensor): i for i, tensor in reversed(list(enumerate(arguments.tensors)))}
    known = all(i in graph.sizes or id(given) in places for i, given in enumerate(inputs))
    require(known, "its graph reads a tensor that is neither an argument nor part of one")
    parts = (graph.sizes.get(i) or f"t[{places[id(given)]}]" for i, given in enumerate(inputs))
    text = f"{graph.guard} and [{', '.join(parts)}]"
    text = re.sub(r"t\[(\d+), (\d+)\]", lambda found: f"t[{arguments.starts[int(found[1])] + int(found[2])}]", text)
    again = torch_internals.size_function(text)(arguments.tensors) or ()
    same = (a is b if isinstance(b, Tensor) else a == b for a, b in zip(again, inputs))
    require(len(again) == len(inputs) and all(same), "its guards do not hold for the call that it was traced for")
    slots = {key: Slot(1, i) for key, i in places.items()} | {id(out): Slot(0, i) for i, out in enumerate(outputs)}

    def slot(leaf: Any) -> Slot | None:
        require(leaf is None or (isinstance(leaf, Tensor) and id(leaf) in slots), "it returns more than tensors")
        return None if leaf is None else slots[id(leaf)]

    return _Recipe(text, map_aggregate(result, slot), graph.code)


class _Variant(NamedTuple):
    inputs: Callable[[Sequence[Tensor]], Any]
    function: Callable[..., Any]
    result: Callable[..., Any]


@dataclasses.dataclass
class _Entry:
    code: CodeOutline
    variants: list[_Variant] = dataclasses.field(default_factory=list)
    keeps: bool = True  # False once a call could not be kept


def _settings(options: Mapping[str, Any] | None) -> SettingsOutline:
    """Equal options have one outline, however they were spelled."""
    parsed = Options.parse(options)
    values = {field.name: getattr(parsed, field.name) for field in dataclasses.fields(parsed)}
    return SettingsOutline({name: tuple(v) if isinstance(v, list) else v for name, v in values.items()})


class Cached:
    """`traced` is `function` under Dynamo, with this backend and these options."""

    def __init__(
        self, function: Callable[..., Any], traced: Callable[..., Any], backend: Any, options: Mapping[str, Any] | None
    ) -> None:
        self.function, self.traced, self.options = function, traced, options
        self.backend = getattr(backend, "__qualname__", type(backend).__qualname__)
        self._name = getattr(function, "__qualname__", repr(function))
        self._outlines: dict[int, Outline] = {}
        self._entries: dict[Any, _Entry] = {}

    def __call__(self, *args: Any) -> Any:
        if not torch_internals.state_is_plain():
            return self.traced(*args)
        arguments = Arguments(args, self._outlines)
        entry = self._entries.get(arguments.key)
        if entry is None or not entry.code.holds():
            code = CodeOutline(self.function, torch_internals.ambient_code(), *arguments.code)
            entry = self._entries[arguments.key] = _Entry(code)
        for variant in entry.variants:
            if (inputs := variant.inputs(arguments.tensors)) is not False:
                return variant.result((variant.function(*inputs), arguments.tensors))
        return self._miss(entry, arguments, args) if entry.keeps else self.traced(*args)

    def _miss(self, entry: _Entry, arguments: Arguments, args: Sequence[Any]) -> Any:
        with progress.step("loading compiled graphs"):
            settings = _settings(self.options)
            extensions = list(filter(callable, settings.objects))
            around = digest([self.backend, settings.digest, environment([t.device for t in arguments.tensors])])
            key = digest([around, entry.code.digest, arguments.digest()])
            variant = self._load(key, arguments, extensions)
        if variant:
            entry.variants.append(variant)
            return variant.result((variant.function(*variant.inputs(arguments.tensors)), arguments.tensors))
        self._drop_stale_traces({**entry.code.parts, "settings": around, "obstacles": set(arguments.obstacles())})
        with progress.step(f"compiling {self._name}"), contextlib.ExitStack() as stack:
            stack.callback(_WATCHED.reset, _WATCHED.set(watched := _Watched(arguments, extensions)))
            result = self.traced(*args)
        try:
            after = Arguments(args, self._outlines)
            unchanged = after.key == arguments.key and list(map(id, after.tensors)) == list(map(id, arguments.tensors))
            require(unchanged and entry.code.holds(), "it changes Python objects")
            recipe = _recipe(watched, result)
            entry.variants.append(_variant(recipe, extensions))
            store.write(key, digest([recipe.inputs])[:16], pickle.dumps(recipe))
        except Exception as error:  # the call has run, and Dynamo serves the next ones
            progress.logger.info("%s is not cached, because %s", self._name, describe(error))
            entry.keeps = False
        return result

    def _load(self, key: str, arguments: Arguments, extensions: Sequence[Any]) -> _Variant | None:
        for data in store.read(key):
            try:
                recipe = pickle.loads(data)
                if torch_internals.size_function(recipe.inputs)(arguments.tensors) is not False:
                    return _variant(recipe, extensions)
            except Exception as error:  # such as a damaged file of Inductor's; compiling again replaces the entry
                progress.logger.info("a graph of %s does not load: %s", self._name, describe(error))
        return None

    def _drop_stale_traces(self, parts: dict[str, Any]) -> None:
        """Dynamo misses some patches and settings. It would run its old graph, and we would keep that as new."""
        known = _TRACED_UNDER.setdefault(self.function, {})
        if any(known.get(name, part) != part for name, part in parts.items()):
            torch_internals.forget(self.function)
            known.clear()
        known |= parts


def _variant(recipe: _Recipe, extensions: Sequence[Any]) -> _Variant:
    inputs = torch_internals.size_function(recipe.inputs)
    return _Variant(inputs, saved.loads(recipe.code, extensions), filler(recipe.result))


def passed_before(check: Callable[[], None], args: Sequence[Any], options: Mapping[str, Any] | None) -> None:
    """Run a check that traces these arguments, unless it has passed on the same."""
    arguments = Arguments(args, {})
    words = [CodeOutline(torch_internals.ambient_code(), *arguments.code).digest, arguments.digest()]
    key = digest([*words, _settings(options).digest, environment([t.device for t in arguments.tensors])])
    if not (torch_internals.state_is_plain() and any(store.read(key))):
        check()
        store.write(key, "check", b"passed")
