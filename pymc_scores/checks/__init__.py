"""Check that a density which a user wrote is what a rule takes it for: smooth, normalised, and on the right support.

Start with `density.py`, which gives the one verdict and calls the other files. The checks are numerical, and work on
arrays and functions. `base.py` says what they need of a density.
"""
