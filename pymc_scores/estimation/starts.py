"""Starting points for the search for the minimum of a model's total score.

Far from the data many scores are flat, so a search from the model's initial values may get nowhere. The caller tries
the points from `starts` in turn until one leads to a minimum. They are generated lazily, so the later ones cost nothing
if an earlier one works.

A point `theta` holds all the parameters, with the positive ones on the log scale, and `parameters.start` holds their
initial values. `objective` gives the total score and its derivatives at a point. `losses` has an entry for each scored
variable, with its log `density`, its `scoring` settings such as the rule, and the `terms` that add up to its score.
"""

from collections.abc import Iterator

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.estimation.basins import first_guesses
from pymc_scores.estimation.losses import Loss
from pymc_scores.estimation.optimiser import Objective, equilibrated, minimise
from pymc_scores.estimation.scoring import pilot_terms
from pymc_scores.estimation.trimming import trimmed_fits
from pymc_scores.graph.parameters import Parameters, SmoothFunction

_RESTARTS = 3  # The number of random directions in which the initial values are moved.
_NEWTON_STEPS = 8
ROUNDING = 1e-12  # The share of the gradient that is kept as curvature, in case rounding has cancelled the true one.
SMALLEST_FACTOR = 1e-8  # A Newton step that would make a positive parameter negative multiplies it by this instead.


def starts(objective: Objective, parameters: Parameters, losses: list[Loss]) -> Iterator[np.ndarray]:
    """Starting values of `theta`, the most promising first."""
    yield from _pilot_estimate(parameters, losses)
    yield from rival_starts(parameters, losses, parameters.start)
    yield parameters.start
    if parameters.logged.any():
        yield _newton_on_own_scale(objective, parameters.start, parameters.logged)
    rng = np.random.default_rng(0)
    for _ in range(_RESTARTS):
        # Each direction gives two starts: a near one, and one three times as far away on the opposite side.
        step = rng.uniform(-1, 1, parameters.start.size)
        yield parameters.start + step
        yield parameters.start - step * 3
    # The last resort is random points on the scale of the data.
    yield from first_guesses(objective, parameters, losses)


def rival_starts(parameters: Parameters, losses: list[Loss], theta: np.ndarray) -> Iterator[np.ndarray]:
    """Starting points that outliers have not affected, if a robust rule is used on normalised distributions.

    Outliers can give the score a local minimum of their own. These points are maximum likelihood fits to the bulk of
    the data, found from `theta` among other places.
    """
    # A fit to a part of the data needs a normalised density, and an axis of observations from which to leave some out.
    has_likelihood = all(loss.scoring.normalised and loss.density.batch_ndim for loss in losses)
    if has_likelihood and any(loss.scoring.rule.expects_outliers for loss in losses):
        yield from trimmed_fits(parameters, losses, theta)


def _pilot_estimate(parameters: Parameters, losses: list[Loss]) -> Iterator[np.ndarray]:
    """The minimum of a *pilot*: a score that is easier to minimise from afar, and has its minimum near the real one.

    The pilot is the negative log likelihood, or else the Hyvärinen score. Nothing is yielded if there is no pilot, or
    if its search fails.
    """
    try:
        with parameters.model:
            pilots = [pilot_terms(loss.density, loss.scoring) for loss in losses]
        if all(pilot is None for pilot in pilots):
            return
        terms = [loss.terms if pilot is None else pilot for loss, pilot in zip(losses, pilots)]
        pilot_score = SmoothFunction(parameters.theta, parameters.in_theta(terms))
        search = minimise(pilot_score, parameters.start, parameters.transformed)
    except ScoreError:
        # The pilot may need a derivative that PyTensor lacks, and that the real score does without.
        return
    if search.status == "minimum":
        yield search.theta


def _newton_on_own_scale(objective: Objective, theta: np.ndarray, logged: np.ndarray) -> np.ndarray:
    """The point reached by Newton steps in the positive parameters themselves, and not in their logs.

    The Hyvärinen score of an exponential family is quadratic in its natural parameters, so such a step can reach the
    minimum from afar. `logged` marks the entries of `theta` that are logs. For those, a step is a relative change.
    """
    for _ in range(_NEWTON_STEPS):
        gradient = objective.total_and_gradient(theta)[1]
        # For θ = log φ, the chain rule gives φ²·∂²S/∂φ² = ∂²S/∂θ² − ∂S/∂θ. Far below the minimum, the two terms are so
        # nearly equal that their difference is lost in rounding, so slightly less is subtracted.
        chain_rule_term = np.where(logged, gradient - ROUNDING * np.abs(gradient), 0.0)
        hessian = objective.hessian(theta) - np.diag(chain_rule_term)
        if not np.isfinite(hessian).all():
            break
        # The Hessian is rescaled to a unit diagonal, so that the parameters' units do not matter. Its eigenvalues are
        # in ascending order, so the first tells whether it is positive definite.
        scale, values, vectors = equilibrated(hessian)
        if values[0] <= 0:
            break
        step = -(vectors / values) @ (vectors.T @ (gradient / scale)) / scale  # This is −hessian⁻¹ · gradient.
        theta = theta + np.where(logged, np.log(np.maximum(1 + step, SMALLEST_FACTOR)), step)
    return theta
