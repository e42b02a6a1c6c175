"""Seconds to the first tokens at 61 layers of real attention width and few, narrow experts, less imports and loading.

    python benchmarks/startup.py

Run it with empty TORCHINDUCTOR_CACHE_DIR, TRITON_CACHE_DIR and DG_JIT_CACHE_DIR folders for the cold figure, and again
for the warm one.
"""

import dataclasses
import importlib
import time

import torch

from dsa_compile import generate
from dsa_compile.model.config import PRESETS
from dsa_compile.model.source import Source

for module in ("torch._inductor.compile_fx", "triton"):
    importlib.import_module(module)
source = Source(
    "few experts", dataclasses.replace(PRESETS["deepseek-v3.2"], n_routed_experts=16, moe_intermediate_size=512), None
)
model = source.load(source.plan(), torch.device("cuda", 0))
torch.cuda.synchronize()
start = time.perf_counter()
for label, new in (("first token", 1), ("and a captured decode step", 3)):
    generate(model, [list(range(100))], max_new_tokens=new, kv_cache="fp8")
    print(f"{label}: {time.perf_counter() - start:.1f} s", flush=True)
