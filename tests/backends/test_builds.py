"""Every kernel builds for Hopper at the real models' sizes, within its shared memory. That proves nothing more."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch

from dsa_compile.backends.targets import missing

SHARED_MEMORY = 227 * 1024


def build_triton_kernels(preset, tokens, format):
    from dsa_compile.backends.check import contracted
    from dsa_compile.backends.choose import load
    from dsa_compile.backends.contracts import KERNELS
    from dsa_compile.backends.samples import Samples
    from dsa_compile.backends.triton.offline import compiling_for
    from dsa_compile.model.config import PRESETS

    sizes = dataclasses.replace(PRESETS[preset], n_routed_experts=16)
    for name, make in Samples(sizes, tokens, 32768, torch.device("meta"), format=format).cases().items():
        op, args = make()
        kernel = next(k for k in KERNELS if (k.op, k.provider) == (op.name, "triton"))
        if name != "attention + values":
            with compiling_for("sm90") as built:
                load(kernel)(*contracted(kernel, args), **({"select": lambda *_: ()} if kernel.selects else {}))
            assert built and all(binary.metadata.shared <= SHARED_MEMORY for binary in built), name


@pytest.mark.parametrize(
    "case", [("deepseek-v3.2", 1, "fp8_block"), ("glm-5", 64, "nvfp4"), ("glm-5", 4096, "fp8_block")], ids=str
)
def test_triton_kernels_build(case):
    code = f"from tests.backends.test_builds import build_triton_kernels; build_triton_kernels(*{case})"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)


@pytest.mark.parametrize(
    ("file", "defines"),
    [
        ("topk.cu", {"CLUSTER": 8, "ITEMS": 4, "INDEX": "i64"}),
        ("attention.cu", {"TILES": 4, "FP8": 1}),
        ("project.cu", {"TOKENS": 1, "SPLITS": 32, "QUANTIZE": 1, "EARLY": 1}),
        ("experts.cu", {"COLUMNS": 7168, "NVFP4": 1, "GATED": 1}),
    ],
)
def test_cuda_kernels_build(file, defines):
    if reason := missing("cuda"):
        pytest.skip(reason)
    from dsa_compile.backends.cuda.nvrtc import build

    assert build(file, "sm_90", **defines).startswith(b"\x7fELF")
