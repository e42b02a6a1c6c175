"""Our kernels by op, each beside its contract. A public function takes the arguments of the op that it serves."""
