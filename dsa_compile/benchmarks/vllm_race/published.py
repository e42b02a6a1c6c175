"""How each family is published: the keys of its config.json, and the names and dtypes of its quantized tensors.

A server's own model reads the race's checkpoints, so they follow the releases and not what our loader would accept.
"""

import dataclasses
import re
from typing import Any

import torch
from torch import Tensor

from ...formats.weights import PLAIN, Weight
from ...model.families.deepseek.config import foreign_keys
from ...model.families.deepseek.weight_names import PUBLISHED as HY4_NAMES
from ...model.layers import Yarn

Json = dict[str, Any]
ARCHITECTURES = {
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "deepseek_v32": "DeepseekV32ForCausalLM",
    "deepseek_v4": "DeepseekV4ForCausalLM",
    "deepseek_v41": "DeepseekV41ForCausalLM",
    "glm_moe_dsa": "GlmMoeDsaForCausalLM",
    "glm5_next": "Glm5NextForConditionalGeneration",
    "hy_v4": "HYV4ForCausalLM",
    "kimi_k25": "KimiK25ForConditionalGeneration",
}
WITH_VISION = ("deepseek_v41", "glm5_next", "kimi_k25")  # the race writes and loads only their language model
FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
E8M0_SCALES = {"scale_fmt": "ue8m0"}
MXFP8 = {"quant_algo": "MXFP8", "kv_cache_quant_algo": None}
INT4_GROUPS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4_GROUPS, "input_activations": None}},
    "ignore": ["re:.*lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
}


def _sizes(config: Any) -> Json:
    """The fields that are numbers or lists of them, which our configs name as config.json does."""
    fields = {key: value for key, value in vars(config).items() if not key.startswith(("_", "eos_"))}
    lists = {key: list(value) for key, value in fields.items() if isinstance(value, tuple) and value}
    numbers = {key: value for key, value in fields.items() if isinstance(value, int | float | str)}
    return numbers | lists | {"hidden_act": "silu", "topk_method": "noaux_tc", "tie_word_embeddings": False}


def _yarn(yarn: Yarn, *left_out: str) -> Json:
    left_out += "attention_factor", "truncate"
    return {"rope_type": "yarn"} | {
        key: value for key, value in dataclasses.asdict(yarn).items() if key not in left_out
    }


def _latent_attention(config: Any) -> Json:
    """DeepSeek-V3 and its kin, without the format."""
    raw = {key: value for key, value in _sizes(config).items() if key not in foreign_keys(config.model_type)}
    rope = {"rope_type": "default", "rope_theta": raw.pop("rope_theta")} | (_yarn(config.yarn) if config.yarn else {})
    layers = range(config.num_hidden_layers)
    if config.index_topk_freq > 1:
        raw["indexer_types"] = ["full" if config.has_indexer(i) else "shared" for i in layers]
    if config.hc_mult:
        raw["layer_types"] = ["deepseek_sparse_attention" for _ in layers]
        raw["mlp_layer_types"] = ["sparse" if config.has_experts(i) else "dense" for i in layers]
        raw["pad_token_id"] = None
    return raw | {
        "q_lora_rank": config.q_lora_rank,
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
        "num_key_value_heads": config.num_attention_heads,
        "rope_parameters": rope,
    }


def _deepseek(config: Any, format: str) -> Json:
    if format == "bf16":
        return _latent_attention(config)
    quantization: Json = FP8_BLOCKS | E8M0_SCALES
    if format == "mxfp8":
        excluded = {"exclude_modules": ["lm_head", "*linear_gate*", "*weights_proj*"]}
        quantization = {"quant_method": "modelopt", "quantization": MXFP8 | excluded}
    return _latent_attention(config) | {"quantization_config": quantization}


def _kimi_k25(config: Any, format: str) -> Json:
    text = {"model_type": "kimi_k2", "architectures": [ARCHITECTURES["deepseek_v3"]], "quantization_config": INT4}
    return {"tie_word_embeddings": False, "text_config": _latent_attention(config) | text}


def _window_attention(config: Any) -> Json:
    """What DeepSeek-V4 and V4.1 have in common."""
    routing = {"scoring_func": "sqrtsoftplus", "norm_topk_prob": True}
    rope = {"rope_scaling": _yarn(config.yarn, "mscale", "mscale_all_dim")}
    return _sizes(config) | routing | rope | {"num_key_value_heads": 1}


def _deepseek_v4(config: Any, format: str) -> Json:
    raw = _window_attention(config)
    ratio_of = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    ratios = [ratio_of[kind] for kind in raw.pop("layer_types")[: config.num_hidden_layers]]
    ratios += [0] * config.num_nextn_predict_layers
    return raw | {"compress_ratios": ratios, "expert_dtype": "fp4", "quantization_config": FP8_BLOCKS | E8M0_SCALES}


def _deepseek_v41(config: Any, format: str) -> Json:
    text: Json = _window_attention(config) | {"model_type": "deepseek_v41_text", "dspark_block_size": 5}
    text["compress_ratios"] += [0] * config.num_nextn_predict_layers
    quantization = FP8_BLOCKS | E8M0_SCALES | {"weight_block_size": [32, 32], "expert_dtype": "fp4"}
    return {"text_config": text, "quantization_config": quantization}


def _glm_flash(config: Any, format: str) -> Json:
    text, layers = _sizes(config), range(config.num_hidden_layers)
    linear = [i for i in layers if config.layer_types[i] == "linear_attention"]
    text["layer_types"] = ["linear_attention" if i in linear else "deepseek_sparse_attention" for i in layers]
    text["linear_attn_config"] = {
        "num_heads": text.pop("linear_num_heads"),
        "head_dim": text.pop("linear_head_dim"),
        "short_conv_kernel_size": text.pop("linear_conv_kernel_dim"),
        "gate_lower_bound": text.pop("linear_lower_bound"),
        "kda_layers": linear,
        "full_attn_layers": [i for i in layers if i not in linear],
    }
    flags = "mhc", "mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail", "indexer_rope_interleave"
    text |= dict.fromkeys((*flags, "index_share_for_mtp_iteration"), True)
    text |= {"model_type": "glm5_next_text", "num_key_value_heads": config.num_attention_heads, "qk_rope_head_dim": 0}
    text |= {"scoring_func": "sigmoid", "moe_router_dtype": "float32", "pad_token_id": None}
    text |= {"first_k_dense_replace": config.mlp_layer_types.count("dense"), "indexer_types": ["full" for _ in layers]}

    in_linear = "q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj", "o_proj"
    in_sparse = "kv_b_proj", "indexer.wq_b", "indexer.wk", "indexer.weights_proj"
    unquantized = ["lm_head", "model.embed_tokens"]
    for i in range(config.num_hidden_layers + config.num_nextn_predict_layers):
        unquantized += [f"model.layers.{i}.self_attn.{name}" for name in (in_linear if i in linear else in_sparse)]
    quantization = FP8_BLOCKS | {"modules_to_not_convert": unquantized}
    return {"tie_word_embeddings": False, "text_config": text, "quantization_config": quantization}


OWN_LAYOUTS = {"kimi_k25": _kimi_k25, "deepseek_v4": _deepseek_v4, "deepseek_v41": _deepseek_v41}
OWN_LAYOUTS |= {"glm5_next": _glm_flash}


def config_json(config: Any, format: str) -> Json:
    """`format` is that of the family's preset."""
    model_type = config.model_type
    common = {"model_type": model_type, "architectures": [ARCHITECTURES[model_type]], "dtype": "bfloat16"}
    return OWN_LAYOUTS.get(model_type, _deepseek)(config, format) | common | {"bos_token_id": 0, "eos_token_id": 1}


def tokenizer_files(config: Any) -> dict[str, Json]:
    """DeepSeek-V4.1 hashes n-grams of normalized tokens, so it cannot do without a tokenizer. Case is what it drops."""
    if config.model_type != "deepseek_v41":
        return {}
    distinct = config.engram_compressed_vocab_size
    words = {f"w{i}" if i < distinct else f"W{i - distinct}": i for i in range(config.vocab_size)}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"}}


def tensors(model_type: str, name: str, weight: Weight) -> dict[str, Tensor]:
    """What the files hold of one weight. They are views of it wherever that is large."""
    if weight.format == PLAIN:
        for published, ours in HY4_NAMES.items() if model_type == "hy_v4" else ():
            name = name.replace(ours, published)
        return {name: weight.data}
    assert weight.scale is not None
    if weight.base == "int4":
        shape = torch.tensor([weight.rows, weight.columns], dtype=torch.int32)
        return {f"{name}_packed": weight.data.view(torch.int32), f"{name}_scale": weight.scale, f"{name}_shape": shape}
    if model_type in ("deepseek_v4", "deepseek_v41"):
        scale = weight.scale.view if weight.scale.dtype == torch.uint8 else weight.scale.to
        data = weight.data.view(torch.int8) if weight.is_4_bit else weight.data
        return {name: data, re.sub(r"weight$", "scale", name): scale(torch.float8_e8m0fnu)}
    return {name: weight.data, name + ("_scale_inv" if weight.base == "fp8_block" else "_scale"): weight.scale}
