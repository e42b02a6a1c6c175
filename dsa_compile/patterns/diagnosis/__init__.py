"""Say what did not fuse, and why."""
