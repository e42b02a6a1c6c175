"""Settings of the indexer's scores and its top-k."""

from .. import tuning
from ..table import DECODE_TOKENS
from . import Settings, bucket, is_invariant, one_size, power_of_two, processors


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
    return tuning.tuned(default | {"num_stages": 5}, "scores", tokens, heads, key_bytes)


def cuda_scores(tokens: int, heads: int) -> Settings:
    """`blocks` is how many to aim for. RUN tokens of a request pool theirs, once each would have `keys_for_a_run`.

    One large block on an SM prepares the queries once. Two small ones divide more evenly among many tokens.
    """
    on_each_sm = 1 if bucket(tokens) <= 32 or bucket(tokens) == 64 else 2
    waves = 2 if processors() < tokens <= 4 * processors() // 3 else 1
    default = {"WARPGROUPS": 4 // on_each_sm, "blocks": waves * on_each_sm * processors(), "STAGES": 2}
    default |= {"RUN": 4 if tokens > 1 else 1, "keys_for_a_run": 1024}
    return tuning.tuned(default, "cuda_scores", tokens, heads)


def topk(tokens: int) -> Settings:
    """`cluster` blocks share a row, as long as that leaves the query GEMM room.

    Where rows abound, smaller blocks of SHORT_ROW_THREADS take those that fit in their registers.
    """
    default = {"cluster": 4 if tokens <= 24 else 2 if tokens <= 32 else 1, "THREADS": 1024}
    if tokens > DECODE_TOKENS and not is_invariant():
        default["SHORT_ROW_THREADS"] = 512
    if tokens == 1 and not is_invariant():
        default = {"cluster": 8, "THREADS": 512}
    return tuning.tuned(default, "topk", tokens)
