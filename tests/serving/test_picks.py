"""Recording each token's experts and top-k, following given ones, and a trainer's gradients."""

import dataclasses

import pytest
import torch
from torch import nn

import dsa_compile
from dsa_compile import Batch, DsaError, ExpertPicks, Runner, generate, record_picks, replay_picks, token_logprobs
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.serving import scheduler
from tests.helpers import Rewriting, in_runner
from tests.serving.test_generate import tiny
from tests.serving.test_protocol import WIDTH, Block, Net
from tests.serving.test_scheduler import as_if_captured, with_memory_for

PROMPTS = [list(range(3, 40)), [9, 4, 202], [7, 8] * 10, [5]]
EAGER = {"max_new_tokens": 11, "backend": "eager"}
ROUTER, INDEXER = "model.layers.1.mlp.gate.picks", "model.layers.1.self_attn.indexer.picks"


@pytest.fixture(scope="module")
def model():
    return tiny(mtp=True, num_hidden_layers=2, eos_token_ids=tuple(range(0, 512, 8)))


@pytest.fixture(scope="module")
def rollout(model):
    return generate(model, PROMPTS, return_picks=True, **EAGER)


def texts(result, prompts=PROMPTS):
    return [prompt + tokens for prompt, tokens in zip(prompts, result.tokens)]


def one_request(count, device="cpu"):
    positions = torch.arange(count, device=device)
    return Batch(positions, positions * 0, positions, torch.arange(2, device=device)[None])


def as_sets(picks):
    return [{name: tensor.sort().values.tolist() for name, tensor in each.items()} for each in picks]


def detour(picks):
    """Other valid picks: the next experts, and the newest tokens."""
    count = len(picks[ROUTER])
    newest = (torch.arange(count)[:, None] - torch.arange(16)).clamp_min(-1)
    return {ROUTER: (picks[ROUTER] + 1) % 8, INDEXER: newest}


def assert_scores(got, result, tolerance=1e-4):
    for scores, logprobs in zip(got, result.logprobs, strict=True):
        assert list(map(float, scores[-len(logprobs) :])) == pytest.approx(logprobs, abs=tolerance)


def test_the_picks_are_what_hooks_see_in_one_pass_over_the_text(model, rollout):
    assert rollout == generate(model, PROMPTS, **EAGER) and len({len(tokens) for tokens in rollout.tokens}) > 1
    seen, want = {}, []
    layers = model.model.layers
    hooked = {ROUTER: layers[1].mlp.gate, INDEXER: layers[1].self_attn.indexer}
    hooked["model.layers.0.self_attn.indexer.picks"] = layers[0].self_attn.indexer
    hooks = [
        module.register_forward_hook(lambda module, _, out: seen.update({module: out})) for module in hooked.values()
    ]
    for text in texts(rollout):
        model(torch.tensor(text[:-1]), one_request(len(text) - 1), dsa_compile.allocate_caches(model, 2)[:2])
        want.append({name: seen[module][1] if name == ROUTER else seen[module] for name, module in hooked.items()})
    for hook in hooks:
        hook.remove()
    assert as_sets(rollout.picks) == as_sets(want)
    assert generate(model, PROMPTS[:1], return_picks="experts", **EAGER).picks[0].keys() == {ROUTER}


@pytest.mark.parametrize("settings", [{"prefill_chunk": 7, "page_size": 4}, {"mtp": 2}])
def test_chunks_drafts_bursts_and_waiting_change_no_pick(model, rollout, monkeypatch, settings):
    as_if_captured(monkeypatch)
    with_memory_for(0.7, monkeypatch)
    assert as_sets(generate(model, PROMPTS, return_picks=True, **EAGER, **settings).picks) == as_sets(rollout.picks)


@pytest.mark.parametrize(("covered", "settings"), [(None, {"mtp": 2, "prefill_chunk": 9}), (21, {})])
def test_generate_follows_picks_as_far_as_they_go(model, monkeypatch, covered, settings):
    settings = EAGER | settings | {"ignore_eos": True, "return_picks": True}
    free = generate(model, PROMPTS, **settings)
    given = [{name: tensor[:covered] for name, tensor in detour(each).items()} for each in free.picks]
    as_if_captured(monkeypatch)
    led = generate(model, PROMPTS, picks=given, **settings)
    assert all(took[name][:covered].equal(each[name].int()) for took, each in zip(led.picks, given) for name in each)
    assert_scores(token_logprobs(model, texts(led), led.picks), led)
    with pytest.raises(AssertionError):
        assert_scores(token_logprobs(model, texts(led)), led, tolerance=0.01)


def test_neither_recording_nor_following_compiles_again_or_loses_a_kernel(model):
    tokens, reports = torch.arange(100, 140), {}
    caches, want = dsa_compile.allocate_caches(model, 2), {}
    with in_runner(reports.setdefault("recording", Rewriting())), record_picks(model) as latest:
        runner = Runner(model, caches)
        for count in (20, 31, 40):
            want[count] = runner.step(tokens[:count], one_request(count))
        picks = [latest()]
    with in_runner(reports.setdefault("following", Rewriting())):
        runner = Runner(model, caches)
        for count in (20, 31, 40):
            with replay_picks(model, picks, one_request(count)):
                torch.testing.assert_close(runner.step(tokens[:count], one_request(count)), want[count])
        with replay_picks(model, picks, one_request(9)), pytest.raises(DsaError, match="for another batch"):
            runner.step(tokens, one_request(40))
    assert [len(report.graphs) for report in reports.values()] == [3, 3]  # attention, the MLP and the experts
    assert {"indexer", "sparse_mla", "route", "moe"} <= set(reports["recording"].ops)
    assert reports["recording"].applied("physical_slots") == 1
    assert {"sparse_mla", "moe"} <= set(reports["following"].ops)
    assert not any("topk" in node.name for graph in reports["following"].graphs for node in graph.nodes)


def edited(picks, name, change):
    return [picks[0] | {name: change(picks[0][name].clone())}, *picks[1:]]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda picks: picks[0], "must be a list with a dict"),
        (lambda picks: picks[:2], "has 2 entries, but there are 4"),
        (lambda picks: [{"gate": picks[0][ROUTER]}] * 4, "no choice named 'gate'"),
        (lambda picks: [*picks[:3], {ROUTER: picks[3][ROUTER]}], r"picks\[3\] and picks\[0\] differ"),
        (lambda picks: edited(picks, ROUTER, lambda t: t[:, :1]), r"shape \[tokens, 2\], got \[\d+, 1\]"),
        (lambda picks: edited(picks, ROUTER, lambda t: t[1:]), "same number of tokens"),
        (lambda picks: edited(picks, ROUTER, lambda t: t.float()), "must hold integers"),
        (lambda picks: edited(picks, ROUTER, lambda t: None), "must be a tensor of integers"),
        (lambda picks: edited(picks, ROUTER, lambda t: t + 8), r"token 0 picks \d+, outside 0 to 7"),
        (lambda picks: edited(picks, ROUTER, lambda t: t.long() + (1 << 32)), "outside 0 to 7"),
        (lambda picks: edited(picks, ROUTER, lambda t: t * 0), "token 0 picks 0 twice"),
        (lambda picks: edited(picks, INDEXER, lambda t: t.roll(-1, 0)), "token 0 picks 1, outside -1 to 0"),
    ],
)
def test_bad_picks_are_refused(model, rollout, edit, message):
    with pytest.raises(DsaError, match=message):
        generate(model, PROMPTS, picks=edit(rollout.picks), **EAGER)
    with pytest.raises(DsaError, match=message):
        token_logprobs(model, texts(rollout), edit(rollout.picks))


def test_other_misuse_is_refused(model, rollout):
    with pytest.raises(DsaError, match="return_picks must be True, False, 'experts' or 'index'"):
        generate(model, PROMPTS, return_picks="all")
    with pytest.raises(DsaError, match=r"picks\[0\] has \d+ tokens, but the batch has position"):
        token_logprobs(model, [[*texts(rollout)[0], 1]], rollout.picks[:1])
    with pytest.raises(DsaError, match="Net has no picks"):
        generate(Net(), [[1]], return_picks=True)


class Routed(Block):
    def __init__(self):
        super().__init__()
        self.router, self.shifts = nn.Linear(WIDTH, 5), nn.Parameter(torch.randn(5, WIDTH))
        self.chosen = ExpertPicks(2, 5)

    def forward(self, x, batch, cache):
        return super().forward(x, batch, cache) + self.shifts[self.chosen(self.router(x).topk(2).indices)].sum(1)


def test_a_users_own_model_records_and_replays():
    model, prompts = Net(), [[1, 2, 3, 4, 5, 6, 7], [8]]
    model.h[1] = Routed()
    result = generate(model, prompts, return_picks=True, **EAGER)
    assert [each["h.1.chosen"].shape for each in result.picks] == [(17, 2), (11, 2)]
    model.h[1].router.weight.neg_()
    assert_scores(token_logprobs(model, texts(result, prompts), result.picks), result)


@torch.enable_grad()
def test_gradients_through_every_kind_of_cache_are_those_of_a_pass_with_none():
    model, sequences = Net(), [[1, 5, 2, 8, 3, 3, 9, 0, 4, 7, 6], [2, 10, 4, 4, 1]]
    plain = sum(model.whole(ids[:-1])[range(len(ids) - 1), ids[1:]].sum() for ids in sequences)
    got = torch.autograd.grad(torch.cat(token_logprobs(model, sequences)).sum(), list(model.parameters()))
    torch.testing.assert_close(got, torch.autograd.grad(plain, list(model.parameters())))


@torch.enable_grad()
def test_gradients_are_transformers_own(folders):
    from tests import checkpoints

    ids, theirs = torch.tensor(checkpoints.PROMPTS[1]), checkpoints.as_the_engines(folders["deepseek"])
    theirs(ids[None], labels=ids[None], use_cache=False).loss.backward()
    model = dsa_compile.load_model(folders["deepseek"]).requires_grad_()
    picks = generate(model, [ids], max_new_tokens=0, prompt_logprobs=True, return_picks=True, backend="eager").picks
    (-token_logprobs(model, [ids], picks)[0].mean()).backward()
    want = {name: p.grad for name, p in theirs.named_parameters() if p.grad is not None}
    assert {"model.layers.0.self_attn.kv_a_proj_with_mqa.weight", "model.layers.1.mlp.gate.weight"} <= want.keys()
    torch.testing.assert_close({name: model.get_parameter(name).grad for name in want}, want, atol=1e-5, rtol=1e-3)


@torch.enable_grad()
def test_padding_adds_no_gradient_and_a_quantized_cache_is_refused():
    rows, slots = torch.ones(3, 4, requires_grad=True), torch.tensor([2, -1, 0])
    cache = dsa_compile.PagedCache.allocate(dsa_compile.CacheLayout("plain", 4, 4), 1, torch.float32, "cpu")
    cache.write(slots, rows)
    cache.read(torch.arange(4), torch.float32).sum().backward()
    assert rows.grad[:, 0].tolist() == [1, 0, 1]
    quantized = dsa_compile.PagedCache.allocate(dsa_compile.CacheLayout("fp8_plain", 4, 4), 1, torch.bfloat16, "cpu")
    with pytest.raises(DsaError, match="no gradient passes through a cache in layout fp8_plain"):
        quantized.write(slots, rows)


@pytest.mark.gpu
@pytest.mark.parametrize("mtp", [0, 2])
def test_picks_are_recorded_and_followed_inside_the_captured_step(device, monkeypatch, mtp):
    model = dsa_compile.load_model("tiny", device=device, layers=2, mtp=True)
    settings = {"max_new_tokens": 20, "ignore_eos": True, "mtp": mtp, "return_picks": True}
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    free = generate(model, PROMPTS, **settings)
    recorded = len(replays)
    led = generate(model, PROMPTS, picks=[detour(each) for each in free.picks], **settings)
    assert 0 < recorded < len(replays)
    for result in (free, led):
        scores = token_logprobs(model, texts(result), result.picks)
        assert_scores(scores, result, tolerance=0.35)
    monkeypatch.setattr(scheduler, "graphed", lambda step: step)
    assert as_sets(generate(model, PROMPTS, **settings).picks) == as_sets(free.picks)


@pytest.mark.gpu
def test_a_float32_head_trains_on_a_gpu(device):
    source = Source.open("tiny", "bf16")
    source.config = dataclasses.replace(source.config, head_dtype="float32")
    model = source.load(source.plan(layers=2), device).requires_grad_()
    with torch.enable_grad():
        torch.cat(token_logprobs(model, PROMPTS[:2])).sum().backward()
    assert model.lm_head.weight.grad.any() and model.model.layers[0].self_attn.kv_a_layernorm.weight.grad.any()
