"""A model on a device: its surfaces and programs, the passes forward and backward, and the self-test."""
