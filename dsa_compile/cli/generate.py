"""`dsa-compile generate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from ..backends.targets import default_device, target_of
from ..formats.errors import DsaError
from ..model.build import require_memory, weight_bytes
from ..model.source import Source
from ..serving import generate as serving
from ..serving.caches import cache_bytes
from ..serving.explain import explain_layers
from ..serving.runner import check_backend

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
    source: Source
    texts: Sequence[str]
    ids: Sequence[str]
    dtype: str | None
    layers: int | None
    explain: bool
    settings: dict[str, Any]  # the keywords of `serving.generate`

    def run(self, notes: Console) -> dict[str, Any]:
        """Everything that can be wrong is checked before a weight is read."""
        settings, device = self.settings, default_device()
        if not self.texts and not self.ids:
            raise DsaError("give a --prompt or --prompt-ids")
        tokenizer = tokenizer_of(self.source) if self.texts else None
        prompts = [tokenizer.encode(text) for text in self.texts] + [parse_ids(text) for text in self.ids]  # type: ignore[union-attr]
        new, mtp, caching = settings["max_new_tokens"], settings["mtp"], (settings["kv_cache"], settings["page_size"])
        serving.check_request(self.source.config, prompts, new, mtp, settings["temperature"])
        check_backend(settings["backend"], settings["options"])
        model = self.source.plan(parse_dtype(self.dtype), self.layers, mtp > 0)
        pages = sum(serving.pages_for(prompts, new, mtp, settings["page_size"]))
        require_memory(
            {"weights": weight_bytes(model), "cache": cache_bytes(model, pages, target_of(device), *caching)}, device
        )
        if self.explain:
            report = explain_layers(model, settings["options"] | {"target": target_of(device)}, len(prompts), *caching)
            notes.print(f"{report}\n", markup=False, highlight=False, soft_wrap=True)
        self.source.load(model, device, lambda items: track(items, "loading", console=notes, transient=True))
        with notes.status("compiling and generating"):
            result = serving.generate(model, prompts, **settings)
        out: dict[str, Any] = {"tokens": result.tokens, "logprobs": result.logprobs}
        if tokenizer and self.source.checkpoint:
            out["text"] = [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in result.tokens]
        return out | ({"acceptance_rate": result.acceptance_rate} if mtp else {})
