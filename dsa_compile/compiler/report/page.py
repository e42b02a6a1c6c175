"""The report as one HTML page that steps through the rewrites."""

import json
from pathlib import Path
from typing import Any

from torch.fx import GraphModule, Node

from ...backends.launches import Launch
from ...graph.nodes import is_item, module_path, source_line
from ...ops.op import Op
from ...passes.context import PassContext
from ...patterns.engine.apply import only_moves
from .listing import kind_of, line_of, op_of


def _hidden(node: Node) -> bool:
    return node.op == "call_function" and (only_moves(node) or is_item(node))


def _drawn_sources(node: Node) -> list[str]:
    """Views and casts are not drawn: an edge runs straight through them."""
    found = (_drawn_sources(s)[:1] if _hidden(s) else [s.name] for s in node.all_input_nodes)
    return list(dict.fromkeys(name for names in found for name in names))


class Snapshots:
    """An observer that keeps a drawable copy of one graph, at the start and after each rewrite that changed it."""

    def __init__(self) -> None:
        self.steps: list[dict[str, Any]] = []

    def __call__(self, name: str, module: GraphModule, context: PassContext) -> None:
        if name == "input":
            self.steps = []
        elif not context.record.sites and name != "lower":
            return
        nodes = [
            {
                "id": node.name,
                "op": node.meta.get("name") or op_of(node),
                "role": "semantic" if isinstance(node.target, Op) else node.op,
                "weight": bool(node.meta.get("static")),
                "kind": kind_of(node),
                "kernel": node.target.provider if isinstance(node.target, Launch) else "",
                "from": _drawn_sources(node),
                "text": line_of(node),
                "where": " ".join(filter(None, (module_path(node), source_line(node)))),
            }
            for node in module.graph.nodes
            if not _hidden(node)
        ]
        self.steps.append({"pass": name, "nodes": nodes})


def render(content: dict[str, Any]) -> str:
    """Names from a model go in as JSON that cannot end its script element, and the page only ever sets them as text."""
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    return Path(__file__).with_name("page.html").read_text(encoding="utf-8").replace("/*DATA*/", data)
