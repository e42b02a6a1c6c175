"""Settings of attention in all its forms, and of the per-head GEMMs around it."""

import functools
from collections.abc import Sequence

from ...formats.fp8 import GROUP, cdiv
from .. import tuning
from ..table import DECODE_TOKENS
from ..targets import current
from . import Settings, bucket, is_invariant, one_size, power_of_two, processors

LONG_RUN = 128  # tokens of one request, from which it pays to expand its context for them
BY_WARPS = 512  # tokens, past which joint_prefill.cu fills the GPU
# For sparse attention under masks:
NEVER_MASKED = 512  # a step of so few tokens would not win back the further launches
MASKED_OVERHEAD = 1024  # expanding a context takes as long as scoring it for so many tokens
MASKED_ROWS = 1 << 15  # that one step may expand

# Under `batch_invariant`, attention splits a token's rows in one way at every size.
SEGMENTS, DENSE_SEGMENTS = 16, 32  # for attention.cu
SEGMENT_BLOCKS = 12  # for each SM: past so many, one block takes all of a token's segments
SEGMENT_ROWS, WIDE_SEGMENT_ROWS = 512, 1024  # for the Triton kernel, and for wide_attention.cu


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
    return tuning.tuned(default | {"num_warps": 4, "maxnreg": 128 * (tokens <= 4)}, "absorb", tokens, heads, size)


@one_size(64, unless_hopper=True)
def project(tokens: int, heads: int, size: int, hopper: bool) -> Settings:
    """`programs` is how many to aim for. Each takes its share of the tiles of tokens in one pipeline."""
    default = {"BLOCK_T": power_of_two(bucket(tokens), _least_head_tile(), 128), "GROUPS": 1}
    default["BLOCK_C"] = 64 if tokens > 64 else 128
    default |= {"num_warps": 8, "num_stages": 3 if tokens > 64 else 2, "programs": 4 * processors()}
    if hopper and tokens > 512:
        groups = 1 if size % (2 * GROUP) else 2
        default |= {"GROUPS": groups, "num_stages": 6 - groups, "programs": processors()}
    return tuning.tuned(default, "project", tokens, heads, size)


def cuda_project(tokens: int, blocks: int, rank: int) -> Settings:
    """A cluster of PARTS blocks may share the latent columns, which changes the order of the sums."""
    each = power_of_two(cdiv(bucket(tokens) * blocks, processors()), 1, power_of_two(bucket(tokens), 1, 64))
    default = {"TOKENS": each, "PARTS": 1}
    settings = tuning.tuned(default, "cuda_project", tokens, blocks)
    can_share = rank % (GROUP * settings["PARTS"]) == 0 and not is_invariant()
    return settings if can_share or settings["PARTS"] == 1 else default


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
    return tuning.tuned(default, "cuda_attention", tokens, heads, layout)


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
    # On 16-bit rows, two blocks of long tiles to an SM stream faster than three of short ones, if they fill one wave.
    in_one_wave = 2 * processors() // blocks
    if layout == "plain" and 1 <= in_one_wave <= 4 and in_one_wave * blocks >= 1.75 * processors():
        default = {"splits": in_one_wave, "ROWS": 32, "STAGES": 2}
    return tuning.tuned(default, "cuda_dense_attention", tokens, heads, layout)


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
    return tuning.tuned(default, "paged_attention", tokens, form, key_heads, group, width * itemsize)


def expansion(hopper: bool) -> Settings:
    return {"BLOCK_T": 128 if hopper else 64, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 8, "num_stages": 3}


def expanded_attention(tokens: int, width: int, hopper: bool) -> Settings:
    """`width` is that of a key and a value together."""
    default = {"BLOCK_T": 64, "BLOCK_K": 32 if width <= 320 else 16, "num_warps": 4, "num_stages": 2}
    if hopper and width <= 320:
        default = {"BLOCK_T": 128, "BLOCK_K": 64, "num_warps": 8, "num_stages": 3}
    return tuning.tuned(default, "expanded_attention", tokens, width)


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
    return tuning.tuned(default | {"HEAD_GROUP": min(4, heads)}, "masked_attention", 4096, heads, nope, value)


@one_size(16)
def joint_attention(tokens: int, heads: int, width: int, counts: Sequence[int], hopper: bool) -> Settings:
    """`counts` are the most rows that a token has in each cache."""
    block = power_of_two(heads, 16, 64 if hopper and tokens > 16 else 16)
    splits = max(1, min(32, (2 if block == 16 else 1) * processors() // (bucket(tokens) * cdiv(heads, block))))
    default = {"BLOCK_H": block, "BLOCK_K": 32, "splits": splits, "num_warps": 8 if block > 16 else 4}
    default["num_stages"] = 3 if block > 16 else 2
    settings = tuning.tuned(default, "joint_attention", tokens, heads, width)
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
    return tuning.tuned(default, "cuda_joint_attention", tokens, heads, tiles)


def joint_prefill(tokens: int, heads: int, layout: str) -> Settings | None:
    """For joint_prefill.cu, which gives 8 heads of a token to one warp."""
    if layout != "fp8_scaled" or tokens <= BY_WARPS or is_invariant():
        return None
    return tuning.tuned({"ROW_LANES": 8}, "joint_prefill", tokens, heads)
