"""What the compiler did, and why."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ...passes.records import KernelRecord, RewriteRecord, Site, WeightRecord
from .inventory import Collective, Leftover, Started, Unfused
from .page import render

FORMAT_VERSION = 1
MOST_PLACES = 5  # source lines that the summary lists for what is left to Inductor


def _ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for n in sorted(set(numbers)):
        runs[-1].append(n) if runs and runs[-1][-1] == n - 1 else runs.append([n])
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return text if text.isdigit() else f"[{text}]"


def folded(rows: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """(where, text) pairs, with those that differ only in a layer number made one."""
    groups: dict[tuple[str, str, str], list[int]] = {}
    for where, text in rows:
        found = re.fullmatch(r"((?:[^.]*\.)*?)(\d+)(\..*|)", where)
        key = (found[1], found[3], text) if found else (where, "", text)
        groups.setdefault(key, []).extend([int(found[2])] if found else [])
    return [(head + (_ranges(ns) if ns else "") + tail or "(top)", text) for (head, tail, text), ns in groups.items()]


def _summary(record: RewriteRecord) -> str:
    counts = f"{len(record.sites)} applied" + f", {len(record.declined)} declined" * bool(record.declined)
    return f"skipped, {record.skipped}" if record.skipped else f"{counts} ({record.seconds * 1e3:.0f} ms)"


def _at(site: Site) -> str:
    return "" if site.text.endswith(site.line) else f" ({site.line})"


def _counted(names: Iterable[str], most: int = 6) -> str:
    """Such as "mul x3, add"."""
    counts = Counter(names)
    shown = [name + f" x{count}" * (count > 1) for name, count in counts.most_common(most)]
    return ", ".join(shown + [f"and {len(counts) - most} more"] * (len(counts) > most))


def _lines(record: RewriteRecord) -> list[tuple[str, str]]:
    def said(site: Site, verb: str = "") -> tuple[str, str]:
        return site.where, f"{verb}{site.text}{' [lossy]' * site.lossy}{_at(site)}"

    return folded([*map(said, record.sites), *(said(site, "declined: ") for site in record.declined)])


@dataclass
class Report:
    """The result of `explain`. Print it, or read `to_dict()`."""

    target: str
    _rewrites: list[RewriteRecord] = field(default_factory=list)
    _kernels: list[KernelRecord] = field(default_factory=list)
    _weights: list[WeightRecord] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)
    _graphs: list[dict[str, Any]] = field(default_factory=list)
    _launches: list[Started] = field(default_factory=list)
    _left: list[Leftover] = field(default_factory=list)
    _unfused: list[Unfused] = field(default_factory=list)
    _collectives: list[Collective] = field(default_factory=list)
    _fallbacks: list[str] = field(default_factory=list)  # the notes that a real compile warns of
    _crashes: dict[str, str] = field(default_factory=dict)

    def _fall_back(self, note: str) -> None:
        if note not in self._fallbacks:
            self._fallbacks.append(note)
            self._notes.append(note)

    def _merge(self, other: "Report", prefix: str = "", timed: bool = True) -> None:
        """Add another graph's records, with `prefix` before their module paths."""

        def moved(records: Iterable[Any]) -> list[Any]:
            return [record._replace(where=".".join(filter(None, (prefix, record.where)))) for record in records]

        mine = {record.name: record for record in self._rewrites}
        for record in other._rewrites:
            if record.name not in mine:
                self._rewrites.append(mine.setdefault(record.name, RewriteRecord(record.name, skipped=record.skipped)))
            if not record.skipped and record.name not in self._crashes:
                mine[record.name].skipped = None
            mine[record.name].sites += moved(record.sites)
            mine[record.name].declined += moved(record.declined)
            mine[record.name].seconds += record.seconds * timed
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
        """How many sites a pass rewrote."""
        return {record.name: len(record.sites) for record in self._rewrites}[name]

    def to_dict(self) -> dict[str, Any]:
        def entry(record: RewriteRecord) -> dict[str, Any]:
            return {
                "name": record.name,
                "applied": len(record.sites),
                "sites": [
                    {"where": s.where, "line": s.line, "rewrite": s.text, "lossy": s.lossy} for s in record.sites
                ],
                "declined": [{"where": s.where, "line": s.line, "reason": s.text} for s in record.declined],
                "seconds": record.seconds,
                "skipped": record.skipped,
            }

        def kernel(record: KernelRecord) -> dict[str, Any]:
            return record._asdict() | {"rejected": [{"provider": p, "reason": why} for p, why in record.rejected]}

        return {
            "version": FORMAT_VERSION,
            "target": self.target,
            "notes": list(self._notes),
            "passes": [entry(record) for record in self._rewrites],
            "kernels": [kernel(record) for record in self._kernels],
            "weights": [record._asdict() for record in self._weights],
            "launches": [launch._asdict() | {"ops": list(launch.ops)} for launch in self._launches],
            "left_to_inductor": [leftover._asdict() for leftover in self._left],
            "unfused": [work._asdict() | {"passes": list(work.passes)} for work in self._unfused],
            "collectives": [collective._asdict() for collective in self._collectives],
        }

    def summary(self) -> str:
        """A few lines: the launches, what is left to Inductor, what is lossy, and each near miss."""
        providers = _counted(launch.name.partition(":")[0] for launch in self._launches)
        lines = [f"target: {self.target}", *(f"note: {note}" for note in self._notes)]
        lines.append(f"launches: {len(self._launches)}" + f" ({providers})" * bool(providers))
        if self._collectives:
            kinds, sent = _counted(c.op for c in self._collectives), sum(c.bytes_in for c in self._collectives)
            lines.append(f"collectives: {len(self._collectives)} ({kinds}), to which a rank hands {sent:,} bytes")
        lines.append(f"left to Inductor: {f'{len(self._left)} ops' if self._left else 'nothing'}")
        places = Counter(leftover.line for leftover in self._left)
        for line, _ in places.most_common(MOST_PLACES):
            lines.append(
                f"  {line or '(no source line)'}: {_counted(left.op for left in self._left if left.line == line)}"
            )
        lines += [f"  and at {len(places) - MOST_PLACES} more lines"] * (len(places) > MOST_PLACES)
        lossy = [record.name for record in self._rewrites for site in record.sites if site.lossy]
        lines.append(f"lossy: {_counted(lossy + [k.op for k in self._kernels if k.lossy]) or 'nothing'}")
        for record in self._rewrites:
            left = [Site(work.where, work.line, str(work)) for work in self._unfused if work.passes[0] == record.name]
            misses = folded((site.where, site.text + _at(site)) for site in (*record.declined, *left))
            lines += [f"near miss: {record.name} in {where}: {text}" for where, text in misses]
        return "\n".join(lines)

    def _kernel_rows(self) -> list[list[str]]:
        """(where, op, provider, the providers passed over)."""
        cells = (
            (k.where, "\t".join([k.op, k.provider + " [lossy]" * k.lossy, "\n".join(map(": ".join, k.rejected))]))
            for k in self._kernels
        )
        return [[where, *text.split("\t", 2)] for where, text in folded(cells)]

    def to_html(self) -> str:
        """One self-contained page that steps through the passes, with the graph before and after each."""
        passes = [
            {"name": record.name, "applied": len(record.sites), "summary": _summary(record), "lines": _lines(record)}
            for record in self._rewrites
        ]
        content = {"target": self.target, "summary": self.summary(), "passes": passes}
        return render(content | {"kernels": self._kernel_rows(), "graphs": self._graphs})

    def __str__(self) -> str:
        def block(title: str, rows: Iterable[tuple[str, str]]) -> list[str]:
            return [title, *(f"  {where}: {text}" for where, text in rows)]

        lines = [self.summary(), ""]
        busy = [record for record in self._rewrites if record.sites or record.declined or record.skipped]
        for record in busy:
            lines += block(f"{record.name}: {_summary(record)}", _lines(record))
        if idle := [record.name for record in self._rewrites if record not in busy and record.name != "lower"]:
            lines.append(f"nothing to do: {', '.join(idle)}")
        if self._weights:
            weights = folded((w.where, f"{w.stored} -> {w.runs_in}: {w.why}") for w in self._weights)
            lines += ["", *block("weights", weights)]
        if self._collectives:
            moved = ((c.where, f"{c.op}, {c.bytes_in:,} bytes in, {c.bytes_out:,} out") for c in self._collectives)
            lines += ["", *block("collectives", folded(moved))]
        kernels = [
            (where, f"{op} -> {provider}" + "".join(f"\n      not {other}" for other in others.splitlines()))
            for where, op, provider, others in self._kernel_rows()
        ]
        return "\n".join(lines + (["", *block("kernels", kernels)] if kernels else []))

    __repr__ = __str__
