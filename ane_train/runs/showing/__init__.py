"""Shows a run as lines, as plots and to other tools."""
