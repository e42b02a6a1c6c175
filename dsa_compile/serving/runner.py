"""Run a model one step at a time, with each distinct block compiled once."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import tuning
from ..backends.fixed_order.mode import FixedOrder, refusal
from ..backends.registry import TABLE
from ..backends.table import DECODE_TOKENS
from ..backends.targets import target_of
from ..compiler import guards, hooks
from ..compiler.options import Options
from ..compiler.pipeline import check_required
from ..compiler.precompile import only_building_kernels
from ..formats.errors import DsaError
from ..formats.fp8 import cdiv
from ..model import protocol
from ..model.caches import RequestState, Rows, declared, is_drafters, leaves
from ..model.picks import check_given_fit, picks_of
from ..ops.batch import Batch, PageTable
from . import pruning
from .blocks import CompiledBlocks, shadowed, standalone
from .caches import padding_batch
from .compiled import check_backend, compiled, mark_arguments
from .cuda_graphs import empty_cache_above
from .explain import explain_layers
from .plan_check import check_plan
from .rank_sync import agreed, padded
from .step_checks import check_bounds, check_caches_are_apart, check_caches_fit, check_shapes

WARM_UP_CACHE = 6 << 30  # bytes that the allocator may hold unused
VENDOR_TILE = 64  # DeepGEMM chooses and builds its kernels by the number of such tiles of tokens


def builds_kernels(device: torch.device, backend: str) -> bool:
    return backend == "dsa" and device.type == "cuda" and bool(TABLE.get(target_of(device)))


def every_class(max_tokens: int) -> list[tuple[int, int]]:
    """Tokens and requests of steps that launch all our kernels. The indexer has some for few requests, and for many."""
    return [(size, requests) for size in tuning.size_classes(max_tokens) for requests in (1, size)]


def _least_columns(model: nn.Module, caches: Sequence[Any]) -> dict[str, int]:
    """How wide each block table must be for the top-k that picks among its rows."""
    least: dict[str, int] = {}
    for declaration, cache in zip(leaves(declared(model)), leaves(caches)):
        rows = declaration.min_rows if isinstance(declaration, Rows) else 0
        least[cache.table] = max(least.get(cache.table, 0), cdiv(rows, cache.layout.page_size))
    return least


def _check_required(model: nn.Module, caches: Sequence[Any], options: Mapping[str, Any]) -> None:
    """No one graph holds both attention and experts, so the model is judged."""
    layouts = [cache.layout for cache in leaves(caches)]
    kv_cache = "fp8" if any(layout.coded and not layout.holds_keys for layout in layouts) else "auto"
    target, page_size = target_of(protocol.device_of(model)), max(layout.page_size for layout in layouts)
    report = explain_layers(model, {"target": target, **options}, 1, kv_cache, page_size)
    check_required(report, Options.parse(options))


def _order_of_eager_code(model: nn.Module, options: Options) -> Callable[[], Any]:
    """Makes the context for what runs outside the compiled blocks."""
    if not options.batch_invariant:
        return contextlib.nullcontext
    for path, caches in declared(model).items():
        if any(isinstance(cache, RequestState) for cache in leaves(caches)):
            raise refusal(f"the RequestState of {path}", "a recurrence sums otherwise within a step than between steps")
    return FixedOrder


class Runner:
    """Flat tokens and their metadata in, logits out. The caller owns the caches and their pages.

    A step can be captured in a CUDA graph once it has run at that size. Only data parallelism waits for the host, and
    only outside a capture.
    """

    def __init__(
        self,
        model: nn.Module,
        caches: Sequence[Any],
        *,
        backend: str = "dsa",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        protocol.check(model)
        check_caches_fit(model, caches)
        check_caches_are_apart(caches)
        self.model: protocol.Model = model
        self.caches = list(caches)
        self._device, self._least_columns = protocol.device_of(model), _least_columns(model, caches)
        self._depth = protocol.caches_in_a_step(model)
        self._drafters = slice(sum(not is_drafters(path) for path in declared(model)), None)  # of the caches
        self._picks = list(picks_of(model).values())
        check_backend(backend, options)
        if options and options.get("require"):
            _check_required(model, caches, options)
            options = {name: value for name, value in options.items() if name != "require"}
        check_plan(model)
        options = agreed(model, backend, options)
        self._has_kernels = bool(TABLE.get(target_of(self._device)))
        self._builds_kernels = builds_kernels(self._device, backend)
        self._has_prefilled = False
        self._order = _order_of_eager_code(model, Options.parse(options))
        self._blocks = CompiledBlocks(
            lambda block: compiled(block, backend, options, mark_arguments), self._has_kernels
        )

    @contextlib.contextmanager
    def _compiling(self, once_for_each_kind: bool = False) -> Iterator[None]:
        """Inside, the model's blocks are the compiled ones."""
        blocks = self._blocks.installed_in(self.model, once_for_each_kind)
        with torch.no_grad(), guards.strictly(), blocks, self._order():
            yield

    def _run(self, step: Callable[..., Any], batch: Batch, tokens: Tensor, *rows: Tensor | None) -> Any:
        """`step(batch, tokens, *rows)`, which calls the model or a part of it."""
        with self._compiling():
            return padded(protocol.peers_of(self.model), step, self._prepared(batch), tokens, *rows)

    def _prepared(self, batch: Batch) -> Batch:
        """One dtype and stride for each input, and no dimension of size 1, keep the number of variants down."""
        tables = {}
        for name, (slots, table) in batch.all_tables().items():
            rows, columns = table.shape
            padding = (0, max(0, 2 - columns, self._least_columns.get(name, 0) - columns), 0, max(0, 2 - rows))
            table = torch.nn.functional.pad(table.int(), padding) if any(padding) else table.int().contiguous()
            tables[name] = PageTable(slots, standalone(table))
        prepared = Batch.from_tables(batch.positions, batch.requests, tables)
        prepared = prepared.map_tokens(lambda field, _: standalone(field.long().contiguous()))
        return prepared._replace(pruning=batch.pruning)

    def _check(self, tokens: Tensor, batch: Batch) -> None:
        """For a caller's batch. Those of `generate` and of the plugin are made to fit."""
        check_shapes(tokens, batch)
        check_given_fit(self._picks, len(tokens))
        check_bounds(batch, self.caches)

    def _hidden_states(self, batch: Batch, tokens: Tensor) -> Tensor:
        hidden = self.model.hidden_states(tokens, batch, self.caches[: self._depth])
        if batch.pruning is not None and len(hidden) != len(tokens):
            raise DsaError(f"hidden_states gave {len(hidden)} rows for {len(tokens)} tokens: end it with batch.restore")
        return hidden

    def _hidden(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self._run(self._hidden_states, batch, tokens)

    def _logits(self, hidden: Tensor) -> Tensor:
        with self._blocks.installed_for_head(self.model), self._order():
            return self.model.logits(hidden)

    def _draft_logits(self, hidden: Tensor) -> Tensor:
        with self._blocks.installed_for_head(self.model), self._order():
            return protocol.draft_logits(self.model, hidden)

    def hidden(self, tokens: Tensor, batch: Batch) -> Tensor:
        """Write the tokens to the caches and return their final hidden states."""
        self._check(tokens, batch)
        return self._hidden(tokens, batch)

    def _call_model(self, batch: Batch, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states that the model's `forward` computes on its way, and its result."""
        states: list[Tensor] = []
        hidden_states = self.model.hidden_states

        def keep(module: nn.Module, method: Any, args: Any, kwargs: Any) -> Tensor:
            states.append(hidden_states(*args, **kwargs))
            return states[-1]

        with shadowed(self.model, [(self.model, "hidden_states")], keep):
            logits = self.model(tokens, batch, self.caches[: self._depth])
        if not states:
            raise DsaError("a runner needs a model whose forward calls self.hidden_states(tokens, batch, caches)")
        return states[-1], logits

    def _outputs(
        self, tokens: Tensor, batch: Batch, distances: Tensor | None = None
    ) -> tuple[Tensor, Callable[[Any], Tensor]]:
        """Run a step. Gives its hidden states, and a function from an index of rows to their logits.

        The head is spared the rows that nobody asks for, unless calling the model would do more than run the head.
        """
        if distances is not None and (reach := pruning.usable_reach(self.model)) is not None:
            batch = batch._replace(pruning=pruning.plan(distances.numpy(), reach, self._device))
        is_hooked = protocol.has_forward(self.model) and hooks.is_hooked(self.model)
        if protocol.forward_adds_nothing(self.model) and not is_hooked:
            hidden = self._hidden(tokens, batch)
            return hidden, lambda rows: self._logits(hidden[rows])
        hidden, logits = self._run(self._call_model, batch, tokens)
        return hidden, lambda rows: logits[rows]

    @torch.no_grad()
    def step(self, tokens: Tensor, batch: Batch, rows: Tensor | None = None, distances: Tensor | None = None) -> Tensor:
        """Logits for every token, or for `rows` of them.

        `distances`, on the CPU, lets the model prune: it says how far each token lies before the next one of its
        request that matters. Only the logits of tokens at distance 0 are then right.
        """
        self._check(tokens, batch)
        if distances is not None:
            pruning.check_distances(distances, tokens)
        _, logits_at = self._outputs(tokens, batch, distances)
        return logits_at(slice(None) if rows is None else rows)

    def _pad_step(self, size: int, requests: int, pages: int = 1) -> None:
        """Run padding through one layer of each kind, with a block table of `requests` by `pages`."""
        tokens, batch = padding_batch(self.caches, size, requests, pages)
        with self._compiling(once_for_each_kind=True):
            self._hidden_states(self._prepared(batch), tokens)

    def _precompile(self, steps: Iterable[tuple[int, ...]]) -> None:
        """Compile the graphs of these `_pad_step`s, while threads build their kernels. All ranks do so together."""
        if self._builds_kernels:
            with only_building_kernels(self._device):
                for step in dict.fromkeys(steps):
                    self._pad_step(*step)

    def warm_up(self, sizes: Iterable[int]) -> None:
        """Compile all that steps of these token counts need, on padding alone, so no cache changes."""
        sizes = list(sizes)
        self._precompile((size, 1) for size in sizes)
        for size in sizes:
            self._hidden(*padding_batch(self.caches, size))

    def warm_up_all(self, max_tokens: int) -> None:
        """Compile every graph and build every kernel that a step of up to `max_tokens` tokens can need."""
        classes = every_class(max_tokens)
        ranges = [size for size in (1, 2, DECODE_TOKENS + 1) if size <= max_tokens]
        self._precompile(classes)
        self.warm_up(ranges)
        if self._has_kernels:
            tiles = range(DECODE_TOKENS + VENDOR_TILE, max_tokens + VENDOR_TILE, VENDOR_TILE)
            # Largest first: the allocator cuts small blocks from large ones, but never joins small ones.
            # While vLLM loads a model it forbids the cutting too, and each size would leave its own blocks.
            for step in sorted({*classes, *((min(size, max_tokens), 1) for size in tiles)}, reverse=True):
                self._pad_step(*step)
                empty_cache_above(WARM_UP_CACHE)
            torch.cuda.empty_cache()

    def _draft(self, following: Tensor, hidden: Tensor, picks: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """The drafter's hidden states and picks, from the model's hidden states and the token after each."""

        def step(batch: Batch, following: Tensor, hidden: Tensor, picks: Tensor | None) -> tuple[Tensor, Tensor]:
            return self.model.draft(following, hidden, picks, batch, self.caches[self._drafters])

        return self._run(step, batch, following, hidden, picks)

    def _draft_block(self, tokens: Tensor, size: int, batch: Batch) -> Tensor:
        """The drafter's hidden states for `size` tokens of each request, of which only the first is known."""

        def step(batch: Batch, tokens: Tensor) -> Tensor:
            return self.model.draft_block(tokens, size, batch, self.caches[self._drafters])

        return self._run(step, batch, tokens)

    def _draft_bias(self, previous: Tensor) -> Tensor:
        """What the token before a draft adds to that draft's logits."""
        if not hasattr(self.model, "draft_bias"):
            return previous.new_zeros(len(previous), 1, dtype=protocol.dtype_of(self.model))
        with self._order():
            return self.model.draft_bias(previous)
