"""What has been released keeps working, and what the package imports is declared."""

import ast
import json
import re
import sys
import tomllib
from pathlib import Path

from dsa_compile.compiler.options import Options
from tests.surface import _call, surface

ROOT = Path(__file__).parents[1]
RELEASED = json.loads((ROOT / "tests" / "released_surface.json").read_text())
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def breaks(released, now):
    found = [f"{name} is gone" for name in released if name not in now]
    for name in released.keys() & now.keys():
        old, new = released[name], now[name]
        found += [f"{name} lost {fact}" for fact in old.get("offers", ()) if fact not in new.get("offers", ())]
        found += [f"{name} now requires {key}" for key in new.get("requires", ()) if key not in old.get("requires", ())]
    return found


def test_names_signatures_flags_and_json_keys_are_kept():
    assert breaks(RELEASED["surface"], surface()) == []


def test_a_break_is_told_from_an_addition():
    def changed(function):
        return breaks({"f": _call(lambda a, b=1: 0)}, {"f": _call(function)})

    assert changed(lambda a=0, b=1, c=2, *, d=3: 0) == []
    assert changed(lambda a, b=2: 0) == ["f lost b=1"]
    assert changed(lambda a, *, b=1: 0) == ["f lost 1: b"]
    assert changed(lambda a, b=1, *, c: 0) == ["f now requires c"]


def test_released_passes_and_kernels_can_still_be_named():
    assert all(Options.parse(options) != Options() for options in RELEASED["option values"])


def test_entry_points_are_kept():
    assert "dsa-compile" in PROJECT["scripts"]
    assert all("dsa" in PROJECT["entry-points"][group] for group in ("torch_dynamo_backends", "vllm.general_plugins"))


def test_every_import_is_a_declared_dependency():
    extras = (entry for name, group in PROJECT["optional-dependencies"].items() if name != "dev" for entry in group)
    declared = {re.match(r"[\w-]+", entry)[0].replace("-", "_") for entry in (*PROJECT["dependencies"], *extras)}
    imported = set()
    for file in (ROOT / "dsa_compile").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    tops = {name.replace("cuda.bindings", "cuda_bindings").partition(".")[0] for name in imported}
    assert tops - sys.stdlib_module_names - declared - {"dsa_compile"} == set()
