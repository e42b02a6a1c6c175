"""Run the model and its drafter on vLLM's cache tensors. This module does not import vLLM."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...backends.tuning import size_classes
from ...compiler import guards
from ...formats.caches import CacheLayout
from ...formats.fp8 import cdiv
from ...model.caches import LayerCache
from ...model.families.deepseek.transformer import CausalLM
from ...ops.batch import Batch
from ...ops.storage import PagedCache
from ..caches import allocate_caches
from ..runner import Runner, every_class
from .metadata import Metadata, alias, translate
from .stage import Handover, Stage


def wrap(view: Tensor, layout: CacheLayout) -> PagedCache:
    """The same memory under a storage object of its own.

    vLLM cuts every cache from one allocation, and a compiler takes a write to one view of it for a write to all.
    """
    layout.check(view)
    start = view.storage_offset() * view.itemsize
    with torch.inference_mode(False):
        data = torch.empty(0, dtype=view.dtype, device=view.device)
        data.set_(view.untyped_storage()[start : start + view.nbytes], 0, view.shape, view.stride())
    guards.mark_dynamic(data, 0)  # vLLM tries small caches before it knows how many pages fit
    return PagedCache(data, layout)


class Adapter:
    def __init__(
        self, model: CausalLM, kv_cache: str, page_size: int, max_len: int, options: Mapping[str, Any] | None = None
    ) -> None:
        self.model, self.page_size, self.max_len = model, page_size, max_len
        stand_ins = [
            LayerCache(wrap(latent.data, latent.layout), keys and wrap(keys.data, keys.layout))
            for latent, keys in allocate_caches(model, 2, kv_cache=kv_cache, page_size=page_size)
        ]
        self.runner, self.dry_runner = (Runner(model, stand_ins, options=options) for _ in range(2))

    def bind(self, layer: int, field: str, view: Tensor) -> None:
        """Take vLLM's tensor [pages, 1, page size, row] as the `latent` or the `keys` of a layer."""
        cache = self.runner.caches[layer]
        self.runner.caches[layer] = cache._replace(**{field: wrap(view.squeeze(1), getattr(cache, field).layout)})

    def _step(self, tokens: Tensor, positions: Tensor, metadata: Metadata | None) -> tuple[Runner, Tensor, Batch]:
        """With no metadata, vLLM is measuring memory: run padding at the longest context, on caches of our own."""
        runner = self.runner
        if metadata is None:
            runner, slots = self.dry_runner, positions.new_full((len(tokens),), -1)
            table = tokens.new_zeros(1, cdiv(self.max_len, self.page_size))
            metadata = Metadata(tokens.new_zeros(2), tokens.new_zeros(1), table, slots, self.max_len)
        return runner, *translate(tokens, positions, metadata, self.page_size)

    def hidden(self, tokens: Tensor, positions: Tensor, metadata: Metadata | None) -> Tensor:
        runner, tokens, batch = self._step(tokens, positions, metadata)
        return runner._hidden(tokens, batch)

    def stage(self, tokens: Tensor | None, positions: Tensor, received: Handover, metadata: Metadata | None) -> Any:
        """`hidden` for a model that is cut to a pipeline stage. Only the first stage is given tokens."""
        runner, tokens, batch = self._step(positions if tokens is None else tokens, positions, metadata)
        stage = self.model.model
        assert isinstance(stage, Stage)

        def step(batch: Batch, tokens: Tensor, *handed: Tensor) -> Any:
            return stage(tokens, batch, runner.caches, dict(zip(received, handed)))

        return runner._run(step, batch, tokens, *map(alias, received.values()))

    def draft(
        self, tokens: Tensor, positions: Tensor, hidden: Tensor, topk: Tensor | None, metadata: Metadata | None
    ) -> tuple[Tensor, Tensor]:
        """The drafter's hidden states and its picks. Given `topk`, it attends to those and runs no indexer."""
        runner, tokens, batch = self._step(tokens, positions, metadata)
        return runner._draft(tokens, alias(hidden), topk if topk is None else alias(topk), batch)

    def rehearse(self, max_tokens: int) -> None:
        """The part of `warm_up` that needs no weights' values."""
        self.dry_runner._rehearse(every_class(max_tokens))

    def warm_up(self, max_tokens: int) -> None:
        """Compile and build all that a step can need, so that no request waits for it."""
        self.dry_runner.warm_up_all(max_tokens)

    def warm_up_drafter(self, max_tokens: int, max_reusing: int) -> None:
        """Likewise for the drafter, whose steps of up to `max_reusing` tokens may be given their picks."""
        config, device = self.model.config, self.model.device
        for most, reusing in ((max_tokens, False), (max_reusing, True)):
            for size in size_classes(most) if most else ():
                tokens = torch.zeros(size, dtype=torch.int32, device=device)
                hidden = tokens.new_zeros(size, config.hidden_size, dtype=self.model.dtype)
                topk = tokens.new_zeros(size, config.index_topk) if reusing else None
                self.draft(tokens, tokens.long(), hidden, topk, None)
