"""Time one rank's experts without their router: the table's choice, then each peer on the same picks.

python -m dsa_compile.benchmarks.experts --weights nvfp4 --tp 8 --tokens 1 64 4096
python -m dsa_compile.benchmarks.experts --weights fp8_block --ep 8 --no-shared --peers mega_moe flashinfer

It needs a GPU. A peer is a provider of the kernel table, or vLLM's `marlin` or `humming`. Routing is even, and a kernel
that takes FP8 activations is given them, as the norm before it would. The floor is the time to read the picked experts.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.checks.check import contracted, row_error
from ..backends.checks.samples import Samples
from ..backends.choose import Chooser
from ..backends.targets import target_of
from ..formats.errors import DsaError
from ..model.families.deepseek.config import Config
from ..ops.experts import Mlp, moe
from . import command, timing
from .blocks import rank_of, sampled_rows

Picks = tuple[Tensor, Tensor, Tensor]  # the tokens, and their picks' experts and weights
IN_VLLM = ("marlin", "humming")


def random_steps(config: Config, tokens: int, device: torch.device, ranks: int = 1) -> list[Picks]:
    """Enough of them that L2 holds no expert from its last turn. A pick of another rank's expert has weight 0."""
    steps, held = [], config.n_routed_experts // ranks
    for _ in range(32 if tokens == 1 else 8 if tokens <= 16 else 2):
        weights, experts = torch.rand(tokens, config.n_routed_experts, device=device).topk(config.num_experts_per_tok)
        experts[0, 0] %= held  # or this rank might have nothing to do
        x = torch.randn(tokens, config.hidden_size, device=device).bfloat16()
        steps.append((x, experts.clamp(max=held - 1), weights.masked_fill(experts >= held, 0)))
    return steps


def floor_us(steps: Sequence[Picks], routed: Mlp, shared: Mlp | None) -> float:
    picked = sum(len(experts[weights != 0].unique()) for _, experts, weights in steps) / len(steps)
    stack_bytes = sum(tensor.nbytes for weight in routed for tensor in weight[:3] if tensor is not None)
    return (picked + bool(shared)) * stack_bytes / len(routed.gate.data) / timing.bandwidth()


def report(
    name: str,
    calls: Sequence[timing.Call],
    steps: Sequence[Picks],
    routed: Mlp,
    shared: Mlp | None,
    ours: float | None = None,
) -> float:
    """Prints a line, and returns the time."""
    x, experts, weights = steps[0]
    rows = sampled_rows(len(x))
    want = moe.reference(x[rows].float(), experts[rows], weights[rows], routed, shared)
    error, us = row_error(calls[0]()[rows], want), timing.microseconds(calls)
    beside_ours = f", {us / ours:.2f} times ours" if ours else ""
    time = timing.beside_floor(us, floor_us(steps, routed, shared))
    print(f"{name}, {len(x)} tokens: {time}{beside_ours}, error {error:.4f}", flush=True)
    return us


def our_calls(steps: Sequence[Picks], routed: Mlp, shared: Mlp | None, provider: str = "") -> list[timing.Call]:
    """On the table's choice, unless a provider is named."""
    chooser = Chooser.of(target_of(steps[0][0].device))
    chooser = dataclasses.replace(chooser, forced={moe.name: provider} if provider else {})
    launch = chooser.choose(moe, (*steps[0], routed, shared))
    if launch.kernel is None:
        raise DsaError(f"no kernel takes these experts: {dict(launch.rejected)}")
    return [functools.partial(launch.bind(), *contracted(launch.kernel, (*step, routed, shared))) for step in steps]


def peer_calls(steps: Sequence[Picks], run: Callable[..., Any], count: int) -> list[timing.Call]:
    """For a kernel of vLLM's."""
    from .vllm_experts import with_shared_pick

    return [functools.partial(run, x, *with_shared_pick(weights, experts, count)) for x, experts, weights in steps]


def _weights(asked: argparse.Namespace, config: Config, format: str, device: torch.device) -> tuple[Mlp, Mlp | None]:
    held = dataclasses.replace(config, n_routed_experts=config.n_routed_experts // asked.ep, n_group=1, topk_group=1)
    routed, shared = Samples(held, 1, 64, device, format=format, target=target_of(device)).case("experts")[1][3:5]
    return routed, None if asked.no_shared else shared


def _time_provider(
    name: str, asked: argparse.Namespace, config: Config, sizes: Sequence[list[Picks]], ours: Sequence[float]
) -> None:
    """It gets weights of its own, in the arrangement that it wants."""
    device = sizes[0][0][0].device
    installed = {kernel.provider: kernel for kernel in Chooser.of(target_of(device)).installed(moe.name)}
    if name not in installed:
        raise DsaError(f"the installed providers are {', '.join(installed)}")
    routed, shared = _weights(asked, config, installed[name].wants(asked.weights), device)
    for steps, us in zip(sizes, ours):
        report(name, our_calls(steps, routed, shared, name), steps, routed, shared, us)


def _time_in_vllm(
    name: str, routed: Mlp, shared: Mlp | None, sizes: Sequence[list[Picks]], ours: Sequence[float]
) -> None:
    from .vllm_experts import PEERS

    if shared is None or not routed.gate.is_4_bit:
        raise DsaError("it is set up for 4-bit experts with a shared one")
    k, token_counts = sizes[0][0][1].shape[1], [len(steps[0][0]) for steps in sizes]
    run = PEERS[name](routed, shared, k, token_counts)
    for steps, us in zip(sizes, ours):
        report(name, peer_calls(steps, run, len(routed.gate.data)), steps, routed, shared, us)


@torch.no_grad()
def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument("--weights", default="mxfp4", choices=["fp8_block", "mxfp4", "nvfp4", "int4"])
    parser.add_argument("--tp", type=int, default=1, choices=[1, 2, 4, 8], help="ranks that cut each expert")
    parser.add_argument("--ep", type=int, default=1, choices=[1, 2, 4, 8], help="ranks that share out the experts")
    parser.add_argument("--no-shared", action="store_true", help="leave out the shared expert, as some providers do")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 64, 256, 4096])
    parser.add_argument("--peers", nargs="*", default=list(IN_VLLM))
    asked, device = command.on_a_gpu(parser)
    config = rank_of(asked.model, asked.tp)
    routed, shared = _weights(asked, config, asked.weights, device)
    sizes = [random_steps(config, tokens, device, asked.ep) for tokens in asked.tokens]
    ours = [report("dsa", our_calls(steps, routed, shared), steps, routed, shared) for steps in sizes]
    for name in asked.peers:
        try:
            if name in IN_VLLM:
                _time_in_vllm(name, routed, shared, sizes, ours)
            else:
                _time_provider(name, asked, config, sizes, ours)
        except (ImportError, DsaError, RuntimeError) as error:  # vLLM ships Marlin as PTX, which needs a new driver
            print(f"{name} cannot run here:", str(error).partition("\n")[0], flush=True)


if __name__ == "__main__":
    main()
