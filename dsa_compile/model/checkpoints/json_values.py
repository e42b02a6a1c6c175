"""Read a checkpoint's JSON files, and take typed values out of them."""

import json
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, get_args, get_type_hints

from ...formats.errors import DsaError

MAX_JSON_BYTES = 128 << 20  # an index of a million tensors fits


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object. Reading bytes lets `json` handle byte-order marks and UTF-16."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise DsaError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MB")
        text = path.read_bytes()
    except OSError as error:
        raise DsaError(f"cannot read {path}: {error.strerror}") from None
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DsaError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise DsaError(f"{path} must hold a JSON object")
    return content


def without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def scalars(kind: type, raw: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers and flags of `raw` that the dataclass `kind` has, as its types. A null flag is off."""
    values: dict[str, Any] = {}
    for name, hint in get_type_hints(kind).items():
        wanted, *others = get_args(hint) if type(None) in get_args(hint) else [hint]
        if name not in raw or wanted not in (int, float, bool):
            continue
        value = raw[name]
        if value is None and (others or wanted is bool):
            values[name] = None if others else False
            continue
        number = isinstance(value, int | float) and abs(value) <= sys.float_info.max
        if not number or wanted(value) != value or (isinstance(value, bool) and wanted is not bool):
            raise DsaError(f"{name} must be {wanted.__name__}, got {'null' if value is None else repr(value)}")
        values[name] = wanted(value)
    return values


def listed(raw: Mapping[str, Any], key: str, kind: type = str) -> tuple[Any, ...]:
    """A list, or one item that stands for a list."""
    value = raw.get(key)
    items = () if value is None else tuple(value) if isinstance(value, list) else (value,)
    items = tuple(int(item) if isinstance(item, float) and item.is_integer() else item for item in items)
    if not all(isinstance(item, kind) for item in items):
        raise DsaError(f"{key} cannot be {value!r}")
    return items


def nested(raw: Mapping[str, Any], key: str) -> dict[str, Any]:
    """The object under a key, which is empty if there is none."""
    if not isinstance(found := raw.get(key) or {}, dict):
        raise DsaError(f"{key} must be an object, got {found!r}")
    return found


def require_only(raw: Mapping[str, Any], implemented: Mapping[str, Any]) -> None:
    """Refuse any other value of the settings that a model implements in one way."""
    for key, only in implemented.items():
        if (value := raw.get(key, only)) != only:
            raise DsaError(f"{key} is {value!r}, but only {only!r} is implemented")


def require_counts(config: Any, limits: Mapping[str, int], may_be_zero: Collection[str]) -> None:
    """Refuse a config with an integer that is too small, or so large that building its model would hang."""
    for name, value in vars(config).items():
        least, most = int(name not in may_be_zero), limits.get(name, 1 << 24)
        if type(value) is int and not least <= value <= most:
            raise DsaError(f"{name} must be between {least} and {most}, got {value}")
