"""Plans runs, carries them out, and resumes them."""
