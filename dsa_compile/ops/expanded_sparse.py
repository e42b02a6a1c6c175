"""Sparse latent attention together with its per-head GEMMs, for prefill."""

from typing import Any, NamedTuple

from torch import Tensor

from ..formats.caches import Pages, locate
from .attention import Selected, sparse_mla
from .indexer import random_selection, topk
from .linear import HeadRows, Projection, absorb_query, project_values
from .op import SAMPLES, op
from .rows import Rotation
from .samples import Maker


class Picked(NamedTuple):
    """The rows at `positions` [tokens, k] in each token's request, -1 for none. `slots` must be where `locate` finds
    them. The first `value_width` columns of a key are its value.
    """

    cache: Pages
    block_table: Tensor
    requests: Tensor
    positions: Tensor
    slots: Tensor
    value_width: int

    @property
    def selected(self) -> Selected:
        return Selected(self.cache, self.slots, self.value_width)

    def with_positions(self, positions: Tensor) -> "Picked":
        slots = locate(self.block_table, self.requests, positions, self.cache.layout.page_size)
        return self._replace(positions=positions, slots=slots)


@op(shapes=lambda q, *rest: Projection(rest[-1]).empty(q))
def expanded_sparse_mla(
    q: Tensor,
    keys: HeadRows,
    tail: Tensor | None,
    rotation: Rotation | None,
    picked: Picked,
    scale: float,
    values: HeadRows,
) -> Tensor:
    """`sparse_mla` with the per-head GEMMs on both sides, which a kernel may apply to the cache's rows instead.

    Neighbouring tokens of a request can then share those rows, each under a mask of its own picks.
    """
    mixed = sparse_mla.reference(absorb_query.reference(q, keys, tail, rotation), picked.selected, scale)
    return project_values.reference(mixed, Projection(values))


@expanded_sparse_mla.sample("expanded sparse attention")
def _sample(make: Maker) -> tuple[Any, ...]:
    q, keys, tail, rotation = SAMPLES["absorb"][1](make)
    values = keys._replace(start=keys.size, size=make.sizes.v_head_dim)
    positions, slots = topk.formula(*random_selection(make))
    table, requests, _ = make.where
    picked = Picked(make.latent_cache(), table, requests, positions, slots, make.sizes.kv_lora_rank)
    return q, keys, tail, rotation, picked, (keys.size + tail.shape[-1]) ** -0.5, values
