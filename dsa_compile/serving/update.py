"""Put new weights into a loaded model, in place."""

import bisect
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..formats.arrangements import DATA, SCALE, TENSOR_SCALE, broken_promise, traits_of
from ..formats.copies import refresh
from ..formats.errors import DsaError
from ..formats.fp8 import FP8
from ..formats.weights import FORMATS, PLAIN, Weight
from ..model.checkpoints import build, convert
from ..model.checkpoints.build import Entry
from ..model.checkpoints.calibration import Calibration
from ..model.checkpoints.checkpoint import EMBEDDING, HEAD, Checkpoint
from ..model.checkpoints.loading import BUFFER_BYTES, read_ahead
from ..model.checkpoints.safetensors_file import Files
from ..model.checkpoints.tensor_names import Fields, Stored, add, is_spare, sort_out
from ..model.families.deepseek.transformer import CausalLM
from ..model.layers import Experts
from ..model.ranks import Ranks

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
SCRATCH_BYTES = 256 << 20  # how much may wait on the device until it is written
_EXPERT = re.compile(r"(.*\.)(experts\.(?:0|[1-9]\d*)|shared_experts)\.(gate|up|down)_proj\.weight")
# These keep their tensors as they are. Any other producer may compute them on demand, or reuse a buffer.
_STABLE: tuple[type, ...] = (dict, list, tuple, type({}.items()))


class Given(NamedTuple):
    """What has come for one weight."""

    entry: Entry
    fields: Fields
    is_held: bool  # False for another rank's expert, which is only checked

    @property
    def is_complete(self) -> bool:
        fields = self.fields
        if DATA not in fields:
            return False
        if fields[DATA].dtype not in (FP8, *convert.PACKED):
            return True
        return SCALE in fields and (fields[SCALE].dtype != FP8 or TENSOR_SCALE in fields)

    @property
    def format(self) -> str:
        held = self.entry.weight.base
        return convert.format_of(self.entry, self.fields, [held] * (held != PLAIN) + list(FORMATS))

    @property
    def partner(self) -> str | None:
        """The projection with which this one must share its tensor scale."""
        if "one_scale" not in traits_of(self.entry.weight.format):
            return None
        expert = _EXPERT.fullmatch(self.entry.name)
        if not expert or expert[3] == "down":
            return None
        return f"{expert[1]}{expert[2]}.{'up' if expert[3] == 'gate' else 'gate'}_proj.weight"


Group = list[Given]  # a complete weight, alone or with its partner


class _Finder:
    """Entries by name. Only modules that are asked for are listed, since a trainer may send a few tensors."""

    def __init__(self, model: CausalLM, checks_all_experts: bool) -> None:
        self.model, self.checks_all_experts = model, checks_all_experts
        self.modules = dict(build.modules(model, model.stored_layers))
        self.listed: dict[str, dict[str, Entry]] = {}

    def find(self, name: str, given_as: str) -> Given | None:
        """None for a weight that is rightly absent: another rank's, or a spare one."""
        name = EMBEDDING if name == HEAD and self.model.lm_head is None else name
        expert, prefix = _EXPERT.fullmatch(name), name[: name.rfind(".") + 1]
        prefix = f"{expert[1]}experts." if expert and prefix not in self.modules else prefix  # a part of the stack
        module = self.modules.get(prefix)
        if module is not None and prefix not in self.listed:
            self.listed[prefix] = {entry.name: entry for entry in build.own_entries(prefix, module)}
        if entry := self.listed.get(prefix, {}).get(name):
            return Given(entry, {}, is_held=True)
        number = expert[2].partition(".")[2] if expert else ""
        if expert and number and isinstance(module, Experts) and int(number) < module.count:
            alike = self.listed[prefix][f"{prefix}{module.held.start}.{expert[3]}_proj.weight"]
            return Given(alike._replace(name=name), {}, is_held=False) if self.checks_all_experts else None
        on_rank_0 = module is not None and name.endswith("o_proj.bias") and self.model.config.attention_bias
        if on_rank_0 or is_spare(name, self.model):
            return None
        raise DsaError(f"the model has no weight named {given_as}")


class _Memory:
    """The addresses of a model's parameters. Storages would not do, since merged weights have several each."""

    def __init__(self, model: CausalLM) -> None:
        spans = sorted(map(self._span, model.parameters()))
        self.starts, self.ends = [start for start, _ in spans], list(itertools.accumulate((e for _, e in spans), max))

    @staticmethod
    def _span(tensor: Tensor) -> tuple[int, int]:
        storage = tensor.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()

    def backs(self, group: Group) -> bool:
        """Whether writing to the model could change what was given."""
        sources = [part.source for given in group for part in given.fields.values()]
        spans = [self._span(source) for source in sources if isinstance(source, Tensor)]
        return any(
            (before := bisect.bisect_left(self.starts, end)) and self.ends[before - 1] > start for start, end in spans
        )


def _stored(pair: Any, model: CausalLM) -> Stored:
    if not (isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[0], str)):
        raise DsaError(f"update_weights takes a mapping or (name, tensor) pairs, but got a {type(pair).__name__} in it")
    name, tensor = pair
    if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.layout != torch.strided:
        raise DsaError(f"{name} must be a tensor with values, got {repr(tensor)[:60]}")
    if hasattr(tensor, "full_tensor"):
        raise DsaError(f"{name} is a DTensor: pass its full_tensor(), from which each rank takes its share")
    return Stored.of(re.sub(r"^mtp\.", f"model.layers.{model.stored_layers}.", name), tensor)


def _is_finite(tensor: Tensor) -> bool:
    if tensor.numel() == 0 or not tensor.is_floating_point():
        return True
    if tensor.dtype == FP8:
        return int((tensor.view(torch.uint8) & 0x7F).max()) != 0x7F
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def _converted(group: Group, shares: list[Weight]) -> list[Weight]:
    """The shares as the model holds them, but for their arrangement."""
    held = group[0].entry.weight
    quantizes = any(share.format != held.base for share in shares)
    # Scales that are powers of two stay so: a checkpoint that was dequantized for training then comes back exactly.
    pow2 = quantizes and held.data.dtype == FP8 and not broken_promise("+pow2", SCALE, held.scale)  # type: ignore[arg-type]
    peak = None
    if quantizes and held.tensor_scale is not None:  # from the whole matrix, so that every rank finds the same
        wholes = (convert.values_of(given.entry, given.fields, given.format).read() for given in group)
        peak = torch.stack([whole.abs().max().float().cpu() for whole in wholes]).max()
    weights = [convert.as_held(given.entry, share, pow2, peak) for given, share in zip(group, shares)]
    return [weight._replace(data=weight.data.to(held.data.dtype)) for weight in weights]


def _check(group: Group, weights: list[Weight]) -> None:
    held, lack = group[0].entry.weight, None
    for given, weight in zip(group, weights):
        # Scales that were given have been checked as they were read.
        if not all(map(_is_finite, [weight.data] if SCALE in given.fields else _tensors(weight))):
            raise DsaError(f"{given.fields[DATA].name} holds a NaN or an infinity as {held.data.dtype}")
        if weight.scale is not None:
            lack = lack or broken_promise(held.format, SCALE, weight.scale)
    if len(weights) > 1:
        scales = torch.stack([weight.tensor_scale.cpu() for weight in weights if weight.tensor_scale is not None])
        lack = lack or broken_promise(held.format, TENSOR_SCALE, scales[None])
    if lack:
        raise DsaError(f"{group[0].entry.name} is arranged as {held.format}, but the new values do not have {lack}")


def _tensors(weight: Weight) -> list[Tensor]:
    return [tensor for tensor in weight[:3] if isinstance(tensor, Tensor)]


def _is_in_place(entry: Entry, weight: Weight) -> bool:
    """Whether a weight was given as the very memory that holds it, so that there is nothing to write."""
    pairs = zip(_tensors(weight), _tensors(entry.weight))
    return all(
        (new.data_ptr(), new.shape, new.stride()) == (old.data_ptr(), old.shape, old.stride()) for new, old in pairs
    )


def _copied(weight: Weight, device: torch.device | str) -> Weight:
    return Weight._make(t.to(device, copy=True) if isinstance(t, Tensor) else t for t in weight)


def _read(group: Group, buffer: Tensor | None = None) -> tuple[Group, list[Weight]]:
    buffers = [None] * len(group) if buffer is None else buffer.chunk(len(group))
    return group, [
        convert.read_share(given.entry, given.fields, given.format, own) for given, own in zip(group, buffers)
    ]


def _read_from_files(groups: Iterable[Group], device: torch.device) -> Iterator[tuple[Group, list[Weight]]]:
    """Shares move to the device, where they are checked faster, unless they are too large for that."""
    reads = (functools.partial(_read, group) for group in groups)
    for group, shares in read_ahead(reads, device, BUFFER_BYTES):
        yield (
            group,
            [
                _copied(share, device) if share.data.nbytes <= max(SCRATCH_BYTES, BUFFER_BYTES) else share
                for share in shares
            ],
        )


class WeightUpdate:
    """One update of a loaded model, in any number of calls of `add` and then one of `finish`.

    A call is checked on all ranks before any rank writes. It writes the weights that it completes, and keeps a copy of
    the tensors that still wait for their scales or values. A refusal ends the update.

    `together` lists the groups of ranks that make every call with this one: by default, all that share the model.
    Data-parallel ranks that are left out check each other's experts, so on the same tensors they decide alike.
    `holds` is False for the names to pass over, such as those of other pipeline stages.
    """

    def __init__(
        self, model: CausalLM, together: Sequence[Ranks] | None = None, holds: Callable[[str], bool] = lambda name: True
    ) -> None:
        if not isinstance(model, CausalLM) or model.device.type == "meta":
            raise DsaError("update_weights takes a model from load_model, with its weights loaded")
        together = (model.ranks, model.peers) if together is None else together
        self.model, self.holds = model, holds
        self.together = [ranks for ranks in together if ranks.size > 1 and ranks.group]
        self.finder = _Finder(model, checks_all_experts=model.peers.size > 1 and model.peers not in together)
        self.memory, self.calibration = _Memory(model), Calibration(self.finder.modules)
        self.waiting: dict[str, Given] = {}
        self.done: dict[str, str] = {}  # the tensor that completed each weight
        self.embedding: Tensor | None = None  # its new values, which a tied head must repeat
        self.is_open = True

    def add(self, named_tensors: NamedTensors) -> None:
        """Take whole tensors under a checkpoint's names. Their memory may be reused once this returns."""
        self._apply(self._parts(named_tensors), is_stable=isinstance(named_tensors, _STABLE))

    def finish(self) -> None:
        """Refuse what is left incomplete, and renew all that is derived from the weights."""
        self._apply((), is_last=True)

    def replace(self, named_tensors: NamedTensors) -> None:
        """`add` and `finish` in one, so that a weight left incomplete is refused before any is written."""
        self._apply(self._parts(named_tensors), is_stable=isinstance(named_tensors, _STABLE), is_last=True)

    def reload(self, open_checkpoint: Callable[[], Checkpoint]) -> None:
        """`replace` from files, of which a rank reads its share. If they cannot be opened, all ranks hear of it."""

        files = Files()

        def tensors() -> Iterator[Stored]:
            yield from open_checkpoint().tensors(files)
            files.check_unchanged()

        self._apply(tensors(), is_last=True, from_files=True)
        files.check_unchanged()

    def _parts(self, named_tensors: NamedTensors) -> Iterator[Stored]:
        if not isinstance(named_tensors, Iterable):
            kind = type(named_tensors).__name__
            raise DsaError(f"update_weights takes a mapping or (name, tensor) pairs, got {kind}")
        for pair in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
            yield _stored(pair, self.model)

    @torch.inference_mode()
    def _apply(
        self, tensors: Iterable[Stored], is_stable: bool = True, is_last: bool = False, from_files: bool = False
    ) -> None:
        """`is_stable` says that the tensors keep their values throughout the call."""
        if not self.is_open:
            raise DsaError("this update has been finished or refused: start another")
        self.is_open = False
        try:
            with self._agreement():
                ready, later = self._checked(self._groups(tensors, is_stable), is_stable, from_files)
                if is_last:
                    self._refuse_incomplete()
            converted = ((group, _converted(group, shares)) for group, shares in self._with_shares(later, from_files))
            for group, weights in itertools.chain(ready, converted):
                for given, weight in zip(group, weights):
                    convert.write(given.entry, weight)
                    if given.entry.name == EMBEDDING:
                        self.embedding = given.entry.weight.data[: len(weight.data)]
            if is_last:
                self.calibration.write(replace=from_files)
            if self.model.device.type == "cuda":  # the next call may come on another stream
                torch.cuda.current_stream(self.model.device).synchronize()
            self.is_open = not is_last
        finally:
            if not self.is_open:
                self._close()

    def _close(self) -> None:
        written: list[nn.Module] = [self.finder.modules[prefix] for prefix in self.finder.listed]
        # Views of a parameter would keep the compiler from merging it with its neighbours.
        self.finder.listed, self.waiting, self.embedding = {}, {}, None
        for module in written:
            refresh(module)

    @contextlib.contextmanager
    def _agreement(self) -> Iterator[None]:
        """If the block fails on any rank, it fails on all."""
        try:
            yield
        except Exception as error:
            self._first_refusal(str(error) or type(error).__name__)
            raise
        if refusal := self._first_refusal(""):
            raise DsaError(f"another rank refused the update: {refusal}")

    def _first_refusal(self, refusal: str) -> str:
        for ranks in self.together:
            refusal = next(filter(None, ranks.gather_text(refusal, self.model.device)), "")
        return refusal

    def _groups(self, tensors: Iterable[Stored], is_stable: bool) -> Iterator[Group]:
        """Each weight once all that it needs has come. What is left waiting is copied."""
        borrowed: list[tuple[str, int]] = []
        for tensor in (tensor for tensor in tensors if self.holds(tensor.name)):
            for name, field, part in sort_out(tensor, self.model.config.n_routed_experts):
                self.calibration.note(part)
                if (given := self.waiting.get(name) or self.finder.find(name, tensor.name)) is None:
                    continue
                if name in self.done:
                    raise DsaError(f"{name} was complete with {self.done[name]}, so nothing consumes {part.name}")
                add(self.waiting.setdefault(name, given).fields, name, field, part)
                borrowed.append((name, field))
                names = [name, *filter(None, [given.partner])]
                if all(each in self.waiting and self.waiting[each].is_complete for each in names):
                    self.done |= dict.fromkeys(names, part.name)
                    yield [self.waiting.pop(each) for each in names]
            if not is_stable:
                self._copy_waiting(borrowed)
        self._copy_waiting(borrowed)

    def _copy_waiting(self, borrowed: list[tuple[str, int]]) -> None:
        """Scales usually follow their values at once, so a weight or two wait on the device, and more on the host."""
        while borrowed:
            name, field = borrowed.pop()
            if given := self.waiting.get(name):
                part = given.fields[field]
                values = part.read()
                stays = len(self.waiting) <= 2 and values.nbytes <= SCRATCH_BYTES // 2
                copy = values.to(values.device if stays else "cpu", copy=True)
                given.fields[field] = Stored.of(part.name, copy)._replace(halved=part.halved)

    def _with_shares(self, groups: Iterable[Group], from_files: bool) -> Iterator[tuple[Group, list[Weight]]]:
        return _read_from_files(groups, self.model.device) if from_files else map(_read, groups)

    def _checked(
        self, groups: Iterable[Group], is_stable: bool, from_files: bool
    ) -> tuple[list[tuple[Group, list[Weight]]], list[Group]]:
        """The weights that are ready to be written, and the groups to convert again then, for lack of room."""
        ready, later, room = [], [], SCRATCH_BYTES
        for group, shares in self._with_shares(groups, from_files):
            _check(group, weights := _converted(group, shares))
            if not group[0].is_held:
                continue
            if all(_is_in_place(given.entry, weight) for given, weight in zip(group, weights)):
                self._check_tie(group[0].entry, weights[0])
                continue
            room -= sum(tensor.nbytes for weight in weights for tensor in _tensors(weight))
            may_change = not is_stable or self.memory.backs(group)
            if may_change:
                weights = [_copied(weight, "cpu" if room < 0 else weight.data.device) for weight in weights]
            self._check_tie(group[0].entry, weights[0])
            if may_change or room >= 0:
                ready.append(([given._replace(fields={}) for given in group], weights))
            else:
                later.append(group)
        return ready, later

    def _check_tie(self, entry: Entry, weight: Weight) -> None:
        if entry.name == EMBEDDING and self.model.lm_head is None:
            if self.embedding is not None and not self.embedding.equal(weight.data.to(self.embedding.device)):
                raise DsaError(f"the model ties {HEAD} to {EMBEDDING}, but their new values differ")
            self.embedding = weight.data

    def _refuse_incomplete(self) -> None:
        for given in sorted(self.waiting.values(), key=lambda given: given.is_complete):
            name, came = given.entry.name, " and ".join(part.name for part in given.fields.values())
            if given.is_complete:
                raise DsaError(f"{name} is arranged to share a scale with {given.partner}: give both in one update")
            raise DsaError(f"{name} is incomplete with only {came}: give its values and its scales in one update")


def update_weights(model: CausalLM, named_tensors: NamedTensors) -> None:
    """Replace some or all weights with whole tensors under a checkpoint's names, quantized or not.

    Each is cut to this rank's share, and quantized and arranged as the model holds it. No parameter moves, so compiled
    code and captured CUDA graphs stay valid. All ranks call this together, and none writes until all have checked
    everything. Meanwhile what an iterator gives waits as a copy, since its producer may reuse a buffer.
    """
    WeightUpdate(model).replace(named_tensors)
