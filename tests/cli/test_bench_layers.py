"""`bench layer` finds each kind of layer of any family. Timing them needs a GPU."""

import functools

import pytest
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dsa_compile import Runner
from dsa_compile.benchmarks import layers
from dsa_compile.benchmarks.blocks import Case


@pytest.mark.parametrize(("preset", "count"), [("tiny-v4", 3), ("tiny-glm-flash", 2), ("tiny", 2)])
@pytest.mark.parametrize(("tokens", "requests"), [(2, 2), (3, 1)])
def test_copies_of_each_kind_of_layer_give_the_same(device, monkeypatch, preset, count, tokens, requests):
    monkeypatch.setattr(layers, "Runner", functools.partial(Runner, backend="eager"))
    monkeypatch.setattr(layers, "MOST_COPIES", 3)
    source = layers.rank_source(preset, 2)
    model = source.load(source.plan(), device)
    kinds = list(layers.layer_calls(model, Case(preset, 2, tokens, 40, requests)))
    assert len(kinds) >= count
    for _, (_, first, second), size in kinds:
        results = [[x for x in tree_leaves(call()) if isinstance(x, Tensor)] for call in (first, second)]
        assert size > 0 and all(a.equal(b) and a.isfinite().all() for a, b in zip(*results, strict=True))
