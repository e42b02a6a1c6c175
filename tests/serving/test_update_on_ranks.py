"""Two CPU ranks agree on an update before either writes, and on a call before either runs it."""

import sys

import pytest
import torch

from dsa_compile import DsaError, generate, update_weights
from dsa_compile.cli.launch import run_on_ranks
from dsa_compile.model.sharding import MODES
from tests.serving.test_ranks import ON_CPU
from tests.serving.test_update import EXPERTS, assert_same, bits, model_in


def refusals(ranks):
    """The NaN lies in the last row of the last expert, which rank 1 holds in every mode."""
    messages = []
    for mode in MODES:
        model, name = model_in("fp8_block", mode, ranks), f"{EXPERTS}.3.up_proj.weight"
        before, new = bits(model), {"model.norm.weight": torch.zeros(256), name: torch.ones(256, 256)}
        new[name][-1] = torch.nan
        with pytest.raises(DsaError) as refusal:
            update_weights(model, new)
        assert_same(bits(model), before)
        messages.append(str(refusal.value))
        update_weights(model, new | {name: torch.ones(256, 256)})
        assert not model.model.norm.weight.any()
    with pytest.raises(DsaError, match="the same prompts and settings"):
        generate(model, [[3, ranks.rank]], backend="eager")
    return messages


@pytest.mark.skipif(sys.platform != "linux", reason="the test names Linux's loopback interface")
def test_a_refusal_on_one_rank_keeps_the_old_weights_on_all(monkeypatch):
    for name, value in ON_CPU.items():
        monkeypatch.setenv(name, value)
    heard = f"another rank refused the update: {EXPERTS}.3.up_proj.weight holds a NaN or an infinity"
    assert run_on_ranks(refusals, 2) == [heard] * len(MODES)
