"""Put a conversation through a chat template. Templates drop what they do not know without a word: that is refused."""

import contextlib
import copy
import json
import re
from collections.abc import Callable
from typing import Any

from ..formats.errors import DsaError

Messages = list[dict[str, Any]]
ROLES = ("system", "user", "assistant", "tool")


def unquoted(value: Any) -> Any:
    """What a string of JSON holds. Any other value stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _with_parsed_arguments(messages: Messages) -> Messages:
    """OpenAI's API logs a tool call's arguments as a string of JSON, and most templates want the object."""
    messages = copy.deepcopy(messages)
    for calls in (message["tool_calls"] for message in messages if isinstance(message.get("tool_calls"), list)):
        for call in calls:
            function = call.get("function", call) if isinstance(call, dict) else None
            if isinstance(function, dict) and "arguments" in function:
                function["arguments"] = unquoted(function["arguments"] or {})
    return messages


def _text_of(where: str, content: Any) -> Any:
    """Content that is a list of parts as one text, joined as the engines join it."""
    if not isinstance(content, list):
        return content
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise DsaError(f"{where}: a message has a part that is not text, such as an image, which the model cannot read")
    return "\n".join(texts)


def _dropped_role(render: Callable[[Messages], str], messages: Messages) -> str | None:
    """A template may trim or quote a text, so marks take the texts' place. It may rightly cut the model's own turns."""
    marked, roles = [], {}
    for number, message in enumerate(messages):
        if message["role"] != "assistant" and message.get("content"):
            roles[mark := f"message{number}mark"] = str(message["role"])
            message = message | {
                "content": mark if isinstance(message["content"], str) else [{"type": "text", "text": mark}]
            }
        marked.append(message)
    found = set(re.findall(r"message\d+mark", render(marked)))
    return next((role for mark, role in roles.items() if mark not in found), None)


def chat_text(tokenizer: Any, where: str, messages: Messages, tools: Any, keywords: dict[str, Any]) -> str:
    def render(messages: Messages, tools: Any = tools) -> str:
        settings = {"add_generation_prompt": True, "tools": tools} | keywords | {"tokenize": False}
        try:
            return str(tokenizer.apply_chat_template(messages, **settings))
        except Exception as error:  # a template may raise anything
            raise DsaError(f"the chat template fails on {where}: {error}") from None

    def fits(spelling: Messages) -> bool:
        """A template for plain strings prints a list of parts as Python does."""
        parts = [message["content"] for message in spelling if isinstance(message.get("content"), list)]
        with contextlib.suppress(DsaError):
            text = render(spelling)
            return not any(str(each) in text for each in parts)
        return False

    joined = [m | {"content": _text_of(where, m["content"])} if "content" in m else m for m in messages]
    # Arguments stay a string only as a last resort: DeepSeek's templates take nothing else.
    spellings = _with_parsed_arguments(messages), _with_parsed_arguments(joined), messages
    messages = next(filter(fits, spellings), joined)
    text = render(messages)
    if tools and text == render(messages, tools=None):
        raise DsaError(f"{where}: the chat template leaves out the tools; describe them in a system message")
    if role := _dropped_role(render, messages):
        raise DsaError(
            f"{where}: the chat template leaves out the role {role!r}; the usual ones are {', '.join(ROLES)}"
        )
    return text
