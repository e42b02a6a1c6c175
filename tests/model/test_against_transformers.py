"""In float32, our tokens and log-probabilities are transformers'."""

import dataclasses

import pytest
import torch

import dsa_compile
from dsa_compile.model.checkpoints.build import weight_bytes
from dsa_compile.model.checkpoints.load_model import Source
from tests import checkpoints
from tests.checkpoints import FAMILIES, PROMPTS
from tests.helpers import Rewriting, in_runner


def agrees(model, want, **settings):
    got = dsa_compile.generate(model, PROMPTS, max_new_tokens=6, ignore_eos=True, **settings)
    return got.tokens == want[0] and (torch.tensor(got.logprobs) - torch.tensor(want[1])).abs().max() < 1e-3


@pytest.fixture(scope="module")
def answers(folders):
    with torch.no_grad():
        return {family: checkpoints.oracle(folder) for family, folder in folders.items()}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("page_size", "chunk"), [(64, None), (1, 17), (16, 32)])
def test_the_plain_model(folders, answers, family, page_size, chunk):
    model = dsa_compile.load_model(folders[family])
    assert agrees(model, answers[family], backend="eager", page_size=page_size, prefill_chunk=chunk)


@pytest.mark.parametrize(("family", "attentions"), [("deepseek", 1), ("glm", 2)])
def test_every_pass_fires_once_for_each_distinct_block(folders, answers, family, attentions):
    with in_runner(rewriting := Rewriting()):
        assert agrees(dsa_compile.load_model(folders[family]), answers[family], prefill_chunk=50)
    assert len(rewriting.graphs) == attentions + 2  # and a dense MLP, and an MoE
    expected = dict.fromkeys(("indexer", "routing", "moe", "shared_expert"), 1)
    expected |= {"sparse_mla": attentions, "cache_write": attentions + 1, "concat_gemms": attentions + 2}
    assert {name: rewriting.applied(name) for name in expected} == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_through_inductor(folders, answers, family):
    assert agrees(dsa_compile.load_model(folders[family]), answers[family], prefill_chunk=50)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_wrong_indexer_rope_pairing_is_noticed(folders, answers, family):
    source = Source.open(folders[family])
    source.config = dataclasses.replace(source.config, indexer_rope_interleave=family == "deepseek")
    assert not agrees(source.load(source.plan(), torch.device("cpu")), answers[family], backend="eager")


def test_a_broken_indexer_kernel_is_noticed(folders, answers, monkeypatch):
    monkeypatch.setattr("dsa_compile.ops.indexer._scores", lambda q, weights, keys: (q @ keys.T).relu().sum(1))
    with in_runner(Rewriting()):
        assert not agrees(dsa_compile.load_model(folders["deepseek"]), answers["deepseek"])


REWRITES = {  # by `quantize` and `moe`, over the distinct graphs
    "deepseek": {"fp8_block": (9, 1), "mxfp4": (4, 1), "nvfp4": (7, 1)},
    "glm": {"fp8_block": (13, 1), "mxfp4": (5, 2), "nvfp4": (11, 1)},
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("scheme", checkpoints.SCHEMES)
def test_quantized_checkpoints(folders, tmp_path, family, scheme):
    packed, plain = checkpoints.quantized(folders[family], tmp_path / "q", scheme)
    model, want = dsa_compile.load_model(packed, dtype=torch.float32), checkpoints.oracle(plain)
    assert weight_bytes(model) <= 1.05 * (packed / "model.safetensors").stat().st_size
    assert agrees(model, want, backend="eager")
    with in_runner(rewriting := Rewriting()):
        assert agrees(model, want)
    assert (rewriting.applied("quantize"), rewriting.applied("moe")) == REWRITES[family][scheme]
    assert not any(kernel["lossy"] for kernel in rewriting.report.to_dict()["kernels"])
    assert not any("dequantize" in str(n.target) and n.meta["val"].ndim == 3 for g in rewriting.graphs for n in g.nodes)
