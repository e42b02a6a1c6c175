"""A check's report as one HTML page. It has no script, and all that comes from a user or a model is escaped."""

import math
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .report import BlockResult, CheckReport

WIDTH, HEIGHT, LEFT, MARGIN = 900, 320, 56, 24  # of the plot, in pixels
SMALLEST, LARGEST = 1e-8, 1e2  # errors beyond these are drawn at the edge
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em; color: #1c2128 }
h1, p { overflow-wrap: anywhere } h1 { font-size: 1.3em } h2 { font-size: 1.1em; margin-top: 2em }
.pass, .fail { padding: .6em 1em; border-radius: 6px; font-weight: 600 }
.pass { background: #dafbe1 } .fail, tr.fails { background: #ffebe9 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; font-size: 13px }
th, td { text-align: left; padding: .2em .6em; border-bottom: 1px solid #d8dee4 }
svg { width: 100% } svg text { font-size: 12px; fill: #57606a }
.text { white-space: pre-wrap; font: 13px/1.6 ui-monospace, monospace }
"""


def _exponent(value: float) -> float:
    return math.log10(min(max(value, SMALLEST), LARGEST) if math.isfinite(value) else LARGEST)


def _plot(blocks: Sequence["BlockResult"], lines: dict[str, tuple[str, list[float]]], mark_failures: bool) -> str:
    """`lines` has a colour and a value for each block. The scale is logarithmic, and the first line gets dots."""
    exponents = [_exponent(value) for _, values in lines.values() for value in values]
    low, high = math.floor(min(exponents)), math.floor(max(exponents)) + 1

    def x_of(index: int) -> float:
        return round(LEFT + (WIDTH - LEFT - MARGIN) * (index + 0.5) / len(blocks), 1)

    def y_of(exponent: float) -> float:
        return round(MARGIN + (HEIGHT - 2 * MARGIN) * (high - exponent) / (high - low), 1)

    parts = []
    for exponent in range(low, high + 1):
        y = y_of(exponent)
        parts.append(f'<path d="M{LEFT} {y}H{WIDTH - MARGIN}" stroke="#d8dee4"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">1e{exponent}</text>')
    for index, anchor in {0: "start", len(blocks) - 1: "end"}.items():
        x = LEFT if anchor == "start" else WIDTH - MARGIN
        parts.append(f'<text x="{x}" y="{HEIGHT - 6}" text-anchor="{anchor}">{escape(blocks[index].name)}</text>')
    for number, (label, (colour, values)) in enumerate(lines.items()):
        points = " ".join(f"{x_of(index)},{y_of(_exponent(value))}" for index, value in enumerate(values))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="{LEFT + 200 * number}" y="14" style="fill:{colour}">&#9632; {label}</text>')
    colour, values = next(iter(lines.values()))
    for index, (block, value) in enumerate(zip(blocks, values)):
        radius, fill = (6, "#cf222e") if mark_failures and not block.ok else (3, colour)
        place = f'cx="{x_of(index)}" cy="{y_of(_exponent(value))}"'
        parts.append(f'<circle {place} r="{radius}" fill="{fill}"><title>{escape(str(block))}</title></circle>')
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img">{"".join(parts)}</svg>'


def _plots(blocks: Sequence["BlockResult"]) -> list[str]:
    own = {
        "compiled": ("#0969da", [block.error.value for block in blocks]),
        "what rounding explains": ("#8c959f", [block.error.explained for block in blocks]),
        "limit": ("#cf222e", [block.error.limit for block in blocks]),
    }
    drift = {
        "compiled": ("#0969da", [block.drift for block in blocks]),
        "what rounding explains": ("#8c959f", [block.explained_drift for block in blocks]),
    }
    return [
        "<h2>Each block's own error, given the plain model's input</h2>",
        _plot(blocks, own, mark_failures=True),
        "<h2>The error as it builds up through the model</h2>",
        _plot(blocks, drift, mark_failures=False),
    ]


def _table(blocks: Sequence["BlockResult"]) -> str:
    heads = "block", "error", "explained", "limit", "same picks (explained)", "verdict"
    rows = ["<tr>" + "".join(f"<th>{head}</th>" for head in heads) + "</tr>"]
    for block in blocks:
        figures = (f"{value:.2e}" for value in (block.error.value, block.error.explained, block.error.limit))
        cells = block.name, *figures, block.picks_text, "passes" if block.ok else str(block.closest)
        row = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
        rows.append(f'<tr class="{"passes" if block.ok else "fails"}">{row}</tr>')
    return f"<table>{''.join(rows)}</table>"


def _shaded_text(words: Sequence[str], divergences: Sequence[float]) -> str:
    """A token is shaded by the divergence of the prediction that it was to follow from, up to one nat."""
    spans = []
    for word, divergence in zip(words, [0.0, *divergences]):
        shade = 0.7 * math.sqrt(min(divergence, 1.0) if math.isfinite(divergence) else 1.0)
        style = f"background:rgba(207,34,46,{shade:.2f})"
        spans.append(f'<span style="{style}" title="KL {divergence:.2g}">{escape(word)}</span>')
    return f'<p class="text">{"".join(spans)}</p>'


def render(report: "CheckReport", words: Sequence[str]) -> str:
    body = [
        f"<h1>{escape(report.title)}</h1>",
        f'<p class="{"pass" if report.ok else "fail"}">{escape(report.verdict)}</p>',
        f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in report.summary())}</ul>",
    ]
    if report.blocks:
        body += [*_plots(report.blocks), "<h2>Blocks</h2>", _table(report.blocks)]
    if words:
        body += [
            "<h2>The text, shaded where the predictions differ</h2>",
            _shaded_text(words, report.token_divergences),
        ]
    head = f'<meta charset="utf-8"><title>dsa-compile check</title><style>{STYLE}</style>'
    return "\n".join(["<!doctype html>", f'<html lang="en"><head>{head}</head><body>', *body, "</body></html>\n"])
