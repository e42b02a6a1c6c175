"""Run a text through the plain model, the compiled one, and the plain one with rounding's noise, layer by layer."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...backends.targets import default_device, target_of
from ...compiler.options import Options
from ...formats.errors import DsaError
from ...model import protocol
from ...model.caches import declared, is_drafters
from ...model.checkpoints.convert import FLOATS
from ...model.checkpoints.load_model import Source, checked_device
from ...model.checkpoints.model_class import ModelClass
from ...model.picks import IndexPicks, picks_of
from ..blocks import find_blocks
from ..caches import PAGE_SIZE, cache_bytes
from ..compiled import check_backend
from ..paging import Paging
from ..settings import checked_prompts
from .blocks import BlockComparer
from .diagnosis import changed_weights, diagnose
from .layers import LayerByLayer
from .measures import Predictions, prediction_measures
from .pausing import CALL_IT, Pause, PausedRun
from .report import BlockResult, CheckReport, Fault
from .rounding import Rounding
from .steps import CheckedSteps, runs_of

USUAL_TOKENS, FEWEST_TOKENS, MOST_TOKENS = 512, 16, 1 << 17
SCORED_ROWS = 256  # of logits at a time
Listener = Callable[[BlockResult, int], None]  # is given each block's result, and the number of blocks


def _top_k(model: nn.Module) -> int:
    """The longest context of which some layer's top-k still keeps every token."""
    marked = [point.k * point.ratio for point in picks_of(model).values() if isinstance(point, IndexPicks)]
    return max([Paging(model, PAGE_SIZE, 1, 0).least_context, *marked])


def _check_served(model: protocol.Model, plain: protocol.Model) -> None:
    protocol.check(model)
    if protocol.ranks_of(model).size * protocol.peers_of(model).size > 1:
        raise DsaError("a check runs on one device, so it takes a whole model and not a rank's share")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise DsaError("the model to check must have its weights loaded")
    own, wanted = ({name for name, _ in m.named_modules() if not is_drafters(name)} for m in (model, plain))
    if own != wanted:
        raise DsaError(f"the model is not the checkpoint's: only one of them has {min(own ^ wanted)}")


class CheckpointCheck:
    """One check. All that can be wrong with its settings or its text is refused before a weight is read."""

    def __init__(
        self,
        source: Source,
        device: torch.device,
        *,
        model: nn.Module | None = None,
        dtype: torch.dtype | None = None,
        layers: int | None = None,
        max_tokens: int | None = None,
        kv_cache: str = "auto",
        page_size: int = PAGE_SIZE,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        check_backend("dsa", options)
        if dtype not in (None, *FLOATS):
            raise DsaError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, got {dtype!r}")
        self.source, self.device, self.options = source, device, dict(options or {})
        self.caching: dict[str, Any] = {"kv_cache": kv_cache, "page_size": page_size}
        self.plain = source.plan(dtype, layers)
        protocol.check(self.plain)
        cache_bytes(self.plain, 1, target_of(device), kv_cache, page_size)  # it refuses a bad type or size
        self.is_live = model is not None
        self.served = source.plan(dtype, layers) if model is None else model
        if self.is_live:
            _check_served(self.served, self.plain)

        self.top_k = _top_k(self.plain)
        self.fewest_tokens = max(FEWEST_TOKENS, self.top_k + max(8, self.top_k // 16))
        limit = min(MOST_TOKENS, getattr(source.config, "max_position_embeddings", None) or MOST_TOKENS)
        if max_tokens is not None and not (isinstance(max_tokens, int) and self.fewest_tokens <= max_tokens <= limit):
            why = f", to pass the top-k of {self.top_k}" * bool(self.top_k)
            raise DsaError(f"the number of tokens must be from {self.fewest_tokens} to {limit}{why}; got {max_tokens}")
        self.most_tokens = max_tokens or min(limit, max(USUAL_TOKENS, self.top_k * 3 // 2))

    def checked(self, tokens: Sequence[int] | Tensor) -> list[int]:
        """As much of the text as is to be run."""
        if isinstance(tokens, str) or not hasattr(tokens, "__len__"):
            raise DsaError("the text must be a list of token ids: encode it with the tokenizer")
        if len(tokens) < self.fewest_tokens:
            why = f": an indexer drops no token until a context passes its top-k of {self.top_k}" * bool(self.top_k)
            raise DsaError(f"the text has {len(tokens)} tokens, but the check needs {self.fewest_tokens} or more{why}")
        return checked_prompts([tokens[: self.most_tokens]], self.source.config)[0]

    @torch.no_grad()
    def run(self, tokens: Sequence[int], listener: Listener = lambda *_: None) -> CheckReport:
        """For tokens that are `checked`."""
        plain, served, device = self.plain, self.served, self.device
        self.weights = LayerByLayer(self.source, device, plain, None if self.is_live else served, self.options)
        self.steps = CheckedSteps(served, len(tokens), self.caching, self.options)
        self.runner, dtype = self.steps.runner, protocol.dtype_of(plain)
        self.rounding = Rounding(dtype, device, target_of(device), Options.parse(self.options).quantize)
        self.comparer = BlockComparer(plain, self.runner, self.steps, self.rounding)
        facts = target_of(device), str(dtype).removeprefix("torch."), self.caching["kv_cache"]
        self.report = report = CheckReport(self.source.name, *facts, len(tokens), self.top_k)

        ids = torch.tensor(tokens, device=device)
        self._note_stale_weights("")
        self._compare_predictions(ids, self._compare_layers(ids, listener))
        if unmarked := self.comparer.blocks_with_unmarked_choices:
            report.notes.append(
                f"{len(unmarked)} blocks, from {unmarked[0]} on, make choices that no ExpertPicks or IndexPicks marks, "
                "so they are judged by their median token alone"
            )
        return report

    def _note_stale_weights(self, path: str) -> None:
        """A model that was loaded earlier may no longer hold the checkpoint's values."""
        if not self.is_live or self.report.fault:
            return
        if stale := next(changed_weights(self.plain, self.served, path), None):
            layer = path or stale.rpartition(".")[0]
            self.report.fault = Fault(layer, stale, "the model holds other values than the checkpoint")

    def _compare_layers(self, tokens: Tensor, listener: Listener) -> list[Tensor]:
        """Gives the final hidden states of the plain, the compiled and the rounded run."""
        paths = {module: path for path, module in self.plain.named_modules()}
        blocks = {(paths[module], name) for module, name in find_blocks(self.plain, self.runner._has_kernels)}
        stops = sorted(blocks | {(layer, "forward") for layer in self.weights.layers})
        served_caches = self.runner.caches[: len(declared(self.plain))]
        with contextlib.ExitStack() as stack:
            runs = []
            for model in (self.plain, self.served, self.plain):
                caches = served_caches if model is self.served else self.steps.new_caches(model)
                step = functools.partial(_hidden_states, model, tokens, self.steps.whole, caches)
                runs.append(stack.enter_context(contextlib.closing(PausedRun(model, stops, step))))
            answers: list[Any] = [None] * len(runs)
            while calls := _next_calls(runs, answers):
                path = calls[0].path
                if self.weights.enter(path):
                    self._note_stale_weights(path)
                if (path, calls[0].method) not in blocks:
                    answers = [CALL_IT] * len(runs)
                    continue
                answers = self._compare_block(calls)
                listener(self.report.blocks[-1], len(blocks))
        return [run.result for run in runs]

    def _compare_block(self, calls: Sequence[Pause]) -> list[Any]:
        self.rounding.note_weights(self.plain.get_submodule(calls[0].path).parameters())
        block, results = self.comparer.compare(calls)
        self.report.blocks.append(block)
        if not block.ok and self.report.fault is None:
            self.report.fault = diagnose(self.comparer, calls[0], block, self.options)
        return results

    def _compare_predictions(self, tokens: Tensor, states: Sequence[Tensor]) -> None:
        parts = []
        for rows in runs_of(slice(0, len(tokens) - 1), SCORED_ROWS):
            plain, compiled = self.plain.logits(states[0][rows]), self.runner._logits(states[1][rows])
            with self.rounding:
                rounded = self.plain.logits(states[2][rows])
            parts.append([Predictions.of(logits, plain, tokens[1:][rows]) for logits in (plain, compiled, rounded)])
        whole, report = [Predictions.joined(column) for column in zip(*parts)], self.report
        report.perplexity = {name: each.perplexity for name, each in zip(("plain", "compiled", "rounded"), whole)}
        report.predictions, report.token_divergences = prediction_measures(*whole), whole[1].divergences.tolist()
        if report.fault is None and (failed := [measure for measure in report.predictions if not measure.ok]):
            report.fault = Fault("the head", "logits", str(failed[0]))


def _hidden_states(model: protocol.Model, *arguments: Any) -> Tensor:
    """The method is looked up late, since it may itself be where a run pauses."""
    return model.hidden_states(*arguments)


def _next_calls(runs: Sequence[PausedRun], answers: Sequence[Any]) -> list[Pause]:
    """Each run's next call, or none once they have ended."""
    calls = [run.resume(answer) for run, answer in zip(runs, answers)]
    if len(names := {call.name if call else "the end" for call in calls}) > 1:
        raise DsaError(
            f"the order of the model's layers depends on its values: runs reach {' and '.join(sorted(names))}"
        )
    return [call for call in calls if call]


def check_checkpoint(
    name: str | Path,
    tokens: Sequence[int] | Tensor,
    *,
    model: nn.Module | None = None,
    model_class: ModelClass | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    layers: int | None = None,
    weights: str | None = None,
    max_tokens: int | None = None,
    kv_cache: str = "auto",
    page_size: int = PAGE_SIZE,
    options: Mapping[str, Any] | None = None,
) -> CheckReport:
    """Hold the compiled model to the plain one on a text, with one layer's weights in memory at a time.

    Given a loaded `model`, that one is compiled, and is held to the checkpoint's weights too.
    """
    if model is not None:
        protocol.check(model)
        dtype, device = dtype or protocol.dtype_of(model), protocol.device_of(model)
    check = CheckpointCheck(
        Source.open(name, weights, model_class=model_class),
        default_device() if device is None else checked_device(device),
        model=model,
        dtype=dtype,
        layers=layers,
        max_tokens=max_tokens,
        kv_cache=kv_cache,
        page_size=page_size,
        options=options,
    )
    return check.run(check.checked(tokens))
