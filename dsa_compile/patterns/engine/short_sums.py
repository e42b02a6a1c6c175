"""A sum over a few entries, as its terms: `(gates * streams).sum(1)` or `mixing @ streams`."""

from typing import NamedTuple

import torch

from ...graph.nodes import name_of, value
from .axes import Index, View, atoms
from .terms import Product, read

MOST_TERMS = 8
SUMS, PRODUCTS = ("sum", "mean"), ("matmul", "bmm", "einsum")


class ShortSum(NamedTuple):
    """scale * the sum of each term's product."""

    terms: list[list[View]]
    scale: float


def short_sum(view: View) -> ShortSum | None:
    """None for any other value, and for a sum along its operand's rows."""
    name, dtype = name_of(view.node), value(view.node).dtype
    product = read(view) if name in (*SUMS, *PRODUCTS) else None
    if not (isinstance(product, Product) and len(product.summed) == len(atoms(product.summed)) == 1):
        return None
    (over,), (axis,) = product.summed, atoms(product.summed)
    if not (isinstance(axis.size, int) and 0 < axis.size <= MOST_TERMS):
        return None
    if all(factor.dims[-1] is over for factor in product.factors if factor.dims):
        return None
    widens = name in SUMS and dtype == torch.float32  # any other change of dtype rounds the operands
    if not all(value(x.node).dtype == dtype or (widens and value(x.node).itemsize == 2) for x in product.factors):
        return None

    def entry(factor: View, i: int) -> View:
        return factor._replace(dims=tuple(Index((), i) if index is over else index for index in factor.dims))

    terms = [[entry(factor, i) for factor in product.factors] for i in range(axis.size)]
    return ShortSum(terms, 1 / axis.size if product.averaged else 1.0)
