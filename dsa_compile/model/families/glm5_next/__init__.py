"""GLM-5.3-Flash, text only."""
