"""Text that came from a model, a file or an argument, made safe to show."""

import re
from typing import Any


def printable(text: str) -> str:
    """With the control characters that a terminal would act on written as escapes. Tabs and line ends stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def as_one_line(message: Warning | str, *_: Any, **__: Any) -> str:
    """For `warnings.formatwarning`: the line of source is of no use to someone who ran a command."""
    return f"warning: {printable(str(message))}\n"
