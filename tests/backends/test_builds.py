"""Every kernel builds for each target at the real models' sizes, within its shared memory. That proves nothing more."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch

from dsa_compile.backends.check import contracted
from dsa_compile.backends.choose import load
from dsa_compile.backends.contracts import KERNELS
from dsa_compile.backends.offline import compiling_for
from dsa_compile.backends.samples import Samples
from dsa_compile.backends.targets import missing
from dsa_compile.model.config import PRESETS

META = torch.device("meta")
SHARED_KB = {"sm80": 163, "sm90": 227, "sm100": 227, "sm120": 99, "gfx942": 64, "gfx950": 160}


def in_a_compiling_process(call):
    """This one has Triton's interpreter switched on."""
    code = f"from tests.backends.test_builds import *; {call}"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)


def built_for(samples, case, target="sm90"):
    op, args = samples.cases()[case]()
    kernel = next(k for k in KERNELS if (k.op, k.provider) == (op.name, "triton"))
    with compiling_for(target) as built:
        load(kernel)(*contracted(kernel, args), **({"select": lambda *_: ()} if kernel.selects else {}))
    return built


def build_triton_kernels(target, preset, tokens, format):
    sizes = dataclasses.replace(PRESETS[preset], n_routed_experts=16)
    samples = Samples(sizes, tokens, 32768, META, format=format, target=target)
    for case in samples.cases().keys() - {"attention + values", "routed experts"}:
        assert max(binary.metadata.shared for binary in built_for(samples, case, target)) <= SHARED_KB[target] * 1024, (
            case
        )


@pytest.mark.parametrize(
    "case",
    [
        *((target, "deepseek-v3.2", 1, "fp8_block") for target in SHARED_KB),
        *((target, "glm-5", 4096, "fp8_block") for target in SHARED_KB),
        ("sm90", "glm-5", 4096, "plain"),
        ("sm90", "glm-5", 64, "nvfp4"),
        ("sm80", "glm-5", 64, "nvfp4"),
    ],
    ids=str,
)
def test_triton_kernels_build(case):
    in_a_compiling_process(f"build_triton_kernels(*{case})")


@pytest.mark.parametrize(
    ("file", "defines"),
    [
        ("topk.cu", {"CLUSTER": 8, "ITEMS": 4, "PAGE": 64, "INDEX": "i64"}),
        ("attention.cu", {"TILES": 2, "FP8": 1}),
        ("wide_attention.cu", {"FP8": 1}),
        ("wide_attention.cu", {"FP8": 0}),
        ("project.cu", {"TOKENS": 1, "SPLITS": 32, "QUANTIZE": 1, "EARLY": 1}),
        ("experts.cu", {"COLUMNS": 7168, "NVFP4": 1, "GATED": 1}),
    ],
)
def test_cuda_kernels_build(file, defines):
    if reason := missing("cuda"):
        pytest.skip(reason)
    from dsa_compile.backends.cuda.nvrtc import build

    for architecture in ("sm_90a", "sm_100", "sm_120") if file == "topk.cu" else ("sm_90a",):
        assert build(file, architecture, **defines).startswith(b"\x7fELF")


def count_triton_variants():
    def variants(steps):
        samples = (Samples(PRESETS["tiny"], step % 17 + 1, 128 + 64 * step, META, step % 17 + 1) for step in steps)
        cases = "add + norm", "query GEMM", "key write", "indexer", "absorb", "routing"
        return {binary.hash for each in samples for case in cases for binary in built_for(each, case)}

    early, later = variants(range(17)), variants(range(17, 200))
    assert later <= early and len(early) <= 16, (len(early), len(later))


def test_growing_lengths_and_batches_build_a_fixed_set_of_kernels():
    in_a_compiling_process("count_triton_variants()")
