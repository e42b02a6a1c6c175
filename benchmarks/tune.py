"""Measure tile sizes on this GPU and write the best to a copy of dsa_compile/backends/tuned.json.

    python benchmarks/tune.py tuned.json

Kernels overlap their neighbours, so each setting is judged by the time of the benchmark's whole block, one at a time.
"""

import functools
import json
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from dsa_compile.backends import tuning
from dsa_compile.cli.bench import run, suites, timing

GAIN = 0.997  # a smaller one is noise
EXPERTS = {"num_stages": (3, 4, 6), "num_warps": (4, 8)}
DECODE = {
    "cuda_attention": {"TILES": (1, 2, 4), "splits": (1, 2, 4, 8, 16, 32)},
    "cuda_project": {"TOKENS": (1, 2, 4, 8, 16, 32, 64)},
    "topk": {"cluster": (1, 2, 4, 8)},
    "absorb": {"BLOCK_C": (64, 128, 256), "num_warps": (4, 8)},
    "linear": {"PREFETCH": (0, 512, 1024, 2048, 4096), "num_stages": (4, 6, 8), "UNROLL": (1, 2)},
    "scores": {"programs": (132, 264, 396), "num_stages": (3, 5, 7)},
    "experts_up": EXPERTS,
    "experts_down": {"BLOCK_N": (64, 128)} | EXPERTS,
}
PREFILL = {"project": {"num_stages": (3, 4, 5), "programs": (132, 264)}}


def tune(calls: Sequence[timing.Call], tokens: int, skip: Collection[str] = ()) -> dict[str, tuning.Settings]:
    """Improve the settings that these calls use, but for the keys in `skip`, and return them."""
    tuning.used.clear()
    best, chosen = timing.microseconds(calls), {key: s for key, s in tuning.used.items() if key not in skip}
    for kernel, knobs in (DECODE if tokens <= 64 else PREFILL).items():
        for key in (key for key in chosen if key.split()[0] == kernel):
            for knob, values in knobs.items():
                times = {chosen[key][knob]: best}
                for value in (v for v in values if v not in times and (knob != "TOKENS" or v <= tokens)):
                    tuning.measured()[key] = chosen[key] | {knob: value}
                    try:
                        times[value] = timing.microseconds(calls, replays=9)
                    except Exception as error:  # out of shared memory
                        print(key, knob, value, str(error)[:80])
                    if times.get(value, best) < GAIN * best:
                        best, chosen[key] = times[value], tuning.measured()[key]
                tuning.measured()[key] = chosen[key]
                print(key, knob, {value: round(us, 1) for value, us in times.items()}, flush=True)
    return chosen


@torch.no_grad()
def main(target: str) -> None:
    done: dict[str, tuning.Settings] = {}
    for suite in ("attention", "prefill", "moe"):
        for case in run.cases(suite, None, None, None, None):
            if suite == "moe":
                forward, inputs = suites.moe_setting(case, "fp8_block")
            else:
                forward, inputs = suites.attention_setting(case)
            done |= tune([functools.partial(forward, *args) for args in inputs] * 2, case.batch, done)
            content = json.dumps({"version": 1, "device": torch.cuda.get_device_name(), "settings": done})
            Path(target).write_text(content.replace('}, "', '},\n  "').replace('gs": {', 'gs": {\n  ') + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
