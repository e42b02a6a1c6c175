"""Values at which a kernel could differ from eager while ordinary inputs agree."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import compare


def norm(x):
    return F.rms_norm(x, (64,), eps=1e-6)


@pytest.mark.parametrize(
    "eps",
    [
        lambda like: torch.full_like(like, 0.9, dtype=torch.long),
        lambda like: torch.full_like(like, 0.25, dtype=torch.bool),
        lambda like: like.new_full((), 1.9, dtype=torch.int32),
        lambda like: torch.full_like(like, 2.007, dtype=torch.bfloat16),
    ],
)
def test_a_constant_is_read_as_its_dtype_holds_it(eps):
    def normed(x):
        mean = x.square().mean(-1, keepdim=True)
        return x * torch.rsqrt(mean + eps(mean))

    assert compare(normed, torch.randn(4, 64), tolerance=1e-5).applied("rms_norm") == 1


def test_a_nan_spreads_through_amax(device):
    x, y = torch.randn(2, 3, 64, device=device)
    y[1, 5] = torch.nan
    rewriting = compare(lambda x, y: norm(x) * (y / y.abs().amax(-1, keepdim=True)), x, y, target="sm90")
    assert rewriting.ops == ["fused_norm"] and not rewriting.report.to_dict()["left_to_inductor"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "test",
    [lambda y, t: y > 0.3, lambda y, t: y <= 0.3, lambda y, t: y > t, lambda y, t: y * 1.0002 > y],
    ids=["above", "up to", "a float32 scalar tensor", "a product that rounds back"],
)
def test_a_comparison_is_made_in_the_dtype_of_its_operands(device, dtype, test):
    x, y = torch.randn(2, 64, device=device).to(dtype), torch.full((2, 64), 0.3, dtype=dtype, device=device)
    args = x, y, torch.tensor(0.3, device=device)
    rewriting = compare(lambda x, y, t: norm(x) * torch.where(test(y, t), y, -y), *args, tolerance=0.02, target="sm90")
    assert rewriting.ops == ["fused_norm"] and not rewriting.report.to_dict()["left_to_inductor"]


@pytest.mark.parametrize("error", [lambda x: x - x.bfloat16().float(), lambda x: x - (x * 4).bfloat16() / 4])
def test_an_explicit_rounding_is_kept(device, error):
    x = torch.randn(2, 64, device=device)
    assert compare(lambda x: norm(error(x)).bfloat16(), x, tolerance=0.02, target="sm90").ops == ["fused_norm"]


def test_a_router_that_rounds_before_it_ranks_is_left_alone():
    def router(logits, bias):
        scores = logits.sigmoid()
        experts = (scores + bias).bfloat16().topk(2).indices
        return scores.gather(1, experts).bfloat16(), experts

    assert compare(router, torch.randn(8, 16), torch.full((16,), 50.0)).applied("routing") == 0


@pytest.mark.parametrize("relu", [torch.relu, lambda x: torch.where(x > 0, x, 0)], ids=["keeps NaN", "drops NaN"])
def test_a_nan_key_is_ranked_as_the_sources_relu_leaves_it(relu):
    def picks(q, weights, keys):
        return torch.einsum("ths,th->ts", relu(torch.einsum("thd,sd->ths", q, keys)), weights).topk(3).indices

    keys = torch.randn(20, 8)
    keys[7] = torch.nan
    assert compare(picks, torch.randn(2, 4, 8), torch.rand(2, 4), keys).applied("indexer") == 1


def gathered(q, table, picks, bias):
    rows = table[picks]
    shares = ((torch.einsum("thc,tkc->thk", q, rows) * 0.1).float() + bias[:, None]).softmax(-1)
    return torch.einsum("thk,tkc->thc", shares.to(q.dtype), rows[..., :64])


def grouped(q, k, v, bias):
    k, v = (x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in (k, v))
    return ((q @ k.mT * 0.125).float() + bias[:, None, None]).softmax(-1).to(q.dtype) @ v


@pytest.mark.parametrize("attend", [gathered, grouped])
def test_rows_that_a_finite_bias_hides_wholly(device, attend):
    """In float32 the first two fills round every score away, and the third keeps them."""

    def normal(*shape):
        return torch.randn(shape, device=device).bfloat16()

    fills = torch.tensor([torch.finfo(torch.float32).min, -1e9, -1e4, 0], device=device)
    bias = fills[:, None].repeat(1, 200)
    bias[3, :150] = fills[0]
    if attend is gathered:
        args = normal(4, 16, 96), normal(50, 96), torch.randint(50, (4, 200), device=device)
    else:
        args = normal(4, 8, 1, 64), normal(4, 2, 200, 64), normal(4, 2, 200, 64)
    assert compare(attend, *args, bias, tolerance=0.02, target="sm90").ops == ["sparse_mla"]
