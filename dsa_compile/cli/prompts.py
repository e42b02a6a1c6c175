"""From the command's prompts to token ids, and from tokens back to text."""

import functools
import json
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..formats.errors import DsaError
from ..model.source import Source

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
KEYS = {"prompt": "text", "prompt_ids": "a list of token ids", "messages": "a list of objects with a role"}
ROLES = ("system", "user", "assistant", "tool")


class Prompt(NamedTuple):
    where: str  # for messages
    key: str  # one of KEYS
    value: Any
    seed: int | None = None


def parse_ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise DsaError(f"--prompt-ids takes integers such as 1,2,3, got {text[:60]!r}") from None


def _kind(value: Any) -> str | None:
    if isinstance(value, str):
        return "prompt"
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        return "prompt_ids"
    is_chat = isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value)
    return "messages" if is_chat else None


def _parsed(text: str) -> Any:
    """Data frames write whole numbers with a point."""
    return json.loads(text, parse_float=lambda digits: int(x) if (x := float(digits)).is_integer() else x)


def _records(path: Path, text: str, lines: list[tuple[str, str]]) -> Iterator[tuple[str, Any]]:
    """A JSON value a line, or the entries of one array."""
    try:
        whole = _parsed(text)
    except (ValueError, RecursionError):
        whole = None
    if isinstance(whole, list) and whole and not _kind(whole):
        yield from ((f"{path}, entry {number}", entry) for number, entry in enumerate(whole, 1))
        return
    for where, line in lines if whole is None else [(lines[0][0], text)]:
        try:
            yield where, _parsed(line)
        except (ValueError, RecursionError) as error:
            raise DsaError(f"{where} is not a whole JSON value: {getattr(error, 'msg', error)}") from None


def _json_prompt(where: str, given: Any) -> Prompt:
    record = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {"prompt": given}
    keys = [key for key in KEYS if key in record]
    if len(keys) != 1:
        raise DsaError(
            f"{where} needs one of the keys {', '.join(KEYS)}, but has {', '.join(keys or record) or 'none'}"
        )
    value, seed = record[keys[0]], record.get("seed")
    if (kind := _kind(value)) is None or keys[0] not in ("prompt", kind):  # datasets put all three under `prompt`
        raise DsaError(f"{where}: {keys[0]} must be {KEYS[keys[0]]}, got {reprlib.repr(value)}")
    if seed is not None and type(seed) is not int:
        raise DsaError(f"{where}: seed must be an integer, got {reprlib.repr(seed)}")
    return Prompt(where, kind, value, seed)


def _is_record(line: str) -> bool:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and not record.keys().isdisjoint(KEYS)


def read_prompts(path: Path) -> Iterator[Prompt]:
    """A prompt a line, or JSON lines if the file's name or its first line says so. Blank lines are skipped."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise DsaError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise DsaError(f"{path} is not UTF-8 text, at byte {error.start}: save it as UTF-8") from None
    if "\0" in text:
        raise DsaError(f"{path} is not UTF-8 text, since it holds a NUL: save it as UTF-8")
    lines = [(f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise DsaError(f"{path} holds no prompt")
    if path.suffix.lower() in JSON_SUFFIXES or _is_record(lines[0][1]):
        return (_json_prompt(*record) for record in _records(path, text, lines))
    return (Prompt(where, "prompt", line) for where, line in lines)


class Codec:
    """The checkpoint's tokenizer, loaded on first use. A preset has no vocabulary, so a token is a byte of UTF-8."""

    def __init__(self, source: Source) -> None:
        self.folder = source.checkpoint.folder if source.checkpoint else None
        self.model_type = source.config.model_type

    @functools.cached_property
    def tokenizer(self) -> Any:
        assert self.folder is not None
        if not (self.folder / "tokenizer.json").exists():
            raise DsaError(f"text needs a tokenizer, but {self.folder} has no tokenizer.json: use --prompt-ids")
        from transformers import AutoConfig, AutoTokenizer

        try:  # only the config's type bears on the tokenizer, and transformers refuses some configs that we read
            config = AutoConfig.for_model(self.model_type)
            return AutoTokenizer.from_pretrained(self.folder, config=config, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises bare exceptions
            raise DsaError(f"cannot load the tokenizer in {self.folder}: {error}") from None

    def _chat(self, where: str, messages: list[dict[str, Any]]) -> list[int]:
        if self.folder is None or not self.tokenizer.chat_template:
            raise DsaError(f"{where} needs a chat template, but {self.folder or 'a preset'} has none")
        try:
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template may raise anything
            raise DsaError(f"the chat template fails on {where}: {error}") from None
        for message in messages:  # templates skip a role that they do not know, without a word
            if message["role"] not in ROLES and str(message.get("content")).strip() not in text:
                raise DsaError(
                    f"{where}: the chat template leaves out the role {message['role']!r}; try {', '.join(ROLES)}"
                )
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def encode(self, prompt: Prompt, chat: bool) -> list[int]:
        where, key, value, _ = prompt
        if key == "prompt_ids":
            return list(value)
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise DsaError(f"{where} is not valid UTF-8: {reprlib.repr(value)}") from None
        if key == "messages" or chat:
            return self._chat(where, value if key == "messages" else [{"role": "user", "content": value}])
        return list(self.tokenizer.encode(value) if self.folder else value.encode())

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        if self.folder is None:
            return bytes(min(token, 255) for token in tokens).decode(errors="replace")
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=not special))
