"""Watch a generation: end requests at stop strings, and show text as it comes."""

import bisect
import time
from collections.abc import Callable, Sequence
from typing import TextIO

from ..serving.scheduler import Request, Watcher
from .prompts import Codec
from .terminal import printable


class Output(Watcher):
    """Completions are shown in the prompts' order, so a later one waits until those before it have ended."""

    def __init__(self, codec: Codec, stops: Sequence[str], as_text: bool) -> None:
        self.codec, self.stops, self.as_text = codec, stops, as_text
        self.screen: TextIO | None = None
        self.clear: Callable[[], None] | None = None
        self.number, self.shown = 0, 0  # the completion that is being shown, and how many characters of it
        self.marks: list[tuple[float, int]] = []  # the time and the number of tokens, at each look

    def stream_to(self, screen: TextIO, clear: Callable[[], None]) -> None:
        """`clear` removes whatever stands in for the text until it begins."""
        self.screen, self.clear = screen, clear

    def _stops(self, tokens: Sequence[int]) -> bool:
        texts = (self.codec.decode(tokens, special) for special in (True, False))
        return any(stop in text for text in texts for stop in self.stops)

    def stop(self, tokens: Sequence[int], seen: int) -> int | None:
        if not self.stops:
            return None
        reach = max(len(stop.encode()) for stop in self.stops) + 4  # no token is shorter than a byte
        if not self._stops(tokens[max(0, seen - reach) :]):
            return None
        return next((length for length in range(seen + 1, len(tokens) + 1) if self._stops(tokens[:length])), None)

    def _end(self, text: str, done: bool) -> int:
        """Where the first stop string begins. Until the text is `done`, where one may yet turn out to."""
        end = min((at for stop in self.stops if (at := text.find(stop)) >= 0), default=len(text))
        if done:
            return end
        text = text[:end].rstrip("\ufffd").rstrip(" ")  # part of a character, or a space that punctuation may remove
        begun = (n for stop in self.stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
        return len(text) - max(begun, default=0)

    def _shown_length(self, tokens: Sequence[int], end: int) -> int:
        """How many of the first `end` characters of the text with its special tokens are left without them."""

        def length(count: int, special: bool = True) -> int:
            return len(self.codec.decode(tokens[:count], special))

        count = bisect.bisect_left(range(len(tokens)), end, key=length)  # the fewest tokens that reach `end`
        past_end = length(count) - end
        return max(length(count, special=False) - past_end, length(max(0, count - 1), special=False))

    def line(self, tokens: Sequence[int], done: bool = True) -> str:
        """A completion up to its stop string. Until it is `done`, without an end that may yet change."""
        if not self.as_text:
            return ",".join(map(str, tokens))
        text = self.codec.decode(tokens)
        end = self._end(text, done)
        marked = self.codec.decode(tokens, special=True) if self.stops else text
        if marked != text and (marked_end := self._end(marked, done)) < len(marked):
            end = min(end, self._shown_length(tokens, marked_end))
        return text[:end]

    def show(self, number: int, tokens: Sequence[int], done: bool) -> None:
        if self.clear is None or number != self.number:
            return
        self.clear()
        line = self.line(tokens, done)
        print(printable(line[self.shown :]), end="\n" * done, file=self.screen, flush=True)
        self.number, self.shown = (number + 1, 0) if done else (number, max(self.shown, len(line)))

    def update(self, requests: Sequence[Request]) -> None:
        self.marks.append((time.perf_counter(), sum(len(request.tokens) for request in requests)))
        for request in requests:
            self.show(request.number, request.tokens, request.done)

    def rate(self, start: float, total: int) -> str:
        """The first two looks follow compilation, so the rate is taken after them if there are more."""
        (first, before), (last, after) = self.marks[1] if len(self.marks) > 2 else (start, 0), self.marks[-1]
        rate = (after - before) / (last - first) * total / max(1, after)  # this rank may have seen only its own
        return f"{total} tokens in {last - start:.1f} s, {rate:.1f} tokens/s" + " once running" * bool(before)
