"""Adapters, which take over the datasets and transforms of other libraries. `protocol.py` says what each must do."""
