"""Seconds to the first token and a captured decode step, less imports and loading, and where they go.

    python -m dsa_compile.benchmarks.startup
        on the caches as they are
    python -m dsa_compile.benchmarks.startup --cold-then-warm
        in empty folders, then twice more in the same; the last is profiled

The model has 61 layers of real attention width and few, narrow experts.
"""

import argparse
import collections
import contextlib
import cProfile
import dataclasses
import importlib
import os
import pstats
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

CACHES = (
    "XDG_CACHE_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "DG_JIT_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
)


def host_milliseconds(model: Any) -> float:
    """Of a step that is not captured. With one token the GPU is always ahead, so the host sets the pace."""
    import torch

    import dsa_compile

    runner = dsa_compile.Runner(model, dsa_compile.allocate_caches(model, 2, kv_cache="fp8"))
    tokens, positions, requests, slots = (torch.zeros(1, dtype=torch.int64, device=model.device) for _ in range(4))
    batch, times = dsa_compile.Batch(positions, requests, slots, tokens.new_zeros(1, 2)), []
    for _ in range(11):
        began = time.perf_counter()
        runner.hidden(tokens, batch)
        times.append(time.perf_counter() - began)
        torch.get_device_module(model.device).synchronize()
    return 1e3 * statistics.median(times)


def start(preset: str, profiled: bool) -> None:
    import torch

    from ..backends.targets import default_device
    from ..compiler import progress
    from ..model.checkpoints.load_model import Source
    from ..model.families.deepseek.config import PRESETS
    from ..serving.generate import complete, generate
    from ..serving.scheduler import Watcher
    from ..serving.settings import Settings

    for module in ("torch._inductor.compile_fx", "triton"):
        importlib.import_module(module)
    config = PRESETS[preset]
    narrow: dict[str, Any] = {"n_routed_experts": 16, "moe_intermediate_size": min(512, config.moe_intermediate_size)}
    source, device = Source("few experts", dataclasses.replace(config, **narrow), None), default_device()
    model = source.load(source.plan(), device)
    torch.get_device_module(device).synchronize()
    steps: collections.Counter[str] = collections.Counter()
    looks: list[float] = []

    class Clock(Watcher):
        def update(self, requests: Any) -> None:
            looks.append(time.perf_counter() - began)

    def note(record: Any) -> None:
        if hasattr(record, "step"):
            steps[record.step] += record.seconds
        elif not hasattr(record, "begins"):
            print(f"  note: {record.getMessage()}")

    defaults: Any = generate.__kwdefaults__
    settings = Settings(**defaults | {"max_new_tokens": 3, "kv_cache": "fp8"})
    prompts, profile = [list(range(100))], cProfile.Profile()
    with progress.heard_by(note), profile if profiled else contextlib.nullcontext():
        began = time.perf_counter()
        result = complete(model, settings.checked(prompts, config), settings, Clock())
    print(f"first token: {looks[0]:.1f} s\nand a captured decode step: {looks[-1]:.1f} s")
    for step, seconds in steps.most_common():
        print(f"  {seconds:6.2f} s  {step}")
    print(f"  graphs traced: {torch._dynamo.utils.counters['stats']['unique_graphs']}; tokens: {result.tokens[0]}")
    began = time.perf_counter()
    complete(model, prompts, settings, Watcher())
    print(f"the same call again: {time.perf_counter() - began:.2f} s", flush=True)
    print(f"the host's time for an uncaptured step: {host_milliseconds(model):.1f} ms", flush=True)
    if profiled:
        pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(55)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cold-then-warm", action="store_true")
    parser.add_argument("--profile", action="store_true", help="list the slowest functions; this slows the start")
    parser.add_argument("--model", default="deepseek-v3.2", help="a preset")
    args = parser.parse_args()
    if not args.cold_then_warm:
        return start(args.model, args.profile)
    again = sys.executable, "-m", f"{__package__}.startup", "--model", args.model
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {name: os.path.join(folder, name) for name in CACHES}
        for title, flags in (("cold", []), ("warm", []), ("warm, under the profiler", ["--profile"])):
            print(f"== {title}", flush=True)
            subprocess.run([*again, *flags], env=env, check=True)


if __name__ == "__main__":
    main()
