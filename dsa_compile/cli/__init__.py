"""The `dsa-compile` command."""
