"""A CPU worker in which our passes run and Inductor, which takes half a minute a graph, does not."""

from benchmarks.vllm_race.on_cpu import Worker
from tests.helpers import Rewriting, in_runner


class WithoutInductor(Worker):
    def load_model(self, **settings):
        with in_runner(Rewriting()):
            super().load_model(**settings)
