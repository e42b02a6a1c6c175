"""FlashMLA."""
