"""`generate`'s arguments, checked before a weight is read or a graph is compiled."""

import operator
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ..compiler.options import Options
from ..formats.errors import DsaError
from ..model.picks import KINDS
from .compiled import check_backend

MAX_DRAFTS, MAX_PAGE_SIZE, MAX_PROMPTS = 64, 1 << 16, 1_000_000


def _plain(value: Any) -> Any:
    """Tensors, arrays and their scalars as Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_sequence(value: Any) -> bool:
    """Tensors and arrays count, and are asked their length before they become lists."""
    return getattr(value, "ndim", 0) > 0 or (isinstance(value, Sequence) and not isinstance(value, str))


def _integer(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    try:
        number = operator.index(_plain(value))
    except TypeError:
        raise DsaError(f"{name} must be an integer, got {reprlib.repr(value)}") from None
    if least is not None and number < least:
        raise DsaError(f"{name} must be {'positive' if least else '0 or more'}, got {number}")
    if most is not None and number > most:
        raise DsaError(f"{name} cannot be {number}: the limit is {most}")
    return number


def _number(name: str, value: Any, most: float) -> float:
    if not (isinstance(number := _plain(value), Real) and 0 <= float(number) <= most):
        raise DsaError(f"{name} must be a number from 0 to {most}, got {reprlib.repr(value)}")
    return float(number)


@dataclass
class Settings:
    max_new_tokens: int
    ignore_eos: bool
    temperature: float
    top_p: float
    top_k: int
    seed: int | Sequence[int] | None
    prompt_logprobs: bool
    mtp: int
    backend: str
    options: Mapping[str, Any] | None
    kv_cache: str
    page_size: int
    prefill_chunk: int | None = None
    return_picks: bool | str = False
    picks: Sequence[Mapping[str, Any]] | None = None  # checked against the model, before anything is compiled

    def __post_init__(self) -> None:
        if self.prompt_logprobs not in (None, False, True):
            raise DsaError(f"prompt_logprobs must be True or False, got {reprlib.repr(self.prompt_logprobs)}")
        self.max_new_tokens = _integer("max_new_tokens", self.max_new_tokens, 0 if self.prompt_logprobs else 1)
        self.temperature = _number("temperature", self.temperature, float("inf"))
        self.top_p = 1.0 if self.top_p is None else _number("top_p", self.top_p, 1)
        self.top_k = 0 if self.top_k is None else _integer("top_k", self.top_k, 0)
        self.mtp = _integer("mtp", self.mtp, 0, MAX_DRAFTS)
        self.page_size = _integer("page_size", self.page_size, 1, MAX_PAGE_SIZE)
        if self.prefill_chunk is not None:
            self.prefill_chunk = _integer("prefill_chunk", self.prefill_chunk, 1)
        if not isinstance(self.return_picks, bool | str) or self.return_picks not in (False, True, *KINDS):
            kinds = " or ".join(map(repr, KINDS))
            raise DsaError(f"return_picks must be True, False, {kinds}, got {reprlib.repr(self.return_picks)}")
        if self.mtp and self.temperature:
            raise DsaError("multi-token prediction is greedy, so it takes no temperature")
        Options.parse(self.options)
        check_backend(self.backend, self.options)

    def seeds(self, count: int) -> list[int] | None:
        """One for each of `count` prompts."""
        if (seed := _plain(self.seed)) is None:
            return None
        if not isinstance(seed, list | tuple | range):
            return [_integer("seed", seed)] * count
        if len(seed) != count:
            raise DsaError(f"seed has {len(seed)} entries, but there are {count} prompts")
        return [_integer("each seed", each) for each in seed]

    def room(self, prompt: Sequence[int]) -> int:
        """A finished request keeps verifying and drafting in place until the host looks, so drafts need room too."""
        return len(prompt) + self.max_new_tokens + 3 * self.mtp

    def pages(self, prompt: Sequence[int]) -> int:
        return -(-self.room(prompt) // self.page_size)

    def checked(self, prompts: Any, config: Any) -> list[list[int]]:
        """The prompts as lists of token ids."""
        ids = checked_prompts(prompts, config, self.max_new_tokens)
        self.seeds(len(ids))
        return ids


def checked_prompts(prompts: Any, config: Any, new_tokens: int = 0) -> list[list[int]]:
    if not _is_sequence(prompts):
        raise DsaError(f"prompts must be a list of token id lists, or a 2-D tensor, got {reprlib.repr(prompts)}")
    if not len(prompts):
        raise DsaError("there is no prompt")
    _integer("the number of prompts", len(prompts), most=MAX_PROMPTS)
    return [_checked_prompt(number, prompt, config, new_tokens) for number, prompt in enumerate(prompts, 1)]


def _checked_prompt(number: int, prompt: Any, config: Any, new_tokens: int) -> list[int]:
    if isinstance(prompt, str):
        raise DsaError(f"prompt {number} is text, but generate takes token ids: encode it with the tokenizer")
    if not _is_sequence(prompt):
        got = reprlib.repr(_plain(prompt))
        raise DsaError(f"prompt {number} must be a list of token ids, got {got}; one prompt is [[1, 2, 3]]")
    if not len(prompt):
        raise DsaError(f"prompt {number} is empty")
    limit = getattr(config, "max_position_embeddings", None)
    if limit is not None and len(prompt) + new_tokens > limit:
        raise DsaError(
            f"prompt {number} has {len(prompt)} tokens, which with {new_tokens} new ones is past the "
            f"model's limit of {limit} (max_position_embeddings)"
        )
    ids = [t if type(t) is int else _integer(f"each token id in prompt {number}", t) for t in _plain(prompt)]
    if (bad := next((t for t in ids if not 0 <= t < config.vocab_size), None)) is not None:
        raise DsaError(f"token id {bad} in prompt {number} is out of range: the vocabulary has {config.vocab_size}")
    return ids
