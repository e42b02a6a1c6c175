"""The manual's code runs, and its commands are ones that the program takes."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import typer

from dsa_compile.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
BLOCK = re.compile(r"(?P<excuse><!-- not run: .+ -->\n)?```(?P<language>\w+)\n(?P<code>(?s:.*?))```")


def blocks(page, language):
    return [found for found in BLOCK.finditer(PAGES[page].read_text("utf-8")) if found["language"] == language]


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block["code"].replace("\\\n", " ").splitlines()]
    return [line for line in lines if line.startswith("dsa-compile ")]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for number, block in enumerate(blocks(page, "python")):
        file = tmp_path / f"{page}_{number}.py"  # the compiler reads source lines
        file.write_text(block["code"], "utf-8")
        code = compile(block["code"], file, "exec")
        if not block["excuse"]:
            with torch.enable_grad():
                exec(code, names)


@pytest.mark.parametrize("line", [line for page in PAGES for line in commands(page)])
def test_a_command_has_only_flags_that_exist(line):
    _, name, *words = shlex.split(line, comments=True)
    flags = {flag for parameter in typer.main.get_command(app).commands[name].params for flag in parameter.opts}
    assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags | {"--help"}
