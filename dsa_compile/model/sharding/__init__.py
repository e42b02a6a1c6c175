"""Cut a planned model down to one rank's share, as its `tp_plan` says."""

from .modes import MODES, shard

__all__ = ["MODES", "shard"]
