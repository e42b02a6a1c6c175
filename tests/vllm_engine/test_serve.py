"""`vllm serve` with the plugin, on CPU ranks and loopback. `make test-vllm` runs this in an environment of its own."""

import functools
import re
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dsa_compile
from dsa_compile.benchmarks.vllm_race import on_cpu
from tests import checkpoints, one_card
from tests.helpers import Rewriting, in_runner
from tests.vllm_engine import test_ranks_on_gpu
from tests.vllm_engine.conftest import ON_THIS_MACHINE
from tests.vllm_engine.server import serve

NEW, CHUNK = 8, 48
_ids = torch.randint(2, 200, (9, 200), generator=torch.Generator().manual_seed(2)).tolist()
PREFIX = _ids[8][:70]  # a whole page and a part of the next
PROMPTS = [PREFIX + ids[:n] for ids, n in zip(_ids, (3, 29, 60, 111))]
PROMPTS += [ids[:n] for ids, n in zip(_ids[4:], (1, 11, 60, 150))]
pytestmark = pytest.mark.usefixtures("cpu_engine")


def generated(folder):
    model = dsa_compile.load_model(folder, dtype=torch.float32)
    return dsa_compile.generate(model, PROMPTS, max_new_tokens=NEW, ignore_eos=True, backend="eager").tokens


def served(folder, log, flags):
    flags += f" --skip-tokenizer-init --kv-cache-memory-bytes 64M --max-num-batched-tokens {CHUNK} --max-num-seqs 8"
    with serve(folder, log, flags.split()) as server:

        def complete(prompt):
            return server.answer(prompt=prompt, max_tokens=NEW)["token_ids"]

        compiles = log.read_text().count("Recompiling")
        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            tokens = list(pool.map(complete, PROMPTS))
        assert complete(PROMPTS[3])[0] == tokens[3][0]  # now most of it comes from the prefix cache
        assert server.metric("prefix_cache_hits_total") >= 128 + 64
    assert "with the dsa backend" in log.read_text() and "enable_chunked_prefill=True" in log.read_text()
    assert log.read_text().count("Recompiling") == compiles, "a request waited for the compiler"
    return tokens


@pytest.mark.parametrize(
    ("family", "scheme", "flags"),
    [
        ("deepseek", "fp8_block", f"--worker-cls {on_cpu.WORKER}"),  # through Inductor too
        ("glm", None, "--tensor-parallel-size 2"),
        ("deepseek", None, "--tensor-parallel-size 2 --enable-expert-parallel --block-size 32"),
    ],
    ids=["one-rank", "tensor", "expert"],
)
def test_concurrent_completions_give_the_tokens_of_generate(folders, tmp_path, family, scheme, flags):
    folder = checkpoints.quantized(folders[family], tmp_path / "model", scheme)[0] if scheme else folders[family]
    assert served(folder, tmp_path / "log", f"--dtype float32 {flags}") == generated(folder)


def test_a_pipeline_stage_that_begins_on_a_shared_indexer(start, folders, monkeypatch):
    from vllm import SamplingParams

    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "1,3")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    llm = start(folders["glm"], pipeline_parallel_size=2, worker_cls="tests.vllm_engine.cpu_worker.WithoutInductor")
    params = SamplingParams(max_tokens=NEW, temperature=0, ignore_eos=True)
    done = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], params, use_tqdm=False)
    got = [list(request.outputs[0].token_ids) for request in done]
    assert got == generated(folders["glm"])


def served_without_inductor(*args):
    with in_runner(Rewriting()):
        return test_ranks_on_gpu.served(*args)


def test_data_parallel_ranks_with_unequal_work_follow_one_rank(tmp_path):
    folder, environment = one_card.write_config(tmp_path / "model"), test_ranks_on_gpu.ENVIRONMENT
    settings = ON_THIS_MACHINE | {"data_parallel_size": 2}
    results = one_card.run(2, tmp_path, served_without_inductor, folder, settings, **environment)
    assert [[len(prompt) for prompt, *_ in requests] for requests, _ in results] == [[421, 281], [9]]
    one_card.assert_follows_one_rank(folder, *map(list, zip(*results[0][0], *results[1][0])))


def test_an_fp8_cache(folders, tmp_path):
    """In bfloat16, batching changes the rounding, which can tip a close choice. So the plain model rates the tokens."""
    got = served(folders["deepseek"], tmp_path / "log", "--dtype bfloat16 --kv-cache-dtype fp8")
    model = dsa_compile.load_model(folders["deepseek"], dtype=torch.bfloat16)
    plain = functools.partial(dsa_compile.generate, model, backend="eager", kv_cache="fp8", ignore_eos=True)

    def rating(answers):
        texts = [prompt + answer for prompt, answer in zip(PROMPTS, answers, strict=True)]
        scores = plain(texts, max_new_tokens=0, prompt_logprobs=True).prompt_logprobs
        return statistics.fmean(score for text in scores for score in text[-NEW:])

    own = rating(plain(PROMPTS, max_new_tokens=NEW).tokens)
    half_read = rating(plain([prompt[len(prompt) // 2 :] for prompt in PROMPTS], max_new_tokens=NEW).tokens)
    assert own - rating(got) < (own - half_read) / 4
    pages = int(re.search(r"KV cache size: ([\d,]+) tokens", (tmp_path / "log").read_text())[1].replace(",", "")) // 64
    assert pages == 64 * 2**20 // (2 * 64 * (160 + 2 * 4 + 2 * 32 + 64 + 4))
