"""Small checkpoints of each family, written by transformers, and transformers' own answers on them."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from dsa_compile.formats.weights import Weight
from dsa_compile.model.layers.matrices import tensor_names

SIZES = {
    "vocab_size": 200,
    "hidden_size": 160,
    "intermediate_size": 192,
    "moe_intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 160,  # with RoPE's 32, one block of scales and an edge of 64 rows
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
    "index_n_heads": 16,
    "index_head_dim": 64,
    "index_topk": 12,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 1,
    "max_position_embeddings": 256,
    "eos_token_id": 1,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
FAMILIES = {
    "deepseek": ("DeepseekV32", {"num_hidden_layers": 2, "n_group": 4, "topk_group": 2, "rope_parameters": YARN}),
    "glm": ("GlmMoeDsa", {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]}),
}
KIN = {  # with other attention, or another residual
    "v3": ("DeepseekV3", FAMILIES["deepseek"][1]),
    "moonlight": ("DeepseekV3", FAMILIES["deepseek"][1] | {"q_lora_rank": None}),
    "hy4": ("HYV4", {"num_hidden_layers": 3, "swiglu_limit": 0.8, "rms_norm_eps": 0.01, "hc_eps": 0.02}),
}
_ids = torch.randint(2, 200, (3, 70), generator=torch.Generator().manual_seed(1))
PROMPTS = [row[:length].tolist() for row, length in zip(_ids, (70, 41, 5))]  # up to six times index_topk


def write(family, folder):
    name, settings = (FAMILIES | KIN)[family]
    sizes = {key: value for key, value in SIZES.items() if name != "DeepseekV3" or not key.startswith("index")}
    sizes |= {"pad_token_id": None, "bos_token_id": 0} if family == "hy4" else {}
    torch.manual_seed(0)
    model = getattr(transformers, f"{name}ForCausalLM")(getattr(transformers, f"{name}Config")(**sizes | settings))
    for key, tensor in model.state_dict().items():
        spread = 0.2 if tensor.ndim == 1 else 1 if "embed" in key else tensor.shape[-1] ** -0.5
        tensor.data.normal_(float(tensor.ndim == 1 and key.endswith(("weight", "scale"))), spread)
    model.save_pretrained(folder, max_shard_size="1MB" if family == "glm" else "1GB")
    return folder


def as_the_engines(folder):
    """transformers' model, with the eps that vLLM and SGLang give the latent norms and the indexer's."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    for name, module in model.named_modules():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = model.config.rms_norm_eps
        elif name.endswith("indexer.k_norm"):
            module.eps = 1e-6
    return model


def oracle(folder, new=6):
    """Greedy tokens and their log-probabilities, each prompt alone and with no cache."""
    model = as_the_engines(folder)
    tokens, logprobs = [], []
    for prompt in PROMPTS:
        ids, scores = list(prompt), []
        for _ in range(new):
            best = model(torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(-1).max(-1)
            ids.append(int(best.indices))
            scores.append(float(best.values))
        tokens.append(ids[len(prompt) :])
        logprobs.append(scores)
    return tokens, logprobs


def tensors_of(folder):
    return {name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}


def variant(folder, target, tensors=None, **config):
    """A copy in one file, with other tensors or config keys."""
    target.mkdir(exist_ok=True)
    save_file(tensors or tensors_of(folder), target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return target


MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
FP8_BLOCKS = {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}
SCHEMES = {
    "fp8_block": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["self_attn.indexers_proj"],
    },
    "mxfp4": {
        "quant_method": "quark",
        "global_quant_config": {"weight": MX},
        "layer_quant_config": {"*o_proj": {"weight": FP8_BLOCKS}},
        "exclude": ["lm_head", "*indexer*", r"re:.*\.(q|kv)_[ab]_proj.*", "model.layers.1.mlp.shared_experts.up_proj"],
    },
    "nvfp4": {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", "*indexer*"]}},
}


def compressed(weights, **settings):
    """A config in the words of compressed-tensors."""
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups} | settings}


def format_of(name, scheme):
    if not name.endswith(("_proj.weight", "mqa.weight", "wq_b.weight", "wk.weight")) or "weights_proj" in name:
        return None
    if scheme == "mxfp4" and "o_proj" in name:
        return "fp8_block"
    left_out = {"fp8_block": (), "mxfp4": ("self_attn", "1.mlp.shared_experts.up"), "nvfp4": ("indexer",)}[scheme]
    return None if any(part in name for part in left_out) else scheme


def quantized(folder, target, scheme):
    """A quantized copy, and a float32 copy with the same values."""
    packed, plain = {}, tensors_of(folder)
    for name, tensor in list(plain.items()):
        packed[name] = tensor
        if format := format_of(name, scheme):
            weight = Weight.encode(tensor * (0.5 + torch.rand(len(tensor) // 8).repeat_interleave(8)[:, None]), format)
            packed |= {name: weight.data, tensor_names(name, format)[1]: weight.scale}
            if format == "nvfp4":
                packed |= {
                    f"{name}_scale_2": weight.tensor_scale,
                    name.replace("weight", "input_scale"): torch.ones(()),
                }
            plain[name] = weight.decode(torch.float32)
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    stored = variant(
        folder, target / "packed", packed, **({} if scheme == "nvfp4" else {"quantization_config": SCHEMES[scheme]})
    )
    if scheme == "nvfp4":
        (stored / "hf_quant_config.json").write_text(json.dumps(SCHEMES[scheme]))
    return stored, variant(folder, target / "plain", plain)
