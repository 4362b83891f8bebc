"""A GPU-native data loader for medical imaging."""
