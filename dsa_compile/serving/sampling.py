"""Draw tokens on the device. Nothing here waits for the host, so a step that samples can be captured."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

COLDEST = 1e-30  # below it, dividing by the temperature overflows, and the draw has long been greedy


class Draw(NamedTuple):
    """Which tokens may be drawn, and where the noise comes from."""

    top_k: int = 0
    top_p: float = 1.0
    seeded: bool = False  # each row's key is from `key_of`
    crowd: int = 0  # if not, torch's generator draws for this many rows, and a key is one of them: 0 is the batch


def key_of(seed: int, prompt: Sequence[int]) -> int:
    """The prompt counts, or requests with one seed would all favour the same tokens."""
    digest = hashlib.blake2b(repr((seed, list(prompt))).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _exponential(keys: Tensor, steps: Tensor, width: int) -> Tensor:
    """Noise [rows, width] that depends on each row's key and step alone: SplitMix64, in wrapping int64."""
    counters = steps[:, None] * width + torch.arange(width, device=keys.device)
    bits = counters * (0x9E3779B97F4A7C15 - 2**64) + keys[:, None]
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> shift & 2 ** (64 - shift) - 1)) * (factor - 2**64)
    uniform = ((bits & 2**63 - 1).float() * 2.0**-63).clamp(2.0**-64, 1 - 2.0**-24)
    return -torch.log1p(-uniform)


def excluded(scores: Tensor, draw: Draw) -> Tensor:
    """What lies outside the top k, and then outside the fewest tokens that hold `top_p` of the rest."""
    out = torch.zeros_like(scores, dtype=torch.bool)
    if 0 < draw.top_k < scores.shape[1]:
        out = scores < scores.topk(draw.top_k).values[:, -1:]
    if draw.top_p < 1:
        rising, order = scores.masked_fill(out, -torch.inf).sort()
        tail = rising.softmax(-1).cumsum(-1)[:, :-1] <= 1 - draw.top_p
        out = out.scatter(1, order[:, :-1], tail)
    return out


def sample(logprobs: Tensor, temperature: float, draw: Draw, keys: Tensor, steps: Tensor) -> Tensor:
    """By the Gumbel-max trick, in which a small change to the logits rarely changes the token."""
    rows, width = logprobs.shape
    if draw.seeded:
        noise = _exponential(keys, steps, width)
    else:
        noise = logprobs.new_empty(draw.crowd or rows, width).exponential_()
        noise = noise[keys] if draw.crowd else noise
    scores = logprobs / temperature
    noisy = scores - noise.log()
    if draw.top_k or draw.top_p < 1:
        noisy = noisy.masked_fill(excluded(scores, draw), -torch.inf)
    return noisy.argmax(-1)
