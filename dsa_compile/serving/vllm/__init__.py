"""Serve the plain model, compiled by "dsa", from inside vLLM."""

import importlib.metadata
import os

NAME = "dsa"
DUMMY = "dsa_dummy"  # the load format that stands for vLLM's "dummy"
VLLM_RELEASE = "0.36"  # the one that is tested; the `vllm` extra in pyproject.toml names it too
ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV3ForCausalLM", "HYV4ForCausalLM")


def register() -> None:
    """vLLM calls every installed plugin unless VLLM_PLUGINS lists some. This one acts only when it is listed.

    vLLM's registry of models stays as it is, since its other models build some of these inside themselves. Our config
    hook selects our loader, and that loader builds our classes.
    """
    if NAME not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return
    installed = importlib.metadata.version("vllm")
    if not installed.startswith(f"{VLLM_RELEASE}."):
        raise SystemExit(
            f'the {NAME} plugin needs vLLM {VLLM_RELEASE}, not {installed}: pip install "vllm~={VLLM_RELEASE}.0"'
        )
    from vllm.model_executor.model_loader import register_model_loader

    from .hooks import register_config_hooks
    from .loader import Loader
    from .prefix_cache import reset_after_updates

    for load_format in (NAME, DUMMY):
        register_model_loader(load_format)(Loader)
    register_config_hooks()
    reset_after_updates()
