"""The target of each card, for `--target`."""

from ..backends.cards import target_named as target_named
