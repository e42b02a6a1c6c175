"""Perplexity of a trained Llama through our runtime, plain and quantized, beside transformers'.

    python -m dsa_compile.benchmarks.perplexity [FOLDER] [--model-class examples/llama.py:Llama]

The text is the prose of Python's language reference, which every CPython ships as `pydoc_data.topics`.
"""

import argparse
import platform
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from .. import generate, load_model

# Each row's settings for `generate`.
OURS: dict[str, dict[str, Any]] = {
    "unquantized": {},
    "fp8_block": {"options": {"quantize": "fp8_block"}},
    "mxfp4": {"options": {"quantize": "mxfp4"}},
    "fp8_cache": {"kv_cache": "fp8"},
}


def text_windows(name: str, count: int, length: int) -> Tensor:
    text = "\n\n".join(topics[topic] for topic in sorted(topics))
    ids = AutoTokenizer.from_pretrained(name).encode(text[: 8 * count * length], verbose=False)
    return torch.tensor(ids[: count * length]).view(count, length)


@torch.no_grad()
def of_transformers(name: str, windows: Tensor, dtype: torch.dtype) -> float:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(windows.device)
    losses = [F.cross_entropy(model(ids[None]).logits[0, :-1].float(), ids[1:]) for ids in windows]
    return float(torch.stack(losses).mean().exp())


def of_ours(model: torch.nn.Module, windows: Tensor, settings: dict[str, Any]) -> float:
    scored = generate(model, windows.tolist(), max_new_tokens=1, prompt_logprobs=True, **settings)
    return float(torch.tensor(scored.prompt_logprobs).mean().neg().exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--model-class", default="examples/llama.py:Llama")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument("--rows", nargs="+", choices=OURS, default=list(OURS))
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    windows = text_windows(args.model, args.windows, args.length).to(device)
    print(f"{windows.numel()} tokens of the Python {platform.python_version()} reference, on {device}")
    for dtype in (torch.float32, torch.bfloat16):
        print(f"transformers, {dtype!s:15} {of_transformers(args.model, windows, dtype):.3f}", flush=True)
    for row in args.rows:
        model = load_model(args.model, model_class=args.model_class, dtype=torch.bfloat16, device=device)
        print(f"ours in bfloat16, {row:11} {of_ours(model, windows, OURS[row]):.3f}", flush=True)


if __name__ == "__main__":
    main()
