"""A graph as text, one line a node."""

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from ...backends.launches import Launch
from ...graph.nodes import call_of, index_of, is_aten, is_item, name_of, value

SHORT = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "fp8", "int64": "i64", "int32": "i32"}


def kind_of(node: Node) -> str:
    """Such as `bf16[s0, 7168]`."""
    fake = value(node)
    if not isinstance(fake, Tensor):
        return ""
    dtype = str(fake.dtype).removeprefix("torch.")
    return f"{SHORT.get(dtype, dtype)}[{', '.join(map(str, fake.shape))}]"


def op_of(node: Node) -> str:
    if node.op != "call_function":
        return node.op.replace("placeholder", "input").replace("get_attr", "constant")
    return name_of(node) if is_aten(node) or hasattr(node.target, "formula") else node.target.__name__


def _text(arg: Any) -> str:
    if hasattr(arg, "_fields"):
        fields = (f"{name}={_text(item)}" for name, item in zip(arg._fields, arg) if item is not None and item != ())
        return f"{type(arg).__name__}({', '.join(fields)})"
    return f"[{', '.join(map(_text, arg))}]" if isinstance(arg, tuple | list) else repr(arg).removeprefix("torch.")


def line_of(node: Node) -> str:
    args = ", ".join([*map(_text, node.args), *(f"{key}={_text(item)}" for key, item in node.kwargs.items())])
    call = f"{call_of(node)}[{index_of(node)}]" if is_item(node) else f"{op_of(node)}({args})"
    kernel = f"  # {node.target}" if isinstance(node.target, Launch) else ""
    kind = f": {kind_of(node)}" if kind_of(node) else ""
    return f"{node.name}{kind} = {call}{kernel}"


def listing(graph: Graph) -> str:
    return "".join(f"{line_of(node)}\n" for node in graph.nodes)
