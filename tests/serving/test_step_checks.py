"""A runner refuses what would make a step read or write the wrong memory."""

import pytest
import torch

import dsa_compile
from dsa_compile import Batch, DsaError, PagedCache, Runner


@pytest.fixture(scope="module")
def model():
    return dsa_compile.load_model("tiny", layers=2, dtype=torch.float32, device="cpu")


def step(model, position, request, slot, table):
    runner = Runner(model, dsa_compile.allocate_caches(model, 3), backend="eager")
    batch = Batch(*(torch.tensor([value]) for value in (position, request, slot)), torch.tensor(table))
    return runner.step(torch.tensor([7]), batch)


@pytest.mark.parametrize(
    ("position", "request_", "table"),
    [(64, 0, [[0, 3]]), (64, 0, [[-1, 1]]), (128, 0, [[0, 1]]), (0, 1, [[0, 1]]), (0, -1, [[0, 1]]), (-1, 0, [[0]])],
)
def test_a_token_that_sees_no_valid_page_is_refused(model, position, request_, table):
    with pytest.raises(DsaError, match=f"pages from 0 to 2 for all up to position {position} of request {request_}"):
        step(model, position, request_, 64, table)


def test_pages_that_no_token_sees_may_hold_anything(model):
    assert step(model, 63, 0, 63, [[0, -1], [-1, -1]]).equal(step(model, 63, 0, 63, [[0, 1], [2, 2]]))


def test_caches_may_be_cut_from_one_pool_but_not_overlap(model):
    first, second = dsa_compile.allocate_caches(model, 2)
    pool = torch.cat([first.latent.data, second.latent.data])

    def cut(start):
        parts = pool[:2], pool[start : start + 2]
        return [c._replace(latent=PagedCache(part, c.latent.layout)) for c, part in zip((first, second), parts)]

    Runner(model, cut(2), backend="eager")
    for caches in (cut(1), [first, first]):
        with pytest.raises(DsaError, match="caches of layers 0 and 1 share memory"):
            Runner(model, caches, backend="eager")
