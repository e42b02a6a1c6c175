import contextlib
import importlib.util
import json
import os

import pytest
import torch

from dsa_compile.benchmarks.vllm_race import on_cpu
from dsa_compile.benchmarks.vllm_race.checkpoint import config_json
from dsa_compile.model.families.deepseek.config import PRESETS
from tests.helpers import Rewriting, in_runner

ENVIRONMENT = {"VLLM_PLUGINS": "dsa", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
ENVIRONMENT |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0", "OMP_NUM_THREADS": "1"}
ON_THIS_MACHINE = {}  # settings of every engine
if not torch.cuda.is_available():
    ENVIRONMENT |= on_cpu.ENVIRONMENT
    ON_THIS_MACHINE = on_cpu.SETTINGS


@pytest.fixture(autouse=True)
def environment(monkeypatch, pytestconfig):
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("`make test-vllm` runs these tests")
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    # Where vLLM keeps what it has learnt of each model class, which takes it half a minute.
    monkeypatch.setenv("VLLM_CACHE_ROOT", os.environ.get("VLLM_CACHE_ROOT") or str(pytestconfig.cache.mkdir("vllm")))


@pytest.fixture
def as_on_a_gpu(environment, monkeypatch):
    """vLLM's CPU platform would turn CUDA graphs off, and hide the mode that a GPU gets."""
    from vllm.platforms.cpu import CpuPlatform

    def choose_worker(config):
        config.parallel_config.worker_cls = "vllm.v1.worker.gpu_worker.Worker"

    monkeypatch.setattr(CpuPlatform, "support_static_graph_mode", staticmethod(lambda: True))
    monkeypatch.setattr(CpuPlatform, "is_sleep_mode_available", staticmethod(lambda: True))
    monkeypatch.setattr(CpuPlatform, "is_cumem_allocator_available", staticmethod(lambda: True))
    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(choose_worker))
    monkeypatch.setattr("dsa_compile.serving.vllm.checkpoints.on_gpu", lambda: True)


@pytest.fixture
def folder_of(tmp_path):
    """A folder with the config.json of a preset."""

    def write(preset="tiny", **changes):
        (folder := tmp_path / preset).mkdir(exist_ok=True)
        if preset == "kimi-k2.5":  # a language model like DeepSeek-V3, inside a model with vision
            text = config_json(PRESETS["deepseek-v3"])
            raw = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"], "text_config": text}
        else:
            raw = config_json(PRESETS[preset])
        (folder / "config.json").write_text(json.dumps(raw | changes))
        return folder

    return write


@pytest.fixture
def cpu_engine():
    if torch.cuda.is_available():
        pytest.skip("this compares tokens with a CPU's; CUDA_VISIBLE_DEVICES= runs it")


@pytest.fixture
def rewriting():
    with in_runner(backend := Rewriting()):
        yield backend


@contextlib.contextmanager
def engines(monkeypatch, **usual):
    """Gives a function that starts a `vllm.LLM` in this process."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    from vllm import LLM

    usual |= {"kv_cache_memory_bytes": 32 << 20, "max_num_batched_tokens": 48, "max_num_seqs": 4}
    usual |= {"skip_tokenizer_init": True, "max_model_len": 256, "gpu_memory_utilization": 0.02}
    with contextlib.ExitStack() as stack:

        def start(folder, **settings):
            llm = LLM(str(folder), **usual | ON_THIS_MACHINE | settings)
            stack.callback(llm.llm_engine.engine_core.shutdown)
            return llm

        yield start


@pytest.fixture
def start(monkeypatch, rewriting, cpu_engine):
    """Our passes run, and Inductor does not."""
    with engines(monkeypatch, dtype="float32") as start:
        yield start


@pytest.fixture
def start_on_gpu(monkeypatch):
    with engines(monkeypatch) as start:
        yield start
