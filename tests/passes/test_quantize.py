import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dsa_compile
from dsa_compile.formats import writes
from dsa_compile.formats.copies import Copy, copy_of
from dsa_compile.formats.weights import Weight
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.ops.storage import dequantize
from dsa_compile.serving.explain import explain_layers
from tests.helpers import Rewriting, compare, in_runner

FORMATS = ["fp8_block", "mxfp4", "nvfp4"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("product", [F.linear, lambda x, w: x @ w.T, lambda x, w: torch.einsum("nk,btk->tbn", w, x)])
def test_dequantize_and_any_product_become_one_op(format, product):
    weight = Weight.encode(torch.randn(192, 576), format)
    rewriting = compare(lambda x: product(x, dequantize(*weight[:4], x.dtype)), torch.randn(2, 3, 576), tolerance=1e-3)
    assert rewriting.applied("quantize") == 1 and rewriting.ops == ["quantized_linear"]


def test_a_product_over_the_rows_is_declined():
    weight = Weight.encode(torch.randn(128, 256), "fp8_block")
    rewriting = compare(lambda x: x @ dequantize(*weight[:4], x.dtype), torch.randn(3, 128))
    assert rewriting.applied("quantize") == 0 and "transposed" in rewriting.reasons("quantize")


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.odd, self.chooser = (
            nn.Linear(576, 128),
            nn.Linear(576, 64),
            nn.Linear(40, 8),
            nn.Linear(576, 8),
        )

    def forward(self, x):
        return self.a(x), self.b(x), self.odd(x[:, :40]), self.chooser(x).softmax(-1).topk(2).values


@pytest.mark.parametrize(("format", "count"), [("fp8_block", 3), ("mxfp4", 2)])
def test_quantizing_at_load_uses_the_codec_and_spares_a_router(format, count):
    model, x, rewriting = Mixture(), torch.randn(3, 576), Rewriting(quantize=format)
    before, got = model.a.weight.clone(), torch.compile(model, backend=rewriting)(x)
    torch.testing.assert_close(got[0], F.linear(x, Weight.encode(before, format).decode(torch.float32), model.a.bias))
    assert got[3].equal(model(x)[3]) and model.a.weight.equal(before)
    assert (rewriting.applied("quantize_weights"), rewriting.applied("concat_gemms")) == (count, 1)
    records = {w["where"]: (w["runs_in"], w["why"]) for w in rewriting.report.to_dict()["weights"]}
    assert records["a"][0] == format and records["chooser"] == ("float32", "it steers a top-k choice")
    assert format == "fp8_block" or "groups of 32" in records["odd"][1]


@pytest.mark.parametrize(
    "choose",
    [
        lambda logits: torch.vmap(lambda row: row.topk(2).values)(logits),
        lambda logits: torch.vmap(torch.sigmoid)(logits).topk(2).values,
    ],
)
def test_a_router_is_spared_across_code_that_inductor_gets_as_it_is(choose):
    router = nn.Linear(128, 8)
    assert compare(lambda x: choose(router(x)), torch.randn(3, 128), quantize="mxfp4").applied("quantize_weights") == 0


def test_excluded_modules_are_left():
    report = dsa_compile.explain(
        Mixture(), torch.randn(3, 576), options={"quantize": "fp8_block", "quantize_exclude": ["[ao]*"]}
    )
    assert [w["where"] for w in report.to_dict()["weights"] if w["runs_in"] == "fp8_block"] == ["b"]


def fused_adamw(model):
    model.weight.grad = torch.randn_like(model.weight)
    torch.optim.AdamW([model.weight], 0.1, fused=True).step()


UPDATES = {
    "load_state_dict": lambda model: model.load_state_dict({"weight": torch.randn_like(model.weight)}),
    "through data": lambda model: model.weight.data.copy_(torch.randn_like(model.weight)),
    "one row of a view": lambda model: model.weight.data[3].fill_(9),
    "through the storage": lambda model: model.weight.untyped_storage().copy_(torch.randn(64, 128).untyped_storage()),
    "new data": lambda model: setattr(model.weight, "data", torch.randn_like(model.weight)),
    "fused AdamW": fused_adamw,
    "foreach through data": lambda model: torch._foreach_mul_([model.weight.data], -2),
}


def error_against_eager(compiled, model):
    x = torch.randn(4, 128, device=model.weight.device)
    return float((compiled(x) - model(x)).norm() / model(x).norm())


@pytest.fixture
def renewals(monkeypatch):
    seen, renew = [], Copy.renew
    monkeypatch.setattr(Copy, "renew", lambda copy, weight: seen.append(copy) or renew(copy, weight))
    return seen


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_update_is_followed_and_nothing_else_quantizes_again(device, mode, renewals):
    with mode():
        model = nn.Linear(128, 64, bias=False, device=device)
        compiled = torch.compile(model, backend=Rewriting(quantize="fp8_block"))
        error_against_eager(compiled, model)
        for name, update in UPDATES.items():
            renewals.clear()
            update(model)
            assert all(0 < error_against_eager(compiled, model) < 0.06 for _ in range(3)), name
            assert len(renewals) == 1, name


def test_list_ops_clear_the_mark_before_their_kernels_run_and_compute_as_before():
    def trained():
        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(8, 8))
        weight.grad = torch.randn(8, 8)
        for how in ({"fused": True}, {"foreach": True}):
            torch.optim.AdamW([weight], 0.1, **how).step()
        torch._foreach_lerp_([weight.data], [weight.grad], 0.5)
        return weight

    want = trained()
    writes.watch_list_ops()
    assert trained().equal(want)
    with torch.inference_mode():
        weight = torch.ones(4)
        stamp = writes.write_stamp(weight)
        with pytest.raises(RuntimeError, match="same number of tensors"):  # so the kernel has touched nothing
            torch._foreach_add_([weight], [weight, weight])
        assert writes.write_stamp(weight) is not stamp


def test_weights_that_share_a_storage_all_follow_a_write():
    flat = torch.randn(2, 64, 128)
    weights = list(flat)
    before = [copy_of("fp8_block", weight)[1].clone() for weight in weights]
    flat.data.mul_(2)
    assert all(copy_of("fp8_block", weight)[1].equal(2 * scale) for weight, scale in zip(weights, before))


def test_memory_that_numpy_can_write_is_quantized_on_every_call():
    model = nn.Linear(128, 64, bias=False)
    compiled, array = torch.compile(model, backend=Rewriting(quantize="fp8_block")), model.weight.detach().numpy()
    error_against_eager(compiled, model)
    array *= -3
    assert error_against_eager(compiled, model) < 0.06


def test_under_manual_refresh_only_refresh_renews_and_in_place(renewals):
    model = nn.Linear(128, 64, bias=False)
    compiled = torch.compile(model, backend=Rewriting(quantize="fp8_block"))
    with dsa_compile.manual_refresh():
        assert error_against_eager(compiled, model) < 0.06
        address = copy_of("fp8_block", model.weight)[0].data_ptr()
        model.weight.data.mul_(-2)
        dsa_compile.refresh(model)
        assert error_against_eager(compiled, model) < 0.06
        assert copy_of("fp8_block", model.weight)[0].data_ptr() == address and len(renewals) == 2


def test_the_attention_that_an_mxfp4_checkpoint_left_out():
    report = explain_layers(
        Source.open("glm-5", "mxfp4").plan(layers=4), {"target": "sm90", "quantize": "fp8_block"}
    ).to_dict()
    formats = {w["where"].removeprefix("layers.3."): (w["stored"], w["runs_in"]) for w in report["weights"]}
    assert formats["self_attn.kv_b_proj"] == formats["self_attn.indexer.wk"] == ("bfloat16", "fp8_block")
    assert formats["mlp.experts.down_proj"] == ("mxfp4", "mxfp4")
    assert formats["mlp.gate"] == formats["self_attn.indexer.weights_proj"] == ("bfloat16", "bfloat16")
    assert "reference" not in {kernel["provider"] for kernel in report["kernels"]}


def test_a_model_quantized_at_load_equals_one_stored_so():
    plain, stored = (
        dsa_compile.load_model("tiny", weights=w, dtype=torch.float32, layers=2) for w in ("bf16", "fp8_block")
    )
    with in_runner(Rewriting()):
        got = dsa_compile.generate(plain, [list(range(40))], max_new_tokens=1, options={"quantize": "fp8_block"})
    want = dsa_compile.generate(stored, [list(range(40))], max_new_tokens=1, backend="eager")
    assert got.tokens == want.tokens and abs(got.logprobs[0][0] - want.logprobs[0][0]) < 1e-3
