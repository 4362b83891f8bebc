"""The adapter for TorchIO 1.2: its datasets and queues, its transforms, and the nested form of its batches."""
