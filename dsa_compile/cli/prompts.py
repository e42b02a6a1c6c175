"""From the command's prompts to token ids, and from tokens back to text."""

import functools
import io
import json
import math
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..formats.errors import DsaError
from ..model.checkpoints.load_model import Source
from ..serving.settings import MAX_PROMPTS
from .chat import chat_text, unquoted

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
KEYS = {"prompt": "text", "prompt_ids": "a list of token ids", "messages": "a list of objects with a role"}
MAX_FILE_BYTES, MAX_PROMPT_CHARACTERS = 128 << 20, 16_000_000
PIECE = 100_000  # characters of a long text that are counted at a time


class Prompt(NamedTuple):
    where: str  # for messages
    key: str  # one of KEYS
    value: Any
    seed: int | None = None
    tools: list[dict[str, Any]] | None = None
    template_keywords: dict[str, Any] | None = None


def parse_ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise DsaError(f"--prompt-ids takes integers such as 1,2,3, got {text[:60]!r}") from None


def _whole(value: Any) -> Any:
    """Data frames write whole numbers with a point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _kind(value: Any) -> str | None:
    if isinstance(value, str):
        return "prompt"
    if isinstance(value, list) and value and all(type(_whole(item)) is int for item in value):
        return "prompt_ids"
    is_chat = isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value)
    return "messages" if is_chat else None


def _records(path: Path, text: str, lines: list[tuple[str, str]]) -> Iterator[tuple[str, Any]]:
    """A JSON value a line, or the entries of one array."""
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and lines[0][1].strip() in ("[", "{"):  # one value over many lines
            raise DsaError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}") from None
        whole = None
    if isinstance(whole, list) and whole and not _kind(whole):
        yield from ((f"{path}, entry {number}", entry) for number, entry in enumerate(whole, 1))
        return
    for where, line in lines if whole is None else [(lines[0][0], text)]:
        try:
            yield where, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise DsaError(f"{where} is not a whole JSON value: {getattr(error, 'msg', error)}") from None


def _json_prompt(where: str, given: Any) -> Prompt:
    record = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {"prompt": given}
    keys = [key for key in KEYS if key in record]
    if len(keys) != 1:
        raise DsaError(
            f"{where} needs one of the keys {', '.join(KEYS)}, but has {', '.join(keys or record) or 'none'}"
        )
    value, seed = record[keys[0]], _whole(record.get("seed"))
    if (kind := _kind(value)) is None or keys[0] not in ("prompt", kind):  # datasets put all three under `prompt`
        raise DsaError(f"{where}: {keys[0]} must be {KEYS[keys[0]]}, got {reprlib.repr(value)}")
    if seed is not None and type(seed) is not int:
        raise DsaError(f"{where}: seed must be an integer, got {reprlib.repr(seed)}")
    tools, keywords = (unquoted(record.get(key)) or None for key in ("tools", "chat_template_kwargs"))
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise DsaError(f"{where}: tools must be a list of objects, got {reprlib.repr(tools)}")
    if keywords and not isinstance(keywords, dict):
        raise DsaError(f"{where}: chat_template_kwargs must be an object, got {reprlib.repr(keywords)}")
    return Prompt(where, kind, list(map(int, value)) if kind == "prompt_ids" else value, seed, tools, keywords)


def _is_record(line: str) -> bool:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and not record.keys().isdisjoint(KEYS)


def read_prompts(path: Path) -> Iterator[Prompt]:
    """A prompt a line, or JSON lines if the file's name or its first line says so. Blank lines are skipped."""
    try:
        with path.open("rb") as file:  # a pipe has no size to ask for
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise DsaError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MB for a prompt file")
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except OSError as error:
        raise DsaError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise DsaError(f"{path} is not UTF-8 text, at byte {error.start}: save it as UTF-8") from None
    if "\0" in text:
        raise DsaError(f"{path} is not UTF-8 text, since it holds a NUL: save it as UTF-8")
    if text.count("\n") > 2 * MAX_PROMPTS:
        raise DsaError(f"{path} has more lines than the limit of {2 * MAX_PROMPTS}")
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
        self.model_type = str(source.checkpoint.raw_config.get("model_type")) if source.checkpoint else ""
        self.context = getattr(source.config, "max_position_embeddings", None) or math.inf

    @functools.cached_property
    def tokenizer(self) -> Any:
        assert self.folder is not None
        if not (self.folder / "tokenizer.json").exists():
            raise DsaError(f"text needs a tokenizer, but {self.folder} has no tokenizer.json: use --prompt-ids")
        from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PretrainedConfig

        try:  # only the config's type bears on the tokenizer, and transformers refuses some configs that we read
            config = AutoConfig.for_model(self.model_type) if self.model_type in CONFIG_MAPPING else PretrainedConfig()
            return AutoTokenizer.from_pretrained(self.folder, config=config, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises bare exceptions
            raise DsaError(f"cannot load the tokenizer in {self.folder}: {error}") from None

    def _chat(self, prompt: Prompt) -> str:
        if self.folder is None or not self.tokenizer.chat_template:
            raise DsaError(f"{prompt.where} needs a chat template, but {self.folder or 'a preset'} has none")
        return chat_text(self.tokenizer, prompt.where, prompt.value, prompt.tools, prompt.template_keywords or {})

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        if self.folder is None:
            return list(text.encode())
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _refuse_far_too_long(self, where: str, text: str) -> None:
        """Tokenizing takes hundreds of bytes a character, so a long text is first counted in pieces."""
        count = 0
        for start in range(PIECE, len(text), PIECE):
            count += len(self._ids(text[start - PIECE : start], add_special_tokens=False)) - 16  # a cut may add a few
            if count > self.context:
                raise DsaError(f"{where} is past the model's limit of {self.context} tokens (max_position_embeddings)")

    def encode(self, prompt: Prompt, chat: bool) -> list[int]:
        where, is_chat = prompt.where, prompt.key == "messages" or (chat and prompt.key == "prompt")
        if (prompt.tools or prompt.template_keywords) and not is_chat:
            raise DsaError(f"{where} has tools or chat_template_kwargs, which need messages, or text with --chat")
        if prompt.key == "prompt_ids":
            return list(prompt.value)
        if prompt.key == "prompt" and is_chat:
            prompt = prompt._replace(value=[{"role": "user", "content": prompt.value}])
        if (size := len(str(prompt.value))) > MAX_PROMPT_CHARACTERS:
            raise DsaError(f"{where} has {size} characters, but the limit is {MAX_PROMPT_CHARACTERS}")
        text = self._chat(prompt) if is_chat else prompt.value
        try:
            text.encode()
        except UnicodeEncodeError:
            raise DsaError(f"{where} is not valid UTF-8: {reprlib.repr(prompt.value)}") from None
        self._refuse_far_too_long(where, text)
        return self._ids(text, add_special_tokens=not is_chat)

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        if self.folder is None:
            return bytes(min(token, 255) for token in tokens).decode(errors="replace")
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=not special))
