"""The backend: options, the pass driver, the report, and the way into Inductor."""
