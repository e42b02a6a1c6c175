import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

import dsa_compile
from dsa_compile.backends.cards import target_named
from dsa_compile.benchmarks import display
from tests import checkpoints
from tests.model import own_models
from tests.serving.test_ranks import ON_CPU

ROOT = Path(__file__).parents[2]


def test_generate_gives_transformers_tokens_as_json_alone(command, folders):
    ids = [arg for prompt in checkpoints.PROMPTS for arg in ("--prompt-ids", ",".join(map(str, prompt)))]
    status, out, err = command(
        "generate",
        folders["glm"],
        *ids,
        "--max-new-tokens",
        6,
        "--ignore-eos",
        "--dtype",
        "float32",
        "--json",
        "--explain",
    )
    assert status == 0 and json.loads(out)["tokens"] == checkpoints.oracle(folders["glm"])[0]
    assert "left to Inductor: " in err and "near miss: sparse_mla" not in err


def test_text_goes_through_the_folders_tokenizer(command, folders, tmp_path):
    folder = checkpoints.variant(folders["deepseek"], tmp_path)
    assert "no tokenizer.json" in command("generate", folder, "--prompt", "w5")[2]
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(200)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    prompts = "--prompt", "w5 w9", "--prompt-ids", "5,9"
    result = json.loads(command("generate", folder, *prompts, "--backend", "eager", "--max-new-tokens", 2, "--json")[1])
    assert result["tokens"][0] == result["tokens"][1] and result["text"][0].split() == [
        f"w{i}" for i in result["tokens"][0]
    ]


def test_a_class_in_a_file_is_explained_and_runs_on_two_ranks(command, monkeypatch, tmp_path):
    for name, value in ON_CPU.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "config.json").write_text(json.dumps(own_models.SIZES | {"dtype": "float32"}))
    model = tmp_path, "--model-class", f"{own_models.__file__}:GPT"
    assert "all_reduce" in command("explain", *model, "--tp", 2, "--layers", 1, "--target", "h100")[1]
    run = "--random-weights", "--prompt-ids", "3,4", "--prompt-logprobs", "--max-new-tokens", 1, "--backend", "eager"
    one, two = (json.loads(command("generate", *model, *run, "--json", "--tp", size)[1]) for size in (1, 2))
    assert one["tokens"] == two["tokens"]
    assert one["prompt_logprobs"][0] == pytest.approx(two["prompt_logprobs"][0], abs=1e-3)


def test_mtp_prints_the_acceptance_rate(command):
    assert (
        "acceptance rate: "
        in command("generate", "tiny", "--prompt", "hi", "--mtp", 2, "--max-new-tokens", 3, "--backend", "eager")[1]
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("generate deepseek-v3.2 --prompt-ids 1,129280", "token id 129280 in prompt 1 is out of range"),
        ("generate tiny --prompt-ids -1", "out of range"),
        ("generate tiny --prompt-ids 1 --max-new-tokens 4096", "past the model's limit of 4096"),
        ("generate tiny --prompt-ids 1,x", "takes integers"),
        ("generate tiny", "give a --prompt"),
        ("generate tiny --prompt caf\udce9", "prompt 1 is not valid UTF-8"),
        ("generate tiny --prompt a --stop=", "--stop needs some text"),
        ("generate tiny --prompt a --chat", "needs a chat template"),
        ("generate tiny --prompt-ids 1 --chat", "every prompt is token ids"),
        ("generate tiny --prompt a --top-p 1.5", "top_p must be a number from 0 to 1"),
        ("generate tiny --prompt-file nowhere.txt", "cannot read nowhere.txt"),
        ("generate ./\x1b[2J --prompt a", r"./\x1b[2J is neither"),
        ("generate tiny --prompt=", "prompt 1 is empty"),
        ("generate glm-5 --prompt-ids 1 --disable fuse", "unknown pass 'fuse'"),
        ("generate glm-5 --prompt-ids 1", "will not fit"),
        ("generate tiny --prompt-ids 1 --dtype int8", "unknown dtype"),
        ("generate tiny --prompt-ids 1 --backend eager --quantize mxfp4", "needs the dsa backend"),
        ("generate glm-5 --prompt-ids 1 --parallel data --tp 0", "--tp must be at least 1"),
        ("explain glm-5 --tp 3", "self_attn.heads is 64, which does not divide among 3 ranks"),
        ("generate ./nowhere --prompt-ids 1", "neither a folder"),
        ("explain tiny --target tpu", "unknown target"),
        ("explain tiny --weights int3", "unknown weight format"),
        ("explain tiny --html /nowhere/page.html", "existing folder"),
        ("bench attention --tp 3", "must divide"),
        ("bench layer --tp 16", "must divide o_groups"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(command, args, message):
    status, out, err = command(*args.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


def test_explain_a_real_model_for_another_machine(command, tmp_path):
    status, out, _ = command("explain", "glm-5.2", "--target", "sm90", "--json", "--html", tmp_path / "page.html")
    passes = {entry["name"]: entry["applied"] for entry in json.loads(out)["passes"]}
    assert (status, passes["indexer"], passes["sparse_mla"], passes["moe"]) == (0, 21, 78, 75)
    assert "dsa.sparse_mla" in (tmp_path / "page.html").read_text()


def test_explain_needs_only_the_config(command, folders, tmp_path):
    (checkpoints.variant(folders["glm"], tmp_path) / "model.safetensors").unlink()
    summary, detail = (command("explain", tmp_path, *flag)[1] for flag in ((), ("--detail",)))
    assert "indexer: 2 applied" in detail.removeprefix(summary) and "applied" not in summary


def test_a_target_may_be_a_card(command):
    report = json.loads(command("explain", "tiny", "--layers", 1, "--target", "h100", "--json")[1])
    assert report["target"] == "sm90"
    assert report["launches"][-1]["where"] == "model.norm"  # which is compiled apart from the layers
    names = "B200", "mi300x", "NVIDIA H100 80GB HBM3", "AMD Instinct MI355X", "RTX 5090", "sm_80", "cpu"
    assert list(map(target_named, names)) == ["sm100", "gfx942", "sm90", "gfx950", "sm120", "sm80", "cpu"]


def test_version(command):
    assert command("--version") == (0, f"dsa-compile {dsa_compile.__version__}\n", "")


def test_doctor(command):
    found = json.loads(command("doctor", "tiny", "--json")[1])
    assert found["libraries"]["torch"] == torch.__version__ or found["libraries"]["torch"] in torch.__version__
    assert (found["kernels"]["moe"]["1"] == "reference") == (found["target"] == "cpu")


def test_bench_results_as_a_table_and_a_chart(tmp_path):
    row = {"model": "glm-5", "tp": 8, "batch": 1, "context": 32768, "us": 50.0, "kernels": 10, "floor_us": 20.0}
    row |= {"baselines": {"inductor": 100.0}, "not_run": {"eager": "out of memory"}, "errors": {"dsa": 0.05}}
    cells = [next(column.cells) for column in display.table([row], "title").columns]
    assert cells == ["glm-5 tp 8, batch 1, 32K", "50.0", "10", "20.0", "100.0 (2.00x)", "out of memory", "dsa 0.050"]
    display.chart([row], "title", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_wheel_works_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    subprocess.run(
        ["cp", "-r", ROOT / "dsa_compile", ROOT / "pyproject.toml", ROOT / "README.md", source.mkdir() or source],
        check=True,
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site", source], check=True
    )
    for pattern in ("**/*.cu", "**/*.cuh", "**/*.json", "**/*.html"):
        assert (
            len(list((tmp_path / "site/dsa_compile").glob(pattern)))
            == len(list((ROOT / "dsa_compile").glob(pattern)))
            > 0
        )
    args = [sys.executable, tmp_path / "site/bin/dsa-compile", "explain", "tiny", "--layers", "1", "--detail"]
    done = subprocess.run(
        args, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")}, capture_output=True, text=True, check=True
    )
    assert "sparse_mla: 1 applied" in done.stdout
