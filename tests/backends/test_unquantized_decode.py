"""The CUDA kernels of a decoding step on bfloat16 weights, and attention on rows that have no RoPE columns."""

import dataclasses

import pytest

from dsa_compile.backends.checks.samples import Samples
from dsa_compile.model.families.deepseek.config import PRESETS
from tests.backends.test_kernels import check

pytestmark = pytest.mark.usefixtures("cuda_kernels")


@pytest.mark.parametrize(("rank", "tokens"), [(512, 1), (256, 3)])
def test_attention_without_rope_and_values_in_bfloat16(device, rank, tokens):
    sizes = dataclasses.replace(PRESETS["tiny"], kv_lora_rank=rank, num_attention_heads=2)
    object.__setattr__(sizes, "qk_rope_head_dim", 0)  # which that family's config would refuse
    check(Samples(sizes, tokens, 100, device, format="plain", fp8_cache=False), "attention > values", "cuda")
