"""One token's step of linear attention, written out on plain tensors: by transformers, and in other spellings."""

import copy

import pytest
import torch
import torch.nn.functional as F

from dsa_compile.graph.aliases import written_by
from dsa_compile.graph.nodes import op_at
from dsa_compile.ops.state_steps import conv_step, delta_step
from tests.helpers import Rewriting, compare

transformers = pytest.importorskip("transformers")
HEADS, KEY, VALUE = 2, 8, 12


def stock_layer(family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    if family == "glm5_next":
        from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextLinearAttention as Layer

        config = transformers.Glm5NextTextConfig(**sizes, linear_num_heads=HEADS, linear_head_dim=KEY)
    else:
        from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet as Layer

        heads = {"linear_num_key_heads": HEADS, "linear_num_value_heads": 2 * HEADS}
        config = transformers.Qwen3NextConfig(**sizes, **heads, linear_key_head_dim=KEY, linear_value_head_dim=VALUE)
    layer = Layer(config, 0)
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)
    return layer, transformers.DynamicCache(config=config)


@pytest.mark.parametrize(("family", "requests"), [("glm5_next", 1), ("qwen3_next", 3)])
def test_a_stock_layer_decodes_on_our_kernels(device, family, requests):
    (layer, cache), x = stock_layer(family), torch.randn(requests, 7, 32, device=device)
    layer.to(device)(x[:, :5], cache)
    mine, rewriting = copy.deepcopy(cache), Rewriting(target="sm90")
    compiled = torch.compile(layer, backend=rewriting, fullgraph=True)
    for token in x[:, 5:].split(1, 1):
        torch.testing.assert_close(compiled(token, mine), layer(token, cache), rtol=1e-4, atol=1e-4)
    assert rewriting.applied("recurrences") == 2 * len(rewriting.graphs)
    steps = [node for node in rewriting.graphs[0].nodes if op_at(node) in (conv_step, delta_step)]
    assert [len(written_by(step)) for step in steps] == [1, 1]  # each updates its state in place


def by_einsum(state, q, k, v, kept, rate):
    faded = state * kept[:, None, :]
    new = faded + torch.einsum("hv,hk->hvk", rate[:, None] * (v - torch.einsum("hvk,hk->hv", faded, k)), k)
    return torch.einsum("hvk,hk->hv", new, q), new


def old_state_read_later(state, q, k, v, kept, rate):
    recalled, new = by_einsum(state, q, k, v, kept, rate)
    before = state.sum()
    state.copy_(new)
    return recalled, before


def another_key(state, q, k, v, kept, rate):
    faded = state * kept[:, None, :]
    new = faded + torch.einsum("hv,hk->hvk", rate[:, None] * (v - torch.einsum("hvk,hk->hv", faded, k)), q)
    return torch.einsum("hvk,hk->hv", new, q), new


@pytest.mark.parametrize(("step", "count"), [(by_einsum, 1), (old_state_read_later, 1), (another_key, 0)])
def test_spellings_of_the_delta_rule(device, step, count):
    shapes = (VALUE, KEY), (KEY,), (KEY,), (VALUE,), (KEY,), ()
    inputs = [torch.randn(HEADS, *shape, device=device) for shape in shapes]
    assert compare(step, *inputs, target="sm90").applied("recurrences") == count


@pytest.mark.parametrize(("kept", "count"), [(slice(1, None), 1), (slice(None, -1), 0)])
def test_a_convolution_whose_state_is_written_last(device, kept, count):
    def step(x, state, weight, bias):
        window = torch.cat([state, x], 2)
        result = F.conv1d(window, weight, bias, groups=KEY)
        state.copy_(window[..., kept])
        return result.relu()

    inputs = [torch.randn(shape, device=device) for shape in ((2, KEY, 1), (2, KEY, 3), (KEY, 1, 4), (KEY,))]
    rewriting = compare(step, *inputs, target="sm90")
    assert rewriting.applied("recurrences") == count
    assert count or "does not get the newest inputs" in rewriting.reasons("recurrences")
