"""Generate for a list of prompts."""

import hashlib
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..formats.errors import DsaError
from ..model import protocol
from ..model.picks import RequestPicks
from ..model.protocol import Model, device_of, peers_of, ranks_of
from .caches import PAGE_SIZE
from .picks import PickLog
from .scheduler import Scheduler, Watcher
from .settings import Settings


@dataclass(frozen=True)
class Generation:
    """Each prompt's new tokens, and their log-probabilities under the model itself: at temperature 1, with no cut.

    `acceptance_rate` is the share of drafts that held. `prompt_logprobs` score each prompt's tokens after the first.
    `picks` has a dict for each prompt: by name, a tensor [tokens, k] for all its tokens but the last new one.
    """

    tokens: list[list[int]]
    logprobs: list[list[float]]
    acceptance_rate: float | None = None
    prompt_logprobs: list[list[float]] | None = None
    picks: list[RequestPicks] | None = field(default=None, compare=False, repr=False)


def _refuse_other_calls(
    model: Model, prompts: Sequence[Sequence[int]], settings: Settings, log: PickLog | None
) -> None:
    """Ranks with other prompts would add up each other's hidden states, with no error."""
    sharing = [ranks for ranks in (ranks_of(model), peers_of(model)) if ranks.size > 1]
    if not sharing:
        return
    call = [value for name, value in vars(settings).items() if name not in ("options", "seed", "picks")]
    call += [list(log.followed), [zlib.crc32(rows.numpy().data) for rows in log.given]] if log else []
    digest = hashlib.blake2b(json.dumps([prompts, call, settings.seeds(len(prompts))]).encode()).hexdigest()
    for ranks in sharing:
        if len(set(ranks.gather_text(digest, device_of(model)))) > 1:
            raise DsaError("every rank must give generate the same prompts and settings, but they differ")


@torch.no_grad()
def complete(model: Model, prompts: Sequence[Sequence[int]], settings: Settings, watcher: Watcher) -> Generation:
    """`generate`, for prompts that `settings` has checked."""
    if settings.mtp and not protocol.has_drafter(model):
        raise DsaError("mtp needs the multi-token prediction layer: load the model with mtp=True")
    log = PickLog(model, prompts, settings) if settings.return_picks or settings.picks is not None else None
    _refuse_other_calls(model, prompts, settings, log)
    requests = Scheduler(model, prompts, settings, watcher, log).run()
    results: list[Any] = [(r.number, r.tokens, r.logprobs, r.prompt_logprobs, *r.tally) for r in requests]
    if peers_of(model).size > 1:
        results = sorted(
            r for text in peers_of(model).gather_text(json.dumps(results), device_of(model)) for r in json.loads(text)
        )
    _, tokens, logprobs, scores, accepted, drafted = map(list, zip(*results))
    rate = sum(accepted) / sum(drafted) if sum(drafted) else None
    lengths = [len(prompt) + len(new) - 1 for prompt, new in zip(prompts, tokens)]
    picks = log.results(lengths) if log and log.recorded else None
    return Generation(tokens, logprobs, rate, scores if settings.prompt_logprobs else None, picks)


def generate(
    model: Model,
    prompts: Sequence[Sequence[int] | Tensor] | Tensor,
    *,
    max_new_tokens: int = 32,
    ignore_eos: bool = False,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int | Sequence[int] | None = None,
    prompt_logprobs: bool = False,
    mtp: int = 0,
    backend: str = "dsa",
    options: Mapping[str, Any] | None = None,
    kv_cache: str = "auto",
    page_size: int = PAGE_SIZE,
    prefill_chunk: int | None = None,
    return_picks: bool | str = False,
    picks: Sequence[Mapping[str, Any]] | None = None,
) -> Generation:
    """Continue each prompt, greedily unless there is a `temperature`. `mtp` is the number of tokens to draft.

    With a `seed`, or one for each prompt, a request's noise depends on its seed and its prompt alone.
    `return_picks` records each token's experts and indexer top-k, or one kind: "experts" or "index". Given `picks` in
    that form, the model follows them for as many tokens as they cover.
    On a parallel model, every rank makes the same call and gets the same result.
    """
    protocol.check(model)
    if device_of(model).type == "meta":
        raise DsaError("generate takes a model with its weights loaded, but got one on the meta device")
    settings = Settings(
        max_new_tokens=max_new_tokens,
        ignore_eos=ignore_eos,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        prompt_logprobs=prompt_logprobs,
        mtp=mtp,
        backend=backend,
        options=options,
        kv_cache=kv_cache,
        page_size=page_size,
        prefill_chunk=prefill_chunk,
        return_picks=return_picks,
        picks=picks,
    )
    return complete(model, settings.checked(prompts, model.config), settings, Watcher())
