"""Settings of the kernels that work row by row: norms, pooling and the residual streams."""

import math

from ...formats.fp8 import GROUP, cdiv
from .. import tuning
from ..table import DECODE_TOKENS
from . import Settings, bucket, one_size, power_of_two, processors


def row_tiles(programs: int, width: int, is_pointwise: bool, adds_splits: bool) -> Settings:
    """A program takes so many `columns` of a row."""
    if is_pointwise and adds_splits and programs <= 16:  # a thread's loads of many partial sums would go in turns
        return {"columns": GROUP, "num_warps": 1}
    few = programs <= 64
    columns = (1024 if few else 4096) if is_pointwise else power_of_two(width, GROUP)
    warps = power_of_two(min(width, columns) // (256 if few else 1024), 1 if width <= 256 and not few else 4, 16)
    return {"columns": columns, "num_warps": warps}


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
    return tuning.tuned(default, "cuda_stream_mix", tokens, width)


@one_size(256)
def cuda_stream_gates(tokens: int, width: int) -> Settings:
    return tuning.tuned({"RESIDENT": 1 if tokens <= processors() else 2}, "cuda_stream_gates", tokens, width)


@one_size(64)
def stream_gates(tokens: int, streams: int, width: int) -> Settings:
    block = 16 if tokens <= 512 else 32
    columns = 64 if tokens <= 16 else 128  # a small step needs more programs to fill the card
    splits = max(1, min(cdiv(width, columns), 64, 8 * processors() // cdiv(bucket(tokens), block)))
    default = {"BLOCK_T": block, "BLOCK_C": columns, "splits": splits, "num_warps": block // 4, "num_stages": 1}
    return tuning.tuned(default, "stream_gates", tokens, streams, width)
