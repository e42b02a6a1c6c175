"""vLLM's loaders read whole tensors on every rank. This one builds our classes, and leaves the reading to them.

Every vLLM process imports this file, so it imports the rest only when it is used.
"""

from typing import Any

from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.model_executor.model_loader.utils import initialize_model

from .settings import drafts_with


class Loader(BaseModelLoader):
    def download_model(self, model_config: ModelConfig) -> None:
        from .checkpoints import fetch

        fetch(model_config, self.load_config, weights=True)

    def create_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> nn.Module:
        from .drafter import DsaBlockDrafter, DsaDrafter
        from .model import DsaForCausalLM

        drafter_class = DsaBlockDrafter if drafts_with(vllm_config, "dspark") else DsaDrafter
        model_class = DsaForCausalLM if model_config is vllm_config.model_config else drafter_class
        return initialize_model(vllm_config, prefix=prefix, model_class=model_class, model_config=model_config)

    def load_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> nn.Module:
        if model_config is not vllm_config.model_config and drafts_with(vllm_config, "eagle3"):
            from .drafter import load_eagle3

            return load_eagle3(vllm_config, model_config, prefix)
        model = super().load_model(vllm_config, model_config, prefix)
        model.is_updated = False  # vLLM ends the first load as it ends an update
        return model

    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        model.load()

    def reload_model(self, vllm_config: VllmConfig, model_config: ModelConfig, model: Any, **_: Any) -> None:
        """`reload_weights` calls this when it is given no tensors: first for an MTP drafter, then for the model."""
        model.reload(model_config)
