"""What the compiler did, and why."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..passes.context import KernelRecord, PassRecord, Site, WeightRecord

FORMAT_VERSION = 1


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


@dataclass
class Report:
    """The result of `explain`. Print it, or read `to_dict()`."""

    target: str
    _passes: list[PassRecord] = field(default_factory=list)
    _kernels: list[KernelRecord] = field(default_factory=list)
    _weights: list[WeightRecord] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)

    def _merge(self, other: "Report", prefix: str = "", timed: bool = True) -> None:
        """Add another graph's records, with `prefix` before their module paths."""

        def moved(records: Iterable[Any]) -> list[Any]:
            return [record._replace(where=".".join(filter(None, (prefix, record.where)))) for record in records]

        mine = {record.name: record for record in self._passes}
        for record in other._passes:
            if record.name not in mine:
                self._passes.append(mine.setdefault(record.name, PassRecord(record.name, skipped=record.skipped)))
            mine[record.name].sites += moved(record.sites)
            mine[record.name].declined += moved(record.declined)
            mine[record.name].seconds += record.seconds * timed
        self._kernels += moved(other._kernels)
        self._weights += moved(other._weights)
        self._notes += [note for note in other._notes if note not in self._notes]

    def applied(self, name: str) -> int:
        """How many sites a pass rewrote."""
        return {record.name: len(record.sites) for record in self._passes}[name]

    def to_dict(self) -> dict[str, Any]:
        def entry(record: PassRecord) -> dict[str, Any]:
            return {
                "name": record.name,
                "applied": len(record.sites),
                "sites": [{"where": s.where, "line": s.line, "rewrite": s.text, "lossy": s.lossy} for s in record.sites],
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
            "passes": [entry(record) for record in self._passes],
            "kernels": [kernel(record) for record in self._kernels],
            "weights": [record._asdict() for record in self._weights],
        }

    def __str__(self) -> str:
        def said(site: Site, verb: str = "") -> tuple[str, str]:
            return site.where, f"{verb}{site.text}{' [lossy]' * site.lossy}{f' ({site.line})' * bool(site.line)}"

        def chose(record: KernelRecord) -> tuple[str, str]:
            others = "".join(f"\n      not {provider}: {reason}" for provider, reason in record.rejected)
            return record.where, f"{record.op} -> {record.provider}{' [lossy]' * record.lossy}{others}"

        def block(title: str, rows: Iterable[tuple[str, str]]) -> list[str]:
            return [title, *(f"  {where}: {text}" for where, text in folded(rows))]

        lines = [f"target: {self.target}", *(f"note: {note}" for note in self._notes), ""]
        idle = [r.name for r in self._passes if not (r.sites or r.declined or r.skipped) and r.name != "lower"]
        for record in self._passes:
            if record.skipped:
                lines.append(f"{record.name}: skipped, {record.skipped}")
            elif record.sites or record.declined:
                counts = f"{len(record.sites)} applied" + f", {len(record.declined)} declined" * bool(record.declined)
                rows = [*map(said, record.sites), *(said(site, "declined: ") for site in record.declined)]
                lines += block(f"{record.name}: {counts} ({record.seconds * 1e3:.0f} ms)", rows)
        lines += [f"nothing to do: {', '.join(idle)}"] if idle else []
        if self._weights:
            lines += ["", *block("weights", ((w.where, f"{w.stored} -> {w.runs_in}: {w.why}") for w in self._weights))]
        return "\n".join(lines + (["", *block("kernels", map(chose, self._kernels))] if self._kernels else []))

    __repr__ = __str__
