"""Stage 5: keep what is wanted of the particles as they pass."""
