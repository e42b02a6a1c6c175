"""For the tests of patterns and passes."""

from collections.abc import Callable
from typing import Any

from .compiler.report.report import Report
from .compiler.verify.verify import verify

__all__ = ["assert_rewrites"]


def assert_rewrites(name: str, count: int, model: Callable[..., Any], /, *args: Any, **options: Any) -> Report:
    """Assert that the pass `name` rewrites `count` sites of `model(*args)`, and that every pass keeps the numbers."""
    result = verify(model, *args, options=options)
    if not result.ok:
        raise AssertionError(str(result))
    if result.report.applied(name) != count:
        raise AssertionError(f"{name} rewrote {result.report.applied(name)} sites, not {count}\n\n{result.report}")
    return result.report
