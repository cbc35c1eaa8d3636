"""Proper local scoring rules and objective Bayes factors for PyMC.

A scoring rule is a loss for a predictive distribution. A local one, such as the Hyvärinen score, needs no normalising
constant, so it works with improper priors and with unnormalised likelihoods.

`select` chooses among models, and `search` among the subsets of one model's terms. `minimum_score` and `ScorePotential`
estimate parameters by a score in place of the likelihood. `exact` has closed forms for Normal linear models. This file
only gathers the public names.
"""

from pymc_scores import exact, rules
from pymc_scores.comparison.averaging import average
from pymc_scores.comparison.bayes import bayes_factor
from pymc_scores.comparison.marginal import marginal_likelihood
from pymc_scores.comparison.scores import score_models
from pymc_scores.comparison.selection import select
from pymc_scores.comparison.table import ScoreFactor, compare, score_factor
from pymc_scores.errors import ScoreError, ScoreWarning
from pymc_scores.estimation.calibration import calibrate
from pymc_scores.estimation.minimum import minimum_score
from pymc_scores.estimation.potential import ScorePotential, replace_likelihood, score
from pymc_scores.graph.series import register_conditionals
from pymc_scores.plots.diagnostics import plot_diagnostics
from pymc_scores.plots.inclusion import plot_inclusion
from pymc_scores.plots.path import plot_score_path
from pymc_scores.plots.pointwise import plot_pointwise
from pymc_scores.plots.ranking import plot_compare
from pymc_scores.plots.verdict import plot_pit, plot_sensitivity
from pymc_scores.predictive.scores import joint_score, prequential_score
from pymc_scores.results.bayes_factor import BayesFactor
from pymc_scores.results.estimate import ScoreEstimate
from pymc_scores.results.marginal import MarginalLikelihood
from pymc_scores.results.plan import PlanSummary
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.search import Search
from pymc_scores.results.selection import Selection
from pymc_scores.subsets.run import search

__all__ = [
    "BayesFactor",
    "MarginalLikelihood",
    "PlanSummary",
    "ScoreError",
    "ScoreEstimate",
    "ScoreFactor",
    "ScorePotential",
    "ScoreResult",
    "ScoreWarning",
    "Search",
    "Selection",
    "average",
    "bayes_factor",
    "calibrate",
    "compare",
    "exact",
    "joint_score",
    "marginal_likelihood",
    "minimum_score",
    "plot_compare",
    "plot_diagnostics",
    "plot_inclusion",
    "plot_pit",
    "plot_pointwise",
    "plot_score_path",
    "plot_sensitivity",
    "prequential_score",
    "register_conditionals",
    "replace_likelihood",
    "rules",
    "score",
    "score_factor",
    "score_models",
    "search",
    "select",
]
