"""Put a model's weights, in place, into the order that the vendors' kernels read."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.checks import self_check
from ..backends.choose import Chooser
from ..backends.contract import Kernel
from ..backends.launches import Launch
from ..backends.table import NARROW_EXPERTS
from ..backends.targets import default_device, target_of
from ..compiler.options import Options
from ..formats.arrangements import broken_promise, rearranged, traits_of, unstacked, without
from ..formats.errors import DsaError
from ..formats.weights import PLAIN, Weight
from ..model.families.deepseek.transformer import CausalLM
from ..model.layers import Experts, Matrices
from ..model.layers.matrices import tensor_names
from ..ops.collectives import dispatch, expert_parallel_moe
from ..ops.exchange import Deal
from ..ops.experts import Mlp, moe
from ..ops.forms import Swiglu
from ..ops.formula import formulas_in
from ..ops.linear import quantized_linear
from ..ops.samples import gate_and_up

Formats = dict[str, str]  # of each matrix of a module


def _tensors(module: Matrices, formats: Formats) -> Iterator[tuple[str, str, int]]:
    """The parameter's name, its matrix's format, and which of a weight's tensors it is."""
    for name, format in formats.items():
        names = tensor_names(name, format)
        yield from ((key, format, field) for field, key in enumerate(names) if hasattr(module, key))


def _experts_call(module: Experts, formats: Formats, model: CausalLM) -> tuple[Any, ...]:
    """A step's arguments on the meta device, as if the experts were in these formats."""

    def fake(name: str) -> Weight:
        weight = module.stored(name)._replace(format=without("up_first", formats[name]))
        return Weight._make(torch.empty_like(t, device="meta") if isinstance(t, Tensor) else t for t in weight)

    both, picks = fake("gate_up_proj"), (128, model.config.num_experts_per_tok)
    halves = gate_and_up(both._replace(data=both.data.unflatten(1, (2, -1))), "up_first" in formats["gate_up_proj"])
    with torch.device("meta"):
        x = torch.empty(picks[0], both.columns, dtype=model.dtype)
        args = x, torch.empty(picks, dtype=torch.int64), torch.empty(picks), Mlp(*halves, fake("down_proj")), None
    return (*args, Swiglu(limit=module.limit).formula()) if module.limit > 0 else args


def _serves(kernel: Kernel, module: Matrices, formats: Formats, model: CausalLM, failed: set[Any]) -> bool:
    """`failed` keeps what has not passed the self-check, so that later layers do not repeat it."""
    if any(broken_promise(format, field, getattr(module, key)) for key, format, field in _tensors(module, formats)):
        return False
    if not isinstance(module, Experts):
        return True
    args, case = _experts_call(module, formats, model), (kernel.provider, *formats.values())
    if case in failed or (formulas_in(args) and not kernel.inlines) or kernel.refuses(*args):
        return False
    # Our own kernels cannot read every arrangement, so a vendor's must prove itself before the bytes move.
    moves = formats != module.formats and model.device.type != "meta"
    if reason := moves and self_check.failure(Launch(moe, kernel), args, model.device):
        self_check.warn_dropped(kernel.op, kernel.provider, reason)
        failed.add(case)
    return not reason


def _choices(kernel: Kernel, module: Matrices) -> Iterator[Formats]:
    for formats in zip(*map(kernel.arrangements, module.formats.values())):
        yield {n: f if n == "gate_up_proj" else unstacked(f) for n, f in zip(module.formats, formats)}


def _may_move(module: Matrices, options: Options) -> bool:
    """Of plain weights only experts do, and not if the compiler is to make quantized copies of them."""
    formats = module.formats.values()
    wanted = PLAIN not in formats or (isinstance(module, Experts) and not options.quantize)
    return wanted and not any(map(traits_of, formats))


def _sends_tokens(kernel: Kernel, module: Experts, model: CausalLM, chooser: Chooser) -> bool:
    """Whether a kernel for whole experts would also take over their all-to-all, which puts it ahead of the table."""
    is_narrow = module.stored("down_proj").columns <= NARROW_EXPERTS
    if model.peers.size == 1 or is_narrow or dispatch.name in chooser.forced:
        return False
    deal = Deal(len(module.held), *model.peers)
    for sender in chooser.installed(expert_parallel_moe.name):
        if sender.provider == kernel.provider:
            x, experts, weights, routed, _, *activation = _experts_call(module, next(_choices(sender, module)), model)
            return not sender.refuses(x, experts, weights, routed, deal, *activation)
    return False


def _candidates(module: Matrices, model: CausalLM, chooser: Chooser) -> list[Kernel]:
    if not isinstance(module, Experts):
        return chooser.installed(quantized_linear.name)
    return sorted(chooser.installed(moe.name), key=lambda kernel: not _sends_tokens(kernel, module, model, chooser))


def wanted_formats(model: CausalLM, options: Options) -> dict[Matrices, Formats]:
    """The modules that the first kernel to serve them wants arranged otherwise."""
    chooser: Chooser = options.chooser(target_of(model.device), target_of(default_device()))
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
def arrange_weights(model: CausalLM, options: Mapping[str, Any] | None = None) -> None:
    """Call this once, after loading and before compiling with the same `options`. No value changes.

    `state_dict` and `load_state_dict` keep the checkpoint's order, but the parameters themselves do not.
    """
    if not isinstance(model, CausalLM) or model.device.type == "meta":
        raise DsaError("arrange_weights takes a model from load_model, with its weights loaded")
    for module, formats in wanted_formats(model, Options.parse(options)).items():
        for key, format, field in _tensors(module, formats):
            tensor: nn.Parameter = getattr(module, key)
            for part in tensor if isinstance(module, Experts) else [tensor]:
                part.copy_(rearranged(format, field, part))
        module.formats = formats
        module.register_state_dict_post_hook(_as_in_checkpoints)
        module.register_load_state_dict_pre_hook(_as_arranged)
