"""Helpers around training: previews, the comparison with the original recipe, and restoring predictions."""
