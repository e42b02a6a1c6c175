"""Settings of linear attention: the short convolution and the delta rule."""

from ...formats.fp8 import cdiv
from .. import tuning
from ..table import DECODE_TOKENS
from . import Settings, bucket, power_of_two, processors


def short_conv(tokens: int) -> tuple[Settings, Settings]:
    """For `_at_edges`, whose programs take their few tokens in turn, and for `_convolve`."""
    at_edges = {"BLOCK_T": 1 if tokens <= 1024 else 16, "BLOCK_C": 1024, "num_warps": 4}
    return at_edges, tuning.tuned({"BLOCK_T": 16, "BLOCK_C": 256, "num_warps": 4}, "short_conv", tokens)


def chunked_delta_rule(tokens: int, heads: int, value: int) -> Settings:
    """For `_carry`. The fewer heads there are, the more programs share the rows of a head's state."""
    rows = min(value, 16 if heads <= 16 else 32 if heads <= 32 else 64)
    return tuning.tuned({"BLOCK_V": rows, "STAGES": 2, "num_warps": 4}, "chunked_delta_rule", tokens, heads)


def cuda_chunks(tokens: int, heads: int) -> Settings:
    """WARPS share a block of `carry`, and so the records that it fetches. It waits for AT_ONCE tiles together."""
    return tuning.tuned({"WARPS": 2 if heads <= 32 else 4, "STAGES": 6, "AT_ONCE": 2}, "cuda_chunks", tokens, heads)


def chunks_a_layer(tokens: int, requests: int) -> bool:
    """Whether a step's runs are likely so long that the chunked delta rule is worth its many launches."""
    return tokens > DECODE_TOKENS or (tokens > 64 and bucket(tokens) >= 64 * requests)


def delta_layer(tokens: int, requests: int, heads: int) -> Settings:
    """PARTS blocks share a head's state. They take the requests of SPAN tokens, so that all are resident at once."""
    resident, states = 3, min(bucket(tokens), bucket(requests)) * heads
    parts = 8 if states <= processors() // 4 else 4
    fit = max(1, resident * processors() * 7 // 8 // (parts * heads))  # clusters leave some SMs unused
    span = 1 if states <= fit * heads else min(8, cdiv(bucket(tokens), fit))
    return tuning.tuned(
        {"PARTS": parts, "SPAN": power_of_two(span), "RESIDENT": resident}, "delta_layer", tokens, heads
    )
