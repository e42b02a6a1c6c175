"""Tile sizes and splits by shape. `tuned.json` holds measured choices; the rules here cover every other shape.

Settings depend on a step's size only through its bucket, and never on a context's length, so that one step in each
bucket builds every kernel that a server will launch.
"""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ..formats.fp8 import GROUP, cdiv
from .table import DECODE_TOKENS, NARROW_EXPERTS
from .targets import current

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
SORTED_AT_ONCE = 2048  # picks of experts; more take a launch that counts them first
UNSORTED_PICKS = 128  # as many as a block of fp4_experts.cu can search for those of its expert
SHORT_SPLIT = 640  # columns of a GEMM's split, up to which its partial sums soon outweigh its weights
LONG_RUN = 128  # tokens of one request, from which it pays to expand its context for them
# For sparse attention under masks:
NEVER_MASKED = 512  # a step of so few tokens would not win back the further launches
MASKED_OVERHEAD = 1024  # expanding a context takes as long as scoring it for so many tokens
MASKED_ROWS = 1 << 15  # that one step may expand
used: dict[str, Settings] = {}  # what kernels have asked for, which tells the tuner what to vary

# Under `batch_invariant`, attention splits a token's rows in one way at every size.
SEGMENTS, DENSE_SEGMENTS = 16, 32  # for attention.cu
SEGMENT_BLOCKS = 12  # for each SM: past so many, one block takes all of a token's segments
SEGMENT_ROWS, WIDE_SEGMENT_ROWS = 512, 1024  # for the Triton kernel, and for wide_attention.cu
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
    return json.loads(Path(__file__).with_name("tuned.json").read_text())["settings"]


def processors() -> int:
    return current().processors


def power_of_two(n: int, least: int = 1, most: int = 1 << 30) -> int:
    return min(most, max(least, 1 << (n - 1).bit_length()))


def bucket(tokens: int, bounds: Sequence[int] = BUCKETS) -> int:
    return next((n for n in bounds if tokens <= n), bounds[-1])


def size_classes(most: int) -> list[int]:
    """The smallest token count of each bucket, up to `most`."""
    return [n + 1 for n in (0, *BUCKETS[:-1]) if n < most]


def _tuned(default: Settings, kernel: str, tokens: int, *shape: int | str) -> Settings:
    """The entry of the step's bucket holds; failing that, of the next power of two, or of the coarse bucket."""
    stem, size = " ".join(map(str, (kernel, *shape))), bucket(tokens)
    names = [f"{stem} @{n}" for n in (size, power_of_two(size), bucket(tokens, COARSE))]
    used[names[0]] = default | next((measured()[name] for name in names if name in measured()), {})
    return dict(used[names[0]])


def column_splits(rows: int, columns: int, side_rows: int = 0) -> int:
    """How many ways to split a GEMM of few tokens so that its tiles fill the GPU: two to an SM, or three if the
    choice that fits two leaves many SMs with one.
    """
    blocks, tiles = cdiv(columns, GROUP), cdiv(rows, 64) + cdiv(side_rows, 32)
    ways = [1, *(n for n in range(2, 17) if blocks % n == 0 and blocks >= 2 * n and tiles < 96)]
    best = max(n for n in ways if n == 1 or n * tiles <= 2 * processors())
    further = (n for n in ways if n > best and n * tiles <= 3 * processors())
    return next(further, best) if best * tiles < 1.4 * processors() else best


def filled_splits(splits: int, tokens: int) -> int:
    """How many of a GEMM's splits are worth their partial sums. Those grow with the tokens, and the weight does not."""
    least = min(8, splits / (1 if tokens <= 32 else 2 if tokens <= 64 else 4))
    return min(n for n in range(1, splits + 1) if splits % n == 0 and n >= max(least, min(splits, 2)))


def row_tiles(programs: int, width: int, is_pointwise: bool, adds_splits: bool) -> Settings:
    """A program takes so many `columns` of a row."""
    if is_pointwise and adds_splits and programs <= 16:  # a thread's loads of many partial sums would go in turns
        return {"columns": GROUP, "num_warps": 1}
    few = programs <= 64
    columns = (1024 if few else 4096) if is_pointwise else power_of_two(width, GROUP)
    warps = power_of_two(min(width, columns) // (256 if few else 1024), 1 if width <= 256 and not few else 4, 16)
    return {"columns": columns, "num_warps": warps}


def is_small_matrix(rows: int, columns: int) -> bool:
    """Whether a 16-bit GEMM on few tokens takes less time to read it than to start."""
    return rows * columns <= 1 << 21 and columns <= 2048


def is_layer_matrix(rows: int, columns: int) -> bool:
    """Whether a 16-bit GEMM on few tokens is short enough that its start counts. A model's head is not."""
    return rows * columns <= 3 << 24


def leaves_to_cublas(tokens: int, rows: int, columns: int, format: str, is_split: bool = False) -> bool:
    """For a GEMM that linear.cu does not take: whether cuBLAS gains more than a dependent launch does."""
    if format != "plain" or is_invariant() or not current().hopper or is_small_matrix(rows, columns):
        return False
    if is_split:  # a router's, which is smaller, stays ours but for long prompts
        return tokens > (16 if rows * columns > 1 << 22 else 1024) and columns % GROUP == 0
    return tokens > 64 or columns > (1024 if tokens > 16 else 2048)


def _small_matrix_tiles(tokens: int, rows: int) -> Settings:
    """Smaller tiles than usual, where that reaches more SMs."""
    if rows > 16 * processors():
        return {}
    if tokens > 16 and cdiv(rows, 32) * cdiv(bucket(tokens), 16) <= 2 * processors() // 3:
        return {"BLOCK_N": 32, "BLOCK_T": 16, "num_stages": 6}
    return {"BLOCK_N": 16, "num_stages": 6}


@one_size(64, unless_hopper=True)
def linear(tokens: int, rows: int, columns: int, format: str, splits: int = 1) -> Settings:
    wide = rows >= 80 * 128  # enough tiles of 128 rows to fill the GPU
    default = {"BLOCK_T": 128, "BLOCK_N": 128 if rows > 256 else 64, "num_warps": 8, "num_stages": 3}
    if tokens <= 256:
        stages = 8 if tokens <= 64 else 5 if cdiv(rows, 64) * cdiv(bucket(tokens), 64) <= 2 * processors() else 4
        if wide or format != "fp8_block":
            stages = 6 if format == "fp8_block" and tokens <= 16 else 4
        default = {"BLOCK_T": power_of_two(tokens, 16, 64), "BLOCK_N": 128 if wide else 64, "num_warps": 4}
        default["num_stages"] = stages
        if splits > 1 and format == "fp8_block" and tokens <= 64:  # all tiles must be resident at once
            each = cdiv(splits * (cdiv(rows, 64) + 2), processors()) * (64 + default["BLOCK_T"]) * GROUP
            default["num_stages"] = max(3, min(stages, (current().shared_kb - 8) * 1024 // each))
        if format == "plain" and tokens > 64 and splits * cdiv(rows, 128) >= processors() // 4:
            default = {"BLOCK_T": 128, "BLOCK_N": 128, "num_warps": 8, "num_stages": 3}
        if format == "plain" and splits == 1 and is_small_matrix(rows, columns) and not is_invariant():
            default |= _small_matrix_tiles(tokens, rows)
    elif is_invariant() and format == "fp8_block" and rows > 256:
        default |= {"BLOCK_N": 64, "num_warps": 4}
    default["FLIPPED"] = int(format == "fp8_block" and tokens > 32)
    return _tuned(default | {"UNROLL": 1, "PREFETCH": 2048 * (tokens <= 64)}, "linear", tokens, rows, columns, format)


def cuda_linear(tokens: int, rows: int, columns: int, format: str, splits: int) -> Settings | None:
    """None where the Triton kernel is faster: for more tokens, or for FP8 that the GPU's registers cannot hold.

    A warp takes DEPTH groups of a split's columns, of which it asks for AHEAD before the tokens. A block takes WARPS_M
    tiles of rows.
    """
    size, room = rows * columns * (1 if format == "fp8_block" else 2), (224 if tokens == 1 else 140) * 1024
    groups, spare = divmod(columns, GROUP * splits)
    depths = [depth for depth in (4, 3, 2, 1) if groups % depth == 0 and min(4, groups // 2) <= groups // depth <= 8]
    fits = size <= room * processors() or (format == "plain" and is_layer_matrix(rows, columns))
    if tokens > 8 or not fits or spare or not groups or not depths:
        return None
    default = {"DEPTH": depths[0], "AHEAD": 4, "WARPS_M": 1 if tokens == 1 else 2}
    return _tuned(default, "cuda_linear", tokens, rows, columns, format, splits)


def ordered_linear(tokens: int, rows: int, columns: int, format: str, splits: int) -> Settings | None:
    """None for more than 8 tokens, or for a weight that the GPU's shared memory cannot hold."""
    groups, spare = divmod(columns, GROUP * splits)
    blocks = cdiv(rows, 64 if format == "fp8_block" else 32) * splits
    if tokens > 8 or spare or not 0 < groups <= 20 or cdiv(blocks, processors()) * groups > 24:
        return None
    return {"GROUPS": groups}


def fuses_down_and_sum(tokens: int, k: int, inner: int) -> bool:
    """Whether ordered_down.cu finishes an invariant launch of FP8 experts."""
    return tokens == 1 and inner <= NARROW_EXPERTS and k < 32 and (k + 1) * inner <= 40 * GROUP


def unpacks_once(tokens: int, heads: int) -> bool:
    """For a per-head GEMM: whether a further launch is cheaper than unpacking the weight for every tile of tokens."""
    if is_invariant() and not current().hopper:  # see `_least_head_tile`
        return False
    return tokens > (256 if heads <= 32 else 128)


def _least_head_tile() -> int:
    """Below 64 tokens Triton uses mma, and then sums a weight that it has unpacked in another order than wgmma."""
    return 64 if is_invariant() else 16


@one_size(64)
def absorb(tokens: int, heads: int, size: int) -> Settings:
    default = {"BLOCK_T": power_of_two(bucket(tokens), 16, 64), "BLOCK_C": 128 if heads > 32 else 64}
    return _tuned(default | {"num_warps": 4, "maxnreg": 128 * (tokens <= 4)}, "absorb", tokens, heads, size)


@one_size(64, unless_hopper=True)
def project(tokens: int, heads: int, size: int, hopper: bool) -> Settings:
    """`programs` is how many to aim for. Each takes its share of the tiles of tokens in one pipeline."""
    default = {"BLOCK_T": power_of_two(bucket(tokens), _least_head_tile(), 128), "GROUPS": 1}
    default["BLOCK_C"] = 64 if tokens > 64 else 128
    default |= {"num_warps": 8, "num_stages": 3 if tokens > 64 else 2, "programs": 4 * processors()}
    if hopper and tokens > 512:
        groups = 1 if size % (2 * GROUP) else 2
        default |= {"GROUPS": groups, "num_stages": 6 - groups, "programs": processors()}
    return _tuned(default, "project", tokens, heads, size)


def cuda_project(tokens: int, blocks: int, rank: int) -> Settings:
    """A cluster of PARTS blocks may share the latent columns, which changes the order of the sums."""
    each = power_of_two(cdiv(bucket(tokens) * blocks, processors()), 1, power_of_two(bucket(tokens), 1, 64))
    default = {"TOKENS": each, "PARTS": 1}
    settings = _tuned(default, "cuda_project", tokens, blocks)
    can_share = rank % (GROUP * settings["PARTS"]) == 0 and not is_invariant()
    return settings if can_share or settings["PARTS"] == 1 else default


@one_size(64, unless_hopper=True)
def scores(tokens: int, heads: int, key_bytes: int, hopper: bool) -> Settings:
    """`programs` is how many to aim for over all tokens."""
    if tokens <= 512:
        keys = min(32768 // power_of_two(key_bytes), 256 if hopper and heads <= 64 else 128)
        default = {"BLOCK_T": 1, "BLOCK_S": keys, "num_warps": 8, "maxnreg": 128, "programs": 2 * processors()}
        if tokens > processors():  # in several waves, a last one that is nearly empty costs less
            default["programs"] = 4 * bucket(tokens)
    else:
        default = {"BLOCK_T": max(1, 128 // power_of_two(heads, 16)), "BLOCK_S": 64, "num_warps": 4, "maxnreg": 0}
        default["programs"] = 9 * processors()
    return _tuned(default | {"num_stages": 5}, "scores", tokens, heads, key_bytes)


def cuda_scores(tokens: int, heads: int) -> Settings:
    """`blocks` is how many to aim for. RUN tokens of a request pool theirs, once each would have `keys_for_a_run`.

    One large block on an SM prepares the queries once. Two small ones divide more evenly among many tokens.
    """
    on_each_sm = 1 if bucket(tokens) <= 32 or bucket(tokens) == 64 else 2
    waves = 2 if processors() < tokens <= 4 * processors() // 3 else 1
    default = {"WARPGROUPS": 4 // on_each_sm, "blocks": waves * on_each_sm * processors(), "STAGES": 2}
    default |= {"RUN": 4 if tokens > 1 else 1, "keys_for_a_run": 1024}
    return _tuned(default, "cuda_scores", tokens, heads)


@one_size(32)
def attention(tokens: int, heads: int, width: int, hopper: bool) -> Settings:
    """`width` is a whole row's. Grouped-query attention has narrow rows, so it takes longer tiles and more splits."""
    if hopper and heads <= 16 and width <= 256:
        rows, splits = 128 if width <= 128 else 64, max(1, min(64, 2 * processors() // bucket(tokens)))
        return {"BLOCK_H": 16, "BLOCK_K": rows, "splits": splits, "num_warps": 4, "num_stages": 3}
    block = power_of_two(heads, 16, 64 if hopper and tokens > 1 else 16)
    splits = max(1, min(32 if hopper and tokens == 1 else 16, processors() // (bucket(tokens) * cdiv(heads, block))))
    return {"BLOCK_H": block, "BLOCK_K": 32, "splits": splits, "num_warps": 8, "num_stages": 3}


@functools.cache
def _attention_splits(blocks: int, processors: int) -> int:
    """For attention.cu, whose time goes by waves of three blocks an SM. A block has its share of 64 tiles of rows."""

    def cost(splits: int) -> float:
        combining = splits * max(blocks, 48) / 512 * (splits > 1)
        return cdiv(blocks * splits, 3 * processors) * (cdiv(64, splits) + 1.3) + combining

    return min((1, 2, 3, 4, 5, 6, 8, 12, 16), key=cost) if blocks > 4 else 32


def _in_segments(tokens: int, heads: int, layout: str, segments: int) -> Settings:
    """For attention.cu. Once blocks abound, each takes all of a token's segments."""
    blocks = bucket(tokens) * cdiv(heads, 16) * segments
    splits = segments if blocks <= SEGMENT_BLOCKS * processors() else 1
    rows, stages = (16, 3) if layout == "plain" else (32, 2)
    return {"SEGMENTS": segments, "splits": splits, "ROWS": rows, "STAGES": stages}


def cuda_attention(tokens: int, heads: int, layout: str) -> Settings:
    """TILES is 4 for wide_attention.cu, whose blocks take 64 heads. ROWS and STAGES are for attention.cu."""
    tiles = 4 if heads > 32 and (tokens > 1 or is_invariant()) else 1
    if is_invariant():
        return {"TILES": tiles} | _in_segments(tokens, heads, layout, SEGMENTS)
    blocks = bucket(tokens) * cdiv(heads, 16 * tiles)
    splits = (
        _attention_splits(blocks, processors())
        if tiles == 1 and tokens <= 512
        else max(1, min(32, processors() // blocks))
    )
    if blocks == 1 and layout != "plain":  # a block then waits for one tile of rows, and not for two in turn
        splits = 64
    default = {"TILES": tiles, "splits": splits, "ROWS": 16 if layout == "plain" else 32}
    # With more stages, fewer blocks fit on an SM, so those that start early beside the top-k spread over the card.
    default["STAGES"] = 3 if layout == "plain" else 4 if 32 < blocks * splits <= processors() and tokens > 1 else 2
    return _tuned(default, "cuda_attention", tokens, heads, layout)


def cuda_dense_attention(tokens: int, heads: int, layout: str) -> Settings:
    """For attention.cu. A context may be far longer than a top-k, so a lone request is split further."""
    if is_invariant():
        return _in_segments(tokens, heads, layout, DENSE_SEGMENTS)
    blocks = bucket(tokens) * cdiv(heads, 16)
    splits = (
        64 if blocks <= 2 else 32 if blocks <= 8 else _attention_splits(blocks, processors()) if tokens <= 512 else 1
    )
    default = {"splits": splits, "ROWS": 16 if layout == "plain" else 32, "STAGES": 3 if layout == "plain" else 2}
    if blocks * splits <= processors():  # a block has an SM's shared memory to itself
        default |= {"ROWS": 32, "STAGES": 4}
    return _tuned(default, "cuda_dense_attention", tokens, heads, layout)


def attends_as_prefill(tokens: int, requests: int) -> bool:
    """Whether many tokens are likely to share a context, given the height of the block table."""
    return tokens > DECODE_TOKENS or (tokens > 32 and bucket(tokens) >= 16 * requests)


def paged_attention(
    tokens: int, prefill: bool, key_heads: int, group: int, width: int, itemsize: int, hopper: bool
) -> Settings:
    """A program takes BLOCK_Q queries, which are tokens times the heads of a group, through BLOCK_K rows at a time.

    `width` is that of a key and a value together, each padded to a power of two.
    """
    keys = power_of_two((32768 if hopper else 16384) // (width * itemsize), 16, 64)
    most_queries = 64 if itemsize == 2 else 16
    default = {"BLOCK_Q": most_queries, "BLOCK_K": keys, "splits": 1, "num_warps": 4, "num_stages": 3}
    if is_invariant():
        return default
    if not prefill:
        default["BLOCK_Q"] = power_of_two(group, 16, most_queries)
    elif hopper and tokens > DECODE_TOKENS and width * itemsize <= 256:
        default |= {"BLOCK_K": 128, "num_stages": 2}
    elif hopper and tokens > DECODE_TOKENS and width == 512 and itemsize == 2:
        default |= {"BLOCK_Q": 128, "BLOCK_K": 64, "num_warps": 8, "num_stages": 2}
    if tokens <= DECODE_TOKENS:
        programs = key_heads * (cdiv(bucket(tokens) * group, default["BLOCK_Q"]) if prefill else bucket(tokens))
        wanted = processors() if prefill else int(1.9 * processors())
        most_splits = 4 if not hopper else 32 if key_heads <= 4 else 16
        default["splits"] = min(most_splits, cdiv(wanted, programs))
        if not prefill and programs > 3 * processors():  # with less shared memory each, more are resident at once
            default["num_stages"] = 2
    form = "prefill" if prefill else "decode"
    return _tuned(default, "paged_attention", tokens, form, key_heads, group, width * itemsize)


def expansion(hopper: bool) -> Settings:
    return {"BLOCK_T": 128 if hopper else 64, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 8, "num_stages": 3}


def expanded_attention(tokens: int, width: int, hopper: bool) -> Settings:
    """`width` is that of a key and a value together."""
    default = {"BLOCK_T": 64, "BLOCK_K": 32 if width <= 320 else 16, "num_warps": 4, "num_stages": 2}
    if hopper and width <= 320:
        default = {"BLOCK_T": 128, "BLOCK_K": 64, "num_warps": 8, "num_stages": 3}
    return _tuned(default, "expanded_attention", tokens, width)


def panel_expansion() -> Settings:
    return {"BLOCK_T": 128, "BLOCK_N": 256, "BLOCK_K": 64, "num_warps": 8, "num_stages": 3, "programs": processors()}


def longest_masked_context(heads: int, width: int, picks: int) -> int:
    """The context that masked_attention.cu scores in the time that attention.cu takes to gather a token's picks.

    `width` is that of a head's key and value together.
    """
    columns_for_a_pick = 62_000  # of keys and values, that are scored while one row is gathered for 16 heads
    positions = picks * cdiv(heads, 16) * columns_for_a_pick // (heads * width)
    return min(MASKED_ROWS, cdiv(positions, 128) * 128)


def masked_attention(heads: int, nope: int, value: int) -> Settings:
    """For masked_attention.cu. Wide heads leave room for fewer keys at a time, and for fewer held queries."""
    default = {"KEYS": 128 if nope <= 128 and value <= 128 else 64, "HELD": min(8 if value <= 128 else 4, nope // 16)}
    return _tuned(default | {"HEAD_GROUP": min(4, heads)}, "masked_attention", 4096, heads, nope, value)


@one_size(16)
def joint_attention(tokens: int, heads: int, width: int, counts: Sequence[int], hopper: bool) -> Settings:
    """`counts` are the most rows that a token has in each cache."""
    block = power_of_two(heads, 16, 64 if hopper and tokens > 16 else 16)
    splits = max(1, min(32, (2 if block == 16 else 1) * processors() // (bucket(tokens) * cdiv(heads, block))))
    default = {"BLOCK_H": block, "BLOCK_K": 32, "splits": splits, "num_warps": 8 if block > 16 else 4}
    default["num_stages"] = 3 if block > 16 else 2
    settings = _tuned(default, "joint_attention", tokens, heads, width)
    if is_invariant():  # the counts follow the width of the step's block tables
        return settings
    tiles = sum(cdiv(count, settings["BLOCK_K"]) for count in counts)
    return settings | {"splits": max(1, min(settings["splits"], tiles))}


@one_size(128)
def cuda_joint_attention(tokens: int, heads: int, counts: Sequence[int | None]) -> Settings:
    """`counts` are the most rows that a token has in each cache, or None for a whole context."""
    head_tiles = 1 if heads <= 8 else 2
    resident = 4 // head_tiles
    blocks, tiles = bucket(tokens) * cdiv(heads, 8 * head_tiles), cdiv(sum(count or 256 for count in counts), 16)
    most = min(40 if blocks <= 4 else 20, resident * processors() // blocks)
    splits = min(tiles, max(n for n in (1, 2, 4, 8, 14, 20, 40) if n <= max(1, most)))  # each is another build
    default = {"HEAD_TILES": head_tiles, "RESIDENT": resident, "SPLITS": splits}
    default |= {
        "STAGES": 2,
        "WARPS_TO_COMBINE": 1 if blocks <= 8 else 4,
    }
    return _tuned(default, "cuda_joint_attention", tokens, heads, tiles)


@one_size(512)
def cuda_pooling(tokens: int, rows: int) -> Settings:
    """In a prefill a block takes many tokens, of which few end a group."""
    return {
        "THREADS": 512 if rows > 16 else 256,
        "TOKENS": 1 if tokens <= DECODE_TOKENS else 8 if tokens <= 2048 else 32,
    }


@one_size(64)
def cuda_stream_mix(tokens: int, width: int) -> Settings:
    """Few tokens take narrow splits, so that many SMs share the reading of the weights."""
    warps = math.gcd(2 if tokens <= 16 else 4, width // 32)
    default = {
        "WARPS": warps,
        "RESIDENT": 8 // warps,
        "blocks": 8 // warps * processors() // (2 if 16 < tokens <= 64 else 1),
        "STAGES": 2 if tokens <= 64 else 4,
    }
    return _tuned(default, "cuda_stream_mix", tokens, width)


@one_size(256)
def cuda_stream_gates(tokens: int, width: int) -> Settings:
    return _tuned({"RESIDENT": 1 if tokens <= processors() else 2}, "cuda_stream_gates", tokens, width)


@one_size(64)
def stream_gates(tokens: int, streams: int, width: int) -> Settings:
    block = 16 if tokens <= 512 else 32
    columns = 64 if tokens <= 16 else 128  # a small step needs more programs to fill the card
    splits = max(1, min(cdiv(width, columns), 64, 8 * processors() // cdiv(bucket(tokens), block)))
    default = {"BLOCK_T": block, "BLOCK_C": columns, "splits": splits, "num_warps": block // 4, "num_stages": 1}
    return _tuned(default, "stream_gates", tokens, streams, width)


def short_conv(tokens: int) -> tuple[Settings, Settings]:
    """For `_at_edges`, whose programs take their few tokens in turn, and for `_convolve`."""
    at_edges = {"BLOCK_T": 1 if tokens <= 1024 else 16, "BLOCK_C": 1024, "num_warps": 4}
    return at_edges, _tuned({"BLOCK_T": 16, "BLOCK_C": 256, "num_warps": 4}, "short_conv", tokens)


def chunked_delta_rule(tokens: int, heads: int, value: int) -> Settings:
    """For `_carry`. The fewer heads there are, the more programs share the rows of a head's state."""
    rows = min(value, 16 if heads <= 16 else 32 if heads <= 32 else 64)
    return _tuned({"BLOCK_V": rows, "STAGES": 2, "num_warps": 4}, "chunked_delta_rule", tokens, heads)


def cuda_chunks(tokens: int, heads: int) -> Settings:
    """WARPS share a block of `carry`, and so the records that it fetches. It waits for AT_ONCE tiles together."""
    return _tuned({"WARPS": 2 if heads <= 32 else 4, "STAGES": 6, "AT_ONCE": 2}, "cuda_chunks", tokens, heads)


def chunks_a_layer(tokens: int, requests: int) -> bool:
    """Whether a step's runs are likely so long that the chunked delta rule is worth its many launches."""
    return tokens > DECODE_TOKENS or (tokens > 64 and bucket(tokens) >= 64 * requests)


def delta_layer(tokens: int, requests: int, heads: int) -> Settings:
    """PARTS blocks share a head's state. They take the requests of SPAN tokens, so that all are resident at once."""
    resident, states = 3, min(bucket(tokens), bucket(requests)) * heads
    parts = 8 if states <= processors() // 4 else 4
    fit = max(1, resident * processors() * 7 // 8 // (parts * heads))  # clusters leave some SMs unused
    span = 1 if states <= fit * heads else min(8, cdiv(bucket(tokens), fit))
    return _tuned({"PARTS": parts, "SPAN": power_of_two(span), "RESIDENT": resident}, "delta_layer", tokens, heads)


def few_experts(tokens: int, k: int, count: int, width: int, pieces: tuple[int, int]) -> Settings | None:
    """For few_experts.cu, which reads an expert once for each pick. None where the grouped kernels are faster.

    `pieces` are the columns in 16 bytes of the routed and of the shared weights. A block of its first kernel makes
    VALUES hidden values in each of ROUNDS. A lane of its second loads LOADS such pieces.
    """
    if tokens > 8 or bucket(tokens) * k > max(k, count // 4) or is_invariant():
        return None
    default = {"VALUES": 1, "SHARED_VALUES": max(1, pieces[1] // 16), "most_down_warps": 12}
    if pieces[0] == 8:
        default |= {"ROUNDS": 2 if tokens == 1 else 4, "resident_warps": 21, "LOADS": 16}
    else:
        default |= {"ROUNDS": 4 if tokens == 1 else 8, "resident_warps": 28, "LOADS": 8}
    return _tuned(default, "few_experts", tokens, k, count, width, *pieces)


def cuda_experts(tokens: int, inner: int, width: int) -> Settings:
    """GROUPED sends the step to the Triton kernels, which read an expert once for all of its tokens.

    AT_ONCE chooses `experts_up_at_once`, which starts and ends sooner, over `experts_up`, which streams faster.
    A block of it makes UP_VALUES values, and has the weights of UP_RING on their way.
    """
    default = {
        "GROUPED": int(tokens > 16),
        "AT_ONCE": int(tokens <= 4),
        "UP_DEPTH": 2,
        "UP_VALUES": 4,
        "UP_RING": 4,
        "DOWN_DEPTH": 2,
        "DOWN_TILES": 2,
    }
    return _tuned(default, "cuda_experts", tokens, inner, width)


def prefill_experts(tokens: int, share: float, inner: int, width: int) -> Settings | None:
    """None where the Triton kernels serve: for other sizes, or if an expert's `share` of the tokens is small."""
    is_suited = inner <= NARROW_EXPERTS and width % (4 * GROUP) == 0 and not is_invariant()
    if not is_suited or tokens <= DECODE_TOKENS or bucket(tokens) * share < 128:
        return None
    span = max(n for n in range(1, 15) if width // GROUP % n == 0)
    default = {"blocks": processors(), "up_STAGES": 4, "down_STAGES": 8, "SPAN": span}
    return _tuned(default, "prefill_experts", tokens, inner, width)


def fp4_experts(tokens: int, k: int, count: int, inner: int, width: int) -> tuple[Settings, Settings]:
    """For both stages of fp4_experts.cu, where each token picks `k` of `count` experts.

    A tile holds nearly every expert's picks, since a second tile would unpack the weights again. SCALES_AT_ONCE is
    the bytes of a row's scales that one copy should take.
    """
    picks = bucket(tokens) * k
    each = picks / count
    tile = next((size for size in (8, 16, 32, 64, 96) if each + 2 * each**0.5 <= size), 160)
    if picks <= UNSORTED_PICKS:
        tile = min(bucket(tokens), tile, 4 if each <= 1 else 16)
    default = {"TILE": tile, "SORTED": int(picks > UNSORTED_PICKS), "WGMMA": int(tile > 16), "M_TILES": 2}
    default |= {"GRAIN": 8 if tile <= 16 else 16 if tile <= 64 else 32, "SCALES_AT_ONCE": 32}
    narrow = inner <= NARROW_EXPERTS
    if default["WGMMA"]:
        up = {"WARPS_M": 4 if tile <= 96 else 8, "WARPS_K": 1, "STEPS": 1, "STAGES": 3}
        down = up | {"PASSES": 7 if narrow else 1}
    else:
        up = {"WARPS_M": 4, "WARPS_K": 1, "STEPS": 2, "STAGES": 2}
        down = up | {"PASSES": 1 if not narrow else 2 if tokens <= 8 else 4}
        # Fewer experts are cut into more blocks, to fill the GPU.
        if tile <= 8:
            up |= {"WARPS_M": 2, "WARPS_K": 2} if tokens > 1 else {"WARPS_M": 1, "WARPS_K": 4}
        if narrow and tokens <= 2:
            up |= {"M_TILES": 1, "STAGES": 3 if tokens == 1 else 2}
        if not narrow and tokens == 1:
            down |= {"WARPS_M": 1, "WARPS_K": 2}
        for stage in (up, down):
            if is_invariant() and stage["WARPS_K"] > 1:  # warps that share the columns sum in another order
                stage |= {"WARPS_M": 2, "WARPS_K": 1, "STAGES": 2 * stage["WARPS_K"]}
    default |= {f"up_{name}": value for name, value in (up | {"PASSES": 1}).items()}
    default |= {f"down_{name}": value for name, value in down.items()}
    return _by_stage(_tuned(default, "fp4_experts", tokens, k, count, inner, width))


def _by_stage(settings: Settings) -> tuple[Settings, Settings]:
    """Those for up and those for down. A name without either prefix holds for both."""
    up = {name.removeprefix("up_"): value for name, value in settings.items() if not name.startswith("down_")}
    down = {name.removeprefix("down_"): value for name, value in settings.items() if not name.startswith("up_")}
    return up, down


def placed_picks(picks: int) -> int:
    """For each program of the sort by expert, which must first count all the picks before its own."""
    return 256 if picks > 16384 and current().hopper else 64


def _expert_tile(tokens: int, share: float) -> int:
    return power_of_two(int(bucket(tokens) * share * 1.4), 16, 64)


@one_size(64, unless_hopper=True)
def experts(tokens: int, stage: str, share: float, format: str, in_rows: bool = False) -> Settings:
    """`stage` is "up" (gate and up together) or "down", and an expert gets `share` of the tokens.

    Both stages must agree on BLOCK_T, so it is not tuned. Unquantized weights that lie `in_rows` may take fewer
    columns at a time, which leaves room for larger tiles.
    """
    if in_rows and current().hopper and not is_invariant() and _expert_tile(tokens, share) > 16:
        tile = power_of_two(int(bucket(tokens) * share * 1.25), 32, 128)
        rows = 64 if tile < 128 else 128
        default = {
            "BLOCK_N": rows if stage == "up" else 2 * rows,
            "BLOCK_K": 64,
            "num_warps": rows // 16,
            "num_stages": 4,
        }
        return _tuned(default, f"experts_{stage}", tokens, format) | {"BLOCK_T": tile}
    default = {"BLOCK_N": 128 if stage == "down" or format == "fp8_block" else 32, "num_stages": 3}
    default |= {"num_warps": 8 if default["BLOCK_N"] == 128 else 4}
    return _tuned(default, f"experts_{stage}", tokens, format) | {"BLOCK_T": _expert_tile(tokens, share)}


@one_size(64, unless_hopper=True)
def narrow_experts(
    tokens: int, share: float, inner: int, width: int, format: str, hopper: bool
) -> tuple[Settings, Settings]:
    """For both stages, where a program of the second holds its hidden rows and takes STEPS tiles of the weight."""
    default = {"BLOCK_T": _expert_tile(tokens, share), "up_BLOCK_N": 64 if format == "fp8_block" else 32}
    default |= {"up_num_warps": 4, "up_num_stages": 4}
    default |= {"down_BLOCK_N": 64, "down_num_warps": 4, "down_num_stages": 3, "down_STEPS": 8}
    if hopper and format == "fp8_block" and default["BLOCK_T"] == 64:
        default |= {"up_BLOCK_N": 128, "up_num_warps": 8, "up_num_stages": 5, "down_STEPS": 14, "down_num_stages": 4}
    if hopper and format == "fp8_block" and is_invariant() and tokens <= 2 and inner % 32 == width % GROUP == 0:
        # By default fp8_experts.cu has these sizes. So few experts fill the GPU only in thin tiles.
        default |= {"up_PAIRED": 1, "up_BLOCK_N": 32, "up_num_stages": 9}
        default |= {"down_STEPS": 4, "down_num_stages": 5}
    return _by_stage(_tuned(default, "narrow_experts", tokens, inner, width, format))


def topk(tokens: int) -> Settings:
    """`cluster` blocks share a row, as long as that leaves the query GEMM room.

    Where rows abound, smaller blocks of SHORT_ROW_THREADS take those that fit in their registers.
    """
    default = {"cluster": 4 if tokens <= 24 else 2 if tokens <= 32 else 1, "THREADS": 1024}
    if tokens > DECODE_TOKENS and not is_invariant():
        default["SHORT_ROW_THREADS"] = 512
    if tokens == 1 and not is_invariant():
        default = {"cluster": 8, "THREADS": 512}
    return _tuned(default, "topk", tokens)
