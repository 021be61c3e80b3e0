"""Builders of small data sets, checkpoints and runs that several test files use."""
