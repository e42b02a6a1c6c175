"""What a CPU engine lacks: captured CUDA graphs, with padding, and our GPU kernels."""

import json

import pytest
import torch

from tests.sglang_engine.conftest import GREEDY, PROMPTS, generated
from tests.sglang_engine.server import serve

pytestmark = pytest.mark.gpu
SAME_BITS = {"batch_invariant": True}  # in 16 bits, a token would depend on what else is in its step
CASES = {
    "float32": (["--dtype=float32"], {}),
    "fp8-cache": (
        ["--dtype=bfloat16", "--kv-cache-dtype=fp8_e4m3", f"--model-loader-extra-config={json.dumps(SAME_BITS)}"],
        {"dtype": torch.bfloat16, "kv_cache": "fp8", "backend": "dsa", "options": SAME_BITS},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_concurrent_requests_with_shared_prefixes_under_cuda_graphs(folders, tmp_path, case):
    flags, settings = CASES[case]
    graphs = ["--cuda-graph-bs-decode", "1", "4", "6", "--decode-log-interval=1"]  # 2, 3 and 5 requests are padded
    with serve(folders["deepseek"], tmp_path, "--skip-tokenizer-init", *graphs, *flags) as server:

        def answers(prompts):
            return json.loads(server.post("/generate", input_ids=prompts, sampling_params=GREEDY))

        together, again = answers(PROMPTS), answers(PROMPTS[1:4])
        assert "cuda graph: True" in server.log.read_text()
    want = generated(folders["deepseek"], **settings).tokens
    assert [answer["output_ids"] for answer in together] == want
    assert [answer["output_ids"] for answer in again] == want[1:4]
    assert [answer["meta_info"]["cached_tokens"] for answer in again] == [64, 64, 128]
