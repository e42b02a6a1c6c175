"""Layers that any model may use."""

from .feed_forward import MLP, Experts, MoE, Router
from .matrices import FixedDtypes, Head, Linear, Matrices, frozen, logits_of
from .norms import LayerNorm, RMSNorm
from .recurrent import ShortConv, delta_rule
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
    "ShortConv",
    "Yarn",
    "delta_rule",
    "frozen",
    "hadamard",
    "logits_of",
    "rope",
]
