"""Edit a model at random, between calls and between starts: a runner with one cache folder always equals eager.

Each edit takes one of a few values, so that earlier programs come back and the cache is hit as well as missed.
"""

import argparse
import importlib
import os
import random
import sys

import pytest
import torch

import dsa_compile
from dsa_compile.compiler import backend, emit
from dsa_compile.compiler.cache import cached_backend
from dsa_compile.model.layers import MLP

SEEDS = int(os.environ.get("DSA_FUZZ_SEEDS", "1"))
ROUNDS, VALUES = 6, (1.0, 1.5, 3.0)

HELPERS = """
def activation(x):
    return x.sigmoid() * x * {value}
"""


class EditedMLP(MLP):
    def forward(self, x):
        import edited_helpers  # an import inside the function, of a file that changes

        inner = edited_helpers.activation(self.gate_proj(x)) * self.up_proj(x) * self.args.gain
        return self.down_proj(self.closure(self.method(inner))) * float(os.getenv("EDITED_GAIN", "1"))

    def method(self, x):
        return x


class Program:
    """A user's program. Each `edit_` method changes it while it runs, and a new start makes all the edits again."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch, self.edits = folder, monkeypatch, {"source": 1.0}

    def start(self):
        torch._dynamo.reset()
        emit._CALLS.clear()
        self.model = dsa_compile.load_model("tiny", layers=1, dtype=torch.float32, weights="bf16", device="cpu")
        self.layer, self.mlp, self.hooks, gain = self.model.model.layers[0], self.model.model.layers[0].mlp, {}, 1.0

        def edit_closure(value):
            nonlocal gain
            gain = value

        self.edit_closure = edit_closure
        self.mlp.__class__, self.mlp.args = EditedMLP, argparse.Namespace(gain=1.0)
        self.mlp.closure = lambda x: x * gain
        for name, value in list(self.edits.items()):
            self.edit(name, value)
        self.runner = dsa_compile.Runner(self.model, dsa_compile.allocate_caches(self.model, 2))

    def edit(self, name, value):
        self.edits[name] = value
        getattr(self, f"edit_{name}")(value)

    def edit_source(self, value):
        (self.folder / "edited_helpers.py").write_text(HELPERS.format(value=value))
        importlib.invalidate_caches()
        importlib.reload(importlib.import_module("edited_helpers"))

    def edit_attribute(self, value):
        self.mlp.args.gain = value

    def edit_eps(self, value):
        self.layer.post_attention_layernorm.eps = value - 0.999

    def edit_scale(self, value):
        self.layer.self_attn.scale = value / 4

    def edit_method(self, value):
        self.monkeypatch.setattr(EditedMLP, "method", eval(f"lambda self, x: x * {value}"))

    def edit_environment(self, value):
        self.monkeypatch.setenv("EDITED_GAIN", str(value))
        if value == 1:
            self.monkeypatch.delenv("EDITED_GAIN")

    def _hook(self, module, hook, value):
        if module in self.hooks:
            self.hooks.pop(module).remove()
        if value != 1:
            self.hooks[module] = module.register_forward_hook(hook)

    def edit_hook_in_a_block(self, value):
        self._hook(self.mlp.up_proj, lambda module, args, result: result * value, value)

    def edit_hook_on_a_layer(self, value):
        self._hook(self.layer, lambda module, args, result: (result[0] * value, *result[1:]), value)

    def edit_hook_on_the_model(self, value):
        self._hook(self.model, lambda module, args, result: result * value, value)

    def edit_weight_in_place(self, value):
        self.mlp.gate_proj.weight.data.normal_(std=value / 16)

    def edit_new_weight(self, value):
        self.mlp.up_proj.weight = torch.nn.Parameter(torch.randn_like(self.mlp.up_proj.weight) * value / 16, False)

    def edit_dtype(self, value):
        self.layer.post_attention_layernorm.to({1.0: torch.float32, 1.5: torch.float16, 3.0: torch.bfloat16}[value])

    def check(self, count):
        positions = torch.arange(count)
        batch = dsa_compile.Batch(positions, positions * 0, positions.clone(), torch.zeros(1, 2, dtype=torch.int64))
        tokens = torch.randint(self.model.config.vocab_size, (count,))
        want = self.model(tokens, batch, dsa_compile.allocate_caches(self.model, 2))
        got = self.runner.step(tokens, batch)
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3, msg=lambda text: f"after {self.edits}: {text}")


EDITS = ["closure", *(name.removeprefix("edit_") for name in vars(Program) if name.startswith("edit_"))]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_runner_equals_eager_after_any_edits(tmp_path, monkeypatch, seed):
    """The passes, the cache and Dynamo are the real ones. What Inductor would compile runs op by op, for speed."""
    monkeypatch.setattr(backend, "needs_no_compiler", lambda module: True)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    loads, load = [], cached_backend.serialize.loads
    monkeypatch.setattr(cached_backend.serialize, "loads", lambda data: loads.append(load(data)) or loads[-1])
    chance, program = random.Random(seed), Program(tmp_path, monkeypatch)
    program.start()
    program.check(3)
    restarts = chance.sample(range(ROUNDS), 2)
    for round in range(ROUNDS):
        for name in chance.sample(EDITS, chance.randint(1, 3)):
            program.edit(name, chance.choice([value for value in VALUES if value != program.edits.get(name, 1.0)]))
        if round in restarts:
            program.start()
        program.check(chance.randint(2, 9))
    compiled_so_far = len(loads)
    program.start()
    program.check(4)
    assert len(loads) == compiled_so_far + 2, "a start with no edit takes both blocks from the cache"
