"""Decide each stored matrix's format from its dtype and scales, and hold that against what the config declares."""

import fnmatch
import functools
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..formats.errors import DsaError
from ..formats.weights import PLAIN, fp8_format_name
from .config import read_json

FLOATS = ("F64", "F32", "F16", "BF16")


def matches(module: str, rule: str) -> bool:
    """Exclude lists name a module or its parent in full, by glob, or by a regular expression after `re:`."""
    if rule.startswith("re:"):
        try:
            return re.match(rule[3:], module) is not None
        except re.error as error:
            raise DsaError(f"the quantization rule {rule!r} is no regular expression: {error}") from None
    return fnmatch.fnmatchcase(module, rule) or module.startswith(f"{rule}.")


@dataclass(frozen=True)
class Scheme:
    """What the config says about the matrices."""

    default: str = PLAIN
    excluded: frozenset[str] = frozenset()
    overrides: tuple[tuple[str, str], ...] = ()

    @functools.cached_property
    def _wildcards(self) -> list[str]:
        """Quark lists thousands of full names, so only these rules are tried one by one."""
        return [rule for rule in self.excluded if re.search(r"^re:|[*?[]", rule)]

    def declared(self, module: str) -> str:
        parents = itertools.accumulate(module.split("."), "{}.{}".format)
        if not self.excluded.isdisjoint(parents) or any(matches(module, rule) for rule in self._wildcards):
            return PLAIN
        return next((format for rule, format in self.overrides if matches(module, rule)), self.default)


def _fp8(settings: dict[str, Any]) -> str:
    block = settings.get("weight_block_size")
    if (settings.get("fmt") or "e4m3") != "e4m3":
        raise DsaError(f"unknown FP8 format {settings['fmt']!r}; known: e4m3")
    if not (isinstance(block, list) and len(block) == 2 and all(isinstance(n, int | float) and n >= 1 for n in block)):
        raise DsaError(f"FP8 weights need weight_block_size such as [128, 128], got {block!r}")
    return fp8_format_name(int(block[0]), int(block[1]))


def _quark(settings: dict[str, Any] | None) -> str:
    weight = (settings or {}).get("weight")
    if not weight:
        return PLAIN
    found = [weight.get(key) for key in ("dtype", "qscheme", "group_size", "scale_format")]
    if found == ["fp4", "per_group", 32, "e8m0"]:
        return "mxfp4"
    if found[:2] == ["fp8_e4m3", "per_block"]:
        return _fp8({"weight_block_size": weight.get("block_size")})
    raise DsaError(f"unknown Quark quantization scheme {found}; known: MXFP4 and FP8 blocks")


def _modelopt(settings: dict[str, Any]) -> str:
    algorithm, group = settings.get("quant_algo"), settings.get("group_size") or 16
    if algorithm == "MIXED_PRECISION":
        return PLAIN
    if (algorithm, group) != ("NVFP4", 16):
        raise DsaError(f"unknown ModelOpt quantization {algorithm!r} in groups of {group}; known: NVFP4 in 16")
    return "nvfp4"


def read_scheme(folder: Path, config: dict[str, Any]) -> Scheme:
    settings, side_file = config.get("quantization_config"), folder / "hf_quant_config.json"
    if not settings and side_file.exists():
        settings = {"quant_method": "modelopt"} | read_json(side_file)
    if not settings:
        return Scheme()
    try:
        settings = settings | (settings.get("quantization") or {})
        lists = "modules_to_not_convert", "exclude", "ignore", "exclude_modules"
        excluded = frozenset(str(rule) for key in lists for rule in settings.get(key) or ())
        match settings.get("quant_method"):
            case "fp8":
                return Scheme(_fp8(settings), excluded)
            case "quark":
                overrides = tuple((rule, _quark(s)) for rule, s in (settings.get("layer_quant_config") or {}).items())
                by_type = (settings.get("layer_type_quant_config") or {}).get("Linear")
                return Scheme(_quark(by_type or settings.get("global_quant_config")), excluded, overrides)
            case "modelopt" | "modelopt_fp4":
                overrides = tuple((rule, _modelopt(s)) for rule, s in (settings.get("quantized_layers") or {}).items())
                return Scheme(_modelopt(settings), excluded, overrides)
            case method:
                raise DsaError(f"unknown quantization method {method!r}; known: fp8, quark, modelopt")
    except (AttributeError, TypeError):
        raise DsaError(f"the quantization settings in {folder} are malformed: {str(settings)[:200]}") from None


def stored_format(name: str, dtypes: Mapping[str, str], scheme: Scheme) -> str:
    """The format of matrix `name`, given every tensor's safetensors dtype.

    Published exclude lists miss unquantized modules, so a float tensor is plain whatever the config says.
    """
    dtype = dtypes.get(name)
    if dtype is None or dtype in FLOATS:
        return PLAIN
    declared = scheme.declared(name.removesuffix(".weight"))
    if dtype not in ("F8_E4M3", "U8"):
        raise DsaError(f"{name} has dtype {dtype}, which belongs to no known quantization")
    if declared == PLAIN or declared.startswith("fp8") != (dtype == "F8_E4M3"):
        said = "leaves it unquantized" if declared == PLAIN else f"declares {declared}"
        raise DsaError(f"{name} is stored as {dtype}, but the checkpoint's quantization config {said}")
    return declared
