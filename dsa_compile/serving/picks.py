"""Carry `generate`'s picks between the host and the steps.

An indexer's picks take far more memory than the caches do, so whole requests are kept on the host. The device holds
those of one prefill step, or of one burst of decode steps. On both, a token's picks lie side by side in one row.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats.errors import DsaError
from ..model import picks
from ..model.picks import FREE, Picks, RequestPicks
from ..model.protocol import Model, device_of, peers_of
from ..ops.batch import Batch
from .settings import Settings

NO_REQUEST = -1  # the number of a session's row that holds none


def _apart(rows: Tensor, points: Mapping[str, Picks]) -> dict[str, Tensor]:
    return dict(zip(points, rows.split([point.k for point in points.values()], -1)))


class PickLog:
    """What one call of `generate` is to record and to follow. Requests are known by their prompt's number."""

    def __init__(self, model: Model, prompts: Sequence[Sequence[int]], settings: Settings) -> None:
        self.device, self.peers = device_of(model), peers_of(model)
        self.rooms = [settings.room(prompt) for prompt in prompts]
        kind = settings.return_picks if isinstance(settings.return_picks, str) else None
        recorded = picks.require_picks(model, kind) if settings.return_picks else {}
        self.recorded = dict(sorted(recorded.items(), key=lambda item: item[1].kind))
        self.made: dict[int, Tensor] = {}

        given = [] if settings.picks is None else picks.checked_picks(model, settings.picks)
        if given and len(given) != len(prompts):
            raise DsaError(f"picks has {len(given)} entries, but there are {len(prompts)} prompts")
        points = picks.picks_of(model)
        self.followed = {name: points[name] for name in given[0]} if given else {}
        self.given = [torch.cat(list(each.values()), 1) for each in given]
        # Nothing that is returned depends on the picks of a request's last token.
        needed = (max(1, len(prompt) + settings.max_new_tokens - 1) for prompt in prompts)
        self.has_free_tokens = any(len(rows) < count for rows, count in zip(self.given, needed))

    @property
    def recorded_width(self) -> int:
        return sum(point.k for point in self.recorded.values())

    @property
    def followed_width(self) -> int:
        return sum(point.k for point in self.followed.values())

    def given_rows(self, number: int, start: int, count: int) -> Tensor:
        """A token with no given picks chooses freely. Where none matters, it takes picks that are valid anywhere."""
        rows = self.given[0][:0] if number == NO_REQUEST else self.given[number][start : start + count]
        if self.has_free_tokens:
            return F.pad(rows, (0, 0, 0, count - len(rows)), value=FREE)
        return torch.cat([rows, self.given[0][:1].expand(count - len(rows), -1)])

    def keep(self, number: int, start: int, rows: Tensor) -> None:
        """A later step runs the position of a rejected draft again, and so overwrites its picks."""
        if number not in self.made:
            self.made[number] = torch.empty(self.rooms[number], self.recorded_width, dtype=torch.int32, device="cpu")
        place = self.made[number][start : start + len(rows)]
        place.copy_(rows[: len(place)])

    @contextlib.contextmanager
    def step(self, given: Tensor | None) -> Iterator[None]:
        """Around a step of the model, for whose tokens `given` has a row each."""
        apart = {} if given is None else _apart(given, self.followed)
        by_point = {self.followed[name]: each for name, each in apart.items()}
        with picks.recording(self.recorded.values()), picks.following(by_point, self.has_free_tokens):
            yield

    def latest(self) -> Tensor:
        """Inside `step`: a row for each token. Each kind is joined first, as a cat of mixed dtypes is many kernels."""
        kinds = itertools.groupby(self.recorded.items(), key=lambda item: item[1].kind)
        return torch.cat([torch.cat([picks.made_by(*item) for item in items], 1).int() for _, items in kinds], 1)

    def _from_all_peers(self, lengths: Sequence[int]) -> Iterator[Tensor]:
        """Each request's rows in order. Peers were dealt the requests in turn."""
        for first in range(0, len(lengths), self.peers.size):
            counts, own = lengths[first : first + self.peers.size], first + self.peers.rank
            rows = self.made.pop(own)[: lengths[own]] if own < len(lengths) else torch.empty(0, self.recorded_width)
            if self.peers.size == 1:
                yield rows
                continue
            rows = F.pad(rows.int(), (0, 0, 0, max(counts) - len(rows))).to(self.device)
            yield from (each[:count] for each, count in zip(self.peers.gather(rows[None]).cpu(), counts))

    def results(self, lengths: Sequence[int]) -> list[RequestPicks]:
        """For so many tokens of each request: the path that it took, whether chosen or given."""
        results = []
        for number, rows in enumerate(self._from_all_peers(lengths)):
            taken = {
                name: each.clone(memory_format=torch.contiguous_format)
                for name, each in _apart(rows, self.recorded).items()
            }
            given = _apart(self.given[number][: len(rows)], self.followed) if self.given else {}
            for name in given.keys() & taken.keys():
                taken[name][: len(given[name])] = given[name]
            results.append(taken)
        return results


class PrefillPicks:
    """For a session whose rows hold the requests with these `numbers`."""

    def __init__(self, log: PickLog, numbers: Sequence[int]) -> None:
        self.log, self.numbers = log, numbers

    def _runs(self, batch: Batch) -> list[tuple[int, int, int]]:
        """The request's number, first position and length of each run of the step's tokens."""
        rows = batch.requests.masked_fill(batch.slots < 0, len(self.numbers))
        owners, counts = rows.unique_consecutive(return_counts=True)
        starts = batch.positions[counts.cumsum(0) - counts]
        numbers = [[*self.numbers, NO_REQUEST][row] for row in owners.tolist()]
        return list(zip(numbers, starts.tolist(), counts.tolist()))

    @contextlib.contextmanager
    def step(self, batch: Batch) -> Iterator[None]:
        log, runs = self.log, self._runs(batch)
        given = torch.cat([log.given_rows(*run) for run in runs]).to(log.device) if log.followed else None
        with log.step(given):
            yield
            made = log.latest().cpu().split([count for *_, count in runs]) if log.recorded else ()
        for (number, start, _), rows in zip(runs, made):
            if number != NO_REQUEST:
                log.keep(number, start, rows)


class DecodePicks:
    """Buffers with `span` positions for each of a session's rows, which a captured step reads and writes."""

    def __init__(self, log: PickLog, rows: int, span: int) -> None:
        self.log, self.span = log, span
        with torch.device(log.device):
            self.starts = torch.zeros(rows, dtype=torch.int64)
            self.made = torch.zeros(rows, span, log.recorded_width, dtype=torch.int32)
            self.given = torch.zeros(rows, span, log.followed_width, dtype=torch.int32)

    @contextlib.contextmanager
    def burst(self, places: Sequence[tuple[int, int]]) -> Iterator[None]:
        """Around some steps. `places` has the request's number and its next position, for each of the first rows."""
        log = self.log
        every_row = [*places, *[(NO_REQUEST, 0)] * (len(self.starts) - len(places))]
        self.starts.copy_(torch.tensor([start for _, start in every_row]))
        if log.followed:
            self.given.copy_(torch.stack([log.given_rows(number, start, self.span) for number, start in every_row]))
        yield
        if log.recorded:
            for (number, start), rows in zip(places, self.made[: len(places)].cpu()):
                log.keep(number, start, rows)

    @contextlib.contextmanager
    def step(self, batch: Batch) -> Iterator[None]:
        places = batch.requests, batch.positions - self.starts[batch.requests]
        with self.log.step(self.given[places] if self.log.followed else None):
            yield
            if self.log.recorded:
                self.made[places] = self.log.latest()
