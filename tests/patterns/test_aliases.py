"""Views, writes and casts that a rewrite could lose sight of."""

import pytest
import torch
import torch.nn.functional as F

from dsa_compile import CacheLayout, PagedCache
from dsa_compile.extend import Pattern
from tests.helpers import Rewriting, compare
from tests.passes.test_concat_gemms import Projections
from tests.patterns import spellings, test_experts


def test_a_rotation_by_conjugates_turns_back():
    def there_and_back(x, turn):
        def rotated(x, turn):
            return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turn[:, None]).flatten(-2)

        return rotated(rotated(F.rms_norm(x, (8,)), turn), turn.conj())

    x, turn = torch.randn(3, 2, 8), torch.polar(torch.ones(3, 4), torch.randn(3, 4))
    torch.testing.assert_close(torch.compile(there_and_back, backend=Rewriting())(x, turn), F.rms_norm(x, (8,)))


@pytest.mark.parametrize("view", [torch.conj, torch._neg_view])
def test_a_write_through_a_conjugated_or_negated_view_is_declined(view):
    def run(cache, slots, values, x):
        view(cache)[slots] = values
        return F.rms_norm(x, (4,))

    cache, values = (torch.randn(n, 4, dtype=torch.complex64) for n in (5, 2))
    rewriting = compare(run, cache, torch.tensor([3, 0]), values, torch.randn(2, 4))
    assert rewriting.applied("cache_write") == 0 and "conjugated or negated" in rewriting.reasons("cache_write")


def test_reads_by_in_place_ops_see_the_cache_before_the_write():
    def run(cache, paged, total, slots, x):
        total -= cache
        padded = torch.ones(9, 4)
        padded[1:] = paged.data.flatten(0, 1)
        cache[slots] = x
        paged.write(slots, x)
        return total + 1, padded * 2

    paged = PagedCache(torch.randn(2, 4, 4), CacheLayout("plain", 4, 4))
    args = torch.randn(8, 4), paged, torch.randn(8, 4), torch.tensor([6, 2]), torch.randn(2, 4)
    assert compare(run, *args, inductor=True).applied("cache_write") == 2


def test_a_write_after_a_read_that_we_cannot_see_into_is_declined():
    def run(cache, slots, x):
        old = torch.vmap(torch.sin)(cache)
        cache[slots] = x
        return old

    rewriting = compare(run, torch.randn(5, 4), torch.tensor([3, 0]), torch.randn(2, 4))
    assert rewriting.applied("cache_write") == 0 and "before the write" in rewriting.reasons("cache_write")


def test_a_read_through_another_input_keeps_two_writes_apart():
    def run(x, same, cos, sin):
        a, b = x[:, :4].clone(), x[:, 4:].clone()
        x[:, :4] = a * cos - b * sin
        halfway = same + 1
        x[:, 4:] = b * cos + a * sin
        return halfway

    x, angles = torch.randn(3, 8), torch.randn(3, 4)
    assert compare(run, x, x.view(3, 8), angles.cos(), angles.sin()).applied("rope") == 0


LIBRARY = torch.library.Library("dsa_test", "FRAGMENT")
LIBRARY.define("quietly_halve(Tensor x) -> Tensor")
LIBRARY.impl("quietly_halve", lambda x: x.mul_(0.5).sum(), "CompositeImplicitAutograd")


@pytest.mark.parametrize(
    "write",
    [
        lambda x: F.batch_norm(x[1:] + 1, x[0], x.new_ones(24), training=True),
        lambda x: F.instance_norm(x[1:].T[None] + 1, x[0], x.new_ones(24)),
        lambda x: torch.ops.dsa_test.quietly_halve(x),
        lambda x: x.data.mul_(2),
    ],
)
def test_writes_that_no_schema_declares(write):
    model = Projections(lambda m, x: (m.q(x), write(x), m.k(F.rms_norm(x, (24,))), m.v(x))[::3])
    rewriting = compare(model, torch.randn(4, 24))
    assert rewriting.applied("concat_gemms") == 0 and "written in between" in rewriting.reasons("concat_gemms")


def test_a_returned_view_is_not_its_base():
    base, view = torch.compile(lambda x: ((y := F.rms_norm(x, (4,))), y[:]), backend=Rewriting())(torch.randn(2, 4))
    assert view.t_().shape == (4, 2) and base.shape == (2, 4)


def test_a_replacement_that_returns_its_argument_gives_a_copy():
    twice = Pattern("twice", lambda x: (x * 2).relu() * 0.5, {"x": "n"}, lambda x: x)

    def run(x):
        y = (x * 2).relu() * 0.5
        y[0] = -1
        return y

    assert compare(run, torch.rand(4), extensions=[twice]).applied("twice") == 1


def test_experts_run_in_the_dtype_of_the_source_whatever_the_result_is_cast_to():
    x, ids, weights, gate_up, down = test_experts.arguments()
    args = (x * 200).half(), ids, weights * 1e-4, gate_up.half(), down.half()

    def run(x, ids, weights, gate_up, down):
        return test_experts.stacked(x.float(), ids, weights, gate_up.float(), down.float()).half()

    assert run(*args).isfinite().all() and compare(run, *args, tolerance=2e-3).applied("moe") == 1


def test_queries_are_not_rounded_to_the_dtype_of_the_result():
    def run(q, table, picks):
        return spellings.unmasked(q, table[picks], None, None, 16).half()

    args = torch.randn(4, 3, 24) * 1e5, torch.randn(20, 24), torch.randint(20, (4, 6))
    assert compare(run, *args, tolerance=2e-3).applied("sparse_mla") == 1


def test_a_norm_in_float64_keeps_its_precision():
    assert compare(lambda x: spellings.rms(x.double()), torch.randn(3, 8), tolerance=1e-13).applied("rms_norm") == 1


def test_a_users_replacement_gets_its_arguments_as_the_source_casts_them():
    def formula(x):
        return (x * x).sqrt()

    options = {"extensions": [Pattern("length", formula, {"x": "n"}, formula)]}
    assert compare(lambda x: formula(x.float()).half(), torch.full((3,), 1e3).half(), **options).applied("length") == 1
