"""A kernel loads its weights before its PDL wait only when no launch can still be writing them."""

import dataclasses
from unittest import mock

import pytest
import torch

import dsa_compile
from dsa_compile.backends.checks.check import row_error
from dsa_compile.benchmarks import blocks
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.families.deepseek.transformer import Layer
from dsa_compile.model.layers import Linear
from tests.helpers import Rewriting

META = torch.device("meta")


def preloads(module, *args):
    return dsa_compile.explain(module, *args, options={"target": "sm90"}).applied("preload_weights")


@pytest.mark.parametrize(("tokens", "count"), [(1, 6), (300, 0)])
def test_a_layer_preloads_four_gemms_the_value_gemm_and_the_shared_expert(tokens, count):
    case = blocks.Case("deepseek-v3.2", 8, tokens, 4096, 1)
    layer = blocks.random_block(lambda: Layer(case.config, True, True), "fp8_block", META)
    assert preloads(layer, *blocks.attention_inputs(case, META, fp8=True)) == count


class Rescaled(torch.nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.proj = how, Linear(256, 256)

    def forward(self, x):
        if self.how == "before":
            self.proj.weight_scale_inv.mul_(2)
        result = self.proj(x)
        if self.how == "after":
            self.proj.weight_scale_inv.mul_(2)
        return result


@pytest.mark.parametrize(("how", "count"), [("never", 1), ("before", 0), ("after", 0)])
def test_a_weight_that_the_graph_writes_is_not_preloaded(how, count):
    module = blocks.random_block(lambda: Rescaled(how), "fp8_block", META)
    with torch.no_grad():
        assert preloads(module, torch.empty(1, 256, dtype=torch.bfloat16, device=META)) == count


@pytest.mark.usefixtures("cuda_kernels")
def test_a_layer_on_the_cuda_kernels_keeps_its_numbers(device, monkeypatch):
    """Its one graph serves a context longer than the top-k, and one so short that the indexer's queries are skipped."""
    installed = mock.patch("dsa_compile.backends.choose.missing", lambda name: name not in ("triton", "cuda") or None)
    monkeypatch.setattr("tests.helpers.only_triton", lambda: installed)
    widths = {"hidden_size": 512, "q_lora_rank": 128, "kv_lora_rank": 128, "moe_intermediate_size": 128}
    counts = {"num_attention_heads": 1, "n_routed_experts": 4, "num_experts_per_tok": 4, "index_topk": 64}
    monkeypatch.setitem(PRESETS, "small", dataclasses.replace(PRESETS["glm-5"], **widths, **counts))
    case, rewriting = blocks.Case("small", 1, 1, 128, 1), Rewriting(target="sm90")
    layer = blocks.random_block(lambda: Layer(case.config, True, True), "fp8_block", device)
    hidden, residual, _, angles, batch, cache = blocks.attention_inputs(case, device, fp8=True)
    compiled, reference = torch.compile(layer, backend=rewriting, fullgraph=True), blocks.in_float32(layer)
    for step in (
        batch,
        batch._replace(positions=batch.positions - 64, slots=batch.block_table[0, :1].long() * 64 + 63),
    ):
        got = compiled(hidden, residual, None, angles, step, cache)
        want = reference(hidden.float(), residual.float(), got[2], angles, step, cache)
        assert row_error(got[0], want[0]) < 0.1 and row_error(got[1], want[1]) < 0.05
    assert got[2][0].sort().values.tolist() == list(range(64)) and rewriting.applied("skip_unread") == 1
    on_cuda = {kernel["op"] for kernel in rewriting.report.to_dict()["kernels"] if kernel["provider"] == "cuda"}
    assert on_cuda >= {"quantized_linear", "split_linear", "indexer", "route", "moe"}
    assert rewriting.applied("preload_weights") == 6
