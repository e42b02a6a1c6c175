"""Log-probabilities of one prompt and its continuation, and of the same with faults planted in the plugin's weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

import dsa_compile

from .driver import Driver
from .setups import GivenCheckpoint, RaceCase


@contextlib.contextmanager
def planted(model: torch.nn.Module, ending: str, factor: float) -> Iterator[None]:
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
    setup, faults = driver.setup, {}
    result = _scored(driver, case)
    for name, fault in setup.family.faults.items() if driver.ours else ():
        with torch.inference_mode(), planted(driver.model, *fault):
            faults[name] = _scored(driver, case)
    config = setup.raw_config if isinstance(setup, GivenCheckpoint) else vars(setup.config)
    return result | {"index_topk": config.get("index_topk") or case.tokens, "faults": faults}
