"""Read and rewrite a graph safely: what every pass uses."""
