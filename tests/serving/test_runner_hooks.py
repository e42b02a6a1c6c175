"""A runner and `generate` compute what a call of the model computes, whatever has been attached to it."""

import copy
import threading

import pytest
import torch
from torch import nn

import dsa_compile
from dsa_compile.model.families.deepseek.transformer import CausalLM
from dsa_compile.serving import compiled, runner, scheduler
from tests.helpers import Rewriting, in_runner

PROMPT = torch.tensor([5, 9, 11, 2])


def tiny(layers=2, **keywords):
    return dsa_compile.load_model("tiny", layers=layers, dtype=torch.float32, device="cpu", **keywords)


def batch_of(tokens):
    positions = torch.arange(len(tokens))
    return dsa_compile.Batch(positions, positions * 0, positions.clone(), torch.zeros(1, 2, dtype=torch.int64))


def plain(model, tokens=PROMPT):
    return model(tokens, batch_of(tokens), dsa_compile.allocate_caches(model, 2))


def runner_of(model, backend="eager"):
    return dsa_compile.Runner(model, dsa_compile.allocate_caches(model, 2), backend=backend)


def _subclass(module, **methods):
    module.__class__ = type("Edited", (type(module),), methods)


def _tripled_mlp(model):
    inherited = type(model.model.layers[0]).feed_forward

    def feed_forward(self, *args):
        hidden, residual = inherited(self, *args)
        return 3 * hidden, residual

    _subclass(model.model.layers[0], feed_forward=feed_forward)


def _own_attend(model):
    layer = model.model.layers[0]
    attend = layer.attend
    layer.attend = lambda hidden, *args: attend(hidden + 1, *args)


def _biased_by_token(model):
    def forward(self, tokens, batch, caches):
        return CausalLM.forward(self, tokens, batch, caches) + 3 * nn.functional.one_hot(tokens, self.config.vocab_size)

    _subclass(model, forward=forward)


def _steer(module, args, result):
    return result[0] + 1, *result[1:]


def _shift_tensors(module, args, result):
    return result + 0.01 if isinstance(result, torch.Tensor) and result.is_floating_point() else None


EDITS = {
    "a hook on a layer": lambda m: m.model.layers[0].register_forward_hook(_steer),
    "a pre-hook on a layer": lambda m: m.model.layers[1].register_forward_pre_hook(lambda _, a: (a[0] * 3, *a[1:])),
    "a hook inside a block": lambda m: m.model.layers[0].mlp.register_forward_hook(lambda _, a, y: y + 1),
    "a hook on the final norm": lambda m: m.model.norm.register_forward_hook(lambda _, a, y: y + 1),
    "a hook on the decoder": lambda m: m.model.register_forward_hook(lambda _, a, y: y.flip(-1)),
    "a hook on the head": lambda m: m.lm_head.register_forward_hook(lambda _, a, y: y * 2),
    "a hook on the model": lambda m: m.register_forward_hook(lambda _, a, y: y * 2),
    "a pre-hook on the model": lambda m: m.register_forward_pre_hook(lambda _, a: (a[0] // 2, *a[1:])),
    "a global hook": lambda m: nn.modules.module.register_module_forward_hook(_shift_tensors),
    "a layer's subclass": _tripled_mlp,
    "a layer's own method": _own_attend,
    "the model's subclass": _biased_by_token,
}


@pytest.fixture
def edited(request):
    model = tiny()
    before, handle = plain(model), EDITS[request.param](model)
    assert not torch.allclose(plain(model), before, atol=1e-3)
    yield model
    if handle:
        handle.remove()


@pytest.mark.parametrize("edited", EDITS, indirect=True)
def test_generate_gives_the_models_own_tokens_and_scores(edited):
    settings = {"max_new_tokens": 3, "ignore_eos": True, "prompt_logprobs": True, "prefill_chunk": 3}
    got = dsa_compile.generate(edited, [PROMPT.tolist()], backend="eager", **settings)
    tokens = torch.tensor(PROMPT.tolist() + got.tokens[0])
    want = plain(edited, tokens[:-1]).log_softmax(-1)
    assert want[-3:].argmax(-1).tolist() == got.tokens[0]
    scores = torch.tensor(got.prompt_logprobs[0] + got.logprobs[0])
    torch.testing.assert_close(scores, want.gather(1, tokens[1:, None])[:, 0], rtol=0, atol=1e-4)


def test_one_compiled_runner_follows_each_edit_in_turn():
    model, rows = tiny(), torch.tensor([3, 1])
    with in_runner(rewriting := Rewriting(disable=["concat_gemms"])):
        stepper = runner_of(model, "dsa")
        for edit in (name for name in EDITS if name != "a global hook"):
            got = stepper.step(PROMPT, batch_of(PROMPT), rows)
            torch.testing.assert_close(got, plain(model)[rows], rtol=0, atol=2e-3, msg=f"before {edit}")
            EDITS[edit](model)
        torch.testing.assert_close(stepper.step(PROMPT, batch_of(PROMPT)), plain(model), rtol=0, atol=2e-3)
    assert rewriting.applied("sparse_mla") == 3  # again for the subclass and for the override, which are compiled too


def test_the_head_runs_only_on_the_rows_that_are_asked_for():
    model, rows = tiny(1), []
    model.lm_head.register_forward_pre_hook(lambda head, args: rows.append(len(args[0])))
    runner_of(model).step(PROMPT, batch_of(PROMPT), torch.tensor([3]))
    assert rows == [1]


def test_a_model_with_a_hook_is_not_replayed_from_a_cuda_graph(monkeypatch):
    monkeypatch.setattr(scheduler, "target_of", lambda device: "sm90")
    model = dsa_compile.load_model("tiny", layers=1, device="meta")
    assert scheduler.captures(model)
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    assert not scheduler.captures(model)


def test_a_step_leaves_the_model_as_it_was_also_when_it_fails():
    model = tiny(1)
    _own_attend(model)
    before = [dict(vars(module)) for module in model.modules()]
    runner_of(model).step(PROMPT, batch_of(PROMPT))
    with model.model.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        runner_of(model).step(PROMPT, batch_of(PROMPT))
    assert [vars(module) for module in model.modules()] == before
    copy.deepcopy(model)


def test_another_thread_calls_the_plain_model_during_a_step(monkeypatch):
    model, compiled_by, results = tiny(1), set(), []

    def compiled(function, *_):
        return lambda *args: compiled_by.add(threading.get_ident()) or function(*args)

    def call_from_another_thread(*_):
        handle.remove()
        thread = threading.Thread(target=lambda: results.append(plain(model)))
        thread.start()
        thread.join()

    monkeypatch.setattr(runner, "compiled", compiled)
    handle = model.model.layers[0].register_forward_pre_hook(call_from_another_thread)
    torch.testing.assert_close([runner_of(model).step(PROMPT, batch_of(PROMPT))], results)
    assert compiled_by == {threading.get_ident()}


def _routes_as_tensors(routes):
    return lambda module, args, result: routes.append(result[1])


def _routes_through_python(routes):
    return lambda module, args, result: routes.append(torch.tensor(result[1].tolist()))


@pytest.mark.parametrize("recorder", [_routes_as_tensors, _routes_through_python])
def test_a_hook_that_records_inside_a_block_sees_each_call_and_needs_no_new_graph(recorder):
    layer, got, want = tiny().model.layers[1], [], []
    inputs = [(torch.randn(rows, 256), torch.randn(rows, 256)) for rows in (5, 2, 3, 3, 7)]
    with layer.mlp.gate.register_forward_hook(recorder(want)):
        results = [layer.feed_forward(*args) for args in inputs]
    with in_runner(rewriting := Rewriting()):
        block, counts = compiled.compiled(type(layer).feed_forward, "dsa", None, compiled.mark_arguments), []
        with layer.mlp.gate.register_forward_hook(hook := recorder(got)):
            for args, result in zip(inputs, results):
                torch.testing.assert_close(block(layer, *args), result, rtol=0, atol=1e-4)
                counts.append(len(rewriting.graphs))
            assert list(layer.mlp.gate._forward_hooks.values()) == [hook]
        assert counts[1] == counts[-1] and rewriting.applied("moe")
        block(layer, *inputs[0])
        assert len(rewriting.graphs) == counts[-1] + 1, "with no hook the block is one graph again"
    torch.testing.assert_close([routes.sort().values for routes in got], [routes.sort().values for routes in want])
