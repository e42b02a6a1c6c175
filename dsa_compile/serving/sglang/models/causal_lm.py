"""The model class that SGLang calls."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from sglang.srt.layers.logits_processor import LogitsProcessor, LogitsProcessorOutput
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor, nn

from ....formats.errors import DsaError
from ....model.checkpoints.load_model import Source
from ...engine_model import EngineModel
from ...update import WeightUpdate
from ..logs import logger
from ..modes import as_in_steps


class Logits(LogitsProcessor):
    """SGLang picks the rows and works out the log-probabilities. The head is the model's, gathering included."""

    def __init__(self, config: Any) -> None:
        super().__init__(config, skip_all_gather=True)

    def _compute_lm_head(
        self, hidden_states: Tensor, lm_head: Callable[[Tensor], Tensor], *_: Any, **__: Any
    ) -> Tensor:
        with as_in_steps():
            return lm_head(hidden_states)


class Body(nn.Module):
    """All but the head. Of a step of prefill, SGLang captures only this in a CUDA graph."""

    layers, start_layer, end_layer = (), 0, 0  # SGLang looks among them for attention that must run outside the graph

    def __init__(self, plain: EngineModel) -> None:
        super().__init__()
        self.plain = plain

    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: ForwardBatch) -> Tensor:
        with as_in_steps():
            return self.plain.hidden(*get_attn_backend().tokens_and_batch(forward_batch))


class DsaForCausalLM(nn.Module):
    def __init__(self, config: Any, plain: EngineModel, source: Source, max_tokens: int, drafted: int) -> None:
        """A step has at most `max_tokens` tokens. A request has `drafted` of them in a step that verifies drafts."""
        super().__init__()
        self.config, self.plain, self.source = config, plain, source
        self.max_tokens, self.drafted = max_tokens, drafted
        self.model, self.logits_processor = Body(plain), Logits(config)
        self.update: WeightUpdate | None = None  # between `begin_weight_update` and `end_weight_update`

    def precompile_kernels_after_loading(self) -> None:
        """SGLang calls this outside the memory that it may release, so the kernels' workspaces outlive that."""
        logger.info("Compiling %s with the dsa backend", self.source.name)
        start = time.perf_counter()
        with as_in_steps():
            self.plain.warm_up(self.max_tokens)
        logger.info("Every step's kernels are ready %.1f s after the weights", time.perf_counter() - start)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Under the plain model's own names. It is no submodule, or SGLang might take its layers for its own."""
        return self.plain.model.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        """SGLang keeps a copy of these while the weights' memory is released."""
        return self.plain.model.named_buffers(*args, **kwargs)

    def state_dict(self, *_: Any, **__: Any) -> NoReturn:
        raise DsaError("the plugin does not support saving a served model: its weights are arranged for our kernels")

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        if self.update is None:
            raise DsaError("weights can only be given between begin_weight_update and end_weight_update")
        self.update.add(weights)

    def get_embed_and_head(self) -> tuple[EngineModel, EngineModel]:
        """SGLang hands these to the drafter, which is part of the same model and has them already."""
        return self.plain, self.plain

    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: ForwardBatch) -> LogitsProcessorOutput:
        hidden = self.model(input_ids, positions, forward_batch)
        return self.logits_processor(input_ids, hidden, self.plain.logits, forward_batch)


class DsaDeepseekV3(DsaForCausalLM):
    """SGLang chooses DeepSeek-V3.2's chat format by this part of an architecture's name."""


EntryClass = [DsaForCausalLM, DsaDeepseekV3]
