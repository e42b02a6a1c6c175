"""Memory for what a vendor's kernel keeps between its calls."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Made = TypeVar("Made")


def outside_pools(allocate: Callable[[], Made]) -> Made:
    """`allocate()` on another thread, where the caller's memory pool does not apply.

    An engine's first steps may run in the pool of its weights. vLLM empties that pool in its sleep, and then reloads
    the weights alone. The other thread is also outside `inference_mode`, so later calls may write in either mode.
    """
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # a negative index changes nothing

    def on_this_device() -> Made:
        with torch.cuda.device(device):
            return allocate()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_this_device).result()
