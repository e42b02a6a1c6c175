"""The two recurrences, as a model calls them: on mixed requests with padding, and on our kernels."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import dsa_compile
from dsa_compile import Batch, PageTable, StateCache
from dsa_compile.backends.checks.check import row_error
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


class Layer(torch.nn.Module):
    """A linear attention layer between its large GEMMs, in one of several spellings."""

    def __init__(self, spelling):
        super().__init__()
        self.spelling, self.convolutions = spelling, torch.nn.ModuleList(ShortConv(256, 4) for _ in range(3))
        self.fading, self.gate = (torch.nn.Linear(32, 256, bias=False, dtype=torch.bfloat16) for _ in range(2))
        self.norm, self.bias = torch.nn.RMSNorm(128, 1e-5, dtype=torch.bfloat16), torch.nn.Parameter(torch.empty(2, 1))
        for parameter in self.parameters():
            parameter.normal_(std=0.3)

    def forward(self, x, batch, caches):
        *inputs, low, rate = x.split([256, 256, 256, 32, 8], 1)
        q, k, v = (conv(x, batch, cache).view(-1, 2, 128) for conv, x, cache in zip(self.convolutions, inputs, caches))
        if self.spelling == "a decay for each head":
            log_decay, gate = -F.softplus(rate[:, 2:4, None] + self.bias).expand(-1, -1, 128), F.silu(inputs[0])
        else:
            log_decay, gate = -(self.fading(low).view(-1, 2, 128) + self.bias).sigmoid(), self.gate(low).sigmoid()
        recalled = delta_rule(q, k, v, log_decay, rate[:, :2].sigmoid(), batch, caches[3])
        if self.spelling == "a skip connection":
            return (self.norm(recalled) + v).flatten(1) * gate
        return self.norm(recalled).flatten(1) * gate


@pytest.mark.usefixtures("cuda_kernels", "every_library")
@pytest.mark.parametrize(
    ("spelling", "count"), [("low-rank gates", 1), ("a decay for each head", 1), ("a skip connection", 0)]
)
def test_a_layer_becomes_one_launch(device, monkeypatch, spelling, count):
    monkeypatch.setattr("tests.helpers.only_triton", contextlib.nullcontext)
    with device:
        layer, x, batch = Layer(spelling), torch.randn(6, 808).bfloat16(), step()
        mine = [*(states(256, 3) for _ in range(3)), states(2, 128, 128)]
    mine[:3] = (cache.on(cache.data.bfloat16()) for cache in mine[:3])
    if not count:
        declined = dsa_compile.explain(layer, x, batch, mine, options={"target": "sm90"})
        assert declined.applied("delta_layer") == 0 and "a convolution's result is used elsewhere" in str(declined)
        return
    plain, rewriting = [cache.on(cache.data.clone()) for cache in mine], Rewriting(self_check=True, target="sm90")
    got, want = torch.compile(layer, backend=rewriting)(x, batch, mine), layer(x, batch, plain)
    assert rewriting.ops == ["delta_layer"] and rewriting.report.to_dict()["left_to_inductor"] == []
    assert max(map(row_error, (got, *(c.data for c in mine)), (want, *(c.data for c in plain)))) < 0.02
