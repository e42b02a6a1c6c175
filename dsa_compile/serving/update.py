"""Put new weights into a loaded model, in place."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..formats.arrangements import DATA, SCALE, TENSOR_SCALE, broken_promise, traits_of
from ..formats.copies import refresh
from ..formats.errors import DsaError
from ..formats.fp8 import FP8
from ..formats.weights import FORMATS, PLAIN, Weight
from ..model import protocol
from ..model.checkpoints import convert, load_model
from ..model.checkpoints.calibration import Calibration
from ..model.checkpoints.checkpoint import Checkpoint
from ..model.checkpoints.entries import WeightEntry
from ..model.checkpoints.loading import BUFFER_BYTES, read_ahead
from ..model.checkpoints.quantization import SMALL_BLOCKS
from ..model.checkpoints.safetensors_file import Files
from ..model.checkpoints.tensor_names import WeightNames
from ..model.checkpoints.tensor_parts import Fields, Stored, add
from ..model.ranks import Ranks

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
SCRATCH_BYTES = 256 << 20  # how much may wait on the device until it is written
# These keep their tensors as they are. Any other producer may compute them on demand, or reuse a buffer.
_STABLE: tuple[type, ...] = (dict, list, tuple, type({}.items()))


class Given(NamedTuple):
    """What has come for one weight."""

    entry: WeightEntry
    fields: Fields
    is_held: bool  # False for another rank's expert, which is only checked
    partner: str | None  # the projection with which this one must share its tensor scale
    is_tied: bool  # it has several names, and may come under each

    @property
    def is_complete(self) -> bool:
        fields = self.fields
        if DATA not in fields:
            return False
        if fields[DATA].dtype not in (FP8, *convert.PACKED, torch.int32) or convert.holds_integers(self.entry):
            return True
        return SCALE in fields and (fields[SCALE].dtype != FP8 or TENSOR_SCALE in fields)

    @property
    def format(self) -> str:
        held = self.entry.weight.base
        return convert.format_of(self.entry, self.fields, [held] * (held != PLAIN) + [*FORMATS, SMALL_BLOCKS])


Group = list[Given]  # a complete weight, alone or with its partner


class _Finder:
    """Entries by name. Only weights that are asked for are listed, since a trainer may send a few tensors."""

    def __init__(self, names: WeightNames, checks_all_experts: bool) -> None:
        self.names, self.checks_all_experts = names, checks_all_experts
        self.listed: dict[str, dict[str, WeightEntry]] = {}  # by the parameter's path
        self.modules: set[nn.Module] = set()  # that hold those

    def find(self, name: str, given_as: str) -> Given | None:
        """None for a weight that is rightly absent: another rank's, or a spare one."""
        found = self.names.locate(name)
        if found is None:
            if self.names.is_spare(name):
                return None
            raise DsaError(f"the model has no weight named {given_as}")
        place = found.place
        if place.path not in self.listed:
            self.listed[place.path] = {entry.name: entry for entry in place.entries()}
            self.modules.add(place.module)
        entries, is_held = self.listed[place.path], found.name in self.listed[place.path]
        if not is_held and not self.checks_all_experts:
            return None
        entry = entries[found.name] if is_held else next(iter(entries.values()))._replace(name=found.name)
        partner = found.partner if "one_scale" in traits_of(entry.weight.format) else None
        return Given(entry, {}, is_held, partner, is_tied=place.path in self.names.tied)


class _Memory:
    """The addresses of a model's parameters. Storages would not do, since merged weights have several each."""

    def __init__(self, model: nn.Module) -> None:
        spans = sorted(map(self._span, (*model.parameters(), *model.buffers())))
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


def _stored(pair: Any) -> Stored:
    if not (isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[0], str)):
        raise DsaError(f"update_weights takes a mapping or (name, tensor) pairs, but got a {type(pair).__name__} in it")
    name, tensor = pair
    if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.layout != torch.strided:
        raise DsaError(f"{name} must be a tensor with values, got {repr(tensor)[:60]}")
    if hasattr(tensor, "full_tensor"):
        raise DsaError(f"{name} is a DTensor: pass its full_tensor(), from which each rank takes its share")
    return Stored.of(name, tensor)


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


def _is_in_place(entry: WeightEntry, weight: Weight) -> bool:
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
        self,
        model: nn.Module,
        together: Sequence[Ranks] | None = None,
        holds: Callable[[str], bool] = lambda name: True,
    ) -> None:
        if not isinstance(model, nn.Module) or {p.device.type for p in model.parameters()} in (set(), {"meta"}):
            raise DsaError("update_weights takes a model with its weights loaded, such as one from load_model")
        peers = protocol.peers_of(model)
        together = (protocol.ranks_of(model), peers) if together is None else together
        self.names, self.device, self.holds = WeightNames(model), protocol.device_of(model), holds
        self.together = [ranks for ranks in together if ranks.size > 1 and ranks.group]
        self.finder = _Finder(self.names, checks_all_experts=peers.size > 1 and peers not in together)
        self.memory, self.calibration = _Memory(model), Calibration(self.names)
        self.waiting: dict[str, Given] = {}
        self.done: dict[str, str] = {}  # the tensor that completed each weight
        self.tied: dict[str, Tensor] = {}  # the new values of each tied weight, which its other names must repeat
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
            yield from open_checkpoint().adapted_tensors(files, self.names, self.holds)
            files.check_unchanged()

        self._apply(tensors(), is_last=True, from_files=True)
        files.check_unchanged()

    def _parts(self, named_tensors: NamedTensors) -> Iterator[Stored]:
        if not isinstance(named_tensors, Iterable):
            kind = type(named_tensors).__name__
            raise DsaError(f"update_weights takes a mapping or (name, tensor) pairs, got {kind}")
        for pair in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
            yield _stored(pair)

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
                    if given.is_tied:  # the caller may reuse its tensor, so from now on the model's own is compared
                        self.tied[given.entry.name] = given.entry.weight.data.flatten()[: weight.data.numel()]
            if is_last:
                self.calibration.write(replace=from_files)
            if self.device.type == "cuda":  # the next call may come on another stream
                torch.cuda.current_stream(self.device).synchronize()
            self.is_open = not is_last
        finally:
            if not self.is_open:
                self._close()

    def _close(self) -> None:
        # Views of a parameter would keep the compiler from merging it with its neighbours.
        self.finder.listed, self.waiting, self.tied = {}, {}, {}
        for module in self.finder.modules:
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
            refusal = next(filter(None, ranks.gather_text(refusal, self.device)), "")
        return refusal

    def _groups(self, tensors: Iterable[Stored], is_stable: bool) -> Iterator[Group]:
        """Each weight once all that it needs has come. What is left waiting is copied."""
        borrowed: list[tuple[str, int]] = []
        for tensor in (tensor for tensor in tensors if self.holds(tensor.name)):
            for name, field, part in self.names.sort_out(tensor):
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
        return _read_from_files(groups, self.device) if from_files else map(_read, groups)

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
                self._check_tie(group[0], weights[0])
                continue
            room -= sum(tensor.nbytes for weight in weights for tensor in _tensors(weight))
            may_change = not is_stable or self.memory.backs(group)
            if may_change:
                weights = [_copied(weight, "cpu" if room < 0 else weight.data.device) for weight in weights]
            self._check_tie(group[0], weights[0])
            if may_change or room >= 0:
                ready.append(([given._replace(fields={}) for given in group], weights))
            else:
                later.append(group)
        return ready, later

    def _check_tie(self, given: Given, weight: Weight) -> None:
        if not given.is_tied:
            return
        name, values = given.entry.name, weight.data.flatten()
        earlier = self.tied.setdefault(name, values)
        if earlier is not values and not earlier.view(torch.uint8).equal(values.to(earlier.device).view(torch.uint8)):
            raise DsaError(f"{name} is tied to another weight, but their new values differ")

    def _refuse_incomplete(self) -> None:
        for given in sorted(self.waiting.values(), key=lambda given: given.is_complete):
            name, came = given.entry.name, " and ".join(part.name for part in given.fields.values())
            if given.is_complete:
                raise DsaError(f"{name} is arranged to share a scale with {given.partner}: give both in one update")
            raise DsaError(f"{name} is incomplete with only {came}: give its values and its scales in one update")


def update_weights(
    model: nn.Module, named_tensors: NamedTensors | str | Path, *, adapter: str | Path | None = None
) -> None:
    """Replace some or all weights with whole tensors under a checkpoint's names, quantized or not.

    Each is cut to this rank's share, and quantized and arranged as the model holds it. No parameter moves, so compiled
    code and captured CUDA graphs stay valid. All ranks call this together, and none writes until all have checked
    everything. Meanwhile what an iterator gives waits as a copy, since its producer may reuse a buffer.

    In place of the tensors it takes a checkpoint's folder or hub name, and then also a LoRA `adapter` to merge in.
    """
    if isinstance(named_tensors, str | Path):
        WeightUpdate(model).reload(functools.partial(load_model.open_checkpoint, named_tensors, adapter))
    elif adapter is None:
        WeightUpdate(model).replace(named_tensors)
    else:
        raise DsaError("an adapter is merged into a checkpoint: give its folder in place of the tensors")
