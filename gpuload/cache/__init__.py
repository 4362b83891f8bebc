"""Where the results of a recipe's head are kept: VRAM, then host memory, then disk."""
