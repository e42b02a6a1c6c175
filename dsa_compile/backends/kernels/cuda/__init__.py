"""Our CUDA C++ kernels, built on first use with NVRTC, which CUDA builds of torch bring along."""
