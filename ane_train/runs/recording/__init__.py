"""Counts what a run does, and writes its folder."""
