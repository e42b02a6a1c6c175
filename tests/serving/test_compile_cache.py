"""A warm start runs no pass, and whatever changes the graph misses the cache."""

import argparse
import os
import pickle
import subprocess
import sys
import threading
import types
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dsa_compile
from dsa_compile import extend
from dsa_compile.backends.targets import default_device
from dsa_compile.compiler import backend, emit, guards, pipeline
from dsa_compile.compiler.cache import cache_key, cached_backend, store
from dsa_compile.compiler.without_inductor import KernelSequence
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.serving import preload, runner
from dsa_compile.serving.compiled import compiled as compile_block
from dsa_compile.serving.compiled import mark_arguments
from dsa_compile.serving.settings import Settings
from tests.helpers import only_triton

DEVICE, GAIN = default_device(), {"value": 1.0}
KNOBS = types.ModuleType("knobs")


def squared(x):
    return x.square()


class Norm(nn.Module):
    """On the GPU's table it is one kernel, so it compiles in a moment."""

    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.linspace(1, 2, 128, device=DEVICE), requires_grad=False), 0.5
        self.weight.gain, self.args, self.switches = 1.0, argparse.Namespace(gain=1.0), {"a"}
        self.owner = nn.Identity()
        self.owner.gain, self.parent = 1.0, weakref.ref(self.owner)

    def gain(self):
        own = self.args.gain * self.parent().gain * self.weight.gain * (1 + ("b" in self.switches))
        return own * GAIN["value"] * getattr(KNOBS, "gain", 1.0) * float(os.environ.get("TEST_GAIN", "1"))

    def scale(self, x):
        return torch.rsqrt(squared(x).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return F.silu(x * self.scale(x) * self.weight) * self.gain()


def call(module, x):
    return module(x)


@pytest.fixture
def compiles(monkeypatch, device):
    """Has a CPU compile for Hopper, and lists the graphs that reach the passes."""
    if device.type == "cpu":
        for module in (backend, pipeline):
            monkeypatch.setattr(module, "target_of", lambda device: "sm90")
    found, compile_graph = [], cached_backend.compile_graph

    def counted(graph, *args, **kwargs):
        found.append(graph)
        return compile_graph(graph, *args, **kwargs)

    monkeypatch.setattr(cached_backend, "compile_graph", counted)
    with only_triton():
        yield found


def restart():
    """Forget all that a process holds."""
    torch._dynamo.reset()
    emit._CALLS.clear()


def compiled(function=call, **options):
    return compile_block(function, "dsa", options, mark_arguments)


def agrees(function, module, rows=3):
    x = torch.randn(rows, 128, device=DEVICE).to(module.weight.dtype)
    torch.testing.assert_close(function(module, x), module(x), rtol=2e-2, atol=2e-2 if x.itemsize == 2 else 1e-4)


def entries():
    return sorted(store.root().glob("graphs/*.bin"))


def test_a_warm_start_compiles_only_a_new_range_of_sizes(compiles):
    agrees(compiled(), Norm())
    restart()
    function = compiled()
    agrees(function, Norm(), rows=7)
    assert len(compiles) == 1
    agrees(function, Norm(), rows=1)
    assert len(compiles) == len(entries()) == 2


def test_a_cached_graph_keeps_to_the_sizes_that_the_passes_chose_it_for(compiles, monkeypatch):
    def for_small_steps(graph, examples, *args, **kwargs):
        (rows,) = [size for size in examples if isinstance(size, torch.SymInt)]
        answer = "small" if rows <= 8 else "large"
        compiles.append(graph)
        return backend.Compiled(KernelSequence([], (answer,)))

    monkeypatch.setattr(cached_backend, "compile_graph", for_small_steps)
    for sizes in ((3, 20, 8), (20, 5, 9), (8, 9, 2)):
        restart()
        function = compiled(lambda x: x + 1)
        assert [function(torch.ones(n, 4)) for n in sizes] == ["small" if n <= 8 else "large" for n in sizes]
    assert len(compiles) == len(entries()) == 2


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
    "a function": lambda module, patch: patch.setitem(globals(), "squared", lambda x: (x * 4).square()),
    "a function's code": lambda module, patch: patch.setattr(
        squared, "__code__", (lambda x: (x * 9).square()).__code__
    ),
    "a global's item": lambda module, patch: patch.setitem(GAIN, "value", 3.0),
    "a function of torch's": lambda module, patch: patch.setattr(F, "silu", lambda x: x.sigmoid()),
    "a hook": _with_hook,
    "the class's forward": lambda module, patch: patch.setattr(Norm, "forward", lambda self, x: x * self.scale(x)),
    "a namespace": lambda module, patch: setattr(module.args, "gain", 3.0),
    "a set": lambda module, patch: (module.switches.pop(), module.switches.add("b")),
    "a weak reference's object": lambda module, patch: setattr(module.owner, "gain", 3.0),
    "a number on a weight": lambda module, patch: setattr(module.weight, "gain", 3.0),
    "a new name in a module": lambda module, patch: patch.setattr(KNOBS, "gain", 3.0, raising=False),
    "the environment": lambda module, patch: patch.setenv("TEST_GAIN", "3"),
    "the class": _other_class,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_followed_in_this_process_and_in_the_next(compiles, monkeypatch, edit):
    function, module = compiled(), Norm()
    agrees(function, module)
    with monkeypatch.context() as patch:
        EDITS[edit](module, patch)
        agrees(function, module)
        restart()
        agrees(compiled(), module)
    restart()
    agrees(compiled(), Norm())
    assert len(compiles) == len(entries()) == 2


def test_what_the_trace_never_reads_costs_nothing(compiles):
    module = Norm()
    module.mask, module.chain = torch.eye(3).to_sparse(), None
    for _ in range(2000):
        module.chain = types.SimpleNamespace(earlier=module.chain)
    agrees(compiled(), module)
    restart()
    agrees(compiled(), Norm())
    assert len(compiles) == 1


def test_edits_go_on_past_dynamos_limit_of_variants(compiles, monkeypatch):
    monkeypatch.setattr(guards, "VARIANTS", 2)
    function, module = compiled(), Norm()
    with torch._dynamo.config.patch(recompile_limit=2):
        for module.eps in (1.0, 2.0, 3.0, 1.0):
            agrees(function, module)
    assert len(compiles) == 3


CHANGES = {
    "our source": lambda patch: patch.setattr(cache_key, "OUR_SOURCE", "edited"),
    "a library": lambda patch: patch.setattr(cache_key, "_libraries", lambda providers: ["newer"]),
    "the target": lambda patch: patch.setattr("dsa_compile.backends.targets.target_of", lambda device: "sm80"),
    "an option": lambda patch: {"disable": ["overlap"]},
    "a table of the user's": lambda patch: {"extensions": [extend.Target("mine", "sm90", {"moe": ["triton"]})]},
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_surroundings_miss(compiles, monkeypatch, change):
    for _ in range(2):
        agrees(compiled(), Norm())
        restart()
    assert len(compiles) == 1
    agrees(compiled(**CHANGES[change](monkeypatch) or {}), Norm())
    assert len(compiles) == 2


def test_another_config_of_inductors_misses(compiles):
    for emulates in (False, True):
        restart()
        with torch._inductor.config.patch(emulate_precision_casts=emulates):
            agrees(compiled(), Norm())
    assert len(compiles) == 2


def test_a_pass_of_the_users_runs_in_every_process(compiles):
    ran = []
    for _ in range(2):
        restart()
        agrees(compiled(extensions=[extend.Pass("mine", lambda graph: ran.append(graph) or 0)]), Norm())
    assert len(ran) == 2 and entries() == []


def test_a_graph_whose_compile_warned_is_not_kept(compiles, monkeypatch):
    compile_graph = cached_backend.compile_graph
    setback = ["the triton kernel for moe failed its self-check"]
    monkeypatch.setattr(
        cached_backend, "compile_graph", lambda *a, **k: compile_graph(*a, **k)._replace(setbacks=setback)
    )
    agrees(compiled(), Norm())
    assert entries() == []


def test_side_effects_and_outside_tensors_work_with_a_cached_graph(compiles):
    module, seen, outside = Norm(), argparse.Namespace(result=None), torch.randn(3, 128, device=DEVICE)
    module.register_forward_hook(lambda module, args, result: setattr(seen, "result", result))
    counts = []
    for _ in range(2):
        restart()
        function, reading = compiled(), compiled(lambda module: module(outside))
        for _ in range(2):
            assert function(module, torch.randn(3, 128, device=DEVICE)) is seen.result
            outside.normal_()
            torch.testing.assert_close(reading(Norm()), Norm()(outside))
        counts.append(len(compiles))
    assert counts[0] == counts[1]


def test_a_function_that_dynamo_does_not_look_into_is_not_kept(compiles):
    for eps in (1.0, 9.0):
        restart()
        norm = torch.compiler.allow_in_graph(lambda x, eps=eps: F.rms_norm(x, (128,), eps=eps))
        x = torch.randn(3, 128, device=DEVICE)
        torch.testing.assert_close(compiled(lambda x, norm=norm: norm(x))(x), norm(x))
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
    [lambda data: data[:-9], lambda data: data[:-1] + b"?", lambda data: data.replace(b"format 2", b"format 1")],
)
def test_a_damaged_entry_is_rebuilt(compiles, damage):
    agrees(compiled(), Norm())
    (file,) = entries()
    file.write_bytes(damage(file.read_bytes()))
    for _ in range(2):
        restart()
        agrees(compiled(), Norm())
    assert len(compiles) == 2 and entries() == [file]


def test_a_whole_entry_that_does_not_load_is_rebuilt(compiles):
    agrees(compiled(), Norm())
    key, variant = entries()[0].stem.split("-")
    store.write(key, variant, pickle.dumps(cached_backend.Entry("True", b"no graph")))
    for _ in range(2):
        restart()
        agrees(compiled(), Norm())
    assert len(compiles) == 2


def test_the_entries_used_longest_ago_make_room_and_those_of_an_older_format_too(monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 3500)
    store.write("a", "variant", bytes(1000))
    older = store.root() / "graphs" / "a" / "variant.bin"
    older.parent.mkdir()
    older.write_bytes(b"dsa_compile graph, format 1\n" + bytes(1000))
    store.write("b", "variant", bytes(1000))
    for age, file in enumerate([*entries(), older]):
        os.utime(file, (100 + age, 100 + age))
    assert list(store.read("a")) == [bytes(1000)]
    store.write("c", "variant", bytes(1000))
    assert [file.name[0] for file in entries()] == ["a", "c"] and older.exists()
    store.write("d", "variant", bytes(1000))
    assert [file.name[0] for file in entries()] == ["a", "c", "d"] and store.size() <= 3500


def test_the_folder_is_private_and_can_be_moved(compiles, monkeypatch, tmp_path, caplog):
    agrees(compiled(), Norm())
    assert (store.root() / "graphs").stat().st_mode & 0o077 == 0 and store.size() >= entries()[0].stat().st_size
    store.root().rename(tmp_path / "dsa_compile")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for mode, count in ((0o700, 1), (0o777, 2)):
        (store.root() / "graphs").chmod(mode)
        restart()
        agrees(compiled(), Norm())
        assert len(compiles) == count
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
    assert [file.name for file in store.root().rglob("*")] == ["graphs", "key-variant.bin"]


def test_a_stand_in_compiles_for_the_model_that_is_loading(compiles, monkeypatch, device):
    monkeypatch.setattr(runner, "builds_kernels", lambda *_: True)
    source = Source("test", PRESETS["tiny"], None)
    plan, prompts = source.plan(layers=2), [[1, 2]]
    options = {"disable": ["concat_gemms"]}  # at these sizes it leaves a `cat` to Inductor, which is slow to compile
    keywords = {"max_new_tokens": 1, "kv_cache": "fp8", "options": options}
    settings = Settings(**dsa_compile.generate.__kwdefaults__ | keywords)
    steps = preload.for_prompts(prompts, settings)
    model = preload.load_and_compile(plan, lambda watch: source.load(plan, device, watch), device, steps, options)
    count = len(compiles)
    restart()
    ours = dsa_compile.generate(model, prompts, **keywords)
    eager = dsa_compile.generate(model, prompts, max_new_tokens=1, kv_cache="fp8", backend="eager")
    assert len(compiles) == count >= 3
    torch.testing.assert_close(ours.logprobs, eager.logprobs, rtol=0, atol=0.1)


PROCESS = """
import torch
from dsa_compile.model.layers import MLP
from dsa_compile.serving.compiled import compiled, mark_arguments
mlp, x = MLP(8, 16), torch.randn({rows}, 8)
for weight in mlp.parameters():
    weight.normal_()
with torch.no_grad():
    result = compiled(MLP.forward, "dsa", None, mark_arguments)(mlp, x)
    torch.testing.assert_close(result, mlp(x), rtol=1e-3, atol=1e-3)
print(torch._dynamo.utils.counters["aot_autograd"]["total"])
"""


def test_another_process_runs_inductors_code_and_packs_its_own_weights():
    def graphs(rows):
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONHASHSEED": str(rows)}
        return int(subprocess.check_output([sys.executable, "-c", PROCESS.format(rows=rows)], env=env))

    assert [graphs(3), graphs(5)] == [1, 0]
