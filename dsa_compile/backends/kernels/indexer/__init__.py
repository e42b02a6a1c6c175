"""The indexer's scores, the top-k, and the slots of its picks."""
