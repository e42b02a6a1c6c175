"""The two recurrences, as a model calls them: on mixed requests with padding, and on our kernels."""

import pytest
import torch
import torch.nn.functional as F

from dsa_compile import Batch, PageTable, StateCache
from dsa_compile.formats.caches import CacheLayout
from dsa_compile.layers import ShortConv, delta_rule
from tests.helpers import Rewriting

HEADS, WIDTH, TAPS = 2, 8, 3


def step():
    """Request 1 goes on from slot 2 and request 0 is new. The padding at the end looks like more of request 0."""
    slots, starts = torch.tensor([-1, 3, 2, -1, 1, -1]), torch.tensor([[-1], [2]], dtype=torch.int32)
    positions, requests = torch.tensor([7, 8, 9, 0, 1, 2]), torch.tensor([1, 1, 1, 0, 0, 0])
    return Batch(positions, requests, torch.tensor([0, 1, 2, 3, 4, -1]), starts, {"state": PageTable(slots, starts)})


def states(*shape):
    data = torch.randn(4, *shape).view(4, 1, -1)
    return StateCache(data, CacheLayout("plain", data.shape[2], 1), table="state", shape=shape)


def convolution():
    layer = ShortConv(HEADS * WIDTH, TAPS)
    layer.weight.normal_()
    return layer


def test_a_convolution_goes_on_from_its_request_s_inputs():
    layer, x, cache = convolution(), torch.randn(6, HEADS * WIDTH), states(HEADS * WIDTH, TAPS - 1)
    texts = torch.cat([cache.data[2].view(cache.shape), x[:3].T], 1), F.pad(x[3:5].T, (TAPS - 1, 0))
    want = torch.cat([F.silu(F.conv1d(text, layer.weight, groups=len(text))).T for text in texts])
    torch.testing.assert_close(layer(x, step(), cache), F.pad(want, (0, 0, 0, 1)))
    assert torch.equal(cache.data[1:, 0], torch.stack([x[3:5].T, x[1:3].T, x[:2].T]).flatten(1))


def test_both_run_on_our_kernels_and_pass_their_self_check(device):
    layer = convolution().to(device)

    def attend(x, batch, inputs, memory):
        k = layer(x, batch, inputs).view(-1, HEADS, WIDTH)
        return delta_rule(k.flip(2), k, k.cos(), -k.abs(), k[..., 0].sigmoid(), batch, memory)

    with device:
        x, batch, mine = (
            torch.randn(6, HEADS * WIDTH),
            step(),
            [states(HEADS * WIDTH, TAPS - 1), states(HEADS, WIDTH, WIDTH)],
        )
    plain, rewriting = [cache.on(cache.data.clone()) for cache in mine], Rewriting(self_check=True, target="sm90")
    torch.testing.assert_close(torch.compile(attend, backend=rewriting)(x, batch, *mine), attend(x, batch, *plain))
    torch.testing.assert_close([cache.data for cache in mine], [cache.data for cache in plain])
    providers = {kernel["op"]: kernel["provider"] for kernel in rewriting.report.to_dict()["kernels"]}
    assert rewriting.applied("recurrences") == 2 and providers["short_conv"] == providers["delta_rule"] == "triton"


def test_gradients_reach_earlier_tokens_of_the_same_request_only():
    with torch.enable_grad():
        v, k = torch.randn(6, HEADS, WIDTH, requires_grad=True), torch.randn(6, HEADS, WIDTH)
        delta_rule(k, k, v, -k.abs(), k[..., 0].sigmoid(), step(), states(HEADS, WIDTH, WIDTH))[4].sum().backward()
    assert v.grad.flatten(1).any(1).tolist() == [False, False, False, True, True, False]


def test_a_state_of_another_size_is_refused():
    with pytest.raises(RuntimeError, match="short_conv got arguments and states of shapes"):
        convolution()(torch.randn(6, HEADS * WIDTH), step(), states(HEADS * WIDTH, TAPS))
