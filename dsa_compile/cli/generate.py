"""`dsa-compile generate`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from ..backends.targets import default_device, target_of
from ..formats.errors import DsaError
from ..model.build import require_memory, weight_bytes
from ..model.ranks import Ranks
from ..model.sharding import shard
from ..model.source import Source
from ..model.transformer import CausalLM
from ..serving import generate as serving
from ..serving.arrange import arrange_weights
from ..serving.caches import cache_bytes
from ..serving.explain import explain_layers
from ..serving.runner import check_backend
from .launch import local_ranks, run_on_ranks, world_size

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
DTYPES |= {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parse_dtype(name: str | None) -> torch.dtype | None:
    if name not in (None, "auto", *DTYPES):
        raise DsaError(f"unknown dtype {name!r}; known: auto, {', '.join(DTYPES)}")
    return DTYPES.get(name or "auto")


class Bytes:
    """Presets have no vocabulary, so a token is a byte of UTF-8."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode())


def tokenizer_of(source: Source) -> Any:
    if source.checkpoint is None:
        return Bytes()
    folder = source.checkpoint.folder
    if not (folder / "tokenizer.json").exists():
        raise DsaError(f"--prompt needs a tokenizer, but {folder} has no tokenizer.json: use --prompt-ids")
    from transformers import PreTrainedTokenizerFast

    try:  # this class reads data alone, and never code that the folder names
        return PreTrainedTokenizerFast.from_pretrained(folder)
    except Exception as error:  # the tokenizers library raises bare exceptions
        raise DsaError(f"cannot load the tokenizer in {folder}: {error}") from None


def parse_ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise DsaError(f"--prompt-ids takes integers such as 1,2,3, got {text[:60]!r}") from None


@dataclass
class Request:
    """What every rank is given."""

    source: Source
    dtype: str | None
    layers: int | None
    parallel: str
    explain: bool
    settings: dict[str, Any]  # the keywords of `serving.generate`

    def plan(self, ranks: Ranks) -> CausalLM:
        model = self.source.plan(parse_dtype(self.dtype), self.layers, self.settings["mtp"] > 0)
        return shard(model, self.parallel, ranks)

    def on_rank(self, prompts: Sequence[Sequence[int]], ranks: Ranks) -> serving.Generation:
        settings, device, model = self.settings, default_device(), self.plan(ranks)
        notes = Console(stderr=True, quiet=ranks.rank > 0)
        own, caching = serving.own_prompts(prompts, model.peers), (settings["kv_cache"], settings["page_size"])
        pages = sum(serving.pages_for(own, settings["max_new_tokens"], settings["mtp"], settings["page_size"]))
        needs = {"weights": weight_bytes(model), "cache": cache_bytes(model, pages, target_of(device), *caching)}
        sharing = local_ranks(ranks.size) if device.type == "cpu" else 1
        require_memory({what: size * sharing for what, size in needs.items()}, device)
        if self.explain and ranks.rank == 0:
            report = explain_layers(model, settings["options"] | {"target": target_of(device)}, len(own), *caching)
            notes.print(f"{report}\n", markup=False, highlight=False, soft_wrap=True)
        self.source.load(model, device, lambda items: track(items, "loading", console=notes, transient=True))
        with notes.status("compiling and generating"):
            if settings["backend"] == "dsa":
                arrange_weights(model, settings["options"])
            return serving.generate(model, prompts, **settings)

    def run(self, texts: Sequence[str], ids: Sequence[str], tp: int | None) -> dict[str, Any] | None:
        """Everything that can be wrong is checked before a weight is read. Under torchrun only rank 0 has a result."""
        settings, size = self.settings, world_size(tp)
        if not texts and not ids:
            raise DsaError("give a --prompt or --prompt-ids")
        tokenizer = tokenizer_of(self.source) if texts else None
        prompts = [tokenizer.encode(text) for text in texts] + [parse_ids(text) for text in ids]  # type: ignore[union-attr]
        new, mtp = settings["max_new_tokens"], settings["mtp"]
        serving.check_request(self.source.config, prompts, new, mtp, settings["temperature"])
        check_backend(settings["backend"], settings["options"])
        if size > 1:
            self.plan(Ranks(0, size))  # refuse, or download, once and before any rank starts
        result = run_on_ranks(functools.partial(self.on_rank, prompts), size)
        if result is None:
            return None
        out: dict[str, Any] = {"tokens": result.tokens, "logprobs": result.logprobs}
        if tokenizer and self.source.checkpoint:
            out["text"] = [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in result.tokens]
        return out | ({"acceptance_rate": result.acceptance_rate} if mtp else {})
