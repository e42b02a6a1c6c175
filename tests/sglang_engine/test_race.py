"""The race's driver, on SGLang's own scheduler."""

import contextlib
import multiprocessing

from dsa_compile import Report
from dsa_compile.benchmarks.vllm_race import cases, checkpoint
from dsa_compile.benchmarks.vllm_race.setups import Job, RaceCase, Setup

SETUP = Setup("tiny", 2, 1)
DECODE = RaceCase("decode", 3, 70)


def drive(folder):
    from dsa_compile.benchmarks.vllm_race.sglang_driver import SglangDriver

    driver = SglangDriver(folder, SETUP, Job("sglang-dsa-auto", (DECODE,), step_tokens=64))
    timed = cases.decode(driver, DECODE, contextlib.nullcontext)  # it fails unless each step decodes all requests
    driver.abort_all()
    return timed, driver.scheduler.is_fully_idle(), driver.scores([*range(100, 170)], 3)


def test_the_driver_steps_aborts_and_scores(start, rewriting, tmp_path, monkeypatch):
    monkeypatch.setattr(rewriting, "rewrite", lambda *_: (None, None, Report("cpu")))  # other tests run the passes
    checkpoint.write(tmp_path, SETUP.config)
    with multiprocessing.get_context("fork").Pool(1) as pool:  # a scheduler keeps its state in globals
        timed, is_idle, scores = pool.apply(drive, [tmp_path])
    assert timed["tokens_a_step"] == 1 and is_idle
    assert scores["tokens"] == [170, 171, 172]  # the race's checkpoint counts
    assert len(scores["prompt"]) == 69 and len(scores["answer"]) == 3 and max(scores["prompt"]) < 0
