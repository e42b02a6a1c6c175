import os
import shutil
import sys

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    import tests.interpreter  # noqa: F401
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    torch.manual_seed(0)
    torch._dynamo.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def device():
    """Where kernels run: the GPU, or the CPU through Triton's interpreter."""
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def every_library(monkeypatch):
    """Plans for a target as on another machine, where each vendor's library counts as installed."""
    monkeypatch.setattr("dsa_compile.backends.choose.missing", lambda provider: None)


@pytest.fixture
def cuda_kernels(monkeypatch):
    """Without a GPU, run the CUDA C++ kernels in emulation."""
    if not HAS_GPU:
        if not shutil.which("g++") or sys.platform != "linux":
            pytest.skip("emulating CUDA needs g++ on Linux")
        from tests.backends import cuda_on_cpu

        monkeypatch.setitem(sys.modules, "dsa_compile.backends.kernels.cuda.nvrtc", cuda_on_cpu)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A float32 checkpoint of each family."""
    from tests import checkpoints

    return {family: checkpoints.write(family, tmp_path_factory.mktemp(family)) for family in checkpoints.FAMILIES}
