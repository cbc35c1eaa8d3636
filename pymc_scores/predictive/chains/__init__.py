"""Stage 4: run the particle sampler through the steps."""
