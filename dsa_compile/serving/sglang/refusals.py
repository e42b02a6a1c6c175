"""Refuse, by name, each argument and each request that the plugin cannot honour."""

from collections.abc import Iterator
from typing import Any

from sglang.srt.server_args import ServerArgs

from ...formats.errors import DsaError
from ..compiled import check_backend
from . import LOAD_FORMAT, SWITCH
from .fields import ACCEPTED, ACCEPTED_GROUPS, REFUSED, REPLACED
from .logs import logger
from .settings import PluginSettings, flag_of

LOAD_FORMATS = ("auto", "safetensors", "dummy", LOAD_FORMAT)
GRAPH_BACKENDS = ("full", "disabled")
MTP_ALGORITHMS = ("EAGLE", "NEXTN")  # with no draft model named, both mean the checkpoint's own layer
EMBEDDING_INPUTS = ("input_embeds", "positional_embed_overrides")


def is_accepted(field: str) -> bool:
    if field.startswith("_"):  # SGLang's own notes of which arguments were given
        return True
    return field in ACCEPTED or (ServerArgs._NS_BY_FIELD[field] in ACCEPTED_GROUPS and field not in REFUSED)


def _changed_fields(args: ServerArgs) -> list[str]:
    defaults = ServerArgs(model_path=args.model_path)
    return [field for field in ServerArgs.__struct_fields__ if getattr(args, field) != getattr(defaults, field)]


def _refused_values(args: ServerArgs) -> Iterator[str]:
    if args.device not in (None, "cuda", "cpu"):
        yield f"--device {args.device}"
    if args.load_format not in LOAD_FORMATS:
        yield f"--load-format {args.load_format}"
    if args.model_impl not in ("auto", "sglang"):
        yield f"--model-impl {args.model_impl}"
    if args.ep_size not in (1, args.tp_size):
        yield f"--ep-size {args.ep_size} with --tp-size {args.tp_size}"
    if args.moe_a2a_backend not in (None, "none"):
        yield f"--moe-a2a-backend {args.moe_a2a_backend}"
    if args.speculative_algorithm is not None and args.speculative_algorithm.upper() not in MTP_ALGORITHMS:
        yield f"--speculative-algorithm {args.speculative_algorithm}"
    if args.speculative_eagle_topk not in (None, 1):
        yield f"--speculative-eagle-topk {args.speculative_eagle_topk}"
    if args.speculative_num_steps is not None and args.speculative_num_steps < 1:
        yield f"--speculative-num-steps {args.speculative_num_steps}"


def _refuse(features: list[str]) -> None:
    if features:
        raise DsaError(f"{SWITCH}=1 is set, but the plugin does not support {' or '.join(features)}")


def check_arguments(args: ServerArgs) -> None:
    """As they were given, before SGLang derives others from them."""
    check_backend("dsa", PluginSettings.of(args).options)
    changed = [field for field in _changed_fields(args) if not is_accepted(field)]
    _refuse([*(flag_of(field) for field in changed if field not in REPLACED), *_refused_values(args)])
    if changed:
        flags = ", ".join(map(flag_of, changed))
        logger.warning("No effect, since the plugin loads, compiles and picks kernels itself: %s", flags)


def check_cuda_graphs(config: Any) -> None:
    """A step is captured whole, or not at all."""
    chosen = {"decode": config.decode.backend, "prefill": config.prefill.backend}
    _refuse([f"--cuda-graph-backend-{phase} {name}" for phase, name in chosen.items() if name not in GRAPH_BACKENDS])


def check_request(manager: Any, request: Any, *_: Any, **__: Any) -> None:
    """SGLang answers a `ValueError` from here with status 400, and goes on serving."""
    for name in EMBEDDING_INPUTS:
        if getattr(request, name, None) is not None:
            raise ValueError(f"with {SWITCH}=1 the model takes token ids, so a request cannot have {name}")
