"""Time DeepGEMM's Mega MoE beside the table's choice, for one rank of DeepSeek-V3.2's routed experts.

python -m dsa_compile.benchmarks.mega_moe --weights fp8_block --tokens 1 16 64 256 1024 4096

It needs a GPU and vLLM's DeepGEMM. Tokens pick 8 of 256 experts at random, and nothing is sent between ranks. A kernel
that takes FP8 activations is given them, as the norm before it would.
"""

import argparse
import dataclasses
import functools

import torch

from ..backends.checks.check import contracted
from ..backends.checks.samples import Samples
from ..backends.choose import Chooser
from ..backends.targets import default_device, missing, target_of
from ..backends.vendors.deep_gemm.contracts import mega_moe_kernel
from ..model.families.deepseek.config import PRESETS
from ..ops.experts import Mlp, moe
from . import timing

MODEL = PRESETS["deepseek-v3.2"]
SHARES = {"32 whole experts": {"n_routed_experts": 32}, "256 experts cut 8 ways": {"moe_intermediate_size": 256}}


def timed(chooser: Chooser, routed: Mlp, tokens: int) -> str:
    torch.manual_seed(tokens + 2)
    device, held = routed.down.data.device, len(routed.down.data)
    weights, experts = torch.rand(tokens, MODEL.n_routed_experts, device=device).topk(MODEL.num_experts_per_tok)
    if tokens == 1 and held < MODEL.n_routed_experts:
        experts[0, 0] = 0  # or this rank might have nothing to do
    x = torch.randn(tokens, MODEL.hidden_size, device=device).bfloat16()
    args = x, experts.clamp(max=held - 1), weights.masked_fill(experts >= held, 0), routed, None
    launch = chooser.choose(moe, args)
    assert launch.kernel is not None
    call = functools.partial(launch.bind(), *contracted(launch.kernel, args))
    return f"{launch.provider} {timing.microseconds([call] * 2, 9):.0f} us"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--weights", default="fp8_block", choices=["fp8_block", "mxfp4"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 64, 256, 1024, 4096])
    asked, device = parser.parse_args(), default_device()
    if reason := "it needs a GPU" if device.type != "cuda" else missing("mega_moe"):
        parser.error(reason)
    target = target_of(device)
    formats = asked.weights, mega_moe_kernel(target).wants(asked.weights)  # only Mega MoE takes the second
    for name, sizes in SHARES.items():
        samples = (Samples(dataclasses.replace(MODEL, **sizes), 1, 64, device, format=format) for format in formats)
        stacks = [each.case("routed experts")[1][3] for each in samples]
        for tokens in asked.tokens:
            times = (timed(Chooser.of(target), routed, tokens) for routed in stacks)
            print(f"{name}, {tokens} tokens:", "; ".join(times), flush=True)


if __name__ == "__main__":
    main()
