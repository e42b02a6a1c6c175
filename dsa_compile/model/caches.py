"""How a model says what it stores between steps.

A module sets `self.cache` to one of the four declarations below, or to a tuple of them. Whoever serves the model
allocates the storage, and passes it to each step in `caches`: one entry for each such module, shaped like its `cache`.
"""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ..formats.errors import DsaError
from ..ops.batch import PAGED

CONTENTS = ("rows", "latent", "keys_as_values", "index_keys", "exact")
Cache = TypeVar("Cache")


def _require_count(owner: object, name: str, least: int) -> None:
    count = getattr(owner, name)
    if not isinstance(count, int) or count < least:
        raise DsaError(f"{type(owner).__name__} needs an integer {name} of at least {least}, got {count!r}")


@dataclass(frozen=True)
class Rows:
    """What the three kinds of cache that hold rows have in common."""

    width: int
    _: KW_ONLY
    # The target picks a byte layout for MLA's "latent", for an indexer's "index_keys", and for "keys_as_values": rows
    # that are both, for all heads. "exact" is never quantized.
    holds: str = "rows"
    tail: int = 0  # the last columns of a latent or of keys_as_values, which carry RoPE and stay in 16 bits
    min_rows: int = 0  # every block table spans at least so many rows, so that a top-k has enough to pick from

    def __post_init__(self) -> None:
        for name, least in (("width", 1), ("tail", 0), ("min_rows", 0)):
            _require_count(self, name, least)
        if self.holds not in CONTENTS:
            raise DsaError(f"a cache holds {' or '.join(map(repr, CONTENTS))}, not {self.holds!r}")
        if self.tail and (self.holds not in ("latent", "keys_as_values") or self.tail >= self.width):
            raise DsaError(f"only a latent or keys_as_values have a tail, less than their width: got {self}")

    @property
    def table(self) -> str:
        """The name of its block table in a `Batch`."""
        return PAGED


@dataclass(frozen=True)
class Paged(Rows):
    """A row for each token."""


@dataclass(frozen=True)
class Windowed(Rows):
    """A row for each of the last `window` tokens, the current one among them. Older pages are used again."""

    window: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_count(self, "window", 1)

    @property
    def table(self) -> str:
        return f"window:{self.window}"


@dataclass(frozen=True)
class Compressed(Rows):
    """A row for every `ratio` tokens, written by the last of them."""

    ratio: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_count(self, "ratio", 1)

    @property
    def table(self) -> str:
        return f"compressed:{self.ratio}"


@dataclass(frozen=True)
class RequestState:
    """One tensor for each request, in the model's dtype unless another is given."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple) or not all(isinstance(n, int) and n > 0 for n in self.shape):
            raise DsaError(f"RequestState needs a tuple of positive integers as its shape, got {self.shape!r}")

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def table(self) -> str:
        return "state"


Declaration = Rows | RequestState


class LayerCache(NamedTuple, Generic[Cache]):
    """The caches of one layer of latent attention."""

    latent: Cache
    keys: Cache | None  # None in a layer with no indexer of its own


def leaves(caches: Any) -> list[Any]:
    """The single declarations, or the single caches, in any nest of tuples and lists."""
    return [leaf for leaf in tree_leaves(caches) if leaf is not None]


def declares(value: Any) -> bool:
    """Whether an attribute is a declaration, or has some in it."""
    if isinstance(value, tuple | list):
        return any(map(declares, value))
    return isinstance(value, Declaration)


def declared(model: nn.Module) -> dict[str, Any]:
    """Each module's `cache`, by the module's path. The drafter's come last. A module used twice stores twice."""
    modules = model.named_modules(remove_duplicate=False)
    found = {path: vars(module)["cache"] for path, module in modules if declares(vars(module).get("cache"))}
    return dict(sorted(found.items(), key=lambda item: is_drafters(item[0])))


def is_drafters(path: str) -> bool:
    return path.partition(".")[0] == "mtp"
