import contextlib
import functools
import importlib.util
from unittest import mock

import pytest

from tests.helpers import Rewriting, in_runner

ENVIRONMENT = {"VLLM_PLUGINS": "dsa", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
ENVIRONMENT |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("`make test-vllm` runs these tests")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def rewriting():
    with in_runner(backend := Rewriting()):
        yield backend


@pytest.fixture(scope="session")
def kernels_overridden_once():
    """A CPU worker searches every loaded module for kernels to replace, and trips over numba's once ngram has run."""
    platform = pytest.importorskip("vllm.platforms.cpu").CpuPlatform
    once = staticmethod(functools.cache(platform.register_triton_kernel_overrides))
    with mock.patch.object(platform, "register_triton_kernel_overrides", once):
        yield


@pytest.fixture
def start(monkeypatch, rewriting, kernels_overridden_once):
    """Starts a `vllm.LLM` in this process. Our passes run, and Inductor does not."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    from vllm import LLM

    usual = {"dtype": "float32", "kv_cache_memory_bytes": 32 << 20, "max_num_batched_tokens": 48, "max_num_seqs": 4}
    usual |= {"skip_tokenizer_init": True, "max_model_len": 256, "gpu_memory_utilization": 0.02}
    with contextlib.ExitStack() as stack:

        def start(folder, **settings):
            llm = LLM(str(folder), **usual | settings)
            stack.callback(llm.llm_engine.engine_core.shutdown)
            return llm

        yield start
