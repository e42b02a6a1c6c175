"""Settings of the GEMMs, and which kernel takes one."""

from ...formats.fp8 import GROUP, cdiv
from .. import tuning
from ..targets import current
from . import Settings, bucket, is_invariant, one_size, power_of_two, processors

SHORT_SPLIT = 640  # columns of a GEMM's split, up to which its partial sums soon outweigh its weights
LONG_GEMM = 1 << 25  # 16-bit weights, past which cuBLAS is faster on more than one token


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


def is_small_matrix(rows: int, columns: int) -> bool:
    """Whether a 16-bit GEMM on few tokens takes less time to read it than to start."""
    return rows * columns <= 1 << 21 and columns <= 2048


def is_layer_matrix(rows: int, columns: int) -> bool:
    """Whether a 16-bit GEMM on few tokens is short enough that its start counts. A model's head is not."""
    return rows * columns <= 3 << 24


def takes_gate_and_up_apart(tokens: int, rows: int, columns: int, format: str) -> bool:
    """Whether each of an MLP's first two matrices fills the GPU in a call of cuBLAS, with no split."""
    return tokens > 64 and rows >= 16 * processors() and leaves_to_cublas(tokens, rows, columns, format)


def leaves_to_cublas(tokens: int, rows: int, columns: int, format: str, is_split: bool = False) -> bool:
    """For a GEMM that linear.cu does not take: whether cuBLAS gains more than a dependent launch does."""
    if format != "plain" or is_invariant() or not current().hopper or is_small_matrix(rows, columns):
        return False
    if is_split:  # a router's, which is smaller, stays ours but for long prompts
        return tokens > (16 if rows * columns > 1 << 22 else 1024) and columns % GROUP == 0
    return tokens > 64 or rows * columns > LONG_GEMM or columns > (1024 if tokens > 16 else 2048)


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
    return tuning.tuned(
        default | {"UNROLL": 1, "PREFETCH": 2048 * (tokens <= 64)}, "linear", tokens, rows, columns, format
    )


def cuda_linear(tokens: int, rows: int, columns: int, format: str, splits: int) -> Settings | None:
    """None where the Triton kernel is faster: for more tokens, or for FP8 that the GPU's registers cannot hold.

    A warp takes DEPTH groups of a split's columns, of which it asks for AHEAD before the tokens. A block takes WARPS_M
    tiles of rows.
    """
    size, room = rows * columns * (1 if format == "fp8_block" else 2), (224 if tokens == 1 else 140) * 1024
    groups, spare = divmod(columns, GROUP * splits)
    most_warps = 24 if format == "plain" and tokens == 1 else 8
    depths = [n for n in (4, 3, 2, 1) if groups % n == 0 and min(4, groups // 2) <= groups // n <= most_warps]
    fits = size <= room * processors() or (format == "plain" and is_layer_matrix(rows, columns))
    if format == "plain" and tokens > 1 and rows * columns > LONG_GEMM:
        return None
    if tokens > 8 or not fits or spare or not groups or not depths:
        return None
    default = {"DEPTH": depths[0], "AHEAD": 4, "WARPS_M": 1 if tokens == 1 else 2}
    return tuning.tuned(default, "cuda_linear", tokens, rows, columns, format, splits)


def ordered_linear(tokens: int, rows: int, columns: int, format: str, splits: int) -> Settings | None:
    """None for more than 8 tokens, or for a weight that the GPU's shared memory cannot hold."""
    groups, spare = divmod(columns, GROUP * splits)
    blocks = cdiv(rows, 64 if format == "fp8_block" else 32) * splits
    if tokens > 8 or spare or not 0 < groups <= 20 or cdiv(blocks, processors()) * groups > 24:
        return None
    return {"GROUPS": groups}
