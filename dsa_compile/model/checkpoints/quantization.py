"""What a checkpoint's quantization config declares, in each exporter's words, as the formats that we hold."""

import fnmatch
import functools
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...formats.errors import DsaError
from ...formats.weights import PLAIN, fp8_format_name
from .json_values import read_json

# A scale for the whole tensor, or for each row, is repeated over these blocks. No value changes.
PER_TENSOR, PER_ROW = fp8_format_name(128, 128), fp8_format_name(1, 128)
SMALL_BLOCKS = fp8_format_name(32, 32)  # MXFP8 in which 32 rows share their scales, but for those of an embedding
Settings = dict[str, Any]


class Rules:
    """Rules that name a module or its parent in full, by glob, or by a regular expression after `re:`."""

    def __init__(self, rules: Iterable[str]) -> None:
        self.names: dict[str, int] = {}  # exporters list thousands of these, so they are not tried one by one
        self.patterns: list[tuple[int, re.Pattern[str]]] = []
        for number, rule in enumerate(rules):
            if not re.search(r"^re:|[*?[]", rule):
                self.names.setdefault(rule, number)
                continue
            try:
                self.patterns.append(
                    (number, re.compile(rule[3:] if rule.startswith("re:") else fnmatch.translate(rule)))
                )
            except re.error as error:
                raise DsaError(f"the quantization rule {rule!r} is no regular expression: {error}") from None

    def first(self, module: str) -> int | None:
        """The number of the first rule that matches."""
        found = [
            self.names[name] for name in itertools.accumulate(module.split("."), "{}.{}".format) if name in self.names
        ]
        return min(found + [number for number, pattern in self.patterns if pattern.match(module)], default=None)


@dataclass(frozen=True)
class Scheme:
    """What the config says about the matrices."""

    default: str = PLAIN
    excluded: frozenset[str] = frozenset()
    overrides: tuple[tuple[str, str], ...] = ()
    has_e8m0_scales: bool = False  # whether the scales of its FP8 blocks are powers of two

    @functools.cached_property
    def _rules(self) -> tuple[Rules, list[str]]:
        rules = [*((rule, PLAIN) for rule in self.excluded), *self.overrides]
        return Rules(rule for rule, _ in rules), [format for _, format in rules]

    @functools.cached_property
    def formats(self) -> list[str]:
        """Every quantized format that the config names."""
        named = self.default, *(f for _, f in self.overrides), *["mxfp8"] * (self.default == SMALL_BLOCKS)
        return [f for f in dict.fromkeys(named) if f != PLAIN]

    @property
    def regroupable(self) -> set[str]:
        """Those of them whose codes keep their values under the scales of larger blocks."""
        return {"mxfp8", *[SMALL_BLOCKS] * self.has_e8m0_scales}.intersection(self.formats)

    def _ruled(self, module: str) -> str | None:
        rules, formats = self._rules
        return None if (number := rules.first(module)) is None else formats[number]

    def declared(self, module: str) -> str:
        return self._ruled(module) or self.default

    def candidates(self, module: str) -> list[str]:
        """What a quantized matrix may be in. Rules may name classes or fused modules that only the exporter had."""
        return self.formats if (format := self._ruled(module)) is None else [] if format == PLAIN else [format]


def _blocks(size: Any, key: str) -> str:
    size = size.split("x") if isinstance(size, str) else size
    if not (isinstance(size, list) and len(size) == 2 and all(re.fullmatch(r"[1-9]\d*(\.0)?", str(n)) for n in size)):
        raise DsaError(f"FP8 blocks need {key} such as [128, 128], got {size!r}")
    return fp8_format_name(*(int(float(n)) for n in size))


def _fp8(settings: Settings) -> tuple[str, list[tuple[str, str]]]:
    if (settings.get("fmt") or "e4m3") != "e4m3":
        raise DsaError(f"unknown FP8 format {settings['fmt']!r}; known: e4m3")
    block, experts = settings.get("weight_block_size"), settings.get("store_dtype") or settings.get("expert_dtype")
    overrides = [("*.experts.*", "mxfp4")] if experts in ("mxfp4", "fp4") else []
    return PER_TENSOR if block is None else _blocks(block, "weight_block_size"), overrides


def _quark_format(settings: Settings | None) -> str:
    if not (weight := (settings or {}).get("weight")):
        return PLAIN
    stages = weight if isinstance(weight, list) else [weight]  # a second stage quantizes the first one's scales
    if any(stage.get("symmetric") is False for stage in stages):
        raise DsaError("the checkpoint's weights are quantized with zero points, which no known format has")
    match [stage.get(key) for stage in stages for key in ("dtype", "qscheme", "group_size", "scale_format")]:
        case ["fp4", "per_group", 32, "e8m0"]:
            return "mxfp4"
        case ["fp4", "per_group", 16, _, "fp8_e4m3", "per_tensor", _, _]:
            return "nvfp4"
        case ["fp8_e4m3", "per_block", _, _]:
            return _blocks(stages[0].get("block_size"), "block_size")
        case ["fp8_e4m3", "per_group", group, _]:
            return _blocks([1, group], "group_size")
        case ["fp8_e4m3", "per_channel", _, _] if stages[0].get("ch_axis") in (0, None):
            return PER_ROW
        case ["fp8_e4m3", "per_tensor", _, _]:
            return PER_TENSOR
        case found:
            raise DsaError(f"unknown Quark quantization scheme {found}; known: fp8_e4m3, MXFP4 and NVFP4")


def _quark(settings: Settings) -> tuple[str, list[tuple[str, str]]]:
    by_type = (settings.get("layer_type_quant_config") or {}).get("Linear")
    overrides = [(rule, _quark_format(s)) for rule, s in (settings.get("layer_quant_config") or {}).items()]
    return _quark_format(by_type or settings.get("global_quant_config")), overrides


def _modelopt_format(settings: Settings) -> str:
    algorithm, group = str(settings.get("quant_algo")).upper(), settings.get("group_size")
    for declared in (settings.get("config_groups") or {}).values() if algorithm == "FP8_PB_WO" else ():
        group = group or (declared["weights"].get("block_structure") or [None])[0]
    match algorithm, group:
        case "MIXED_PRECISION", _:
            return PLAIN
        case "NVFP4" | "W4A16_NVFP4" | "W4A8_NVFP4_FP8", None | 16:
            return "nvfp4"
        case "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8", None | 32:
            return "mxfp4"
        case "FP8_PB_WO" | "FP8_BLOCK_SCALES", _:
            return _blocks([group or 128] * 2, "group_size")
        case "MXFP8", None | 32:
            return "mxfp8"
        case "FP8_PER_CHANNEL_PER_TOKEN", _:
            return PER_ROW
        case "FP8", _:
            return PER_TENSOR
    groups = f" in groups of {group}" if group else ""
    raise DsaError(f"unknown ModelOpt quantization {algorithm!r}{groups}; known: FP8, MXFP8, MXFP4 and NVFP4")


def _modelopt(settings: Settings) -> tuple[str, list[tuple[str, str]]]:
    layers = settings.get("quantized_layers") or {}
    return _modelopt_format(settings), [(rule, _modelopt_format(s)) for rule, s in layers.items()]


def _compressed_format(weights: Settings | None) -> str:
    if not weights:
        return PLAIN
    if weights.get("symmetric") is False:
        raise DsaError("the checkpoint's weights are quantized with zero points, which no known format has")
    match [weights.get(key) for key in ("type", "num_bits", "strategy", "group_size")]:
        case ["float", 4, _, 16]:
            return "nvfp4"
        case ["float", 4, _, 32]:
            return "mxfp4"
        case ["int", 4, "group" | None, 32]:
            if weights.get("actorder") in ("group", "dynamic", True):
                raise DsaError("actorder gives each column a group of its own choosing, which no known format has")
            return "int4"
        case ["float", 8, "block", _]:
            return _blocks(weights.get("block_structure"), "block_structure")
        case ["float", 8, "channel", _] | ["float", 8, None, -1]:
            return PER_ROW
        case ["float", 8, "tensor", _] | ["float", 8, None, None]:
            return PER_TENSOR
        case ["float", 8, "group" | None, group]:
            return _blocks([1, group], "group_size")
        case found:
            known = "floats of 8 bits, MXFP4, NVFP4, and integers of 4 bits in groups of 32"
            raise DsaError(f"unknown compressed-tensors scheme {found}; known: {known}")


def _compressed_tensors(settings: Settings) -> tuple[str, list[tuple[str, str]]]:
    for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        if online := [a["location"] for a in transform["apply"] if not a["location"].startswith("weight_")]:
            raise DsaError(f"transform_config rotates each module's {online[0]} at run time, which the model does not")
    targets = {
        target: _compressed_format(group.get("weights"))
        for group in (settings.get("config_groups") or {}).values()
        for target in group["targets"]
    }
    return targets.pop("Linear", PLAIN), sorted(targets.items(), key=lambda rule: (rule[0].startswith("re:"), rule))


METHODS = {"fp8": _fp8, "quark": _quark, "modelopt": _modelopt, "compressed-tensors": _compressed_tensors}


def read_scheme(folder: Path, config: Settings) -> Scheme:
    settings, side_file = (
        config.get("quantization_config") or config.get("compression_config"),
        folder / "hf_quant_config.json",
    )
    if not settings and side_file.exists():
        settings = read_json(side_file)
    if not settings:
        return Scheme()
    try:
        settings = {"expert_dtype": config.get("expert_dtype")} | settings | (settings.get("quantization") or {})
        method = settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else None)
        read = METHODS.get(re.sub(r"(?<=^modelopt)_.*", "", str(method).lower()).replace("_", "-"))
        if read is None:
            raise DsaError(f"unknown quantization method {method!r}; known: {', '.join(METHODS)}")
        keys = "modules_to_not_convert", "ignored_layers", "exclude", "ignore", "exclude_modules"
        lists = [settings.get(key) or [] for key in keys]
        excluded = frozenset(str(rule) for rules in lists for rule in ([rules] if isinstance(rules, str) else rules))
        default, overrides = read(settings)
        return Scheme(default, excluded, tuple(overrides), settings.get("scale_fmt") == "ue8m0")
    except (AttributeError, KeyError, TypeError):
        raise DsaError(f"the quantization settings in {folder} are malformed: {str(settings)[:200]}") from None
