"""Say what a double has that its library lacks.

A double may leave out names and optional parameters. But every call that it accepts must mean the same to the library.
"""

import ast
import inspect
import textwrap
from inspect import Parameter
from types import SimpleNamespace

from . import source

UNKNOWN = object()  # a default that is no literal
BY_POSITION = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD


def _default(node):
    try:
        return Parameter.empty if node is None else ast.literal_eval(node)
    except ValueError:
        return UNKNOWN


def _parameters(arguments):
    kinds = [Parameter.POSITIONAL_ONLY] * len(arguments.posonlyargs)
    kinds += [Parameter.POSITIONAL_OR_KEYWORD] * len(arguments.args)
    defaults = [None] * (len(kinds) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    kinds += [Parameter.KEYWORD_ONLY] * len(arguments.kwonlyargs)
    named = arguments.posonlyargs + arguments.args + arguments.kwonlyargs
    return [
        Parameter(a.arg, kind, default=_default(node)) for a, kind, node in zip(named, kinds, defaults, strict=True)
    ]


def _fields(class_node):
    """The parameters that `dataclass` would give it."""
    found = []
    for field in (node for node in class_node.body if isinstance(node, ast.AnnAssign)):
        by_keyword = "kw_only=True" in ast.unparse(field)
        kind = Parameter.KEYWORD_ONLY if by_keyword else Parameter.POSITIONAL_OR_KEYWORD
        found.append(Parameter(field.target.id, kind, default=_default(field.value)))
    return sorted(found, key=lambda parameter: parameter.kind)


def _constructor(real):
    method = source.member(real, "__init__")
    return _parameters(method.node.args)[1:] if method else _fields(real.node)


def _signature_faults(where, ours, theirs):
    named = {parameter.name: parameter for parameter in theirs if parameter.kind != Parameter.POSITIONAL_ONLY}
    in_order, unmet = [parameter for parameter in theirs if parameter.kind in BY_POSITION], list(theirs)
    for place, mine in enumerate(ours):
        if mine.kind in BY_POSITION:
            real = in_order[place] if place < len(in_order) else None
            real = real if real and (real.name == mine.name or mine.kind == Parameter.POSITIONAL_ONLY) else None
        else:
            real = named.get(mine.name)
        if real is None:
            yield f"{where} has no parameter {mine.name}" + f" in place {place}" * (mine.kind in BY_POSITION)
            continue
        unmet.remove(real)
        if mine.default is not Parameter.empty and real.default is not UNKNOWN and mine.default != real.default:
            yield f"{where}'s {mine.name} does not default to {mine.default}"
    yield from (f"{where} also needs {real.name}" for real in unmet if real.default is Parameter.empty)


def _class_faults(where, double, real):
    own = ast.parse(textwrap.dedent(inspect.getsource(double))).body[0]
    if "__init__" in vars(double):
        yield from _signature_faults(where, inspect.signature(double).parameters.values(), _constructor(real))
    names = {*vars(double), *getattr(double, "__members__", ()), *source.attributes_set(own)}
    yield from _member_faults(where, {name: vars(double).get(name) for name in names}, real)


def _member_faults(where, members, real):
    for name, double in sorted(members.items()):
        if not name.startswith("_"):
            yield from faults(f"{where}.{name}", double, source.member(real, name))


def faults(where, double, real):
    if real is None:
        yield f"{where} does not exist"
    elif isinstance(double, SimpleNamespace):
        yield from _member_faults(where, vars(double), real)
    elif inspect.isclass(double):
        yield from _class_faults(where, double, real)
    elif inspect.isfunction(double):
        ours = inspect.signature(double).parameters.values()
        if isinstance(real.node, ast.FunctionDef | ast.Lambda):
            yield from _signature_faults(where, ours, _parameters(real.node.args))
        elif isinstance(real.node, ast.ClassDef):
            yield from _signature_faults(where, ours, _constructor(real))
        elif ours:
            yield f"{where} is not defined in Python, so its parameters cannot be checked"
    elif type(double) is int and isinstance(real.node, ast.Constant) and real.node.value != double:
        yield f"{where} is not {double}"


def module_faults(module, double):
    return list(faults(module, double, source.Found(module) if source.file_of(module) else None))
