"""Put new weights into a loaded model, in place."""

import collections
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.arrangements import DATA, SCALE, TENSOR_SCALE, broken_promise, traits_of
from ..formats.copies import refresh
from ..formats.errors import DsaError
from ..formats.fp8 import FP8
from ..formats.weights import FORMATS, PLAIN, Weight
from ..model import build, convert
from ..model.build import Entry
from ..model.calibration import Calibration
from ..model.checkpoint import EMBEDDING, HEAD
from ..model.feed_forward import Experts
from ..model.stored import Fields, Stored, add, is_spare, sort_out
from ..model.transformer import CausalLM

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
_EXPERT = re.compile(r"(.*\.)(experts\.\d+|shared_experts)\.(gate|up|down)_proj\.weight")


class _Finder:
    """Entries by name. Only modules that are asked for are listed, since a trainer may send a few tensors a call."""

    def __init__(self, model: CausalLM) -> None:
        self.model, self.modules = model, dict(build.modules(model, model.stored_layers))
        self.listed = functools.cache(
            lambda prefix: {e.name: e for e in build.own_entries(prefix, self.modules[prefix])}
        )
        self.touched: set[nn.Module] = set()
        self.calibration = Calibration(self.modules)

    def entry(self, name: str, given_as: str) -> Entry | None:
        """None for a weight that is rightly absent: another rank's, or a spare one."""
        name = EMBEDDING if name == HEAD and self.model.lm_head is None else name
        expert, prefix = _EXPERT.fullmatch(name), name[: name.rfind(".") + 1]
        prefix = f"{expert[1]}experts." if expert and prefix not in self.modules else prefix  # a part of the stack
        module = self.modules.get(prefix)
        if module is not None and name in self.listed(prefix):
            self.touched.add(module)
            return self.listed(prefix)[name]
        number = expert[2].partition(".")[2] if expert else ""
        elsewhere = number and isinstance(module, Experts) and int(number) < module.count
        on_rank_0 = module is not None and name.endswith("o_proj.bias") and self.model.config.attention_bias
        if elsewhere or on_rank_0 or is_spare(name, self.model):
            return None
        raise DsaError(f"the model has no weight named {given_as}")


def _stored(pair: Any, model: CausalLM) -> Stored:
    if not (isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[0], str)):
        raise DsaError(f"update_weights takes a mapping or (name, tensor) pairs, but got a {type(pair).__name__} in it")
    name, tensor = pair
    if not isinstance(tensor, Tensor) or tensor.is_meta:
        raise DsaError(f"{name} must be a tensor with values, got {repr(tensor)[:60]}")
    if hasattr(tensor, "full_tensor"):
        raise DsaError(f"{name} is a DTensor: pass its full_tensor(), from which each rank takes its share")
    return Stored.of(re.sub(r"^mtp\.", f"model.layers.{model.stored_layers}.", name), tensor)


def _is_complete(given: Fields) -> bool:
    if DATA not in given:
        return False
    if given[DATA].dtype not in (FP8, *convert.PACKED):
        return True
    return SCALE in given and (given[SCALE].dtype != FP8 or TENSOR_SCALE in given)


def _partner(entry: Entry) -> str | None:
    """The projection with which this one must share its tensor scale."""
    expert = _EXPERT.fullmatch(entry.name)
    if not expert or expert[3] == "down" or "one_scale" not in traits_of(entry.weight.format):
        return None
    return f"{expert[1]}{expert[2]}.{'up' if expert[3] == 'gate' else 'gate'}_proj.weight"


def _groups(finder: _Finder, pairs: Iterable[Any], fleeting: bool) -> Iterator[list[tuple[Entry, Fields]]]:
    """Each weight once all that it needs has come, alone or with its partner. `fleeting` tensors wait as copies."""
    waiting: dict[str, tuple[Entry, Fields]] = {}
    done: dict[str, str] = {}
    for pair in pairs:
        for name, field, part in sort_out(_stored(pair, finder.model), finder.model.config.n_routed_experts):
            if (entry := finder.entry(name, pair[0])) is None:
                finder.calibration.note(part)
                continue
            if name in done:
                raise DsaError(f"{name} was complete with {done[name]}, so nothing consumes {part.name}")
            given = waiting.setdefault(name, (entry, {}))[1]
            add(given, name, field, part)
            names = [name, *filter(None, [_partner(entry)])]
            if all(n in waiting and _is_complete(waiting[n][1]) for n in names):
                done |= dict.fromkeys(names, part.name)
                yield [waiting.pop(n) for n in names]
            elif fleeting:
                given[field] = Stored.of(part.name, part.read().to("cpu", copy=True))._replace(halved=part.halved)
    for entry, given in sorted(waiting.values(), key=lambda item: _is_complete(item[1])):
        if _is_complete(given):
            raise DsaError(f"{entry.name} is arranged to share a scale with {_partner(entry)}: give both in one call")
        came = " and ".join(part.name for part in given.values())
        raise DsaError(f"{entry.name} is incomplete with only {came}: give its values and its scales in one call")


def _is_finite(tensor: Tensor) -> bool:
    if tensor.dtype == FP8:
        return not (tensor.view(torch.uint8) & 0x7F == 0x7F).any()
    return not tensor.is_floating_point() or tensor.numel() == 0 or bool(torch.stack(tensor.aminmax()).isfinite().all())


def _converted(group: list[tuple[Entry, Fields]]) -> list[tuple[Entry, Weight]]:
    held = group[0][0].weight
    known = [held.base] * (held.base != PLAIN) + list(FORMATS)
    group_in = [(entry, given, convert.format_of(entry, given, known)) for entry, given in group]
    quantized = held.base != PLAIN and any(format != held.base for *_, format in group_in)
    # Scales that are powers of two stay so: a checkpoint that was dequantized for training then comes back exactly.
    pow2 = quantized and held.data.dtype == FP8 and not broken_promise("+pow2", SCALE, held.scale)  # type: ignore[arg-type]
    peak = None
    if quantized and held.tensor_scale is not None:  # from the whole matrix, so that every rank finds the same
        peak = torch.stack([convert.values_of(*item).read().abs().max().float().cpu() for item in group_in]).max()
    results = []
    for entry, given, format in group_in:
        weight = convert.convert(entry, given, format, pow2, peak)
        weight = weight._replace(data=weight.data.to(held.data.dtype))
        if not all(_is_finite(tensor) for tensor in weight[:3] if isinstance(tensor, Tensor)):
            raise DsaError(f"{given[DATA].name} holds a NaN or an infinity as {held.data.dtype}")
        if weight.scale is not None and (lack := broken_promise(held.format, SCALE, weight.scale)):
            raise DsaError(f"{entry.name} is arranged as {held.format}, but the new values do not have {lack}")
        results.append((entry, weight))
    if len(results) > 1:
        scales = torch.stack([w.tensor_scale.cpu() for _, w in results if w.tensor_scale is not None])[None]
        if lack := broken_promise(held.format, TENSOR_SCALE, scales):
            raise DsaError(f"{results[0][0].name} is arranged as {held.format}, but the new values do not have {lack}")
    return results


def _updates(finder: _Finder, pairs: Iterable[Any], fleeting: bool) -> Iterator[tuple[Entry, Weight]]:
    tied = None
    for group in _groups(finder, pairs, fleeting):
        for entry, weight in _converted(group):
            if fleeting:
                weight = Weight._make(t.to("cpu", copy=True) if isinstance(t, Tensor) else t for t in weight)
            if entry.name == EMBEDDING:
                if tied is not None and not tied.equal(weight.data.to(tied.device)):
                    raise DsaError(f"the model ties {HEAD} to {EMBEDDING}, but their new values differ")
                tied = weight.data
            yield entry, weight


@torch.inference_mode()
def update_weights(model: CausalLM, named_tensors: NamedTensors) -> None:
    """Replace some or all weights with whole tensors under a checkpoint's names, quantized or not.

    Each is cut to this rank's share, and quantized and arranged as the model holds it. No parameter moves, so compiled
    code and captured CUDA graphs stay valid. Nothing is written until everything has been checked: a mapping or a list
    is read twice, and what an iterator gives waits in host memory, since its producer may reuse a buffer.
    """
    if not isinstance(model, CausalLM) or model.device.type == "meta":
        raise DsaError("update_weights takes a model from load_model, with its weights loaded")
    if not isinstance(named_tensors, Iterable):
        raise DsaError(f"update_weights takes a mapping or (name, tensor) pairs, got {type(named_tensors).__name__}")
    finder = _Finder(model)
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    updates: Iterable[tuple[Entry, Weight]]
    if isinstance(pairs, Collection):
        collections.deque(_updates(finder, pairs, fleeting=False), maxlen=0)
        updates = _updates(finder, pairs, fleeting=False)
    else:
        updates = list(_updates(finder, pairs, fleeting=True))
    for entry, weight in updates:
        convert.write(entry, weight)
    finder.calibration.write(replace=False)
    for module in finder.touched:
        refresh(module)
