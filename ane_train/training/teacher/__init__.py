"""The frozen model that a student learns from."""
