"""Bayes factors of PyMC models, with one file for each kind: `fractional.py`, `training.py` and `ordinary.py`.

Start with `choice.py`, which picks the kind and runs it. `tempered.py` raises a model's likelihood to a power, and
`observations.py` counts the n in the fraction d/n.
"""
