"""Check that a hand-written density suits its scoring rule: smooth, normalised, and on the right support.

Start with `density.py`, whose `check_density` decides which checks a rule needs and calls most of the other files. The
checks are numerical: they evaluate the density at chosen values of the data and the parameters. `base.py` describes the
interface through which they do so.
"""
