"""Where the tokens of one step belong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..formats.errors import DsaError

if TYPE_CHECKING:
    from .storage import PagedCache

PAGED = "paged"  # the name of the table that a batch holds in its own `slots` and `block_table`


class PageTable(NamedTuple):
    """The addresses that all caches of one kind share."""

    slots: Tensor  # [tokens], page * page size + offset, or -1 where a token writes nothing
    block_table: Tensor  # [requests, pages]


@dataclass(frozen=True)
class Pruning:
    """Which tokens a model's last layers may leave out. serving/pruning.py works it out on the host."""

    ranks: Tensor  # [tokens], from 0 for the token that is nearest before one that matters, with no ties
    counts: Sequence[int]  # by reach: how many of the first ranks to keep
    step_size: int  # the tokens of the whole step
    rows: Tensor | None = None  # [tokens], where each lies in the whole step, once some have been left out


class Batch(NamedTuple):
    """A step's tokens lie flat, one request after another.

    A padding token has slot -1 in every table, and any valid position and request.
    """

    positions: Tensor  # [tokens], within the token's request
    requests: Tensor  # [tokens], rows of the block table
    slots: Tensor  # [tokens], page * page size + offset
    block_table: Tensor  # [requests, pages]
    tables: dict[str, PageTable] | None = None  # for windowed and compressed caches and states, by `cache.table`
    pruning: Pruning | None = None  # set by the runtime; without it, every token is computed

    def of(self, cache: "PagedCache") -> "Batch":
        """The batch in this cache's terms: its slots, its block table, and as `positions` each token's newest row.

        In a compressed cache that is the last complete row, or -1 before there is one.
        """
        positions = self.positions
        if cache.ratio > 1:
            positions = torch.div(positions + 1, cache.ratio, rounding_mode="floor") - 1
        if cache.table == PAGED:
            return Batch(positions, self.requests, self.slots, self.block_table)
        if not self.tables or cache.table not in self.tables:
            raise DsaError(f"the model has a cache on the table {cache.table!r}, which the batch's `tables` lack")
        return Batch(positions, self.requests, *self.tables[cache.table])

    def all_tables(self) -> dict[str, PageTable]:
        return {PAGED: PageTable(self.slots, self.block_table), **(self.tables or {})}

    @staticmethod
    def from_tables(positions: Tensor, requests: Tensor, tables: dict[str, PageTable]) -> "Batch":
        """The inverse of `all_tables`."""
        others = {name: table for name, table in tables.items() if name != PAGED}
        return Batch(positions, requests, *tables[PAGED], others or None)

    def map_tokens(self, function: Callable[[Tensor, int], Tensor]) -> "Batch":
        """Apply `function(field, what padding holds there)` to each field that has an entry for every token."""
        tables = {name: table._replace(slots=function(table.slots, -1)) for name, table in self.all_tables().items()}
        return Batch.from_tables(function(self.positions, 0), function(self.requests, 0), tables)

    def within(self, reach: int) -> "Selection":
        """The tokens at most `reach` positions before one whose result is needed, and perhaps some more.

        Inside a compiled block that is all of them, since its graph would depend on the counts.
        """
        if torch.compiler.is_compiling() or self.pruning is None or not 0 <= reach < len(self.pruning.counts):
            return Selection()
        count = int(self.pruning.counts[reach])
        if count >= len(self.positions):
            return Selection()
        return Selection(torch.nonzero_static(self.pruning.ranks < count, size=count, fill_value=0)[:, 0])

    def restore(self, x: Tensor) -> Tensor:
        """Undo the selections that led to this batch: a row for each token of the step, zeros for those left out."""
        if self.pruning is None or self.pruning.rows is None:
            return x
        return x.new_zeros(self.pruning.step_size, *x.shape[1:]).index_copy_(0, self.pruning.rows, x)


class Selection(NamedTuple):
    """Some of a batch's tokens, in order."""

    rows: Tensor | None = None  # None for all of them

    def __call__(self, *values: Any) -> Any:
        """The values, cut to these tokens. Each is a batch, a tensor with a row for each token, or a nest of such."""
        if (rows := self.rows) is None:
            return values
        taken: dict[int, Tensor] = {}  # a tensor that is given twice stays one, as a compiled block expects

        def take(value: Any) -> Any:
            if isinstance(value, Batch):
                pruning = value.pruning
                if pruning is not None:
                    in_the_step = rows if pruning.rows is None else take(pruning.rows)
                    pruning = replace(pruning, ranks=take(pruning.ranks), rows=in_the_step)
                return value.map_tokens(lambda field, _: take(field))._replace(pruning=pruning)
            if not isinstance(value, Tensor):
                return value
            if id(value) not in taken:
                taken[id(value)] = value.index_select(0, rows)
            return taken[id(value)]

        return tree_map(take, values, is_leaf=lambda value: isinstance(value, Batch))
