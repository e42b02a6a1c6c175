"""The state of torch in which all our steps run."""

import contextlib
from collections.abc import Iterator

import torch

from ...formats.copies import manual_refresh


@contextlib.contextmanager
def as_in_steps() -> Iterator[None]:
    """SGLang loads, captures and serves in different modes of autograd, and Dynamo would compile again for each."""
    with torch.inference_mode(False), torch.no_grad(), manual_refresh():  # every update ends with a refresh
        yield
