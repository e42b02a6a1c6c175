"""With SGLang's EAGLE worker on our drafter, the tokens are those of plain decoding and the drafts are `generate`'s."""

import json

import pytest

from dsa_compile import Report
from tests.sglang_engine.server import serve
from tests.vllm_engine.test_speculation import DRAFTS, FAMILIES, GLM, NEW, PROMPTS, generated, written

MTP = {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 1}
MTP |= {"speculative_num_steps": DRAFTS, "speculative_num_draft_tokens": DRAFTS + 1}
GREEDY = {"temperature": 0, "max_new_tokens": NEW, "ignore_eos": True}


def check_answers(answers, model):
    """Drafts change no token even if they are wrong, so the count of those that held is compared too."""
    assert [answer["output_ids"] for answer in answers] == generated(model, PROMPTS).tokens
    for prompt, answer in zip(PROMPTS, answers):
        steps, held = answer["meta_info"]["spec_verify_ct"], answer["meta_info"]["spec_num_correct_drafts"]
        want = generated(model, [prompt], 1 + steps + held, mtp=DRAFTS).acceptance_rate
        assert 0 < held / (DRAFTS * steps) == pytest.approx(want)


def test_mtp_that_shares_its_top_k_after_an_update_of_the_weights(start, rewriting, tmp_path, monkeypatch):
    monkeypatch.setattr(rewriting, "rewrite", lambda *_: (None, None, Report("cpu")))  # other tests run the passes
    model = written(tmp_path, monkeypatch, **GLM)
    with start(tmp_path, dtype="float32", load_format="dummy", chunked_prefill_size=64, **MTP) as engine:
        graphs = rewriting.count.value
        assert engine.update_weights_from_disk(str(tmp_path))[0]
        check_answers(engine.generate(input_ids=PROMPTS, sampling_params=GREEDY), model)
        assert rewriting.count.value == graphs, "a request waited for the compiler"

        is_begun, message = engine.begin_weight_update(selector="draft")
        assert not is_begun and "in an update of the main model" in message


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek", "glm-sharing-the-top-k"])
def test_mtp_under_cuda_graphs_and_the_overlap_scheduler(tmp_path, monkeypatch, family):
    """The graphs are captured on dummy weights. One, two and three requests are padded."""
    model = written(folder := tmp_path / "model", monkeypatch, **FAMILIES[family])
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in MTP.items()]
    flags += ["--dtype=float32", "--load-format=dummy", "--skip-tokenizer-init", "--chunked-prefill-size=64"]
    flags += ["--cuda-graph-bs-decode", "4", "--cuda-graph-bs-prefill", "32", "64"]
    with serve(folder, tmp_path / "server", *flags) as server:
        assert json.loads(server.post("/update_weights_from_disk", model_path=str(folder)))["success"]
        answers = json.loads(server.post("/generate", input_ids=PROMPTS, sampling_params=GREEDY))
        for step in ("target prefill", "target verify", "draft decode", "draft extend"):
            assert f"Capture {step} CUDA graph end" in server.log.read_text()
    check_answers(answers, model)
