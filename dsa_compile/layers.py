"""Layers to build a model from. None is required: plain PyTorch modules load, shard and compile as well."""

from .model.families.deepseek.attention import Attention, Indexer
from .model.families.deepseek.config import Config
from .model.families.deepseek.transformer import CausalLM, Layer
from .model.layers import MLP, Experts, Head, LayerNorm, Linear, MoE, RMSNorm, Rotary, Router, Yarn, rope
from .model.layers.matrices import LookupTable
from .model.layers.recurrent import ShortConv, delta_rule
from .model.ranks import Ranks

__all__ = [
    "MLP",
    "Attention",
    "CausalLM",
    "Config",
    "Experts",
    "Head",
    "Indexer",
    "Layer",
    "LayerNorm",
    "Linear",
    "LookupTable",
    "MoE",
    "RMSNorm",
    "Ranks",
    "Rotary",
    "Router",
    "ShortConv",
    "Yarn",
    "delta_rule",
    "rope",
]
