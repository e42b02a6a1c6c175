"""The contracts of the kernels for dense latent attention."""

from typing import Any

from torch import Tensor

from ...ops.attention import Selected
from ...ops.dense import Visible
from ...ops.linear import HeadRows
from ...ops.rows import Rotation
from .. import tuning
from ..targets import current
from .kernel import Kernel, Reason, first, standard_rows
from .own import _cuda_attention, _own, _triton_attention, _triton_heads


def _as_selected(q: Tensor, visible: Visible) -> Selected:
    """The sparse kernels' conditions on rows hold here too."""
    return Selected(visible.cache, q.new_empty((1, 1)), visible.value_width, softmax=visible.softmax)


def _triton(q: Tensor, visible: Visible, scale: float) -> Reason:
    return _triton_attention(q, _as_selected(q, visible), scale)


def _cuda(q: Tensor, visible: Visible, scale: float) -> Reason:
    return _cuda_attention(q, _as_selected(q, visible), scale)


def _flash_mla(q: Tensor, visible: Visible, scale: float) -> Reason:
    layout = visible.cache.layout
    return standard_rows(q, _as_selected(q, visible)) or first(
        (layout.kind == "plain", f"its dense kernel reads bfloat16 rows, not {layout.kind}"),
        (layout.page_size == 64, f"needs pages of 64, not {layout.page_size}"),
    )


def _expands(absorbed: Any, *widths: int) -> Any:
    """`absorbed` refuses for the tokens in no long run. With `widths`, a key and a value must have them."""

    def refuses(
        q: Tensor, keys: HeadRows, tail: Any, rotation: Rotation, visible: Visible, scale: float, values: HeadRows
    ) -> Reason:
        usual = first((tail is not None, "needs keys with a tail"), (not visible.softmax, "has only the usual softmax"))
        return (
            usual
            or _triton_heads(q, keys)
            or _triton_heads(q, values)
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


def _triton_launches(tokens: int, q: Tensor, *_: Any) -> list[str]:
    return ["attend", *["combine"] * (tuning.attention(tokens, q.shape[1], q.shape[2], current().hopper)["splits"] > 1)]


def _cuda_launches(tokens: int, q: Tensor, visible: Visible, *_: Any) -> list[str]:
    splits = tuning.cuda_dense_attention(tokens, q.shape[1], visible.cache.layout.kind)["splits"]
    return ["attend", *["combine"] * (splits > 1)]


def _expanded_launches(absorbed: Any) -> Any:
    """While all heads' keys and values fit in the workspace at once."""

    def launches(tokens: int, q: Tensor, keys: HeadRows, tail: Any, rotation: Any, *rest: Any) -> list[str]:
        runs = ["plan", "decode", "decode", "queries", "gather", "per_head", "per_head", "causal"]
        return [*runs, "per_head", *absorbed(tokens, q, *rest), "per_head"]

    return launches


KERNELS = (
    _own("dense_mla", "triton.attention:dense_mla", _triton, _triton_launches, splits=True),
    _own("dense_mla", "cuda.attention:dense_mla", _cuda, _cuda_launches, splits=True),
    Kernel("dense_mla", "flash_mla", "flash_mla:dense_mla", _flash_mla, targets=("sm90",)),
    _own("expanded_mla", "triton.expanded:expanded_mla", _expands(_triton), _expanded_launches(_triton_launches)),
    _own("expanded_mla", "cuda.attention:expanded_mla", _expands(_cuda), _expanded_launches(_cuda_launches)),
    Kernel("expanded_mla", "flash_attn", "flash_attn:expanded_mla", _expands(_cuda, 192, 128), targets=("sm90",)),
)
