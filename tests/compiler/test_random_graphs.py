"""Seeded slices of `programs.py` and `torch_samples.py`. DSA_FUZZ_SEEDS sets how many programs run."""

import os
import subprocess
import sys

import pytest

from dsa_compile.compiler.options import Options
from tests.compiler import programs

USUAL = 6 * len(programs.REWRITTEN)
SEEDS = range(int(os.environ.get("DSA_FUZZ_SEEDS", USUAL)))
# These need what the programs lack, and have tests of their own: experts that are arranged for Mega MoE, the option
# batch_invariant, windowed and compressed caches, a request's state, an indexer in two levels, or the CUDA GEMMs.
NOT_IN_THESE_PROGRAMS = {"lower", "fuse_all_to_all", "same_bits", "recurrences", "delta_layer", "preload_weights"}
NOT_IN_THESE_PROGRAMS |= {
    "joint_attention",
    "around_attention",
    "quantize_attention",
    "softmax_pool",
    "pool_stored_rows",
    "overlap_pooling",
    "gate_readers",
    "skip_unread",
    "block_indexer",
}


def test_random_programs_equal_eager_and_every_pass_fires_in_them():
    fired, unproven = set(), 0
    with programs.one_rank():
        for seed in SEEDS:
            route = "inductor" if seed % 71 == 1 else "dynamo" if seed % 7 == 0 else "recorded"
            _, verdict, passes = programs.check(seed, route)
            if verdict in ("differs", "crashes"):
                pytest.fail(f"{verdict}: {programs.valid_program(seed)[0]}")
            fired |= passes if verdict == "equal" else set()
            unproven += verdict != "equal"
    assert unproven <= len(SEEDS) // 100
    assert len(SEEDS) < USUAL or set(Options().rewrites) - fired == NOT_IN_THESE_PROGRAMS


def test_a_slice_of_torchs_own_samples():
    command = [sys.executable, "-m", "tests.compiler.torch_samples", "--batches", "12", "--inductor", "12"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0 and "placed: equal, rewritten" in run.stdout, run.stdout + run.stderr[-2000:]
