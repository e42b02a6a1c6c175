"""What the cases need of an engine. It runs in the process that times it, and is driven one step at a time."""

import abc
from pathlib import Path
from typing import Any

import torch

from .setups import GivenCheckpoint, Job, Setup

Prompt = list[int]


class Driver(abc.ABC):
    """A subclass starts its engine in `__init__`. All sampling is greedy, and no token ends an answer."""

    model: torch.nn.Module

    def __init__(self, folder: Path, setup: Setup | GivenCheckpoint, job: Job) -> None:
        self.setup, self.ours = setup, job.ours
        self.step_tokens = job.step_tokens or setup.sizes.max_num_batched_tokens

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

    @abc.abstractmethod
    def scores(self, prompt: Prompt, new: int) -> dict[str, list[Any]]:
        """Without the prefix cache: the answer's "tokens", and the log-probabilities of "prompt"[1:] and "answer"."""
