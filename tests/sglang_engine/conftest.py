"""`make test-sglang` runs these tests, in an environment that has SGLang."""

import atexit
import contextlib
import importlib.util
import multiprocessing
import signal
import socket

import pytest
import torch

import dsa_compile
from tests.helpers import Rewriting, in_runner
from tests.sglang_engine import stand_ins

ON_GPU = torch.cuda.is_available()
ENVIRONMENT = {"DSA_SGLANG": "1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
ENVIRONMENT |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
if not ON_GPU:
    ENVIRONMENT |= {"SGLANG_USE_CPU_ENGINE": "1"}
DEVICE = "cuda" if ON_GPU else "cpu"
SMALL = {"device": DEVICE, "chunked_prefill_size": 128, "max_running_requests": 6, "max_total_tokens": 2048}

NEW = 8
GREEDY = {"temperature": 0, "max_new_tokens": NEW, "ignore_eos": True}
_ids = torch.randint(2, 200, (9, 200), generator=torch.Generator().manual_seed(2)).tolist()
PREFIX = _ids[8][:70]  # a whole page and a part of the next
PROMPTS = [PREFIX + ids[:n] for ids, n in zip(_ids, (3, 29, 55, 111))]
PROMPTS += [ids[:n] for ids, n in zip(_ids[4:], (1, 11, 60, 150))]


@pytest.fixture(scope="package", autouse=True)
def plugin():
    """SGLang loads its plugins once in a process."""
    if importlib.util.find_spec("sglang") is None:
        pytest.skip("`make test-sglang` runs these tests")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        if not ON_GPU:
            stand_ins.install()
        from sglang.srt.plugins import load_plugins

        load_plugins()
        yield


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def generated(folder, dtype=torch.float32, model_class=None, **settings):
    """`generate`'s answers to the prompts."""
    model = dsa_compile.load_model(folder, dtype=dtype, model_class=model_class, device=DEVICE)
    return dsa_compile.generate(model, PROMPTS, max_new_tokens=NEW, ignore_eos=True, **{"backend": "eager"} | settings)


def served(engine):
    """The engine's answers to all the prompts at once."""
    return [answer["output_ids"] for answer in engine.generate(input_ids=PROMPTS, sampling_params=GREEDY)]


class Counting(Rewriting):
    """Counts the graphs of all processes."""

    def __init__(self):
        super().__init__()
        self.count = multiprocessing.get_context("fork").Value("i", 0)

    def __call__(self, *args, **kwargs):
        self.count.value += 1
        return super().__call__(*args, **kwargs)


@pytest.fixture
def rewriting():
    """Our passes run, and Inductor does not."""
    with in_runner(backend := Counting()):
        yield backend


def fail_the_test(*_):
    """SGLang's own handler would kill this process."""
    signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # each rank sends one
    pytest.fail("a process of the engine has failed")


@contextlib.contextmanager
def engine_for(folder, **settings):
    from sglang.srt.entrypoints.engine import Engine

    settings = SMALL | {"skip_tokenizer_init": True, "custom_sigquit_handler": fail_the_test} | settings
    engine = Engine(model_path=str(folder), port=free_port(), **settings)
    try:
        yield engine
    finally:
        engine.shutdown()
        atexit.unregister(engine.shutdown)


@pytest.fixture
def start(monkeypatch, rewriting):
    """Gives `engine_for`, whose processes are forked from this one, and so need not import SGLang again."""
    if ON_GPU:
        pytest.skip("CUDA does not survive a fork; CUDA_VISIBLE_DEVICES= runs this")
    torch.set_num_threads(1)  # a forked process would wait for OpenMP's threads, which it lacks
    multiprocessing.set_start_method("fork", force=True)
    monkeypatch.setattr(multiprocessing, "set_start_method", lambda *args, **kwargs: None)
    return engine_for
