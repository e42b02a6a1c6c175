"""A block that is a norm and a gated MLP on 16-bit weights decodes on our GEMMs."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import compare


def mlp(x, gate_and_up, down):
    gate, up = F.linear(F.rms_norm(x, (256,)), gate_and_up).chunk(2, -1)
    return F.linear(F.silu(gate) * up, down)


def mlp_spelled_out(x, gate_and_up, down):
    both = F.rms_norm(x, (256,)) @ gate_and_up.T
    return (both[:, :256] * both[:, :256].sigmoid() * both[:, 256:]) @ down.T


def two_products(x, gate_and_up, down):
    return F.linear(F.linear(F.rms_norm(x, (256,)), gate_and_up)[:, :256].relu(), down)


@pytest.mark.parametrize(("function", "gemms"), [(mlp, 2), (mlp_spelled_out, 2), (two_products, 0)])
def test_it_is_one_chain_of_launches(device, function, gemms):
    x, *weights = (torch.randn(size, 256, device=device).bfloat16() / 16 for size in (1, 512, 256))
    rewriting = compare(function, x, *weights, target="sm90", tolerance=0.03)
    assert rewriting.applied("plain_gemms") == gemms
    assert bool(rewriting.report.to_dict()["left_to_inductor"]) == (gemms == 0)
