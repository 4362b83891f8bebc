"""Shows where the time of a training loop goes."""
