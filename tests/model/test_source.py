"""Overriding a config, and random weights from a config alone."""

import pytest
import torch

from dsa_compile import DsaError, generate
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.ranks import Ranks
from dsa_compile.model.sharding import shard
from tests.checkpoints import SCHEMES, variant

CPU = torch.device("cpu")


def test_overrides_replace_keys_of_the_config(folders):
    config = Source.open(folders["deepseek"], overrides={"index_topk": 5, "rope_parameters": None}).config
    assert (config.index_topk, config.yarn, config.hidden_size) == (5, None, 160)
    with pytest.raises(DsaError, match="index_topk cannot be 0"):
        Source.open(folders["deepseek"], overrides={"index_topk": 0})
    with pytest.raises(DsaError, match="preset tiny has none"):
        Source.open("tiny", overrides={"index_topk": 5})


def test_random_weights_need_only_the_config(folders, tmp_path):
    scheme = SCHEMES["fp8_block"] | {"modules_to_not_convert": ["model.layers.2"]}
    (variant(folders["deepseek"], tmp_path, quantization_config=scheme) / "model.safetensors").unlink()
    source = Source.open(tmp_path).with_random_weights()
    model, again = (source.load(source.plan(mtp=True), CPU) for _ in range(2))
    assert model.model.layers[1].mlp.experts.formats["down_proj"] == "fp8_block"
    assert model.mtp.mlp.experts.formats["down_proj"] == "plain"
    first, second = (generate(m, [[3, 4, 5]], max_new_tokens=3, mtp=1, backend="eager") for m in (model, again))
    assert first == second and all(-20 < p < 0 for p in first.logprobs[0])
    share = source.load(shard(source.plan(), "data", Ranks(1, 2)), CPU).model.layers[1].mlp.experts
    whole = model.model.layers[1].mlp
    want = torch.cat([whole.experts.down_proj[4:].float(), whole.shared_experts.down_proj.weight[None].float()])
    assert share.holds_shared and share.down_proj.float().equal(want)
