"""Helpers around training: the comparison with the original recipe, and restoring predictions."""
