"""What the compiler did, and why."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ...passes.records import KernelRecord, RewriteRecord, Site, WeightRecord
from ..order import PASS_OF
from .inventory import Collective, Leftover, StartedKernel, Unfused
from .page import render

FORMAT_VERSION = 1
MOST_PLACES = 5  # source lines that the summary lists for what is left to Inductor


def _ranges(numbers: list[int]) -> str:
    """Such as "3", or "[0-2,5]"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return text if text.isdigit() else f"[{text}]"


def folded(rows: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """(where, text) pairs, with those that differ only in a layer number made one."""
    layers: dict[tuple[str, str, str], list[int]] = {}  # by the path before the number, the path after it and the text
    for where, text in rows:
        if found := re.fullmatch(r"((?:[^.]*\.)*?)(\d+)(\..*|)", where):
            head, number, tail = found.groups()
            layers.setdefault((head, tail, text), []).append(int(number))
        else:
            layers.setdefault((where, "", text), [])
    return [
        (head + _ranges(numbers) + tail if numbers else head or "(top)", text)
        for (head, tail, text), numbers in layers.items()
    ]


def _counts(record: RewriteRecord) -> str:
    if record.skipped:
        return f"skipped, {record.skipped}"
    declined = f", {len(record.declined)} declined" if record.declined else ""
    return f"{len(record.sites)} applied{declined} ({record.seconds * 1e3:.0f} ms)"


def _counted(names: Iterable[str], most: int = 6) -> str:
    """Such as "mul x3, add"."""
    counts = Counter(names)
    shown = [f"{name} x{count}" if count > 1 else name for name, count in counts.most_common(most)]
    if len(counts) > most:
        shown.append(f"and {len(counts) - most} more")
    return ", ".join(shown)


def _marked(text: str, lossy: bool) -> str:
    return f"{text} [lossy]" if lossy else text


def _said(site: Site, verb: str = "") -> tuple[str, str]:
    """A site's place, and its text with the source line."""
    line = "" if site.text.endswith(site.line) else f" ({site.line})"
    return site.where, verb + _marked(site.text, site.lossy) + line


def _lines(record: RewriteRecord) -> list[tuple[str, str]]:
    return folded([*map(_said, record.sites), *(_said(site, "declined: ") for site in record.declined)])


def _section(title: str, rows: Iterable[tuple[str, str]]) -> list[str]:
    return [title, *(f"  {where}: {text}" for where, text in rows)]


def _rewrite_entry(record: RewriteRecord) -> dict[str, Any]:
    return {
        "name": record.name,
        "pass": PASS_OF.get(record.name, record.name),  # an extension is a pass by itself
        "applied": len(record.sites),
        "sites": [{"where": s.where, "line": s.line, "rewrite": s.text, "lossy": s.lossy} for s in record.sites],
        "declined": [{"where": s.where, "line": s.line, "reason": s.text} for s in record.declined],
        "seconds": record.seconds,
        "skipped": record.skipped,
    }


def _kernel_entry(record: KernelRecord) -> dict[str, Any]:
    rejected = [{"provider": provider, "reason": reason} for provider, reason in record.rejected]
    return record._asdict() | {"rejected": rejected}


@dataclass
class Report:
    """The result of `explain`. Print it, or read `to_dict()`."""

    target: str
    _rewrites: list[RewriteRecord] = field(default_factory=list)
    _kernels: list[KernelRecord] = field(default_factory=list)
    _weights: list[WeightRecord] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)
    _graphs: list[dict[str, Any]] = field(default_factory=list)
    _launches: list[StartedKernel] = field(default_factory=list)
    _left: list[Leftover] = field(default_factory=list)
    _unfused: list[Unfused] = field(default_factory=list)
    _collectives: list[Collective] = field(default_factory=list)
    _fallbacks: list[str] = field(default_factory=list)  # the notes that a real compile warns of
    _crashes: dict[str, str] = field(default_factory=dict)

    def _fall_back(self, note: str) -> None:
        """Note that some code goes to Inductor unread."""
        if note not in self._fallbacks:
            self._fallbacks.append(note)
            self._notes.append(note)

    def _merge(self, other: "Report", prefix: str = "", timed: bool = True) -> None:
        """Add another graph's records, with `prefix` before their module paths.

        A layer that repeats an earlier one is not `timed`: it adds no time and no pictures of its graph.
        """

        def moved(records: Iterable[Any]) -> list[Any]:
            return [record._replace(where=".".join(filter(None, (prefix, record.where)))) for record in records]

        mine = {record.name: record for record in self._rewrites}
        for record in other._rewrites:
            if record.name not in mine:
                mine[record.name] = RewriteRecord(record.name, skipped=record.skipped)
                self._rewrites.append(mine[record.name])
            total = mine[record.name]
            if not record.skipped and record.name not in self._crashes:
                total.skipped = None
            total.sites += moved(record.sites)
            total.declined += moved(record.declined)
            if timed:
                total.seconds += record.seconds
        self._graphs += [graph | {"title": prefix or graph["title"]} for graph in other._graphs if timed]
        self._kernels += moved(other._kernels)
        self._weights += moved(other._weights)
        self._launches += moved(other._launches)
        self._left += moved(other._left)
        self._unfused += moved(other._unfused)
        self._collectives += moved(other._collectives)
        self._crashes |= other._crashes
        self._fallbacks += [note for note in other._fallbacks if note not in self._fallbacks]
        self._notes += [note for note in other._notes if note not in self._notes]

    def applied(self, name: str) -> int:
        """How many sites a rewrite took."""
        return {record.name: len(record.sites) for record in self._rewrites}[name]

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "target": self.target,
            "notes": list(self._notes),
            "passes": [_rewrite_entry(record) for record in self._rewrites],
            "kernels": [_kernel_entry(record) for record in self._kernels],
            "weights": [record._asdict() for record in self._weights],
            "launches": [launch._asdict() | {"ops": list(launch.ops)} for launch in self._launches],
            "left_to_inductor": [leftover._asdict() for leftover in self._left],
            "unfused": [work._asdict() | {"passes": list(work.passes)} for work in self._unfused],
            "collectives": [collective._asdict() for collective in self._collectives],
        }

    def summary(self) -> str:
        """A few lines: the launches, what is left to Inductor, what is lossy, and each near miss."""
        lines = [f"target: {self.target}", *(f"note: {note}" for note in self._notes)]
        providers = _counted(launch.name.partition(":")[0] for launch in self._launches)
        lines.append(f"launches: {len(self._launches)} ({providers})" if self._launches else "launches: 0")
        if self._collectives:
            kinds, sent = _counted(c.op for c in self._collectives), sum(c.bytes_in for c in self._collectives)
            lines.append(f"collectives: {len(self._collectives)} ({kinds}), to which a rank hands {sent:,} bytes")
        lines += self._left_lines()
        lossy = [record.name for record in self._rewrites for site in record.sites if site.lossy]
        lossy += [kernel.op for kernel in self._kernels if kernel.lossy]
        lines.append(f"lossy: {_counted(lossy) or 'nothing'}")
        for record in self._rewrites:
            lines += [f"near miss: {record.name} in {where}: {text}" for where, text in self._near_misses(record)]
        return "\n".join(lines)

    def _left_lines(self) -> list[str]:
        """What is left to Inductor, for the source lines that have the most of it."""
        if not self._left:
            return ["left to Inductor: nothing"]
        lines = [f"left to Inductor: {len(self._left)} ops"]
        places = Counter(leftover.line for leftover in self._left)
        for line, _ in places.most_common(MOST_PLACES):
            ops = _counted(leftover.op for leftover in self._left if leftover.line == line)
            lines.append(f"  {line or '(no source line)'}: {ops}")
        if len(places) > MOST_PLACES:
            lines.append(f"  and at {len(places) - MOST_PLACES} more lines")
        return lines

    def _near_misses(self, record: RewriteRecord) -> list[tuple[str, str]]:
        """The sites that a rewrite declined, and the work of its kind that is left."""
        left = [Site(work.where, work.line, str(work)) for work in self._unfused if work.passes[0] == record.name]
        return folded(map(_said, [*record.declined, *left]))

    def _kernel_rows(self) -> list[list[str]]:
        """(where, op, provider, the providers passed over)."""
        cells = []  # joined by tabs, so that layers with the same choice fold into one row
        for kernel in self._kernels:
            passed_over = "\n".join(f"{provider}: {reason}" for provider, reason in kernel.rejected)
            cells.append((kernel.where, "\t".join([kernel.op, _marked(kernel.provider, kernel.lossy), passed_over])))
        return [[where, *text.split("\t", 2)] for where, text in folded(cells)]

    def to_html(self) -> str:
        """One self-contained page that steps through the rewrites, with the graph before and after each."""
        passes = [
            {"name": record.name, "applied": len(record.sites), "summary": _counts(record), "lines": _lines(record)}
            for record in self._rewrites
        ]
        content = {"target": self.target, "summary": self.summary(), "passes": passes}
        return render(content | {"kernels": self._kernel_rows(), "graphs": self._graphs})

    def __str__(self) -> str:
        lines = [self.summary(), ""]
        busy = [record for record in self._rewrites if record.sites or record.declined or record.skipped]
        for record in busy:
            lines += _section(f"{record.name}: {_counts(record)}", _lines(record))
        if idle := [record.name for record in self._rewrites if record not in busy and record.name != "lower"]:
            lines.append(f"nothing to do: {', '.join(idle)}")
        if self._weights:
            weights = folded((w.where, f"{w.stored} -> {w.runs_in}: {w.why}") for w in self._weights)
            lines += ["", *_section("weights", weights)]
        if self._collectives:
            moved = ((c.where, f"{c.op}, {c.bytes_in:,} bytes in, {c.bytes_out:,} out") for c in self._collectives)
            lines += ["", *_section("collectives", folded(moved))]
        kernels = [
            (where, f"{op} -> {provider}" + "".join(f"\n      not {other}" for other in others.splitlines()))
            for where, op, provider, others in self._kernel_rows()
        ]
        if kernels:
            lines += ["", *_section("kernels", kernels)]
        return "\n".join(lines)

    __repr__ = __str__
