"""Resolve a server's arguments, before any worker starts."""

import json
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.configs.model_config_parser_registry import ModelConfigParserBase
from sglang.srt.model_executor.cuda_graph_config import with_phase
from sglang.srt.server_args import ServerArgs
from transformers import PreTrainedConfig

from ...formats.errors import DsaError
from ...model import protocol
from ...model.checkpoints.load_model import Source
from ..caches import PAGE_SIZE, cache_bytes
from . import LOAD_FORMAT, NAME, SWITCH
from .checkpoints import plan_of, source_of
from .refusals import check_arguments, check_cuda_graphs
from .settings import Arguments, kv_cache_of

PREFILL_REQUESTS = 256  # the most in a captured step of prefill, unless --max-running-requests is given
Step = Callable[[ServerArgs], None]  # SGLang's own handling at the same point


class NamesOnly(ModelConfigParserBase):
    """Of config.json, the names by which SGLang picks its parsers of replies. transformers need not know them."""

    def parse(self, model: Any, trust_remote_code: bool, revision: str | None = None, **_: Any) -> PreTrainedConfig:
        raw, _ = PreTrainedConfig.get_config_dict(model, revision=revision)
        return PreTrainedConfig(architectures=raw.get("architectures"), model_type=raw.get("model_type") or NAME)


class PlainModelConfig(ModelConfig):
    def _verify_quantization(self) -> None:
        """Our loader reads a checkpoint's formats itself."""


def _summary(source: Source, args: Arguments) -> dict[str, Any]:
    """All that SGLang is told of config.json. From the whole it would choose caches and kernels for its own model."""
    assert source.checkpoint is not None
    raw, config = source.checkpoint.raw_config, source.config
    is_deepseek_v3 = any("DeepseekV3" in name for name in raw.get("architectures") or ())
    summary = {
        "architectures": ["DsaDeepseekV3" if is_deepseek_v3 else "DsaForCausalLM"],
        "dtype": str(source.checkpoint.dtype).removeprefix("torch."),
        "vocab_size": getattr(config, "vocab_size", raw.get("vocab_size")),
        "eos_token_id": list(protocol.end_tokens(config)),
        "max_position_embeddings": getattr(config, "max_position_embeddings", None) or args.context_length,
    }
    # SGLang requires these, but only to size the layers and caches that we replace.
    return summary | {"hidden_size": args.tp_size, "num_attention_heads": args.tp_size, "num_hidden_layers": 1}


def model_config_for(
    server_args: ServerArgs, *, context_length: int | None = None, is_draft_model: bool = False, **_: Any
) -> ModelConfig:
    """It refuses what config.json and the model's class alone show that the workers would refuse."""
    args = resolving_view(server_args)
    try:
        source = source_of(args, weights=False)
        plan_of(source, args, torch.bfloat16)
        config = PlainModelConfig(
            args.model_path,
            trust_remote_code=args.trust_remote_code,
            revision=args.revision,
            context_length=context_length or args.context_length,
            dtype=args.dtype,
            is_draft_model=is_draft_model,
            sampling_defaults=args.sampling_defaults,
            model_config_parser=NAME,
            model_override_args=json.dumps(_summary(source, args)),
        )
        cache_bytes(plan_of(source, args, config.dtype), 1, "cpu", kv_cache_of(args, config.dtype), args.page_size)
    except DsaError as error:
        raise DsaError(f"{SWITCH}=1 is set, but the plugin cannot serve {args.model_path}: {error}") from None
    return config


def before_resolving(server_args: ServerArgs, step: Step) -> None:
    """Refuse what the plugin cannot honour, and set its defaults."""
    step(server_args)
    check_arguments(server_args)
    declare_resolution(
        server_args,
        NAME,
        load_format="auto" if server_args.load_format == LOAD_FORMAT else server_args.load_format,
        model_config_parser=NAME,
        attention_backend=NAME,
        prefill_attention_backend=None,
        decode_attention_backend=None,
        page_size=PAGE_SIZE if server_args.page_size is None else server_args.page_size,
        disable_flashinfer_autotune=True,
    )


def resolve_cuda_graphs(server_args: ServerArgs, step: Step) -> None:
    """SGLang's default for prefill cuts a graph at its own attention layers. Our steps are captured whole."""
    step(server_args)
    args = resolving_view(server_args)
    config, chosen = args.cuda_graph_config, server_args._cuda_graph_config_locked
    if config.prefill.backend == "breakable" and ("prefill", "backend") not in chosen:
        config = with_phase(config, "prefill", backend="full")
    if config.prefill.full_prefill_max_req is None:
        config = with_phase(config, "prefill", full_prefill_max_req=args.max_running_requests or PREFILL_REQUESTS)
    check_cuda_graphs(config)
    declare_resolution(server_args, NAME, cuda_graph_config=config)


def check_was_resolved_here(server_args: ServerArgs) -> None:
    """`launch_server`, when Python calls it, resolves the arguments before it loads any plugin."""
    server_args.resolve_once()
    if resolving_view(server_args).attention_backend != NAME:
        raise DsaError(
            f"{SWITCH}=1 is set, but SGLang resolved its arguments before it loaded the plugin. "
            "Call sglang.srt.plugins.load_plugins() before you launch the server"
        )
