"""How `generate` pages each kind of cache. A request gets all its pages as it starts, so no step waits for the host.

| kind | a request's pages |
|---|---|
| paged, compressed | as many as its longest context needs |
| windowed | a ring, which holds the window and one step's tokens |
| a request's state | a ring with a place for the last token and for each draft, so that a rejection undoes nothing |
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ..formats.fp8 import cdiv
from ..model.caches import Compressed, Declaration, Paged, RequestState, Windowed, declared, leaves
from ..ops.batch import PAGED, Batch, PageTable


class Paging:
    def __init__(self, model: nn.Module, page_size: int, chunk: int, drafts: int) -> None:
        """`chunk` is the most tokens that a step of prefill has."""
        self.page_size, self.drafts = page_size, drafts
        self.step = max(chunk, 3 * drafts + 1)  # the drafter runs ahead of what the model has verified
        self.kinds: dict[str, Declaration] = {PAGED: Paged(1)}  # a batch has this table even if no cache uses it
        self.kinds |= {declaration.table: declaration for declaration in leaves(declared(model))}
        rows = [declaration for declaration in leaves(declared(model)) if not isinstance(declaration, RequestState)]
        self.least_context = max((each.min_rows * getattr(each, "ratio", 1) for each in rows), default=0)  # for a top-k

    def columns(self, name: str, tokens: int) -> int:
        """How wide a block table must be for a context of so many tokens."""
        kind = self.kinds[name]
        if isinstance(kind, RequestState):
            return self.drafts + 1
        return cdiv(tokens, self.page_size * (kind.ratio if isinstance(kind, Compressed) else 1))

    def pages(self, tokens: int) -> dict[str, int]:
        """How many pages of each table a request of so many tokens takes."""
        return {
            name: self.columns(name, min(tokens, kind.window + self.step) if isinstance(kind, Windowed) else tokens)
            for name, kind in self.kinds.items()
        }

    def tables_in_order(self, lengths: Sequence[int], device: torch.device) -> tuple[dict[str, Tensor], dict[str, int]]:
        """Block tables for requests that fit one step each and lie one after another, and each table's page count."""
        tables, pages = {}, {}
        for name in self.kinds:
            counts = torch.tensor([self.columns(name, length) for length in lengths])
            columns = torch.arange(self.columns(name, max(self.least_context, *lengths)))
            firsts = counts.cumsum(0) - counts
            tables[name] = (firsts[:, None] + columns % counts[:, None]).to(device, torch.int32)
            pages[name] = int(counts.sum())
        return tables, pages

    def batch(self, tables: Mapping[str, Tensor], positions: Tensor, requests: Tensor, real: Tensor | None) -> Batch:
        """`tables` list each request's pages, and a ring's again and again. Tokens that are not `real` are padding."""
        addresses = {}
        for name, table in tables.items():
            kind = self.kinds[name]
            if isinstance(kind, RequestState):
                slots, table = _state_addresses(table, positions, requests, real)
            elif isinstance(kind, Compressed):
                completes_a_row = (positions + 1) % kind.ratio == 0
                slots = self._slots(table, positions // kind.ratio, requests).masked_fill(~completes_a_row, -1)
            else:
                slots = self._slots(table, positions, requests)
            addresses[name] = PageTable(slots if real is None else slots.masked_fill(~real, -1), table)
        return Batch.from_tables(positions, requests, addresses)

    def _slots(self, table: Tensor, rows: Tensor, requests: Tensor) -> Tensor:
        return table[requests, rows // self.page_size].long() * self.page_size + rows % self.page_size


def _state_addresses(rings: Tensor, positions: Tensor, requests: Tensor, real: Tensor | None) -> PageTable:
    """The state after position p lies at p modulo the ring's size. A step reads the one before its first token."""
    count, size = rings.shape
    owners = requests if real is None else requests.masked_fill(~real, count)  # padding goes to a spare row
    first, last = (
        positions.new_zeros(count + 1).scatter_reduce(0, owners, positions, reduce, include_self=False)[:count]
        for reduce in ("amin", "amax")
    )
    before = rings.gather(1, (first[:, None] - 1) % size).masked_fill(first[:, None] == 0, -1)
    slots = rings[requests, positions % size].long()
    return PageTable(torch.where(last[requests] - positions < size, slots, -1), before)
