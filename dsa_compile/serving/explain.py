"""The report for a whole model, from one trace of each distinct layer."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_structure

from ..compiler.hooks import without_hooks
from ..compiler.options import Options
from ..compiler.report.explain import trace
from ..compiler.report.report import Report
from ..formats.arrangements import PROMISES, traits_of
from ..formats.errors import DsaError
from ..formats.fp8 import cdiv
from ..model import protocol
from ..model.caches import Rows, declared, leaves
from ..ops.storage import PagedCache
from .arrange import wanted_formats
from .blocks import find_layers, kind_of, shadowed
from .caches import PAGE_SIZE, allocate_caches, padding_batch

DENSE_CONTEXT = 2048


class LayerCall(NamedTuple):
    module: nn.Module
    method: str
    arguments: dict[str, Any]  # on the meta device
    kind: Any


class _Step(nn.Module):
    """`hidden_states` as a `forward`, which is what `functional_call` runs."""

    def __init__(self, model: protocol.Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any) -> Any:
        return self.model.hidden_states(*args)


def _moved(arguments: Any, device: torch.device | str) -> Any:
    """The same shapes and dtypes, with no values."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, PagedCache):
            return leaf.on(move(leaf.data))
        return torch.empty_like(leaf, device=device) if isinstance(leaf, Tensor) else leaf

    return tree_map(move, arguments)


def _shape(leaf: Any) -> Any:
    return leaf.data.shape if isinstance(leaf, Tensor | PagedCache) else leaf


def layer_calls(model: nn.Module, *step: Any) -> list[LayerCall]:
    """Run a step on shapes alone, and note what each layer is given. Only the first layer of each kind runs."""
    calls: list[LayerCall] = []
    results: dict[Any, Any] = {}

    def record(module: nn.Module, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = inspect.signature(method).bind(*args, **kwargs).arguments
        shapes = tree_map(_shape, arguments)
        kind = kind_of(module), str(tree_structure(arguments)), str(shapes)
        calls.append(LayerCall(module, names[module], arguments, kind))
        if kind not in results:
            results[kind] = method(*args, **kwargs)
        return results[kind]

    names, runner = dict(find_layers(model)), _Step(model)
    tensors = _moved(dict(itertools.chain(runner.named_parameters(), runner.named_buffers())), "meta")
    with torch.no_grad(), torch.device("meta"), without_hooks(model), shadowed(model, names.items(), record):
        try:
            torch.func.functional_call(runner, tensors, _moved(step, "meta"))
        except (NotImplementedError, RuntimeError) as error:
            reason = str(error).strip().splitlines()[0]
            raise DsaError(
                f"{type(model).__name__} cannot run a step on shapes alone, so it cannot be compiled: {reason}"
            ) from error
    return calls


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
) -> Report:
    """`options` must name the target, since the model may be on the meta device."""
    protocol.check(model)
    settings, device, declarations = Options.parse(options), protocol.device_of(model), declared(model)
    rows = max((d.min_rows for d in leaves(declarations) if isinstance(d, Rows)), default=0) or DENSE_CONTEXT
    pages = 4 * cdiv(rows, max(1, page_size))
    caches = allocate_caches(model, pages, kv_cache=kv_cache, page_size=page_size, target=settings.target)
    caches = caches[: protocol.caches_in_a_step(model)]
    token_ids, batch = padding_batch(caches, tokens, requests=2, pages=pages)
    calls = layer_calls(model, token_ids, batch, caches)

    paths = {module: ".".join(path.split(".")[-2:]) for path, module in model.named_modules()}
    total, reports = Report(str(settings.target)), dict[Any, Report]()
    with _as_if_arranged(model, settings) as formats, _buffers_beside_parameters(model):
        for call in calls:
            is_new = call.kind not in reports
            if is_new:
                reports[call.kind] = _trace(call, device, settings)
            total._merge(reports[call.kind], paths[call.module], timed=is_new)
    for promise in (text for trait, text in PROMISES.items() if any(trait in traits_of(f) for f in formats)):
        total._notes.append(f"no weights are read: they count as having {promise}, or else the next kernel serves")
    return total
