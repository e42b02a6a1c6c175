"""Serve the plain model, compiled by "dsa", from inside vLLM."""

import os

NAME = "dsa"
DUMMY = "dsa_dummy"  # the load format that stands for vLLM's "dummy"
ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV3ForCausalLM", "HYV4ForCausalLM")
DRAFTERS = ("DeepseekV32MTPModel", "DeepSeekMTPModel")  # of V3.2 and GLM, and of V3


def register() -> None:
    """vLLM calls every installed plugin unless VLLM_PLUGINS lists some. This one acts only when it is listed."""
    if NAME not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return
    from vllm import ModelRegistry
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    from .loader import Loader
    from .settings import Settings

    for load_format in (NAME, DUMMY):
        register_model_loader(load_format)(Loader)
    for architecture in DRAFTERS:
        ModelRegistry.register_model(architecture, f"{__name__}.drafter:DsaDrafter")
    for architecture in ARCHITECTURES:
        ModelRegistry.register_model(architecture, f"{__name__}.model:DsaForCausalLM")
        MODELS_CONFIG_MAP[architecture] = Settings
