"""GEMMs against stored weights."""
