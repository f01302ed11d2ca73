"""Many steps in a folder: setting a run up, the loop, resuming, and what a run records."""
