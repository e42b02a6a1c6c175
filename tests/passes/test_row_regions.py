"""Row-wise code that goes on past a norm, masks by position, and norms that are concatenated."""

import pytest
import torch
import torch.nn.functional as F

from dsa_compile.model.families.deepseek_v41.config import TINY
from dsa_compile.model.families.deepseek_v41.model import Engram
from dsa_compile.model.layers.hyper_connections import MixedStreams
from tests.helpers import compare


def normed(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def outcome(function, *args):
    """The launches, and what is left, of a graph that gives eager's numbers."""
    report = compare(function, *args, target="sm90").report.to_dict()
    return len(report["launches"]), [entry["op"] for entry in report["left_to_inductor"]]


def likeness(x, y):
    return (normed(x) * normed(y)).sum(-1, keepdim=True)


GATED = {
    "by a sum": (lambda x, y: x + likeness(x, y).sigmoid() * y, (1, [])),
    "by a mean": (lambda x, y: y * (normed(x) * y).mean(-1)[..., None].tanh(), (1, [])),
    "on two branches": (lambda x, y: torch.where((m := likeness(x, y)) < 0, -m, m.square()) * y, (1, [])),
    "by a sum over tokens": (lambda x, y: y * normed(x).sum(0), (1, ["sum", "mul"])),
    "by a gate that is a result too": (lambda x, y: ((m := likeness(x, y)) * y, m), (1, ["sum", "mul"])),
}


@pytest.mark.parametrize("spelling", GATED)
def test_a_row_that_is_gated_by_its_norm(device, spelling):
    function, wanted = GATED[spelling]
    assert outcome(function, *torch.randn(2, 24, 24, device=device)) == wanted


def test_an_engram_takes_one_launch_beside_its_gemm(device):
    engram = Engram(TINY, 1).to(device)
    for parameter in engram.parameters():
        parameter.normal_(std=0.2)
    shapes = (3, 256), (3, 4, 256), (3, 2, 4), (3, 4, 4), (3, engram.wkv.weight.shape[1])

    def recall(result, values, gates, mixing, rows):
        return engram(MixedStreams(values, gates, mixing).joined_by(result), rows)

    assert outcome(recall, *(torch.randn(shape, device=device) for shape in shapes)) == (1, ["linear"])


MASKED = {
    "filled": (lambda x, at: x.masked_fill(at[:, None] == 0, 0), []),
    "chosen": (lambda x, at: torch.where((at != 3)[:, None], x, 0.5), []),
    "from some position on": (lambda x, at: x.masked_fill(at.unsqueeze(1) >= 3, -1.0), []),
    "by columns": (lambda x, at: x.masked_fill(at == 0, 0), ["eq", "masked_fill"]),
    "past float32's integers": (lambda x, at: x.masked_fill(at[:, None] == 2**24, 0), ["eq", "masked_fill"]),
}


@pytest.mark.parametrize("spelling", MASKED)
def test_a_mask_by_position_goes_with_the_norm(device, spelling):
    (masked, left), positions = MASKED[spelling], torch.tensor([0, 3, -1, 2**24, 2**24 + 1, 2**40], device=device)
    assert outcome(lambda x, at: normed(masked(x, at)), torch.randn(6, 6, device=device), positions) == (1, left)


JOINED = {
    "cat": (lambda x, y: torch.cat([normed(x), normed(y)], -1), []),
    "of two widths": (lambda x, y: torch.concat((normed(x[:, :8]) * 2, F.layer_norm(y, (24,))), dim=1), []),
    "along the tokens": (lambda x, y: torch.cat([normed(x), normed(y)]), ["cat"]),
    "with a part that is a result too": (lambda x, y: (torch.cat([a := normed(x), normed(y)], 1), a), ["cat"]),
}


@pytest.mark.parametrize("spelling", JOINED)
def test_two_norms_are_stored_side_by_side(device, spelling):
    function, left = JOINED[spelling]
    assert outcome(function, *torch.randn(2, 24, 24, device=device)) == (1, left)
