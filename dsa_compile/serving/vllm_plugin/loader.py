"""vLLM's loaders read whole tensors on every rank. This one leaves the reading to the model."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.config import LoadConfig, ModelConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf

from ...backends.targets import default_device
from ...formats.errors import DsaError
from ...model.checkpoint import Checkpoint
from ...model.source import Source
from . import DUMMY, NAME

logger = init_logger(f"vllm.plugins.{NAME}")
REGROUPING = (
    "MXFP8 weights are held as fp8_block, for the FP8 GEMMs. "
    """--model-loader-extra-config '{"weights": "mxfp8"}' keeps them as stored, with 16-bit activations."""
)


def _open(model: ModelConfig, load: LoadConfig, weights: bool) -> Source:
    folder = model.model
    if not Path(folder).is_dir():
        # Given both at once, vLLM takes only the first that matches.
        for pattern in ("*.json", "*.safetensors") if weights else ("*.json",):
            folder = download_weights_from_hf(model.model, load.download_dir, [pattern], model.revision)
    if unknown := sorted(set(extra := load.model_loader_extra_config or {}) - {"weights"}):
        raise DsaError(f"unknown key {unknown[0]!r} in --model-loader-extra-config; known: weights")
    source = Source.open(Path(folder).absolute(), extra.get("weights"), model.hf_overrides)
    regroups = not extra.get("weights") and default_device().type == "cuda"
    if regroups and source.checkpoint and source.checkpoint.can_regroup:
        source.checkpoint.regroups = True
        logger.info_once(REGROUPING)
    return source


def source_of(model: ModelConfig, load: LoadConfig) -> Source:
    if load.load_format == DUMMY:
        return _open(model, load, weights=False).with_random_weights()
    return _open(model, load, weights=True)


class Files(Mapping[str, Tensor]):
    """A checkpoint's tensors, read when asked for. An update can check them all first without keeping a copy."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.stored = {tensor.name: tensor for tensor in checkpoint._tensors()}

    def __getitem__(self, name: str) -> Tensor:
        return self.stored[name].read()

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


class Loader(BaseModelLoader):
    def download_model(self, model_config: ModelConfig) -> None:
        source_of(model_config, self.load_config)

    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        model.load()

    def get_all_weights(self, model_config: ModelConfig, model: Any) -> Any:
        """For `reload_weights`: the pairs of a whole checkpoint of the same model, also after a start on dummies."""
        try:
            source = _open(model_config, self.load_config, weights=True)
            served, new = vars(model.source.config), vars(source.config)
            if changed := [key for key in new if new[key] != served[key] and key != "eos_token_ids"]:
                raise DsaError(f"{source.name} differs from the model being served in {', '.join(changed)}")
            source.plan(model_config.dtype, mtp=model.mtp is not None)
        except Exception:
            model_config.model = model.source.name  # vLLM has already noted the new path as the one to reload from
            raise
        assert source.checkpoint is not None
        model.source = source
        return Files(source.checkpoint).items()
