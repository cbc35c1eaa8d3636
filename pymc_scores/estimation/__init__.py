"""Fit a model whose likelihood lacks its normalising constant, by minimising a score in place of −log likelihood.

Start with `potential.py`, which puts a score into a PyMC model, and then `minimum.py`, which gives the estimate. The
other files fall into four groups:

- `scoring.py` builds the graph of a score, with `data.py`, `conditionals.py`, `locality.py`, `integrals.py` and
  `powers.py`. `losses.py` stores that graph in a model and reads it back.
- `fitting.py` finds the minimum, with `optimiser.py`, `starts.py`, `trimming.py`, `basins.py`, `edges.py` and
  `growth.py`.
- `sandwich.py` gives the estimate's covariance, with `clusters.py` and `jackknife.py`.
- `calibration.py` and `sampling.py` give a posterior that has this covariance.
"""
