"""The command line. Heavy imports wait until a command runs, so that `--help` is quick."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from .. import __version__
from ..formats.errors import DsaError
from .terminal import as_one_line, printable

app = typer.Typer(
    help="Compile and run DeepSeek-V3.2, GLM-5.x or a model of your own from plain PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

PRESETS = (
    "tiny, deepseek-v3.2, glm-5, glm-5.2, glm-5.3, deepseek-v3, kimi-k2, hy4, moonlight, kimi-k2.5, deepseek-v4-flash, "
    "deepseek-v4-pro, tiny-v4, deepseek-v4.1-flash, tiny-v4.1, glm-5.3-flash, tiny-glm-flash"
)
Model = Annotated[str, Argument(help=f"A checkpoint folder, a hub name, or a preset: {PRESETS}.")]
ModelClass = Annotated[str | None, Option(help="Your own model, as FILE.py:Class or module:Class.")]
RandomWeights = Annotated[bool, Option("--random-weights", help="Use seeded random weights, and no weight files.")]
Weights = Annotated[str | None, Option(help="Random weights' format: bf16, fp8_block, mxfp8, mxfp4, nvfp4 or int4.")]
Layers = Annotated[int | None, Option(help="Keep only the first N layers.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. Default: the checkpoint's.")]
KvCache = Annotated[str, Option(help="auto or fp8. Add +fp4_keys for the indexer's keys in MXFP4.")]
PageSize = Annotated[int, Option(help="Tokens in a cache page.")]
Quantize = Annotated[str | None, Option(help="Quantize unquantized linears at load: fp8_block or mxfp4.")]
Disable = Annotated[list[str] | None, Option(help="A pass to skip. May repeat.")]
Invariant = Annotated[bool, Option("--batch-invariant", help="The same bits for a token, whatever shares its step.")]
Parallel = Annotated[str, Option(help="How ranks share the model: tensor, expert or data.")]
Json = Annotated[bool, Option("--json", help="Print JSON and nothing else.")]


@contextlib.contextmanager
def _stdout_kept_clean() -> Iterator[Console]:
    """Whatever a library prints goes to stderr, as our progress does."""
    with contextlib.redirect_stdout(sys.stderr):
        yield Console(stderr=True)


def _open(model: str, weights: str | None, quantize: str | None, model_class: str | None, random: bool) -> Any:
    from ..model.checkpoints.load_model import Source
    from ..model.registry import PRESETS

    weights = weights or ("bf16" if quantize and model in PRESETS else None)
    return Source.open(model, weights, model_class=model_class, random=random)


def _options(**given: Any) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value}


def _show_version(asked: bool) -> None:
    if asked:
        print(f"dsa-compile {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    warnings.formatwarning = as_one_line


@app.command()
def generate(
    model: Model,
    prompt: Annotated[list[str] | None, Option(help="Text to continue. May repeat.")] = None,
    prompt_ids: Annotated[list[str] | None, Option(help="Token ids such as 1,2,3. May repeat.")] = None,
    prompt_file: Annotated[list[Path] | None, Option(help="A prompt a line, or JSON lines. May repeat.")] = None,
    chat: Annotated[bool, Option("--chat", help="Put each text into the checkpoint's chat template.")] = False,
    max_new_tokens: Annotated[int, Option(help="The most tokens to add to each prompt.")] = 32,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end-of-sequence token.")] = False,
    stop: Annotated[list[str] | None, Option(help="End a completion at this text. May repeat.")] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(help="Sample from the fewest tokens that hold this probability.")] = 1.0,
    top_k: Annotated[int, Option(help="Sample from this many tokens. 0 is all.")] = 0,
    seed: Annotated[
        int | None, Option(help="Makes each prompt's sample repeat, whatever else is in the batch.")
    ] = None,
    prompt_logprobs: Annotated[bool, Option("--prompt-logprobs", help="Also score the prompts' tokens.")] = False,
    mtp: Annotated[int, Option(help="Draft this many tokens a step with the multi-token prediction layer.")] = 0,
    backend: Annotated[str, Option(help="dsa, inductor or eager.")] = "dsa",
    dtype: Dtype = None,
    kv_cache: KvCache = "auto",
    page_size: PageSize = 64,
    model_class: ModelClass = None,
    random_weights: RandomWeights = False,
    weights: Weights = None,
    layers: Layers = None,
    quantize: Quantize = None,
    disable: Disable = None,
    batch_invariant: Invariant = False,
    tp: Annotated[int | None, Option(help="Run on this many ranks, one a GPU. Default: 1, or torchrun's.")] = None,
    parallel: Parallel = "tensor",
    explain: Annotated[bool, Option("--explain", help="First print what each pass does to a decode step.")] = False,
    as_json: Json = False,
) -> None:
    """Continue prompts."""
    stream = sys.stdout.isatty() and not as_json
    with _stdout_kept_clean():
        from ..serving.settings import Settings
        from .generate import GenerateCommand
        from .prompts import Prompt, parse_ids, read_prompts

        settings = Settings(
            max_new_tokens=max_new_tokens,
            ignore_eos=ignore_eos,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
            prompt_logprobs=prompt_logprobs,
            mtp=mtp,
            backend=backend,
            options=_options(quantize=quantize, disable=disable, batch_invariant=batch_invariant),
            kv_cache=kv_cache,
            page_size=page_size,
        )
        prompts = [Prompt(f"prompt {number}", "prompt", text) for number, text in enumerate(prompt or (), 1)]
        prompts += [Prompt("--prompt-ids", "prompt_ids", parse_ids(text)) for text in prompt_ids or ()]
        prompts += [line for path in prompt_file or () for line in read_prompts(path)]
        source = _open(model, weights, quantize, model_class, random_weights)
        job = GenerateCommand(source, dtype, layers, parallel, explain, settings, stop or (), stream)
        result = job.run(prompts, chat, tp)
    if result is None:
        return
    if as_json:
        print(json.dumps(result, allow_nan=False))
        return
    for line in () if stream else result.get("text") or (",".join(map(str, tokens)) for tokens in result["tokens"]):
        print(line)
    for number, scores in enumerate(result.get("prompt_logprobs", ()), 1):
        print(f"prompt {number}: log-probability {sum(scores):.4f} over {len(scores)} tokens")
    if result.get("acceptance_rate") is not None:
        print(f"acceptance rate: {result['acceptance_rate']:.1%}")


@app.command()
def explain(
    model: Model,
    target: Annotated[
        str | None, Option(help="A target or a card: sm90, h100, b200, mi300x. Default: this machine.")
    ] = None,
    tokens: Annotated[int, Option(min=1, help="Tokens in the step: kernels differ between decode and prefill.")] = 1,
    dtype: Dtype = None,
    kv_cache: KvCache = "auto",
    page_size: PageSize = 64,
    model_class: ModelClass = None,
    random_weights: RandomWeights = False,
    weights: Weights = None,
    layers: Layers = None,
    quantize: Quantize = None,
    disable: Disable = None,
    batch_invariant: Invariant = False,
    tp: Annotated[int, Option(min=1, help="Explain the first of this many ranks.")] = 1,
    parallel: Parallel = "tensor",
    mtp: Annotated[bool, Option("--mtp", help="Explain the drafter too.")] = False,
    detail: Annotated[bool, Option("--detail", help="List every site, weight and kernel after the summary.")] = False,
    html: Annotated[Path | None, Option(help="Also write a page that steps through the passes.")] = None,
    dump_dir: Annotated[Path | None, Option(help="Write each pass's graph and diff here.")] = None,
    as_json: Json = False,
) -> None:
    """Show what each pass does and which kernels run. No weights are loaded."""
    with _stdout_kept_clean():
        from ..backends.cards import target_named
        from ..backends.targets import default_device, target_of
        from ..model.ranks import Ranks
        from ..model.sharding import shard
        from ..serving.explain import explain_layers
        from .generate import parse_dtype

        if html and (html.is_dir() or not html.parent.is_dir()):
            raise DsaError(f"--html needs a file in an existing folder, got {html}")
        target = target_named(target) if target else target_of(default_device())
        options = _options(
            target=target, quantize=quantize, disable=disable, dump_dir=dump_dir, batch_invariant=batch_invariant
        )
        source = _open(model, weights, quantize, model_class, random_weights)
        source = source if source.has_weight_files else source.with_random_weights()
        plan = shard(source.plan(parse_dtype(dtype), layers, mtp), parallel, Ranks(0, tp))
        report = explain_layers(plan, options, tokens, kv_cache, page_size, whole_step=True)
    if html:
        html.write_text(report.to_html(), encoding="utf-8")
    print(json.dumps(report.to_dict()) if as_json else report if detail else report.summary())


@app.command()
def check(
    model: Model,
    text_file: Annotated[
        Path | None, Option(help="A text of yours, longer than the top-k. Default: random tokens.")
    ] = None,
    text: Annotated[str | None, Option(help="The text itself.")] = None,
    prompt_ids: Annotated[str | None, Option(help="The text as token ids, such as 1,2,3.")] = None,
    tokens: Annotated[int | None, Option(help="The most tokens to run. Default: 1.5 times the top-k, or 512.")] = None,
    model_class: ModelClass = None,
    dtype: Dtype = None,
    kv_cache: KvCache = "auto",
    page_size: PageSize = 64,
    weights: Weights = None,
    layers: Layers = None,
    quantize: Quantize = None,
    disable: Disable = None,
    html: Annotated[Path | None, Option(help="Also write a page with the plots.")] = None,
    as_json: Json = False,
) -> None:
    """Hold the compiled model to the plain one, a layer at a time. The exit status is 1 if they part."""
    with _stdout_kept_clean() as notes:
        from .check import run, write_page
        from .generate import parse_dtype

        if html and (html.is_dir() or not html.parent.is_dir()):
            raise DsaError(f"--html needs a file in an existing folder, got {html}")
        report, words = run(
            _open(model, weights, quantize, model_class, random=False),
            text,
            text_file,
            prompt_ids,
            notes,
            dtype=parse_dtype(dtype),
            layers=layers,
            max_tokens=tokens,
            kv_cache=kv_cache,
            page_size=page_size,
            options=_options(quantize=quantize, disable=disable),
        )
    print(json.dumps(report.to_dict(), allow_nan=False) if as_json else printable(str(report)))
    if html:
        write_page(html, report, words)
    if not report.ok:
        raise typer.Exit(1)


class Suite(StrEnum):
    attention = "attention"
    moe = "moe"
    prefill = "prefill"
    model = "model"
    layer = "layer"
    layer_prefill = "layer-prefill"


@app.command()
def bench(
    suite: Suite,
    model: Annotated[str | None, Option(help="A preset. Default: every row of the suite.")] = None,
    tp: Annotated[int | None, Option(min=1, help="Time one rank's share of the heads, or of each expert.")] = None,
    batch: Annotated[int | None, Option(min=1, help="Tokens in the step.")] = None,
    context: Annotated[int | None, Option(min=1, help="Tokens in each request's cache.")] = None,
    weights: Annotated[str | None, Option(help="bf16, fp8_block, mxfp4, nvfp4 or int4; not for attention.")] = None,
    layers: Annotated[int, Option(min=1, help="For model and layer: how many of the first layers.")] = 5,
    baselines: Annotated[str, Option(help="Which to time, or none.")] = "no_vendor,vendor_chain,inductor,eager",
    profile: Annotated[bool, Option("--profile", help="Also list each kernel's time.")] = False,
    chart: Annotated[Path | None, Option(help="Also draw a chart to this .png or .svg file.")] = None,
    as_json: Json = False,
) -> None:
    """Time compiled blocks beside their baselines, on a GPU."""
    with _stdout_kept_clean() as notes:
        from importlib.util import find_spec

        from ..benchmarks import display, run

        if chart and not (find_spec("matplotlib") and chart.parent.is_dir() and chart.suffix in (".png", ".svg")):
            raise DsaError(f"--chart needs matplotlib and a .png or .svg file in an existing folder, got {chart}")
        cases, rows = run.cases(suite, model, tp, batch, context), []
        for row in run.run(suite, cases, [b for b in baselines.split(",") if b != "none"], weights, layers, profile):
            rows.append(row)
            notes.print(f"{display.label(row)}: {row['us']:.1f} us", highlight=False)
    title = f"{suite} on {rows[0]['device']}"
    if as_json:
        print(json.dumps(rows))
    else:
        Console().print(*(display.profile_table(row) for row in rows if profile), display.table(rows, title))
    if chart:
        display.chart(rows, title, chart)


@app.command()
def doctor(
    model: Annotated[str, Argument(help="The model whose sizes to use.")] = "deepseek-v3.2",
    verify: Annotated[bool, Option("--verify", help="Run every available kernel against its reference.")] = False,
    weights: Weights = None,
    as_json: Json = False,
) -> None:
    """Show this machine's target, libraries and kernels."""
    with _stdout_kept_clean():
        from .doctor import TOKENS, examine

        source = _open(model, weights, None, None, False)
        format = source.checkpoint.scheme.default if source.checkpoint else source.preset_format
        found = examine(source.config, "plain" if format == "bf16" else format, verify)
    faults = [check for check in found.get("checks", ()) if check["fault"]]
    if as_json:
        print(json.dumps(found))
    else:
        print(f"target: {found['target']} ({found['device']})")
        print(*(f"{name}: {version}" for name, version in found["libraries"].items()), sep="\n")
        print(f"cache: {printable(found['cache']['path'])} ({found['cache']['bytes'] / 1e6:.1f} MB)")
        table = Table("op", *(f"{n} token{'s' * (n > 1)}" for n in TOKENS))
        for op, providers in found["kernels"].items():
            table.add_row(op, *providers.values())
        Console().print(table)
        for check in faults:
            print("{provider} fails {op} ({case}, {tokens} tokens): {fault}".format(**check))
        if verify:
            print(f"{len(found['checks']) - len(faults)} of {len(found['checks'])} kernel checks passed")
    if faults:
        raise typer.Exit(1)


def main() -> None:
    try:
        app(prog_name="dsa-compile")
    except DsaError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
