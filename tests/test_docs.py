import dataclasses
import re
from pathlib import Path

from dsa_compile.backends.checks.proven import PROVEN
from dsa_compile.backends.registry import TABLE, TRITON
from dsa_compile.compiler.options import Options

ROOT = Path(__file__).parents[1]


def text_of(page):
    return (ROOT / "docs" / page).read_text()


def cell(target, op):
    def marked(entry):
        provider = entry.partition("@")[0]
        has_run = op in PROVEN.get(target, {}).get(provider, ())
        mark = "**" if has_run else "" if provider in ("triton", "cuda") else "_"
        return f"{mark}{entry}{mark}"

    return ", ".join(map(marked, TABLE[target][op]))


def hardware_matrix():
    targets = [target for target in TABLE if target != "cpu"]
    rows = [["op", *(f"`{target}`" for target in targets)], ["---"] * (1 + len(targets))]
    rows += [[f"`{op}`", *(cell(target, op) for target in targets)] for op in TRITON]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_hardware_matrix_is_the_kernel_table():
    assert hardware_matrix() in text_of("hardware.md"), f"docs/hardware.md should hold:\n{hardware_matrix()}"


def test_every_pass_and_option_is_described_in_order():
    assert re.findall(r"^\| `(\w+)` \|", text_of("passes.md"), re.M) == list(Options().rewrites)
    assert re.findall(r"^\| `(\w+)` \|", text_of("options.md"), re.M) == [f.name for f in dataclasses.fields(Options)]


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
