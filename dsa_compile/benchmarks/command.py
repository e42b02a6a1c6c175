"""The command line of a benchmark that times a preset's kernels."""

import argparse

import torch

from ..backends.targets import default_device
from ..model.families.deepseek.config import PRESETS
from . import timing


def parser(description: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    result.add_argument("--model", default="deepseek-v3.2", choices=list(PRESETS))
    return result


def on_a_gpu(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, torch.device]:
    """The arguments and the GPU, whose bandwidth is printed since the floors follow it."""
    asked, device = parser.parse_args(), default_device()
    if device.type != "cuda":
        parser.error("it needs a GPU")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, {timing.bandwidth() / 1e6:.2f} TB/s", flush=True)
    return asked, device
