"""Closed forms for Normal models. They take arrays, and need no PyMC model and no sampling.

Start with `design.py`, which reads one linear model, and `recursion.py`, which gives its predictive distributions.
`selection.py` and `bayes.py` do for design matrices what `pymc_scores.select` and `pymc_scores.bayes_factor` do for
PyMC models.
"""

from pymc_scores.exact.bayes import bayes_factor
from pymc_scores.exact.gaussian import gaussian_score
from pymc_scores.exact.linear import linear_score
from pymc_scores.exact.precision import tridiagonal_precision, wishart_precision
from pymc_scores.exact.selection import select
from pymc_scores.exact.subsets import compare_subsets

__all__ = [
    "bayes_factor",
    "compare_subsets",
    "gaussian_score",
    "linear_score",
    "select",
    "tridiagonal_precision",
    "wishart_precision",
]
