"""The model class that SGLang calls."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from sglang.srt.layers.logits_processor import LogitsProcessor, LogitsProcessorOutput
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor, nn

from ....formats.copies import manual_refresh
from ....formats.errors import DsaError
from ....model.checkpoints.load_model import Source
from ...engine_model import EngineModel
from ...update import WeightUpdate


@contextlib.contextmanager
def as_in_steps() -> Iterator[None]:
    """SGLang loads, captures and serves in different modes of autograd, and Dynamo would compile again for each."""
    with torch.inference_mode(False), torch.no_grad(), manual_refresh():  # every update ends with a refresh
        yield


class Logits(LogitsProcessor):
    """SGLang picks the rows and works out the log-probabilities. The head is the model's, gathering included."""

    def __init__(self, config: Any) -> None:
        super().__init__(config, skip_all_gather=True)

    def _compute_lm_head(self, hidden_states: Tensor, lm_head: EngineModel, *_: Any, **__: Any) -> Tensor:
        with as_in_steps():
            return lm_head.logits(hidden_states)


class DsaForCausalLM(nn.Module):
    def __init__(self, config: Any, plain: EngineModel, source: Source) -> None:
        super().__init__()
        self.config, self.plain, self.source = config, plain, source
        self.logits_processor = Logits(config)
        self.update: WeightUpdate | None = None  # between `begin_weight_update` and `end_weight_update`

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Under the plain model's own names. It is no submodule, or SGLang might take its layers for its own."""
        return self.plain.model.named_parameters(*args, **kwargs)

    def state_dict(self, *_: Any, **__: Any) -> NoReturn:
        raise DsaError("the plugin does not support saving a served model: its weights are arranged for our kernels")

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        if self.update is None:
            raise DsaError("weights can only be given between begin_weight_update and end_weight_update")
        self.update.add(weights)

    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: ForwardBatch) -> LogitsProcessorOutput:
        with as_in_steps():
            hidden = self.plain.hidden(*get_attn_backend().forward_metadata)
        return self.logits_processor(input_ids, hidden, self.plain, forward_batch)


class DsaDeepseekV3(DsaForCausalLM):
    """SGLang chooses DeepSeek-V3.2's chat format by this part of an architecture's name."""


EntryClass = [DsaForCausalLM, DsaDeepseekV3]
