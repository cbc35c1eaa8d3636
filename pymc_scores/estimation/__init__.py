"""Fit a model whose likelihood lacks its constant, by the least total score.

Start with `potential.py`, which puts a score into a PyMC model, and then `minimum.py`, which finds the estimate.
`sandwich.py` and `jackknife.py` give its covariance. `calibration.py` and `sampling.py` give a posterior of the same
spread.
"""
