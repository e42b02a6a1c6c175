"""What one process leaves in torch's compile caches must never mislead the next."""

import subprocess
import sys

import pytest
import torch

import dsa_compile
from dsa_compile import CacheLayout, PagedCache
from dsa_compile.extend import Kernel
from dsa_compile.formats.weights import Weight


def start(call):
    return subprocess.Popen([sys.executable, "-c", f"from tests.compiler.test_across_processes import *; {call}"])


@torch.no_grad()
def run(kind, quantize, gain):
    """One function and the same shapes each time, with another layout, format or version of a kernel."""
    linear, x = torch.nn.Linear(128, 128, bias=False), torch.randn(2, 128)
    cache = PagedCache.allocate(CacheLayout(kind, 128, 16), 1, torch.float32, "cpu")
    kernel = Kernel("quantized_linear", "library", lambda x, weight, bias: gain * x @ weight.decode(x.dtype).T)
    options = {"quantize": quantize, "extensions": [kernel]}
    torch.compile(lambda x: cache.write(torch.arange(2), linear(x)), backend="dsa", options=options)(x)
    want = PagedCache.allocate(cache.layout, 1, torch.float32, "cpu")
    want.write(torch.arange(2), gain * x @ Weight.encode(linear.weight, quantize).decode(x.dtype).T)
    assert cache.data.equal(want.data)
    return torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]


def test_a_shared_cache_never_gives_stale_code(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    interrupted = "import os; os.replace = os.rename = lambda *_: os._exit(9); run('fp8_keys', 'fp8_block', 1)"
    assert start(interrupted).wait() == 9  # killed as it was about to publish its first cache entry
    assert start("assert not run('fp8_keys', 'fp8_block', 1)").wait() == 0
    changes = "assert run('fp8_keys', 'fp8_block', 2); run('fp8_latent', 'fp8_block', 1); run('fp8_keys', 'mxfp4', 1)"
    assert start(changes).wait() == 0


def test_a_changed_private_api_names_the_supported_versions(monkeypatch):
    monkeypatch.setattr("dsa_compile.compiler.torch_internals.TracingContext", object)
    with pytest.raises(dsa_compile.DsaError, match=r"changed an API that we use .* supported: 2\.11 to"):
        dsa_compile.explain(torch.nn.RMSNorm(4), torch.ones(2, 4))
