"""Where to start the search for a minimum. Far from the data, many scores are flat."""

from collections.abc import Iterator

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.estimation.basins import first_guesses
from pymc_scores.estimation.losses import Loss
from pymc_scores.estimation.optimiser import Objective, equilibrated, minimise
from pymc_scores.estimation.scoring import pilot_terms
from pymc_scores.estimation.trimming import trimmed_fits
from pymc_scores.graph.parameters import Parameters, SmoothFunction

_RESTARTS = 3


def starts(objective: Objective, parameters: Parameters, losses: list[Loss]) -> Iterator[np.ndarray]:
    """Values of `theta`, the most promising first."""
    yield from _pilot_estimate(parameters, losses)
    yield from rival_starts(parameters, losses, parameters.start)
    yield parameters.start
    if parameters.logged.any():
        yield _newton_on_own_scale(objective, parameters.start, parameters.logged)
    rng = np.random.default_rng(0)
    for _ in range(_RESTARTS):
        step = rng.uniform(-1, 1, parameters.start.size)
        yield parameters.start + step
        yield parameters.start - step * 3
    yield from first_guesses(objective, parameters, losses)


def rival_starts(parameters: Parameters, losses: list[Loss], theta: np.ndarray) -> Iterator[np.ndarray]:
    """For a robust rule, fits to the bulk of the data. Outliers can make a minimum of their own."""
    has_likelihood = all(loss.scoring.normalised and loss.density.batch_ndim for loss in losses)
    if has_likelihood and any(loss.scoring.rule.expects_outliers for loss in losses):
        yield from trimmed_fits(parameters, losses, theta)


def _pilot_estimate(parameters: Parameters, losses: list[Loss]) -> Iterator[np.ndarray]:
    try:
        with parameters.model:
            pilots = [pilot_terms(loss.density, loss.scoring) for loss in losses]
        if all(pilot is None for pilot in pilots):
            return
        terms = [loss.terms if pilot is None else pilot for loss, pilot in zip(losses, pilots)]
        pilot_score = SmoothFunction(parameters.theta, parameters.in_theta(terms))
        search = minimise(pilot_score, parameters.start, parameters.transformed)
    except ScoreError:  # the pilot needs a derivative that the score does not
        return
    if search.status == "minimum":
        yield search.theta


def _newton_on_own_scale(objective: Objective, theta: np.ndarray, logged: np.ndarray) -> np.ndarray:
    """An exponential family's score is quadratic in its natural parameters, but not in their logs."""
    for _ in range(8):
        gradient = objective.total_and_gradient(theta)[1]
        # Far below its minimum, a parameter's curvature is lost in the rounding of this difference.
        hessian = objective.hessian(theta) - np.diag((gradient - 1e-12 * np.abs(gradient)) * logged)
        if not np.isfinite(hessian).all():
            break
        scale, values, vectors = equilibrated(hessian)
        if values[0] <= 0:
            break
        step = -(vectors / values) @ (vectors.T @ (gradient / scale)) / scale
        theta = theta + np.where(logged, np.log(np.maximum(1 + step, 1e-8)), step)
    return theta
