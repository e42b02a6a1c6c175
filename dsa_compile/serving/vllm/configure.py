"""Resolve the config of an engine that has switched the plugin on, before any worker starts."""

import copy
from collections.abc import Callable

from transformers import CONFIG_MAPPING
from vllm.config import CompilationMode, ModelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from ...model.caches import declared, leaves
from ..caches import PAGE_SIZE
from . import DUMMY, NAME, graphs
from .architecture import ARCHITECTURE
from .checkpoints import plan_from_config
from .refusals import check_connectors, check_settings
from .settings import drafts_with

# vLLM chooses a tokenizer and a chat format by these names. Its classes for them are models of text, as ours is.
KEPT_ARCHITECTURES = ("DeepseekV32ForCausalLM", "DeepseekV4ForCausalLM")
# Its classes for these take images, so ours stands in, and the tokenizer is named here.
TOKENIZER_MODES = {"DeepseekV41ForCausalLM": "deepseek_v41"}


def model_config_for(args: EngineArgs, create: Callable[[EngineArgs], ModelConfig]) -> ModelConfig:
    """vLLM would judge the model by its own class for the architecture, which may be missing, or of another kind."""
    overrides = args.hf_overrides
    if callable(overrides):  # it is refused, along with all else that is
        return create(args)
    raw = (get_hf_file_to_dict("config.json", args.model, args.revision) or {}) | overrides
    args = copy.copy(args)
    architectures = raw.get("architectures") or ()
    if not set(KEPT_ARCHITECTURES).intersection(architectures):
        args.hf_overrides = overrides | {"architectures": [ARCHITECTURE]}
    if args.tokenizer_mode == "auto":
        args.tokenizer_mode = next((TOKENIZER_MODES[name] for name in architectures if name in TOKENIZER_MODES), "auto")
    model_type = raw.get("model_type")
    if args.config_format in ("auto", "hf") and model_type not in CONFIG_MAPPING and model_type not in _CONFIG_REGISTRY:
        args.config_format = NAME
    config = create(args)
    config.hf_overrides = overrides
    return config


def configure(config: VllmConfig) -> None:
    """Refuse what the plugin cannot honour, select its loader, and set its defaults."""
    cache, load = config.cache_config, config.load_config
    check_settings(config)
    if not cache.user_specified_block_size:
        cache.block_size, cache.user_specified_block_size = PAGE_SIZE, True
    check_connectors(config, leaves(declared(plan_from_config(config))))
    load.load_format = DUMMY if load.load_format in ("dummy", DUMMY) else NAME
    config.model_config.quantization = None  # our loader reads the checkpoint's formats itself
    config.compilation_config.mode = CompilationMode.NONE
    graphs.set_defaults(config)
    if drafts_with(config, "dspark"):  # or vLLM would ask for these layers' states, which the model uses by itself
        config.speculative_config.draft_model_config.hf_config.dspark_target_layer_ids = None
    if current_platform.is_cpu():
        # For its own latent attention, it would turn off chunked prefill and prefix caching.
        config.model_config.model_arch_config.is_deepseek_mla = False
