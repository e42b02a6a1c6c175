"""Run a job on every rank: start the ranks on this machine, or join those that torchrun started."""

import contextlib
import gc
import os
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from ..formats.errors import DsaError
from ..model.ranks import ALONE, Ranks
from .terminal import as_one_line

MAX_LOCAL_RANKS = 128
Job = Callable[[Ranks], Any]
_OUTPUTS = [1]  # the last is the descriptor that standard output now has


def world_size(asked: int | None) -> int:
    """How many ranks there will be, given `--tp`."""
    if not dist.is_torchelastic_launched():
        size = local = 1 if asked is None else asked
    else:
        size, local = int(os.environ["WORLD_SIZE"]), local_ranks(1)
        if asked not in (None, size):
            raise DsaError(f"--tp is {asked}, but torchrun started {size} ranks")
    if local > MAX_LOCAL_RANKS:
        raise DsaError(f"{local} ranks on one machine are past the limit of {MAX_LOCAL_RANKS}")
    if size < 1:
        raise DsaError(f"--tp must be at least 1, got {size}")
    if 0 < (devices := torch.cuda.device_count()) < local:
        raise DsaError(f"{local} ranks need a GPU each, but this machine has {devices}")
    return size


def local_ranks(size: int) -> int:
    """How many of `size` ranks are on this machine."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if dist.is_torchelastic_launched() else size


@contextlib.contextmanager
def _descriptor_kept_clean() -> Iterator[None]:
    """gloo and NCCL print to the process's standard output, past `sys.stdout`."""
    _OUTPUTS.append(saved := os.dup(1))
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(_OUTPUTS.pop())


def standard_output() -> TextIO:
    """The command's own, while libraries are kept away from it."""
    return open(_OUTPUTS[-1], "w", errors="replace", closefd=False)


def _in_group(job: Job, local_rank: int, **rendezvous: Any) -> Any:
    with _descriptor_kept_clean():
        if torch.cuda.is_available():
            torch.cuda.set_device(local_rank)
            dist.init_process_group("nccl", device_id=torch.device("cuda", local_rank), **rendezvous)
        else:
            dist.init_process_group("gloo", **rendezvous)
        result = job(Ranks.of())
        gc.collect()  # NCCL does not shut down while a CUDA graph holds its collectives
        dist.destroy_process_group()  # not after an error: it would wait for ranks that are waiting for this one
    return result


def _started_rank(rank: int, size: int, job: Job, folder: Path) -> None:
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    sys.stdout = sys.stderr
    warnings.formatwarning = as_one_line
    try:
        result = _in_group(job, rank, store=dist.FileStore(str(folder / "store"), size), rank=rank, world_size=size)
    except DsaError as error:
        (folder / f"refusal_{rank}").write_text(str(error))
        raise
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))


def _start(job: Job, size: int) -> Any:
    with tempfile.TemporaryDirectory(prefix="dsa_ranks_") as name:
        folder = Path(name)
        try:
            mp.start_processes(_started_rank, (size, job, folder), size)  # when one fails, this ends the others
        except (mp.ProcessRaisedException, mp.ProcessExitedException) as error:
            if refusal := min(folder.glob("refusal_*"), default=None):
                raise DsaError(refusal.read_text()) from None
            raise SystemExit(f"error: rank {error.error_index} failed: {str(error).strip()}") from None
        return pickle.loads((folder / "result").read_bytes())


def run_on_ranks(job: Job, size: int) -> Any:
    """Rank 0's result. Under torchrun, where each rank is a command of its own, the others get None."""
    if size == 1:
        return job(ALONE)
    if not dist.is_torchelastic_launched():
        return _start(job, size)
    result = _in_group(job, int(os.environ["LOCAL_RANK"]))
    return result if os.environ["RANK"] == "0" else None
