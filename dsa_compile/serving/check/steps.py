"""The text as one request, cut into steps of each size that has kernels of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ...model.protocol import device_of
from ...ops.batch import Batch
from ..paging import Paging

PREFILL_CHUNK = 4096
BATCHED_TOKENS, SINGLE_TOKENS = 32, 8  # at the text's end, where contexts are longest


def is_batch(item: Any) -> bool:
    return isinstance(item, Batch)


def runs_of(tokens: slice, size: int) -> list[slice]:
    return [slice(start, min(start + size, tokens.stop)) for start in range(tokens.start, tokens.stop, size)]


class Steps:
    """Most of the text is prefill. Then comes a step as large as a batch's decode step, and then single tokens."""

    def __init__(self, model: nn.Module, count: int, page_size: int) -> None:
        self.count, self.device = count, device_of(model)
        singles = count - min(SINGLE_TOKENS, count // 8)
        batched = singles - min(BATCHED_TOKENS, count // 4)
        prefill, small, single = slice(0, batched), slice(batched, singles), slice(singles, count)
        self.groups = {"prefill": prefill, "batched": small, "single-token": single}
        self.deployed = [*runs_of(prefill, PREFILL_CHUNK), small, *runs_of(single, 1)]

        self.paging = Paging(model, page_size, chunk=count, drafts=0)
        self.tables, self.pages = self.paging.tables_in_order([count], self.device)
        self.prepare: Callable[[Batch], Batch] = lambda batch: batch
        self.whole = self._batch(slice(0, count))

    def _batch(self, step: slice) -> Batch:
        positions = torch.arange(step.start, step.stop, device=self.device)
        return self.paging.batch(self.tables, positions, torch.zeros_like(positions), None)

    def cut(self, arguments: Any, step: slice) -> Any:
        """A block's arguments for the whole text, cut to one step. Its batch is made anew, as a state's slots need."""

        def cut_one(item: Any) -> Any:
            if item is self.whole:
                return self.prepare(self._batch(step))
            if isinstance(item, Batch):  # the model has made it from ours
                return item.map_tokens(lambda field, _: field[step].clone())
            is_per_token = isinstance(item, Tensor) and item.shape[:1] == (self.count,)
            return item[step].clone() if is_per_token else item

        return tree_map(cut_one, arguments, is_leaf=is_batch)
