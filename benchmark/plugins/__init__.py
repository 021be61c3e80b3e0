"""Finding, loading, fingerprinting and checking methods, built in or not."""
