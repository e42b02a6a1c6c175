"""torch's own ops under `FixedOrder`, and in a compiled graph."""

import pytest
import torch
import torch.nn.functional as F

import dsa_compile
from dsa_compile import DsaError
from dsa_compile.backends.fixed_order.mode import FixedOrder
from dsa_compile.extend import Kernel

INVARIANT = {"batch_invariant": True}
WIDTH = 37 * 3
# Of rows [tokens, WIDTH] and a weight [WIDTH, WIDTH].
FUNCTIONS = {
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "einsum": lambda x, w: torch.einsum("thn,hnc->thc", x.unflatten(1, (3, 37)), w.unflatten(0, (3, 37))),
    "vector": lambda x, w: x @ w[0],
    "sum": lambda x, w: (x[:, None] * w).sum((1, 2)),
    "softmax": lambda x, w: x.softmax(-1) + x.log_softmax(1) + x.logsumexp(1, keepdim=True),
    "norms": lambda x, w: F.layer_norm(x, (WIDTH,), w[0], w[1]) + F.rms_norm(x, (WIDTH,), w[2]) + F.normalize(x),
    "moments": lambda x, w: x.var(1) + x.std(-1, correction=0) + x.mean(1),
    "activations": lambda x, w: F.gelu(x) + F.silu(x) + F.softplus(x) + x.clone().sigmoid_() + x.abs() ** 0.3,
    "top-k": lambda x, w: x.topk(5).values,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_op_keeps_its_numbers_and_gives_a_row_the_same_bits_alone(device, name, dtype):
    x, w = torch.randn(9, WIDTH, device=device).to(dtype), torch.randn(WIDTH, WIDTH, device=device).to(dtype) / 8
    with FixedOrder():
        together, apart = FUNCTIONS[name](x, w), torch.cat([FUNCTIONS[name](row, w) for row in x.split(1)])
    assert together.equal(apart) and together.dtype == dtype
    want = FUNCTIONS[name](x.double(), w.double())
    assert (together - want).norm() / want.norm() < (1e-5 if dtype == torch.float32 else 0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_sum_depends_neither_on_the_order_nor_on_zeros(dtype):
    terms = torch.randn(4, 1000, dtype=dtype) * torch.tensor([[1], [1e30], [1e-30], [0]], dtype=dtype)
    order = torch.randperm(1077)
    with FixedOrder():
        total, shuffled = terms.sum(1), F.pad(terms, (0, 77))[:, order].sum(1)
        special = torch.tensor([[1, torch.inf], [-torch.inf, 1], [torch.inf, -torch.inf], [torch.nan, 1]]).sum(1)
    assert total.equal(shuffled)
    torch.testing.assert_close(total, terms.double().sum(1).to(dtype), atol=0, rtol=1000 * torch.finfo(dtype).eps)
    assert special[:2].tolist() == [torch.inf, -torch.inf] and special[2:].isnan().all()


def test_ties_go_to_the_earliest():
    with FixedOrder():
        assert torch.tensor([0.0, 1.0] * 300).topk(3, sorted=False).indices.tolist() == [1, 3, 5]


def test_a_compiled_graph_keeps_the_order_of_what_no_pass_takes(device):
    def everything(x, w):
        attended = F.scaled_dot_product_attention(x[None, None], w[None, None], w[None, None])
        results = [attended, *(function(x, w) for function in FUNCTIONS.values())]
        return torch.cat([result.reshape(len(x), -1) for result in results], 1)

    x, w = torch.randn(9, WIDTH, device=device), torch.randn(WIDTH, WIDTH, device=device) / 8
    compiled = torch.compile(everything, backend="dsa", options=INVARIANT, fullgraph=True)
    together = compiled(x, w)
    torch.testing.assert_close(together, everything(x, w), atol=1e-4, rtol=1e-4)
    assert together.equal(torch.cat([compiled(rows.clone(), w) for rows in x.split([1, 3, 5])]))


@torch.library.custom_op("invariance_test::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: F.conv1d(x[:, None], x[:1, None, :3]), r"aten::convolution: .*\(test_fixed_order.py:\d+\)"),
        (lambda x: x + torch.rand_like(x), "aten::rand_like: it draws random numbers"),
        (lambda x: doubled(x), "invariance_test::doubled"),
        (lambda x: torch.cond(x[0, 0] > 0, lambda y: y.sum(1), lambda y: y.mean(1), (x,)), "cond"),
    ],
)
def test_work_that_cannot_keep_it_is_refused_by_name(function, reason):
    with pytest.raises(DsaError, match=f"batch_invariant cannot be kept.*{reason}"):
        dsa_compile.explain(function, torch.randn(4, 8), options=INVARIANT)


@pytest.mark.parametrize("promised", [False, True])
def test_a_users_kernel_serves_only_if_it_promises(promised):
    kernel = Kernel("dense_topk", "mine", lambda scores, k: scores.topk(k).indices.int(), batch_invariant=promised)
    chooser = dsa_compile.compiler.options.Options(batch_invariant=True, extensions=[kernel]).chooser("cpu", "cpu")
    launch = chooser.choose(dsa_compile.ops.indexer.dense_topk, (torch.randn(2, 9), 3))
    assert launch.provider == ("mine" if promised else "reference")
    assert launch.rejected == (() if promised else (("mine", "it is not batch invariant"),))
