"""vLLM's loaders read whole tensors on every rank. This one leaves the reading to the model."""

from pathlib import Path
from typing import Any

from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf


def folder_of(model: ModelConfig, load: LoadConfig) -> str:
    if Path(model.model).is_dir():
        return model.model
    for pattern in ("*.json", "*.safetensors"):  # given both at once, vLLM takes only the first that matches
        folder = download_weights_from_hf(model.model, load.download_dir, [pattern], model.revision)
    return folder


class Loader(BaseModelLoader):
    def download_model(self, model_config: ModelConfig) -> None:
        folder_of(model_config, self.load_config)

    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        model.load()
