"""Run a model's own `hidden_states` up to each of its blocks in turn, and leave the block to the caller.

That is how several runs of any model go through its layers side by side, though only one layer has weights.
"""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ...model.protocol import device_of


class Pause(NamedTuple):
    """The model is about to call this method of the module at `path`."""

    path: str
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.args, self.kwargs

    @property
    def name(self) -> str:
        return self.path if self.method == "forward" else f"{self.path}.{self.method}".removeprefix(".")


class _End(NamedTuple):
    result: Any
    error: BaseException | None


class _Abandoned(BaseException):
    """Unwinds a run that will not be resumed."""


CALL_IT = object()  # an answer to a pause: the model calls the method itself after all


class PausedRun:
    """`function` runs in a thread, since a call stack cannot be set aside otherwise. It and the caller take turns.

    It pauses at each of `stops`, which are a module's path and a method's name.
    """

    def __init__(self, model: nn.Module, stops: Sequence[tuple[str, str]], function: Callable[[], Any]) -> None:
        self._stops = [(path, model.get_submodule(path), method) for path, method in stops]
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._pauses: queue.SimpleQueue[Pause | _End] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(function, device_of(model)), daemon=True)
        self._thread.start()
        self.result: Any = None

    def _wait(self) -> Any:
        if (answer := self._answers.get()) is _Abandoned:
            raise _Abandoned
        return answer

    def _run(self, function: Callable[[], Any], device: torch.device) -> None:
        try:
            self._wait()
            with torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
                self._pauses.put(_End(function(), None))
        except BaseException as error:  # `resume` raises it in the caller's thread
            self._pauses.put(_End(None, error))

    def _pause(self, path: str, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._pauses.put(Pause(path, name, args, kwargs))
        answer = self._wait()
        return method(*args, **kwargs) if answer is CALL_IT else answer

    @contextlib.contextmanager
    def _stops_installed(self) -> Iterator[None]:
        """Only while it is this run's turn, so that the caller finds the model as it was."""
        before = [vars(module).get(name) for _, module, name in self._stops]
        for path, module, name in self._stops:
            vars(module)[name] = functools.partial(self._pause, path, name, getattr(module, name))
        try:
            yield
        finally:
            for (_, module, name), own in zip(self._stops, before):
                del vars(module)[name]
                if own is not None:
                    vars(module)[name] = own

    def resume(self, answer: Any = None) -> Pause | None:
        """Give the result of the last pause's call, and run to the next pause. None means that `result` is there."""
        with self._stops_installed():
            self._answers.put(answer)
            reached = self._pauses.get()
        if isinstance(reached, Pause):
            return reached
        if reached.error is not None:
            raise reached.error
        self.result = reached.result
        return None

    def close(self) -> None:
        self._answers.put(_Abandoned)
        self._thread.join()
