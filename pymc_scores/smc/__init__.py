"""Data-tempered sequential Monte Carlo, on arrays and callables. It knows nothing of PyMC."""
