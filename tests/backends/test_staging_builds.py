"""The small kernels around a vendor's build for real cards. The adapters' tests run them in the interpreter."""

import os
import subprocess
import sys
from types import SimpleNamespace

import torch

from dsa_compile.backends.cross_compile import compiling_for
from dsa_compile.backends.kernels.staging.around_vendors import stage, widen_scales
from dsa_compile.formats.fp8 import FP8, Activations


def build_staging_kernels():
    meta = torch.empty(8, 7168, device="meta")
    buffer = SimpleNamespace(x=meta.to(FP8), x_sf=meta.int(), topk_idx=meta.long(), topk_weights=meta)
    for target, rows in (("sm90", Activations.encode(meta)), ("sm100", None)):
        with compiling_for(target) as built:
            stage(buffer, rows, meta[:, :9].long(), meta[:, :9], 33)
            widen_scales(meta.int(), 32)
        assert len(built) == 2


def test_they_build():
    code = f"from {__name__} import *; build_staging_kernels()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)
