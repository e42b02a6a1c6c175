"""`dsa-compile check`: hold the compiled model to the plain one, on real weights, a layer at a time."""
