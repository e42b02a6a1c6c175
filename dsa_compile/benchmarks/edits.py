"""Edit the plain layer's source as a researcher would, and time each block beside the unedited one.

python -m dsa_compile.benchmarks.edits                       # all edits, at the widths of one rank of tp 8
python -m dsa_compile.benchmarks.edits "soft cap" gelu --tp 1
"""

import contextlib
import dataclasses
import functools
import inspect
import linecache
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from ..backends.targets import default_device
from ..model.checkpoints import build
from ..model.families.deepseek import attention, residual, transformer
from ..model.families.deepseek.config import PRESETS, Config
from ..model.layers import feed_forward, norms
from . import blocks, command, timing

COPIES, CONTEXT, TOKENS = 4, 8192, (1, 64)


class Edit(NamedTuple):
    blocks: tuple[str, ...]
    text: tuple[tuple[str, str], ...] = ()  # what is replaced, and by what
    config: tuple[tuple[str, Any], ...] = ()


def _field(line: str) -> tuple[str, str]:
    return "self.o_proj = ", f"{line}\n        self.o_proj = "


def _activation(code: str) -> Edit:
    return Edit(("experts", "dense"), (("F.silu(gate) * up", code),))


def _scoring(code: str, bias: bool, groups: bool) -> Edit:
    logits = "F.linear(x.float(), self.weight.float())"
    text = (f"{logits}.sigmoid()", code.format(logits)), *[(" + self.e_score_correction_bias", "")] * (not bias)
    return Edit(("experts",), text, () if groups else (("n_group", 1), ("topk_group", 1)))


VALUES = 'torch.einsum("thc,hvc->thv", mixed, to_value).flatten(1)'
SCORES = 'torch.einsum("thc,tkc->thk", q, keys).float() * self.scale'
QUERY = "self.q_b_proj(q_latent).unflatten(1, (self.heads, -1))"
NORMED = "wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps) * self.weight"
ABSORBED_NORM, HEAT = "q = nn.functional.rms_norm(q, q.shape[-1:], eps=1e-6)\n        ", "self.heat[:, None]"
ATTENTION, EVERY_BLOCK = ("attention",), ("attention", "experts", "dense")
EDITS = {
    "output gate": Edit(
        ATTENTION,
        (
            _field("self.gate_proj = Linear(config.hidden_size, self.heads * self.value)"),
            (VALUES, f"{VALUES} * self.gate_proj(x).sigmoid()"),
        ),
    ),
    "sinks": Edit(ATTENTION, (("config.learnable_sink", "True"),)),
    "soft cap": Edit(ATTENTION, ((SCORES, f"2 * torch.tanh({SCORES} / 2)"),)),
    "QK norm": Edit(
        ATTENTION,
        (
            _field("self.q_norm = RMSNorm(self.nope + self.rope_width, 1e-6)"),
            _field("self.k_norm = RMSNorm(self.rope_width, 1e-6)"),
            (QUERY, f"self.q_norm({QUERY})"),
            ("rope(k_rope,", "rope(self.k_norm(k_rope),"),
        ),
    ),
    "norm on absorbed queries": Edit(ATTENTION, (("slots = cache.", f"{ABSORBED_NORM}slots = cache."),)),
    "head temperatures": Edit(
        ATTENTION, (_field("self.heat = frozen(self.heads, dtype=torch.float32)"), (SCORES, f"{SCORES} * {HEAT}"))
    ),
    "rank 256": Edit(ATTENTION, config=(("kv_lora_rank", 256),)),
    "rank 384": Edit(ATTENTION, config=(("kv_lora_rank", 384),)),
    "12 heads": Edit(ATTENTION, config=(("num_attention_heads", 12),)),
    "clamped SwiGLU": _activation("F.silu(gate.clamp(max=0.7)) * up.clamp(-0.7, 0.7)"),
    "gelu": _activation("F.gelu(gate) * up"),
    "squared ReLU": _activation("F.relu(gate).square() * up"),
    "softmax routing": _scoring("{}.softmax(-1)", bias=False, groups=False),
    "softmax routing, groups": _scoring("{}.softmax(-1)", bias=False, groups=True),
    "sqrt-softplus routing": _scoring("F.softplus({}).sqrt()", bias=True, groups=False),
    "sqrt-softplus routing, groups": _scoring("F.softplus({}).sqrt()", bias=True, groups=True),
    "groups by their best": Edit(("experts",), (("grouped.topk(2).values.sum(-1)", "grouped.amax(-1)"),)),
    "dynamic tanh": Edit(EVERY_BLOCK, ((NORMED, "torch.tanh(0.5 * wide) * self.weight"),)),
    "LayerNorm": Edit(EVERY_BLOCK, ((NORMED, "F.layer_norm(wide, self.weight.shape, self.weight.float())"),)),
    "1 + w": Edit(EVERY_BLOCK, ((NORMED, NORMED.replace("self.weight", "(1 + self.weight.float())")),)),
    "scaled residual": Edit(EVERY_BLOCK, ((" + residual\n", " * 0.25 + residual\n"),)),
}  # fmt: skip


@contextlib.contextmanager
def edited(edit: Edit) -> Iterator[None]:
    """Inside, the model's classes are those of the edited source."""
    modules, unused = (norms, attention, feed_forward, residual, transformer), {old for old, _ in edit.text}
    classes = norms.RMSNorm, attention.Attention, feed_forward.MLP, feed_forward.Router, feed_forward.Experts
    with contextlib.ExitStack() as stack:
        for original in (*classes, residual.Sum, transformer.Layer):
            source = inspect.getsource(original)
            for old, new in edit.text:
                unused -= {old} if old in source else set()
                source = source.replace(old, new)
            file = f"<edited {original.__name__} {hash(source)}>"
            made: dict[str, Any] = {}
            linecache.cache[file] = len(source), None, source.splitlines(True), file
            exec(compile(source, file, "exec"), vars(sys.modules[original.__module__]), made)
            for module in (module for module in modules if hasattr(module, original.__name__)):
                stack.enter_context(mock.patch.object(module, original.__name__, made[original.__name__]))
        assert not unused, f"the model no longer has {unused}"
        yield


def block_of(edit: Edit, kind: str, config: Config, device: torch.device) -> Any:
    """Half of an edited layer, as a module."""

    def make() -> Any:
        layer: Any = transformer.Layer(dataclasses.replace(config, **dict(edit.config)), True, kind == "experts")
        layer.forward = layer.attend if kind == "attention" else layer.feed_forward
        delattr(layer, "mlp" if kind == "attention" else "self_attn")
        return layer

    with edited(edit):
        block = blocks.random_block(make, "fp8_block", device)
    if kind == "experts":  # a random bias favours some experts, so that an edit without it would read more of them
        block.mlp.gate.e_score_correction_bias.zero_()
    return block


def inputs_of(edit: Edit, kind: str, config: Config, tokens: int, context: int, device: torch.device) -> Any:
    with mock.patch.dict(PRESETS, edited=dataclasses.replace(config, **dict(edit.config))):
        case = blocks.Case("edited", 1, tokens, context if kind == "attention" else 1, tokens)
        args = blocks.attention_inputs(case, device, fp8=True)
    return args if kind == "attention" else args[:2]


def block_and_inputs(edit: Edit, kind: str, config: Config, tokens: int, context: int, device: torch.device) -> Any:
    return block_of(edit, kind, config, device), inputs_of(edit, kind, config, tokens, context, device)


def calls_of(edit: Edit, kind: str, config: Config) -> tuple[dict[int, list[timing.Call]], int]:
    """Calls that find little in L2, by token count, and the bytes of one's weights."""
    device = default_device()
    copies = [block_of(edit, kind, config, device) for _ in range(1 if kind == "experts" else COPIES)]
    for block in copies:
        for module, like in zip(block.modules(), copies[0].modules()):
            module.__class__ = type(like)
    forward = torch.compile(copies[0].forward.__func__, backend="dsa", fullgraph=True, dynamic=False)

    def call(i: int, tokens: int) -> timing.Call:
        return functools.partial(
            forward, copies[i % len(copies)], *inputs_of(edit, kind, config, tokens, CONTEXT, device)
        )

    return {tokens: [call(i, tokens) for i in range(COPIES)] for tokens in TOKENS}, build.weight_bytes(copies[0])


@torch.no_grad()
def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument("edits", nargs="*", default=list(EDITS))
    parser.add_argument("--tp", type=int, default=8)
    args, _ = command.on_a_gpu(parser)

    @functools.cache
    def measure(edit: Edit, kind: str) -> dict[int, tuple[float, int, int]]:
        torch.compiler.reset()
        found, size = calls_of(edit, kind, blocks.rank_of(args.model, args.tp))
        return {n: (timing.microseconds(calls), timing.launch_count(calls), size) for n, calls in found.items()}

    for name in args.edits:
        for kind, tokens in ((kind, tokens) for kind in EDITS[name].blocks for tokens in TOKENS):
            before, after = (measure(edit, kind)[tokens] for edit in (Edit(()), EDITS[name]))
            added = max(0, after[2] - before[2]) / timing.bandwidth()
            times = f"{before[0]:.1f} to {after[0]:.1f} us, {(after[0] - added) / before[0] - 1:+.0%}"
            print(f"{name}, {kind}, {tokens} tokens: {before[1]} to {after[1]} launches, {times} past the added bytes")


if __name__ == "__main__":
    main()
