"""Run rewritten graphs without Inductor, which takes half a minute a graph on a small CPU."""

import copy
from types import SimpleNamespace
from unittest import mock

import torch

from dsa_compile.compiler import backend as backend_module
from dsa_compile.compiler import guards, pipeline
from dsa_compile.compiler.emit import emit
from dsa_compile.compiler.options import Options
from dsa_compile.compiler.report.report import Report
from dsa_compile.formats.packs import pack_of


class Rewriting:
    """A backend that runs our passes and kernels, and the rest of the graph eagerly. It keeps one report for all."""

    def __init__(self, self_check=False, **options):
        self.rewrite = backend_module.rewrite_on_sound_kernels if self_check else pipeline.rewrite
        self.options, self.report, self.graphs = options, Report(options.get("target", "cpu")), []

    def __call__(self, graph, examples, options=None):
        guards.add_missing_guards()
        settings = Options.parse(self.options | (options or {}))
        if settings.target == "sm90":  # only Triton's kernels have an interpreter
            with mock.patch.object(pipeline, "target_of", return_value="sm90"), only_triton():
                module, context, report = self.rewrite(graph, examples, settings)
        else:
            module, context, report = self.rewrite(graph, examples, settings)
        assert not report._crashes, report._crashes
        self.report._merge(report)
        self.graphs.append(module.graph if module else graph.graph)
        if not (context and context.changed):
            return graph.forward
        return backend_module.with_derived_inputs(emit(module).forward, context)

    def applied(self, name):
        return self.report.applied(name)

    def reasons(self, name):
        return " | ".join(
            d["reason"] for p in self.report.to_dict()["passes"] if p["name"] == name for d in p["declined"]
        )

    @property
    def ops(self):
        return [kernel["op"] for kernel in self.report.to_dict()["kernels"]]


def only_triton():
    return mock.patch(
        "dsa_compile.backends.choose.missing", lambda provider: None if provider == "triton" else "absent"
    )


def in_runner(rewriting):
    """Makes `Runner`, and so `generate`, use a `Rewriting` as its dsa backend."""
    return mock.patch("dsa_compile.serving.compiled.dsa_backend", rewriting)


def compare(function, *args, tolerance=1e-4, inductor=False, dynamic=None, **options):
    """Assert that the rewritten function gives eager's results and leaves its arguments as eager does."""
    theirs, mine, rewriting = copy.deepcopy(args), copy.deepcopy(args), Rewriting(**options)
    want = function(*theirs)
    got = torch.compile(function, backend=rewriting, fullgraph=True, dynamic=dynamic)(*mine)
    close = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
    torch.testing.assert_close(got, want, **close)
    torch.testing.assert_close(tensors_in(mine), tensors_in(theirs), **close)
    if inductor:
        mine = copy.deepcopy(args)
        torch.testing.assert_close(
            torch.compile(function, backend="dsa", options=options or None)(*mine), want, **close
        )
        torch.testing.assert_close(tensors_in(mine), tensors_in(theirs), **close)
    return rewriting


PER_HEAD_GEMMS = {  # x [tokens, heads, in] times weight [heads, in, out]
    "bmm": lambda x, weight: torch.bmm(x.transpose(0, 1), weight).transpose(0, 1),
    "matmul": lambda x, weight: (x[:, :, None] @ weight).squeeze(2),
    "multiply and sum": lambda x, weight: (x[..., None] * weight).sum(2),
}


def respell_per_head_gemms(monkeypatch, product):
    """Has the plain model use `product` on both sides of attention."""

    def einsum(equation, x, weight):
        if equation in ("thn,hnc->thc", "thc,hvc->thv"):
            return product(x, weight if equation == "thn,hnc->thc" else weight.mT)
        return torch.einsum(equation, x, weight)

    monkeypatch.setattr(
        "dsa_compile.model.families.deepseek.attention.torch", SimpleNamespace(**vars(torch) | {"einsum": einsum})
    )


def tensors_in(args):
    return [arg if isinstance(arg, torch.Tensor) else arg.data for arg in args if hasattr(arg, "data")]


def held_bytes(model):
    """The span of memory that the parameters keep alive, packs included."""
    storages = [(pack.tensor if (pack := pack_of(p)) else p).untyped_storage() for p in model.parameters()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
