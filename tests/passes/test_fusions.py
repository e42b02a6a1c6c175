"""The passes that serve GPU kernels, with Triton's interpreter running those kernels."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dsa_compile
from dsa_compile.backends.checks.check import row_error
from dsa_compile.backends.tuning import linear_rules
from dsa_compile.benchmarks import blocks
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.families.deepseek.transformer import Layer
from dsa_compile.model.layers import Linear, RMSNorm
from dsa_compile.serving.explain import explain_layers
from tests.helpers import PER_HEAD_GEMMS, Rewriting, respell_per_head_gemms

FUSIONS = (
    "absorb",
    "indexer_rope",
    "physical_slots",
    "attention_combine",
    "activation_quant",
    "fuse_norm",
    "split_k",
    "overlap",
)


def explained(preset, tokens, layer, **options):
    report = explain_layers(
        Source.open(preset).plan(layers=layer + 1), {"target": "sm90"} | options, tokens, "fp8"
    ).to_dict()

    def here(entries):
        return [entry for entry in entries if entry["where"].startswith(f"layers.{layer}")]

    return {p["name"]: len(here(p["sites"])) for p in report["passes"]}, [
        (k["op"], k["provider"]) for k in here(report["kernels"])
    ]


@pytest.mark.parametrize("preset", ["deepseek-v3.2", "glm-5"])
def test_a_real_decode_layer(preset):
    counts, kernels = explained(preset, 1, 3)
    assert [counts[name] for name in FUSIONS] == [2, 1, 1, 1, 4, 3, 2, 2]
    assert [op for op, _ in kernels if op != "cache_write"] == [
        *("fused_norm", "split_linear", "row_group", "quantized_linear", "indexer", "topk", "absorb_query"),
        *("sparse_mla", "project_values", "quantized_linear", "fused_norm", "split_linear", "route", "moe"),
    ]
    assert {provider for _, provider in kernels} == {"triton", "cuda"}


@pytest.mark.parametrize(
    ("tokens", "kernels", "reason"),
    [
        (64, {}, None),
        (64, {"sparse_mla": "flash_mla"}, "flash_mla cannot combine"),
        (4096, {"sparse_mla": "cuda"}, "triton is the choice for this value GEMM"),
    ],
)
def test_splits_are_combined_only_by_the_chosen_value_gemm(tokens, kernels, reason):
    options = {"target": "sm90", "kernels": kernels}
    report = explain_layers(Source.open("glm-5").plan(layers=1), options, tokens, "fp8")
    assert report.applied("attention_combine") == (reason is None)
    assert reason is None or reason in str(report)


def test_prefill_goes_to_the_vendors():
    counts, kernels = explained("deepseek-v3.2", 4096, 3)
    assert counts["attention_combine"] == 0 and counts["split_k"] == 1
    assert {op for op, provider in kernels if provider in ("deep_gemm", "flash_mla")} == {
        "quantized_linear",
        "indexer",
        "sparse_mla",
        "moe",
    }


@pytest.mark.parametrize(
    ("tokens", "format", "fp8_cache"),
    [(1, "fp8_block", True), (3, "bf16", False), (2, "nvfp4", True), (17, "fp8_block", False)],
)
def test_a_fused_layer_keeps_the_numbers(device, tokens, format, fp8_cache):
    config = dataclasses.replace(
        PRESETS["tiny"], hidden_size=512, index_topk=128, num_experts_per_tok=8, n_group=1, topk_group=1
    )
    layer = blocks.random_block(lambda: Layer(config, True, True), format, device)
    rest = blocks.attention_inputs(blocks.Case("tiny", 1, tokens, 128, 1), device, fp8_cache)[2:]
    args = *(torch.randn(tokens, 512, device=device).bfloat16() for _ in range(2)), *rest
    rewriting = Rewriting(target="sm90")
    got = torch.compile(layer, backend=rewriting, fullgraph=True)(*args)
    want = blocks.in_float32(layer)(args[0].float(), args[1].float(), *args[2:])
    assert max(row_error(got[i], want[i]) for i in (0, 1)) < (0.02 if format == "bf16" else 0.1)
    assert got[2].sort().values.equal(want[2].sort().values)
    assert all(
        rewriting.applied(name)
        for name in ("absorb", "indexer_rope", "physical_slots", "fuse_norm", "overlap", "split_k")
    )
    assert {kernel["provider"] for kernel in rewriting.report.to_dict()["kernels"]} == {"triton"}
    assert bool(rewriting.applied("activation_quant")) == (format == "fp8_block")


def respelled_attention(monkeypatch, device, product, tokens):
    respell_per_head_gemms(monkeypatch, product)
    case, rewriting = blocks.Case("tiny", 1, tokens, 64, 1), Rewriting(target="sm90")
    block = blocks.random_block(lambda: blocks.AttentionBlock(case.config), "fp8_block", device)
    args = blocks.attention_inputs(case, device, fp8=False)
    out, _, picks = torch.compile(block, backend=rewriting, fullgraph=True)(*args)
    want = blocks.in_float32(block)(args[0].float(), args[1].float(), picks, *args[3:])[0]
    assert row_error(out, want) < 0.1
    return rewriting


@pytest.mark.parametrize("spelling", PER_HEAD_GEMMS)
def test_per_head_gemms_are_absorbed_in_other_spellings(monkeypatch, device, spelling):
    rewriting = respelled_attention(monkeypatch, device, PER_HEAD_GEMMS[spelling], tokens=3)
    assert rewriting.applied("absorb") == 2 and "by the value GEMM" in str(rewriting.report)
    assert rewriting.ops[-4:] == ["absorb_query", "sparse_mla", "project_values", "quantized_linear"]


def test_a_product_left_with_heads_first_keeps_its_meaning(monkeypatch, device):
    tokens = PRESETS["tiny"].num_attention_heads  # so that the shapes cannot tell
    rewriting = respelled_attention(monkeypatch, device, lambda x, w: torch.bmm(x.transpose(0, 1), w), tokens)
    assert "query GEMM on" not in str(rewriting.report) and rewriting.applied("absorb") == 1


class Small(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.norm, self.other, self.body = RMSNorm(512, 1e-6), RMSNorm(128, 1e-6), body
        self.a, self.b, self.c = Linear(512, 192), Linear(512, 192), Linear(192, 128)

    def forward(self, x, y):
        return self.body(self, x, y)


def fused(device, body, dtype=torch.bfloat16):
    model, rewriting = blocks.random_block(lambda: Small(body), "fp8_block", device), Rewriting(target="sm90")
    args = torch.randn(2, 2, 3, 512, device=device, dtype=dtype)
    got, want = torch.compile(model, backend=rewriting, fullgraph=True)(*(t.clone() for t in args[0])), model(*args[0])
    assert max(map(row_error, got, want)) < 0.1
    return rewriting


def test_activations_are_quantized_once_for_gemms_that_cannot_merge(device):
    rewriting = fused(device, lambda m, x, y: (m.a(x), m.b(x)))
    assert rewriting.ops == ["quantize_activations", "quantized_linear", "quantized_linear"]


def test_an_input_that_changes_is_quantized_again(device):
    assert fused(device, lambda m, x, y: (m.a(x), m.b(x.neg_()))).applied("activation_quant") == 2


def test_float32_activations_are_never_quantized(device):
    assert fused(device, lambda m, x, y: (m.a(x),), torch.float32).applied("activation_quant") == 0


@pytest.mark.parametrize(
    ("act", "left"), [(F.silu, []), (lambda g: g.sigmoid() * g, []), (F.gelu, []), (torch.sin, ["sin"])]
)
def test_an_activation_folds_into_the_quantization(device, act, left):
    rewriting = fused(device, lambda m, x, y: (m.c(m.b(x) * act(m.a(x))),))
    assert [entry["op"] for entry in rewriting.report.to_dict()["left_to_inductor"]] == left


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (lambda m, x, y: (m.a(m.norm(total := x + y)), total), ": add + norm + quantization"),
        (lambda m, x, y: (m.a(m.norm(torch.add(y[None], x[None]))),), ": add + norm + quantization"),
        (lambda m, x, y: ((total := x + y)[:, :8].T, m.norm(wide := total[None]), wide * 2), ": add + norm ("),
        (lambda m, x, y: (m.a(m.norm(torch.add(x, y, alpha=2))),), ": add + norm + quantization"),
        (lambda m, x, y: (m.a(m.norm(x + y[0])),), ": add + norm + quantization"),
        (lambda m, x, y: ((total := x + y) * 2, m.norm(total)), ": norm ("),
    ],
)
def test_what_fuses_with_a_norm(device, body, text):
    assert text in str(fused(device, body).report)


@pytest.mark.parametrize(("escapes", "splits"), [(False, 1), (True, 0)])
def test_a_gemm_splits_only_if_every_consumer_can_sum(device, escapes, splits):
    def body(m, x, y):
        out = m.a(x)
        return m.other(out[:, 32:160]), *([out] if escapes else [])

    assert fused(device, body).applied("split_k") == splits


def test_a_split_gemm_and_its_reader_agree_on_fewer_splits_for_more_tokens(device):
    linear, norm = (
        blocks.random_block(make, "fp8_block", device)
        for make in (lambda: Linear(1024, 128), lambda: RMSNorm(128, 1e-6))
    )
    rewriting = Rewriting(target="sm90")
    compiled = torch.compile(lambda x: norm(linear(x)), backend=rewriting, fullgraph=True)
    for tokens in (130, 3):
        torch._dynamo.mark_dynamic(x := torch.randn(tokens, 1024, device=device).bfloat16(), 0)
        assert row_error(compiled(x), norm(linear(x))) < 0.08
    assert len(rewriting.graphs) == rewriting.applied("split_k") == 1
    assert linear_rules.filled_splits(4, 130) < linear_rules.filled_splits(4, 3) == 4


@pytest.mark.parametrize(("dependent", "groups"), [(False, 1), (True, 0)])
def test_only_independent_rows_share_a_launch(device, dependent, groups):
    def body(m, x, y):
        first = m.norm(x)
        return first, m.other((first if dependent else y)[:, :128])

    assert fused(device, body).applied("overlap") == groups


def test_slots_of_another_table_are_not_taken_from_the_indexer(device):
    block = blocks.random_block(lambda: blocks.AttentionBlock(PRESETS["tiny"]), "bf16", device)
    hidden, _, _, angles, batch, cache = blocks.attention_inputs(blocks.Case("tiny", 1, 2, 128, 2), device, False)

    def run(table):
        picks = block.self_attn.indexer(hidden, hidden[:, :128], angles, batch, cache.keys)
        return cache.latent.locate(table, batch.requests, picks)

    counts = [
        dsa_compile.explain(run, table).applied("physical_slots")
        for table in (batch.block_table, batch.block_table.flip(0))
    ]
    assert counts == [1, 0]
