"""Settles the options that a run leaves open, and its length."""
