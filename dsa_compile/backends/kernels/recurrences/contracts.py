"""The contracts of the kernels for a short convolution and for the delta rule."""

from typing import Any

import torch
from torch import Tensor

from ....graph.nodes import size_hint
from ....ops.delta_layer import Convolved, Gate
from ....ops.recurrences import CarriedStates
from ....ops.rows import Norm
from ...contract import Reason, first, static
from ...tuning import attention_rules, recurrence_rules
from ..contracts import in_cuda, own_kernel

CHUNKED_WIDTHS = 16, 32, 64, 128
CUDA_WIDTH, MOST_PARAMETERS = 128, 3  # of a head in the CUDA kernels, and of a gate in delta_layer.cu
RANKS = range(32, 129, 32)  # of the gates that it can expand


def _recurrence(states: CarriedStates, *tensors: Tensor) -> Reason:
    return first(
        static(*(size for tensor in tensors for size in tensor.shape[1:])),
        (all(tensor.dtype != torch.float64 for tensor in (states.data, *tensors)), "cannot compute in float64"),
        (states.data.stride(2) == 1, "the states are not contiguous"),
    )


def _short_conv(x: Tensor, weight: Tensor, states: CarriedStates) -> Reason:
    return _recurrence(states, x, weight) or first((weight.shape[1] <= 8, "takes up to 8 taps"))


def _delta_rule(v: Tensor, q: Tensor, *others: Any) -> Reason:
    return _recurrence(others[-1], v, q, *others[:-1]) or first((q.shape[2] <= 512, "takes keys up to 512 wide"))


def takes_chunks(tokens: int, v: Tensor, k: Tensor, states: CarriedStates) -> bool:
    """The chunked kernels round the state to the values' dtype wherever they multiply by it."""
    fits = v.dtype == torch.bfloat16 and v.shape[2] in CHUNKED_WIDTHS and k.shape[2] in CHUNKED_WIDTHS
    return fits and attention_rules.attends_as_prefill(tokens, size_hint(states.starts.shape[0]))


def _delta_rule_launches(tokens: int, v: Tensor, q: Tensor, k: Tensor, *others: Any) -> list[str]:
    return ["prepare", "carry"] if takes_chunks(tokens, v, k, others[-1]) else ["delta_rule"]


def _in_words(states: CarriedStates) -> Reason:
    is_aligned = isinstance(states.data.stride(0), int) and states.data.stride(0) % 4 == 0
    return first((states.data.dtype == torch.float32 and is_aligned, "takes float32 states, 16 bytes apart"))


def _cuda_delta_rule(v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, rate: Tensor, states: CarriedStates) -> Reason:
    return (
        _delta_rule(v, q, k, log_decay, rate, states)
        or first(
            (v.dtype == q.dtype == k.dtype == torch.bfloat16, "takes bfloat16 activations"),
            ({log_decay.dtype, rate.dtype} <= {torch.bfloat16, torch.float32}, "takes gates in bfloat16 or float32"),
            (v.shape[2] == k.shape[2] == CUDA_WIDTH, f"takes heads {CUDA_WIDTH} wide"),
        )
        or _in_words(states)
    )


def _delta_layer(
    v: Convolved, q: Convolved, k: Convolved, decay: Gate, rate: Gate, norm: Norm, output: Gate, states: CarriedStates
) -> Reason:
    convolved, gates, heads = (v, q, k), (decay, rate, output), rate.x.shape[1]
    ups = [gate.up.data for gate in gates if gate.up]
    rows = [*(each.x for each in (*convolved, *gates)), *(each.data for each in convolved), *ups]
    taps = [each.weight for each in convolved]
    constants = [*(p for gate in gates for p in gate.parameters), norm.weight]
    return (
        _recurrence(states, *rows)
        or _in_words(states)
        or first(
            (all(tensor.dtype == torch.bfloat16 for tensor in rows), "takes bfloat16 activations and weights"),
            (
                all(tensor is None or tensor.dtype in (torch.bfloat16, torch.float32) for tensor in constants),
                "takes parameters in bfloat16 or float32",
            ),
            (all(each.x.shape[1] == heads * CUDA_WIDTH for each in convolved), f"takes heads {CUDA_WIDTH} wide"),
            (2 <= v.weight.shape[1] == q.weight.shape[1] == k.weight.shape[1] <= 4, "takes 2 to 4 taps throughout"),
            (all(each.data.stride(2) == 1 for each in convolved), "the states are not contiguous"),
            (all(w.dtype == torch.float32 and w.stride(1) == 1 for w in taps), "takes rows of taps in float32"),
            (all(up.shape[1] in RANKS for up in ups) and not rate.up, "takes gates of rank 32, 64, 96 or 128"),
            (len({up.shape[1] for up in ups}) <= 1, "the gates differ in rank"),
            (all(len(gate.parameters) <= MOST_PARAMETERS for gate in gates), "a gate has too many parameters"),
            (norm.bias is None and not norm.centered, "takes an RMSNorm"),
        )
        or next(filter(None, (in_cuda(gate.formula) for gate in gates)), None)
    )


def _delta_layer_launches(tokens: int, *args: Any) -> list[str]:
    states = args[-1]
    if not recurrence_rules.chunks_a_layer(tokens, size_hint(states.starts.shape[0])):
        return ["delta_layer"]
    return [*["at_edges", "convolve"] * 3, "gate", "gate", "prepare", "carry", "gate"]


def _read_early(v: Convolved, q: Convolved, k: Convolved, decay: Gate, rate: Gate, *others: Any) -> Any:
    """It also reads its states early. The rewrite that makes it lets nothing else in the graph write those."""
    norm, output, states = others
    gates = [(gate.up, gate.parameters) for gate in (decay, rate, output)]
    return v.weight, q.weight, k.weight, gates, norm, tuple(states[1:])


def _delta_step(v: Tensor, q: Tensor, *others: Any) -> Reason:
    return first(static(v.shape[1], q.shape[1])) or first((q.shape[1] <= 512, "takes keys up to 512 wide"))


def _conv_step(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> Reason:
    return first(static(*state.shape[1:], weight.shape[1])) or first(
        (state.shape[2] <= 8, "takes a state of up to 8 inputs"),
        (torch.float64 not in (x.dtype, weight.dtype), "cannot compute in float64"),
    )


KERNELS = (
    own_kernel("conv_step", "kernels.recurrences.state_steps:conv_step", _conv_step, "conv_step"),
    own_kernel("delta_step", "kernels.recurrences.state_steps:delta_step", _delta_step, "delta_step"),
    own_kernel(
        "short_conv", "kernels.recurrences.short_conv:short_conv", _short_conv, lambda *_: ["at_edges", "convolve"]
    ),
    own_kernel("delta_rule", "kernels.recurrences.delta_rule:delta_rule", _delta_rule, _delta_rule_launches),
    own_kernel("delta_rule", "kernels.recurrences.cuda_chunked:delta_rule", _cuda_delta_rule, _delta_rule_launches),
    own_kernel(
        "delta_layer",
        "kernels.recurrences.cuda_delta_layer:delta_layer",
        _delta_layer,
        _delta_layer_launches,
        preloads=_read_early,
    ),
)
