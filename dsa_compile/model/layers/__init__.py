"""Layers that any model may use."""

from .feed_forward import MLP, Experts, MoE, Router
from .matrices import FixedDtypes, Head, Linear, Matrices, frozen, logits_of
from .norms import LayerNorm, RMSNorm
from .rope_config import Yarn
from .rotary import Angles, Rotary, hadamard, rope

__all__ = [
    "MLP",
    "Angles",
    "Experts",
    "FixedDtypes",
    "Head",
    "LayerNorm",
    "Linear",
    "Matrices",
    "MoE",
    "RMSNorm",
    "Rotary",
    "Router",
    "Yarn",
    "frozen",
    "hadamard",
    "logits_of",
    "rope",
]
