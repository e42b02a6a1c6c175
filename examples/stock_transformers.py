"""An unmodified transformers model: its dense, masked attention becomes absorbed sparse attention."""

import torch
from transformers import DeepseekV32Config, DeepseekV32ForCausalLM, StaticCache

import dsa_compile

sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 32}
sizes |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "index_n_heads": 16,
}
config = DeepseekV32Config(num_hidden_layers=2, first_k_dense_replace=1, index_topk=8, **sizes)
model, ids = DeepseekV32ForCausalLM(config).eval(), torch.randint(256, (1, 41))

cache = StaticCache(config, max_cache_len=64)
with torch.no_grad():
    model(ids[:, :40], past_key_values=cache)

result = dsa_compile.verify(model, ids[:, 40:], past_key_values=cache)  # one decode step
print(result.report, result, sep="\n\n")
