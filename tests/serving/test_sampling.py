import pytest
import torch
import transformers

from dsa_compile import generate
from dsa_compile.serving.sampling import Draw, excluded, key_of, sample
from tests.serving.test_generate import PROMPTS, tiny


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.8), (20, 0.5), (0, 0.0), (999, 0.99), (1, 1.0)])
def test_the_cut_is_transformers(top_k, top_p):
    scores = want = (torch.randn(64, 100) * 3).log_softmax(-1) / 0.7
    warpers = [transformers.TopKLogitsWarper(top_k or 100), transformers.TopPLogitsWarper(top_p)]
    for warper in warpers[: 1 + (top_p < 1)]:
        want = warper(None, want)
    assert excluded(scores, Draw(top_k, top_p)).equal(want.isinf())


@pytest.mark.parametrize("varies", ["seed", "step", "prompt", "torch's generator"])
def test_draws_follow_the_tempered_and_cut_distribution(varies):
    count, logprobs = 20000, torch.tensor([0.4, 0.02, 0.3, 0.1, 0.18]).log()
    keys = torch.tensor([key_of(i * (varies == "seed"), [i * (varies == "prompt")]) for i in range(count)])
    draw, steps = Draw(top_k=4, seeded=varies != "torch's generator"), torch.arange(count) * (varies == "step")
    tokens = sample(logprobs.expand(count, -1), 2.0, draw, keys, steps)
    want = (logprobs / 2).exp() * torch.tensor([1, 0, 1, 1, 1])
    want /= want.sum()
    torch.testing.assert_close(tokens.bincount() / count, want, rtol=0, atol=0.012)
    pairs = (tokens[1:] * 5 + tokens[:-1]).bincount().view(5, 5) / count
    torch.testing.assert_close(pairs, want.outer(want), rtol=0, atol=0.01)
    assert not (tokens == 1).any()


def test_a_seeded_request_repeats_whatever_else_is_in_the_batch():
    model, settings = tiny(num_hidden_layers=1), {"max_new_tokens": 6, "temperature": 1.0, "top_p": 0.9}
    first, second = PROMPTS

    def tokens(prompts, seed, **more):
        return generate(model, prompts, seed=seed, backend="eager", **settings, **more).tokens

    state, (alone,) = torch.get_rng_state(), tokens([second], 5)
    assert tokens([first, second, [8]], 5, prefill_chunk=20)[1] == alone
    same, other = tokens([second, second], [5, 6])
    assert same == alone != other and state.equal(torch.get_rng_state())


def test_logprobs_are_the_models_own_whatever_the_sampling():
    model = tiny(num_hidden_layers=1)
    greedy, narrow = (
        generate(model, PROMPTS, max_new_tokens=3, backend="eager", **settings)
        for settings in ({}, {"temperature": 3.0, "top_k": 1})
    )
    assert greedy == narrow


@pytest.mark.gpu
def test_a_seeded_draw_is_the_same_on_a_gpu_and_in_a_graph(device):
    logprobs, keys = (torch.randn(16, 129280) * 3).log_softmax(-1), torch.tensor([key_of(i, [1]) for i in range(16)])
    draw, steps, graph = Draw(50, 0.9, seeded=True), torch.arange(16), torch.cuda.CUDAGraph()
    args = logprobs.to(device), 0.8, draw, keys.to(device), torch.zeros_like(steps, device=device)
    sample(*args)
    with torch.cuda.graph(graph):
        got = sample(*args)
    args[-1].copy_(steps)
    graph.replay()
    assert got.cpu().equal(sample(logprobs, 0.8, draw, keys, steps))
