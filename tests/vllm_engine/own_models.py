"""Classes that the tests name as `model_class`, and their checkpoints."""

import json

from safetensors.torch import save_file

from tests.serving import test_protocol


class FourKinds(test_protocol.Net):
    """Each layer has a cache of every kind."""

    def __init__(self, config):
        super().__init__()
        self.config = config


class Capped(FourKinds):
    def forward(self, tokens, batch, caches):
        return self.logits(self.hidden_states(tokens, batch, caches)).tanh()


def write_four_kinds(folder):
    """A checkpoint of an architecture that neither vLLM nor transformers knows. Returns its model."""
    model = test_protocol.Net().requires_grad_(False)
    config = {"model_type": "four_kinds", "architectures": ["FourKindsForCausalLM"], "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 11, "max_position_embeddings": 256}))
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


def write_llama(folder):
    """A small Llama, saved by transformers. Returns its model."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, vocab_size=200, max_position_embeddings=256, initializer_range=0.2
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    return model


def named(name):
    return {"dsa": {"model_class": f"{__name__}:{name}"}}
