"""A GEMM may skip the indexer's queries only where nothing else reads them, and the positions are given."""

import pytest
import torch

import dsa_compile
from dsa_compile.benchmarks import blocks

META = torch.device("meta")


def outcome(edit, tokens):
    """How often the rewrite applies to an attention block that `edit` calls, and the report."""
    case = blocks.Case("deepseek-v3.2", 8, tokens, 4096, 1)

    class Edited(blocks.AttentionBlock):
        def forward(self, *args):
            return edit(self, super().forward, *args)

    block = blocks.random_block(lambda: Edited(case.config), "fp8_block", META)
    block.seen = []
    if edit is also_returns_the_queries:
        block.self_attn.indexer.wq_b.register_forward_hook(lambda module, args, queries: block.seen.append(queries))
    with torch.no_grad():
        report = dsa_compile.explain(block, *blocks.attention_inputs(case, META, fp8=True), options={"target": "sm90"})
    return report.applied("skip_unread"), str(report)


def unedited(block, forward, *args):
    return forward(*args)


def also_returns_the_queries(block, forward, *args):
    return forward(*args), block.seen.pop()[:, -1] * 2


def makes_its_positions(block, forward, hidden, residual, picks, angles, batch, cache):
    return forward(hidden, residual, picks, angles, batch._replace(positions=batch.positions + 1), cache)


@pytest.mark.parametrize(
    ("edit", "tokens", "count", "text"),
    [
        (unedited, 4, 1, "queries are skipped"),
        (also_returns_the_queries, 1, 0, "queries have another reader"),
        (makes_its_positions, 1, 0, "positions are made in this graph"),
    ],
)
def test_the_indexers_queries_are_skipped_only_where_that_changes_nothing(edit, tokens, count, text):
    applied, report = outcome(edit, tokens)
    assert applied == count and text in report
