"""A model inside an engine that owns the pages and the schedule, such as vLLM. This module imports no engine.

The engine allocates a tensor for each of `caches` and binds it, and turns each of its steps into a `Batch`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ..backends.table import DECODE_TOKENS
from ..backends.tuning import size_classes
from ..compiler import guards, hooks
from ..formats.errors import DsaError
from ..formats.fp8 import cdiv
from ..model import protocol
from ..model.caches import Declaration, Rows, declared, is_drafters, leaves
from ..ops.batch import Batch, PageTable
from ..ops.storage import PagedCache
from .blocks import standalone
from .caches import allocate_caches, padding_batch
from .paging import Paging
from .runner import Runner, every_class

Handover = dict[str, Tensor]  # what one pipeline stage sends to the next, with a row for each token


class Stage(Protocol):
    """What a model's optional `cut_to_stage(layers)` returns, once it has dropped the other stages' modules."""

    is_last: bool

    def holds(self, name: str) -> bool:
        """False for the weights of other stages, by their names in a checkpoint."""

    def blank(self, tokens: int) -> Handover:
        """What this stage receives, filled with zeros."""

    def __call__(self, tokens: Tensor, batch: Batch, caches: Sequence[Any], received: Handover) -> Tensor | Handover:
        """Hidden states from the last stage, and a handover from any other. The first receives nothing."""


def check_for_engine(model: nn.Module, optional: Mapping[str, str]) -> None:
    """`optional` names the optional methods of the protocol that are needed, each with the feature that needs it."""
    protocol.check(model)
    name = type(model).__name__
    if not protocol.forward_adds_nothing(model) or (protocol.has_forward(model) and hooks.is_hooked(model)):
        raise DsaError(
            f"an engine calls hidden_states and logits apart, so it would skip the rest of {name}.forward and its "
            "hooks. Move that into one of the two, and leave `return self.logits(self.hidden_states(tokens, batch, "
            "caches))`, or no forward at all"
        )
    for method, feature in optional.items():
        if not callable(getattr(model, method, None)):
            raise DsaError(f"{feature} needs a method {method}, which {name} lacks")


def is_same_on_all_ranks(declaration: Declaration) -> bool:
    """All heads read a latent and an indexer's keys, so tensor parallelism cuts neither."""
    return isinstance(declaration, Rows) and declaration.holds in ("latent", "keys_as_values", "index_keys")


def by_name(model: nn.Module, caches: Sequence[Any]) -> dict[str, Any]:
    """Each single cache, or declaration, under its module's path and its place in that module's `cache`."""
    return {
        f"{path}.cache.{place}".lstrip("."): cache
        for path, entry in zip(declared(model), caches, strict=True)
        for place, cache in enumerate(leaves(entry))
    }


def _in_own_storage(cache: PagedCache, view: Tensor) -> PagedCache:
    """The cache in this memory, under a storage object of its own.

    An engine cuts every cache from one allocation, and a compiler takes a write to one view of it for a write to all.
    """
    start = view.storage_offset() * view.itemsize
    with torch.inference_mode(False):
        data = torch.empty(0, dtype=view.dtype, device=view.device)
        data.set_(view.untyped_storage()[start : start + view.nbytes], 0, view.shape, view.stride())
    guards.mark_dynamic(data, 0)  # an engine tries small caches before it knows how many pages fit
    return cache.on(data)


def _map_caches(function: Any, caches: Any) -> Any:
    return tree_map(lambda cache: None if cache is None else function(cache), caches)


class EngineModel:
    """In place of a batch, each step takes None while the engine is measuring memory and has no caches yet."""

    def __init__(
        self,
        model: nn.Module,
        kv_cache: str,
        page_size: int,
        max_len: int,
        options: Mapping[str, Any] | None = None,
        stage: Stage | None = None,
    ) -> None:
        self.model: protocol.Model = model
        self.stage, self.max_len = stage, max_len
        self.paging = Paging(model, page_size, chunk=1, drafts=0)
        stand_ins = allocate_caches(model, 2, kv_cache=kv_cache, page_size=page_size)
        stand_ins = _map_caches(lambda cache: _in_own_storage(cache, cache.data), stand_ins)
        self.runner, self.dry_runner = (Runner(model, stand_ins, options=options) for _ in range(2))
        self.caches: dict[str, PagedCache] = by_name(model, stand_ins)
        self._entry_of = by_name(model, [_map_caches(lambda _, i=i: i, entry) for i, entry in enumerate(stand_ins)])

    def cache_names(self, *, drafters: bool) -> list[str]:
        return [name for name in self.caches if is_drafters(name) == drafters]

    def bind(self, name: str, memory: Tensor) -> None:
        """Keep the cache of this name in the engine's tensor, which holds whole pages side by side."""
        old, entry = self.caches[name], self._entry_of[name]
        new = self.caches[name] = _in_own_storage(old, memory.view(-1, *old.data.shape[1:]))
        self.runner.caches[entry] = _map_caches(lambda cache: new if cache is old else cache, self.runner.caches[entry])

    def _runner_for(self, tokens: Tensor, batch: Batch | None, drafts: bool = False) -> tuple[Runner, Tensor, Batch]:
        """With no batch: padding at the longest context, on caches of our own. A drafter has only its own tables."""
        if batch is not None:
            return self.runner, tokens, batch
        caches = self.dry_runner.caches
        tokens, padding = padding_batch((drafts and caches[self.dry_runner._drafters]) or caches, len(tokens))
        tables = {
            name: PageTable(slots, table.new_zeros(1, self.paging.columns(name, self.max_len)))
            for name, (slots, table) in padding.all_tables().items()
        }
        return self.dry_runner, tokens, Batch.from_tables(padding.positions, padding.requests, tables)

    def hidden(self, tokens: Tensor, batch: Batch | None) -> Tensor:
        runner, tokens, batch = self._runner_for(tokens, batch)
        return runner._hidden(tokens, batch)

    def hidden_and_taps(
        self, tokens: Tensor, batch: Batch | None, layers: Sequence[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """`hidden`, and the residual stream as it enters each of these layers."""
        runner, tokens, batch = self._runner_for(tokens, batch)

        def step(batch: Batch, tokens: Tensor) -> Any:
            return self.model.hidden_states_and_taps(tokens, batch, runner.caches[: runner._depth], layers)

        return runner._run(step, batch, tokens)

    def run_stage(self, tokens: Tensor, batch: Batch | None, received: Handover) -> Any:
        """`hidden` for a model that is cut to a pipeline stage."""
        runner, tokens, batch = self._runner_for(tokens, batch)

        def step(batch: Batch, tokens: Tensor, *handed: Tensor) -> Any:
            assert self.stage is not None
            return self.stage(tokens, batch, runner.caches[: runner._depth], dict(zip(received, handed)))

        return runner._run(step, batch, tokens, *map(standalone, received.values()))

    def draft(self, tokens: Tensor, hidden: Tensor, picks: Tensor | None, batch: Batch | None) -> tuple[Tensor, Tensor]:
        """The drafter's hidden states and its picks. Given `picks`, it attends to those and runs no indexer."""
        runner, tokens, batch = self._runner_for(tokens, batch, drafts=True)
        return runner._draft(tokens, standalone(hidden), None if picks is None else standalone(picks), batch)

    def draft_block(self, tokens: Tensor, size: int, batch: Batch | None) -> Tensor:
        """A block drafter's hidden states, for `size` tokens of each request."""
        runner, tokens, batch = self._runner_for(tokens, batch, drafts=True)
        return runner._draft_block(tokens, size, batch)

    def draft_bias(self, previous: Tensor) -> Tensor:
        return self.runner._draft_bias(previous)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.runner._logits(hidden)

    def draft_logits(self, hidden: Tensor) -> Tensor:
        return self.runner._draft_logits(hidden)

    @property
    def embedding(self) -> nn.Module:
        """For a drafter from another checkpoint that has none of its own."""
        for module in self.model.modules():
            if isinstance(module, nn.Embedding) and module.num_embeddings * protocol.ranks_of(self.model).size >= (
                self.model.config.vocab_size
            ):
                return module
        raise DsaError(f"{type(self.model).__name__} has no nn.Embedding of its vocabulary")

    def precompile(self, max_tokens: int) -> None:
        """The part of `warm_up` that needs no weights' values."""
        self.dry_runner._precompile(every_class(max_tokens))

    def warm_up(self, max_tokens: int) -> None:
        """Compile and build all that a step can need, so that no request waits for it."""
        self.dry_runner.warm_up_all(max_tokens)

    def _dry_drafts(self, sizes: Iterable[int], hidden: Tensor, picks: Tensor | None) -> None:
        """Draft on zeros whose rows are like those of `hidden` and `picks`."""
        for size in sizes:
            rows = [None if like is None else like.new_zeros(size, *like.shape[1:]) for like in (hidden, picks)]
            self.draft(hidden.new_zeros(size), rows[0], rows[1], None)  # type: ignore[arg-type]

    def warm_up_block_drafter(self, size: int, max_requests: int) -> None:
        """Steps of whole blocks, on both sides of each size at which the kernels change."""
        counts = {n for tokens in size_classes(size * max_requests) for n in (tokens // size, cdiv(tokens, size))}
        for requests in sorted(counts - {0}):
            tokens = torch.zeros(requests * size, dtype=torch.int64, device=protocol.device_of(self.model))
            self.draft_block(tokens, size, None)

    def warm_up_drafter(self, max_tokens: int, max_reusing: int) -> Tensor:
        """Likewise for the drafter, whose steps of up to `max_reusing` tokens may be given their picks.

        Returns one token's picks, for their shape and dtype.
        """
        token = torch.zeros(1, dtype=torch.int64, device=protocol.device_of(self.model))
        hidden = self.hidden(token, None)
        _, picks = self.draft(token, hidden, None, None)
        self._dry_drafts(size_classes(max_tokens), hidden, None)
        for size in size_classes(min(max_tokens, DECODE_TOKENS + 1)):  # a head may have compiled parts too
            for head in (self.logits, self.draft_logits):
                head(hidden.new_zeros(size, *hidden.shape[1:]))
        if max_reusing and picks.numel():
            self._dry_drafts(size_classes(max_reusing), hidden, picks)
        return picks
