"""Translates MONAI's datasets and transforms in, and its metadata out. It is imported only once MONAI has been."""
