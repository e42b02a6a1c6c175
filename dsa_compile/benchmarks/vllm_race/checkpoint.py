"""An FP8 checkpoint of random weights, on which rounding does not change the routing, and seldom a greedy token.

The first hidden dimensions, one for each expert, hold a code of the token that no layer writes to, and the routers read
little else. So each token has its own experts, evenly spread and chosen by a wide margin. The head favours the token
after the current one, and the drafter passes its embedding through, so all engines accept most drafts.
"""

import dataclasses
import itertools
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ...model.checkpoints import tensor_names
from ...model.checkpoints.entries import WeightEntry
from ...model.checkpoints.load_model import Source
from ...model.families.deepseek.config import Config, foreign_keys
from ...model.families.deepseek.weight_names import PUBLISHED

VERSION = 1
ARCHITECTURES = {"deepseek_v32": "DeepseekV32ForCausalLM", "glm_moe_dsa": "GlmMoeDsaForCausalLM"}
ARCHITECTURES |= {"deepseek_v3": "DeepseekV3ForCausalLM", "hy_v4": "HYV4ForCausalLM"}
UNQUANTIZED = ["lm_head", "*linear_gate*", "*weights_proj*"]  # in an MXFP8 checkpoint
EMBEDDING, CODE = 2.0, 8.0  # the spread of an embedding's values, and the height of its code
SUCCESSOR = 12.0  # the next token's logit if the layers added nothing; other logits have a spread of 1


def config_json(config: Config) -> dict[str, Any]:
    raw: dict[str, Any] = {key: value for key, value in vars(config).items() if isinstance(value, int | float | str)}
    raw = {key: value for key, value in raw.items() if key not in foreign_keys(config.model_type)}
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": raw.pop("rope_theta")}
    if config.yarn:
        yarn = dataclasses.asdict(config.yarn)
        rope |= {"rope_type": "yarn"} | {k: v for k, v in yarn.items() if k not in ("attention_factor", "truncate")}
    if config.index_topk_freq > 1:
        raw["indexer_types"] = ["full" if config.has_indexer(i) else "shared" for i in range(config.num_hidden_layers)]
    quantization: dict[str, Any] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "scale_fmt": "ue8m0",
    }
    quantization = quantization | {"weight_block_size": [128, 128]}
    if config.hc_mult:
        layers = range(config.num_hidden_layers)
        raw["layer_types"] = ["deepseek_sparse_attention" for _ in layers]
        raw["mlp_layer_types"] = ["sparse" if config.has_experts(i) else "dense" for i in layers]
        raw["pad_token_id"] = None
        declared = {"quant_algo": "MXFP8", "kv_cache_quant_algo": None, "exclude_modules": UNQUANTIZED}
        quantization = {"quant_method": "modelopt", "quantization": declared}
    return raw | {
        "architectures": [ARCHITECTURES[config.model_type]],
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "num_key_value_heads": config.num_attention_heads,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "rope_parameters": rope,
        "quantization_config": quantization,
        "race_checkpoint_version": VERSION,
    }


def _embedding(config: Config) -> Tensor:
    """A token's code names experts as the router may pick them: equally many in each of a few groups."""
    count, size = config.vocab_size, config.n_routed_experts // config.n_group
    groups = torch.rand(count, config.n_group).topk(config.topk_group).indices
    members = torch.rand(count, config.topk_group, size).topk(config.num_experts_per_tok // config.topk_group).indices
    table = torch.randn(count, config.hidden_size) * EMBEDDING
    table[:, : config.n_routed_experts] = 0
    return table.scatter_(1, (groups[..., None] * size + members).flatten(1), CODE)


def _values(name: str, shape: tuple[int, ...], config: Config, embedding: Tensor) -> Tensor:
    experts, width = config.n_routed_experts, config.hidden_size
    if len(shape) == 1:
        return torch.randn(shape) * (0.01 if "correction" in name else 0.1) + name.endswith("weight")
    values = torch.randn(shape) * shape[1] ** -0.5
    if "embed_tokens" in name:
        return embedding
    if "lm_head" in name:
        return values + embedding.roll(1, 0) * (SUCCESSOR / EMBEDDING / width)
    if name.endswith(("o_proj.weight", "down_proj.weight", "eh_proj.weight")):
        values[:experts] = 0
    if "eh_proj" in name:
        return values / 2 + torch.eye(*shape) * EMBEDDING
    if name.endswith(".gate.weight"):  # each layer reads the code in another order, which keeps the groups whole
        inner = torch.rand(config.n_group, experts // config.n_group).argsort(1)
        order = (torch.randperm(config.n_group)[:, None] * inner.shape[1] + inner).flatten()
        return values / 8 + torch.eye(*shape)[order]
    return values


def _stored(entry: WeightEntry, config: Config, embedding: Tensor) -> dict[str, Tensor]:
    (name, like), *scales = entry.tensors()
    values = _values(name, tuple(like.shape), config, embedding)
    if not scales:
        for published, ours in PUBLISHED.items():
            name = name.replace(ours, published)
        return {name: values.to(like.dtype).cpu()}
    scale = 2.0 ** round(math.log2(like.shape[1] ** -0.5 / 64))  # no library needs to round a power of two
    codes = (values / scale).clamp(-448, 448).to(like.dtype).cpu()
    ((scale_name, scale_like),) = scales
    stored = 127 + round(math.log2(scale)) if scale_like.dtype == torch.uint8 else scale
    return {name: codes, scale_name: torch.full(scale_like.shape, stored, dtype=scale_like.dtype, device="cpu")}


def plan(config: Config) -> torch.nn.Module:
    return Source("race", config, None, "mxfp8" if config.hc_mult else "fp8_block").plan(mtp=not config.hc_mult)


def is_written(folder: Path, config: Config) -> bool:
    if not (folder / "config.json").exists():
        return False
    if json.loads((folder / "config.json").read_text()) != config_json(config):
        raise ValueError(f"{folder} holds another checkpoint, or one of another version of this benchmark: remove it")
    return True


def write(folder: Path, config: Config) -> None:
    """A file for each layer. The config comes last, so a folder that has one is whole."""

    def file_of(entry: WeightEntry) -> str:
        layer = re.match(r"model\.layers\.(\d+)\.", entry.name)
        return f"model-{layer[1] if layer else 'ends'}.safetensors"

    folder.mkdir(parents=True, exist_ok=True)
    entries = sorted(tensor_names.entries(plan(config)), key=file_of)
    files: dict[str, str] = {}
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        embedding = _embedding(config)
        for file, group in itertools.groupby(entries, file_of):
            tensors = {name: value for entry in group for name, value in _stored(entry, config, embedding).items()}
            save_file(tensors, folder / file, {"format": "pt"})
            files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config_json(config), indent=1))
