"""A warm start traces nothing, and whatever changes the code misses the cache."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dsa_compile
from dsa_compile import extend
from dsa_compile.backends import self_check
from dsa_compile.backends.targets import default_device
from dsa_compile.compiler import backend, cache, cache_key, emit, pipeline, saved, store
from dsa_compile.compiler.outline import CodeOutline
from dsa_compile.model.config import PRESETS
from dsa_compile.model.source import Source
from dsa_compile.serving import preload, runner
from dsa_compile.serving.settings import Settings
from tests.helpers import only_triton

DEVICE, GAIN = default_device(), {"value": 1.0}


def squared(x):
    return x.square()


class Norm(nn.Module):
    """On the GPU's table it is one kernel, so it compiles in a moment."""

    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.linspace(1, 2, 128, device=DEVICE), requires_grad=False), 0.5

    def scale(self, x):
        return torch.rsqrt(squared(x).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return F.silu(x * self.scale(x) * self.weight) * GAIN["value"]


def call(module, x):
    return module(x)


@pytest.fixture
def traces(monkeypatch, device):
    """Has a CPU compile for Hopper, and lists the graphs that reach the backend."""
    if device.type == "cpu":
        for module in (backend, pipeline):
            monkeypatch.setattr(module, "target_of", lambda device: "sm90")
    found, compile_graph = [], cache.compile_graph

    def counted(graph, *args, **kwargs):
        found.append(graph)
        return compile_graph(graph, *args, **kwargs)

    monkeypatch.setattr(cache, "compile_graph", counted)
    with only_triton():
        yield found


def restart():
    """Forget all that a process holds."""
    torch._dynamo.reset()
    saved._LOADED.clear(), emit._CALLS.clear(), cache._TRACED_UNDER.clear()


def compiled(function=call, **options):
    return runner.compiled(function, "dsa", options, runner._mark_arguments)


def agrees(function, module, rows=3):
    x = torch.randn(rows, 128, device=DEVICE).to(module.weight.dtype)
    torch.testing.assert_close(function(module, x), module(x), rtol=2e-2, atol=2e-2 if x.itemsize == 2 else 1e-4)


def entries():
    return sorted(store.root().glob("graphs/*/*.bin"))


def test_a_warm_start_traces_only_a_new_range_of_sizes(traces):
    agrees(compiled(), Norm())
    restart()
    function = compiled()
    agrees(function, Norm(), rows=7)
    assert len(traces) == 1
    agrees(function, Norm(), rows=1)
    assert len(traces) == len(entries()) == 2


def _with_hook(module, patch):
    module.register_forward_pre_hook(lambda module, args: (args[0] + 1,))


def _other_class(module, patch):
    module.__class__ = type("Norm", (Norm,), {"scale": lambda self, x: 2 * Norm.scale(self, x)})


EDITS = {
    "an attribute": lambda module, patch: setattr(module, "eps", 9.0),
    "a weight's dtype": lambda module, patch: module.bfloat16(),
    "a method": lambda module, patch: patch.setattr(
        Norm, "scale", lambda self, x: (x.square().mean(-1, True) + 3).rsqrt()
    ),
    "an instance's method": lambda module, patch: setattr(
        module, "scale", lambda x: (x.square().mean(-1, True) + 7).rsqrt()
    ),
    "a function": lambda module, patch: patch.setitem(globals(), "squared", lambda x: x.square() * 4),
    "a function's code": lambda module, patch: patch.setattr(squared, "__code__", (lambda x: x.square() * 9).__code__),
    "a global's item": lambda module, patch: patch.setitem(GAIN, "value", 3.0),
    "a function of torch's": lambda module, patch: patch.setattr(F, "silu", lambda x: x.sigmoid()),
    "a hook": _with_hook,
    "the class": _other_class,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_model_is_traced_again(traces, monkeypatch, edit):
    """The disk has the old graph too, so this shows that neither it nor Dynamo serves that."""
    function, module = compiled(), Norm()
    agrees(function, module)
    EDITS[edit](module, monkeypatch)
    agrees(function, module)
    assert len(traces) == len(entries()) == 2


@pytest.mark.parametrize(("name", "called"), [("doubled", True), ("_call_impl", True), ("smart_apply", False)])
def test_a_method_put_into_torch_s_module_counts_where_it_may_be_called(monkeypatch, name, called):
    """transformers adds the last, and through it the outline would take in all of that library."""

    def outline(method):
        monkeypatch.setattr(nn.Module, name, method, raising=False)
        return CodeOutline(Norm, lambda module, x: module.doubled(x))

    first, second = outline(lambda self, x: 2 * x), outline(lambda self, x: 3 * x)
    assert (first.digest != second.digest) == called != first.holds()


def _kernel(gain):
    return extend.Kernel("fused_norm", "mine", lambda *args: gain, lambda *args: f"it only multiplies by {gain}")


CHANGES = {
    "our source": lambda patch: patch.setattr(cache_key, "_our_source", lambda: "edited"),
    "a library": lambda patch: patch.setattr(cache_key, "_libraries", lambda providers: ["newer"]),
    "the target": lambda patch: patch.setattr("dsa_compile.backends.targets.target_of", lambda device: "sm80"),
    "an option": lambda patch: {"disable": ["overlap"]},
    "an extension's closure": lambda patch: {"extensions": [_kernel(3)]},
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_surroundings_miss(traces, monkeypatch, change):
    for _ in range(2):
        agrees(compiled(extensions=[_kernel(2)]), Norm())
        restart()
    assert len(traces) == 1
    agrees(compiled(**{"extensions": [_kernel(2)]} | (CHANGES[change](monkeypatch) or {})), Norm())
    assert len(traces) == 2


def test_another_config_of_inductors_misses(traces):
    for emulates in (False, True):
        with torch._inductor.config.patch(emulate_precision_casts=emulates):
            agrees(compiled(), Norm())
    assert len(traces) == 2


def test_a_graph_that_lost_a_kernel_to_its_self_check_is_not_kept(traces, monkeypatch):
    monkeypatch.setattr("dsa_compile.backends.proven.PROVEN", {})
    monkeypatch.setattr(self_check, "failure", lambda *_: "it is out of memory")
    monkeypatch.setattr(backend, "compile_module", lambda module, *_: emit.emit(module).forward)
    monkeypatch.setattr(cache.torch_internals, "serialized", lambda graph: b"")
    with pytest.warns(RuntimeWarning, match="is dropped"):
        agrees(compiled(), Norm())
    assert entries() == []


def test_what_a_graph_alone_cannot_repeat_goes_on_through_dynamo(traces):
    module, seen, outside = Norm(), {}, torch.randn(3, 128, device=DEVICE)
    module.register_forward_hook(lambda module, args, result: seen.update(result=result))
    function, reading = compiled(), compiled(lambda module: module(outside))
    for _ in range(3):
        assert function(module, torch.randn(3, 128, device=DEVICE)) is seen["result"]
        outside.normal_()
        torch.testing.assert_close(reading(Norm()), Norm()(outside))
    assert entries() == []


def _composite(name, body):
    library = torch.library.Library("edited", "FRAGMENT")
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, body, "CompositeImplicitAutograd")
    return library._destroy


def _inlined_like_triton(name, body):
    @torch.library.triton_op(f"edited::{name}", mutates_args=())
    def _(x: torch.Tensor) -> torch.Tensor:
        return body(x)


def _opaque(name, body):
    torch.library.custom_op(f"edited::{name}", body, mutates_args=(), schema="(Tensor x) -> Tensor").register_fake(body)


@pytest.mark.parametrize(("define", "kept"), [(_composite, 0), (_inlined_like_triton, 0), (_opaque, 1)])
def test_an_edit_to_an_op_of_the_users_is_followed(define, kept):
    x, name = torch.randn(3, 128, device=DEVICE), f"op{define.__name__}"
    for body in (squared, torch.neg):
        restart()
        undo = define(name, body)
        torch.testing.assert_close(compiled(lambda x: getattr(torch.ops.edited, name)(x))(x), body(x))
        assert len(entries()) == kept
        undo and undo()


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda data: data[:-1] + b"?", lambda data: data.replace(b"format 1", b"format 0")],
)
def test_a_damaged_entry_is_rebuilt(traces, damage):
    agrees(compiled(), Norm())
    (file,) = entries()
    file.write_bytes(damage(file.read_bytes()))
    for _ in range(2):
        restart()
        agrees(compiled(), Norm())
    assert len(traces) == 2 and entries() == [file]


def test_the_folder_is_private_and_can_be_moved(traces, monkeypatch, tmp_path, caplog):
    agrees(compiled(), Norm())
    assert (store.root() / "graphs").stat().st_mode & 0o077 == 0 and store.size() == entries()[0].stat().st_size
    store.root().rename(tmp_path / "dsa_compile")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for mode, count in ((0o700, 1), (0o777, 2)):
        (store.root() / "graphs").chmod(mode)
        restart()
        agrees(compiled(), Norm())
        assert len(traces) == count
    assert "another user can write" in caplog.text


def test_readers_see_whole_entries_while_eight_ranks_write():
    contents, seen = [bytes([rank]) * 300_000 for rank in range(8)], []

    def rank(content):
        for _ in range(10):
            store.write("key", "variant", content)
            seen.append(list(store.read("key")))

    threads = [threading.Thread(target=rank, args=(content,)) for content in contents]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(seen) == 80 and all(len(found) == 1 and found[0] in contents for found in seen)
    assert [file.name for file in store.root().rglob("*")] == ["graphs", "key", "variant.bin"]


def test_a_stand_in_compiles_for_the_model_that_is_loading(traces, monkeypatch, device):
    monkeypatch.setattr(runner, "builds_kernels", lambda *_: True)
    source = Source("test", PRESETS["tiny"], None)
    plan, prompts = source.plan(layers=2), [[1, 2]]
    options = {"disable": ["concat_gemms"]}  # at these sizes it leaves a `cat` to Inductor, which is slow to compile
    keywords = {"max_new_tokens": 1, "kv_cache": "fp8", "options": options}
    settings = Settings(**dsa_compile.generate.__kwdefaults__ | keywords)
    steps = preload.for_prompts(prompts, settings)
    model = preload.load_and_compile(plan, lambda watch: source.load(plan, device, watch), device, steps, options)
    count = len(traces)
    restart()
    ours = dsa_compile.generate(model, prompts, **keywords)
    eager = dsa_compile.generate(model, prompts, max_new_tokens=1, kv_cache="fp8", backend="eager")
    assert len(traces) == count >= 3
    torch.testing.assert_close(ours.logprobs, eager.logprobs, rtol=0, atol=0.1)


def test_a_required_pass_is_looked_for_once(monkeypatch):
    model, calls, explain = dsa_compile.load_model("tiny", layers=1), [], runner.explain_layers
    monkeypatch.setattr(runner, "explain_layers", lambda *args: calls.append(args) or explain(*args))
    for _ in range(2):
        dsa_compile.Runner(model, dsa_compile.allocate_caches(model, 2), options={"require": ["indexer"]})
    assert len(calls) == 1


PROCESS = """
import torch
from dsa_compile.model.feed_forward import MLP
from dsa_compile.serving.runner import _mark_arguments, compiled
mlp, x = MLP(8, 16), torch.randn({rows}, 8)
for weight in mlp.parameters():
    weight.normal_()
with torch.no_grad():
    result = compiled(MLP.forward, "dsa", None, _mark_arguments)(mlp, x)
    torch.testing.assert_close(result, mlp(x), rtol=1e-3, atol=1e-3)
print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""


def test_another_process_runs_inductors_code_and_packs_its_own_weights():
    def graphs(rows):
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONHASHSEED": str(rows)}
        return int(subprocess.check_output([sys.executable, "-c", PROCESS.format(rows=rows)], env=env))

    assert [graphs(3), graphs(5)] == [1, 0]
