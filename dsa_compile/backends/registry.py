"""Every kernel's contract. None imports its kernel, so any machine can reason about any target."""

from .contract import Contract
from .kernels.attention import cache_rows_contracts as cache_rows
from .kernels.attention import contracts as attention
from .kernels.attention import dense_contracts as dense_attention
from .kernels.attention import paged_contracts as paged_attention
from .kernels.experts import contracts as experts
from .kernels.indexer import contracts as indexer
from .kernels.indexer.blocks_contracts import by_blocks
from .kernels.linear import contracts as linear
from .kernels.recurrences import contracts as recurrences
from .kernels.rows import contracts as rows
from .table import GPUS, Chains
from .vendors.aiter import contracts as aiter
from .vendors.deep_gemm import contracts as deep_gemm
from .vendors.flash_attn import contracts as flash_attn
from .vendors.flash_mla import contracts as flash_mla
from .vendors.flashinfer import contracts as flashinfer

KERNELS: tuple[Contract, ...] = (
    *rows.KERNELS,
    *linear.KERNELS,
    *attention.KERNELS,
    *dense_attention.KERNELS,
    *paged_attention.KERNELS,
    *cache_rows.KERNELS,
    *recurrences.KERNELS,
    *indexer.KERNELS,
    *experts.KERNELS,
    *aiter.KERNELS,
    *deep_gemm.KERNELS,
    *flash_attn.KERNELS,
    *flash_mla.KERNELS,
    *flashinfer.KERNELS,
)
KERNELS += tuple(by_blocks(kernel) for kernel in KERNELS if kernel.op == "indexer")
TRITON: Chains = {kernel.op: ("triton",) for kernel in KERNELS if kernel.provider == "triton"}
TABLE: dict[str, Chains] = {"cpu": {}} | {name: TRITON | target.chains for name, target in GPUS.items()}
TABLE |= {name: chains | {"block_indexer": chains["indexer"]} for name, chains in TABLE.items() if chains}
