"""Write a formula as a Triton function, or as the body of a C++ one."""

import functools
import hashlib
import linecache
from collections.abc import Collection, Mapping
from typing import Any

from ..ops.formula import Formula, is_name

SHARED = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "gt": "{0} > {1}", "ge": "{0} >= {1}"}
REDUCED_AXES = {"": "", "row_": ", 1, keep_dims=True", "column_": ", 0, keep_dims=True"}
# Near zero, the short forms of tanh and log1p would lose their relative precision, so series serve there.
TRITON = SHARED | {
    **{name: f"tl.{name}({{0}})" for name in ("abs", "exp", "log", "sqrt", "rsqrt", "sigmoid", "erf")},
    **{name: f"tl.{name}({{0}}, {{1}}, tl.PropagateNan.ALL)" for name in ("maximum", "minimum")},
    **{name: f"{{0}}.to(tl.{name}).to(tl.float32)" for name in ("bfloat16", "float16")},
    "div": "{0} / {1}",
    "where": "tl.where({0}, {1}, {2})",
    "tanh": "tl.where(tl.abs({0}) < 0.125, {0} * (1 + {0} * {0} * ({0} * {0} * 2 - 5) / 15), "
    "2 * tl.sigmoid(2 * {0}) - 1)",
    "log1p": "tl.where(tl.abs({0}) < 0.03125, {0} * (1 - {0} * (6 - {0} * (4 - {0} * 3)) / 12), tl.log(1 + {0}))",
    **{f"{prefix}sum": f"tl.sum(tl.where(inside, {{0}}, 0.0){along})" for prefix, along in REDUCED_AXES.items()},
    # tl.max passes over NaN, so the NaNs are added to it.
    **{
        f"{prefix}amax": f"tl.max(tl.where(inside, {{0}}, -float('inf')){along}) "
        f"+ tl.sum(tl.where(inside & ({{0}} != {{0}}), {{0}}, 0.0){along})"
        for prefix, along in REDUCED_AXES.items()
    },
}
PAIRWISE = TRITON | {"sum": "pairwise_sum(tl.where(inside, {0}, 0.0))"}
CUDA = SHARED | {
    **{name: f"{name}f({{0}})" for name in ("log", "log1p", "sqrt", "tanh", "erf")},
    "div": "{0} / {1}",
    "abs": "fabsf({0})",
    "exp": "__expf({0})",
    "rsqrt": "1.f / sqrtf({0})",
    "sigmoid": "__fdividef(1.f, 1.f + __expf(-{0}))",
    "maximum": "{0} < {1} || {1} != {1} ? {1} : {0}",
    "minimum": "{0} > {1} || {1} != {1} ? {1} : {0}",
    "where": "{0} ? {1} : {2}",
    "bfloat16": "low_bf16(to_bf16({0}, 0.f))",
}
# For stream_gates.cu, where each lane has one element of a matrix.
MATRIX_REDUCTIONS = {
    f"{axis}_{name}": f"{name}_along<{step}>({{0}})"
    for axis, step in (("row", 1), ("column", 4))
    for name in ("sum", "amax")
}
CUDA_ON_ARRAYS = CUDA | MATRIX_REDUCTIONS | {"div": "__fdividef({0}, {1})", "rsqrt": "rsqrtf({0})"}


def _lines(formula: Formula, templates: Mapping[str, str], number: str) -> list[str]:
    """An assignment for each step. `number` is the language's way to write a constant."""
    lines = []
    for index, step in enumerate(formula.steps):
        function, *words = step.split()
        operands = [word if is_name(word) else number.format(word) for word in words]
        lines.append(f"v{index} = {templates[function].format(*operands)}")
    return lines


def triton_source(formula: Formula, pairwise: bool = False) -> str:
    """`inputs` is a tuple of float32 blocks, and reductions run over the lanes that are `inside`."""
    words = " ".join([*formula.steps, *formula.results]).split()
    inputs = sorted({word for word in words if word.startswith("x")})
    lines = [f"{name} = inputs[{name[1:]}]" for name in inputs]
    lines += _lines(formula, PAIRWISE if pairwise else TRITON, "({})")
    return "\n    ".join(["def formula(inputs, inside):", *lines, f"return ({', '.join(formula.results)},)"]) + "\n"


@functools.cache
def triton_function(formula: Formula, pairwise: bool = False) -> Any:
    """With `pairwise`, a row's sums have one order however many threads share it."""
    import triton

    from .kernels.common import pairwise_sum

    source = triton_source(formula, pairwise)
    name = f"formula_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    source, file = source.replace("formula", name, 1), f"<{name}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file  # where Triton looks for the source
    scope: dict[str, Any] = {"tl": triton.language, "pairwise_sum": pairwise_sum, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])


def lacking_in_cuda(formula: Formula, reductions: Collection[str] = ()) -> list[str]:
    """For a kernel that has these reductions."""
    functions = (step.split()[0] for step in formula.steps)
    return [function for function in functions if function not in CUDA and function not in reductions]


@functools.cache
def cuda_body(formula: Formula) -> str:
    """For a function of the floats x0, x1 and so on."""
    lines = (f"const auto {line};" for line in _lines(formula, CUDA, "({}f)"))
    return " ".join([*lines, f"return {formula.results[0]};"])


def _inputs_from_array(formula: Formula) -> list[str]:
    words = " ".join([*formula.steps, *formula.results]).split()
    return [f"const auto& {name} = x[{name[1:]}];" for name in sorted({word for word in words if word[0] == "x"})]


@functools.cache
def cuda_array_body(formula: Formula) -> str:
    """For a function of the array of floats `x`."""
    in_a_long_chain = {"div": "{0} * reciprocal({1})"} if formula.reduces else {}  # as Sinkhorn's iterations are
    lines = (f"const auto {line};" for line in _lines(formula, CUDA_ON_ARRAYS | in_a_long_chain, "({}f)"))
    return " ".join([*_inputs_from_array(formula), *lines, f"return {formula.results[0]};"])


@functools.cache
def cuda_row_statements(formula: Formula) -> str:
    """For a thread that has OWN columns of each input in `x`, and fills `result`.

    The macro EACH_COLUMN loops over them as `i`, and `row_sum` adds an array up over the whole row.
    """
    statements = _inputs_from_array(formula)
    for index, (function, *words) in enumerate(map(str.split, formula.steps)):
        if function == "sum":
            statements.append(f"const float sum{index} = row_sum({words[0]});")
            expression = f"sum{index}"
        else:
            operands = (f"{word}[i]" if is_name(word) else f"({word}f)" for word in words)
            expression = CUDA_ON_ARRAYS[function].format(*operands)
        statements.append(f"float v{index}[OWN]; EACH_COLUMN v{index}[i] = {expression};")
    return " ".join([*statements, f"EACH_COLUMN result[i] = {formula.results[0]}[i];"])
