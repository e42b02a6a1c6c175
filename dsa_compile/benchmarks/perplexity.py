"""Perplexity of a real model before and after quantizing at load.

    python -m dsa_compile.benchmarks.perplexity

The text is the prose of Python's language reference, which every CPython ships as `pydoc_data.topics`.
"""

import platform
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, WINDOWS, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 512


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    text = "\n\n".join(topics[name] for name in sorted(topics))
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(text[:60000]), device=device)
    windows = ids[: WINDOWS * LENGTH].view(WINDOWS, 1, LENGTH)
    print(f"{MODEL}, {windows.numel()} tokens of the Python {platform.python_version()} reference, on {device}")
    for format in (None, "fp8_block", "mxfp4"):
        run = torch.compile(model, backend="dsa", options={"quantize": format}) if format else model
        losses = [F.cross_entropy(run(window, use_cache=False).logits[0, :-1], window[0, 1:]) for window in windows]
        print(f"{format or 'unquantized':12} {torch.stack(losses).mean().exp():.3f}", flush=True)


if __name__ == "__main__":
    main()
