"""Tile sizes and splits by shape. `tuned.json` holds measured choices; the rules here cover every other shape."""

import functools
import json
from pathlib import Path

from ..formats.fp8 import GROUP, cdiv

Settings = dict[str, int]
PROCESSORS = 132  # on an H100 or H200
BUCKETS = 1, 4, 16, 32, 64, 512, 4096
used: dict[str, Settings] = {}  # what kernels have asked for, which tells the tuner what to vary


@functools.cache
def measured() -> dict[str, Settings]:
    return json.loads(Path(__file__).with_name("tuned.json").read_text())["settings"]


def power_of_two(n: int, least: int = 1, most: int = 1 << 30) -> int:
    return min(most, max(least, 1 << (n - 1).bit_length()))


def bucket(tokens: int) -> int:
    """Token counts share settings, and so compiled kernels, in a few steps."""
    return next((n for n in BUCKETS if tokens <= n), BUCKETS[-1])


def size_classes(most: int) -> list[int]:
    """The smallest token count of each bucket, up to `most`."""
    return [n + 1 for n in (0, *BUCKETS[:-1]) if n < most]


def key(kernel: str, tokens: int, *shape: int | str) -> str:
    return " ".join(map(str, (kernel, *shape, f"@{bucket(tokens)}")))


def _tuned(default: Settings, kernel: str, tokens: int, *shape: int | str) -> Settings:
    name = key(kernel, tokens, *shape)
    used[name] = default | measured().get(name, {})
    return dict(used[name])


def column_splits(rows: int, columns: int) -> int:
    """How many ways to split a GEMM of few tokens so that its tiles fill the GPU."""
    blocks, tiles = cdiv(columns, GROUP), cdiv(rows, 64)
    fitting = [n for n in range(2, 17) if blocks % n == 0 and n * tiles <= 2 * PROCESSORS and blocks >= 2 * n]
    return max(fitting, default=1) if tiles < 96 else 1


def linear(tokens: int, rows: int, columns: int, format: str) -> Settings:
    wide = rows >= 80 * 128  # enough tiles of 128 rows to fill the GPU
    default = {"BLOCK_T": 128, "BLOCK_N": 128 if rows > 256 else 64, "num_warps": 8, "num_stages": 3}
    if tokens <= 64:
        stages = 4 if format != "fp8_block" or (wide and tokens > 16) else 6
        default = {"BLOCK_T": power_of_two(bucket(tokens), 16), "BLOCK_N": 128 if wide else 64, "num_warps": 4}
        default["num_stages"] = stages
    default["FLIPPED"] = int(format == "fp8_block" and tokens > 32)
    return _tuned(default | {"UNROLL": 1, "PREFETCH": 2048 * (tokens <= 64)}, "linear", tokens, rows, columns, format)


def absorb(tokens: int, heads: int, size: int) -> Settings:
    default = {"BLOCK_T": power_of_two(bucket(tokens), 16, 64), "BLOCK_C": 128 if heads > 32 else 64}
    return _tuned(default | {"num_warps": 4, "maxnreg": 128 * (tokens <= 4)}, "absorb", tokens, heads, size)


def project(tokens: int, heads: int, size: int, hopper: bool) -> Settings:
    """`programs` is how many to aim for. Each takes its share of the tiles of tokens in one pipeline."""
    default = {"BLOCK_T": power_of_two(bucket(tokens), 16, 128), "BLOCK_C": 64 if tokens > 64 else 128, "GROUPS": 1}
    default |= {"num_warps": 8, "num_stages": 3 if tokens > 64 else 2, "programs": 4 * PROCESSORS}
    if hopper and tokens > 512:
        groups = 1 if size % (2 * GROUP) else 2
        default |= {"GROUPS": groups, "num_stages": 6 - groups, "programs": PROCESSORS}
    return _tuned(default, "project", tokens, heads, size)


def cuda_project(tokens: int, blocks: int) -> Settings:
    each = power_of_two(cdiv(bucket(tokens) * blocks, PROCESSORS), 1, min(64, bucket(tokens)))
    return _tuned({"TOKENS": each}, "cuda_project", tokens, blocks)


def scores(tokens: int, heads: int, key_bytes: int, hopper: bool) -> Settings:
    """`programs` is how many to aim for over all tokens."""
    if tokens <= 64:
        keys = min(32768 // power_of_two(key_bytes), 256 if hopper and heads <= 64 else 128)
        default = {"BLOCK_T": 1, "BLOCK_S": keys, "num_warps": 8, "maxnreg": 128, "programs": 2 * PROCESSORS}
    else:
        default = {"BLOCK_T": max(1, 128 // power_of_two(heads, 16)), "BLOCK_S": 64, "num_warps": 4, "maxnreg": 0}
        default["programs"] = 3 * PROCESSORS
    return _tuned(default | {"num_stages": 5}, "scores", tokens, heads, key_bytes)


def attention(tokens: int, heads: int, hopper: bool) -> Settings:
    block = power_of_two(heads, 16, 64 if hopper else 16)
    splits = max(1, min(16, PROCESSORS // (bucket(tokens) * cdiv(heads, block))))
    return {"BLOCK_H": block, "BLOCK_K": 32, "splits": splits, "num_warps": 8, "num_stages": 3}


def cuda_attention(tokens: int, heads: int, layout: str) -> Settings:
    """A block takes TILES times 16 heads: 1 or 2 in attention.cu, and 4 in wide_attention.cu."""
    tiles = 4 if tokens > 32 else power_of_two(cdiv(heads, 64 if tokens == 1 else 16), 1, 4)
    resident = PROCESSORS * (2 if tiles == 1 and layout != "plain" else 1)
    splits = max(1, min(32, resident // (bucket(tokens) * cdiv(heads, 16 * tiles))))
    return _tuned({"TILES": tiles, "splits": splits}, "cuda_attention", tokens, heads, layout)


def experts(stage: str, tokens: int, picks_per_expert: float, format: str) -> Settings:
    """`stage` is "up" (gate and up together) or "down". Both must agree on BLOCK_T, so it is not tuned."""
    block = power_of_two(int(2 * picks_per_expert) + 1, 16, 64)
    default = {"BLOCK_N": 128 if stage == "down" or format == "fp8_block" else 32, "num_stages": 3}
    default |= {"num_warps": 8 if default["BLOCK_N"] == 128 else 4}
    return _tuned(default, f"experts_{stage}", tokens, format) | {"BLOCK_T": block}


def topk(tokens: int, length: int) -> Settings:
    """How many blocks share a row: enough to hold it in registers, and more while that leaves the query GEMM room."""
    spare = 4 if tokens <= 24 else 2 if tokens <= 32 else 1
    cluster = max(power_of_two(cdiv(length, 32768), 1, 8), min(spare, power_of_two(cdiv(length, 4096))))
    return _tuned({"cluster": cluster}, "topk", tokens, power_of_two(length))
