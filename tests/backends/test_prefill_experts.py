"""Narrow FP8 experts on many tokens."""

import dataclasses

import pytest

from dsa_compile.backends.checks.check import fault
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.tuning import expert_rules
from dsa_compile.model.families.deepseek.config import PRESETS


def check(device, case, tokens, **sizes):
    launch, args = Samples(dataclasses.replace(PRESETS["deepseek-v3.2"], **sizes), tokens, 64, device).launch(
        case, "cuda"
    )
    assert launch.kernel.launches(tokens, *args)[-3:] == ["experts_up_tiles", "experts_down_tiles", "sum"]
    assert fault(launch, args) is None


def test_blocks_take_several_tiles_of_every_fullness(device, cuda_kernels, monkeypatch):
    settings = {"blocks": 2, "up_STAGES": 3, "down_STAGES": 3, "SPAN": 2}
    monkeypatch.setattr(expert_rules, "prefill_experts", lambda *_: settings)
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "n_routed_experts": 2, "num_experts_per_tok": 1}
    check(device, "experts", 131, n_group=1, topk_group=1, **sizes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "tokens", "inner", "width"),
    [("experts", 3001, 256, 7168), ("routed experts", 2500, 512, 6144), ("experts", 4096, 128, 1536)],
)
def test_real_sizes(device, case, tokens, inner, width):
    check(device, case, tokens, hidden_size=width, moe_intermediate_size=inner, n_routed_experts=64)
