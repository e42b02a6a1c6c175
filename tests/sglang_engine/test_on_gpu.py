"""What a CPU engine lacks: captured CUDA graphs, with padding, and our GPU kernels."""

import json
import re

import pytest
import torch

from tests import checkpoints
from tests.sglang_engine.conftest import GREEDY, PROMPTS, generated
from tests.sglang_engine.server import serve

pytestmark = pytest.mark.gpu
SAME_BITS = {"batch_invariant": True}  # in 16 bits, a token would depend on what else is in its step
GRAPHS = ["--cuda-graph-bs-decode", "1", "4", "6", "--cuda-graph-bs-prefill", "32", "64", "128"]  # others are padded
GRAPHS += ["--decode-log-interval=1"]
CASES = {
    "float32": (["--dtype=float32", "--enable-mixed-chunk", "--load-format=dsa"], {}),
    "fp8-cache": (
        ["--dtype=bfloat16", "--kv-cache-dtype=fp8_e4m3", f"--model-loader-extra-config={json.dumps(SAME_BITS)}"],
        {"dtype": torch.bfloat16, "kv_cache": "fp8", "backend": "dsa", "options": SAME_BITS},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_concurrent_requests_with_shared_prefixes_under_cuda_graphs(folders, tmp_path, case):
    flags, settings = CASES[case]
    with serve(folders["deepseek"], tmp_path, "--skip-tokenizer-init", *GRAPHS, *flags) as server:

        def answers(prompts):
            return json.loads(server.post("/generate", input_ids=prompts, sampling_params=GREEDY))

        together, again = answers(PROMPTS), answers(PROMPTS[1:4])
        for step in ("Prefill", "Decode"):
            assert re.search(f"{step} batch.*cuda graph: True", server.log.read_text())
    want = generated(folders["deepseek"], **settings).tokens
    assert [answer["output_ids"] for answer in together] == want
    assert [answer["output_ids"] for answer in again] == want[1:4]
    assert [answer["meta_info"]["cached_tokens"] for answer in again] == [64, 64, 128]


def test_new_weights_reach_the_graphs_after_the_memory_was_released(folders, tmp_path):
    folder, tensors = folders["deepseek"], checkpoints.tensors_of(folders["deepseek"])
    changed = {name: tensor.flip(0) for name, tensor in tensors.items() if "o_proj" in name or "gate.weight" in name}
    other = checkpoints.variant(folder, tmp_path / "other", tensors | changed)
    flags = ["--skip-tokenizer-init", "--dtype=float32", "--enable-mixed-chunk", "--enable-memory-saver", *GRAPHS]
    with serve(folder, tmp_path / "server", *flags) as server:

        def tokens():
            answers = json.loads(server.post("/generate", input_ids=PROMPTS, sampling_params=GREEDY))
            return [answer["output_ids"] for answer in answers]

        assert (before := tokens()) == generated(folder).tokens
        server.post("/release_memory_occupation")
        server.post("/resume_memory_occupation")
        assert json.loads(server.post("/update_weights_from_disk", model_path=str(other)))["success"]
        assert before != tokens() == generated(other).tokens
