"""The benchmark against vLLM, at a size that a CPU can run."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dsa_compile
from dsa_compile.benchmarks.vllm_race import checkpoint, results, tables
from dsa_compile.benchmarks.vllm_race.setups import TINY, Setup
from tests.vllm_engine import own_models


def race(*args):
    command = [sys.executable, "-m", "dsa_compile.benchmarks.vllm_race", *map(str, args)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=3000)


def test_every_case_runs_and_later_runs_add_to_the_results(tmp_path):
    common = tmp_path / "out", "--model=tiny", "--engines=dsa-auto", "--checkpoints", tmp_path, "--time-limit=900"
    done = race(*common, "--cases=logprobs,prefill,loaded,decode", "--profile=decode-3x70")
    assert done.returncode == 0, done.stdout + done.stderr
    written = (tmp_path / "tiny-layers2-tp1/config.json").stat().st_mtime_ns
    done = race(*common, "--cases=speculative")
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "tiny-layers2-tp1/config.json").stat().st_mtime_ns == written

    ((found,),) = (race.values() for race in json.loads((tmp_path / "out/results.json").read_text())["races"].values())
    assert {case.name for case in TINY.cases} < found.keys()
    assert found["decode-3x70"]["tokens_a_step"] == 1 and found["speculative-2x70"]["tokens_a_step"] == 4
    assert found["loaded"]["mixed_steps"] > 0 and found["kernels of decode-3x70"]["step"]
    indexers, experts = (tables.gaps(run, found["logprobs"]) for run in found["logprobs"]["faults"].values())
    assert indexers[0] < 1e-3 < 0.1 < indexers[1] and experts[0] > 0.1
    assert "| speculative-2x70 | whole step, us |" in (tmp_path / "out/results.md").read_text()


def test_a_users_class_on_a_users_checkpoint(tmp_path):
    own_models.write_llama(folder := tmp_path / "llama")
    named = "--model-class=examples/llama.py:Llama", "--engines=class-auto"
    done = race(tmp_path / "out", "--folder", folder, *named, "--cases=logprobs,decode-3x70", "--time-limit=900")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "## llama, on " in done.stdout and "| decode-3x70 | whole step, us |" in done.stdout


def test_a_users_class_is_compared_with_our_family_when_vllms_own_does_not_run(tmp_path):
    for engine, step in (("dsa-fp8", 100.0), ("class-fp8", 125.0)):
        results.add(tmp_path, "title", engine, "decode-1x1024", {"step_us": step})
    assert "| decode-1x1024 | whole step, us | 100 | 125 | 0.80x |" in (tmp_path / "results.md").read_text()


def test_bad_arguments_are_named(tmp_path):
    done = race(tmp_path, "--model=tiny", "--cases=decode-9x9")
    assert done.returncode == 1 and "error: unknown case 'decode-9x9'; known: decode, decode-1x70" in done.stderr


def test_ratios_are_against_the_better_cache_and_failures_are_listed(tmp_path):
    for engine, step, rate in (("vllm-auto", 300.0, 100.0), ("vllm-fp8", 200.0, 50.0), ("dsa-fp8", 100.0, 150.0)):
        results.add(tmp_path, "title", engine, "decode-1x1024", {"step_us": step})
        results.add(tmp_path, "title", engine, "loaded", {"tokens_a_second": rate})
    results.add(tmp_path, "title", "dsa-fp8", "prefill-128", {"error": "Traceback\nOutOfMemoryError"})
    text = (tmp_path / "results.md").read_text()
    assert "| decode-1x1024 | whole step, us | 300 | 200 | 100 | 2.00x |" in text
    assert "| loaded | new tokens a second | 100 | 50.0 | 150 | 1.50x |" in text
    assert "- dsa-fp8, prefill-128, failed: OutOfMemoryError" in text


def test_a_profile_charges_overlap_once_and_finds_a_layer():
    from dsa_compile.benchmarks.vllm_race import kernels

    assert kernels.in_order([(2, 9, "b"), (0, 5, "a"), (3, 4, "c")]) == [("a", 5, 5), ("b", 4, 7), ("c", 0, 1)]
    names = ["embed", *["norm", "gemm", "attend", "norm", "gemm"] * 4, "head"]
    assert names[slice(*kernels.one_layer(names, 4))] == ["attend", "norm", "gemm", "norm", "gemm"]


@pytest.mark.parametrize(("model", "layers"), [("tiny", 3), ("tiny-v4", 3), ("tiny-v4.1", 5)])
def test_the_checkpoint_routes_by_wide_margins_and_it_and_its_drafter_count_upwards(tmp_path, model, layers):
    setup = Setup(model, layers, 1)
    checkpoint.write(tmp_path, setup.config)
    model, margins, used = dsa_compile.load_model(tmp_path, dtype=torch.float32, mtp=True), [], set()

    def look(router, args, picks):
        best = (args[0] @ router.weight.T).topk(router.k + 1).values
        margins.append(float((best[:, -2] - best[:, -1]).min()))
        used.update(picks[1].flatten().tolist())

    for name, module in model.named_modules():
        if name.endswith(".gate") and "mtp" not in name:
            module.register_forward_hook(look)
    result = dsa_compile.generate(model, [list(range(80, 100))], max_new_tokens=5, mtp=2, backend="eager")
    assert result.tokens == [list(range(100, 105))] and result.acceptance_rate == 1
    assert min(margins) > 1 and used == set(range(8))


def test_vllms_own_models_find_each_of_their_weights_in_the_checkpoints(tmp_path):
    """So the names, shapes and dtypes that we load from the same checkpoints are the published ones."""
    depths = {"kimi-k2.5": 2, "deepseek-v4-flash": 3, "deepseek-v4.1-flash": 5, "glm-5.3-flash": 4}
    command = [
        sys.executable,
        "-m",
        "tests.vllm_engine.fake_hopper",
        tmp_path,
        *map("{0[0]}:{0[1]}".format, depths.items()),
    ]
    environment = os.environ | {"VLLM_PLUGINS": "", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "CUDA_VISIBLE_DEVICES": ""}
    environment = {name: value for name, value in environment.items() if name != "VLLM_TARGET_DEVICE"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    # A drafter shares the embedding and the head. The rest are for images, for other formats, or for other drafting.
    unneeded = r"(embed_tokens|head)\.weight$|^image_|mla_attn\.[qkv]_|wk\.weight_scale_inv$|confidence_head"
    for model in depths:
        found = json.loads((tmp_path / model / "found.json").read_text())
        assert [name for name in found["unloaded"] if not re.search(unneeded, name)] == []
        assert any(backend.startswith("moe ") for backend in found["backends"])
