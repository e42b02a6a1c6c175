"""Open the checkpoint that an engine serves, and reload it. This module imports no engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..formats.errors import DsaError
from ..model.checkpoints.checkpoint import Checkpoint
from ..model.checkpoints.load_model import Source
from ..model.checkpoints.lora import is_adapter
from .update import WeightUpdate

REGROUPING = (
    "MXFP8 weights are held as fp8_block, for the FP8 GEMMs. "
    """--model-loader-extra-config '{"weights": "mxfp8"}' keeps them as stored, with 16-bit activations."""
)
# Keys of a config that may differ between two saves of one model.
BOOKKEEPING = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "quantization_config", "use_cache"}
BOOKKEEPING |= {"eos_token_id", "eos_token_ids", "bos_token_id", "pad_token_id"}


def _check_same_model(served: Source, new: Source) -> None:
    """Only the weights of a running engine can change."""
    old_keys, new_keys = vars(served.config), vars(new.config)
    compared = [key for key in old_keys | new_keys if key not in BOOKKEEPING]
    if changed := [key for key in compared if old_keys.get(key) != new_keys.get(key)]:
        raise DsaError(f"{new.name} differs from the model being served in {', '.join(changed)}")


@dataclass(frozen=True)
class CheckpointReader:
    """Holds those settings of an engine that apply to every checkpoint that it reads."""

    weights: str | None
    overrides: Mapping[str, Any]
    model_class: str | None
    adapter: str | None
    on_gpu: bool
    log: Callable[[str], None]

    def open(self, folder: Path, adapter: Path | None = None) -> Source:
        """Without an `adapter`, the one that the engine was started with applies, if any."""
        source = Source.open(folder, self.weights, self.overrides, self.model_class, adapter=adapter or self.adapter)
        if self.on_gpu and not self.weights and source.checkpoint and source.checkpoint.can_regroup:
            source.checkpoint.regroups = True
            self.log(REGROUPING)
        return source

    def reload(
        self, update: WeightUpdate, served: Source, fetch: Callable[[], Path], plan: Callable[[Source], object]
    ) -> Source:
        """Read another checkpoint of the served model, or the served one again with a LoRA adapter merged in.

        `fetch` gives the folder of either. It runs inside the update, so all ranks hear if it fails on one.
        """
        source = served

        def open_checkpoint() -> Checkpoint:
            nonlocal source
            folder = fetch()
            source = self.open(Path(served.name), adapter=folder) if is_adapter(folder) else self.open(folder)
            _check_same_model(served, source)
            plan(source)  # refuses a checkpoint that lacks a weight
            assert source.checkpoint is not None
            return source.checkpoint

        update.reload(open_checkpoint)
        return source
