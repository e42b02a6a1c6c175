"""SGLang's calls that change the weights. Each writes in place, so captured CUDA graphs stay valid."""

from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.runtime_context import get_context

from ...formats.errors import DsaError
from ..update import WeightUpdate
from .checkpoints import fetch, plan_of, reader_of
from .refusals import LOAD_FORMATS

Outcome = tuple[bool, str]  # whether it succeeded, and a message. An exception would end the server


class Updater(WeightUpdater):
    def update_weights_from_disk(self, model_path: str, load_format: str | None, **_: Any) -> Outcome:
        """A whole checkpoint of the same model, or a LoRA adapter to merge into the last one."""
        if load_format not in (None, *LOAD_FORMATS):  # SGLang passes the server's own by default
            return False, f"the plugin does not support the load_format {load_format}"
        served, args = self.get_model(), resolving_view(get_context().server_args)
        try:
            served.source = reader_of(args).reload(
                WeightUpdate(served.plain.model),
                served.source,
                fetch=lambda: fetch(model_path, args, weights=True),
                plan=lambda source: plan_of(source, args, self.model_config.dtype),
            )
        except DsaError as error:
            return False, str(error)
        self.model_config.model_path = model_path
        load_config = self.get_model_runner().load_config
        self.update_model_fields(served, model_path=model_path, load_format=load_format, load_config=load_config)
        return True, "Succeeded to update model weights."

    def begin_weight_update(self) -> None:
        served = self.get_model()
        served.update = WeightUpdate(served.plain.model)

    def update_weights_from_tensor(self, named_tensors: Any, load_format: str | None = None) -> Outcome:
        if load_format not in (None, "flattened_bucket"):  # the others write as SGLang's own layers lay weights out
            return False, f"the plugin does not support the load_format {load_format}"
        try:
            return super().update_weights_from_tensor(named_tensors, load_format)
        except DsaError as error:
            return False, str(error)

    def end_weight_update(self, *, run_post_load: bool) -> str | None:
        """Returns why the update is incomplete, if it is."""
        served = self.get_model()
        update, served.update = served.update, None
        try:
            update.finish()
        except DsaError as error:
            return str(error)
        return None

    def update_weights_from_ipc(self, recv_req: Any) -> Outcome:
        return False, "the plugin does not support update_weights_from_ipc: use update_weights_from_tensor"
