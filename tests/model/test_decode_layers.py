"""What `explain` shows of each family's decoding step on Hopper, at the widths of one rank."""

import dataclasses

import pytest

from dsa_compile.benchmarks.layers import rank_source
from dsa_compile.model.families.deepseek_v4.config import HEAVY, SPARSE
from dsa_compile.model.families.glm5_next.config import GLM_FLASH
from dsa_compile.serving.explain import explain_layers

# So few layers have every kind of block between them. Further iterations would only take longer to trace.
SHORT = {"hc_sinkhorn_iters": 2}
V4 = SHORT | {"num_hidden_layers": 1}
V41 = SHORT | {"compress_ratios": (2, 1, 1), "num_hidden_layers": 3, "num_nextn_predict_layers": 1}
V41 |= {"kv_source_layer_ids": (0, 1), "index_source_layer_ids": (0, 1, 2), "candidate_source_layer_id": 1}
GLM = SHORT | {"layer_types": GLM_FLASH.layer_types[2:4], "mlp_layer_types": ("dense", "sparse")}
FAMILIES = {
    "kimi-k2.5": {"num_hidden_layers": 2},
    "moonlight": {"num_hidden_layers": 2},
    "deepseek-v4-flash": V4 | {"layer_types": (SPARSE,), "num_hash_layers": 0},
    "deepseek-v4-pro": V4 | {"layer_types": (HEAVY,), "num_nextn_predict_layers": 0},
    "deepseek-v4.1-flash": V41,
    "glm-5.3-flash": GLM | {"num_hidden_layers": 2},
}


@pytest.mark.parametrize("preset", FAMILIES)
def test_nothing_of_a_decode_layer_or_a_drafter_s_is_left_to_inductor(preset):
    source = rank_source(preset, 1 if preset == "moonlight" else 8)
    config = dataclasses.replace(source.config, **FAMILIES[preset])
    model = dataclasses.replace(source, config=config).plan(mtp=config.num_nextn_predict_layers > 0)
    report = explain_layers(model, {"target": "sm90"}, tokens=2, kv_cache="fp8").to_dict()
    assert report["left_to_inductor"] == []
    assert {kernel["provider"] for kernel in report["kernels"]} == {"cuda", "triton"}
    places = {launch["where"] for launch in report["launches"]}
    assert any(place.startswith("mtp") for place in places) == (model.mtp is not None)
    assert ("layers.1.engram" in places) == (preset == "deepseek-v4.1-flash")
