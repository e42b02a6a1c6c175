"""What vLLM's registries see of a model that the plugin serves: its config, and its class."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformers import PreTrainedConfig
from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import SupportsPP
from vllm.sequence import IntermediateTensors
from vllm.transformers_utils.config_parser_base import ConfigParserBase

if TYPE_CHECKING:
    from ..engine_model import EngineModel

ARCHITECTURE = "DsaForCausalLM"


class PlainConfig(ConfigParserBase):
    """config.json as it stands, for a `model_type` that neither vLLM nor transformers knows."""

    def parse(
        self, model: str | Path, trust_remote_code: bool, revision: str | None = None, **more: Any
    ) -> tuple[dict[str, Any], PreTrainedConfig]:
        raw, _ = PreTrainedConfig.get_config_dict(model, revision=revision, token=more.get("token"))
        return raw, PreTrainedConfig.from_dict(dict(raw))


class Served(nn.Module, SupportsPP):
    """What the model and its drafter have in common. To vLLM it is a model of text, whatever config.json names."""

    plain: "EngineModel"

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.vllm_config = vllm_config

    def make_empty_intermediate_tensors(self, batch_size: int, dtype: Any, device: Any) -> IntermediateTensors:
        assert self.plain.stage is not None
        return IntermediateTensors(self.plain.stage.blank(batch_size))

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.plain.embedding(input_ids)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.plain.logits(hidden_states)

    def forward(
        self, input_ids: Tensor, positions: Tensor, intermediate_tensors: IntermediateTensors | None = None, **_: Any
    ) -> Any:
        raise NotImplementedError("the plugin's loader builds a subclass")
