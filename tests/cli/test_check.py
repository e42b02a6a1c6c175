"""`dsa-compile check`."""

import json
from html.parser import HTMLParser

import pytest

from dsa_compile.ops.indexer import indexer
from tests.helpers import Rewriting, in_runner
from tests.serving.test_check import LLAMA, bad_indexer

TEXT = "</p><script>alert(1)</script> & <img src=x onerror=alert(2)> stays text, in 中文 and with 🙂 too."
TINY = "tiny", "--layers", 1, "--dtype", "float32"
PROSE = """A compiler turns a program that people can read into one that a machine can run. It must not change what the
program means. To make sure of that, we run both programs on the same input, and compare what they give at each step."""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_it_shows_progress_and_writes_json_and_a_page(command, tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    with in_runner(Rewriting()):
        status, out, err = command("check", *TINY, "--text-file", tmp_path / "text", "--json", "--html", tmp_path / "p")
    found, page = json.loads(out), Page((tmp_path / "p").read_text("utf-8"))
    assert (status, found["version"], found["ok"], found["tokens"], found["top_k"]) == (
        0,
        1,
        True,
        len(TEXT.encode()),
        16,
    )
    assert found["blocks"][0]["picks"][0]["value"] == 1 and "[2/2] model.layers.0.feed_forward passes" in err
    assert TEXT in page.text and "polyline" in page.tags and page.tags.isdisjoint({"script", "img"})


def test_a_fault_is_named_and_the_status_is_1(command):
    with in_runner(Rewriting(extensions=[bad_indexer()])):
        status, out, _ = command("check", *TINY, "--tokens", 64)
    assert status == 1 and "the tokens are random" in out
    assert out.splitlines()[-1].startswith(f"FAIL: the models first part in model.layers.0, at {indexer.name}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text", "too short"], "the text has 9 tokens, but the check needs 24 or more"),
        (["--text", TEXT, "--prompt-ids", "1,2"], "give only one of"),
        (["--text-file", "absent.txt"], "cannot read absent.txt"),
        (["--html", "absent/page.html"], "--html needs a file in an existing folder"),
    ],
)
def test_bad_input_has_status_2(command, flags, message):
    status, out, err = command("check", "tiny", *flags)
    assert (status, out) == (2, "") and message in err


def test_a_trained_model_passes(command):
    with in_runner(Rewriting()):
        status, out, err = command(
            "check", "HuggingFaceTB/SmolLM2-135M-Instruct", "--model-class", LLAMA, "--text", PROSE, "--json"
        )
    if "the hub did not supply it" in err:
        pytest.skip("SmolLM2 cannot be downloaded")
    found = json.loads(out)
    assert status == 0 and len(found["blocks"]) == 30 and 5 < found["perplexity"]["compiled"] < 60, err
