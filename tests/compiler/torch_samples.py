"""PyTorch's own OpInfo and ModuleInfo samples: alone, and after, between and before things that we rewrite.

    python -m tests.compiler.torch_samples [--batches N --seed S] [--inductor ONE_IN_N] [--only NAME ...]

prints each batch of samples that fails, and the counts. Importing `torch.testing._internal` freezes torch's backend
flags, so the tests run this in a process of its own.
"""

import argparse
import collections
import contextlib
import copy
import gc
import itertools
import logging
import random
import sys
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from dsa_compile.compiler import backend
from dsa_compile.compiler.verify.differences import error
from dsa_compile.compiler.verify.replay import copied
from tests.helpers import Rewriting

BATCH = 8  # samples in one graph
DTYPES = (torch.float32, torch.complex64, torch.int64)  # an op is run in the first that it takes
UNINITIALISED = ("empty", "new_empty", "resize")


class Call(NamedTuple):
    function: Any
    args: tuple
    kwargs: dict

    def fresh(self):
        items, spec = tree_flatten((self.args, self.kwargs))
        function = copy.deepcopy(self.function) if isinstance(self.function, nn.Module) else self.function
        return Call(function, *tree_unflatten(copied(items, range(len(items))), spec))


def op_calls(info):
    dtype = next((dtype for dtype in DTYPES if dtype in info.supported_dtypes("cpu")), None)
    samples = list(info.sample_inputs("cpu", dtype)) if dtype else []
    return [[Call(f, (s.input, *s.args), s.kwargs) for s in samples] for f in (info.op, info.inplace_variant) if f]


def module_calls(info):
    def call(sample, training):
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).train(training)
        return Call(module, sample.forward_input.args, sample.forward_input.kwargs)

    settings = {"device": "cpu", "dtype": torch.float32, "requires_grad": False}
    return [
        [call(s, training) for s in info.module_inputs_func(info, training=training, **settings) if s.forward_input]
        for training in ([False, True] if info.train_and_eval_differ else [False])
    ]


def batches_of(info):
    """An op's in-place form, and a module in training, take turns with the plain one."""
    torch.manual_seed(0)
    kinds = op_calls(info) if hasattr(info, "op") else module_calls(info)
    cut = ([calls[i : i + BATCH] for i in range(0, len(calls), BATCH)] for calls in kinds)
    return [batch for turn in itertools.zip_longest(*cut) for batch in turn if batch]


def has_rows(x):
    return (
        isinstance(x, Tensor) and x.dtype == torch.float32 and x.layout == torch.strided and x.ndim and not x.is_nested
    )


def scale_of(x):
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-3)


def norm(x):
    """As the op computes it, bit for bit, so that a floor or a sort after it cannot differ."""
    return x * scale_of(x) if has_rows(x) else x


def run_eagerly(call, placed):
    """Whether the call runs. A norm may take its input out of its domain."""
    function, args, kwargs = call.fresh()
    with contextlib.suppress(Exception):
        function(*(norm(arg) if placed and i == 0 else arg for i, arg in enumerate(args)), **kwargs)
        return True
    return False


def program(calls, placed):
    """Written out, since a graph break inside a loop would leave all of it to eager."""
    lines = ["out = [F.linear(x, first)]" if placed else "out = []"]
    for i, call in enumerate(calls):
        lines.append(f"function, args, kwargs = calls[{i}]")
        if placed and call.args and has_rows(call.args[0]) and run_eagerly(call, placed):
            lines += ["h = norm(args[0])", "scale = scale_of(h)", "y = function(h, *args[1:], **kwargs)"]
            lines.append("out += [h * scale if h.shape[:-1] == scale.shape[:-1] else h]")
        else:
            lines.append("y = function(*args, **kwargs)")
        lines.append("out += [y, norm(y)]" if placed else "out += [y]")
    lines.append("return out, F.linear(x, second)" if placed else "return out")
    scope = {"F": F, "norm": norm, "scale_of": scale_of, "__name__": __name__}
    exec("\n    ".join(["def run(calls, x, first, second):", *lines]), scope)
    return scope["run"]


def outcome(function, calls):
    """The results, and the arguments and buffers afterwards."""
    torch.manual_seed(0)
    calls, x = [tuple(call.fresh()) for call in calls], torch.randn(2, 4)
    results = function(calls, x, *(nn.Parameter(torch.randn(4, 4)) for _ in range(2)))
    buffers = [list(call[0].buffers()) for call in calls if isinstance(call[0], nn.Module)]
    return [
        t for t in tree_leaves((results, [call[1:] for call in calls], buffers)) if isinstance(t, Tensor | int | float)
    ]


def agree(got, want, values):
    def alike(a, b):
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return error(torch.tensor(a), torch.tensor(b)) <= 1e-3
        return error(a, b) <= 1e-3 if values else (a.shape, a.dtype) == (b.shape, b.dtype)

    return len(got) == len(want) and all(map(alike, got, want))


def check(name, calls, placed, inductor):
    function, reports, values = program(calls, placed), [], not name.startswith(UNINITIALISED)

    def recording(*args, real=backend.rewrite, **kwargs):
        reports.append((result := real(*args, **kwargs)).report)
        return result

    def matches(compiler):
        torch._dynamo.reset()
        try:
            return agree(outcome(torch.compile(function, backend=compiler, dynamic=False), calls), want, values)
        except Exception:
            logging.debug("%s raised", name, exc_info=True)
            return False

    want = outcome(function, calls)
    with mock.patch.object(backend, "rewrite", recording):
        right = matches("dsa" if inductor else Rewriting(self_check=True))
    notes = [note for report in reports for note in report._fallbacks]
    if not right and not matches("inductor" if inductor else "eager"):
        return "wrong without us too", notes
    if not right or any(report._crashes for report in reports):
        return "FAILED", notes
    if any(record.sites for report in reports for record in report._rewrites):
        return "equal, rewritten", notes
    return "equal, left to Inductor with a warning" if notes else "equal, untouched", notes


def schedule(settings):
    """Every op's first batch, then every op's second, so that a run which is cut short is still broad."""
    infos = [(getattr(info, "full_name", info.name), info) for info in (*op_db, *module_db)]
    infos = [entry for entry in infos if not settings.only or entry[0] in settings.only]
    rng = random.Random(settings.seed)
    if settings.batches:
        chosen = ((name, batches_of(info)) for name, info in rng.sample(infos, settings.batches))
        return [(name, rng.choice(batches)) for name, batches in chosen if batches]
    each = ([(name, batch) for batch in batches_of(info)] for name, info in infos)
    return [entry for turn in itertools.zip_longest(*each) for entry in turn if entry]


@torch.no_grad()
def main(settings):
    logging.getLogger("dsa_compile").setLevel(logging.DEBUG if settings.only else logging.ERROR)
    logging.basicConfig(level=logging.DEBUG if settings.only else logging.ERROR)
    counts, batches = collections.Counter(), schedule(settings)
    gc.freeze()
    for number, (name, batch) in list(enumerate(batches, 1))[settings.skip :]:
        calls = [call for call in batch if run_eagerly(call, placed=False)]
        counts["eager raises"] += len(batch) - len(calls)
        for placed in (False, True) if calls else ():
            inductor = placed and bool(settings.inductor) and number % settings.inductor == 0
            verdict, notes = check(name, calls, placed, inductor)
            counts[f"{'placed' if placed else 'alone'}{' through Inductor' * inductor}: {verdict}"] += len(calls)
            if verdict == "FAILED" or any("no pass runs" in note or "fails" in note for note in notes):
                print(number, name, f"placed={placed} inductor={inductor}", verdict, notes[:1], flush=True)
        if number % 100 == 0 or number == len(batches):
            print(f"{number} of {len(batches)} batches; samples: {dict(sorted(counts.items()))}", flush=True)
    return any(key.endswith("FAILED") for key in counts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag in ("--batches", "--seed", "--inductor", "--skip"):
        parser.add_argument(flag, type=int, default=0)
    parser.add_argument("--only", nargs="+")
    sys.exit(main(parser.parse_args()))
