"""Each kernel for `indexer` also serves `block_indexer`, inside blocks.py."""

from typing import Any

from ....ops.block_indexer import Blocks, block_indexer
from ...contract import Contract, Reason, first, static

MOST_BLOCKS, LARGEST_BLOCK = 8192, 4096


def _fits(k: int, blocks: Blocks) -> Reason:
    count = blocks.count if blocks.within is None else blocks.within.shape[1]
    return first(static(count, blocks.size)) or first(
        (
            count <= MOST_BLOCKS and blocks.size <= LARGEST_BLOCK,
            f"takes {MOST_BLOCKS} blocks of {LARGEST_BLOCK} at most",
        ),
        # A token that sees no more than k rows is given no scores.
        (not blocks.count or k <= count * blocks.size, "the chosen blocks hold fewer rows than are picked"),
    )


def by_blocks(indexer: Contract) -> Contract:
    def launches(tokens: int, *args: Any) -> list[str]:
        *own, blocks = args
        scoring = indexer.launches(tokens, *own) if indexer.launches else [indexer.op]
        return [*scoring, *(["last_blocks", "block_peaks", "block_topk"] if blocks.count else ["keep_blocks"])]

    return indexer._replace(
        op=block_indexer.name,
        wrapper="kernels.indexer.blocks:by_blocks",
        refuses=lambda *args: _fits(*args[-2:]) or indexer.refuses(*args[:-1]),
        quantizes=lambda *args: indexer.quantizes(*args[:-1]),
        launches=launches,
    )
