"""Tile sizes and splits by shape."""


def column_splits(rows: int, columns: int) -> int:
    """How many ways to split a GEMM of few tokens so that its tiles of 64 rows fill the GPU."""
    blocks, tiles = -(-columns // 128), -(-rows // 64)
    if tiles >= 96:
        return 1
    return max(n for n in range(1, 17) if blocks % n == 0 and (n == 1 or (n * tiles <= 264 and blocks // n >= 2)))
