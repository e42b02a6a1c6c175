import dataclasses
import itertools

import pytest
import torch
import transformers
from safetensors.torch import save_file

import dsa_compile
from dsa_compile import DsaError, generate
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.checkpoints.tensor_names import entries
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.serving.session import Session
from tests import checkpoints
from tests.checkpoints import tensors_of, variant
from tests.helpers import Rewriting, held_bytes, in_runner

PROMPTS = [list(range(3, 60)), [9, 4, 77]]


def tiny(mtp=False, **changes):
    source = Source("tiny", dataclasses.replace(PRESETS["tiny"], **{"num_hidden_layers": 2} | changes), None)
    return source.load(source.plan(torch.float32, mtp=mtp), torch.device("cpu"))


def test_stops_at_the_end_of_sequence_token():
    free = generate(tiny(), PROMPTS, max_new_tokens=6, backend="eager").tokens
    stopping = tiny(eos_token_ids=(free[0][2],))
    assert generate(stopping, PROMPTS, max_new_tokens=6, backend="eager").tokens == [free[0][:3], free[1]]
    assert generate(stopping, PROMPTS, max_new_tokens=6, backend="eager", ignore_eos=True).tokens == free


def test_a_temperature_samples():
    model = tiny()
    greedy, *cold, hot = (
        generate(model, PROMPTS, max_new_tokens=4, backend="eager", temperature=t).tokens
        for t in (0, 1e-5, 1e-29, 1e-45, 2)
    )
    assert cold == [greedy] * 3 and greedy != hot


def test_prompts_may_be_tensors_and_arrays():
    model, ids = tiny(num_hidden_layers=1), torch.tensor([[1, 2, 3], [4, 5, 6]])
    want, *others = (
        generate(model, prompts, max_new_tokens=torch.tensor(2), backend="eager")
        for prompts in (ids.tolist(), ids, ids.int().numpy(), list(ids), [list(ids[0]), range(4, 7)])
    )
    assert others == [want] * 4


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (["hello"], "prompt 1 is text"),
        ("hello", "prompts must be a list of token id lists"),
        ({"input_ids": [[1]]}, "prompts must be a list of token id lists"),
        ([1, 2, 3], r"one prompt is \[\[1, 2, 3\]\]"),
        ([[1], [1.5]], "each token id in prompt 2 must be an integer, got 1.5"),
        (torch.ones(1, 2, 2, dtype=torch.int64), "each token id in prompt 1"),
        ([], "there is no prompt"),
    ],
)
def test_bad_prompts(prompts, message):
    with pytest.raises(DsaError, match=message):
        generate(tiny(num_hidden_layers=1), prompts)


def test_a_model_from_elsewhere_is_refused():
    for model, message in (torch.nn.Linear(2, 2), "Linear cannot be"), (Source.open("tiny").plan(), "meta device"):
        with pytest.raises(DsaError, match=message):
            generate(model, PROMPTS)
    for settings in {"dtype": "bfloat16"}, {"device": "gpu"}, {"device": "cuda:99"}, {"layers": 1.5}:
        with pytest.raises(DsaError, match=next(iter(settings))):
            dsa_compile.load_model("tiny", **settings)


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "top_k": 3, "top_p": 0.9, "seed": 0}, {"mtp": 2}])
@pytest.mark.parametrize("step", [0, 2])
def test_logits_that_are_not_finite_are_an_error(monkeypatch, settings, step):
    model, calls, real = tiny(mtp=True, num_hidden_layers=1), itertools.count(), Session.distribution

    def spoiled(self, hidden):
        if next(calls) == step:
            hidden[len(hidden) // 2 :, 0] = torch.inf
        return real(self, hidden)

    monkeypatch.setattr(Session, "distribution", spoiled)
    with pytest.raises(DsaError, match="the logits for prompt 2 are not finite"):
        generate(model, PROMPTS, max_new_tokens=12, backend="eager", **settings)


def test_an_overflow_in_float16_says_what_to_try():
    model = dsa_compile.load_model("tiny", dtype=torch.float16, layers=1, weights="bf16")
    model.model.layers[0].mlp.gate_proj.weight.mul_(1000)
    model.model.layers[0].mlp.up_proj.weight.mul_(1000)
    with pytest.raises(DsaError, match=r"not finite.*try bfloat16"):
        generate(model, [[1, 2]], max_new_tokens=0, prompt_logprobs=True, backend="eager")


@pytest.mark.parametrize(("new", "chunk"), [(0, None), (2, 17)])
def test_prompt_logprobs_are_transformers(folders, new, chunk):
    settings = {"max_new_tokens": new, "prefill_chunk": chunk, "backend": "eager", "prompt_logprobs": True}
    prompts, theirs = [*checkpoints.PROMPTS, [7]], transformers.AutoModelForCausalLM.from_pretrained(folders["glm"])
    result = generate(dsa_compile.load_model(folders["glm"]), prompts, ignore_eos=True, **settings)
    for prompt, scores, tokens in zip(prompts, result.prompt_logprobs, result.tokens, strict=True):
        want = theirs(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        torch.testing.assert_close(torch.tensor(scores), want, rtol=0, atol=1e-3)
        assert len(tokens) == new


def test_growing_lengths_and_batches_compile_each_block_twice():
    model, rewriting = tiny(), Rewriting()
    with in_runner(rewriting):
        runner = dsa_compile.Runner(model, dsa_compile.allocate_caches(model, 200, page_size=4))
        for step in range(200):
            count = step % 17 + 1
            positions, table = torch.full((count,), step), torch.arange(step // 4 + 1).expand(count, -1)
            runner.hidden(positions, dsa_compile.Batch(positions, torch.arange(count), positions * 0 - 1, table))
    assert len(rewriting.graphs) == 6  # attention, dense MLP and MoE, for one token and for more


def test_padding_changes_no_real_row_and_no_cache():
    model, results = tiny(), []
    for padding in (0, 5):
        runner = dsa_compile.Runner(model, dsa_compile.allocate_caches(model, 1), backend="eager")
        positions, slots = torch.tensor([*range(30), *[0] * padding]), torch.tensor([*range(30), *[-1] * padding])
        logits = runner.step(positions + 1, dsa_compile.Batch(positions, positions * 0, slots, torch.zeros(1, 1)))
        results.append((logits[:30], [c.data for pair in runner.caches for c in pair]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("share", [False, True])
def test_drafting_changes_no_token(share):
    model, rewriting = tiny(mtp=True, index_share_for_mtp_iteration=share), Rewriting()
    want = generate(model, PROMPTS, max_new_tokens=7, backend="eager")
    with in_runner(rewriting):
        got = generate(model, PROMPTS, max_new_tokens=7, mtp=3, prefill_chunk=30)
        addresses = [p.data_ptr() for p in model.parameters()]
        generate(model, PROMPTS, max_new_tokens=2, mtp=3, prefill_chunk=30)
    assert got.tokens == want.tokens and addresses == [p.data_ptr() for p in model.parameters()]
    torch.testing.assert_close(got.logprobs, want.logprobs, rtol=0, atol=1e-3)
    # A step that reuses the top-k has no indexer, and finds its other GEMMs side by side in the same pack.
    assert rewriting.applied("sparse_mla") - rewriting.applied("indexer") == share
    assert ("one GEMM for q_a_proj (128) + kv_a_proj_with_mqa (160)" in str(rewriting.report)) == share


@pytest.mark.parametrize(("right", "rate"), [(3, 1.0), (1, 1 / 3), (0, 0.0)])
def test_accepted_and_rejected_drafts_leave_the_right_caches(monkeypatch, right, rate):
    model, sessions, start = tiny(mtp=True), [], Session.prefill
    monkeypatch.setattr(Session, "prefill", lambda self, *args: sessions.append(self) or start(self, *args))
    truth = torch.tensor(generate(model, PROMPTS, max_new_tokens=20, backend="eager").tokens)
    drafting = Session.draft

    def planted(self, *states):
        drafting(self, *states)
        self.pending[:, 1:] = truth.gather(1, self.produced[:, None] + torch.arange(3))
        self.pending[:, 1 + right :] = (self.pending[:, 1 + right :] + 1) % 512

    monkeypatch.setattr(Session, "draft", planted)
    got = generate(model, PROMPTS, max_new_tokens=9, mtp=3, backend="eager")
    assert got.tokens == truth[:, :9].tolist() and got.acceptance_rate == pytest.approx(rate)

    # Every cache, the drafter's too, holds what one prefill of the whole text would have written.
    texts = [prompt + tokens[:8] for prompt, tokens in zip(PROMPTS, got.tokens)]
    monkeypatch.setattr(Session, "draft", drafting)
    generate(model, texts, max_new_tokens=1, mtp=1, backend="eager")
    for request, text in enumerate(texts):
        where = torch.arange(len(text)), torch.full((len(text),), request)
        rows = [
            [c.read(s.batch(*where).slots, torch.float32) for pair in s.runner.caches for c in pair]
            for s in sessions[1:]
        ]
        torch.testing.assert_close(*rows, rtol=1e-3, atol=1e-3)


def test_a_drafter_that_predicts_the_model_is_accepted():
    """With every layer's output at zero the model is a bigram table, and so is a drafter that passes its embedding."""
    model = tiny(mtp=True)
    for name, parameter in model.named_parameters():
        if name.endswith(("o_proj.weight_scale_inv", "down_proj.weight_scale_inv", "down_proj_scale_inv")):
            parameter.zero_()
    model.mtp.eh_proj.weight.copy_(torch.eye(256, 512))
    model.mtp.enorm.weight.fill_(1)
    model.mtp.shared_head["norm"].weight.copy_(model.model.norm.weight)
    assert generate(model, PROMPTS, max_new_tokens=12, mtp=3, backend="eager").acceptance_rate == 1


def test_the_drafter_loads_from_the_layer_after_the_last(folders, tmp_path):
    source = Source.open(folders["deepseek"], random=True)
    drafter = source.load(source.plan(mtp=True), torch.device("cpu"))
    extra = {e.name: e.weight.data.clone() for e in entries(drafter) if e.name.startswith("model.layers.2.")}
    assert {"model.layers.2.enorm.weight", "model.layers.2.shared_head.norm.weight"} < set(extra)
    extra["model.layers.2.shared_head.head.weight"] = torch.zeros(200, 160)
    save_file(tensors_of(folders["deepseek"]) | extra, variant(folders["deepseek"], tmp_path) / "model.safetensors")
    torch.testing.assert_close(dsa_compile.load_model(tmp_path, mtp=True).mtp.state_dict(), drafter.mtp.state_dict())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mtp": 1}, "mtp=True"),
        ({"kv_cache": "fp8"}, "16-bit"),
        ({"page_size": 0}, "page_size must be positive"),
        ({"max_new_tokens": 0}, "max_new_tokens must be positive"),
        ({"max_new_tokens": 2.5}, "max_new_tokens must be an integer, got 2.5"),
        ({"temperature": float("nan")}, "temperature must be a number"),
        ({"temperature": "hot"}, "temperature must be a number"),
        ({"top_p": 90}, "top_p must be a number from 0 to 1"),
        ({"top_k": -1}, "top_k must be 0 or more"),
        ({"seed": "7"}, "seed must be an integer"),
        ({"seed": [1, 2, 3]}, "seed has 3 entries, but there are 2 prompts"),
        ({"prompt_logprobs": 5}, "prompt_logprobs must be True or False"),
        ({"prefill_chunk": 0}, "prefill_chunk must be positive"),
        ({"options": 3, "backend": "eager"}, "options must be a dict"),
        ({"backend": "xla"}, "unknown backend"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(DsaError, match=message):
        generate(tiny(), PROMPTS, **settings)


def test_a_slot_past_a_full_cache_is_refused():
    model, one = tiny(), torch.zeros(1, dtype=torch.int64)
    runner = dsa_compile.Runner(model, dsa_compile.allocate_caches(model, 2), backend="eager")
    with pytest.raises(DsaError, match="slot 128 is past the end of a cache of 128 tokens"):
        runner.step(one, dsa_compile.Batch(one, one, one + 128, one[None]))


def test_eight_compiled_layers_hold_their_weights_once():
    model = tiny(num_hidden_layers=8)
    before = held_bytes(model)
    with in_runner(rewriting := Rewriting()):
        generate(model, PROMPTS, max_new_tokens=2)
    assert len(rewriting.graphs) == 3 and held_bytes(model) == before
    assert all(hasattr(layer.self_attn.q_b_proj.weight.untyped_storage(), "_dsa_pack") for layer in model.model.layers)


def test_a_required_pass_may_fire_in_any_block():
    with in_runner(Rewriting()):
        assert generate(tiny(), PROMPTS, max_new_tokens=1, options={"require": ["sparse_mla", "moe"]}).tokens
    with pytest.raises(DsaError, match="the required pass moe rewrote nothing"):
        generate(tiny(first_k_dense_replace=99), PROMPTS, options={"require": ["moe"]})


def test_a_cache_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(DsaError, match="GB of cache will not fit"):
        dsa_compile.allocate_caches(tiny(), 10**8)
