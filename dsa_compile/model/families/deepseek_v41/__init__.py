"""DeepSeek-V4.1, text only."""
