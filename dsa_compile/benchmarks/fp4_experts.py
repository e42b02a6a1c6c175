"""Time 4-bit experts without their router: ours, then vLLM's Marlin and Humming on the same weights and picks.

python -m dsa_compile.benchmarks.fp4_experts --weights nvfp4 --tp 8 --tokens 1 64 4096

It needs a GPU and vLLM. The floor is the time to read the experts that are picked, the shared one included.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.checks.check import row_error
from ..backends.checks.samples import Samples
from ..backends.choose import Chooser
from ..backends.targets import default_device, target_of
from ..model.families.deepseek.config import PRESETS, Config
from ..ops.experts import Mlp, moe
from . import timing, vllm_experts
from .blocks import Case, sampled_rows

Step = tuple[Tensor, Tensor, Tensor]  # the tokens, and their picks' experts and weights


def random_steps(config: Config, tokens: int, device: torch.device) -> list[Step]:
    """Enough of them that L2 holds no expert from its last turn."""
    steps = []
    for _ in range(32 if tokens == 1 else 8 if tokens <= 16 else 2):
        weights, experts = torch.rand(tokens, config.n_routed_experts, device=device).topk(config.num_experts_per_tok)
        steps.append((torch.randn(tokens, config.hidden_size, device=device).bfloat16(), experts, weights))
    return steps


def floor_us(steps: Sequence[Step], shared: Mlp) -> float:
    picked = sum(len(experts.unique()) for _, experts, _ in steps) / len(steps)
    expert_bytes = sum(tensor.nbytes for weight in shared for tensor in weight[:3] if tensor is not None)
    return (picked + 1) * expert_bytes / timing.bandwidth()


def report(name: str, calls: Sequence[timing.Call], steps: Sequence[Step], routed: Mlp, shared: Mlp) -> None:
    x, experts, weights = steps[0]
    rows = sampled_rows(len(x))
    want = moe.reference(x[rows].float(), experts[rows], weights[rows], routed, shared)
    error, us, floor = row_error(calls[0]()[rows], want), timing.microseconds(calls), floor_us(steps, shared)
    print(f"{name}, {len(x)} tokens: {us:.1f} us, floor {floor:.1f}, error {error:.4f}", flush=True)


def our_calls(steps: Sequence[Step], routed: Mlp, shared: Mlp) -> list[timing.Call]:
    run = Chooser.of(target_of(steps[0][0].device)).choose(moe, (*steps[0], routed, shared)).bind()
    return [functools.partial(run, *step, routed, shared) for step in steps]


def peer_calls(steps: Sequence[Step], run: Callable[..., Any], count: int) -> list[timing.Call]:
    return [
        functools.partial(run, x, *vllm_experts.with_shared_pick(weights, experts, count))
        for x, experts, weights in steps
    ]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="deepseek-v3.2", choices=list(PRESETS))
    parser.add_argument("--weights", default="mxfp4", choices=["mxfp4", "nvfp4", "int4"])
    parser.add_argument("--tp", type=int, default=1, choices=[1, 2, 4, 8])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 64, 256, 4096])
    asked, device = parser.parse_args(), default_device()
    if device.type != "cuda":
        parser.error("it needs a GPU")
    torch.manual_seed(0)
    config = Case(asked.model, asked.tp, 1, 0, 1).config
    routed, shared = Samples(config, 1, 64, device, format=asked.weights).case("experts")[1][3:]
    sizes = [random_steps(config, tokens, device) for tokens in asked.tokens]
    for steps in sizes:
        report("dsa", our_calls(steps, routed, shared), steps, routed, shared)
    for name, prepare in vllm_experts.PEERS.items():
        try:
            run = prepare(routed, shared, config.num_experts_per_tok, asked.tokens)
        except RuntimeError as error:
            print(f"{name} cannot run here:", str(error).partition("\n")[0], flush=True)
            continue
        for steps in sizes:
            report(name, peer_calls(steps, run, config.n_routed_experts), steps, routed, shared)


if __name__ == "__main__":
    main()
