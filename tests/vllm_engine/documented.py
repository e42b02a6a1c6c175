"""The `vllm serve` and `sglang serve` commands in the README and the manual."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PRESET_OF = {
    "deepseek-ai/DeepSeek-V3.2": "deepseek-v3.2",
    "zai-org/GLM-5.2-FP8": "glm-5.2",
    "deepseek-ai/DeepSeek-V3.1": "deepseek-v3",
    "HuggingFaceTB/SmolLM2-135M-Instruct": None,
}
PLACEHOLDER = "FOLDER"


def _shell_lines(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)
    return [shlex.split(line, comments=True) for block in blocks for line in block.replace("\\\n", " ").splitlines()]


def commands():
    """Each one's variables, model and flags. A line of flags alone continues the first command of its page."""
    found = []
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        first = len(found)
        for words in _shell_lines(page):
            if "vllm" in words and words[(at := words.index("vllm")) + 1 :][:1] == ["serve"]:
                if words[at + 2] == PLACEHOLDER:
                    continue
                found.append((dict(word.split("=", 1) for word in words[:at]), words[at + 2], words[at + 3 :]))
            elif words and words[0].startswith("--") and len(found) > first:
                variables, model, flags = found[first]
                found.append((variables, model, flags + words))
    return found


def sglang_commands():
    """Each one's model and flags."""
    lines = (words for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) for words in _shell_lines(page))
    return [
        (words[4], words[5:]) for words in lines if words[:4] == ["DSA_SGLANG=1", "sglang", "serve", "--model-path"]
    ]
