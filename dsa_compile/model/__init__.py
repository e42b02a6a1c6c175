"""DeepSeek-V3.2 and GLM-5.x in plain PyTorch. Nothing here knows about the compiler."""
