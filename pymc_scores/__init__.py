"""Proper local scoring rules for PyMC."""

from pymc_scores import rules
from pymc_scores.errors import ScoreError, ScoreWarning
from pymc_scores.estimation.calibration import calibrate
from pymc_scores.estimation.estimate import ScoreEstimate
from pymc_scores.estimation.minimum import minimum_score
from pymc_scores.estimation.potential import ScorePotential, replace_likelihood, score

__all__ = [
    "ScoreEstimate",
    "ScorePotential",
    "calibrate",
    "minimum_score",
    "replace_likelihood",
    "score",
    "ScoreError",
    "ScoreWarning",
    "rules",
]
