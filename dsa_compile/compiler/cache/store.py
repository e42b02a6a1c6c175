"""The folder of compiled graphs. It has a file for each variant of each key, and a limit on their total size."""

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

logger = logging.getLogger("dsa_compile")
FORMAT_VERSION = 2
MOST_BYTES = 1 << 30
HEADER = f"dsa_compile graph, format {FORMAT_VERSION}\n".encode()


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dsa_compile")


def size() -> int:
    total = 0
    for file in root().rglob("*"):
        with contextlib.suppress(OSError):  # another process's draft has been renamed
            total += file.stat().st_size * file.is_file()
    return total


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("dsa: %s, so every start compiles again", message)


def _is_private(folder: Path) -> bool:
    """Entries are code, so nobody else may have been able to write them."""
    status = folder.stat()
    if os.name != "posix" or (status.st_uid in (0, os.getuid()) and not status.st_mode & 0o022):
        return True
    _warn_once(f"another user can write to {folder}")
    return False


def _sealed(key: str, content: bytes) -> bytes:
    return HEADER + hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> Iterator[bytes]:
    """The whole entries of this format. Any other file is passed over, and `write` replaces it."""
    graphs, start = root() / "graphs", len(_sealed(key, b""))
    try:
        files = sorted(graphs.glob(f"{key}-*.bin")) if _is_private(graphs) else []
    except OSError:
        return
    for file in files:
        try:
            data = file.read_bytes()
        except OSError:
            continue
        if data[:start] == _sealed(key, data[start:]):
            with contextlib.suppress(OSError):  # the folder of an image may be read-only
                os.utime(file)
            yield data[start:]


def _evict(graphs: Path) -> None:
    """Delete the files that were used longest ago, of whatever format, until the rest fit."""
    files = []
    for file in graphs.rglob("*"):
        with contextlib.suppress(OSError):  # another process was quicker
            if file.is_file():
                status = file.stat()
                files.append((status.st_mtime_ns, status.st_size, file))
    excess = sum(length for _, length, _ in files) - MOST_BYTES
    for _, length, file in sorted(files):
        if excess <= 0:
            break
        file.unlink(missing_ok=True)
        excess -= length


def write(key: str, variant: str, content: bytes) -> None:
    """A reader sees the whole entry or none. Writers of one variant bring the same code, so any of them may win."""
    graphs = root() / "graphs"
    try:
        graphs.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(graphs):
            return
        with tempfile.NamedTemporaryFile(dir=graphs, suffix=".draft", delete=False) as draft:
            draft.write(_sealed(key, content) + content)
        os.replace(draft.name, graphs / f"{key}-{variant}.bin")
        _evict(graphs)
    except OSError as error:
        _warn_once(f"{graphs} cannot be written to ({error.strerror})")
