"""Our Triton kernels. Each public function takes the arguments of the op that it serves."""
