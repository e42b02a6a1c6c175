"""Kimi K2.5 and later, text only: DeepSeek-V3's language model, stored beside a vision tower that is never loaded."""

import dataclasses

from ...formats.weights import PLAIN
from ..layers import Yarn
from .deepseek.config import PRESETS, Config
from .deepseek.transformer import CausalLM

K25 = dataclasses.replace(
    PRESETS["kimi-k2"],
    model_type="kimi_k25",
    rms_norm_eps=1e-5,
    max_position_embeddings=262144,
    yarn=Yarn(64.0, 4096, mscale=1.0, mscale_all_dim=1.0),
)


class KimiK25(CausalLM):
    def __init__(self, config: Config, mtp: bool = False) -> None:
        super().__init__(config, mtp)
        self.checkpoint_names |= {r"^(?=model\.|lm_head\.)": "language_model."}
        self.checkpoint_aliases = {
            r"^model\.language_model\.": "language_model.model.",  # transformers' modules
            r"^language_model\.(model\.blocks|layers)\.": "language_model.model.layers.",  # its files, and NVIDIA's
        }
        self.ignored_weights += [r"^(model\.)?(vision_tower|mm_projector)\."]

    def preset_format(self, name: str, format: str) -> str:
        """The published checkpoints have 4 bits only in the routed experts, and 16 elsewhere."""
        return format if ".experts." in name or not format.endswith("4") else PLAIN
