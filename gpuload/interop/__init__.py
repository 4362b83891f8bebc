"""Adapters, which take over the datasets and transforms of other libraries."""
