"""A torch.compile backend for DeepSeek Sparse Attention and mixture-of-experts models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backends.table import TARGETS as TARGETS
    from .compiler.report.explain import explain as explain
    from .compiler.report.report import Report as Report
    from .compiler.verify.verify import verify as verify
    from .formats.caches import CacheLayout as CacheLayout
    from .formats.copies import manual_refresh as manual_refresh
    from .formats.copies import refresh as refresh
    from .formats.errors import DsaError as DsaError
    from .model.caches import Compressed as Compressed
    from .model.caches import LayerCache as LayerCache
    from .model.caches import Paged as Paged
    from .model.caches import RequestState as RequestState
    from .model.caches import Windowed as Windowed
    from .model.checkpoints.load_model import load_model as load_model
    from .model.picks import ExpertPicks as ExpertPicks
    from .model.picks import IndexPicks as IndexPicks
    from .model.picks import record_picks as record_picks
    from .model.picks import replay_picks as replay_picks
    from .ops.batch import Batch as Batch
    from .ops.batch import PageTable as PageTable
    from .ops.storage import PagedCache as PagedCache
    from .ops.storage import StateCache as StateCache
    from .serving.arrange import arrange_weights as arrange_weights
    from .serving.caches import allocate_caches as allocate_caches
    from .serving.check.checkpoint import check_checkpoint as check_checkpoint
    from .serving.generate import generate as generate
    from .serving.runner import Runner as Runner
    from .serving.training import token_logprobs as token_logprobs
    from .serving.update import update_weights as update_weights

__version__ = "0.1.0"

# Imported on first use, so that `dsa-compile --help` does not wait for torch.
_HOMES = {
    "explain": "compiler.report.explain",
    "refresh": "formats.copies",
    "manual_refresh": "formats.copies",
    "verify": "compiler.verify.verify",
    "TARGETS": "backends.table",
    "Report": "compiler.report.report",
    "DsaError": "formats.errors",
    "load_model": "model.checkpoints.load_model",
    "arrange_weights": "serving.arrange",
    "update_weights": "serving.update",
    "generate": "serving.generate",
    "allocate_caches": "serving.caches",
    "Runner": "serving.runner",
    "Batch": "ops.batch",
    "PageTable": "ops.batch",
    "Paged": "model.caches",
    "Windowed": "model.caches",
    "Compressed": "model.caches",
    "RequestState": "model.caches",
    "LayerCache": "model.caches",
    "StateCache": "ops.storage",
    "PagedCache": "ops.storage",
    "CacheLayout": "formats.caches",
    "ExpertPicks": "model.picks",
    "IndexPicks": "model.picks",
    "record_picks": "model.picks",
    "replay_picks": "model.picks",
    "token_logprobs": "serving.training",
    "check_checkpoint": "serving.check.checkpoint",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
