"""The compile cache's key: a digest of all that the passes and Inductor are given.

It describes Dynamo's graph, never the Python that was traced. A graph with anything in it that cannot be written down
exactly is declined, and so compiled in every process.
"""

import dataclasses
import functools
import hashlib
import importlib.util
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...backends import targets
from ...backends.registry import TABLE
from ...formats import packs
from ...graph.nodes import Declined, require
from .. import torch_internals
from ..extensions import Target
from ..options import Options
from ..pipeline import device_of

LITERALS = (
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.SymInt, torch.SymBool),
)
C_FUNCTIONS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
TORCH_FOLDER = Path(torch.__file__).parent


def _digest_of_our_source() -> str:
    """Less the model, which reaches the key as a graph, so that an edit to one block leaves the others cached."""
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for file in sorted(package.rglob("*.*")):
        if file.suffix in (".py", ".cu", ".cuh", ".json") and not file.is_relative_to(package / "model"):
            digest.update(file.read_bytes())
    return digest.hexdigest()


# Read when it is imported: a later edit on disk is not the code that this process runs.
OUR_SOURCE = _digest_of_our_source()


def _text(value: Any) -> str:
    """A constant, a node or a tensor's metadata, written so that only an equal one reads the same."""
    if type(value) in LITERALS:
        return repr(value)
    if isinstance(value, Node):
        return f"%{value.name}"
    if isinstance(value, Tensor):
        require(not (kind := torch_internals.unusual_kind(value)), f"it has {kind}")
        flags = value.requires_grad, value.is_conj(), value.is_neg()
        return "tensor" + _text((value.dtype, value.device, value.shape, value.stride(), value.storage_offset(), flags))
    if isinstance(value, tuple | list):
        return f"{type(value).__name__}({', '.join(map(_text, value))})"
    if isinstance(value, set | frozenset):
        return f"set({', '.join(sorted(map(_text, value)))})"
    if isinstance(value, Mapping):
        return "dict" + _text(list(value.items()))
    if isinstance(value, slice):
        return "slice" + _text((value.start, value.stop, value.step))
    if isinstance(value, Options | Target):
        return _text({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    raise Declined(f"no key can cover its {type(value).__name__}")


def _function_name(function: Any) -> str:
    """Only for code that a version stands for. Dynamo has traced through the user's, unless it was told not to."""
    if schemas := torch_internals.schemas_of(function):
        return f"{function} {schemas}"
    name = f"{getattr(function, '__module__', None)}.{getattr(function, '__qualname__', function)}"
    if isinstance(function, types.FunctionType):
        known = Path(function.__code__.co_filename).is_relative_to(TORCH_FOLDER)
        name += f":{function.__code__.co_firstlineno}"
    else:
        known = isinstance(function, C_FUNCTIONS)
    require(known, f"no key can cover the code of {name}")
    return name


def _describe_node(node: Node) -> str:
    """The result's metadata counts too, since a custom op's shape function may have been edited."""
    require(node.op not in ("get_attr", "call_module"), "it holds a constant tensor or another graph")
    target = ""
    if node.op == "call_function":
        target = _function_name(node.target)
    elif node.op == "call_method":
        target = _function_name(getattr(Tensor, str(node.target), node.target))
    is_custom = torch_internals.schemas_of(node.target) or node.op == "placeholder"
    result = _text(node.meta.get("example_value")) if is_custom else ""
    return f"{node.name} = {node.op} {target} {_text(node.args)} {_text(node.kwargs)} -> {result}"


def _describe_inputs(graph: GraphModule, examples: Sequence[Any]) -> Iterator[str]:
    """What the passes ask of an input beyond its metadata: its name, what shares its memory, and if it can move."""
    first_viewer: dict[int, str] = {}
    for node, example in zip(graph.graph.find_nodes(op="placeholder"), examples, strict=True):
        if isinstance(example, Tensor):
            marks = torch_internals.input_marks(node, example)
            viewers = [
                first_viewer.setdefault(storage, node.name) for storage in torch_internals.storages_behind(example)
            ]
            is_weight = isinstance(example, torch.nn.Parameter) and example.ndim > 0 and not example.is_meta
            yield _text((marks["name"], marks["static"], viewers, is_weight and packs.obstacle([example])))


def _library(module: str) -> Iterator[str]:
    """Folders' names give the version, since reading every package's metadata takes a second."""
    top = module.partition(".")[0]
    spec = importlib.util.find_spec(top)
    for folder in map(Path, (spec and spec.submodule_search_locations) or ()):
        yield from sorted(path.name for path in folder.parent.glob(f"*{top}*-info"))
        yield from (path.read_text(errors="replace") for path in folder.glob("__init__.py"))


@functools.cache
def _libraries(providers: tuple[str, ...]) -> list[str]:
    modules = ["vllm", *filter(None, map(targets.find_module, providers))]
    return [torch.__version__, torch.version.git_version, *(word for module in modules for word in _library(module))]


def _describe_machine(device: torch.device) -> list[str]:
    """A kernel's self-check depends on nothing else, and a graph is kept only if all of its kernels passed."""
    target = targets.target_of(device)
    providers = tuple(targets.MODULES) if device.type == "cuda" else ()
    words = [OUR_SOURCE, sys.implementation.cache_tag, target, repr(TABLE.get(target)), *_libraries(providers)]
    words += [str(targets.missing(provider)) for provider in providers]
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return [*words, card.name, str(card.multi_processor_count)]
    return [*words, torch.backends.cpu.get_cpu_capability(), str(torch.get_num_threads())]  # Inductor's C++ has both


def cache_key(graph: GraphModule, examples: Sequence[Any], options: Options, assumptions: Sequence[str]) -> str:
    """`assumptions` are what Dynamo knows of the dynamic sizes. Raises `Declined` if the graph cannot be cached."""
    require(options.dump_dir is None, "only a run of the passes can fill dump_dir")
    require(torch_internals.state_is_plain(), "gradients, autocast or a mode of torch's is on, or its caches are off")
    inlined = torch_internals.inlined_ops(graph)
    require(not inlined, f"no key can cover the code behind {', '.join(inlined)}")
    require(not torch_internals.has_dynamic_floats(graph), "a float in it is dynamic")
    words = [_text(options), _text(torch_internals.global_state()), *assumptions]
    words += [*map(_describe_node, graph.graph.nodes), *_describe_inputs(graph, examples)]
    words += _describe_machine(device_of(examples))
    return hashlib.sha256(repr(words).encode()).hexdigest()
