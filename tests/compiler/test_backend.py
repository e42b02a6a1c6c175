import json
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import dsa_compile
from dsa_compile import DsaError
from dsa_compile.model.layers import RMSNorm
from tests.helpers import Rewriting, compare
from tests.passes.test_concat_gemms import Projections


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disabel": []}, "unknown option 'disabel'. Did you mean 'disable'"),
        ({"disable": ["concat"]}, "unknown pass 'concat'"),
        ({"disable": "moe"}, "must be a list"),
        ({"disable": ["lower"]}, "cannot be disabled"),
        ({"target": "tpu"}, "unknown target"),
        ({"quantize": "int8"}, "unknown quantize format"),
        ({"kernels": {"moe": "cutlass"}}, "unknown provider"),
        ({"kernels": {"attention": "triton"}}, "unknown op"),
        ({"require": ["moe"]}, "required pass moe rewrote nothing"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(DsaError, match=message):
        dsa_compile.explain(Projections(), torch.randn(2, 24), options=options)
    with pytest.raises(Exception, match=message):
        torch.compile(Projections(), backend="dsa", options=options)(torch.randn(2, 24))


def test_only_explain_takes_another_machines_target():
    with pytest.raises(Exception, match="only explain"):
        torch.compile(Projections(), backend="dsa", options={"target": "sm90"})(torch.randn(2, 24))


def test_a_forced_provider_that_cannot_serve_is_an_error():
    options = {"target": "sm90", "quantize": "mxfp4", "kernels": {"quantized_linear": "deep_gemm"}}
    with pytest.raises(DsaError, match="deep_gemm to run quantized_linear, but"):
        dsa_compile.explain(nn.Linear(64, 64).bfloat16(), torch.randn(2, 64).bfloat16(), options=options)


def test_a_disabled_pass_is_skipped():
    assert compare(Projections(), torch.randn(2, 24), disable=["concat_gemms"]).applied("concat_gemms") == 0


def test_explain_changes_nothing_and_takes_any_kind_of_tensor():
    def body(m, x):
        m.calls.append(1)
        x[torch.arange(1, device=x.device)] = x[1] * 0
        return m.q(x), m.k(x)

    def made():
        model = Projections(body)
        model.calls = []
        return model, torch.ones(2, 24)

    model, x = made()
    addresses = [p.data_ptr() for p in model.parameters()]
    for _ in range(10):  # more than Dynamo's limit of variants
        assert dsa_compile.explain(model, x).applied("concat_gemms") == 1
    assert x.all() and not model.calls and addresses == [p.data_ptr() for p in model.parameters()]
    for mode in (torch.device("meta"), FakeTensorMode()):
        with mode:
            model, x = made()
        assert dsa_compile.explain(model, x).applied("concat_gemms") == 1


def test_graph_breaks():
    def body(m, x):
        y = m.q(x)[:, :24] * m.k(x).sum()
        x.add_(1)
        torch._dynamo.graph_break()
        return F.rms_norm(y, (24,)), m.v(x)

    model, x = Projections(body), torch.zeros(2, 24)
    report = dsa_compile.explain(model, x)
    assert (report.applied("concat_gemms"), report.applied("rms_norm")) == (1, 1) and not x.any()
    torch.testing.assert_close(torch.compile(model, backend=Rewriting())(x.clone()), model(x))


def test_gradients_are_right_and_the_skipped_passes_are_announced(caplog):
    model, x = Projections(), torch.randn(2, 24)
    with torch.enable_grad(), caplog.at_level(logging.WARNING, "dsa_compile"):
        want, got = (
            torch.autograd.grad(torch.cat(f(x), 1).square().sum(), [*model.parameters()])
            for f in (model, torch.compile(model, backend="dsa"))
        )
    torch.testing.assert_close(got, want)
    assert "torch.no_grad()" in caplog.text


def test_a_forward_under_its_own_no_grad_is_rewritten():
    model = Projections(torch.no_grad()(lambda m, x: (m.q(x), m.k(x))))
    with torch.enable_grad():
        assert compare(model, torch.randn(2, 24), inductor=True).applied("concat_gemms") == 1
        assert torch.is_grad_enabled()


def test_an_autocast_block_inside_the_model():
    def body(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            q, k = m.q(x), m.k(x)
        return q, k, m.v(x)

    assert compare(Projections(body), torch.randn(2, 24), tolerance=0.02, inductor=True).applied("concat_gemms") == 1
    assert not torch.is_autocast_enabled("cpu")


def test_autocast():
    def body(m, x):
        with torch.autocast("cpu", enabled=False):
            v = m.v(x)
        return m.q(x), m.k(x), v

    model, x = Projections(body), torch.randn(2, 24)
    with torch.autocast("cpu", torch.bfloat16):
        assert dsa_compile.explain(model, x).applied("concat_gemms") == 1
        torch.testing.assert_close(torch.compile(model, backend="dsa")(x), model(x))


def test_float16_reduce_overhead_and_nothing_to_match():
    model, x = Projections().half(), torch.randn(2, 24).half()
    torch.testing.assert_close(torch.compile(model, backend="dsa", mode="reduce-overhead")(x), model(x))
    torch.testing.assert_close(
        torch.compile(lambda x: x * torch.tensor([2.0]), backend="dsa")(x), x * torch.tensor([2.0])
    )
    assert "nothing to do" in str(dsa_compile.explain(torch.cos, x))


def test_a_whole_model_with_no_tokens():
    model, nothing = dsa_compile.load_model("tiny", layers=2), torch.zeros(0, dtype=torch.int64)
    args = (
        nothing,
        dsa_compile.Batch(nothing, nothing, nothing, torch.zeros(1, 1).int()),
        dsa_compile.allocate_caches(model, 1),
    )
    assert torch.compile(model, backend=Rewriting())(*args).shape == (0, 512)


def test_a_float_that_dynamo_made_dynamic_is_guarded():
    x, rewriting = torch.randn(3, 8), Rewriting()
    for eps in (1e-6, 0.5, 4.0):
        norm = RMSNorm(8, eps)
        norm.weight.fill_(1)
        torch.testing.assert_close(torch.compile(norm, backend=rewriting, dynamic=True)(x), norm(x))
    assert rewriting.applied("rms_norm") == len(rewriting.graphs)


def test_control_flow_and_data_dependent_sizes_pass_through():
    def body(m, x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return m.q(y), m.k(y), x[x > 0]

    assert compare(Projections(body), torch.randn(2, 24)).applied("concat_gemms") == 1


def test_dump_dir_holds_graphs_diffs_and_a_versioned_report(tmp_path):
    dsa_compile.explain(Projections(), torch.randn(2, 24), options={"dump_dir": tmp_path})
    (diff,) = tmp_path.glob("graph_0/*.diff")
    assert diff.name.endswith("concat_gemms.diff") and diff.read_text().count("\n-linear") == 3
    assert json.loads((tmp_path / "graph_0/report.json").read_text())["version"] == 1


def test_the_report_is_logged_and_graphs_reach_torch_trace(caplog, monkeypatch):
    artifacts = {}

    def trace(kind, metadata_fn, payload_fn):
        artifacts[metadata_fn()["name"]] = payload_fn()

    monkeypatch.setattr("dsa_compile.compiler.torch_internals.trace_structured", trace)
    with caplog.at_level(logging.INFO, "dsa_compile"):
        compare(Projections(), torch.randn(2, 24))
    assert "concat_gemms: 1 applied" in caplog.text
    assert list(artifacts) == ["dsa_input", "dsa_concat_gemms", "dsa_lower"] and "= mm(" in artifacts["dsa_lower"]


def test_repeated_layers_fold_into_one_line():
    model = nn.Sequential(*(nn.RMSNorm(8) if i != 3 else nn.Tanh() for i in range(6)))
    assert "  [0-2,4-5]: RMSNorm" in str(dsa_compile.explain(model, torch.randn(2, 8)))


def test_names_from_the_model_stay_text_in_the_page():
    model = nn.ModuleDict({"</script><img src=x onerror=alert(1)>": nn.RMSNorm(8)})
    page = dsa_compile.explain(lambda x: next(iter(model.values()))(x), torch.randn(2, 8)).to_html()
    assert "onerror=alert" in page and "<img" not in page and page.count("</script>") == 2
    assert "innerHTML" not in page and 'src="' not in page


def test_the_target_may_be_named_by_its_card():
    assert dsa_compile.explain(torch.nn.RMSNorm(8), torch.randn(2, 8), options={"target": "H100"}).target == "sm90"
