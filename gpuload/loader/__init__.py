"""The DataLoader: its order of samples, its iterators, and the making of batches."""
