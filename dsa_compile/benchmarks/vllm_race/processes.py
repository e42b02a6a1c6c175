"""Engines run side by side, as many as the GPU has memory for. While one times a case, all other processes pause."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, TextIO

Record = Callable[[str, str, dict[str, Any]], None]  # takes a process's name, a result's name and the result
AHEAD = 2  # engines that import their server while they wait for room


class Link:
    """An engine's side of its talk with the parent."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def _ask(self, question: str) -> None:
        self.connection.send((question,))
        self.connection.recv()

    def wait_for_room(self) -> None:
        self._ask("room")

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        self._ask("turn")
        try:
            yield
        finally:
            self.connection.send(("turn is over",))

    def started(self, facts: dict[str, Any]) -> None:
        self.connection.send(("started", facts))

    def report(self, name: str, result: dict[str, Any]) -> None:
        self.connection.send(("result", name, result))


class Task(NamedTuple):
    name: str
    function: Callable[..., None]
    args: tuple[Any, ...]
    environment: Mapping[str, str] = {}
    linked: bool = False  # the function takes a `Link` first
    gpu_bytes: float = 0
    needs: "Task | None" = None  # the task that writes an engine's checkpoint; it starts with the first that needs it
    clean_up: Callable[[], None] | None = None  # called once no engine needs this task's work any more


class Child:
    """A task in a process group of its own, so that the compilers it starts pause and end with it."""

    def __init__(self, task: Task, log: TextIO, epoch: float) -> None:
        self.task, self.name, self.asked, self.last_lines = task, task.name, "", list[str]()
        self.has_room = not task.linked  # only engines wait for it
        self.connection, theirs = Pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-uc", f"import {__name__}; {__name__}.serve({theirs.fileno()})"],
            env=os.environ | dict(task.environment) | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs.fileno()],
            process_group=0,
            text=True,
            errors="replace",
        )
        theirs.close()
        self.connection.send(task._replace(needs=None, clean_up=None))
        self.since = time.monotonic()  # moved on by the time for which it is paused
        self.copier = threading.Thread(target=self._copy, args=(log, epoch), daemon=True)
        self.copier.start()

    def _copy(self, log: TextIO, epoch: float) -> None:
        for line in filter(str.strip, self.process.stdout or ()):
            log.write(f"[{time.monotonic() - epoch:4.0f} s, {self.name}] {line}")
            self.last_lines = [*self.last_lines[-29:], line]

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def answer(self) -> None:
        self.asked = ""
        with contextlib.suppress(OSError):  # it has died, which the next look at it shows
            self.connection.send(None)

    def end(self) -> int:
        self.signal(signal.SIGKILL)
        status = self.process.wait()
        self.copier.join(5)
        return status


def serve(descriptor: int) -> None:
    """A child's main function. It skips the interpreter's shutdown, which an engine's threads can hold up."""
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    try:
        task = connection.recv()
        task.function(*[Link(connection)] * task.linked, *task.args)
        connection.send(("done",))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class Race:
    def __init__(self, log: TextIO, record: Record) -> None:
        self.log, self.record, self.epoch = log, record, time.monotonic()
        self.children: list[Child] = []
        self.needed: dict[str, Task] = {}  # those that have been started for an engine

    def _start(self, task: Task) -> Child:
        self.children.append(Child(task, self.log, self.epoch))
        return self.children[-1]

    def _listen(self, children: list[Child]) -> None:
        """Take what they have said. A forked process may keep a dead child's connection open, hence the poll."""
        wait([child.connection for child in children], timeout=1)
        for child in children:
            dead = child.process.poll() is not None
            try:
                kind, *content = child.connection.recv() if child.connection.poll() else ("died" if dead else "",)
            except (EOFError, OSError):
                kind = "died"
            if kind == "result":
                self.record(child.name, *content)
            elif kind == "started":
                self.record(child.name, "start", content[0] | {"start_s": time.monotonic() - child.since})
            elif kind in ("done", "died"):
                self.children.remove(child)
                status = child.end()
                if kind == "died":
                    error = f"its process ended with status {status}:\n{''.join(child.last_lines)}"
                    self.record(child.name, "start", {"error": error})
            elif kind:
                child.asked = kind

    def _time(self, child: Child, limit: float) -> None:
        others, start = [other for other in self.children if other is not child], time.monotonic()
        for other in others:
            other.signal(signal.SIGSTOP)
        child.answer()
        while child in self.children and child.asked != "turn is over":
            if time.monotonic() - start > limit:
                child.last_lines.append(f"It was killed after being timed for {limit:.0f} s.")
                child.signal(signal.SIGKILL)
            self._listen([child])
        for other in others:
            other.signal(signal.SIGCONT)
            other.since += time.monotonic() - start

    def _admit(self, queued: list[Task], gpu_bytes: float, at_once: int) -> None:
        """Give room to the engines that fit, in their order, and start more processes while few are waiting."""
        while True:
            for child in self.children:
                held = [other.task for other in self.children if other.has_room]
                running = sum(task.linked for task in held)
                fits = sum(task.gpu_bytes for task in held) + child.task.gpu_bytes <= gpu_bytes and running < at_once
                child.has_room |= fits or not running
            if not queued or sum(not child.has_room for child in self.children) >= AHEAD:
                return
            task = queued.pop(0)
            if task.needs and task.needs.name not in self.needed:
                self.needed[task.needs.name] = self._start(task.needs).task
            self._start(task)

    def _may_load(self, engine: Child) -> bool:
        needs = engine.task.needs
        is_ready = needs is None or all(child.name != needs.name for child in self.children)
        return engine.asked == "room" and engine.has_room and is_ready

    def _clean_up(self, engines: list[Task]) -> None:
        """`engines` have not ended yet."""
        for name in self.needed.keys() - {task.needs.name for task in engines if task.needs}:
            if clean_up := self.needed.pop(name).clean_up:
                clean_up()

    def run(self, helpers: list[Task], engines: list[Task], gpu_bytes: float, at_once: int, limit: float) -> None:
        """Helpers run beside the engines, for as long as any of those does."""
        queued = list(engines)
        try:
            for task in helpers:
                self._start(task)
            while unfinished := queued + [child.task for child in self.children if child.task.linked]:
                self._clean_up(unfinished)
                self._admit(queued, gpu_bytes, at_once)
                for child in list(self.children):
                    if self._may_load(child):
                        child.since = time.monotonic()
                        child.answer()
                    elif child.asked == "turn":
                        self._time(child, limit)
                self._listen(list(self.children))
        finally:
            for child in self.children:
                child.end()
