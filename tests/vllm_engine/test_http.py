"""The manual's first command, on one rank: at DeepSeek-V3.2's widths on a GPU, and tiny on a CPU."""

import json
import statistics

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import dsa_compile
from dsa_compile.backends.targets import default_device
from dsa_compile.benchmarks.vllm_race import checkpoint
from dsa_compile.benchmarks.vllm_race.setups import Setup
from tests.vllm_engine import documented
from tests.vllm_engine.server import serve

GPU, NEW = torch.cuda.is_available(), 12
SETUP = Setup("deepseek-v3.2", 2, 8) if GPU else Setup("tiny", 2, 1)
if GPU:  # vLLM sizes the cache itself, from a profile
    FLAGS = "--enable-sleep-mode --gpu-memory-utilization=0.5"
else:
    FLAGS = "--kv-cache-memory-bytes=64M --max-num-batched-tokens=48 --max-num-seqs=4"


def write_counting_models(first, second):
    """The first answers token n with n + 1, and the second with n + 2. Token n is the word `wn`."""
    checkpoint.write(first, SETUP.config)
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(SETUP.config.vocab_size)}, unk_token="w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(first / "tokenizer.json"))
    (first / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    second.mkdir()
    ends = load_file(first / "model-ends.safetensors")
    save_file(ends | {"lm_head.weight": ends["lm_head.weight"].roll(1, 0)}, second / "model-ends.safetensors")
    for file in first.iterdir():
        if not (second / file.name).exists():
            (second / file.name).symlink_to(file)


def test_the_documented_command_streams_chats_scores_drafts_reloads_and_sleeps(tmp_path, monkeypatch):
    write_counting_models(first := tmp_path / "first", second := tmp_path / "second")
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")  # for reloading and sleep
    _, _, flags = next(each for each in documented.commands() if "--speculative-config" in each[2])
    ids = torch.randint(2, 400, (SETUP.config.index_topk + 60,), generator=torch.Generator().manual_seed(0))
    prompt, counting = [*ids.tolist(), 100], list(range(101, 101 + NEW))

    with serve(first, tmp_path / "log", [*flags, "--tensor-parallel-size=1", *FLAGS.split()]) as server:
        assert "with the dsa backend" in server.log.read_text()
        compiles = server.log.read_text().count("Recompiling")

        def tokens():
            return server.answer(prompt=prompt, max_tokens=NEW)["token_ids"]

        def logprobs():
            answer = server.answer(prompt=prompt, max_tokens=NEW, logprobs=0, prompt_logprobs=0)
            of_prompt = [each[str(token)]["logprob"] for token, each in zip(prompt[1:], answer["prompt_logprobs"][1:])]
            assert answer["token_ids"] == counting
            return of_prompt + answer["logprobs"]["token_logprobs"]

        scored = logprobs()
        assert server.metric("spec_decode_num_accepted_tokens_total") >= NEW // 2

        events = server.post("/v1/completions", prompt="w7 w8", max_tokens=NEW, temperature=0, stream=True)
        pieces = [json.loads(line[6:])["choices"][0]["text"] for line in events.splitlines() if line[:7] == "data: {"]
        assert len(pieces) > 1 and "".join(pieces).split() == [f"w{i}" for i in range(9, 9 + NEW)]

        chat = server.answer("/v1/chat/completions", messages=[{"role": "user", "content": "w5"}], max_tokens=3)
        assert chat["message"]["content"].split() == ["w3", "w4", "w5"]  # the template ends in unknown words

        server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(second)})
        assert tokens() == list(range(102, 102 + 2 * NEW, 2))
        server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(first)})
        assert tokens() == counting

        for level in (1, 2):  # a CPU worker ignores both
            server.post(f"/sleep?level={level}")
            server.post("/wake_up")
            if level == 2:
                server.post("/collective_rpc", method="reload_weights")
            accepted = server.metric("spec_decode_num_accepted_tokens_total")
            assert tokens() == counting
            assert server.metric("spec_decode_num_accepted_tokens_total") >= accepted + NEW // 2
        assert logprobs() == scored
        assert server.log.read_text().count("Recompiling") == compiles, "a request waited for the compiler"

    model = dsa_compile.load_model(first, device=default_device())
    plain = {"backend": "eager", "kv_cache": "fp8", "prefill_chunk": 32}
    (want,) = dsa_compile.generate(
        model, [prompt + counting], max_new_tokens=0, prompt_logprobs=True, **plain
    ).prompt_logprobs
    gap = statistics.fmean(abs(a - b) for a, b in zip(scored, want, strict=True))
    print(f"mean gap to the plain model's log-probabilities: {gap:.4f}")
    assert gap < 0.06
