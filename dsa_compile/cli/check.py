"""`dsa-compile check`."""

import math
import random
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from ..backends.targets import default_device
from ..formats.errors import DsaError
from ..model.checkpoints.load_model import Source
from ..serving.check.checkpoint import CheckpointCheck
from ..serving.check.report import BlockResult, CheckReport
from .prompts import Codec, Prompt, parse_ids
from .terminal import printable

CHARACTERS_PER_TOKEN = 32  # no more of a long text is read than this many for each token to check
CONTEXT = 4  # tokens: how one decodes depends on those before it


def _read(path: Path, characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(characters)
    except UnicodeDecodeError:
        raise DsaError(f"{path} is not UTF-8 text") from None
    except OSError as error:
        raise DsaError(f"cannot read {path}: {error.strerror}") from None


def _words(codec: Codec, ids: list[int]) -> list[str]:
    """What each token adds to the text. A character that spans several tokens goes to the last of them."""
    words, shown = [], 0
    for end in range(1, len(ids) + 1):
        start = max(0, shown - CONTEXT)
        before, after = (codec.decode(ids[start:stop], special=True) for stop in (shown, end))
        is_whole = not after.endswith("\ufffd") or end - shown >= CONTEXT
        words.append(after[len(before) :] if is_whole else "")
        shown = end if is_whole else shown
    return words


def write_page(path: Path, report: CheckReport, words: list[str]) -> None:
    try:
        path.write_text(report.to_html(words), encoding="utf-8", errors="replace")
    except OSError as error:
        raise DsaError(f"cannot write {path}: {error.strerror}") from None


def run(
    source: Source, text: str | None, text_file: Path | None, token_ids: str | None, notes: Console, **settings: Any
) -> tuple[CheckReport, list[str]]:
    """The report, and the checked tokens as words if they came from a text. Progress goes to `notes`."""
    if sum(given is not None for given in (text, text_file, token_ids)) > 1:
        raise DsaError("give only one of --text, --text-file and --prompt-ids")
    check, codec = CheckpointCheck(source, default_device(), **settings), Codec(source)
    characters = CHARACTERS_PER_TOKEN * check.most_tokens
    text = _read(text_file, characters) if text_file else text
    if text is not None:
        codec.context = math.inf  # a text that is too long is cut
        ids = codec.encode(Prompt("the text", "prompt", text[:characters]), chat=False)
    elif token_ids is not None:
        ids = parse_ids(token_ids)
    else:
        ids = random.Random(0).choices(range(source.config.vocab_size), k=check.most_tokens)
    ids = check.checked(ids)

    with Progress(console=notes, transient=True) as bar:
        task = bar.add_task("checking", total=None)

        def show(block: BlockResult, total: int) -> None:
            bar.update(task, advance=1, total=total)
            line = f"[{bar.tasks[0].completed:.0f}/{total}] {printable(block.name)} {'passes' if block.ok else 'fails'}"
            notes.print(line, markup=False, highlight=False, soft_wrap=True)

        report = check.run(ids, show)
    if text is None and token_ids is None:
        report.notes.append("the tokens are random, so the perplexities mean little: give --text-file")
    return report, [] if text is None else _words(codec, ids)
