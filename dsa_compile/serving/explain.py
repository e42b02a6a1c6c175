"""The report for a whole model, from one trace of each distinct block that a `Runner` would compile."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_structure

from ..backends.registry import TABLE
from ..compiler.hooks import without_hooks
from ..compiler.options import Options
from ..compiler.report.explain import trace
from ..compiler.report.report import Report
from ..formats.arrangements import PROMISES, traits_of
from ..formats.errors import DsaError
from ..formats.fp8 import cdiv
from ..model import protocol
from ..model.caches import Rows, declared, is_drafters, leaves
from ..ops.batch import Batch
from ..ops.storage import PagedCache
from .arrange import wanted_formats
from .blocks import Block, find_blocks, find_layers, kind_of, shadowed
from .caches import PAGE_SIZE, allocate_caches, padding_batch

DENSE_CONTEXT = 2048


class LayerCall(NamedTuple):
    module: nn.Module
    method: str
    arguments: dict[str, Any]  # on the meta device
    kind: Any


class _Step(nn.Module):
    """`step(model, ...)` as a `forward`, which is what `functional_call` runs."""

    def __init__(self, model: protocol.Model, step: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.step = model, step

    def forward(self, *args: Any) -> Any:
        return self.step(self.model, *args)


def _hidden_states(model: protocol.Model, tokens: Tensor, batch: Batch, caches: Sequence[Any]) -> Tensor:
    return model.hidden_states(tokens, batch, caches)


def _with_drafter(model: protocol.Model, tokens: Tensor, batch: Batch, caches: Sequence[Any], heads: bool) -> None:
    """The model's step, and one turn of its drafter if it has one. With `heads`, as far as the logits."""
    hidden = model.hidden_states(tokens, batch, caches[: protocol.caches_in_a_step(model)])
    if heads:
        model.logits(hidden)
    if not protocol.has_drafter(model):
        return
    own = [cache for path, cache in zip(declared(model), caches) if is_drafters(path)]
    if protocol.drafts_blocks(model):
        hidden = model.draft_block(tokens, 1, batch, own)
    else:
        hidden, _ = model.draft(tokens, hidden, None, batch, own)
    if heads:
        protocol.draft_logits(model, hidden)


def _moved(arguments: Any, device: torch.device | str) -> Any:
    """The same shapes and dtypes, with no values."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, PagedCache):
            return leaf.on(move(leaf.data))
        return torch.empty_like(leaf, device=device) if isinstance(leaf, Tensor) else leaf

    return tree_map(move, arguments)


def _shape(leaf: Any) -> Any:
    return leaf.data.shape if isinstance(leaf, Tensor | PagedCache) else leaf


def _calls_of(blocks: Iterable[Block], step: _Step, arguments: Sequence[Any]) -> list[LayerCall]:
    """Run a step on shapes alone, and note what each block is given. Only the first block of each kind runs."""
    model, calls, results = step.model, list[LayerCall](), dict[Any, Any]()
    running: list[str] = []  # a block that another one calls is a part of that one's graph

    def record(name: str, module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if running:
            return method(*args, **kwargs)
        given = inspect.signature(method).bind(*args, **kwargs).arguments
        kind = kind_of(module), name, str(tree_structure(given)), str(tree_map(_shape, given))
        calls.append(LayerCall(module, name, given, kind))
        if kind not in results:
            running.append(name)
            results[kind] = method(*args, **kwargs)
            running.pop()
        return results[kind]

    blocks = list(blocks)
    tensors = _moved(dict(itertools.chain(step.named_parameters(), step.named_buffers())), "meta")
    with torch.no_grad(), torch.device("meta"), without_hooks(model), contextlib.ExitStack() as shadows:
        for name in {name for _, name in blocks}:
            named = [block for block in blocks if block[1] == name]
            shadows.enter_context(shadowed(model, named, functools.partial(record, name)))
        try:
            torch.func.functional_call(step, tensors, _moved(arguments, "meta"))
        except (NotImplementedError, RuntimeError) as error:
            reason = str(error).strip().splitlines()[0]
            raise DsaError(
                f"{type(model).__name__} cannot run a step on shapes alone, so it cannot be compiled: {reason}"
            ) from error
    return calls


def layer_calls(model: nn.Module, *arguments: Any) -> list[LayerCall]:
    """What each whole layer is given, when `hidden_states` has these arguments."""
    return _calls_of(find_layers(model), _Step(model, _hidden_states), arguments)


def _place(call: LayerCall, path: str, is_small: bool) -> str:
    """What the report calls a block, whose module is at `path`: "layers.3", "mtp.layers.0", or "begin"."""
    parts = path.split(".") if is_drafters(path) else path.split(".")[-2:]
    return ".".join(filter(None, [*parts, call.method if is_small and call.method != "forward" else ""]))


def _trace(call: LayerCall, device: torch.device, settings: Options) -> Report:
    """Arguments go by name where they can, so that the report calls them as the source does."""
    method = getattr(call.module, call.method)
    bound = inspect.BoundArguments(inspect.signature(method), _moved(call.arguments, device))
    by_name = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in bound.signature.parameters.values())
    args, kwargs = ((), bound.arguments) if by_name else (bound.args, bound.kwargs)
    return trace(call.module if call.method == "forward" else method, args, kwargs, settings)


@contextlib.contextmanager
def _as_if_arranged(model: nn.Module, settings: Options) -> Iterator[set[str]]:
    """Relabel a model that has no weights yet. Gives the formats that are new."""
    changes = wanted_formats(model, settings) if protocol.device_of(model).type == "meta" else {}
    before = {module: module.formats for module in changes}
    try:
        for module, formats in changes.items():
            module.formats = formats
        yield {format for formats in changes.values() for format in formats.values()}
    finally:
        for module, formats in before.items():
            module.formats = formats


@contextlib.contextmanager
def _buffers_beside_parameters(model: nn.Module) -> Iterator[None]:
    """A model that has no weights yet keeps its buffers on the CPU, for their values."""
    is_planned = protocol.device_of(model).type == "meta"
    before = {module: dict(module._buffers) for module in model.modules() if is_planned}
    try:
        for module, buffers in before.items():
            module._buffers.update(_moved(buffers, "meta"))
        yield
    finally:
        for module, buffers in before.items():
            module._buffers.update(buffers)


def explain_layers(
    model: nn.Module,
    options: Mapping[str, Any],
    tokens: int = 1,
    kv_cache: str = "auto",
    page_size: int = PAGE_SIZE,
    *,
    whole_step: bool = False,
) -> Report:
    """The report for the layers, and for the drafter's. The `whole_step` has the small blocks around them too.

    `options` must name the target, since the model may be on the meta device.
    """
    protocol.check(model)
    settings, device, declarations = Options.parse(options), protocol.device_of(model), declared(model)
    rows = max((d.min_rows for d in leaves(declarations) if isinstance(d, Rows)), default=0) or DENSE_CONTEXT
    pages = 4 * cdiv(rows, max(1, page_size))
    caches = allocate_caches(model, pages, kv_cache=kv_cache, page_size=page_size, target=settings.target)
    token_ids, batch = padding_batch(caches, tokens, requests=2, pages=pages)
    in_layers = set(find_blocks(model, with_small_ones=False))
    blocks = find_blocks(model, with_small_ones=bool(TABLE.get(str(settings.target))))
    calls = _calls_of(blocks, _Step(model, _with_drafter), (token_ids, batch, caches, whole_step))

    paths = {module: path for path, module in model.named_modules()}
    total, reports = Report(str(settings.target)), dict[Any, Report]()
    with _as_if_arranged(model, settings) as formats, _buffers_beside_parameters(model):
        for call in calls:
            is_new, is_small = call.kind not in reports, (call.module, call.method) not in in_layers
            if is_small and not whole_step:
                continue
            if is_new:
                reports[call.kind] = _trace(call, device, settings)
            total._merge(reports[call.kind], _place(call, paths[call.module], is_small), timed=is_new)
    for promise in (text for trait, text in PROMISES.items() if any(trait in traits_of(f) for f in formats)):
        total._notes.append(f"no weights are read: they count as having {promise}, or else the next kernel serves")
    return total
