"""The text as one request, cut into steps of each size that has kernels of its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ...model.protocol import device_of
from ...ops.batch import Batch
from ..caches import allocate_caches
from ..paging import Paging
from ..runner import Runner

PREFILL_CHUNK = 4096
BATCHED_TOKENS, SINGLE_TOKENS = 32, 8  # at the text's end, where contexts are longest


def is_batch(item: Any) -> bool:
    return isinstance(item, Batch)


def runs_of(tokens: slice, size: int) -> list[slice]:
    return [slice(start, min(start + size, tokens.stop)) for start in range(tokens.start, tokens.stop, size)]


class CheckedSteps:
    """Most of the text is prefill. Then comes a step as large as a batch's decode step, and then single tokens."""

    def __init__(self, model: nn.Module, count: int, caching: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        """It makes the `runner` of the model that is to be compiled. `caching` has `allocate_caches`' keywords."""
        self.count, self.device, self.caching = count, device_of(model), caching
        singles = count - min(SINGLE_TOKENS, count // 8)
        batched = singles - min(BATCHED_TOKENS, count // 4)
        prefill, small, single = slice(0, batched), slice(batched, singles), slice(singles, count)
        self.groups = {"prefill": prefill, "batched": small, "single-token": single}
        self.deployed = [*runs_of(prefill, PREFILL_CHUNK), small, *runs_of(single, 1)]

        self.paging = Paging(model, caching["page_size"], chunk=count, drafts=0)
        self.tables, self.pages = self.paging.tables_in_order([count], self.device)
        self.runner = Runner(model, self.new_caches(model), options=options)
        self.whole = self._batch(slice(0, count))

    def new_caches(self, model: nn.Module) -> list[Any]:
        return allocate_caches(model, self.pages, **self.caching)

    def _batch(self, step: slice) -> Batch:
        positions = torch.arange(step.start, step.stop, device=self.device)
        return self.runner._prepared(self.paging.batch(self.tables, positions, torch.zeros_like(positions), None))

    def cut(self, arguments: Any, step: slice) -> Any:
        """A block's arguments for the whole text, cut to one step. Its batch is made anew, as a state's slots need."""

        def cut_one(item: Any) -> Any:
            if item is self.whole:
                return self._batch(step)
            if isinstance(item, Batch):  # the model has made it from ours
                return item.map_tokens(lambda field, _: field[step].clone())
            is_per_token = isinstance(item, Tensor) and item.shape[:1] == (self.count,)
            return item[step].clone() if is_per_token else item

        return tree_map(cut_one, arguments, is_leaf=is_batch)
