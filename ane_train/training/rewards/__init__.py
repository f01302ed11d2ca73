"""Rewards: the functions that score a model's replies."""
