"""Run a model one step at a time, with each distinct attention or MLP block compiled once."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..backends import tuning
from ..backends.contracts import TABLE
from ..backends.table import DECODE_TOKENS
from ..backends.targets import target_of
from ..compiler import progress, torch_internals
from ..compiler.cache import Cached, passed_before
from ..compiler.cache import keeping_backend as dsa_backend
from ..compiler.options import Options
from ..compiler.pipeline import check_required
from ..compiler.rehearsal import rehearsal
from ..formats.errors import DsaError
from ..model.attention import Batch, LayerCache
from ..model.layers import Angles, RMSNorm
from ..model.residual import HyperConnection
from ..model.transformer import CausalLM, Layer, State, call
from ..ops.storage import PagedCache
from ..patterns.nodes import leaves
from .explain import explain_layers
from .lockstep import agreed, padded

BACKENDS = ("dsa", "inductor", "eager")
VARIANTS = 256  # kinds of layer, times three ranges of tokens, times the models in a process
WARM_UP_CACHE = 6 << 30  # bytes that the allocator may hold unused
VENDOR_TILE = 64  # DeepGEMM chooses and builds its kernels by the number of such tiles of tokens


def mark_step(*per_token: Any, batch: Batch) -> None:
    """Tell Dynamo that the numbers of tokens, requests and pages vary."""
    for tensor in tree_leaves((per_token, batch[:3])):
        if tensor is not None:
            torch_internals.mark_dynamic(tensor, 0)
    torch_internals.mark_dynamic(batch.block_table, 0, 1)


def _mark_arguments(*args: Any) -> None:
    """Every tensor of a step has a row for each token, request or page."""
    for arg in args:
        table = arg.block_table if isinstance(arg, Batch) else None
        for item in leaves(arg, Tensor | PagedCache):
            if isinstance(item, Tensor) and item is table:
                torch_internals.mark_dynamic(item, 0, 1)
            else:
                torch_internals.mark_rows(item if isinstance(item, Tensor) else item.data)


def builds_kernels(device: torch.device, backend: str) -> bool:
    return backend == "dsa" and device.type == "cuda" and bool(TABLE.get(target_of(device)))


def kind_of(layer: nn.Module) -> tuple[Any, ...]:
    """Layers of one kind launch the same kernels."""
    return tuple((name, p.dtype, p.shape) for name, p in layer.named_parameters())


def every_class(max_tokens: int) -> list[tuple[int, int]]:
    """Tokens and requests of steps that launch all our kernels. The indexer has some for few requests, and for many."""
    return [(size, requests) for size in tuning.size_classes(max_tokens) for requests in (1, size)]


def _empty_cache_above(size: int) -> None:
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > size:
        torch.cuda.empty_cache()


def check_backend(backend: str, options: Mapping[str, Any] | None) -> None:
    if backend not in BACKENDS:
        raise DsaError(f"unknown backend {backend!r}; known: {', '.join(BACKENDS)}")
    if options and backend != "dsa":
        raise DsaError(f"{', '.join(options)} needs the dsa backend, not {backend}")
    settings = Options.parse(options)
    if any("layers." in glob for glob in settings.quantize_exclude):
        raise DsaError("a runner's layers share one compiled graph, so quantize_exclude takes names within a layer")
    if settings.cuda_graphs:
        raise DsaError("a runner's whole step is captured in one CUDA graph, so it takes no cuda_graphs option")


def compiled(
    function: Callable[..., Any],
    backend: str,
    options: Mapping[str, Any] | None = None,
    mark: Callable[..., None] = lambda *_: None,
) -> Callable[..., Any]:
    """`mark` is given the arguments before Dynamo is, to say which sizes vary."""
    check_backend(backend, options)
    if backend == "eager":
        return function
    chosen: Any = dsa_backend if backend == "dsa" else backend
    optimised = torch.compile(function, backend=chosen, fullgraph=True, options=dict(options) if options else None)

    def run(*args: Any) -> Any:
        mark(*args)
        try:
            with torch_internals.allow_variants(VARIANTS, dynamic=True), torch_internals.guard_strictly():
                return optimised(*args)
        except Exception as error:
            if isinstance(cause := torch_internals.root_cause(error), DsaError):
                raise cause from None
            raise

    dumps = Options.parse(options).dump_dir is not None  # which only a run of the passes can
    return Cached(function, run, chosen, options) if backend == "dsa" and not dumps else run


def _check_required(model: CausalLM, cache: LayerCache, options: Mapping[str, Any]) -> None:
    """No one graph holds both attention and experts, so the model is judged."""
    layout, target = cache.latent.layout, {"target": target_of(model.device)}

    def check() -> None:
        report = explain_layers(model, target | dict(options), 1, "fp8" if layout.coded else "auto", layout.page_size)
        check_required(report, Options.parse(options))

    with torch.no_grad():
        passed_before(check, [*model.model.layers, layout], options)


class Runner:
    """Flat tokens and their metadata in, logits out. The caller owns the caches and their pages.

    A step can be captured in a CUDA graph once it has run at that size. Only data parallelism waits for the host, and
    only outside a capture.
    """

    def __init__(
        self,
        model: CausalLM,
        caches: Sequence[LayerCache],
        *,
        backend: str = "dsa",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        depth = model.config.num_hidden_layers
        if len(caches) != depth + bool(model.mtp):
            raise DsaError(f"the model needs {depth + bool(model.mtp)} layer caches, got {len(caches)}")
        self.model, self.caches = model, list(caches)
        check_backend(backend, options)
        if options and options.get("require"):
            _check_required(model, caches[0], options)
            options = {name: value for name, value in options.items() if name != "require"}
        options = agreed(model, backend, options)
        # The halves of a layer compile apart, so dense and MoE layers share the graph that takes longest to trace.
        self._attend = compiled(Layer.attend, backend, options, _mark_arguments)
        self._feed_forward = compiled(Layer.feed_forward, backend, options, _mark_arguments)
        # A norm outside the layers is eight launches in eager code. That matters only on a GPU.
        self._has_kernels = bool(TABLE.get(target_of(model.device)))
        self._builds_kernels = builds_kernels(model.device, backend)
        self._has_prefilled = False
        self._norm = compiled(RMSNorm.forward, backend, options, _mark_arguments) if self._has_kernels else call
        self._collapse = (
            compiled(HyperConnection.forward, backend, options, _mark_arguments) if self._has_kernels else call
        )

    def _run(self, module: nn.Module, *args: Any) -> Any:
        if isinstance(module, Layer):
            return self._run_layer(module, *args)
        if isinstance(module, HyperConnection):
            return self._collapse(module, *args)
        if not isinstance(module, RMSNorm):
            return module(*args)
        rows = args[0] if args[0]._base is None else args[0].clone()  # Dynamo would compile again for a view
        return self._norm(module, rows)

    def _run_layer(
        self,
        layer: Layer,
        hidden: Tensor,
        residual: Tensor,
        topk: Tensor | None,
        angles: Angles,
        batch: Batch,
        cache: LayerCache,
    ) -> State:
        hidden, residual, topk = self._attend(layer, hidden, residual, topk, angles, batch, cache)
        return *self._feed_forward(layer, hidden, residual, batch.slots), topk

    def _prepared(self, tokens: Tensor, batch: Batch) -> Batch:
        if any(t.shape != tokens.shape or t.ndim != 1 for t in batch[:3]) or batch.block_table.ndim != 2:
            shapes = [list(t.shape) for t in (tokens, *batch)]
            raise DsaError(f"tokens, positions, requests and slots must be [tokens] and the table 2-D, got {shapes}")
        if not tokens.is_cuda and len(tokens):  # on a GPU, looking would make the step wait for the host
            capacity = self.caches[0].latent.data.shape[:2].numel()
            if (last := int(batch.slots.max())) >= capacity:
                raise DsaError(f"slot {last} is past the end of a cache of {capacity} tokens")
        # One dtype and stride for each input, and no dimension of size 1, keep the number of variants down.
        table, page_size = batch.block_table.int(), self.caches[0].latent.layout.page_size
        pages = max(2, -(-self.model.config.index_topk // page_size))
        padding = (0, max(0, pages - table.shape[1]), 0, max(0, 2 - table.shape[0]))
        table = torch.nn.functional.pad(table, padding) if any(padding) else table.contiguous()
        return Batch(*(t.long().contiguous() for t in batch[:3]), table)  # type: ignore[call-arg]

    @torch.no_grad()
    def hidden(self, tokens: Tensor, batch: Batch) -> Tensor:
        """Write the tokens to the caches and return their final hidden states."""
        caches = self.caches[: self.model.config.num_hidden_layers]

        def step(batch: Batch, tokens: Tensor) -> Tensor:
            return self.model.model(tokens, batch, caches, self._run)

        return padded(self.model.peers, step, self._prepared(tokens, batch), tokens)

    @torch.no_grad()
    def step(self, tokens: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """Logits for every token, or for `rows` of them."""
        hidden = self.hidden(tokens, batch)
        return self.model.logits(hidden if rows is None else hidden[rows])

    @torch.no_grad()
    def _pad_step(self, size: int, requests: int, pages: int = 1) -> None:
        """Run padding through one layer of each kind, with a block table of `requests` by `pages`."""
        tokens, positions, owners = (torch.zeros(size, dtype=torch.int64, device=self.model.device) for _ in range(3))
        batch = self._prepared(tokens, Batch(positions, owners, tokens - 1, tokens.new_zeros(requests, pages)))
        results: dict[Any, Any] = {}

        def run(module: nn.Module, *args: Any) -> Any:
            if (kind := self._kinds.get(module, module)) not in results:
                results[kind] = self._run(module, *args)
            return results[kind]

        self.model.model(tokens, batch, self.caches[: self.model.config.num_hidden_layers], run)

    def _rehearse(self, steps: Iterable[tuple[int, ...]]) -> None:
        """Compile the graphs of these `_pad_step`s, while threads build their kernels. All ranks do so together."""
        if self._builds_kernels:
            with rehearsal(self.model.device):
                for step in dict.fromkeys(steps):
                    self._pad_step(*step)

    @functools.cached_property
    def _kinds(self) -> dict[Any, Any]:
        return {layer: kind_of(layer) for layer in self.model.model.layers}

    def warm_up(self, sizes: Iterable[int]) -> None:
        """Compile all that steps of these token counts need, on padding alone, so no cache changes."""
        sizes = list(sizes)
        self._rehearse((size, 1) for size in sizes)
        for size in sizes:
            tokens, positions, requests = (
                torch.zeros(size, dtype=torch.int64, device=self.model.device) for _ in range(3)
            )
            self.hidden(tokens, Batch(positions, requests, tokens - 1, tokens.new_zeros(1, 1)))

    def warm_up_all(self, max_tokens: int) -> None:
        """Compile every graph and build every kernel that a step of up to `max_tokens` tokens can need."""
        classes = every_class(max_tokens)
        ranges = [size for size in (1, 2, DECODE_TOKENS + 1) if size <= max_tokens]
        self._rehearse(classes)
        self.warm_up(ranges)
        if self._has_kernels:
            tiles = range(DECODE_TOKENS + VENDOR_TILE, max_tokens + VENDOR_TILE, VENDOR_TILE)
            # Largest first: the allocator cuts small blocks from large ones, but never joins small ones.
            # While vLLM loads a model it forbids the cutting too, and each size would leave its own blocks.
            for step in sorted({*classes, *((min(size, max_tokens), 1) for size in tiles)}, reverse=True):
                self._pad_step(*step)
                _empty_cache_above(WARM_UP_CACHE)
            torch.cuda.empty_cache()

    @torch.no_grad()
    def _draft(self, following: Tensor, hidden: Tensor, topk: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        return padded(self.model.peers, self._draft_step, self._prepared(following, batch), following, hidden, topk)

    def _draft_step(
        self, batch: Batch, following: Tensor, hidden: Tensor, topk: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        assert self.model.mtp is not None
        decoder = self.model.model
        embedded, angles = decoder.embed_tokens(following), decoder.rotary(batch.positions)
        return self.model.mtp.draft(embedded, hidden, topk, angles, batch, self.caches[-1], self._run)


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _captured(step: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """`torch.cuda.graph` would always empty the allocator's cache, which is slow once weights have been packed."""
    torch.cuda.synchronize()
    _empty_cache_above(torch.cuda.mem_get_info()[0])  # a graph's pool cannot take cached blocks
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        graph.capture_begin(capture_error_mode="thread_local")  # NCCL's watchdog thread polls events
        try:
            step()
        finally:
            graph.capture_end()
    return graph


def graphed(step: Callable[[], None]) -> Callable[[], None]:
    """A step on fixed buffers. Its first call runs it and so compiles it; later calls replay a CUDA graph."""
    graphs: list[torch.cuda.CUDAGraph] = []

    def run() -> None:
        if graphs:
            graphs[0].replay()
            return
        with progress.step("running a decode step"):
            step()
        with progress.step("capturing a decode step"):
            graphs.append(_captured(step))

    return run
