"""`verify`, and the extension API through which the faults are planted."""

import re
from pathlib import Path

import pytest
import torch

import dsa_compile
from dsa_compile import DsaError, verify
from dsa_compile.extend import Kernel, Pass, Pattern, Target, op
from dsa_compile.testing import assert_rewrites
from tests.helpers import Rewriting, compare

aten = torch.ops.aten


def tiny(dtype=torch.float32, **caching):
    model, positions = dsa_compile.load_model("tiny", layers=2, dtype=dtype), torch.arange(40)
    batch = dsa_compile.Batch(positions, positions * 0, positions, torch.zeros(1, 1, dtype=torch.int32))
    return model, positions + 7, batch, dsa_compile.allocate_caches(model, 1, **caching)


def editing(name, edit, after="canonicalise"):
    """A pass that calls `edit` on the first node of an op."""

    def run(graph):
        edit(next(node for node in graph.nodes if name in str(node.target) and node.op == "call_function"))
        return 1

    return {"extensions": [Pass("planted", run, after)]}


@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.float32, {}), (torch.bfloat16, {"target": "sm90", "quantize": "fp8_block"})]
)
def test_our_own_passes_agree_and_nothing_changes(dtype, options):
    model, *args = tiny(dtype, kv_cache="fp8" if options else "auto")
    addresses, result = [p.data_ptr() for p in model.parameters()], verify(model, *args, options=options)
    assert result.ok and result.report.applied("indexer") == 2, result
    assert not args[2][0].latent.data.any() and addresses == [p.data_ptr() for p in model.parameters()]


def test_splits_that_a_gemm_leaves_unfilled_are_no_fault():
    model = torch.nn.Sequential(torch.nn.Linear(2048, 128, bias=False), torch.nn.RMSNorm(128)).bfloat16()
    result = verify(model, torch.randn(100, 2048).bfloat16(), options={"target": "sm90", "quantize": "fp8_block"})
    assert result.ok and result.report.applied("split_k") == 1, result


def test_a_wrong_value_is_traced_to_its_pass_and_node():
    result = verify(
        *tiny(), options=editing("silu", lambda node: setattr(node, "target", aten.relu.default), "quantize")
    )
    assert result.failed_pass == "planted" and "relu" in result.node and "layers.0.mlp" in result.node


def test_a_wrong_cache_write_is_found():
    def run(cache, slots, others, x):
        cache[slots] = x
        return others + 1

    options = editing("index_put", lambda node: node.update_arg(1, [list(node.graph.nodes)[-2].args[0]]))
    result = verify(run, torch.zeros(4, 2), torch.tensor([0]), torch.tensor([1]), torch.ones(1, 2), options=options)
    assert result.failed_pass == "planted" and "args.0 holds other values" in result.reason


@pytest.mark.parametrize(("third", "ok"), [(2.0, True), (1.5, False)])
def test_a_tie_at_the_cut_is_told_from_a_fault(third, ok):
    scores = torch.tensor([[5.0, 2.0, third, 0.0]])
    other = 3 - int(scores.topk(2).indices[0, 1])

    def swap(graph):
        picks = graph.output_node().all_input_nodes[0]
        with graph.inserting_before(graph.output_node()):
            ramp = graph.call_function(aten.arange.start_step, (0, other + 1, other))  # [0, other]
            graph.output_node().replace_input_with(picks, graph.call_function(aten.unsqueeze.default, (ramp, 0)))
        return 1

    result = verify(lambda s: s.topk(2).indices, scores, options={"extensions": [Pass("swap", swap)]})
    assert result.ok == ok and bool(result.ties) == ok
    assert ok or "more than a tie" in result.reason


def test_a_crash_is_named_and_its_graph_kept():
    def crash(graph):
        graph.output_node().args = ((),)
        raise KeyError("oops")

    result = verify(torch.nn.RMSNorm(4), torch.randn(2, 4), options={"extensions": [Pass("crash", crash, "rms_norm")]})
    assert result.failed_pass == "crash" and "KeyError" in result.reason
    assert "output([norm" in Path(re.search(r"is in (\S+);", result.reason)[1]).read_text()


@op
def hypotenuse(a, b):
    return (a * a + b * b).sqrt()


PATTERN = Pattern("hypot", hypotenuse.formula, {"a": "n", "b": "n"}, lambda a, b: hypotenuse(a, b))
ARGS = torch.randn(3, 4), torch.randn(3, 4)


def length(x, y):
    return torch.sqrt(y.T.pow(2) + x.square().T)


def test_a_users_pattern_matches_other_spellings_in_one_compile_only():
    assert_rewrites("hypot", 1, length, *ARGS, extensions=[PATTERN])
    assert_rewrites("hypot", 0, lambda x, y: torch.sqrt(x * x - y * y), *ARGS, extensions=[PATTERN])
    with pytest.raises(AssertionError, match="rewrote 1 sites, not 2"):
        assert_rewrites("hypot", 2, length, *ARGS, extensions=[PATTERN])
    assert "hypot" not in str(dsa_compile.explain(length, *ARGS))


def test_a_users_kernel_runs_and_a_wrong_one_is_caught():
    calls = []
    right = Kernel(hypotenuse, "mine", lambda a, b: calls.append(1) or torch.hypot(a, b))
    assert compare(length, *ARGS, inductor=True, extensions=[PATTERN, right]).ops == ["hypotenuse"] and len(calls) == 2
    wrong = {"extensions": [PATTERN, Kernel(hypotenuse, "mine", torch.add)]}
    assert "the mine kernel differs" in verify(length, *ARGS, options=wrong).reason
    assert torch.compile(length, backend=Rewriting(**wrong))(*ARGS).allclose((ARGS[0] + ARGS[1]).T)


def test_a_users_target_orders_kernels_and_reports_refusals():
    kernels = [
        Kernel(hypotenuse, "picky", torch.add, lambda a, b: "too small"),
        Kernel(hypotenuse, "plain", torch.hypot),
    ]
    extensions = [PATTERN, *kernels, Target("mine", "cpu", {"hypotenuse": ["picky", "plain"]})]
    (chosen,) = compare(length, *ARGS, target="mine", extensions=extensions).report.to_dict()["kernels"]
    assert chosen["provider"] == "plain" and chosen["rejected"] == [{"provider": "picky", "reason": "too small"}]
    assert compare(length, *ARGS, extensions=extensions).ops == []


def test_bad_extensions():
    for extension, message in [
        (len, "must be a Pattern"),
        (Pass("moe", len), "already a pass"),
        (Pass("x", len, "y"), "'y'"),
    ]:
        with pytest.raises(DsaError, match=message):
            dsa_compile.explain(length, *ARGS, options={"extensions": [extension]})


def miscompiling(op, wrong):
    """Has Inductor compile one op as another, behind its caches' back."""

    def edit(graph):
        for node in graph.find_nodes(op="call_function", target=op):
            node.target = wrong

    return torch._inductor.config.patch(post_grad_custom_pre_pass=edit)


def test_inductor_is_named_where_nothing_was_rewritten():
    with miscompiling(aten.sin.default, aten.cos.default):
        result = verify(torch.sin, torch.randn(2, 4))
    assert result.failed_pass == "inductor" and "result 0" in result.reason


def test_inductor_is_named_for_an_input_that_it_leaves_wrong():
    def run(state, x):
        state.copy_(state.sin())
        return torch.nn.functional.rms_norm(x, (4,))

    with miscompiling(aten.sin.default, aten.cos.default):
        result = verify(run, state := torch.ones(3), x=torch.randn(2, 4))
    assert result.failed_pass == "inductor" and "args.0 holds other values" in result.reason and state.eq(1).all()


@pytest.mark.parametrize(("wrong", "ok"), [(aten.sinh.default, True), (aten.neg.default, False)])
def test_a_choice_that_inductors_rounding_flips_is_a_tie(wrong, ok):
    def run(x, rival):
        return torch.stack([x.sin(), rival], -1).topk(1).indices

    x = torch.tensor([0.01])  # here sinh and sin differ by 3e-5 of their size, with x between them
    with miscompiling(aten.sin.default, wrong):
        result = verify(run, x, x if ok else -x / 2)
    assert (result.ok, bool(result.ties)) == (ok, ok) and (ok or "stack" in result.node)


def test_random_numbers_and_inputs_that_share_memory():
    def run(a, b):
        a.add_(torch.rand_like(a))
        return torch.nn.functional.rms_norm(b, (4,))

    both = torch.zeros(3, 4)
    assert verify(run, both[:2], both[1:]).ok and not both.any()


def _clamped(a, limit: float):
    return a.clamp(-limit, limit).sin()


def _capped(a, cap: float):
    return (a / cap).tanh() * cap


def _best(a, k: int):
    weights, ids = a.softmax(-1).topk(k)
    return weights * 2, ids


@pytest.mark.parametrize(
    ("formula", "model", "look_alike"),
    [
        (_clamped, lambda a: a.clip(min=-0.5, max=0.5).sin(), lambda a: a.clamp(-0.5, 0.7).sin()),
        (_capped, lambda a: 30 * torch.tanh(a * (1 / 30)), lambda a: 30 * torch.sigmoid(a / 30)),
        (_best, lambda a: _best(a, 2), lambda a: _best(a.T, 2)[0].T + a.softmax(0).topk(2, 0, largest=False)[1]),
    ],
)
def test_a_pattern_captures_bounds_reciprocals_and_both_halves_of_a_topk(formula, model, look_alike):
    options = {"extensions": [Pattern("mine", formula, {"a": "t d"}, formula)]}
    assert [compare(f, ARGS[0], **options).applied("mine") for f in (model, look_alike)] == [1, 0]


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (lambda a, gain: (a * (gain + 1)).sin(), "not combined with another"),
        (lambda a: (a * a.shape[-1] ** -0.5).sin(), "or a size"),
        (lambda a, gain: a.sin(), "never uses gain"),
        (lambda a: a.cumprod(-1), "cannot use cumprod"),
        (lambda a: a @ a, "tracing it"),
    ],
)
def test_a_pattern_that_would_miss_its_own_formula_is_refused(formula, reason):
    with pytest.raises(DsaError, match=reason):
        Pattern("mine", formula, {"a": "t d"}, formula)


def test_an_op_cannot_have_the_name_of_one_that_our_kernels_serve():
    def dense_mla(x):
        return x * 2

    with pytest.raises(DsaError, match="already an op called dense_mla"):
        op(dense_mla)


def test_the_name_of_a_pass_stands_for_its_rewrites():
    options = {"disable": ["fuse_rows"], "extensions": [Pass("mine", lambda graph: 0, after="fuse_gemms")]}
    entries = dsa_compile.explain(length, *ARGS, options=options).to_dict()["passes"]
    passes = [entry["pass"] for entry in entries]
    place = passes.index("mine")
    assert (passes[place - 1], passes[place + 1]) == ("fuse_gemms", "fuse_attention")
    skipped = [entry["name"] for entry in entries if entry["skipped"]]
    assert "fuse_norm" in skipped and skipped == [entry["name"] for entry in entries if entry["pass"] == "fuse_rows"]
