"""DeepGEMM."""
