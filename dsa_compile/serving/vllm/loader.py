"""vLLM's loaders read whole tensors on every rank. This one builds our classes, and leaves the reading to them."""

from typing import Any

from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.model_executor.model_loader.utils import initialize_model

from .checkpoints import source_of


class Loader(BaseModelLoader):
    def download_model(self, model_config: ModelConfig) -> None:
        source_of(model_config, self.load_config)

    def create_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> nn.Module:
        # Only workers get here, so the API server does not import vLLM's GPU code.
        from .drafter import DsaDrafter
        from .model import DsaForCausalLM

        model_class = DsaForCausalLM if model_config is vllm_config.model_config else DsaDrafter
        return initialize_model(vllm_config, prefix=prefix, model_class=model_class, model_config=model_config)

    def load_model(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = super().load_model(*args, **kwargs)
        model.is_updated = False  # vLLM ends the first load as it ends an update
        return model

    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        model.load()

    def reload_model(self, vllm_config: VllmConfig, model_config: ModelConfig, model: Any, **_: Any) -> None:
        """`reload_weights` calls this when it is given no tensors: first for the drafter, then for the model."""
        model.reload(model_config)
