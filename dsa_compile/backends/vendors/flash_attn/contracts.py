"""The contract of FlashAttention 3."""

from ...contract import Contract
from ...kernels.attention.dense_contracts import cuda_dense, expands

KERNELS = (
    Contract(
        "expanded_mla",
        "flash_attn",
        "vendors.flash_attn.adapter:expanded_mla",
        expands(cuda_dense, 192, 128),
        targets=("sm90",),
    ),
)
