"""The recurrences' kernels on mixed steps: long and short requests, drafts, kept blocks, padding and bad values."""

import dataclasses

import pytest
import torch

from dsa_compile.backends.checks.check import fault, row_error
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.kernels.recurrences import cuda_chunked
from dsa_compile.backends.kernels.recurrences.chunked import chunked_delta_rule
from dsa_compile.backends.kernels.recurrences.short_conv import short_conv
from dsa_compile.backends.tuning import recurrence_rules
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.ops import recurrences
from dsa_compile.ops.recurrences import CarriedStates

pytestmark = pytest.mark.usefixtures("cuda_kernels")
HEADS = 2
CHUNKED = pytest.mark.parametrize(
    ("kernel", "width"), [(chunked_delta_rule, 32), (cuda_chunked.delta_rule, 128)], ids=["triton", "cuda"]
)
LENGTHS, PADDING = (1, 3, 140, 2, 13), 2


def mixed_step(width, dtype, device):
    """Request 2 has no token and request 4 is new. The others write their last state where they started.

    The second request keeps every state, as drafts do, and the long one also keeps two block ends.
    """
    owners = torch.tensor([5, 0, 1, 4, 3])
    requests = torch.cat([owners.repeat_interleave(torch.tensor(LENGTHS)), torch.full((PADDING,), 3)])
    slots = torch.full((len(requests),), -1)
    slots[torch.tensor(LENGTHS).cumsum(0) - 1] = owners
    slots[[1, 2, 40, 63]] = torch.arange(6, 10)
    real = torch.arange(len(requests)).masked_fill(torch.arange(len(requests)) >= sum(LENGTHS), -1)
    starts = torch.tensor([0, 1, 2, 3, -1, 5], dtype=torch.int32)
    return CarriedStates(*(t.to(device) for t in (torch.randn(10, 1, width).to(dtype), starts, requests, slots, real)))


def delta_inputs(device, width):
    tokens = sum(LENGTHS) + PADDING
    v, q, k, fading = torch.randn(4, tokens, HEADS, width, device=device).bfloat16()
    return [v, q, k, -fading.float().square() / 30, torch.rand(tokens, HEADS, device=device)]


def beside_the_formula(kernel, op, inputs, states):
    theirs = states._replace(data=states.data.clone())
    return (kernel(*inputs, states), states.data), (op(*inputs, theirs), theirs.data)


@CHUNKED
@pytest.mark.parametrize("case", ["strong decay", "no decay and one key"])
def test_the_chunked_delta_rule(device, kernel, width, case):
    inputs = delta_inputs(device, width)
    if case == "strong decay":  # in some columns, while others keep all
        inputs[3] = inputs[3] * torch.logspace(-3, 5, width, device=device)
        inputs[3][70, :, :5] = -torch.inf
    else:
        inputs[2:] = inputs[2][:1].expand_as(inputs[2]), inputs[3] * 0, inputs[4] * 0 + 0.99
    states = mixed_step(HEADS * width * width, torch.float32, device)
    got, want = beside_the_formula(kernel, recurrences.delta_rule, inputs, states)
    assert row_error(got[0].flatten(1), want[0].flatten(1)) < 0.02 and row_error(got[1], want[1]) < 0.01


@CHUNKED
def test_a_bad_value_stays_in_its_request(device, kernel, width):
    inputs = delta_inputs(device, width)
    for tensor, token in zip(inputs, (1, 2, 3, 144, 145)):  # in the second request and the fourth
        tensor[token, 0] = tensor[-1] = torch.nan
    states = mixed_step(HEADS * width * width, torch.float32, device)
    got, want = beside_the_formula(kernel, recurrences.delta_rule, inputs, states)
    spoiled = want[0].isnan().any(2)
    assert torch.equal(got[0].isnan().any(2), spoiled) and spoiled.sum() == 5
    assert row_error(got[0][~spoiled], want[0][~spoiled]) < 0.03


@pytest.mark.parametrize("taps", [2, 4])
def test_the_convolution(device, taps):
    x = torch.randn(sum(LENGTHS) + PADDING, 40, device=device).bfloat16()
    inputs, states = (x, torch.randn(40, taps, device=device)), mixed_step(40 * (taps - 1), x.dtype, device)
    got, want = beside_the_formula(short_conv, recurrences.short_conv, inputs, states)
    assert row_error(got[0], want[0]) < 0.01 and torch.equal(got[1], want[1])


@pytest.mark.parametrize(("tokens", "requests", "parts", "span"), [(19, 2, 8, 1), (17, 6, 4, 8), (65, 1, None, None)])
def test_a_whole_layer_in_one_launch(device, monkeypatch, tokens, requests, parts, span):
    monkeypatch.setattr(recurrence_rules, "delta_layer", lambda *_: {"PARTS": parts, "SPAN": span, "RESIDENT": 3})
    launch, args = Samples(PRESETS["tiny"], tokens, 64, device, requests).launch("delta layer", "cuda")
    assert launch.kernel.refuses(*args) is None
    assert fault(dataclasses.replace(launch, preload=True), args) is None
