"""Run a model one step at a time, with each distinct attention or MLP block compiled once."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from ..backends import tuning
from ..backends.registry import TABLE
from ..backends.table import DECODE_TOKENS
from ..backends.targets import target_of
from ..compiler import guards, hooks, progress, torch_internals
from ..compiler.cache.cached_backend import caching_backend as dsa_backend
from ..compiler.options import Options
from ..compiler.pipeline import check_required
from ..compiler.precompile import rehearsal
from ..formats.copies import manual_refresh
from ..formats.errors import DsaError
from ..model.families.deepseek.attention import Batch, LayerCache
from ..model.families.deepseek.transformer import CausalLM
from ..ops.storage import PagedCache
from .blocks import CompiledBlocks, standalone
from .explain import explain_layers
from .rank_sync import agreed, padded
from .step_checks import check_bounds, check_caches_are_apart, check_shapes

BACKENDS = ("dsa", "inductor", "eager")
WARM_UP_CACHE = 6 << 30  # bytes that the allocator may hold unused
VENDOR_TILE = 64  # DeepGEMM chooses and builds its kernels by the number of such tiles of tokens
_HOOKED_IN_PYTHON: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # modules whose hooks cannot be compiled


def mark_step(*per_token: Any, batch: Batch) -> None:
    """Tell Dynamo that the numbers of tokens, requests and pages vary."""
    for tensor in tree_leaves((per_token, batch[:3])):
        if tensor is not None:
            guards.mark_dynamic(tensor, 0)
    guards.mark_dynamic(batch.block_table, 0, 1)


def _mark_arguments(*args: Any) -> None:
    """Every tensor of a step has a row for each token, request or page."""
    for arg in args:
        if isinstance(arg, Tensor) and arg.ndim:
            guards.mark_dynamic(arg, 0)
        elif isinstance(arg, PagedCache):
            guards.mark_dynamic(arg.data, 0)
        elif isinstance(arg, Batch):
            _mark_arguments(*arg[:3])
            guards.mark_dynamic(arg.block_table, 0, 1)
        elif isinstance(arg, tuple | list):
            _mark_arguments(*arg)


def builds_kernels(device: torch.device, backend: str) -> bool:
    return backend == "dsa" and device.type == "cuda" and bool(TABLE.get(target_of(device)))


def _head_after_decoder(self: CausalLM, tokens: Tensor, batch: Batch, caches: Sequence[LayerCache]) -> Tensor:
    return self.logits(self.model(tokens, batch, caches))


def _is_head_after_decoder(model: CausalLM) -> bool:
    """Whether calling the model does that and no more. Then the head can be spared the rows that nobody asks for."""
    code, plain = getattr(model.forward, "__code__", None), _head_after_decoder.__code__
    same_code = code is not None and (code.co_code, code.co_names) == (plain.co_code, plain.co_names)
    return same_code and type(model).__call__ is nn.Module.__call__ and not hooks.is_hooked(model)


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


def _inductor_backend(graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    guards.add_missing_guards()
    with torch_internals.autograd_cache_where_sound(graph):
        return torch_internals.stock_inductor(graph, examples, {})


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
    # Dynamo reuses a graph when the options are equal, so it gets copies that the caller cannot change.
    own = {name: copy.copy(value) for name, value in (options or {}).items()}
    chosen = dsa_backend if backend == "dsa" else _inductor_backend
    # Only marked sizes vary in the whole block, so its graph does not depend on earlier ones. Nobody marks what is
    # passed between pieces. The two settings also keep Dynamo from serving the pieces where the whole would do.
    whole = torch.compile(function, backend=chosen, options=own or None, fullgraph=True, dynamic=False)
    pieces = torch.compile(function, backend=chosen, options=own or None, fullgraph=False, dynamic=None)

    def attempt(owner: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if owner is not None and owner in _HOOKED_IN_PYTHON:
            if hooks.has_hooks(owner):
                with hooks.hooks_in_python(owner):
                    return pieces(*args, **kwargs)
            _HOOKED_IN_PYTHON.discard(owner)
        token = hooks.BLOCK_OWNER.set(owner)
        try:
            return whole(*args, **kwargs)
        except Exception as error:  # nothing has run, if it is one of these two
            if guards.is_out_of_variants(error):  # those of earlier edits and models have piled up
                guards.forget_variants(function)
            elif owner is not None and hooks.hooks_need_python(error, owner):
                _HOOKED_IN_PYTHON.add(owner)
            else:
                raise
        finally:
            hooks.BLOCK_OWNER.reset(token)
        return attempt(owner, args, kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        mark(*args, *kwargs.values())
        try:
            with guards.strictly():
                return attempt(args[0] if args and isinstance(args[0], nn.Module) else None, args, kwargs)
        except Exception as error:
            if isinstance(cause := torch_internals.root_cause(error), DsaError):
                raise cause from None
            raise

    return run


def _check_required(model: CausalLM, cache: LayerCache, options: Mapping[str, Any]) -> None:
    """No one graph holds both attention and experts, so the model is judged."""
    layout, target = cache.latent.layout, {"target": target_of(model.device)}
    report = explain_layers(model, target | dict(options), 1, "fp8" if layout.coded else "auto", layout.page_size)
    check_required(report, Options.parse(options))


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
        check_caches_are_apart(caches)
        self.model, self.caches = model, list(caches)
        check_backend(backend, options)
        if options and options.get("require"):
            _check_required(model, caches[0], options)
            options = {name: value for name, value in options.items() if name != "require"}
        options = agreed(model, backend, options)
        self._has_kernels = bool(TABLE.get(target_of(model.device)))
        self._builds_kernels = builds_kernels(model.device, backend)
        self._has_prefilled = False
        self._blocks = CompiledBlocks(
            lambda block: compiled(block, backend, options, _mark_arguments), self._has_kernels
        )

    @contextlib.contextmanager
    def _compiling(self, once_for_each_kind: bool = False) -> Iterator[None]:
        """Inside, the model's blocks are the compiled ones."""
        with torch.no_grad(), guards.strictly(), self._blocks.installed_in(self.model, once_for_each_kind):
            yield

    def _run(self, step: Callable[..., Any], batch: Batch, tokens: Tensor, *rows: Tensor | None) -> Any:
        """`step(batch, tokens, *rows)`, which calls the model or a part of it."""
        with self._compiling():
            return padded(self.model.peers, step, self._prepared(batch), tokens, *rows)

    @property
    def _decoder_caches(self) -> list[LayerCache]:
        return self.caches[: self.model.config.num_hidden_layers]

    def _prepared(self, batch: Batch) -> Batch:
        # One dtype and stride for each input, and no dimension of size 1, keep the number of variants down.
        table, page_size = batch.block_table.int(), self.caches[0].latent.layout.page_size
        pages = max(2, -(-self.model.config.index_topk // page_size))
        padding = (0, max(0, pages - table.shape[1]), 0, max(0, 2 - table.shape[0]))
        table = torch.nn.functional.pad(table, padding) if any(padding) else table.contiguous()
        fields = *(t.long().contiguous() for t in batch[:3]), table
        return Batch(*map(standalone, fields))

    def _check(self, tokens: Tensor, batch: Batch) -> None:
        """For a caller's batch. Those of `generate` and of the plugin are made to fit."""
        check_shapes(tokens, batch)
        check_bounds(batch, self.caches)

    def _hidden(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self._run(lambda batch, tokens: self.model.model(tokens, batch, self._decoder_caches), batch, tokens)

    def hidden(self, tokens: Tensor, batch: Batch) -> Tensor:
        """Write the tokens to the caches and return their final hidden states."""
        self._check(tokens, batch)
        return self._hidden(tokens, batch)

    def _call_model(self, batch: Batch, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """What the decoder gave, and the model."""
        states: list[Tensor] = []
        with self.model.model.register_forward_hook(lambda decoder, args, hidden: states.append(hidden)):
            logits = self.model(tokens, batch, self._decoder_caches)
        if not states:
            raise DsaError("a runner needs a model whose forward calls its decoder, as self.model(...)")
        return states[-1], logits

    def _outputs(self, tokens: Tensor, batch: Batch) -> tuple[Tensor, Callable[[Any], Tensor]]:
        """Run a step. Gives its hidden states, and a function from an index of rows to their logits."""
        if _is_head_after_decoder(self.model):
            hidden = self._hidden(tokens, batch)
            return hidden, lambda rows: self.model.logits(hidden[rows])
        hidden, logits = self._run(self._call_model, batch, tokens)
        return hidden, lambda rows: logits[rows]

    @torch.no_grad()
    def step(self, tokens: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """Logits for every token, or for `rows` of them."""
        self._check(tokens, batch)
        _, logits_at = self._outputs(tokens, batch)
        return logits_at(slice(None) if rows is None else rows)

    def _pad_step(self, size: int, requests: int, pages: int = 1) -> None:
        """Run padding through one layer of each kind, with a block table of `requests` by `pages`."""
        tokens, positions, owners = (torch.zeros(size, dtype=torch.int64, device=self.model.device) for _ in range(3))
        batch = self._prepared(Batch(positions, owners, tokens - 1, tokens.new_zeros(requests, pages)))
        with self._compiling(once_for_each_kind=True):
            self.model.model(tokens, batch, self._decoder_caches)

    def _rehearse(self, steps: Iterable[tuple[int, ...]]) -> None:
        """Compile the graphs of these `_pad_step`s, while threads build their kernels. All ranks do so together."""
        if self._builds_kernels:
            with rehearsal(self.model.device):
                for step in dict.fromkeys(steps):
                    self._pad_step(*step)

    def warm_up(self, sizes: Iterable[int]) -> None:
        """Compile all that steps of these token counts need, on padding alone, so no cache changes."""
        sizes = list(sizes)
        self._rehearse((size, 1) for size in sizes)
        for size in sizes:
            tokens, positions, requests = (
                torch.zeros(size, dtype=torch.int64, device=self.model.device) for _ in range(3)
            )
            self._hidden(tokens, Batch(positions, requests, tokens - 1, tokens.new_zeros(1, 1)))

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

    def _draft(self, following: Tensor, hidden: Tensor, topk: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._run(self._draft_step, batch, following, hidden, topk)

    def _draft_step(
        self, batch: Batch, following: Tensor, hidden: Tensor, topk: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        assert self.model.mtp is not None
        decoder = self.model.model
        embedded, angles = decoder.embed_tokens(following), decoder.rotary(batch.positions)
        return self.model.mtp.draft(embedded, hidden, topk, angles, batch, self.caches[-1])


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _captured(step: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """`torch.cuda.graph` would always empty the allocator's cache, which is slow once weights have been packed."""
    torch.cuda.synchronize()
    _empty_cache_above(torch.cuda.mem_get_info()[0])  # a graph's pool cannot take cached blocks
    graph = torch.cuda.CUDAGraph()
    # No weight changes during a `generate`, so the graph need not quantize any again.
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())), manual_refresh():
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
