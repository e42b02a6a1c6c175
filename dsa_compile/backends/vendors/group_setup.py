"""Set a vendor's collective up on all ranks of a group, or on none.

Ranks need not compile at the same time, but they do call a collective together. So its first call is where they build
it, share a workspace, check it, and agree on whether it serves. Any of that may fail on one rank alone.
"""

import socket
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..checks.check import raised

# A library waits for its peers inside the driver too, as when it joins a multicast group. No message reaches it there.
WORKSPACE_SECONDS = 120


class _Message(NamedTuple):
    is_last: bool  # of its rank's step. Then `content` is why the step failed there, or None
    content: Any


def process_group(name: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


class SetupStep:
    """One step that all ranks take, and the communicator that it may use. That has FlashInfer's `CommBackend` methods.

    Every exchange is the same all-gather, and so is a rank's word that its step is over. So a rank that has failed
    meets its peers wherever they wait for it, and they give up too.
    """

    def __init__(self, group: str) -> None:
        self.ranks = process_group(group)
        self._turn = threading.Lock()
        self._ending: list[_Message] | None = None

    def _exchange(self, own: _Message) -> list[_Message]:
        with self._turn:
            if self._ending:
                return self._ending
            messages: list[Any] = [None] * self.ranks.size()
            dist.all_gather_object(messages, own, self.ranks)
            if any(message.is_last for message in messages):
                self._ending = messages
            return messages

    def Get_rank(self) -> int:
        return self.ranks.rank()

    def Get_size(self) -> int:
        return self.ranks.size()

    def allgather(self, data: Any) -> tuple[Any, ...]:
        messages = self._exchange(_Message(False, data))
        if self._ending:
            raise RuntimeError("another rank has given up")
        return tuple(message.content for message in messages)

    def bcast(self, data: Any, root: int) -> Any:
        return self.allgather(data)[root]

    def barrier(self) -> None:
        self.allgather(None)

    def Split(self, color: int, key: int) -> "SetupStep":
        """A library asks for the ranks of one pipeline stage, and these already are."""
        return self

    def end(self, failure: str | None) -> None:
        """Raises `Failed` on every rank if any has a failure."""
        messages = self._exchange(_Message(True, failure))
        for rank, (is_last, content) in enumerate(messages):
            if is_last and content:
                raise Failed(f"on rank {rank} {content}")
        if not all(message.is_last for message in messages):
            raise Failed("the ranks set it up in different ways")


class Failed(Exception):
    """All ranks raise this together, with the same reason. A step may also raise it for its own rank."""


def together(group: str, work: Callable[[SetupStep], Any], seconds: float | None = None) -> Any:
    """This rank's `work(step)`, if it returns on every rank. With `seconds`, it is left behind after so long."""
    step = SetupStep(group)
    outcome: list[tuple[Any, str | None]] = []
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> None:
        try:
            if device is not None:  # each thread has a current device of its own
                torch.cuda.set_device(device)
            outcome.append((work(step), None))
        except Exception as error:  # a kernel that does not build or launch here has failed too
            outcome.append((None, str(error) if isinstance(error, Failed) else raised(error)))

    if seconds is None:
        run()
    else:
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(seconds)
    result, failure = outcome[0] if outcome else (None, f"it was still waiting after {seconds} seconds")
    step.end(failure)
    return result


def shared_workspace(group: str, make: Callable[[SetupStep], Any], build: Callable[[], Any] = lambda: None) -> Any:
    """`make(step)`, for ranks on one machine. `build` comes first, since nvcc may take minutes.

    `make` runs on a thread of its own, so the workspace also lies outside the caller's memory pool.
    """

    def prepare(step: SetupStep) -> None:
        if len(set(step.allgather(socket.gethostname()))) > 1:
            raise Failed("its peers are on other machines")
        build()

    together(group, prepare)
    return together(group, make, WORKSPACE_SECONDS)


def require_close(error: float, allowed: float) -> None:
    if not error < allowed:
        raise Failed("it differs from the plain collective")


def seeded_rows(rows: int, width: int, seed: int, device: torch.device) -> torch.Tensor:
    """Normal values that any rank can make again, so that a check needs no other collective."""
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed), device="cpu").to(device)
