"""Before a kernel that is not proven on a target is first used there, it must match its reference at that shape."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...formats.caches import Pages
from ...formats.errors import DsaError
from ...formats.fp8 import Activations, cdiv
from ...formats.weights import PLAIN, Weight
from ...ops.attention import Selected
from ...ops.cache_rows import CacheRows
from ...ops.delta_layer import Convolved
from ...ops.dense import Visible
from ...ops.expanded_sparse import Picked
from ...ops.experts import Biases, Mlp
from ...ops.formula import formulas_in
from ...ops.indexer import Context, topk
from ...ops.recurrences import CarriedStates, random_states
from ...ops.rows import Rotation, Row
from ...ops.samples import calibrated, fill, gate_and_up, random_weight
from ...ops.streams import Gating
from .. import targets
from ..launches import Launch, load
from ..registry import Contract
from .check import fault, raised

FORMAT_VERSION = 1
ROWS, EXPERTS = 8192, 16  # caches and stacks of experts are cut down to these sizes
MOST_TOKENS = 1024  # and so is a dynamic size, which keeps the check of a long prefill quick and small
NEED_POSITIVE_INPUTS = {"log", "log1p", "sqrt"}


def _size(size: Any) -> int:
    if isinstance(size, int):
        return size
    if not size.node.has_hint():
        return 2
    expression, sizes = size.node.expr, size.node.shape_env
    hints = getattr(sizes, "backed_var_to_val", None) or sizes.var_to_val  # its name in older torch
    return int(expression.subs({symbol: min(hints[symbol], MOST_TOKENS) for symbol in expression.free_symbols}))


class _Inputs:
    """Random, valid arguments that have the shapes of fake ones."""

    def __init__(self, device: torch.device, page_size: int, positive: bool = False) -> None:
        self.device, self.pages, self.positive = device, cdiv(ROWS, page_size), positive

    def normal(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(list(map(_size, like.shape)), device=self.device).to(dtype or like.dtype)

    def strided(self, like: Tensor, count: int | None = None) -> Tensor:
        """With the fake's strides too, since a kernel that ignores them is right on contiguous inputs.

        `count` replaces the first size.
        """
        shape, strides = list(map(_size, like.shape)), [_size(stride) for stride in like.stride()]
        shape = shape if count is None else [count, *shape[1:]]
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
        values = torch.randn(span, device=self.device)
        values = (values.abs() if self.positive else values).to(like.dtype).as_strided(shape, strides)
        # Kernels read a parameter early, which is another build of them.
        return torch.nn.Parameter(values, requires_grad=False) if isinstance(like, torch.nn.Parameter) else values

    def integers(self, like: Tensor, low: int, high: int) -> Tensor:
        return torch.randint(low, high, list(map(_size, like.shape)), device=self.device, dtype=like.dtype)

    def weight(self, like: Weight, *lead: int) -> Weight:
        dtype = like.data.dtype if like.base == PLAIN else torch.float32
        weight = random_weight((*lead, like.rows, like.columns), like.format, dtype, self.device)
        return weight if like.input_scale is None else calibrated(weight)

    def context(self, like: Context) -> Context:
        """Most tokens are consecutive ones of request 0, as in a prefill. The others lie anywhere in request 1."""
        table = torch.stack([torch.randperm(self.pages, device=self.device) for _ in range(2)])
        requests, positions = self.integers(like.requests, 1, 2), self.integers(like.positions, ROWS // 2, ROWS)
        run = min(len(positions) * 3 // 4, ROWS)
        requests[:run], positions[:run] = 0, torch.arange(ROWS - run, ROWS, device=self.device)
        return Context(table.to(like.block_table.dtype), requests, positions)

    def picked(self, like: Picked) -> Picked:
        """The picks are distinct, as an indexer's are, but for those of the last token."""
        tokens, count = map(_size, like.positions.shape)
        table, requests, _ = self.context(Context(like.block_table, like.requests, like.requests))
        positions = torch.rand(tokens, ROWS // 2, device=self.device).argsort()[:, :count]
        positions = torch.nn.functional.pad(positions, (0, count - positions.shape[1]), value=-1)
        positions[-1:, 1:2] = positions[-1:, :1]
        rows = like._replace(cache=self(like.cache), block_table=table, requests=requests)
        return rows.with_positions(positions.to(like.positions.dtype))

    def __call__(self, arg: Any) -> Any:
        match arg:
            case Activations():
                return Activations.encode(self.normal(arg.codes, arg.dtype))
            case Weight():
                return self.weight(arg)
            case Mlp() if arg.gate.data.ndim == 3:  # gate and up are halves of one tensor, as some kernels need
                up_first = bool(arg.up.data.storage_offset() < arg.gate.data.storage_offset())
                return Mlp(*gate_and_up(self.weight(arg.gate, EXPERTS, 2), up_first), self.weight(arg.down, EXPERTS))
            case Biases():
                return Biases._make(self.strided(bias, count=EXPERTS) for bias in arg)
            case Gating():  # at a trained weight's size, or else the last bits of a long sum would decide each gate
                gating = self.each(arg)
                gating.weight.mul_(gating.weight.shape[-1] ** -0.5)
                return gating
            case Pages():
                shape = cdiv(ROWS, arg.layout.page_size), *arg.data.shape[1:]
                fill(cache := Pages(torch.empty(shape, dtype=arg.data.dtype, device=self.device), arg.layout))
                return cache
            case Context():
                return self.context(arg)
            case Visible() | CacheRows():
                return _Inputs(self.device, arg.cache.layout.page_size).each(arg)
            case Picked():
                return _Inputs(self.device, arg.cache.layout.page_size).picked(arg)
            case Selected():
                return self.each(arg._replace(slots=None))._replace(slots=self.integers(arg.slots, -1, ROWS))  # type: ignore
            case Row() if arg.slots is not None:
                tokens = _size(arg.slots.shape[0])
                slots = torch.randperm(max(ROWS, tokens), device=self.device)[:tokens]
                return self.each(arg._replace(slots=None))._replace(slots=slots.masked_fill(slots >= ROWS, -1))
            case CarriedStates():
                requests = self.integers(arg.requests, 0, 2).sort().values
                return random_states(requests, 2, _size(arg.data.shape[2]), arg.data.dtype)
            case Convolved():  # it shares the slots of two requests with the `CarriedStates` beside it
                return Convolved(self(arg.x), self(arg.weight), self.strided(arg.data, count=4))
            case Rotation():
                angles = self.normal(arg.cos, torch.float32)
                return arg._replace(cos=angles.cos().to(arg.cos.dtype), sin=angles.sin().to(arg.sin.dtype))
            case Tensor():
                return self.strided(arg) if arg.is_floating_point() else self.integers(arg, 0, EXPERTS)
            case tuple():
                return self.each(arg)
        return arg

    def each(self, group: Any) -> Any:
        return getattr(group, "_make", tuple)(map(self, group))


def _describe(arg: Any) -> Any:
    """Dynamic sizes are left out, so one verdict serves every length."""
    if isinstance(arg, Pages):
        return str(arg.layout), str(arg.data.dtype)
    if isinstance(arg, Tensor):
        return str(arg.dtype), [n if isinstance(n, int) else None for n in (*arg.shape, *arg.stride())]
    return list(map(_describe, arg)) if isinstance(arg, tuple | list) else str(arg)


@functools.cache
def _versions(provider: str, device: torch.device) -> list[Any]:
    sources = sorted(file for file in Path(__file__).parents[1].rglob("*.*") if file.suffix != ".pyc")
    ours = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()
    libraries = [targets.version(name) for name in dict.fromkeys(("triton", provider)) if name in targets.MODULES]
    return [ours, torch.__version__, libraries, torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"]


def _verdict_file(key: Any) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dsa_compile", "checks")
    return folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.json"


def _remembered(file: Path, check: Callable[[], str | None]) -> str | None:
    """Only a pass is kept: a failure may have been a passing one, such as a lack of memory."""
    passed = json.dumps({"version": FORMAT_VERSION, "passed": True})
    if file.is_file() and file.read_text(errors="replace") == passed:
        return None
    if found := check():
        return found
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:
            draft.write(passed)
        os.replace(draft.name, file)
    except OSError:
        pass  # with no cache to write to, the next process checks again
    return None


def warn_dropped(op: str, provider: str, reason: str) -> None:
    warnings.warn(f"dsa: the {provider} kernel for {op} is dropped, as {reason}", RuntimeWarning, stacklevel=1)


def import_failure(kernel: Contract) -> str | None:
    """All that is asked of a proven kernel. An installed library may be broken, or built for another torch."""
    try:
        load(kernel)
    except Exception as error:
        return raised(error)
    return None


def _needs_positive_inputs(args: Sequence[Any]) -> bool:
    """Whether inputs of both signs may leave nothing but NaN to compare."""
    return any(step.split()[0] in NEED_POSITIVE_INPUTS for formula in formulas_in(args) for step in formula.steps)


def failure(launch: Launch, fakes: Sequence[Any], device: torch.device) -> str | None:
    """Why a kernel must not serve arguments like `fakes`, or None."""

    op, provider = launch.op, launch.provider

    def check() -> str | None:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise DsaError("a new kernel cannot be checked during CUDA graph capture: call the model once before that")
        page_size = fakes[2] if op is topk else next((a.layout.page_size for a in fakes if isinstance(a, Pages)), 1)
        current = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
        with current, torch.random.fork_rng([device] * (device.type == "cuda")), torch.no_grad():
            try:
                for positive in (False, True) if _needs_positive_inputs(fakes) else (False,):
                    args = list(map(_Inputs(device, page_size, positive), fakes))
                    if found := fault(launch, op.valid(*args) if op.valid else args):
                        return found
            except Exception as error:  # a kernel that does not build or launch here has failed too
                return raised(error)
        return None

    key = [op.name, str(launch), _versions(provider, device), _describe(fakes)]
    return _remembered(_verdict_file(key), check)
