"""`head_dtype` sets the dtype in which the logits are computed."""

import dataclasses

import pytest
import torch

from dsa_compile import DsaError
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek.config import PRESETS, parse_config


def model_with(device, **changes):
    source = Source("test", dataclasses.replace(PRESETS["tiny"], num_hidden_layers=1, **changes), None)
    return source.load(source.plan(), device)


@pytest.mark.parametrize(
    ("raw", "want"),
    [
        ({"model_type": "glm_moe_dsa"}, "model"),
        ({"model_type": "glm_moe_dsa", "head_dtype": "Float"}, "float32"),
        ({"model_type": "hy_v4"}, "float32"),
        ({"model_type": "hy_v4", "head_dtype": "model"}, "model"),
        ({"model_type": "hy_v4", "enable_lm_head_fp32": False}, "model"),
    ],
)
def test_the_config_sets_it_as_in_vllm(raw, want):
    assert parse_config(raw).head_dtype == want


def test_an_unknown_dtype_is_refused():
    with pytest.raises(DsaError, match="unknown head_dtype 'int8'"):
        parse_config({"model_type": "hy_v4", "head_dtype": "int8"})


@pytest.mark.parametrize("tied", [False, True])
def test_float32_logits_are_never_rounded_to_the_model_s_dtype(device, tied):
    model = model_with(device, head_dtype="float32", tie_word_embeddings=tied)
    hidden = torch.randn(3, 256, device=device).bfloat16()
    weight = (model.model.embed_tokens if tied else model.lm_head).weight
    torch.testing.assert_close(model.logits(hidden), (hidden.double() @ weight.double().T).float(), rtol=0, atol=2e-4)
    assert weight.dtype == model_with(device, tie_word_embeddings=tied).logits(hidden).dtype == torch.bfloat16


@pytest.mark.gpu
def test_a_gpu_makes_no_float32_copy_of_the_head_and_compiles_it(device):
    model = model_with(device, head_dtype="float32", vocab_size=65536)
    hidden = torch.randn(2, 256, device=device).bfloat16()
    want = model.logits(hidden)  # cuBLAS takes its workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model.logits(hidden)
    assert torch.cuda.max_memory_allocated() - before < model.lm_head.weight.nbytes
    torch.testing.assert_close(torch.compile(model.logits, backend="dsa")(hidden), want, rtol=0, atol=2e-4)
