"""Choose a benchmark's cases and run them."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..formats.errors import DsaError
from ..formats.fp8 import GROUP
from ..model import registry
from ..model.checkpoints.load_model import Source
from ..model.families.deepseek.config import PRESETS
from . import suites, timing
from .blocks import Case
from .layers import each_layer, rank_source
from .whole_model import whole_model

V32, GLM, V4, CONTEXT = "deepseek-v3.2", "glm-5", "deepseek-v4-flash", 32768
# (model, tp, tokens, context)
DEFAULTS = {
    "attention": [(V32, 1, 1, CONTEXT), (V32, 1, 1, 4 * CONTEXT), (V32, 1, 16, CONTEXT), (V32, 1, 64, CONTEXT)]
    + [(model, tp, batch, CONTEXT) for model, tp in ((V32, 8), (GLM, 1)) for batch in (1, 16, 64)],
    "prefill": [(V32, 1, 4096, CONTEXT), (V32, 1, 4096, 4 * CONTEXT), (GLM, 1, 4096, CONTEXT)],
    "moe": [(V32, 1, batch, 0) for batch in (1, 64, 4096)],
    "layer": [(V4, 8, batch, context) for batch, context in ((1, CONTEXT), (4, 8192), (64, 4096), (256, 1024))],
    "layer-prefill": [(V4, 8, 8192, context) for context in (8192, CONTEXT)],
    "model": [(V32, 1, batch, CONTEXT) for batch in (1, 16)],
}


def cases(suite: str, model: str | None, tp: int | None, batch: int | None, context: int | None) -> list[Case]:
    """The default rows that agree with the given values, or else all of them with those values put in."""
    given = model, tp, batch, context
    rows: list[Any] = [
        row for row in DEFAULTS[suite] if all(value in (None, default) for value, default in zip(given, row))
    ]
    rows = rows or [
        tuple(default if value is None else value for value, default in zip(given, row)) for row in DEFAULTS[suite]
    ]
    chosen = [Case._make((*row, 1 if suite.endswith("prefill") else row[2])) for row in dict.fromkeys(rows)]
    for case in chosen:
        known = registry.PRESETS if suite.startswith("layer") else PRESETS
        if case.model not in known:
            raise DsaError(f"unknown preset {case.model!r} for bench {suite}; known: {', '.join(known)}")
        if suite.startswith("layer"):
            rank_source(case.model, case.tp)
            if case.context < case.batch // case.requests:
                raise DsaError(f"--context must be at least {case.batch}, got {case.context}")
            continue
        config = PRESETS[case.model]
        if suite != "moe" and (config.hc_mult or not config.is_sparse):
            raise DsaError(f"the {suite} suite times sparse attention on one residual stream, which {case.model} lacks")
        if config.num_attention_heads % case.tp or (case.tp > 1 and suite == "model"):
            raise DsaError(f"--tp {case.tp} must divide the {config.num_attention_heads} heads of an attention block")
        if suite == "moe" and case.tp > 1 and config.moe_intermediate_size % (case.tp * GROUP):
            raise DsaError(f"--tp {case.tp} must cut {config.moe_intermediate_size} hidden values into {GROUP}s")
        if suite != "moe" and case.context < (least := max(config.index_topk, case.batch // case.requests)):
            raise DsaError(f"--context must be at least {least}, got {case.context}")
    return chosen


def _stock_layers(chosen: Sequence[Case], baselines: Sequence[str]) -> Iterator[suites.Row]:
    """At batch 1 only: for each request, the stock layer expands its cache to several gigabytes."""
    from .stock_attention import caches_latents, stock_layer

    for case in (case for case in chosen if case.batch == 1 and "inductor" in baselines):
        if caches_latents():
            yield stock_layer(case)
        else:
            warnings.warn("the stock attention layer is not timed: that needs transformers 5.27 or newer", stacklevel=1)


@torch.no_grad()
def run(
    suite: str,
    chosen: Sequence[Case],
    baselines: Sequence[str],
    weights: str | None,
    layers: int,
    profile: bool = False,
) -> Iterator[suites.Row]:
    if unknown := [name for name in baselines if name not in suites.BASELINES]:
        raise DsaError(f"unknown baseline {unknown[0]!r}; known: {', '.join(suites.BASELINES)}, none")
    Source.open("tiny", weights)
    if weights not in (None, "fp8_block") and suite in ("attention", "prefill"):
        raise DsaError(f"bench {suite} is defined on fp8_block weights")
    if not torch.cuda.is_available():
        raise DsaError("bench times GPU kernels, and this machine has no CUDA device")
    torch.manual_seed(0)
    rows: Iterator[suites.Row]
    format = weights or "fp8_block"
    if suite.startswith("layer"):
        rows = each_layer(chosen, weights, layers)
    elif suite == "model":
        rows = itertools.chain(whole_model(chosen, format, layers), _stock_layers(chosen, baselines))
    else:
        rows = suites.moe(chosen, baselines, format) if suite == "moe" else suites.attention(chosen, baselines)
    for row in rows:
        calls = row.pop("calls")
        row |= {"profile": timing.launches(calls)} if profile else {}
        del calls  # and their weights, before the next case makes its own
        yield row | {"device": torch.cuda.get_device_name()}
