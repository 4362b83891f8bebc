"""The tier on disk. docs/disk-cache.md describes its format."""
