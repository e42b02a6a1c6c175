"""The results' file. Each result is added as it comes, and replaces only the same result of an earlier run."""

import fcntl
import json
import os
from pathlib import Path
from typing import Any

from .tables import markdown

VERSION = 1


def read(folder: Path) -> dict[str, Any]:
    """{"version", "races": {title: {engine: {case: result}}}}"""
    path = folder / "results.json"
    if not path.exists():
        return {"version": VERSION, "races": {}}
    try:
        content = json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict) or content.get("version") != VERSION:
        raise ValueError(f"{path} does not hold results of version {VERSION}: choose another folder")
    return content


def add(folder: Path, title: str, engine: str, name: str, result: dict[str, Any]) -> None:
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        content = read(folder)
        content["races"].setdefault(title, {}).setdefault(engine, {})[name] = result
        for file, text in (("results.json", json.dumps(content)), ("results.md", markdown(content["races"]))):
            (folder / f"{file}.new").write_text(text)
            os.replace(folder / f"{file}.new", folder / file)
    finally:
        os.close(lock)
