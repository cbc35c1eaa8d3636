"""Bayes factors of PyMC models: one file for each kind, behind the two functions of `choice`."""
