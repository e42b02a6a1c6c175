"""How many of the indexer's picks survive quantized keys, with and without a Hadamard rotation.

    python -m dsa_compile.benchmarks.key_recall

Queries and keys are random. In the cases with outliers, four of the keys' 128 channels are larger, as a trained
LayerNorm's weight and bias make them. The queries are smaller there by as much, or are left as they are.
"""

import torch

from ..formats import fp4, fp8
from ..model.layers import hadamard

KEYS, TOKENS, HEADS, WIDTH, TOPK = 16384, 8, 32, 128, 2048
OUTLIERS = [5, 40, 77, 110]
CASES = {  # the outliers' gain and offset in the keys, and their gain in the queries
    "no outliers": (1, 0, 1),
    "8 times as large": (8, 0, 1),
    "8 times, small in queries": (8, 0, 1 / 8),
    "offset by 8": (1, 8, 1),
    "offset by 24": (1, 24, 1),
}


def as_fp4(x: torch.Tensor) -> torch.Tensor:
    return fp4.decode_vectors(*fp4.quantize_vectors(x))


def as_fp8(x: torch.Tensor) -> torch.Tensor:
    codes, scales = fp8.quantize_vectors(x)
    return codes.float() * scales


def picked(queries: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    scores = ((queries @ keys.T).relu() * weights[..., None]).sum(1)
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, scores.topk(TOPK).indices, True)


def main() -> None:
    torch.manual_seed(0)
    rotation = hadamard(WIDTH)
    print(f"{'outliers':28}{'FP8':>8}{'FP4':>8}{'FP4, rotated':>14}")
    for name, (gain, offset, query_gain) in CASES.items():
        queries, weights, keys = torch.randn(TOKENS, HEADS, WIDTH), torch.randn(TOKENS, HEADS), torch.randn(KEYS, WIDTH)
        keys[:, OUTLIERS] = keys[:, OUTLIERS] * gain + offset
        queries[..., OUTLIERS] *= query_gain
        exact = picked(queries, weights, keys)
        ways = (queries, as_fp8(keys)), (queries, as_fp4(keys)), (queries @ rotation, as_fp4(keys @ rotation))
        recalls = [(picked(q, weights, k) & exact).sum() / exact.sum() for q, k in ways]
        print(f"{name:28}{recalls[0]:8.1%}{recalls[1]:8.1%}{recalls[2]:14.1%}")


if __name__ == "__main__":
    main()
