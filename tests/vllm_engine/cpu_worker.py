"""A CPU worker in which our passes run and Inductor, which takes half a minute a graph, does not."""

import contextlib

from dsa_compile.benchmarks.vllm_race.on_cpu import Worker
from tests.helpers import Rewriting, in_runner


class WithoutInductor(Worker):
    def load_model(self, **settings):
        self.for_life = contextlib.ExitStack()  # a runner looks its backend up whenever it meets a block
        self.for_life.enter_context(in_runner(Rewriting()))
        super().load_model(**settings)
