"""An unmodified transformers model: its GEMMs merge and its norms and RoPE are found."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import dsa_compile

sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
model, ids = LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, **sizes)).eval(), torch.randint(256, (2, 10))

result = dsa_compile.verify(model, ids, use_cache=False)
print(result.report, result, sep="\n\n")
