"""The delta rule of linear attention, written out on plain tensors."""
