"""The tiles and splits of grouped-query attention on paged caches."""

from typing import NamedTuple

from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.paged_attention import Grouped
from ...table import DECODE_TOKENS
from ...tuning import bucket, power_of_two, processors

MOST_SPLITS, MOST_SPLITS_ELSEWHERE = 32, 8  # on Hopper, and on other cards


class Tiles(NamedTuple):
    """A program takes `queries` (tokens times heads of a group) through `keys` rows at a time.

    If it is `planned`, a first launch finds where the tiles of tokens start.
    """

    queries: int
    keys: int
    splits: int
    warps: int
    stages: int
    planned: bool


def _is_prefill(tokens: int, requests: int | None) -> bool:
    """Whether many tokens are likely to share a context."""
    if requests is None:
        return False
    return tokens > DECODE_TOKENS or (bucket(tokens) > 32 and bucket(tokens) >= 16 * requests)


def choose(
    tokens: int, requests: int | None, q: Tensor, how: Grouped, hopper: bool, fixed_order: bool = False
) -> Tiles:
    """`requests` is the block table's height, or None if each token has a list of rows.

    With `fixed_order`, nothing that bears on a sum depends on the step.
    """
    group, prefill = q.shape[1] // how.keys.heads, _is_prefill(tokens, requests)
    row_bytes = (power_of_two(how.keys.width, 16) + power_of_two(how.values.width, 16)) * q.itemsize
    tile_bytes, stages = (32768, 3) if hopper else (16384, 2)
    keys = power_of_two(tile_bytes // row_bytes, 16, 64)
    if fixed_order:
        return Tiles(64 if q.itemsize == 2 else 16, keys, 1, 4, stages, prefill)

    if prefill and q.itemsize == 2:
        queries = 128 if row_bytes <= 512 and tokens > DECODE_TOKENS else 64
        token_tiles = cdiv(bucket(tokens) * group, queries)
    else:
        queries = power_of_two(group, 16, 64 if q.itemsize == 2 else 16)
        token_tiles = bucket(tokens) * cdiv(group, queries)
    splits = 1 if tokens > DECODE_TOKENS else 4 * processors() // (token_tiles * how.keys.heads)
    most = MOST_SPLITS if hopper else MOST_SPLITS_ELSEWHERE
    most = min(most, cdiv(how.window, keys)) if how.window else most
    return Tiles(queries, keys, max(1, min(splits, most)), 8 if queries == 128 else 4, stages, prefill)
