"""Proper local scoring rules for PyMC."""

from pymc_scores import rules
from pymc_scores.errors import ScoreError, ScoreWarning

__all__ = ["ScoreError", "ScoreWarning", "rules"]
