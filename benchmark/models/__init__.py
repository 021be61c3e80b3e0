"""Trained models: their file, and their use on new images."""
