"""Tile sizes and splits by shape. `tuned.json` holds measured choices; the rules of each op cover every other shape.

Settings depend on a step's size only through its bucket, and never on a context's length, so that one step in each
bucket builds every kernel that a server will launch.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ..targets import current

Settings = dict[str, int]
# They end at powers of two, where tiles grow, and at the sizes that fill whole waves of attention's blocks.
BUCKETS = (
    1,
    2,
    4,
    8,
    16,
    24,
    32,
    49,
    64,
    79,
    99,
    128,
    132,
    158,
    198,
    237,
    256,
    297,
    316,
    396,
    445,
    512,
    1024,
    2048,
    4096,
)
COARSE = 1, 4, 16, 32, 64, 512, 4096  # an entry for one of these also serves the buckets since the one before
used: dict[str, Settings] = {}  # what kernels have asked for, which tells the tuner what to vary
_INVARIANT: ContextVar[bool] = ContextVar("invariant", default=False)


def is_invariant() -> bool:
    """Whether the running launch must give a token the same bits at every size."""
    return _INVARIANT.get()


@contextlib.contextmanager
def invariantly(wanted: bool = True) -> Iterator[None]:
    outer = _INVARIANT.set(wanted)
    try:
        yield
    finally:
        _INVARIANT.reset(outer)


def one_size(size: int, unless_hopper: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a rule that takes the tokens first: an invariant launch always gets the settings of this size.

    `unless_hopper` is for rules that only choose tiles. Hopper's tensor cores sum in one order for all of those.
    """

    def decorate(rule: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(rule)
        def pinned(tokens: int, *args: Any) -> Any:
            is_free = not is_invariant() or (unless_hopper and current().hopper)
            return rule(tokens if is_free else size, *args)

        return pinned

    return decorate


@functools.cache
def measured() -> dict[str, Settings]:
    return json.loads(Path(__file__).parent.with_name("tuned.json").read_text())["settings"]


def processors() -> int:
    return current().processors


def power_of_two(n: int, least: int = 1, most: int = 1 << 30) -> int:
    return min(most, max(least, 1 << (n - 1).bit_length()))


def bucket(tokens: int, bounds: Sequence[int] = BUCKETS) -> int:
    return next((n for n in bounds if tokens <= n), bounds[-1])


def size_classes(most: int) -> list[int]:
    """The smallest token count of each bucket, up to `most`."""
    return [n + 1 for n in (0, *BUCKETS[:-1]) if n < most]


def tuned(default: Settings, kernel: str, tokens: int, *shape: int | str) -> Settings:
    """The entry of the step's bucket holds; failing that, of the next power of two, or of the coarse bucket."""
    stem, size = " ".join(map(str, (kernel, *shape))), bucket(tokens)
    names = [f"{stem} @{n}" for n in (size, power_of_two(size), bucket(tokens, COARSE))]
    used[names[0]] = default | next((measured()[name] for name in names if name in measured()), {})
    return dict(used[names[0]])
