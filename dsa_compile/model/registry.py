"""The families that come with the package: the class for each `model_type`, and the presets.

It is the only way from the loader to a family. A class that the user names needs no entry here.
"""

from typing import Any, NamedTuple

from torch import nn

from ..formats.errors import DsaError
from .families.deepseek import config as deepseek
from .families.deepseek.transformer import CausalLM
from .families.deepseek_v4 import config as deepseek_v4
from .families.deepseek_v4.model import DeepseekV4
from .families.deepseek_v41 import config as deepseek_v41
from .families.deepseek_v41.model import DeepseekV41
from .families.glm5_next.config import GLM_FLASH, TINY_GLM_FLASH
from .families.glm5_next.model import GlmFlash
from .families.kimi_k25 import K25, KimiK25


class Preset(NamedTuple):
    """A model that needs no files, since its weights are random."""

    config: Any  # its `model_type` gives the class
    format: str = "fp8_block"


MODEL_TYPES: dict[str, type[nn.Module]] = dict.fromkeys(deepseek.FAMILIES, CausalLM)
MODEL_TYPES |= {"kimi_k25": KimiK25, "deepseek_v4": DeepseekV4, "deepseek_v41": DeepseekV41, "glm5_next": GlmFlash}
PRESETS = {name: Preset(config) for name, config in deepseek.PRESETS.items()}
PRESETS["hy4"] = Preset(deepseek.PRESETS["hy4"], "mxfp8")
PRESETS["moonlight"] = Preset(deepseek.PRESETS["moonlight"], "bf16")
PRESETS["kimi-k2.5"] = Preset(K25, "int4")
PRESETS["deepseek-v4-flash"] = Preset(deepseek_v4.FLASH, "mxfp4")
PRESETS["deepseek-v4-pro"] = Preset(deepseek_v4.PRO, "mxfp4")
PRESETS["tiny-v4"] = Preset(deepseek_v4.TINY, "mxfp4")
PRESETS["deepseek-v4.1-flash"] = Preset(deepseek_v41.FLASH, "mxfp4")
PRESETS["tiny-v4.1"] = Preset(deepseek_v41.TINY, "mxfp4")
PRESETS["glm-5.3-flash"] = Preset(GLM_FLASH)
PRESETS["tiny-glm-flash"] = Preset(TINY_GLM_FLASH)


def family_of(model_type: Any) -> type[nn.Module]:
    if str(model_type) not in MODEL_TYPES:
        raise DsaError(
            f"unknown model type {model_type!r}; known: {', '.join(MODEL_TYPES)}. "
            "To run a class of your own, name it with model_class or --model-class"
        )
    return MODEL_TYPES[model_type]
