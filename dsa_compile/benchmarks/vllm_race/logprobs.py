"""Log-probabilities of one prompt and its continuation, and of the same with faults planted in the plugin's weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

import dsa_compile

from .driver import Driver
from .setups import GivenCheckpoint, RaceCase

# Which parameters are scaled, and by what. Each factor can be undone exactly.
FAULTS = {
    "indexers keep the worst keys": ("indexer.weights_proj.weight", -1.0),
    "one layer's routed experts doubled": ("layers.1.mlp.experts.down_proj_scale_inv", 2.0),
}
STREAM_FAULTS = dict(list(FAULTS.items())[:1]) | {
    "one layer's output gates negated": ("1.self_attn.linear_gate.weight", -1.0)
}


@contextlib.contextmanager
def _planted(model: torch.nn.Module, ending: str, factor: float) -> Iterator[None]:
    hit = [parameter for name, parameter in model.named_parameters() if name.endswith(ending)]
    if not hit:
        raise RuntimeError(f"the model has no parameter {ending}")

    def scale(by: float) -> None:
        for parameter in hit:
            parameter.data.mul_(by)
        dsa_compile.refresh(model)

    scale(factor)
    try:
        yield
    finally:
        scale(1 / factor)


def _scored(driver: Driver, case: RaceCase) -> dict[str, list[Any]]:
    return driver.scores(driver.prompt(999, case.tokens), 2 * driver.setup.sizes.steps)


def logprobs(driver: Driver, case: RaceCase) -> dict[str, Any]:
    faults = {}
    result = _scored(driver, case)
    if isinstance(driver.setup, GivenCheckpoint):  # the faults are planted by the names of our own families' weights
        return result | {"index_topk": driver.setup.raw_config.get("index_topk", case.tokens), "faults": {}}
    for name, fault in (STREAM_FAULTS if driver.setup.config.hc_mult else FAULTS).items() if driver.ours else ():
        if "indexer" in fault[0] and not driver.setup.config.is_sparse:
            continue
        with torch.inference_mode(), _planted(driver.model, *fault):
            faults[name] = _scored(driver, case)
    return result | {"index_topk": driver.setup.config.index_topk, "faults": faults}
