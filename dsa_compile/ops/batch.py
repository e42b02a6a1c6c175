"""Where the tokens of one step belong."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..formats.errors import DsaError

if TYPE_CHECKING:
    from .storage import PagedCache

PAGED = "paged"  # the name of the table that a batch holds in its own `slots` and `block_table`


class PageTable(NamedTuple):
    """The addresses that all caches of one kind share."""

    slots: Tensor  # [tokens], page * page size + offset, or -1 where a token writes nothing
    block_table: Tensor  # [requests, pages]


class Batch(NamedTuple):
    """A step's tokens lie flat, one request after another.

    A padding token has slot -1 in every table, and any valid position and request.
    """

    positions: Tensor  # [tokens], within the token's request
    requests: Tensor  # [tokens], rows of the block table
    slots: Tensor  # [tokens], page * page size + offset
    block_table: Tensor  # [requests, pages]
    tables: dict[str, PageTable] | None = None  # for windowed and compressed caches and states, by `cache.table`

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
