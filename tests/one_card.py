"""Run several ranks on one GPU, or on the CPU where there is none. Such a run says nothing of speed.

NCCL refuses two ranks on one card of one host. Here each claims to be a host of its own, and they talk over loopback.
"""

import dataclasses
import faulthandler
import functools
import json
import os
import pickle
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import dsa_compile
from dsa_compile.backends.targets import default_device
from dsa_compile.benchmarks.vllm_race.checkpoint import config_json
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek.config import PRESETS

SECONDS = int(os.environ.get("DSA_RANKS_SECONDS", 400))
ENVIRONMENT = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
ENVIRONMENT |= {"NCCL_NVLS_ENABLE": "0", "NCCL_RAS_ENABLE": "0", "NCCL_DEBUG": "WARN", "MASTER_ADDR": "127.0.0.1"}
ENVIRONMENT |= {"TORCHELASTIC_RUN_ID": "one_card", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
ENVIRONMENT |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTHONUNBUFFERED": "1"}

# Four ranks can cut it between blocks of scales, and its second layer shares the first one's indexer.
CONFIG = dataclasses.replace(
    PRESETS["tiny"],
    model_type="glm_moe_dsa",
    num_hidden_layers=2,
    num_attention_heads=16,
    first_k_dense_replace=0,
    intermediate_size=512,
    moe_intermediate_size=512,
    index_topk=128,
    index_topk_freq=2,
    index_skip_topk_offset=1,
    yarn=None,
)
_ids = torch.randint(2, 512, (3, 421), generator=torch.Generator().manual_seed(3)).tolist()
PROMPTS = [ids[:length] for ids, length in zip(_ids, (421, 9, 281))]
# DeepGEMM would spend minutes in nvcc on every rank, and FlashInfer's collectives want a card for each.
KERNELS = {"quantized_linear": "triton", "indexer": "triton", "all_reduce_norm": "reference", "dispatch": "reference"}
OPTIONS = {"kernels": KERNELS} if torch.cuda.is_available() else {}


def write_config(folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config_json(CONFIG)))
    return folder


def source(folder):
    """What vLLM loads as dummy weights."""
    return Source.open(folder).with_random_weights()


def assert_follows_one_rank(folder, prompts, tokens, logprobs):
    """Rounding tips a few choices of experts and keys, so the median counts. Without one rank's experts it is 0.2."""
    whole = source(folder)
    model = whole.load(whole.plan(), default_device())
    texts = [prompt + new for prompt, new in zip(prompts, tokens, strict=True)]
    want = dsa_compile.generate(model, texts, max_new_tokens=1, prompt_logprobs=True, backend="eager").prompt_logprobs
    gaps = [[abs(a - b) for a, b in zip(got, scores[-len(got) :], strict=True)] for got, scores in zip(logprobs, want)]
    medians = [round(statistics.median(row), 3) for row in gaps]
    print(f"median gap to one rank's log-probabilities, for each prompt: {medians}")
    assert max(medians) < 0.13, gaps


def count_replays():
    """A list that grows with each replay of a CUDA graph in this process."""
    replays, replay = [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: replays.append(None) or replay(graph)
    return replays


def run(size, folder, function, *args, **environment):
    """Each rank's `function(*args)`, in a process set up as by torchrun. A failure shows the end of every log."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "job").write_bytes(pickle.dumps(functools.partial(function, *args)))
    shared = os.environ | ENVIRONMENT | {"WORLD_SIZE": str(size), "MASTER_PORT": str(port)} | environment
    logs, ranks, deadline = [folder / f"log_{rank}" for rank in range(size)], [], time.monotonic() + SECONDS
    try:
        for rank, log in enumerate(logs):
            own = shared | {"RANK": str(rank), "NCCL_HOSTID": f"host-{port}-{rank}"}
            with log.open("w") as file:
                command = [sys.executable, "-m", __name__, str(folder)]
                ranks.append(
                    subprocess.Popen(command, env=own, cwd=Path(__file__).parents[1], stdout=file, stderr=file)
                )
        while None in (codes := [r.poll() for r in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.2)
        for rank in ranks:
            rank.terminate()  # it prints where it stands
        time.sleep(2 * (None in codes))
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    if codes != [0] * size:
        ends = (f"--- rank {i}\n{log.read_text(errors='replace')[-5000:]}" for i, log in enumerate(logs))
        pytest.fail("\n".join([f"exit statuses (None: still running): {codes}", *ends]), pytrace=False)
    return [pickle.loads((folder / f"result_{rank}").read_bytes()) for rank in range(size)]


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(15, all_threads=False, chain=True)
    with torch.no_grad():
        result = pickle.loads(Path(sys.argv[1], "job").read_bytes())()
    Path(sys.argv[1], f"result_{os.environ['RANK']}").write_bytes(pickle.dumps(result))
    os._exit(0)  # NCCL's own exit waits for every CUDA graph that an engine still holds
