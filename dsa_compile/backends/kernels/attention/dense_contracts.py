"""The contracts of our kernels for dense latent attention, and for attention in the non-absorbed form."""

from typing import Any

from torch import Tensor

from ....ops.attention import Selected
from ....ops.dense import Visible
from ....ops.expanded_sparse import Picked
from ....ops.linear import HeadRows
from ....ops.rows import Rotation
from ...contract import (
    Reason,
    first,
)
from ...table import FEW_HEADS
from ...targets import current
from ...tuning import attention_rules
from ..contracts import own_kernel
from .contracts import absorbed_launches, cuda_attention, triton_attention, triton_heads


def as_selected(q: Tensor, visible: Visible) -> Selected:
    """The sparse kernels' conditions on rows hold here too."""
    return Selected(visible.cache, q.new_empty((1, 1)), visible.value_width, softmax=visible.softmax)


def triton_dense(q: Tensor, visible: Visible, scale: float) -> Reason:
    return triton_attention(q, as_selected(q, visible), scale)


def cuda_dense(q: Tensor, visible: Visible, scale: float) -> Reason:
    return cuda_attention(q, as_selected(q, visible), scale)


def expands(absorbed: Any, *widths: int) -> Any:
    """`absorbed` refuses for the tokens in no long run. With `widths`, a key and a value must have them."""

    def refuses(
        q: Tensor, keys: HeadRows, tail: Any, rotation: Rotation, visible: Visible, scale: float, values: HeadRows
    ) -> Reason:
        usual = first((tail is not None, "needs keys with a tail"), (not visible.softmax, "has only the usual softmax"))
        return (
            usual
            or triton_heads(q, keys)
            or triton_heads(q, values)
            or absorbed(q.new_empty((1, q.shape[1], visible.cache.layout.width)), visible, scale)
            or first(
                (keys.weight.columns == visible.value_width, "the keys' latent is not the values'"),
                (max(keys.size, values.size) <= 256, "takes heads up to 256 wide"),
                (
                    widths in ((), (keys.size + tail.shape[-1], values.size)),
                    f"takes keys and values of widths {widths}",
                ),
            )
        )

    return refuses


def _cuda_masked(
    q: Tensor, keys: HeadRows, tail: Any, rotation: Rotation, picked: Picked, scale: float, values: HeadRows
) -> Reason:
    absorbed = q.new_empty((1, q.shape[1], picked.cache.layout.width))
    extra = 0 if tail is None else tail.shape[-1]
    return (
        triton_heads(q, keys)
        or triton_heads(q, values)
        or cuda_attention(absorbed, picked.selected, scale)
        or first(
            (q.shape[1] <= FEW_HEADS, f"takes up to {FEW_HEADS} heads"),
            (keys.weight.columns == picked.value_width, "the keys' latent is not the values'"),
            (extra in (0, 64), "takes tails of 64 columns"),
            (keys.size + extra in (128, 192, 256), "takes keys 128, 192 or 256 wide with their tail"),
            (values.size in (128, 256), "takes values 128 or 256 wide"),
            (scale > 0, "needs a positive scale"),
        )
    )


def _masked_launches(
    tokens: int, q: Tensor, keys: HeadRows, tail: Any, rotation: Any, picked: Picked, scale: float, values: HeadRows
) -> list[str]:
    if tokens <= attention_rules.NEVER_MASKED:
        return absorbed_launches(tokens, q, keys, tail, picked.selected, values)
    runs = ["mask_picks", "plan", "decode", "decode", *["tails"] * (tail is not None), "gather"]
    return [*runs, "to_panels", "to_panels", "attend_masked", "per_head", "attend", "per_head"]


def _triton_launches(tokens: int, q: Tensor, *_: Any) -> list[str]:
    return [
        "attend",
        *["combine"] * (attention_rules.attention(tokens, q.shape[1], q.shape[2], current().hopper)["splits"] > 1),
    ]


def _cuda_launches(tokens: int, q: Tensor, visible: Visible, *_: Any) -> list[str]:
    splits = attention_rules.cuda_dense_attention(tokens, q.shape[1], visible.cache.layout.kind)["splits"]
    return ["attend", *["combine"] * (splits > 1)]


def _expanded_launches(absorbed: Any) -> Any:
    """While all heads' keys and values fit in the workspace at once."""

    def launches(tokens: int, q: Tensor, keys: HeadRows, tail: Any, rotation: Any, *rest: Any) -> list[str]:
        runs = ["plan", "decode", "decode", "queries", "gather", "per_head", "per_head", "causal"]
        return [*runs, "per_head", *absorbed(tokens, q, *rest), "per_head"]

    return launches


KERNELS = (
    own_kernel(
        "dense_mla",
        "kernels.attention.triton_attention:dense_mla",
        triton_dense,
        _triton_launches,
        splits=True,
        invariant=True,
    ),
    own_kernel(
        "dense_mla",
        "kernels.attention.cuda_attention:dense_mla",
        cuda_dense,
        _cuda_launches,
        splits=True,
        invariant=True,
    ),
    own_kernel(
        "expanded_mla",
        "kernels.attention.expanded:expanded_mla",
        expands(triton_dense),
        _expanded_launches(_triton_launches),
    ),
    own_kernel(
        "expanded_mla",
        "kernels.attention.cuda_attention:expanded_mla",
        expands(cuda_dense),
        _expanded_launches(_cuda_launches),
    ),
    own_kernel(
        "expanded_sparse_mla", "kernels.attention.cuda_masked:expanded_sparse_mla", _cuda_masked, _masked_launches
    ),
)
