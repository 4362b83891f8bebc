"""Runs a plan: fills the cache, works ahead of the loop, and launches batches."""
