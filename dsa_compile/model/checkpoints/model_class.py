"""Import the class that a user names, and make its config. Nothing in a checkpoint ever names one."""

import dataclasses
import importlib
import importlib.util
import sys
import traceback
import zlib
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from ...formats.errors import DsaError
from .json_values import listed

ModelClass = type[nn.Module] | str  # the class, "FILE.py:Class" or "module:Class"
MAX_LAYERS = 512
_NOT_THE_USERS = tuple(
    str(Path(file).parent) for file in (torch.__file__, importlib.__file__, Path(__file__).parents[1])
)


def described(error: Exception) -> str:
    """An error from the user's code, with the last of their lines that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith((*_NOT_THE_USERS, "<"))]
    where = f" ({theirs[-1].filename}:{theirs[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}: {error}{where}"


def _import_file(path: Path) -> ModuleType:
    """Once in a process, and under the same name in every process. It may import the files beside it."""
    name = f"dsa_model_{zlib.crc32(bytes(path)):08x}"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _import_class(text: str) -> Any:
    home, _, name = text.rpartition(":")
    if not home or not name.isidentifier():
        raise DsaError(f"a model class is named as FILE.py:Class or module:Class, got {text!r}")
    file = Path(home).expanduser().resolve() if home.endswith(".py") else None
    if file and not file.is_file():
        raise DsaError(f"there is no file {file} to take the class {name} from")
    try:
        module = _import_file(file) if file else importlib.import_module(home)
    except Exception as error:
        raise DsaError(f"cannot import {home}: {described(error)}") from error
    if not hasattr(module, name):
        classes = [key for key, value in vars(module).items() if hasattr(value, "hidden_states")]
        raise DsaError(f"{home} has no class {name}; its models: {', '.join(classes) or 'none'}")
    return getattr(module, name)


def class_named(model_class: ModelClass) -> type[nn.Module]:
    found = _import_class(model_class) if isinstance(model_class, str) else model_class
    if isinstance(found, nn.Module):
        raise DsaError(f"model_class takes the class {type(found).__name__} itself, not an instance of it")
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise DsaError(f"a model class must be a subclass of torch.nn.Module, got {found!r}")
    return found


class JsonConfig(SimpleNamespace):
    """The keys of config.json as attributes."""


def _with_checked_keys(raw: dict[str, Any]) -> dict[str, Any]:
    """The keys that the runtime reads itself, as integers. What the others mean is the class's affair."""
    checked = dict(raw)
    for key in ("vocab_size", "max_position_embeddings", "eos_token_id"):
        if raw.get(key) is not None:
            values = listed(raw, key, int)
            checked[key] = list(values) if isinstance(raw[key], list) else values[0]
    return checked


def _from_keys(config_class: type, raw: dict[str, Any]) -> Any:
    if hasattr(config_class, "from_json"):
        return config_class.from_json(raw)
    if not dataclasses.is_dataclass(config_class):
        raise DsaError(f"the config_class {config_class.__name__} must be a dataclass, or have from_json(raw)")
    keys = [field.name for field in dataclasses.fields(config_class) if field.init and field.name in raw]
    config = config_class(**{key: raw[key] for key in keys})
    for key in ("eos_token_id", "max_position_embeddings"):  # the runtime reads these, if the model does not
        if key in raw and not hasattr(config, key) and hasattr(config, "__dict__"):
            vars(config)[key] = raw[key]
    return config


def config_for(model_class: type[nn.Module], raw: dict[str, Any]) -> Any:
    """What `model_class` is built from, given the contents of config.json."""
    config_class, raw = getattr(model_class, "config_class", None), _with_checked_keys(raw)
    try:
        config = JsonConfig(**raw) if config_class is None else _from_keys(config_class, raw)
    except DsaError:
        raise
    except Exception as error:
        raise DsaError(f"config.json does not suit {model_class.__name__}: {described(error)}") from error
    for key in ("num_hidden_layers", "n_layer", "n_layers"):
        if isinstance(depth := getattr(config, key, None), int) and depth > MAX_LAYERS:
            raise DsaError(f"{key} cannot be {depth}: the limit is {MAX_LAYERS}")
    return config
