"""One model, and the kernels that each target's table gives it. Nothing here needs that hardware."""

import torch

import dsa_compile

model = dsa_compile.load_model("deepseek-v3.2", layers=1, device="meta")

for target in dsa_compile.TARGETS:
    for tokens in (1, 4096):
        ids, positions, requests, slots = (torch.empty(tokens, dtype=torch.int64, device="meta") for _ in range(4))
        batch = dsa_compile.Batch(positions, requests, slots, torch.empty(1, 512, dtype=torch.int32, device="meta"))
        caches = dsa_compile.allocate_caches(model, pages=512, kv_cache="fp8", target=target)
        report = dsa_compile.explain(model, ids, batch, caches, options={"target": target})
        chosen = {kernel["op"]: kernel["provider"] for kernel in report.to_dict()["kernels"]}
        print(
            f"{target:7} {tokens:4} tokens:",
            *(f"{op}={chosen[op]}" for op in ("quantized_linear", "indexer", "sparse_mla")),
        )
