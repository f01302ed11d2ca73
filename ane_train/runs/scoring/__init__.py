"""Scores models on data, for `eval` and for exports."""
