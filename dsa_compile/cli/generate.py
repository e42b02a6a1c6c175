"""`dsa-compile generate`."""

import functools
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from rich.console import Console
from rich.progress import track
from rich.status import Status

from ..backends.targets import default_device, target_of
from ..compiler import progress
from ..formats.errors import DsaError
from ..model.checkpoints.build import require_memory, weight_bytes
from ..model.checkpoints.load_model import Source
from ..model.protocol import Model, peers_of
from ..model.ranks import Ranks
from ..model.sharding import shard
from ..serving.arrange import arrange_weights
from ..serving.caches import cache_bytes
from ..serving.explain import explain_layers
from ..serving.generate import complete
from ..serving.preload import Watch, for_prompts, load_and_compile
from ..serving.settings import Settings
from .launch import local_ranks, run_on_ranks, standard_output, world_size
from .prompts import Codec, Prompt
from .stream import Output

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
DTYPES |= {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parse_dtype(name: str | None) -> torch.dtype | None:
    if name not in (None, "auto", *DTYPES):
        raise DsaError(f"unknown dtype {name!r}; known: auto, {', '.join(DTYPES)}")
    return DTYPES.get(name or "auto")


def _show_step(status: Status, record: logging.LogRecord) -> None:
    status.update(getattr(record, "begins", "generating"))


@dataclass
class GenerateCommand:
    """What every rank is given."""

    source: Source
    dtype: str | None
    layers: int | None
    parallel: str
    explain: bool
    settings: Settings
    stops: Sequence[str]
    stream: bool  # rank 0 shows the completions as they come

    def plan(self, ranks: Ranks) -> Model:
        model = self.source.plan(parse_dtype(self.dtype), self.layers, self.settings.mtp > 0)
        return shard(model, self.parallel, ranks)

    def load(self, prompts: Sequence[Sequence[int]], ranks: Ranks, notes: Console) -> Model:
        settings, device, model = self.settings, default_device(), self.plan(ranks)
        pages, caching = max(map(settings.pages, prompts)), (settings.kv_cache, settings.page_size)
        needs = {"weights": weight_bytes(model), "cache": cache_bytes(model, pages, target_of(device), *caching)}
        sharing = local_ranks(ranks.size) if device.type == "cpu" else 1
        require_memory({what: size * sharing for what, size in needs.items()}, device)
        if self.explain and ranks.rank == 0:
            options = {**(settings.options or {}), "target": target_of(device)}
            tokens = len(prompts[:: peers_of(model).size])
            report = explain_layers(model, options, tokens, *caching, whole_step=True)
            notes.print(f"{report.summary()}\n", markup=False, highlight=False, soft_wrap=True)

        def load(watch: Watch) -> Model:
            return self.source.load(
                model, device, lambda items: watch(track(items, "loading", console=notes, transient=True))
            )

        return load_and_compile(model, load, device, for_prompts(prompts, settings), settings.options, settings.backend)

    def on_rank(self, prompts: Sequence[Sequence[int]], output: Output, ranks: Ranks) -> dict[str, Any]:
        settings, notes = self.settings, Console(stderr=True, quiet=ranks.rank > 0)
        model, start = self.load(prompts, ranks, notes), time.perf_counter()
        with notes.status("generating") as status, progress.heard_by(functools.partial(_show_step, status)):
            if self.stream and ranks.rank == 0:
                output.stream_to(standard_output(), status.stop)
            if settings.backend == "dsa":
                arrange_weights(model, settings.options)
            result = complete(model, prompts, settings, output)
        if output.screen:
            for number, tokens in enumerate(result.tokens):  # those that other ranks ran
                output.show(number, tokens, done=True)
            print(output.rate(start, sum(map(len, result.tokens))), file=output.screen, flush=True)
        out: dict[str, Any] = {"tokens": result.tokens, "logprobs": result.logprobs}
        out |= {"text": [output.line(tokens) for tokens in result.tokens]} if output.as_text else {}
        out |= {"prompt_logprobs": result.prompt_logprobs} if settings.prompt_logprobs else {}
        return out | ({"acceptance_rate": result.acceptance_rate} if settings.mtp else {})

    def run(self, given: Sequence[Prompt], chat: bool, tp: int | None) -> dict[str, Any] | None:
        """Everything that can be wrong is checked before a weight is read. Under torchrun only rank 0 has a result."""
        settings, size, codec = self.settings, world_size(tp), Codec(self.source)
        if not given:
            raise DsaError("give a --prompt, --prompt-ids or --prompt-file")
        if chat and all(prompt.key == "prompt_ids" for prompt in given):
            raise DsaError("--chat puts text into the chat template, but every prompt is token ids")
        for stop in self.stops:
            if not stop:
                raise DsaError("--stop needs some text")
            codec.encode(Prompt("--stop", "prompt", stop), chat=False)
        if any(prompt.seed is not None for prompt in given):
            seeds = [settings.seed if prompt.seed is None else prompt.seed for prompt in given]
            if None in seeds:
                raise DsaError(
                    f"{given[seeds.index(None)].where} has no seed, but other prompts do: add one, or --seed"
                )
            settings.seed = cast(list[int], seeds)
        prompts = settings.checked([codec.encode(prompt, chat) for prompt in given], self.source.config)
        has_text = bool(self.stops) or any(prompt.key != "prompt_ids" for prompt in given)
        output = Output(Codec(self.source) if size > 1 else codec, self.stops, has_text and codec.folder is not None)
        if size > 1:
            self.plan(Ranks(0, size))  # refuse, or download, once and before any rank starts
        return run_on_ranks(functools.partial(self.on_rank, prompts, output), size)
