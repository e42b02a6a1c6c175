"""The manual's command, on one rank: at DeepSeek-V3.2's widths on a GPU, and tiny on a CPU."""

import json
import statistics

import torch

import dsa_compile
from tests.sglang_engine.conftest import DEVICE, GREEDY, NEW, ON_GPU
from tests.sglang_engine.server import serve
from tests.vllm_engine.test_http import SETUP, write_counting_models

FLAGS = ["--kv-cache-dtype=fp8_e4m3", "--max-total-tokens=8192", "--context-length=4096"] if ON_GPU else []


def test_the_launch_command_streams_chats_scores_and_reloads(tmp_path):
    write_counting_models(first := tmp_path / "first", second := tmp_path / "second")
    ids = torch.randint(2, 400, (SETUP.config.index_topk + 60,), generator=torch.Generator().manual_seed(0))
    prompt, counting = [*ids.tolist(), 100], list(range(101, 101 + NEW))

    with serve(first, tmp_path / "server", *FLAGS) as server:

        def answer(**more):
            return json.loads(server.post("/generate", input_ids=prompt, sampling_params=GREEDY, **more))

        scored = answer(return_logprob=True, logprob_start_len=0)
        assert scored["output_ids"] == counting

        events = server.post("/v1/completions", prompt="w7 w8", max_tokens=NEW, temperature=0, stream=True)
        pieces = [json.loads(line[6:])["choices"][0]["text"] for line in events.splitlines() if line[:7] == "data: {"]
        assert "".join(pieces).split() == [f"w{i}" for i in range(9, 9 + NEW)]

        messages = [{"role": "user", "content": "w5"}]
        chat = json.loads(server.post("/v1/chat/completions", messages=messages, max_tokens=3, temperature=0))
        assert chat["choices"][0]["message"]["content"].split() == ["w3", "w4", "w5"]  # after unknown words

        assert json.loads(server.post("/update_weights_from_disk", model_path=str(second)))["success"]
        assert answer()["output_ids"] == list(range(102, 102 + 2 * NEW, 2))

    model = dsa_compile.load_model(first, device=DEVICE)
    plain = {"backend": "eager", "kv_cache": "fp8" if ON_GPU else "auto", "prefill_chunk": 32}
    want = dsa_compile.generate(model, [prompt + counting], max_new_tokens=0, prompt_logprobs=True, **plain)
    info = scored["meta_info"]
    got = [logprob for logprob, *_ in info["input_token_logprobs"][1:] + info["output_token_logprobs"]]
    gap = statistics.fmean(abs(a - b) for a, b in zip(got, want.prompt_logprobs[0], strict=True))
    print(f"mean gap to the plain model's log-probabilities: {gap:.4f}")
    assert gap < 0.06
