"""SGLang's arguments in our own terms."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...formats.errors import DsaError

Arguments = Any  # a `ServerArgs`, or SGLang's view of one with the values that it has resolved
FP8_CACHE = "fp8_e4m3"


def json_object(args: Arguments, field: str) -> dict[str, Any]:
    given = getattr(args, field) or {}
    try:
        parsed = json.loads(given) if isinstance(given, str) else given
    except ValueError:
        parsed = None
    if not isinstance(parsed, Mapping):
        raise DsaError(f"{flag_of(field)} takes a JSON object, but got {given!r}")
    return dict(parsed)


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


class PluginSettings(NamedTuple):
    """What is given in `--model-loader-extra-config`."""

    model_class: str | None
    adapter: str | None
    weights: str | None
    options: dict[str, Any]  # all other keys, which are the backend's

    @staticmethod
    def of(args: Arguments) -> "PluginSettings":
        options = json_object(args, "model_loader_extra_config")
        names = {key: options.pop(key, None) for key in ("model_class", "adapter", "weights")}
        for key, name in names.items():
            if name is not None and not (isinstance(name, str) and name):
                raise DsaError(f"{key} in --model-loader-extra-config takes one name, but got {name!r}")
        return PluginSettings(options=options, **names)


def kv_cache_of(args: Arguments, dtype: torch.dtype) -> str:
    """For a model in `dtype`. The cache is either in that, or in FP8."""
    if args.kv_cache_dtype == FP8_CACHE:
        return "fp8"
    if args.kv_cache_dtype == "auto" or (args.kv_cache_dtype in ("bf16", "bfloat16") and dtype == torch.bfloat16):
        return "auto"
    raise DsaError(f"--kv-cache-dtype {args.kv_cache_dtype} is not supported for a model in {dtype}")


def drafted_tokens(args: Arguments) -> int:
    """How many tokens a request has in a step that verifies drafts, or 0 with no drafter."""
    return args.speculative_num_draft_tokens if args.speculative_algorithm else 0


def max_step_tokens(args: Arguments) -> int:
    """Of a chunk of prefill, or of a step of decoding."""
    chunk = args.chunked_prefill_size if args.chunked_prefill_size > 0 else args.max_prefill_tokens
    return max(chunk, (args.max_running_requests or 0) * max(1, drafted_tokens(args)))
