"""Sinkhorn iterations, and other code that reduces a small matrix both ways, become one launch."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import compare


def sinkhorn(x, steps=3, total=lambda x, dim: x.sum(dim, keepdim=True)):
    for _ in range(steps):
        x = x / (total(x, -1) + 1e-6)
        x = x / (total(x, -2) + 1e-6)
    return x


def in_logs(x):
    for dim in (-1, -2) * 2:
        x = x - x.amax(dim, keepdim=True)
        x = x - x.exp().sum(dim, keepdim=True).log()
    return x.exp()


def written_meanwhile(x):
    early = sinkhorn(x.abs_(), 1)
    x.add_(1)
    return sinkhorn(early, 1)


def into_a_buffer(x):
    buffer = torch.empty_like(x)
    torch.sqrt(sinkhorn(x.exp()), out=buffer)
    return buffer


def read_on_the_way(x):
    first = sinkhorn(x.exp(), 2)
    return first, sinkhorn(first, 2)


def changed_afterwards(x):
    y = sinkhorn(x.exp())
    row = y[..., 0, :]
    y.mul_(2)
    return row


SPELLINGS = {
    "after a softmax": (1, lambda x: sinkhorn(x.softmax(-1) + 1e-6, 20)),
    "means": (1, lambda x: sinkhorn(x.exp(), total=lambda x, dim: x.mean(dim + x.ndim, keepdim=True))),
    "in logs": (1, in_logs),
    "softmaxes": (1, lambda x: x.softmax(-1).softmax(-2).softmax(-1).softmax(-2)),
    "with a bias and a scale": (1, lambda x: sinkhorn(F.softplus(x * x[0, 0, 0, 0] + x[0, 0, :, :1]))),
    "transposed": (1, lambda x: sinkhorn(x.mT.exp()).mT.view(-1)),
    "from bfloat16": (1, lambda x: sinkhorn(x.bfloat16().float().exp())),
    "before a step with an out": (1, into_a_buffer),
    "one matrix": (1, lambda x: sinkhorn(x[0, 0].exp())),
    "read on the way": (2, read_on_the_way),
    "changed afterwards": (1, changed_afterwards),
    "written meanwhile": (0, written_meanwhile),
    "one round": (0, lambda x: sinkhorn(x.exp(), 1)),
    "sums over the batch": (0, lambda x: sinkhorn(x.exp(), total=lambda x, dim: x.sum(dim - 1, keepdim=True))),
    "sums that drop their axis": (0, lambda x: sinkhorn(x[0, 0, :, :3].exp(), total=lambda x, dim: x.sum(dim))),
    "in float64": (0, lambda x: sinkhorn(x.double().exp())),
    "large matrices": (0, lambda x: sinkhorn(x.repeat(1, 1, 8, 1).exp())),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_match_and_look_alikes_do_not(device, spelling):
    count, function = SPELLINGS[spelling]
    rewriting = compare(function, torch.randn(2, 4, 3, 5, device=device), target="sm90")
    assert rewriting.applied("small_matrices") == count == rewriting.ops.count("matrix_formula")


@pytest.mark.parametrize("function", [in_logs, SPELLINGS["softmaxes"][1]])
def test_nan_spreads_as_in_eager_and_nothing_is_left(device, function):
    x = torch.randn(5, 4, 4, device=device)
    x[1, 2, 3], x[3, 0, 0] = torch.nan, -torch.inf
    rewriting = compare(function, x, target="sm90")
    assert rewriting.ops == ["matrix_formula"] and not rewriting.report.to_dict()["left_to_inductor"]


def test_any_number_of_matrices(device):
    x = torch.rand(7, 4, 4, device=device)
    torch._dynamo.mark_dynamic(x, 0)
    assert compare(sinkhorn, x, target="sm90").applied("small_matrices") == 1
