"""The dataset classes, which are presets over one cache."""
