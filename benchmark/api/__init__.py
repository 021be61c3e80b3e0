"""The Python calls behind each command."""
