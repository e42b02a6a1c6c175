"""Time whole decoder layers of unmodified transformers models at one token, beside stock Inductor.

    python -m dsa_compile.benchmarks.stock_layers [--models deepseek_v4 qwen3_moe] [--context 8192] [--launches]

Each time is the median replay of a CUDA graph, on random bfloat16 weights at the model's real widths. It needs a GPU
and transformers 5.27.
"""

import argparse
import copy
import functools
import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor

import dsa_compile

from ..backends.checks.check import row_error
from . import timing

# What differs from each configuration's defaults, which are DeepSeek-V4-Flash's and Qwen3-30B-A3B's.
MODELS: dict[str, dict[str, Any]] = {
    "deepseek_v4": {"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"]},
    "qwen3_moe": {"head_dim": 128, "norm_topk_prob": True},
}
CHUNK = 1024  # tokens of the prompt at a time, since eager attention holds every score


@dataclass
class StockLayerCall:
    """A decoder layer, the arguments of its next call, and its cache's attributes as they were before that call."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    cache: Any
    saved: dict[str, Any]

    @property
    def layer(self) -> torch.nn.Module:
        return self.model.layers[0]

    def __call__(self, function: Callable[..., Any], everything: bool = False) -> Tensor:
        """Runs at the same position each time. For that the cache's lengths are put back, or `everything` is."""
        for name, old in self.saved.items():
            now = getattr(self.cache, name)
            pairs = zip(now.values(), old.values()) if isinstance(old, dict) else [(now, old)]
            for target, source in pairs:
                if isinstance(source, Tensor) and (everything or source.numel() == 1):
                    target.copy_(source)
            if isinstance(old, int):
                setattr(self.cache, name, old)
        out = function(*self.args, **self.kwargs)
        return out[0] if isinstance(out, tuple) else out

    def from_the_start(self, function: Callable[..., Any]) -> Tensor:
        return self(function, everything=True).clone()


def decode_step(
    family: str, sizes: dict[str, Any], batch: int, context: int, device: str, dtype: torch.dtype
) -> StockLayerCall:
    """A model of one layer, with all but the last place of a static cache filled from a random prompt."""
    tokens = {"vocab_size": 1024, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, **tokens, **sizes)
    with torch.device(device):
        model = transformers.AutoModel.from_config(config, dtype=dtype).eval()
    ids, calls = torch.randint(3, 1024, (batch, context), device=device), []
    cache = transformers.StaticCache(config, max_cache_len=context)
    for part in ids[:, :-1].split(CHUNK, 1):
        model(part, cache=cache)
    saved = copy.deepcopy(vars(cache.layers[0]))
    with model.layers[0].register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        model(ids[:, -1:], cache=cache)
    args, kwargs = calls[0]
    return StockLayerCall(model, args, kwargs, cache.layers[0], saved)


def floor_us(layer: torch.nn.Module, config: Any) -> float:
    """To read the layer's weights, with only the picked ones of each stack of experts."""
    stacks = [weight for name, weight in layer.named_parameters() if ".experts." in name and weight.ndim == 3]
    unread = sum(stack.nbytes * (1 - config.num_experts_per_tok / len(stack)) for stack in stacks)
    return (sum(weight.nbytes for weight in layer.parameters()) - unread) / timing.bandwidth()


def measure(family: str, context: int, experts: list[str], launches: bool) -> dict[str, Any]:
    """Inductor gets each of transformers' ways to run the experts, and the speed-up is over its best.

    The error against eager is the median over several inputs, since rounding changes a choice of experts for some.
    """
    torch.manual_seed(0)
    step = decode_step(family, MODELS[family], 1, context, "cuda", torch.bfloat16)
    for name, bias in step.layer.named_buffers():
        if name.endswith("e_score_correction_bias"):  # without margins, bfloat16 scores tie for most inputs
            bias.copy_(torch.randperm(len(bias)))
    others = [replace(step, args=(step.args[0].roll(i, -1), *step.args[1:])) for i in range(9)]
    wanted, times = [other.from_the_start(step.layer) for other in others], {}
    for backend, implementation in [("dsa", experts[0]), *(("inductor", name) for name in experts)]:
        torch._dynamo.reset()
        step.model.set_experts_implementation(implementation)
        compiled = torch.compile(step.layer, backend=backend, fullgraph=True, dynamic=False)
        error = statistics.median(row_error(s.from_the_start(compiled), want) for s, want in zip(others, wanted))
        call = functools.partial(others[0], compiled)
        times[backend, implementation] = us = timing.microseconds([call] * 2)
        count = timing.launch_count([call])
        print(f"{family} {backend} {implementation}: {us:.1f} us, {count} launches, error {error:.3f}", flush=True)
        if launches and backend == "dsa":
            print(*(f"  {launch.us:7.1f}  {launch.name}" for launch in timing.launches([call] * 2)), sep="\n")
    ours, *theirs = times.values()
    row = {"model": family, "context": context, "dsa_us": round(ours, 1), "inductor_us": round(min(theirs), 1)}
    return row | {
        "floor_us": round(floor_us(step.layer, step.model.config), 1),
        "speedup": round(min(theirs) / ours, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--experts", nargs="+", default=["grouped_mm", "batched_mm"], help="we compile the first")
    parser.add_argument("--launches", action="store_true", help="list our kernels; profiling slows later launches")
    given = parser.parse_args()
    print(torch.cuda.get_device_name(), "transformers", transformers.__version__, "dsa", dsa_compile.__version__)
    for family in given.models:
        with torch.no_grad():
            print(json.dumps(measure(family, given.context, given.experts, given.launches)), flush=True)


if __name__ == "__main__":
    main()
