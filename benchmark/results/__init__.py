"""The result format, its metrics and the scores derived from them."""
