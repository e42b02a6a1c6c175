"""Benchmark rows as a table or a chart."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

Row = dict[str, Any]


def _names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in (*row["baselines"], *row["not_run"])))


def label(row: Row) -> str:
    context = f", {row['context'] // 1024}K" if row["context"] else ""
    name = " ".join(filter(None, (row["model"], f"tp {row['tp']}" * (row["tp"] > 1), row.get("block"))))
    return f"{name}, batch {row['batch']}{context}"


def table(rows: Sequence[Row], title: str) -> Table:
    out = Table("case", "dsa", "launches", "floor", *_names(rows), "row error", title=f"{title}, microseconds")
    for row in rows:
        others = [
            f"{row['baselines'][name]:.1f} ({row['baselines'][name] / row['us']:.2f}x)"
            if name in row["baselines"]
            else row["not_run"].get(name, "")
            for name in _names(rows)
        ]
        errors = ", ".join(f"{name} {error:.3f}" for name, error in row["errors"].items())
        out.add_row(label(row), f"{row['us']:.1f}", str(row["kernels"]), f"{row['floor_us']:.1f}", *others, errors)
    return out


def profile_table(row: Row) -> Table:
    out = Table("kernel", "microseconds", title=label(row))
    for name, us in row["profile"]:
        out.add_row(name, f"{us:.1f}")
    return out


def chart(rows: Sequence[Row], title: str, path: Path) -> None:
    """Each baseline's time as a multiple of ours."""
    from matplotlib.figure import Figure

    names = [name for name in _names(rows) if any(name in row["baselines"] for row in rows)]
    figure = Figure(figsize=(9, 1.2 + 0.2 * len(rows) * (len(names) + 2)), layout="constrained")
    axes, height = figure.subplots(), 1 / (len(names) + 2)
    for i, name in enumerate(["dsa", *names]):
        times = [row["us"] if i == 0 else row["baselines"].get(name, 0) for row in rows]
        bars = axes.barh(
            [y + i * height for y in range(len(rows))],
            [t / row["us"] for t, row in zip(times, rows)],
            height,
            label=name,
        )
        axes.bar_label(bars, [f"{t:.0f} µs" if t else "" for t in times], padding=2, fontsize=7)
    axes.set_yticks([y + len(names) * height / 2 for y in range(len(rows))], [label(row) for row in rows])
    axes.set(title=title, xlabel="time, as a multiple of dsa's (shorter is faster)")
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.legend()
    figure.savefig(path, dpi=110)
