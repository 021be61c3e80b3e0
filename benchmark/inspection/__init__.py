"""Looking inside methods: the conformance check, probes and feature similarity."""
