"""torch's own ops, computed so that a result's bits depend on its operands alone, and not on the tensors' sizes."""
