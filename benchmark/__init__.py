"""clbench: benchmarks for continual learning with pre-trained vision models."""
