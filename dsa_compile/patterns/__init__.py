"""Find formulas in a graph however they are spelled, and rewrite the graph safely."""
