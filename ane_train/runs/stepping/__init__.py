"""The training loop, with its batches, its validations and its checks."""
