"""Backbones by name or file, as timm models that return features."""
