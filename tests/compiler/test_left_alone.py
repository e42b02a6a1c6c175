"""We change only what a rewrite needs, and what we cannot read goes to Inductor with one warning."""

import logging
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import dsa_compile
from dsa_compile import DsaError
from dsa_compile.compiler import torch_internals
from dsa_compile.compiler.verify.differences import error
from dsa_compile.extend import Pass
from dsa_compile.formats.weights import Weight
from dsa_compile.ops.storage import dequantize
from tests.compiler.programs import one_rank
from tests.helpers import Rewriting, compare
from tests.passes.test_concat_gemms import Projections


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "dsa_compile" and r.levelno == logging.WARNING]


@pytest.fixture
def given_to_inductor(monkeypatch):
    """The graphs that Inductor would compile. They run eagerly."""
    graphs = []
    monkeypatch.setattr(torch_internals, "stock_inductor", lambda graph, *_: graphs.append(graph) or graph.forward)
    return graphs


def test_a_graph_with_no_match_reaches_inductor_as_it_was(given_to_inductor, caplog):
    def run(pages, positions):
        out = torch.empty(3, 8)
        out[:, :4], out[:, 4:] = pages[positions // 2, positions % 2][:].float(), (pages[0, 0] + 1).relu_()
        return out

    seen = []

    def backend(graph, examples):
        seen.extend([graph, graph.code])
        return torch._dynamo.lookup_backend("dsa")(graph, examples)

    args = torch.randn(4, 2, 4), torch.tensor([1, 6, 3])
    assert torch.compile(run, backend=backend)(*args).equal(run(*args))
    assert [given_to_inductor[0], given_to_inductor[0].code] == seen and not warnings_in(caplog)
    assert dsa_compile.explain(run, *args).applied("canonicalise") == 0


@pytest.mark.parametrize(("activation", "matches"), [(F.silu, True), (torch.sin, False)])
def test_only_the_picked_experts_are_dequantized_whether_or_not_they_match(activation, matches):
    experts = [Weight.encode(torch.randn(128, 128) / 8, "fp8_block") for _ in range(5)]
    data, scale = (torch.stack([weight[i] for weight in experts]) for i in (0, 1))

    def run(x, picks, shares):
        gate, up, down = (dequantize(data[picks], scale[picks], None, "fp8_block", x.dtype) for _ in range(3))
        x = F.rms_norm(x, (128,))
        hidden = activation(torch.einsum("td,tkid->tki", x, gate)) * torch.einsum("td,tkid->tki", x, up)
        return torch.einsum("tki,tkdi,tk->td", hidden, down, shares)

    rewriting = compare(run, torch.randn(1, 128), torch.tensor([[3, 0]]), torch.rand(1, 2), tolerance=1e-3)
    decoded = [node.meta["val"].shape[:-2] for node in rewriting.graphs[0].nodes if node.target is dequantize]
    assert rewriting.applied("moe") == matches and decoded == ([] if matches else [(1, 2)] * 3)


def test_a_float_is_guarded_only_if_a_rewrite_takes_it_in():
    def run(x, eps, temperature):
        return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)).sin() / temperature

    x, rewriting = torch.randn(3, 8), Rewriting()
    torch._dynamo.mark_static(x, 1)
    compiled = torch.compile(run, backend=rewriting, dynamic=True)
    for eps, temperature, graphs in [(0.1, 0.5, 1), (0.1, 0.7, 1), (0.1, 2.0, 1), (0.9, 2.0, 2)]:
        torch.testing.assert_close(compiled(x, eps, temperature), run(x, eps, temperature))
        assert len(rewriting.graphs) == rewriting.applied("rms_norm") == graphs


def test_a_float_that_happens_to_be_one_does_not_vanish_in_a_match():
    def run(x, gain):
        weight = dequantize(*stored[:4], x.dtype)
        return F.linear(x * gain, weight)

    stored, x = Weight.encode(torch.randn(8, 128), "fp8_block"), torch.randn(3, 128)
    compiled = torch.compile(run, backend=Rewriting(), dynamic=True)
    for gain in (1.0, 3.0):
        torch.testing.assert_close(compiled(x, gain), run(x, gain))


def test_inductor_keeps_a_varying_float_dynamic_beside_a_rewrite():
    def run(x, temperature):
        return F.rms_norm(x, (8,)).sin() / temperature

    x, compiled = torch.randn(3, 8), torch.compile(run, backend="dsa", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=2):
        for step in range(5):
            torch.testing.assert_close(compiled(x, 0.5 + step), run(x, 0.5 + step))


def _reshaped_in_place(x):
    base = x[:, :3] * 2
    view = base[:]
    view.t_()
    return base - view


def _flex(x):
    heads = x[None, None, :, :16].sin()  # Inductor's CPU kernel fails on a view of a matrix
    return flex_attention(heads, heads + 1, heads * 2, score_mod=lambda score, b, h, i, j: score - (i - j) * 0.5)


PARTS = {  # each with what the warning calls it
    "flex_attention": _flex,
    "tag_activation_checkpoint": lambda x: checkpoint(torch.cos, x, use_reentrant=False),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "functorch": lambda x: torch.vmap(torch.dot)(x, x) + torch.func.jvp(torch.sin, (x,), (x,))[1].sum(),
    "a functorch transform": torch.func.grad(lambda x: x.sin().sum()),
    "shape in place": _reshaped_in_place,
}


def around(part):
    """Merged GEMMs before the part, and a norm after it."""
    return Projections(lambda m, x: (F.rms_norm((y := part(m.q(x))), y.shape[-1:]), m.k(x)))


@pytest.mark.parametrize("name", PARTS)
def test_the_rest_of_a_graph_is_rewritten(name, caplog, given_to_inductor):
    model, x = around(PARTS[name]), torch.randn(3, 24)
    options = {"require": ["concat_gemms", "rms_norm"]}
    torch.testing.assert_close(torch.compile(model, backend="dsa", options=options)(x), model(x))
    (warning,) = warnings_in(caplog)
    assert name in warning and name in str(dsa_compile.explain(model, x).to_dict()["notes"])


@pytest.mark.parametrize("name", ["flex_attention", "functorch"])
def test_inductor_compiles_a_part_inside_a_rewritten_graph(name):
    result = dsa_compile.verify(around(PARTS[name]), torch.randn(3, 24))
    assert result.ok and result.report.applied("concat_gemms") == 1 and "fails" not in str(result.report), result


STRANGE = {
    "a nested tensor": lambda: torch.nested.nested_tensor(
        [torch.randn(2, 24), torch.randn(5, 24)], layout=torch.jagged
    ),
    "the tensor subclass TwoTensor": lambda: TwoTensor(torch.randn(3, 24), torch.randn(3, 24)),
}


@pytest.mark.parametrize("kind", STRANGE)
def test_plain_tensors_are_rewritten_beside_others(kind, caplog):
    model, args = Projections(), (STRANGE[kind](), torch.randn(3, 24))

    def run(strange, plain):
        return model.v(strange), model.q(plain), model.k(plain), strange * 2

    got = torch.compile(run, backend="dsa", options={"require": ["concat_gemms"]})(*args)
    assert max(map(error, got, run(*args))) < 1e-5 and [kind in text for text in warnings_in(caplog)] == [True]
    with pytest.raises(DsaError, match=f"concat_gemms rewrote nothing.*{kind}"):
        dsa_compile.explain(model, args[0], options={"require": ["concat_gemms"]})


def test_a_model_that_is_sharded_with_dtensor(caplog, given_to_inductor):
    model, x = nn.Sequential(nn.RMSNorm(8), nn.Linear(8, 8), nn.Linear(8, 8), nn.RMSNorm(8)), torch.randn(3, 8)
    want = model(x)
    with one_rank():
        parallelize_module(model, init_device_mesh("cpu", (1,)), {"1": ColwiseParallel(), "2": RowwiseParallel()})
        torch.testing.assert_close(torch.compile(model, backend="dsa", options={"require": ["rms_norm"]})(x), want)
    assert ["the tensor subclass DTensor" in text for text in warnings_in(caplog)] == [True]


def test_replacing_a_weights_storage_sends_the_whole_graph_to_inductor(caplog, given_to_inductor):
    def body(m, x):
        q = m.q(x)
        m.k.weight.data = m.v.weight * 2
        return q, m.k(x)

    model, x = Projections(body), torch.randn(3, 24)
    torch.testing.assert_close(torch.compile(model, backend="dsa")(x)[1], 2 * model.v(x))
    assert ["no pass runs" in text and ".data" in text for text in warnings_in(caplog)] == [True]


def test_a_graph_that_chooses_streams_is_not_rewritten():
    def run(x):
        with torch.fx.traceback.annotate({"stream": 1}):  # as Dynamo marks the work inside `with stream:`
            return F.rms_norm(x, (8,))

    report = dsa_compile.explain(run, torch.randn(3, 8))
    assert report.applied("rms_norm") == 0 and "several streams" in report.summary()


def test_a_choice_of_attention_backend_stays_in_a_rewritten_graph(given_to_inductor, caplog):
    def run(x):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(F.rms_norm(x, (8,)), x, x)

    x = torch.randn(1, 2, 3, 8)
    torch.testing.assert_close(torch.compile(run, backend="dsa", options={"require": ["rms_norm"]})(x), run(x))
    assert "sdpa_kernel" in given_to_inductor[0].code and not warnings_in(caplog)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat([x[:, :0], x[:, :0]], -1),
        lambda x: (x[:0] @ x.T).T.reshape(3, -1) + x[:0].mean(0)[:3, None],
        lambda x: torch.add(x, x.cos(), alpha=x.shape[0]).square().mean(-1, keepdim=True).rsqrt() * x,
        lambda x: F.rms_norm(x.narrow(0, torch.tensor(1), 2), (8,)),
        lambda x: (x.abs() + 1).polygamma_(1),
        lambda x: x[0, 0].gather(0, torch.tensor(0)) * 2,
    ],
)
def test_empty_tensors_scalars_and_sizes_as_numbers(function):
    rewriting = compare(lambda x: function(F.rms_norm(x, (8,))), torch.randn(3, 8), dynamic=True)
    assert not rewriting.report.to_dict()["notes"]


def test_data_dependent_sizes_are_set_apart_once_a_pass_trips_over_them():
    def decides(graph):
        return sum(not n.meta["val"].shape[0] < 3 for n in graph.nodes if "index" in str(n.target))

    model = Projections(lambda m, x: (m.q(x), m.k(x), x[x[:, 0] > 0].sum(0)))
    rewriting = compare(model, torch.randn(5, 24), inductor=True, extensions=[Pass("decides", decides)])
    (note,) = rewriting.report.to_dict()["notes"]
    assert rewriting.applied("concat_gemms") == 1 and "depends on data" in note


def test_a_pass_that_raises_is_left_out(caplog, given_to_inductor):
    def crash(graph):
        graph.output_node().args = ((),)
        raise KeyError("oops")

    model, x, options = Projections(), torch.randn(3, 24), {"extensions": [Pass("mine", crash)]}
    torch.testing.assert_close(torch.compile(model, backend="dsa", options=options)(x), model(x))
    assert ["mine crashed with KeyError" in text for text in warnings_in(caplog)] == [True]
    assert dsa_compile.explain(model, x, options=options).applied("concat_gemms") == 1
    with pytest.raises(DsaError, match="mine crashed"):
        dsa_compile.explain(model, x, options=options | {"require": ["concat_gemms"]})


def test_inductor_gets_the_first_graph_if_it_fails_on_ours(monkeypatch, caplog, given_to_inductor):
    monkeypatch.setattr(torch_internals, "inductor", lambda *_: 1 / 0)
    model, x = Projections(), torch.randn(3, 24)
    torch.testing.assert_close(torch.compile(model, backend="dsa")(x), model(x))
    assert ["ZeroDivisionError" in text for text in warnings_in(caplog)] == [True]


def test_a_softmax_over_the_batch_is_not_taken_for_attention():
    def run(q, k, v):
        return (q @ k.transpose(-2, -1) / 2.0).softmax(1) @ v

    args = [torch.randn(4, 4, 4, 8) for _ in range(3)]
    torch.testing.assert_close(torch.compile(run, backend="dsa")(*args), run(*args))


class Looping(nn.Module):
    """Python decides from the data which experts run, and the module cannot be copied."""

    def __init__(self):
        super().__init__()
        self.experts, self.lock = nn.ModuleList(nn.RMSNorm(4) for _ in range(2)), threading.Lock()

    def forward(self, x):
        for expert, count in zip(self.experts, torch.bincount(x.argmax(1) % 2, minlength=2).tolist()):
            if count:
                x.copy_(expert(x))
        return x


def test_explain_follows_python_control_flow():
    x = torch.eye(4)
    assert dsa_compile.explain(Looping(), x).applied("rms_norm") >= 1 and x.equal(torch.eye(4))
