"""Serve a plain model, compiled by "dsa", from inside SGLang.

| files | their job |
|---|---|
| hooks, logs | put the rest in SGLang's place, in each of its processes |
| configure, settings, refusals, fields | resolve a server's arguments, before any worker starts |
| checkpoints, loader, collectives, modes, models/ | load and compile the model on each rank |
| drafter | run its multi-token prediction layer for SGLang's EAGLE worker |
| pool | keep the model's caches in pages that SGLang hands out |
| attention | turn SGLang's description of a step into a `Batch` |
| updates | change the weights of a running server |
"""

import importlib.metadata
import os
import traceback

NAME = "dsa_compile"  # in SGLang's registries, where "dsa" is its own sparse attention
LOAD_FORMAT = (
    "dsa"  # means "auto". Where SGLang has not started the plugin, it refuses this, and so serves no other model
)
SWITCH = "DSA_SGLANG"
SGLANG_RELEASE = "1.0.1"  # the one that is tested; the `sglang` extra in pyproject.toml names it too


def register() -> None:
    """SGLang calls this in each of its processes. It would log an `Exception` and go on to serve its own model."""
    switch = os.environ.get(SWITCH, "")
    if switch in ("", "0"):
        return
    if switch != "1":
        raise SystemExit(f"{SWITCH} takes 1 or 0, but is {switch!r}")
    try:
        installed = importlib.metadata.version("sglang")
        if installed.partition("+")[0] != SGLANG_RELEASE:
            raise SystemExit(f"{SWITCH}=1 needs SGLang {SGLANG_RELEASE}, not {installed}")
        from .hooks import install

        install()
    except Exception as error:
        traceback.print_exc()
        raise SystemExit(f"{SWITCH}=1 is set, but the plugin cannot start: {error!r}") from error
