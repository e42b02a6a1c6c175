"""Put a model's weights, in place, into the order that the vendors' kernels read."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.checks import self_check
from ..backends.choose import Chooser
from ..backends.contract import Contract
from ..backends.launches import Launch
from ..backends.table import NARROW_EXPERTS
from ..backends.targets import default_device, target_of
from ..compiler.options import Options
from ..formats.arrangements import TILED, broken_promise, rearranged, traits_of, unstacked, without
from ..formats.errors import DsaError
from ..formats.weights import PLAIN, Weight
from ..model.layers import Experts, Matrices
from ..model.parameters import GATE_UP, is_linear
from ..model.protocol import Model, device_of, dtype_of, peers_of
from ..ops.collectives import dispatch, expert_parallel_moe
from ..ops.exchange import Deal
from ..ops.experts import Mlp, moe
from ..ops.forms import Swiglu
from ..ops.formula import own_formulas
from ..ops.linear import quantized_linear
from ..ops.samples import gate_and_up

Formats = dict[str, str]  # of each matrix of a module
USUAL_PICKS = 8  # experts a token, for a config that does not say


def _tensors(module: Matrices, formats: Formats) -> Iterator[tuple[str, str, int]]:
    """The parameter's name, its matrix's format, and which of a weight's tensors it is."""
    for name, format in formats.items():
        keys = module.parameter_names(name)
        yield from ((key, format, field) for field, key in enumerate(keys) if hasattr(module, key))


def holds_experts(module: nn.Module) -> bool:
    """Whether a module has the two stacks of gated experts, in formats that can be arranged."""
    return isinstance(module, Matrices) and module.formats.keys() == {GATE_UP, "down_proj"}


def experts_call(module: Matrices, formats: Formats, model: Model) -> tuple[Any, ...]:
    """A step's arguments on the meta device, as if the experts were in these formats."""

    def fake(name: str) -> Weight:
        weight = module.stored(name)._replace(format=without("up_first", formats[name]))
        return Weight._make(torch.empty_like(t, device="meta") if isinstance(t, Tensor) else t for t in weight)

    both, picks = fake("gate_up_proj"), (128, getattr(model.config, "num_experts_per_tok", USUAL_PICKS))
    halves = gate_and_up(both._replace(data=both.data.unflatten(1, (2, -1))), "up_first" in formats["gate_up_proj"])
    with torch.device("meta"):
        x = torch.empty(picks[0], both.columns, dtype=dtype_of(model))
        args = x, torch.empty(picks, dtype=torch.int64), torch.empty(picks), Mlp(*halves, fake("down_proj")), None
    limit = module.limit if isinstance(module, Experts) else 0
    return (*args, Swiglu(limit=limit).formula()) if limit > 0 else args


def _is_planned(module: nn.Module) -> bool:
    """Whether it has no values yet."""
    return all(parameter.is_meta for parameter in module.parameters())


def _serves(kernel: Contract, module: Matrices, formats: Formats, model: Model, failed: set[Any]) -> bool:
    """`failed` keeps what has not passed the self-check, so that later layers do not repeat it."""
    if any(broken_promise(format, field, getattr(module, key)) for key, format, field in _tensors(module, formats)):
        return False
    if not holds_experts(module):
        return True
    args, case = experts_call(module, formats, model), (kernel.provider, *formats.values())
    if case in failed or (own_formulas(args) and not kernel.inlines) or kernel.refuses(*args):
        return False
    # Our own kernels cannot read every arrangement, so a vendor's must prove itself before the bytes move.
    moves = formats != module.formats and not _is_planned(module)
    if reason := moves and self_check.failure(Launch(moe, kernel), args, next(module.parameters()).device):
        self_check.warn_dropped(kernel.op, kernel.provider, reason)
        failed.add(case)
    return not reason


def _choices(kernel: Contract, module: Matrices) -> Iterator[Formats]:
    for formats in zip(*map(kernel.arrangements, module.formats.values())):
        # A user's experts may have an activation that the vendor's kernel lacks, and ours cannot read its tiles.
        is_tiled = any(trait in TILED for format in formats for trait in traits_of(format))
        if not is_tiled or isinstance(module, Experts) or not holds_experts(module):
            yield {name: f if name == GATE_UP else unstacked(f) for name, f in zip(module.formats, formats)}


def _may_move(module: Matrices, options: Options) -> bool:
    """Of plain weights only experts do, and not if the compiler is to make quantized copies of them."""
    formats = module.formats.values()
    wanted = PLAIN not in formats or (holds_experts(module) and not options.quantize)
    return wanted and (holds_experts(module) or is_linear(module)) and not any(map(traits_of, formats))


def _sends_tokens(kernel: Contract, module: Any, model: Model, chooser: Chooser) -> bool:
    """Whether a kernel for whole experts would also take over their all-to-all, which puts it ahead of the table."""
    is_narrow = module.stored("down_proj").columns <= NARROW_EXPERTS
    if peers_of(model).size == 1 or not isinstance(module, Experts) or is_narrow or dispatch.name in chooser.forced:
        return False
    deal = Deal(len(module.held), *peers_of(model))
    for sender in chooser.installed(expert_parallel_moe.name):
        if sender.provider == kernel.provider:
            x, experts, weights, routed, _, *activation = experts_call(module, next(_choices(sender, module)), model)
            return not sender.refuses(x, experts, weights, routed, deal, *activation)
    return False


def _candidates(module: Matrices, model: Model, chooser: Chooser) -> list[Contract]:
    if not holds_experts(module):
        return chooser.installed(quantized_linear.name)
    return sorted(chooser.installed(moe.name), key=lambda kernel: not _sends_tokens(kernel, module, model, chooser))


def wanted_formats(model: Model, options: Options) -> dict[Matrices, Formats]:
    """The modules that the first kernel to serve them wants arranged otherwise."""
    device = next((p.device for p in model.parameters() if not p.is_meta), device_of(model))
    chooser: Chooser = options.chooser(target_of(device), target_of(default_device()))
    changes: dict[Matrices, Formats] = {}
    failed: set[Any] = set()
    for module in model.modules():
        if not isinstance(module, Matrices) or not _may_move(module, options):
            continue
        kernels = _candidates(module, model, chooser)
        for kernel, formats in ((k, choice) for k in kernels for choice in _choices(k, module)):
            if _serves(kernel, module, formats, model, failed):
                changes |= {module: formats} if formats != module.formats else {}
                break
    return changes


def _as_in_checkpoints(module: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for key, format, field in _tensors(module, module.formats):
        state[prefix + key] = rearranged(format, field, state[prefix + key], undo=True)


def _as_arranged(module: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for key, format, field in _tensors(module, module.formats):
        given, held = state.get(prefix + key), getattr(module, key)
        if given is not None and given.shape == held.shape:
            if lack := broken_promise(format, field, given):
                raise DsaError(f"{prefix}{key} is arranged as {format}, but the new values do not have {lack}")
            state[prefix + key] = rearranged(format, field, given.to(held.dtype))


@torch.no_grad()
def arrange_weights(model: Model, options: Mapping[str, Any] | None = None) -> None:
    """Call this once, after loading and before compiling with the same `options`. No value changes.

    `state_dict` and `load_state_dict` keep the checkpoint's order, but the parameters themselves do not.
    """
    if not isinstance(model, nn.Module) or _is_planned(model):
        raise DsaError("arrange_weights takes a model with its weights loaded, such as one from load_model")
    for module, formats in wanted_formats(model, Options.parse(options)).items():
        if _is_planned(module):  # the model is loaded in part
            continue
        for key, format, field in _tensors(module, formats):
            tensor: nn.Parameter = getattr(module, key)
            for part in tensor if holds_experts(module) else [tensor]:
                part.copy_(rearranged(format, field, part))
        module.formats = formats
        module.register_state_dict_post_hook(_as_in_checkpoints)
        module.register_load_state_dict_pre_hook(_as_arranged)
