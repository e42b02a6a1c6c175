"""RoPE's settings, under the old and the new keys of config.json. Among them a null means the default."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...formats.errors import DsaError
from ..checkpoints.json_values import scalars, without_nulls

_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 1.0
    mscale_all_dim: float = 0.0
    attention_factor: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        for name in ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "attention_factor"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise DsaError(f"YaRN's {name} must be positive, got {value}")
        if min(self.mscale, self.mscale_all_dim) < 0:
            raise DsaError(f"YaRN's mscale {self.mscale} and mscale_all_dim {self.mscale_all_dim} cannot be negative")

    def magnitude(self, weight: float) -> float:
        return 1.0 if self.factor <= 1 else 0.1 * weight * math.log(self.factor) + 1

    @property
    def gain(self) -> float:
        """Of cos and sin."""
        return self.attention_factor or self.magnitude(self.mscale) / self.magnitude(self.mscale_all_dim)


def rope_settings(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The RoPE settings as one object. As in transformers, `rope_scaling` wins, but a base beside it is not lost."""
    for key in ("rope_scaling", "rope_parameters"):
        if not isinstance(raw.get(key) or {}, dict):
            raise DsaError(f"{key} must be an object, got {raw[key]!r}")
    old, new = (without_nulls(raw.get(key) or {}) for key in ("rope_scaling", "rope_parameters"))
    outer, inner = raw.get("rope_theta"), new.get("rope_theta")
    if old and "rope_theta" not in old and None not in (outer, inner) and outer != inner:
        raise DsaError(
            f"rope_theta is both {outer} and, in rope_parameters, {inner}: name the right one in rope_scaling"
        )
    if old.keys() & {"rope_type", "type"}:
        new = {"rope_theta": inner}
    return without_nulls({"rope_theta": outer}) | without_nulls(new) | old


def overridden(raw: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`raw` with some keys replaced. RoPE settings win under whichever key the file has its own."""
    merged = {**raw, **overrides}
    if overrides.keys().isdisjoint(_ROPE_KEYS):
        return merged
    given, kept = rope_settings(overrides), rope_settings(raw)
    if "rope_scaling" in overrides or "rope_parameters" in overrides:
        kept = without_nulls({"rope_theta": kept.get("rope_theta")})
    return {key: value for key, value in merged.items() if key not in _ROPE_KEYS} | {"rope_parameters": kept | given}


def yarn_of(rope: dict[str, Any], limit: int) -> Yarn | None:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return None
    if kind not in ("yarn", "deepseek_yarn"):  # vLLM renames it
        raise DsaError(f"unknown RoPE type {kind!r}; known: default, yarn")
    values: dict[str, Any] = {"original_max_position_embeddings": limit} | scalars(Yarn, rope)
    values.setdefault("factor", limit / max(1, values["original_max_position_embeddings"]))
    return Yarn(**values)
