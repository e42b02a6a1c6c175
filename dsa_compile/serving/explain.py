"""The report for a whole model, from one trace of each distinct layer."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..compiler.options import Options
from ..compiler.report.explain import trace
from ..compiler.report.report import Report
from ..formats.arrangements import PROMISES, traits_of
from ..model.families.deepseek.attention import Batch
from ..model.families.deepseek.transformer import CausalLM
from .arrange import wanted_formats
from .caches import PAGE_SIZE, allocate_caches

DENSE_CONTEXT = 2048


@contextlib.contextmanager
def _as_if_arranged(model: CausalLM, settings: Options) -> Iterator[set[str]]:
    """Relabel a model that has no weights yet. Gives the formats that are new."""
    changes = wanted_formats(model, settings) if model.device.type == "meta" else {}
    before = {module: module.formats for module in changes}
    try:
        for module, formats in changes.items():
            module.formats = formats
        yield {format for formats in changes.values() for format in formats.values()}
    finally:
        for module, formats in before.items():
            module.formats = formats


def explain_layers(
    model: CausalLM,
    options: Mapping[str, Any],
    tokens: int = 1,
    kv_cache: str = "auto",
    page_size: int = PAGE_SIZE,
) -> Report:
    """`options` must name the target, since the model may be on the meta device."""
    config, settings = model.config, Options.parse(options)
    pages = 4 * -(-(config.index_topk or DENSE_CONTEXT) // max(1, page_size))
    caches = allocate_caches(model, pages, kv_cache=kv_cache, page_size=page_size, target=settings.target)
    with torch.device(model.device):
        ends = model.model.hc_head
        hidden = ends.start(ends.spread(torch.empty(tokens, config.hidden_size, dtype=model.dtype)))
        angles = tuple(torch.empty(tokens, config.qk_rope_head_dim // 2) for _ in range(2))
        where = [torch.empty(tokens, dtype=torch.int64) for _ in range(3)]
        batch = Batch(*where, torch.empty(2, pages, dtype=torch.int32))  # type: ignore[call-arg]
        picks = torch.empty(tokens, config.index_topk, dtype=torch.int32) if config.is_sparse else None
    total, seen = Report(str(settings.target)), {}
    with _as_if_arranged(model, settings) as formats:
        for i, (layer, cache) in enumerate(zip(model.model.layers, caches)):
            kind = tuple((name, p.dtype, p.shape) for name, p in layer.named_parameters())
            is_new = kind not in seen
            if is_new:
                inputs = {"hidden": hidden[0], "residual": hidden[1], "topk": None if cache.keys else picks}
                seen[kind] = trace(layer, (), inputs | {"angles": angles, "batch": batch, "cache": cache}, settings)
            total._merge(seen[kind], f"layers.{i}", timed=is_new)
    for promise in (text for trait, text in PROMISES.items() if any(trait in traits_of(f) for f in formats)):
        total._notes.append(f"no weights are read: they count as having {promise}, or else the next kernel serves")
    return total
