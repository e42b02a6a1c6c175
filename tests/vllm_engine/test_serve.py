"""`vllm serve` with the plugin, on CPU ranks and loopback. `make test-vllm` runs this in an environment of its own."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests import checkpoints, one_card
from tests.helpers import Rewriting, in_runner
from tests.vllm_engine import test_ranks_on_gpu

BIN, NEW, CHUNK = Path(sys.executable).parent, 8, 48
_ids = torch.randint(2, 200, (9, 200), generator=torch.Generator().manual_seed(2)).tolist()
PREFIX = _ids[8][:70]  # a whole page and a part of the next
PROMPTS = [PREFIX + ids[:n] for ids, n in zip(_ids, (3, 29, 60, 111))]
PROMPTS += [ids[:n] for ids, n in zip(_ids[4:], (1, 11, 60, 150))]
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def server(folder, log, flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags += f" --host 127.0.0.1 --port {port} --skip-tokenizer-init --kv-cache-memory-bytes 64M"
    flags += f" --max-num-batched-tokens {CHUNK} --max-num-seqs 8"
    with log.open("w") as file:
        command, env = [BIN / "vllm", "serve", folder, *flags.split()], os.environ | {"TORCH_LOGS": "recompiles"}
        process = subprocess.Popen(command, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 1200
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-8000:]
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def complete(url, prompt):
    body = {"prompt": prompt, "max_tokens": NEW, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    return json.load(HTTP.open(request, timeout=300))["choices"][0]["token_ids"]


def generated(folder, flags):
    ids = [arg for prompt in PROMPTS for arg in ("--prompt-ids", ",".join(map(str, prompt)))]
    command = [BIN / "dsa-compile", "generate", folder, *ids, f"--max-new-tokens={NEW}", "--ignore-eos", "--json"]
    return json.loads(subprocess.run(command + flags.split(), capture_output=True, check=True).stdout)["tokens"]


def served(folder, log, flags):
    with server(folder, log, flags) as url:
        compiles = log.read_text().count("Recompiling")
        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            tokens = list(pool.map(lambda prompt: complete(url, prompt), PROMPTS))
        assert complete(url, PROMPTS[3])[0] == tokens[3][0]  # now most of it comes from the prefix cache
        metrics = HTTP.open(f"{url}/metrics", timeout=60).read().decode()
    assert float(re.search(r"^vllm:prefix_cache_hits_total\S* (\S+)", metrics, re.M)[1]) >= 128 + 64
    assert "with the dsa backend" in log.read_text() and "enable_chunked_prefill=True" in log.read_text()
    assert log.read_text().count("Recompiling") == compiles, "a request waited for the compiler"
    return tokens


@pytest.mark.parametrize(
    ("family", "scheme", "flags"),
    [
        ("deepseek", "fp8_block", ""),
        ("glm", None, "--tensor-parallel-size 2"),
        ("deepseek", None, "--tensor-parallel-size 2 --enable-expert-parallel --block-size 32"),
    ],
    ids=["one-rank", "tensor", "expert"],
)
def test_concurrent_completions_give_the_tokens_of_generate(folders, tmp_path, family, scheme, flags):
    folder = checkpoints.quantized(folders[family], tmp_path / "model", scheme)[0] if scheme else folders[family]
    assert served(folder, tmp_path / "log", f"--dtype float32 {flags}") == generated(folder, "--dtype float32")


def test_a_pipeline_stage_that_begins_on_a_shared_indexer(start, folders, monkeypatch):
    from vllm import SamplingParams

    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "1,3")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    llm = start(folders["glm"], pipeline_parallel_size=2)
    llm.collective_rpc("execute_dummy_batch")  # on a CPU, vLLM 0.32 skips the run that makes a stage's input buffers
    params = SamplingParams(max_tokens=NEW, temperature=0, ignore_eos=True)
    done = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], params, use_tqdm=False)
    got = [list(request.outputs[0].token_ids) for request in done]
    assert got == generated(folders["glm"], "--dtype float32 --backend eager")


def served_without_inductor(*args):
    with in_runner(Rewriting()):
        return test_ranks_on_gpu.served(*args)


def test_data_parallel_ranks_with_unequal_work_follow_one_rank(tmp_path):
    folder, environment = one_card.write_config(tmp_path / "model"), test_ranks_on_gpu.ENVIRONMENT
    results = one_card.run(2, tmp_path, served_without_inductor, folder, {"data_parallel_size": 2}, **environment)
    assert [[len(prompt) for prompt, *_ in requests] for requests, _ in results] == [[421, 281], [9]]
    one_card.assert_follows_one_rank(folder, *map(list, zip(*results[0][0], *results[1][0])))


def test_an_fp8_cache(folders, tmp_path):
    """In bfloat16, batching changes the rounding, which can tip a close choice."""
    got = served(folders["deepseek"], tmp_path / "log", "--dtype bfloat16 --kv-cache-dtype fp8")
    want = generated(folders["deepseek"], "--dtype bfloat16 --kv-cache fp8")
    assert sum(a == b for a, b in zip(got, want)) >= 6
    pages = int(re.search(r"KV cache size: ([\d,]+) tokens", (tmp_path / "log").read_text())[1].replace(",", "")) // 64
    assert pages == 64 * 2**20 // (2 * 64 * (160 + 2 * 4 + 2 * 32 + 64 + 4))
