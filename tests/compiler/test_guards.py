"""Edits after the first call that Dynamo's own guards or Inductor's caches would miss."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dsa_compile.compiler import backend


class Base(nn.Module):
    def forward(self, x):
        return x + 1

    def inherited(self, x):
        return x * 2

    @classmethod
    def shared(cls, x):
        return x * 3


class Block(Base):
    def forward(self, x):
        return self.shared(self.inherited(super().forward(x))) * float(os.getenv("TEST_GAIN", "1"))


def _plus_seven(_, x):
    return x + 7


EDITS = {
    "a hook": lambda block, patch: block.register_forward_hook(lambda _, args, y: y + 1),
    "a pre-hook": lambda block, patch: block.register_forward_pre_hook(lambda _, args: (args[0] + 1,)),
    "a global hook": lambda block, patch: nn.modules.module.register_module_forward_hook(lambda _, args, y: y + 1),
    "forward": lambda block, patch: patch.setattr(Block, "forward", _plus_seven),
    "forward's code": lambda block, patch: patch.setattr(Base.forward, "__code__", _plus_seven.__code__),
    "a base's forward": lambda block, patch: patch.setattr(Base, "forward", _plus_seven),
    "a new override": lambda block, patch: patch.setattr(Block, "inherited", _plus_seven, raising=False),
    "a class method": lambda block, patch: patch.setattr(Base, "shared", classmethod(_plus_seven)),
    "__call__": lambda block, patch: patch.setattr(Block, "__call__", _plus_seven),
    "a variable that was unset": lambda block, patch: patch.setenv("TEST_GAIN", "2"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_backend_follows_an_edit_with_one_new_graph(monkeypatch, edit):
    graphs = []
    monkeypatch.setattr(
        backend, "compile_graph", lambda graph, *_, **__: graphs.append(graph) or backend.Compiled(graph.forward)
    )
    block, x = Block(), torch.arange(4.0)
    compiled = torch.compile(lambda block, x: block(x), backend=backend.backend, fullgraph=True)
    before = compiled(block, x)
    handle = EDITS[edit](block, monkeypatch)
    try:
        assert compiled(block, x).equal(block(x)) and not compiled(block, x).equal(before)
    finally:
        handle and handle.remove()
    assert len(graphs) == 2


@pytest.mark.parametrize("rewritten", [False, True])
def test_a_float_that_changes_is_never_served_from_an_earlier_call(rewritten):
    def function(x, t):
        x = F.rms_norm(x, (16,), eps=1e-6) if rewritten else x
        return F.scaled_dot_product_attention(x * t, x, x, scale=t / 2 + 0.01)

    compiled, x = torch.compile(function, backend="dsa"), torch.randn(2, 3, 5, 16)
    for t in (0.2, 0.5, 0.9):
        torch.testing.assert_close(compiled(x, t), function(x, t), rtol=1e-4, atol=1e-4)
