"""DeepSeek-V3, V3.2, GLM-5.x and their kin."""
