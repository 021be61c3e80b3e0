"""Data sets: where they are, what they hold, and their images as uint8."""
