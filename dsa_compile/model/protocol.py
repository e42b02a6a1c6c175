"""What the runtime asks of a model, which is any `nn.Module`. docs/own_model.md describes it for users.

| required | |
|---|---|
| `config` | has `vocab_size`, and may have `eos_token_id` and `max_position_embeddings` |
| `hidden_states(tokens, batch, caches)` | one row for each of a step's tokens |
| `logits(hidden)` | the head |
| `cache` on some modules | what they store: see caches.py |

A model whose last layers see other tokens only through windows may have `max_reach`: see serving/pruning.py.

A drafter is a submodule `mtp`, with one of two methods on the model:

| | |
|---|---|
| `draft(tokens, hidden, picks, batch, caches)` | one draft a call |
| `draft_block(tokens, size, batch, caches)` | all of a step's, from what `hidden_states` left in the drafter's caches |
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.errors import DsaError
from .caches import Declaration, declared, declares, is_drafters, leaves
from .ranks import ALONE, Ranks

Model = Any  # an `nn.Module` that has passed `check`
METHODS = {"hidden_states": ("tokens", "batch", "caches"), "logits": ("hidden",)}
DRAFT = {"draft": ("tokens", "hidden", "picks", "batch", "caches")}
DRAFT_BLOCK = {"draft_block": ("tokens", "size", "batch", "caches")}


def _lacking_methods(model: nn.Module, methods: dict[str, tuple[str, ...]]) -> list[str]:
    lacking = []
    for name, arguments in methods.items():
        method, wanted = getattr(model, name, None), f"a method {name}({', '.join(arguments)})"
        if not callable(method):
            lacking.append(wanted)
            continue
        try:
            inspect.signature(method).bind(*arguments)
        except TypeError:
            lacking.append(f"{wanted}, where it has {name}{inspect.signature(method)}")
    return lacking


def _lacking_caches(model: nn.Module) -> list[str]:
    lacking = [
        f"the name `cache` for {f'{path}.{name}'.lstrip('.')} (put a module's declarations in one tuple)"
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name != "cache" and declares(value)
    ]
    caches = declared(model)
    for path, cache in caches.items():
        if others := [leaf for leaf in leaves(cache) if not isinstance(leaf, Declaration)]:
            lacking.append(f"a declaration in place of the {type(others[0]).__name__} in {path}.cache")
    if not caches and not lacking:
        lacking.append("a module that declares what it stores, such as `self.cache = dsa_compile.Paged(width)`")
    return lacking


def check(model: object) -> None:
    """Refuse a module that cannot be served, with all that it lacks."""
    if not isinstance(model, nn.Module):
        raise DsaError(f"a model must be an nn.Module, such as one from load_model, but got a {type(model).__name__}")
    drafting = DRAFT_BLOCK if drafts_blocks(model) else DRAFT if has_drafter(model) else {}
    lacking = _lacking_methods(model, METHODS | drafting) + _lacking_caches(model)
    if not isinstance(getattr(getattr(model, "config", None), "vocab_size", None), int):
        lacking.append("a `config` with an integer `vocab_size`")
    if (reach := max_reach(model)) is not None and not (isinstance(reach, int) and reach >= 0):
        lacking.append(f"a count of tokens as its `max_reach`, where it has {reach!r}")
    if next(model.parameters(), None) is None:
        lacking.append("parameters")
    if lacking:
        raise DsaError(f"{type(model).__name__} cannot be served. It lacks " + "; ".join(lacking))


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def dtype_of(model: nn.Module) -> torch.dtype:
    """Of the activations: `model.dtype`, or else 16 bits if any parameter has them."""
    if isinstance(stated := getattr(model, "dtype", None), torch.dtype):
        return stated
    dtypes = (p.dtype for name, p in model.named_parameters() if not name.endswith("_scale"))  # INT4's are bfloat16
    return next((dtype for dtype in dtypes if dtype in (torch.bfloat16, torch.float16)), torch.float32)


def ranks_of(model: nn.Module) -> Ranks:
    """Those that run the same tokens, each with a share of the weights."""
    return getattr(model, "ranks", ALONE)


def peers_of(model: nn.Module) -> Ranks:
    """Those that run other tokens, in step with this one."""
    return getattr(model, "peers", ALONE)


def max_reach(model: nn.Module) -> int | None:
    """The largest reach that the model gives to `Batch.within`, if it leaves tokens out."""
    return getattr(model, "max_reach", None)


def has_drafter(model: nn.Module) -> bool:
    return isinstance(getattr(model, "mtp", None), nn.Module)


def drafts_blocks(model: nn.Module) -> bool:
    return has_drafter(model) and hasattr(model, "draft_block")


def caches_in_a_step(model: nn.Module) -> int:
    """How many of the entries of `allocate_caches` go to `hidden_states`. It fills a block drafter's too."""
    return sum(drafts_blocks(model) or not is_drafters(path) for path in declared(model))


def draft_logits(model: Model, hidden: Tensor) -> Tensor:
    """The drafter uses the model's head, unless the model has a `draft_logits` of its own."""
    return getattr(model, "draft_logits", model.logits)(hidden)


def end_tokens(config: Any) -> tuple[int, ...]:
    ends = getattr(config, "eos_token_ids", None) or getattr(config, "eos_token_id", None)
    return (ends,) if isinstance(ends, int) else tuple(ends or ())


def _plain_forward(self: Model, tokens: Tensor, batch: Any, caches: Any) -> Tensor:
    return self.logits(self.hidden_states(tokens, batch, caches))


def forward_adds_nothing(model: nn.Module) -> bool:
    """Whether the model has no `forward`, or one that is `logits` of `hidden_states` and no more."""
    if type(model).__call__ is not nn.Module.__call__:
        return False
    code, plain = getattr(model.forward, "__code__", None), _plain_forward.__code__
    is_plain = code is not None and (code.co_code, code.co_names) == (plain.co_code, plain.co_names)
    return is_plain or not has_forward(model)


def has_forward(model: nn.Module) -> bool:
    return getattr(model.forward, "__func__", None) is not nn.Module.forward
