"""Generates text with a KV cache, through the same ops and devices as training."""

from ane_train.inference.generator import Generator, generate

__all__ = ["Generator", "generate"]
