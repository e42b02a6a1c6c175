"""An EAGLE-3 drafter in the form that is published for Llama-like layers."""

import json

import torch
from safetensors.torch import load_file, save_file

TAPS = [0, 1, 2]


def write_config(folder, target):
    raw = json.loads((target / "config.json").read_text())
    raw = raw.get("text_config", raw)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"], "dtype": "bfloat16"}
    config |= {key: raw[key] for key in ("hidden_size", "vocab_size", "max_position_embeddings")}
    config |= {"num_hidden_layers": 1, "intermediate_size": 128, "head_dim": 64, "rms_norm_eps": 1e-6}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 8, "draft_vocab_size": raw["vocab_size"]}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"eagle_aux_hidden_state_layer_ids": TAPS}))
    return folder


def write_counting(folder, target):
    """For a target of the race's, which answers token n with n + 1. It has no embedding of its own.

    Its layer adds nothing. From the first tap alone, which is the embedding of a token n, its head names n + 2.
    """
    width = json.loads((write_config(folder, target) / "config.json").read_text())["hidden_size"]
    head = load_file(target / "model-ends.safetensors")["lm_head.weight"]
    shapes = {"self_attn.q_proj": (512, 2 * width), "self_attn.k_proj": (512, 2 * width)}
    shapes |= {"self_attn.v_proj": (512, 2 * width), "self_attn.o_proj": (width, 512)}
    shapes |= {"mlp.gate_proj": (128, width), "mlp.up_proj": (128, width), "mlp.down_proj": (width, 128)}
    tensors = {f"midlayer.{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}
    norms = "midlayer.hidden_norm", "midlayer.input_layernorm", "midlayer.post_attention_layernorm", "norm"
    tensors |= {f"{name}.weight": torch.ones(width) for name in norms}
    tensors |= {"fc.weight": torch.eye(width, len(TAPS) * width), "lm_head.weight": head.roll(1, 0)}
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def stand_in_for_cpu_kernels(monkeypatch):
    """vLLM's official wheel has no attention for a CPU. That of `write_counting` gives zeros anyway."""
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.v1.attention.backends import cpu_attn

    monkeypatch.setattr(RotaryEmbedding, "forward_cpu", RotaryEmbedding.forward_native)
    monkeypatch.setattr(cpu_attn, "_get_attn_isa", lambda *_, **__: "vec")
    monkeypatch.setattr(cpu_attn.CPUAttentionMetadataBuilder, "build", lambda *_, **__: None)
    monkeypatch.setattr(cpu_attn.CPUAttentionBackendImpl, "do_kv_cache_update", lambda *_, **__: None)
    monkeypatch.setattr(cpu_attn.CPUAttentionBackendImpl, "forward", lambda *_, output, **__: output.zero_())
    monkeypatch.setattr(
        "vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm",
        lambda layer, **_: setattr(layer, "cpu_linear", torch.nn.functional.linear),
    )
