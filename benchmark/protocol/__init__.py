"""What a benchmark fixes, written as data, and the settings of a run."""
