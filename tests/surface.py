"""What users' code and scripts can depend on, as data. `python -m tests.surface` prints it, to record a release."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch
import typer
from tokenizers import Tokenizer, models

import dsa_compile
from dsa_compile.backends.registry import TABLE
from dsa_compile.benchmarks import blocks, run, suites, timing, whole_model
from dsa_compile.cli import doctor
from dsa_compile.cli.main import Suite, app
from dsa_compile.compiler.options import Options
from dsa_compile.compiler.verify.verify import Verification
from dsa_compile.formats.weights import FORMATS
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.serving.generate import Generation
from tests import checkpoints


def _call(function):
    """A call that worked goes on working if it `offers` all that it did, and `requires` no more."""
    offers, requires = [], []
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        kind, default = parameter.kind, parameter.default
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            offers.append(kind.description)
            continue
        if name.startswith("_") or name == "self":
            continue
        if kind != parameter.KEYWORD_ONLY:
            offers.append(f"{position}: {name}")
        if default is parameter.empty:
            requires.append(name)
        if kind != parameter.POSITIONAL_ONLY:
            offers.append(f"{name}=")
        if isinstance(default, str | int | float | tuple | None):
            offers.append(f"{name}={default!r}")
    return {"offers": offers, "requires": requires}


def _python():
    modules = map(importlib.import_module, ("dsa_compile", "dsa_compile.extend", "dsa_compile.testing"))
    public = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    for name, value in (public | {"generate()": Generation, "verify()": Verification}).items():
        yield name, _call(value) if name in public and callable(value) and value is not dsa_compile.DsaError else {}
        if inspect.isclass(value):
            members = sorted(key for key in {*vars(value), *inspect.get_annotations(value)} if key[0] != "_")
            for key in members:
                yield f"{name}.{key}", _call(member) if inspect.isfunction(member := getattr(value, key, None)) else {}


def _commands():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        offers = []
        for parameter in command.params:
            flags = ["a flag"] * getattr(parameter, "is_flag", False) + ["repeats"] * parameter.multiple
            facts = [f"defaults to {parameter.default!r}", *flags]
            offers += [f"{option} {fact}" for option in parameter.opts for fact in facts]
        yield (
            f"dsa-compile {name}".strip(),
            {"offers": offers, "requires": [p.name for p in command.params if p.required]},
        )


def _paths(value, path=""):
    """Every key's path. Keys that are names of ops, libraries or token counts stand for their kind."""
    if isinstance(value, list):
        return {found for item in value for found in _paths(item, f"{path}[]")}
    if not isinstance(value, dict) or path in (".libraries", ".kernels"):
        return {path}
    return {path}.union(*(_paths(item, f"{path}.{key}") for key, item in value.items()))


@contextlib.contextmanager
def _as_on_a_gpu():
    """`bench` and `doctor --verify` make their own rows, but nothing is compiled, timed or judged."""
    cuda = dict.fromkeys(("reset_peak_memory_stats", "max_memory_allocated", "memory_allocated"), lambda *_: 0)
    times = dict.fromkeys(("microseconds", "launch_count", "bandwidth"), lambda *_, **__: 1)
    eager, hopper = (lambda function, *_: function), doctor.Chooser.of("sm90")
    with (
        mock.patch.multiple(torch.cuda, mem_get_info=lambda *_: (1 << 60, 0), **cuda),
        mock.patch.multiple(timing, launches=lambda *_: [timing.Launch("kernel", 1.0)], **times),
        mock.patch.object(run, "torch", **{"cuda.get_device_name.return_value": "GPU"}),
        mock.patch.multiple(suites, compiled=eager, missing=lambda _: "absent", row_error=lambda *_: 0.0),
        mock.patch.object(whole_model, "compiled", eager),
        mock.patch.object(blocks, "attention_errors", return_value=(0.0, 1.0)),
        mock.patch.multiple(doctor, Chooser=mock.Mock(of=lambda _: hopper), fault=lambda *_: None, TOKENS=(1,)),
    ):
        yield


def _json():
    with tempfile.TemporaryDirectory() as name:
        checkpoints.write("deepseek", Path(name))
        Tokenizer(models.WordLevel({"a": 0}, "a")).save(f"{name}/tokenizer.json")
        quick = "--prompt a --max-new-tokens 2 --backend eager --layers 1"
        for line in (
            f"generate FOLDER {quick}",
            f"generate tiny {quick} --mtp 1",
            "explain tiny --layers 1 --target sm90 --quantize fp8_block",
            "doctor tiny",
            "doctor tiny --verify",
            *(f"bench {suite} --model tiny --batch 2 --context 64 --layers 1 --profile" for suite in Suite),
        ):
            needs_a_gpu = line.startswith("bench") or "--verify" in line
            flags = ["--json", *["--disable", "split_k"] * line.startswith("explain")]  # so that a site is declined
            with (
                contextlib.redirect_stdout(io.StringIO()) as out,
                (_as_on_a_gpu if needs_a_gpu else contextlib.nullcontext)(),
                # So that `explain` notes that sm90 is another machine, also on one.
                mock.patch("dsa_compile.compiler.pipeline.default_device", return_value=torch.device("cpu")),
            ):
                app([name if word == "FOLDER" else word for word in line.split()] + flags, standalone_mode=False)
            yield f"dsa-compile {line} --json", {"offers": sorted(_paths(json.loads(out.getvalue())) - {""})}


def surface():
    names = {
        "options": [f.name for f in dataclasses.fields(Options)],
        "benchmarks": list(Suite),
        "presets": list(PRESETS),
        "weight formats": list(FORMATS),
        "targets": list(dsa_compile.TARGETS),
    }
    return dict([*_python(), *_commands(), *_json(), *((key, {"offers": found}) for key, found in names.items())])


def option_values():
    """Options that name a pass or a kernel."""
    kernels = {(op, entry.partition("@")[0]) for row in TABLE.values() for op, chain in row.items() for entry in chain}
    return [{"require": [name]} for name in Options().passes] + [{"kernels": {op: p}} for op, p in sorted(kernels)]


if __name__ == "__main__":
    entries = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in surface().items())
    values = ",\n".join(map(json.dumps, option_values()))
    print(f'{{"version": 1,\n"surface": {{\n{entries}\n}},\n"option values": [\n{values}\n]}}')
