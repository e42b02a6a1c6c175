"""The package's entry points, its dependencies, and which of its folders may know which."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def imports_of(file):
    """The full name of each thing that a file imports."""
    package = file.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) + 1 - node.level]] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def test_entry_points_are_kept():
    assert "dsa-compile" in PROJECT["scripts"]
    assert all("dsa" in PROJECT["entry-points"][group] for group in ("torch_dynamo_backends", "vllm.general_plugins"))


def test_every_import_is_a_declared_dependency():
    extras = (entry for name, group in PROJECT["optional-dependencies"].items() if name != "dev" for entry in group)
    declared = {re.match(r"[\w-]+", entry)[0].replace("-", "_") for entry in (*PROJECT["dependencies"], *extras)}
    imported = {name for file in (ROOT / "dsa_compile").rglob("*.py") for name in imports_of(file)}
    tops = {name.replace("cuda.bindings", "cuda_bindings").partition(".")[0] for name in imported}
    assert tops - sys.stdlib_module_names - declared - {"dsa_compile"} == set()


def test_the_runtime_and_the_compiler_know_no_family():
    allowed = "dsa_compile/model/families/", "dsa_compile/model/registry.py", "dsa_compile/benchmarks/"
    allowed += ("dsa_compile/layers.py",)  # which offers their parts to users
    knowing = [
        file.name
        for file in (ROOT / "dsa_compile").rglob("*.py")
        if not file.relative_to(ROOT).as_posix().startswith(allowed)
        and any(name.startswith("dsa_compile.model.families") for name in imports_of(file))
    ]
    assert knowing == []


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda file: file.stem)
def test_examples_import_only_public_names(example):
    import dsa_compile

    public = {"extend", "testing", "layers", *dsa_compile.__all__}
    ours = [name.split(".") for name in imports_of(example) if name.startswith("dsa_compile.")]
    assert [name for name in ours if name[1] not in public or len(name) > 3] == []
