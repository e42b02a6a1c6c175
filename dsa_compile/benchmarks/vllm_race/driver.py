"""What the cases need of an engine. It runs in the process that times it, and is driven one step at a time."""

import abc
from pathlib import Path
from typing import Any

import torch

from .setups import GivenCheckpoint, Job, Setup

Prompt = list[int]


class Driver(abc.ABC):
    """All sampling is greedy, and no token ends an answer."""

    model: torch.nn.Module

    def __init__(self, folder: Path, setup: Setup | GivenCheckpoint, job: Job) -> None:
        """A subclass starts its engine here."""
        self.setup, self.ours = setup, job.ours
        self.step_tokens = job.step_tokens or setup.sizes.max_num_batched_tokens

    @classmethod  # noqa: B027
    def prepare(cls, folder: Path, setup: Setup | GivenCheckpoint, job: Job) -> None:
        """Any part of starting that needs neither the GPU's memory nor the weights, but only config.json."""

    def prompt(self, seed: int, length: int) -> Prompt:
        """With the same seed, a shorter prompt is the beginning of a longer one."""
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(2, self.setup.vocab_size, (length,), generator=generator).tolist()

    @abc.abstractmethod
    def facts(self) -> dict[str, Any]:
        """What the results record of the engine, such as its version."""

    @abc.abstractmethod
    def add(self, prompt: Prompt, new: int) -> str:
        """Queue a request for `new` tokens, and return its name."""

    @property
    @abc.abstractmethod
    def busy(self) -> bool:
        """Whether a request is unfinished."""

    @abc.abstractmethod
    def step(self) -> dict[str, int]:
        """Run one step. How many tokens each request got; those that got none are left out."""

    @abc.abstractmethod
    def abort_all(self) -> None:
        """Leave the engine idle, also after a case has failed."""

    def generate(self, prompts: list[Prompt], new: int) -> None:
        for prompt in prompts:
            self.add(prompt, new)
        while self.busy:
            self.step()

    def start_all(self, prompts: list[Prompt], new: int) -> None:
        """Queue requests, and step until each has its first token."""
        waiting = {self.add(prompt, new) for prompt in prompts}
        while waiting:
            waiting -= self.step().keys()

    @abc.abstractmethod
    def scores(self, prompt: Prompt, new: int) -> dict[str, list[Any]]:
        """Without the prefix cache: the answer's "tokens", and the log-probabilities of "prompt"[1:] and "answer"."""
