"""Seeded random programs: things that we rewrite, interleaved with views, writes and things that we cannot read.

    python -m tests.compiler.programs FIRST_SEED COUNT ONE_IN_N_THROUGH_DYNAMO ONE_IN_N_THROUGH_INDUCTOR

prints the programs that differ from eager, and in how many each pass fired. Those that skip Dynamo are recorded, and
those that skip Inductor run their rewritten graph eagerly.
"""

import collections
import contextlib
import gc
import itertools
import logging
import random
import re
import sys
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.fx.node import map_aggregate

from dsa_compile import CacheLayout, PagedCache, refresh
from dsa_compile.backends.choose import Chooser
from dsa_compile.backends.launches import Launch
from dsa_compile.backends.registry import Contract
from dsa_compile.compiler import backend
from dsa_compile.compiler.options import Options
from dsa_compile.compiler.verify.differences import error
from dsa_compile.ops import exchange  # noqa: F401
from dsa_compile.ops.collectives import all_reduce_norm
from dsa_compile.ops.op import SAMPLES
from dsa_compile.ops.storage import dequantize
from tests.compiler.recording import compile_recorded
from tests.compiler.steps import AROUND, REWRITTEN, SHARING, UPDATES
from tests.helpers import Rewriting

LOSSY_ROWS = 24  # only GEMMs of this width get FP8 activations


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


def exact(*shape):
    """Weights that every quantized format holds exactly."""
    return frozen(torch.randint(-2, 3, shape) / 8)


def lossy(m, x):
    return F.linear(x, dequantize(m.narrow, m.narrow_scales, None, "fp8_block", torch.float32))


def gathered(x):
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_gather_into_tensor(x, 1, "0"))


def summed(x):
    return torch.ops._c10d_functional.wait_tensor(torch.ops._c10d_functional.all_reduce(x, "sum", "0"))


def causal(q, paged, table, requests, last):
    slots = paged.locate(table, requests).masked_fill(torch.arange(12) > last[:, None], -1)
    keys, unused = paged.read(slots, torch.float32), slots[:, None] < 0
    scores = (torch.einsum("thc,tkc->thk", q, keys) * 0.2).masked_fill(unused, -torch.inf)
    return torch.einsum("thk,tkc->thc", scores.softmax(-1).masked_fill(unused, 0), keys)


def rotated(x, cos, sin):
    a, b, cos, sin = *x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def best(scores, last):
    """Picks among as many positions as there are, so that scores which tie at 0 cannot matter."""
    picks = scores.masked_fill(torch.arange(12) > last, -torch.inf).topk(12, sorted=False).indices
    return picks.masked_fill(picks > last, -1).int()


def source_of(rng, step, alone):
    others = [*rng.choices(REWRITTEN, k=rng.choice([0, 0, 1])), *rng.choices(AROUND, k=rng.randint(1, 4))]
    steps = [step] if alone else [step, *others]
    pending = [re.sub(r"\b_(?=[a-z])", f"s{i}_", step).split("; ") for i, step in enumerate(steps)]
    lines, values, own, coarse = [], ["v0", "v1"], [], []
    choose = {
        "A": lambda: rng.choice([*values, values[0], values[-1]]),
        "B": lambda: rng.choice(values),
        "N": lambda: str(rng.randrange(4)),
        "OWN": lambda: rng.choice(own or values),
    }
    while pending := [step for step in pending if step]:
        (step,) = rng.choices(pending, [len(step) for step in pending])
        line = re.sub(r"\b(A|B|N|OWN)\b", lambda found: choose[found[0]](), step.pop(0))
        target, _, rest = line.partition(" = ")
        if target in ("new", "coarse"):
            names = values if target == "new" else coarse
            names.append(f"{target[0]}{len(lines)}")
            line = f"{names[-1]} = {rest}"
        elif (
            rest and re.fullmatch(r"s\d+_[a-z]+", target) and not target.endswith(("_e", "_t")) and "empty" not in rest
        ):
            own.append(target)
        lines.append(line)
    results = [name for name in values[2:] if name == values[-1] or rng.random() < 0.7]
    head = "def run(m, v0, v1, cache, paged, slots, picks, cos, sin, turn, table, requests):"
    return "\n    ".join([head, *lines, f"return [{', '.join(results)}], [{', '.join(coarse)}]"])


class Program:
    def __init__(self, seed, attempt=0):
        rng = random.Random(f"{seed}/{attempt}")
        turn, step = divmod(seed, len(REWRITTEN))  # so that a short run of seeds has every step and format
        alone = turn in (0, 3)  # once as a decode step and once as prefill, so that no pass needs luck to fire
        self.seed, self.source, scope = seed, source_of(rng, REWRITTEN[step], alone), dict(globals())
        exec(self.source, scope)
        self.function, self.sharing, self.update = (
            scope["run"],
            "pass" if alone else rng.choice(SHARING),
            rng.choice(UPDATES),
        )
        self.updated, self.with_kernels = rng.randrange(4), turn % 5 not in (2, 4)
        self.dynamic, self.decodes = rng.random() < 0.02, turn == 0 if alone else (turn + step) % 4 > 0
        self.options = {"quantize": [None, "mxfp4", None, None, "fp8_block", None][turn % 6]}

    @property
    def needs_dynamo(self):
        """For a transform, for dynamic sizes, or for the guard that notices a tie between weights being undone."""
        return "vmap" in self.source or self.dynamic or (self.sharing.endswith("weight") and "frozen" in self.update)

    def __str__(self):
        settings = f"{self.options}, kernels: {self.with_kernels}, dynamic: {self.dynamic}, decode: {self.decodes}"
        return f"seed {self.seed}: {settings}\nbefore: {self.sharing}\nbetween calls: {self.update}\n{self.source}"

    def arguments(self):
        torch.manual_seed(self.seed)
        m = nn.Module()
        m.linears, m.aliases = nn.ModuleList(nn.Linear(32, 32, device="meta") for _ in range(4)), []
        for layer in m.linears:
            layer.weight, layer.bias = exact(32, 32), frozen(torch.randn(32))
        m.router, m.choice, m.heads = frozen(torch.randn(6, 32) / 8), frozen(torch.rand(6)), exact(64, 32)
        m.gate_up, m.down, m.variance = exact(6, 64, 32), exact(6, 32, 32), frozen(torch.ones(32))
        for name, shape in {"square": (32, 32), "wide": (32, 512), "narrow": (LOSSY_ROWS, 32)}.items():
            setattr(m, name, frozen((torch.randn(shape) * 2).to(torch.float8_e4m3fn)))
            setattr(m, f"{name}_scales", frozen(torch.rand(1, -(-shape[1] // 128)) / 8 + 0.01))
        m.tall = frozen(exact(160, 32).bfloat16())
        angles = torch.randn(4, 16)
        args = {"m": m, "v0": torch.randn(4, 32), "v1": torch.randn(4, 32), "cache": torch.randn(12, 32)}
        args |= {"paged": PagedCache(torch.randn(3, 4, 32), CacheLayout("plain", 32, 4))}
        args |= {"slots": torch.randperm(12)[:4], "picks": torch.rand(4, 6).topk(2).indices}
        args |= {"cos": angles.cos(), "sin": angles.sin(), "turn": torch.polar(torch.ones(4, 16), angles)}
        args |= {"table": torch.tensor([[2, 0, 1], [1, 2, 0]]), "requests": torch.tensor([0, 0, 1, 1])}
        exec(self.sharing, globals() | {"m": m, "args": args})
        return args

    def outcome(self, function, nudge=0.0):
        """What two calls return, and all that they leave behind, each with its tolerance."""
        args, found = self.arguments(), []
        for name in ("v0", "cache") if nudge else ():
            args[name].mul_(1 + nudge * torch.randn_like(args[name]))
        m = args["m"]
        for update in ("pass", self.update):
            exec(update, globals() | {"m": m, "n": self.updated, "weight": m.linears[self.updated].weight})
            if ".data" in self.sharing:  # a quantized copy cannot see a write through such a tie
                refresh(m)
            fine, coarse = function(*args.values())
            state = [args[name] for name in ("v0", "v1", "cache", "turn")] + [
                args["paged"].data,
                m.variance,
                *m.aliases,
            ]
            state += m.linears.parameters()
            found += [(t.clone(), 2e-3) for t in (*fine, *state)] + [(t.clone(), 0.15) for t in coarse]
        return found


def tensors_of(m, *args):
    return list(
        {id(t): t for t in (*m.parameters(), *(a.data if isinstance(a, PagedCache) else a for a in args))}.values()
    )


def recorded(program, backend):
    twins, made = tuple(program.arguments().values()), {}

    def flat():
        made["fine"], coarse = program.function(*twins)
        return *made["fine"], *coarse

    def run(*args):
        if not made:
            made["code"] = compile_recorded(flat, backend, tensors_of(*args), tensors_of(*twins))
        results = made["code"](tensors_of(*args))
        return results[: len(made["fine"])], results[len(made["fine"]) :]

    return run


def agree(got, want):
    return len(got) == len(want) and all(error(a, b) <= tolerance for (a, _), (b, tolerance) in zip(got, want))


def _accepting_chooser(options, here, machine):
    """A target whose one provider takes every call and runs the reference, so that all fusions fire at any size."""
    found = {op.name: op for op, _ in (*SAMPLES.values(), (all_reduce_norm, None))}
    traits = {
        "quantized_linear": {"takes_fp8": lambda x, weight, bias: weight.rows == LOSSY_ROWS, "splits": True},
        "project_values": {"quantizes": lambda x, projection: "fp4", "sums": True},
        "sparse_mla": {"splits": True},
        "absorb_query": {"early": True},
        "indexer": {"selects": found["topk"]},
        **{name: {"sums": True} for name in ("route", "quantize_activations", "row_group")},
        **{name: {"sums": True, "groups": True} for name in ("fused_norm", "cache_write")},
    }
    kernels = [
        Contract(name, "triton", _copying(op), inlines=True, **traits.get(name, {})) for name, op in found.items()
    ]
    return Chooser("cpu", "cpu", dict.fromkeys(found, ("triton",)), extra=kernels)


def _copying(op, made={}):  # noqa: B006
    return made.setdefault(op, lambda *args, **schedule: map_aggregate(Launch(op).reference(*args), _cloned))


def _cloned(leaf):
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf


@contextlib.contextmanager
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def valid_program(seed):
    """The seed's first program that eager runs, with results that do not hang on a last bit, and those results."""
    for attempt in itertools.count():
        with contextlib.suppress(RuntimeError):  # such as a write whose source overlaps its target
            program = Program(seed, attempt)
            want = program.outcome(program.function)
            if all(t.isfinite().all() for t, _ in want):
                return program, want


@torch.no_grad()
def check(seed, route="dynamo"):
    """The route taken ("recorded", "dynamo" or "inductor"), a verdict, and the passes that fired."""
    (program, want), reports = valid_program(seed), []
    inductor, rewriting = route == "inductor", Rewriting(self_check=True, **program.options)
    route = "dynamo" if route == "recorded" and program.needs_dynamo else route

    def outcome(backend, **settings):
        torch._dynamo.reset()
        return program.outcome(torch.compile(program.function, backend=backend, dynamic=program.dynamic, **settings))

    def keeping_reports(*args, real=backend.rewrite, **kwargs):
        reports.append((result := real(*args, **kwargs)).report)
        return result

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(backend, "rewrite", keeping_reports))
        if not program.decodes:
            stack.enter_context(mock.patch("dsa_compile.backends.choose.DECODE_TOKENS", 3))
        if program.with_kernels:
            stack.enter_context(mock.patch.object(Options, "chooser", _accepting_chooser))
        try:
            if route == "recorded":
                got = program.outcome(recorded(program, rewriting))
            else:
                got = outcome("dsa", options=program.options) if inductor else outcome(rewriting)
        except Exception:
            logging.exception("seed %s", seed)
            got = []
    fired = {record.name for report in reports for record in report._rewrites if record.sites}
    if any(re.search("crashed|raised|fails", note) for report in reports for note in report._fallbacks):
        return route, "crashes", fired
    if agree(got, want):
        return route, "equal", fired
    if not agree(program.outcome(program.function, nudge=1e-6), want):
        return route, "ill-conditioned", fired
    with contextlib.suppress(Exception):
        if agree(outcome("inductor" if inductor else "eager"), want):
            return route, "differs", fired
    return route, "wrong without us too", fired


def main(first, count, dynamo, inductor):
    verdicts, fired = collections.Counter(), collections.Counter()
    logging.getLogger("dsa_compile").setLevel(logging.ERROR)
    with one_rank():
        for seed in range(first, first + count):
            route = "inductor" if seed % inductor == 0 else "dynamo" if seed % dynamo == 0 else "recorded"
            route, verdict, passes = check(seed, route)
            verdicts[f"{route}: {verdict}"] += 1
            fired.update(passes)
            if verdict != "equal":
                print(route, verdict, valid_program(seed)[0], flush=True)
            if (done := seed + 1 - first) % 250 == 0 or done == count:
                gc.collect()
                gc.freeze()  # or the collector keeps walking torch's own objects
                print(f"{done} programs: {dict(verdicts)}; fired in: {dict(fired)}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
