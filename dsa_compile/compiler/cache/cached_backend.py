"""The dsa backend with a cache on disk.

Dynamo traces in every process, and its guards decide every call. What the cache saves is the work after that: a graph
that was compiled before skips the passes and Inductor.
"""

import hashlib
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import GraphModule

from ...graph.nodes import require
from .. import progress, torch_internals
from ..backend import Compiled, compile_graph
from ..guards import ShapeGuards, add_missing_guards
from ..hooks import BLOCK_OWNER
from ..options import Options
from ..pipeline import describe
from ..same_plans import check_plans_agree
from . import serialize, store
from .cache_key import cache_key


class Entry(NamedTuple):
    """One key has an entry for each range of sizes that the passes tell apart."""

    shape_guards: str
    code: bytes


def _load(key: str, guards: ShapeGuards) -> Compiled | None:
    for data in store.read(key):
        try:
            entry = pickle.loads(data)
            if not guards.hold(entry.shape_guards):
                continue
            compiled = serialize.loads(entry.code)
        except Exception as error:  # such as a damaged file of Inductor's; compiling again replaces the entry
            progress.logger.info("a cached graph does not load: %s", describe(error))
            continue
        guards.install(entry.shape_guards)
        return compiled
    return None


def _save(key: str, guards: ShapeGuards, compiled: Compiled) -> None:
    try:
        require(not compiled.setbacks, "; ".join(compiled.setbacks))
        entry = Entry(guards.added(), serialize.dumps(compiled))
    except Exception as error:  # the graph runs all the same
        progress.logger.info("a graph is not cached, because %s", describe(error))
        return
    store.write(key, hashlib.sha256(entry.shape_guards.encode()).hexdigest()[:16], pickle.dumps(entry))


def _loaded_or_compiled(graph: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None) -> Compiled:
    settings = Options.parse(options)
    try:
        guards = ShapeGuards(graph)
        key = cache_key(graph, examples, settings, guards.assumptions)
    except Exception as error:  # whatever has no key is compiled
        progress.logger.info("a graph is not cached, because %s", describe(error))
        with progress.step("compiling graphs"):
            return compile_graph(graph, examples, None, options, may_skip_inductor=True)
    with progress.step("loading compiled graphs"):
        compiled = _load(key, guards)
    if compiled is None:
        with progress.step("compiling graphs"):
            with torch_internals.serializable():
                compiled = compile_graph(graph, examples, None, options, may_skip_inductor=True)
            _save(key, guards, compiled)
    return compiled


def caching_backend(
    graph: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    add_missing_guards()
    compiled, settings, block = _loaded_or_compiled(graph, examples, options), Options.parse(options), BLOCK_OWNER.get()
    if settings.batch_invariant and block is not None:
        check_plans_agree(block, graph, settings, compiled.sites)
    return compiled.function()
