"""A whole decode step of `generate`, beside the sum of its blocks timed apart."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..backends.targets import default_device
from ..formats.caches import Pages
from ..model.checkpoints import build
from ..model.checkpoints.load_model import load_model
from ..model.families.deepseek.transformer import Layer
from ..ops.samples import fill
from ..serving.caches import PAGE_SIZE, allocate_caches
from ..serving.compiled import compiled, mark_arguments
from ..serving.paging import Paging
from ..serving.runner import Runner
from ..serving.sampling import Draw
from ..serving.session import Session
from . import timing
from .blocks import Case
from .suites import Row, measured_row


def whole_model(cases: Sequence[Case], format: str, layers: int) -> Iterator[Row]:
    device = default_device()
    made: dict[str, Any] = {}
    for case in cases:
        if case.model not in made:
            made = {case.model: load_model(case.model, device=device, layers=layers, weights=format)}
        model, pages = made[case.model], -(-(case.context + 64) // PAGE_SIZE)
        caches = allocate_caches(model, case.batch * pages, kv_cache="fp8")
        for paged in (paged for pair in caches for paged in pair if paged):
            fill(Pages(paged.data, paged.layout))
        paging = Paging(model, PAGE_SIZE, chunk=1, drafts=0)
        session = Session(Runner(model, caches), paging, case.batch, pages * PAGE_SIZE, 64, 0.0, Draw())
        session.place([{"paged": range(row * pages, (row + 1) * pages)} for row in range(case.batch)])
        session.position += case.context - 1
        session.pending.random_(model.config.vocab_size)

        batch = session.batch(session.position, session.requests)
        hidden, angles = model.model.embed_tokens(session.pending[:, 0]), model.model.rotary(session.position)
        residual, picks = torch.zeros_like(hidden), None
        attend, feed_forward = compiled(Layer.attend, "dsa"), compiled(Layer.feed_forward, "dsa")
        attention: list[Any] = []
        mlps: list[Any] = []
        touched: float = build.weight_bytes(model) - model.model.embed_tokens.weight.nbytes
        for layer, cache in zip(model.model.layers, caches):
            picks = None if cache.keys else picks
            mark_arguments(hidden, residual, picks, *angles, batch)
            attention.append(functools.partial(attend, layer, hidden, residual, picks, angles, batch, cache))
            hidden, residual, picks = attention[-1]()
            mark_arguments(hidden, residual, batch)
            mlps.append(functools.partial(feed_forward, layer, hidden, residual))
            if hasattr(layer.mlp, "experts"):
                used = len(layer.mlp.gate(layer.post_attention_layernorm(hidden + residual))[1].unique())
                touched -= build.weight_bytes(layer.mlp.experts) * (1 - used / model.config.n_routed_experts)
            touched += case.batch * model.config.index_topk * cache.latent.layout.row_size
            touched += cache.keys.data.nbytes if cache.keys else 0
            hidden, residual = mlps[-1]()
        parts = attention, mlps, [functools.partial(model.logits, hidden)]
        total = sum(timing.microseconds(calls) * len(calls) for calls in parts)
        row = measured_row(case, [session.decode], int(touched), None)
        yield row | {"layers": layers, "baselines": {"sum_of_blocks": total}}
