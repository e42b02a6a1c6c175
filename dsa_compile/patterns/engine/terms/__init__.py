"""Canonical forms. Each rule reads one ATen op as a product or a named function, and leaves the graph as it is.

Every contraction (linear, matmul, einsum, multiply and sum, attention) becomes a `Product`, every masking a "where",
and every lookup a "gather". A new spelling costs one rule here.
"""

from . import arithmetic, indexing  # they register their rules
from .forms import COMMUTATIVE, CREATORS, LENGTHS, Apply, Product, negated, read, rule, spread

__all__ = [
    "COMMUTATIVE",
    "CREATORS",
    "LENGTHS",
    "Apply",
    "Product",
    "arithmetic",
    "indexing",
    "negated",
    "read",
    "rule",
    "spread",
]
