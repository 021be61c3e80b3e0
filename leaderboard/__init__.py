"""Tables, plots and pages from results. Nothing here imports torch."""
