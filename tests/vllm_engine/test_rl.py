"""What an RL loop asks of a server: each token's experts, and new weights from a trainer in another process."""

import base64
import functools
import io

import numpy as np
import pytest
import torch

import dsa_compile
from dsa_compile.benchmarks.vllm_race import checkpoint
from dsa_compile.benchmarks.vllm_race.setups import Setup
from dsa_compile.formats.weights import Weight
from tests import checkpoints
from tests.vllm_engine.server import serve

NEW, ROUTER = 12, "model.layers.1.mlp.gate.picks"


def test_routed_experts_are_those_of_generate_and_a_trainer_replays_them(start, folders):
    from vllm import SamplingParams

    llm, model = start(folders["glm"], enable_return_routed_experts=True), dsa_compile.load_model(folders["glm"])
    settings = {"max_new_tokens": 4, "ignore_eos": True, "backend": "eager", "return_picks": "experts"}
    want = dsa_compile.generate(model, checkpoints.PROMPTS, **settings)
    prompts = [{"prompt_token_ids": prompt} for prompt in checkpoints.PROMPTS]
    for cached in (0, 64):  # the second time, the first prompt's first page comes from the prefix cache
        done = llm.generate(prompts, SamplingParams(max_tokens=4, temperature=0, ignore_eos=True), use_tqdm=False)
        routed = [request.outputs[0].routed_experts for request in done]
        picks = [{f"model.layers.{i}.mlp.gate.picks": each[:, i] for i in (1, 2, 3)} for each in routed]
        assert done[0].num_cached_tokens == cached
        for got, own in zip(picks, want.picks, strict=True):
            assert all(np.array_equal(np.sort(got[name]), own[name].sort().values) for name in own)
    sequences = [prompt + tokens for prompt, tokens in zip(checkpoints.PROMPTS, want.tokens)]
    for scores, logprobs in zip(dsa_compile.token_logprobs(model, sequences, picks), want.logprobs):
        assert scores[-4:].tolist() == pytest.approx(logprobs, abs=1e-4)


def in_bfloat16(tensors):
    """As a trainer holds an FP8 checkpoint."""
    return {
        name: Weight(tensor, scale, None, "fp8_block").decode(torch.bfloat16) if scale is not None else tensor
        for name, tensor in tensors.items()
        if not name.endswith("_scale_inv")
        for scale in [tensors.get(f"{name}_scale_inv")]
    }


def send_over_ipc(server, tensors, packed):
    """With vLLM's own trainer side. Unless they are packed, each tensor has a call of its own."""
    from vllm.distributed.weight_transfer import base, clients, ipc_engine

    class Tensors(base.WeightSource):
        @functools.cached_property
        def metadata(self):
            return [base.ParamMeta(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]

        def iter_full(self):
            return iter(tensors.items())

    class OneAtATime(clients.HTTPVLLMWeightSyncClient):
        def update_weights(self, info):
            for i in range(len(info["names"])):
                super().update_weights(
                    {key: value[i : i + 1] if isinstance(value, list) else value for key, value in info.items()}
                )

    client = (clients.HTTPVLLMWeightSyncClient if packed else OneAtATime)(server.url)
    settings = ipc_engine.IPCTrainerInitInfo(rank=0, packed=packed, packed_buffer_size_bytes=1 << 20)
    engine = ipc_engine.IPCTrainerWeightTransferEngine.trainer_init(settings, client=client, source=Tensors())
    try:
        engine.send_weights()
    except OSError:  # the server's log has the reason
        pytest.fail(server.log.read_text()[-6000:])
    client.shutdown_weight_transfer_engine()


@pytest.mark.gpu
def test_a_trainer_sends_fp8_and_bf16_weights_over_ipc_to_a_drafting_server_that_sleeps(tmp_path, monkeypatch):
    """The checkpoint answers token n with n + 1, and its drafter agrees. With the head rolled it answers n + 2."""
    # The IPC engine's handles travel as pickles, here from this test to its own server on loopback.
    for name in ("VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_INSECURE_SERIALIZATION"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    checkpoint.write(folder := tmp_path / "model", Setup("tiny", 2, 1).config)
    fp8 = {name: tensor.cuda() for name, tensor in checkpoints.tensors_of(folder).items()}
    bf16 = in_bfloat16(fp8)
    flags = "--load-format=dummy --skip-tokenizer-init --enable-sleep-mode --enable-return-routed-experts"
    flags += " --max-num-batched-tokens=32 --max-num-seqs=2 --max-model-len=256 --kv-cache-memory-bytes=64M"
    flags += ' --additional-config={"dsa":{}}'
    flags += ' --gpu-memory-utilization=0.02 --weight-transfer-config={"backend":"ipc"}'
    flags += ' --speculative-config={"method":"mtp","num_speculative_tokens":2} --hf-overrides={"head_dtype":"float32"}'
    prompt, counting = [*range(300, 370), 100], list(range(101, 101 + NEW))

    with serve(folder, tmp_path / "log", flags.split()) as server:
        assert "with the dsa backend" in server.log.read_text()
        compiles = server.log.read_text().count("Recompiling")

        def answer():
            return server.answer(prompt=prompt, max_tokens=NEW)

        def assert_counts_with_drafts():
            accepted = server.metric("spec_decode_num_accepted_tokens_total")
            assert answer()["token_ids"] == counting
            assert server.metric("spec_decode_num_accepted_tokens_total") >= accepted + NEW // 2

        assert answer()["token_ids"] != counting
        send_over_ipc(server, fp8, packed=False)
        assert_counts_with_drafts()
        routed = np.load(io.BytesIO(base64.b64decode(answer()["routed_experts"])))
        send_over_ipc(server, bf16 | {"lm_head.weight": bf16["lm_head.weight"].roll(1, 0)}, packed=False)
        assert answer()["token_ids"] == list(range(102, 102 + 2 * NEW, 2))
        for tensors in (bf16, fp8):
            server.post("/sleep?level=2")  # which drops the weights
            server.post("/wake_up")
            send_over_ipc(server, tensors, packed=True)
            assert_counts_with_drafts()
        assert server.log.read_text().count("Recompiling") == compiles, "a request waited for the compiler"

    plain = dsa_compile.load_model(folder, device="cuda")
    (want,) = dsa_compile.generate(plain, [prompt], max_new_tokens=NEW, backend="eager", return_picks="experts").picks
    assert (torch.tensor(routed[:, 1]).sort().values == want[ROUTER].sort().values).all(1).float().mean() > 0.95
