"""The slow steps of a start, as records on the logger `dsa_compile.startup`."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

logger = logging.getLogger("dsa_compile.startup")
# For each step that is under way, the seconds that steps inside it have taken.
_INNER: ContextVar[list[float] | None] = ContextVar("inner", default=None)


@contextlib.contextmanager
def step(text: str) -> Iterator[None]:
    """Its record at the end has the `seconds` that no step inside it accounts for."""
    logger.debug("%s", text, extra={"begins": text})
    outer, start = _INNER.get(), time.perf_counter()
    inner: list[float] = []
    token = _INNER.set(inner)
    try:
        yield
    finally:
        _INNER.reset(token)
    seconds = time.perf_counter() - start
    if outer is not None:
        outer.append(seconds)
    logger.debug("%s took %.2f s", text, seconds, extra={"step": text, "seconds": seconds - sum(inner)})


@contextlib.contextmanager
def heard_by(listen: Callable[[logging.LogRecord], None]) -> Iterator[None]:
    handler, before = logging.Handler(), logger.level
    handler.emit = listen  # type: ignore[method-assign, assignment]
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)
