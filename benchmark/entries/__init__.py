"""Submissions: packing them, and checking them without running their code."""
