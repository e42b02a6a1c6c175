"""Look names up in a library's Python source without importing it, since most need a GPU for that.

A library is found among the installed packages, or in a folder that DSA_VENDOR_SOURCES lists, as PATH would.
"""

import ast
import functools
import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch


@functools.cache
def file_of(module):
    top, *rest = module.split(".")
    roots = [Path(folder, top) for folder in os.environ.get("DSA_VENDOR_SOURCES", "").split(os.pathsep) if folder]
    if spec := importlib.util.find_spec(top):
        roots += map(Path, spec.submodule_search_locations or ())
    root = next((root for root in roots if root.is_dir()), None)
    files = [root.joinpath(*rest, "__init__.py"), root.joinpath(*rest).with_suffix(".py")] if root else []
    return next((file for file in files if file.is_file()), None)


def require(package):
    if not file_of(package):
        pytest.skip(f"{package} is neither installed nor in DSA_VENDOR_SOURCES")


@functools.cache
def tree_of(module):
    return ast.parse(file_of(module).read_text())


@dataclass(frozen=True)
class Found:
    """A definition in `module`, or with no `node` the module itself. For an assignment, `node` is its value."""

    module: str
    node: ast.AST | None = None
    name: str = ""


def _statements(body):
    """In order, with those under an `if`, and in a `try` that succeeds."""
    for statement in body:
        if isinstance(statement, ast.If | ast.Try):
            yield from _statements(statement.body + statement.orelse)
        else:
            yield statement


def _imported_from(module, statement):
    parts = module.split(".") + ["__init__"] * (file_of(module).name == "__init__.py")
    return ".".join(filter(None, [*(parts[: -statement.level] if statement.level else ()), statement.module]))


def _exports(module, name):
    listed = lookup(module, "__all__", stars=False)
    return not listed or not isinstance(listed.node, ast.List) or name in [item.value for item in listed.node.elts]


def _value(module, node, name):
    """An assignment may only give another name to a definition."""
    if isinstance(node, ast.Name) and node.id != name:
        return lookup(module, node.id) or Found(module, node, name)
    return Found(module, node, name)


def _assigned(statement):
    """The targets of an assignment, as they are spelled."""
    if isinstance(statement, ast.Assign):
        return [ast.unparse(target) for target in statement.targets]
    return [ast.unparse(statement.target)] if isinstance(statement, ast.AnnAssign) else []


def _bound_by(module, statement, name, stars):
    if isinstance(statement, ast.FunctionDef | ast.ClassDef) and statement.name == name:
        return Found(module, statement, name)
    if name in _assigned(statement):
        return _value(module, statement.value, name)
    for alias in statement.names if isinstance(statement, ast.ImportFrom) else ():
        if (alias.asname or alias.name) == name:
            source = _imported_from(module, statement)
            if source == module:
                return _submodule(module, alias.name)
            return lookup(source, alias.name) if file_of(source) else Found(module, statement, name)
        if alias.name == "*" and stars and file_of(source := _imported_from(module, statement)):
            return lookup(source, name) if _exports(source, name) else None
    return None


def _submodule(package, name):
    return Found(f"{package}.{name}") if file_of(f"{package}.{name}") else None


_SEARCHING = set()  # packages import each other in circles


def lookup(module, name, stars=True):
    """The last thing that a module binds to a name, followed through imports to its definition."""
    if (module, name) in _SEARCHING:
        return _submodule(module, name)
    _SEARCHING.add((module, name))
    try:
        for statement in reversed(list(_statements(tree_of(module).body))):
            if found := _bound_by(module, statement, name, stars):
                return found
        return _submodule(module, name) or _put_in_globals(module, name)
    finally:
        _SEARCHING.remove((module, name))


def _put_in_globals(module, name):
    """DeepGEMM hands `globals().update` functions that it defines inside others, and ops of its extension."""
    outers = [node for node in tree_of(module).body if isinstance(node, ast.FunctionDef)]
    if "globals().update" not in file_of(module).read_text():
        return None
    for outer in outers:
        inner = {node.name: node for node in outer.body if isinstance(node, ast.FunctionDef)}
        for table in (node for node in ast.walk(outer) if isinstance(node, ast.Dict)):
            for key, value in zip(table.keys, table.values):
                if getattr(key, "value", None) == name and ast.unparse(value) in inner:
                    return Found(module, inner[ast.unparse(value)], name)
    return _compiled_op(module, name)


def _compiled_op(module, name):
    """A function with the parameters of the op's schema, which the extension holds as text."""
    for extension in file_of(module).parent.glob("*.so"):
        if text := re.search(rb"\0(%s\([^\0]*\) -> [^\0]+)" % name.encode(), extension.read_bytes()):
            arguments = torch._C.parse_schema(text[1].decode()).arguments
            names = (a.name + f"={a.default_value!r}" * a.has_default_value() for a in arguments)
            return Found(module, ast.parse(f"def {name}({', '.join(names)}): ...").body[0], name)
    return None


def ancestry(found):
    """A class and those that it derives from."""
    bases = (lookup(found.module, base.id) for base in found.node.bases if isinstance(base, ast.Name))
    classes = [base for base in bases if base and isinstance(base.node, ast.ClassDef)]
    return [found, *(ancestor for base in classes for ancestor in ancestry(base))]


def attributes_set(class_node):
    """The names that a class's methods assign to on `self`."""
    stores = (n for n in ast.walk(class_node) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    return {node.attr for node in stores if ast.unparse(node.value) == "self"}


def member(owner, name):
    """An attribute of a module, a class, a class's instances, or another object."""
    if owner.node is None:
        return lookup(owner.module, name)
    if not isinstance(owner.node, ast.ClassDef):
        return lookup(owner.module, f"{owner.name}.{name}") or _used_by_its_package(owner, name)
    for each in ancestry(owner):
        for statement in each.node.body:
            if found := _bound_by(each.module, statement, name, stars=False):
                return found if found.node else Found(each.module, statement, name)
        if name in attributes_set(each.node):
            return Found(each.module, ast.Name(name), name)
    return None


def _used_by_its_package(owner, name):
    """The members of an enum from C++ show only where the library's Python reads them."""
    for file in file_of(owner.module.partition(".")[0]).parent.glob("*.py"):
        if f"{owner.name}.{name}" in (text := file.read_text()):
            uses = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute))
            if any(ast.unparse(node) == f"{owner.name}.{name}" for node in uses):
                return Found(owner.module, ast.Name(name), name)
    return None


def constant(module, name):
    return ast.literal_eval(lookup(module, name).node)


def functions(modules, **names):
    """Run the function definitions of some modules, and nothing else in them. `names` stand for their imports."""
    for module in modules:
        body = [node for node in tree_of(module).body if isinstance(node, ast.FunctionDef)]
        lazy_annotations = ast.parse("from __future__ import annotations").body
        exec(compile(ast.Module(lazy_annotations + body, []), str(file_of(module)), "exec"), names)
    return names
