"""Grouped-query attention whose keys and values are copied out for each head."""

import pytest
import torch
import torch.nn.functional as F

from dsa_compile.backends.checks.check import row_error
from tests.helpers import Rewriting, compare

LEAST = torch.finfo(torch.float32).min


def expanded(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).reshape(len(x), -1, *x.shape[2:])


def fused(repeat=expanded, mask=lambda seen: seen, **more):
    return lambda q, k, v, seen: F.scaled_dot_product_attention(q, repeat(k), repeat(v), mask(seen), **more)


def by_hand(hide):
    return lambda q, k, v, seen: hide(q @ expanded(k).mT * 0.3, seen).softmax(-1) @ expanded(v)


def with_sinks(hide):
    """As gpt-oss has them."""

    def attend(q, k, v, seen):
        sinks = torch.arange(6, device=q.device).to(q.dtype).view(1, 6, 1, 1).expand(len(q), -1, q.shape[2], -1)
        logits = torch.cat([hide(q @ expanded(k).mT * 0.1, seen), sinks], -1)
        return (logits - logits.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ expanded(v)

    return attend


def inputs(tokens=1, width=8, count=20):
    """The second request sees nothing."""
    seen = torch.rand(3, 1, tokens, count) > 0.3
    seen[1] = False
    return torch.randn(3, 6, tokens, width), torch.randn(3, 2, count, width), torch.randn(3, 2, count, 2 * width), seen


SPELLINGS = {
    "a boolean mask": fused(),
    "no mask": fused(mask=lambda seen: None),
    "one mask for all": fused(mask=lambda seen: seen[:1]),
    "a bias": fused(mask=lambda seen: seen.cumsum(-1).log()),
    "repeat": fused(lambda x: x[:, :, None].repeat(1, 1, 3, 1, 1).flatten(1, 2)),
    "repeat_interleave": fused(lambda x: x.repeat_interleave(3, 1)),
    "sinks and a bias": with_sinks(lambda scores, seen: scores + torch.where(seen, 0.0, LEAST)),
    "sinks and a mask": with_sinks(lambda scores, seen: scores.masked_fill(~seen, -torch.inf)),
    "heads inside positions": fused(lambda x: expanded(x.transpose(1, 2).contiguous().transpose(1, 2))),
    "the start of a cache": fused(lambda x: expanded(x[:, :, :12]), lambda seen: seen[..., :12]),
    "the least float added": by_hand(lambda scores, seen: scores + torch.where(seen, 0.0, LEAST)),
    "-inf filled in": by_hand(lambda scores, seen: scores.masked_fill(~seen, -torch.inf)),
    "a finite fill": by_hand(lambda scores, seen: scores.masked_fill(~seen, -1e9)),
}


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize(("name", "dynamic"), [("a boolean mask", True), *((name, None) for name in SPELLINGS)])
def test_spellings_match_and_keep_their_empty_rows(name, dynamic):
    args = inputs()
    for tensor in args if dynamic else ():
        torch._dynamo.mark_dynamic(tensor, [0, *[i for i in (2, 3) if tensor.shape[i] == 20]])
    rewriting = compare(SPELLINGS[name], *args)
    assert rewriting.applied("grouped_attention") == 1 and rewriting.ops == ["sparse_mla"]


def with_weights(q, k, v, seen):
    weights = (q @ expanded(k).mT).softmax(-1)
    return weights @ expanded(v), weights


def written_between(q, k, v, seen):
    keys, values = expanded(k), expanded(v)
    v.mul_(2)
    return F.scaled_dot_product_attention(q, keys, values, seen)


LOOK_ALIKES = {
    "a mask for each token": (fused(), 4),
    "many tokens": (fused(mask=lambda seen: None), 40),
    "causal": (fused(mask=lambda seen: None, is_causal=True), 1),
    "a mask for each head": (fused(mask=lambda seen: torch.cat([seen.roll(i, -1) for i in range(6)], 1)), 1),
    "repeated positions": (fused(lambda x: x.repeat(1, 3, 1, 1)[:, :, :10].repeat_interleave(2, 2)), 4),
    "no copy": (fused(lambda x: x, enable_gqa=True), 1),
    "each head's own keys": (lambda q, k, v, seen: F.scaled_dot_product_attention(q[:, :2], k, v), 4),
    "a fill that hides nothing": (by_hand(lambda scores, seen: scores.masked_fill(~seen, -2.0)), 1),
    "the weights are returned": (with_weights, 1),
    "a write after the copy": (written_between, 1),
}


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_stay(name):
    function, tokens = LOOK_ALIKES[name]
    assert compare(function, *inputs(tokens)).applied("grouped_attention") == 0


def test_each_head_of_each_group_has_its_own_sink_in_our_kernel(device):
    *tensors, seen = (tensor.to(device) for tensor in inputs(width=64, count=150))
    args = *(tensor.bfloat16() for tensor in tensors), seen
    assert compare(SPELLINGS["sinks and a mask"], *args, tolerance=0.02, target="sm90").ops == ["sparse_mla"]


def test_on_our_kernel_only_in_16_bits(device):
    *wide, seen = (tensor.to(device) for tensor in inputs(width=64, count=150))
    narrow, rewriting = [tensor.bfloat16() for tensor in wide], Rewriting(target="sm90")
    got = torch.compile(fused(), backend=rewriting, fullgraph=True)(*narrow, seen)
    want = fused()(*(tensor.float() for tensor in narrow), seen)
    assert rewriting.ops == ["sparse_mla"] and row_error(got[::2], want[::2]) < 0.015 and not got[1].any()
    assert compare(fused(), *wide, seen, target="sm90").ops == []
