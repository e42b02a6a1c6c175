"""The contracts of FlashMLA."""

from functools import partial

from torch import Tensor

from ....ops.attention import Selected
from ....ops.dense import Visible
from ...contract import Contract, Reason, first, standard_rows
from ...kernels.attention.dense_contracts import as_selected


def _sparse(target: str, q: Tensor, selected: Selected, scale: float) -> Reason:
    layout = selected.cache.layout
    return standard_rows(q, selected) or first(
        (q.shape[1] <= 128, "takes at most 128 heads"),
        (selected.slots.shape[1] % 128 == 0, "needs the top-k in 128s"),
        (target == "sm90" or not layout.coded or layout.page_size == 64, "needs FP8 pages of 64"),
    )


def _dense(q: Tensor, visible: Visible, scale: float) -> Reason:
    layout = visible.cache.layout
    return standard_rows(q, as_selected(q, visible)) or first(
        (layout.kind == "plain", f"its dense kernel reads bfloat16 rows, not {layout.kind}"),
        (layout.page_size == 64, f"needs pages of 64, not {layout.page_size}"),
    )


KERNELS = (
    Contract("dense_mla", "flash_mla", "vendors.flash_mla.adapter:dense_mla", _dense, targets=("sm90",)),
    *(
        Contract("sparse_mla", "flash_mla", "vendors.flash_mla.adapter:sparse_mla", partial(_sparse, on), targets=(on,))
        for on in ("sm90", "sm100", "sm120")
    ),
)
