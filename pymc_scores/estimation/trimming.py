"""Trimmed maximum likelihood, which gives a robust fit a starting point that outliers cannot drag away.

From some first guess, we keep the observations with the highest likelihood, fit the model to those alone, and repeat.
The result depends on the guess, so fits to a few small random samples are tried as guesses too: some of those samples
are likely to hold no outlier.

A point `theta` holds all the model's unconstrained parameters. `losses` has the log density of each observed variable.
"""

from collections.abc import Iterator

import numpy as np
import pytensor.tensor as pt

from pymc_scores.backend.compiled import compile_function
from pymc_scores.backend.graphs import frozen
from pymc_scores.estimation.losses import Loss
from pymc_scores.graph.parameters import Parameters
from pymc_scores.graph.probing import stabilised
from pymc_scores.smc.laplace import climb

KEPT = 0.6  # The share of the observations that is kept.
REFITS = 3  # How often the observations are chosen again and refitted.
STEPS_PER_FIT = 60
SUBSETS = 10  # The number of random samples. Each has two more observations than there are parameters.
MOST_PARAMETERS = 10  # With more parameters, such a sample is seldom free of outliers, so none is drawn.


def trimmed_fits(parameters: Parameters, losses: list[Loss], theta: np.ndarray) -> Iterator[np.ndarray]:
    """The trimmed fit that begins at `theta`, and then the best of those that begin elsewhere, if it is better."""
    free = parameters.theta
    log_densities = stabilised(frozen(parameters.in_theta([loss.density.log_density for loss in losses])), free)
    log_losses = -pt.concatenate([graph.ravel() for graph in log_densities])
    kept = pt.vector(dtype="bool")
    mean_loss = pt.where(kept, log_losses, 0).sum() / kept.sum()
    gradient = pt.grad(mean_loss, free, disconnected_inputs="ignore")
    loss_by_observation = compile_function([free], [log_losses], stable=True)
    mean_loss_and_gradient = compile_function([free, kept], [mean_loss, gradient], stable=True)
    n_observations = len(loss_by_observation(theta)[0])

    def fit(start: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """The maximum likelihood estimate from the observations that the mask `chosen` marks."""

        def log_likelihood(points: np.ndarray) -> list[np.ndarray]:
            # `climb` maximises, and passes a batch that holds one point.
            value, slope = mean_loss_and_gradient(points[0], chosen)
            return [-value[None], -slope[None]]

        return climb(log_likelihood, start, 1.0, STEPS_PER_FIT)

    def trimmed_fit(point: np.ndarray) -> tuple[float, np.ndarray]:
        """Trim and refit from `point`. Returns the mean loss of the observations that were kept, and the estimate."""
        for _ in range(REFITS):
            ranks = loss_by_observation(point)[0].argsort().argsort()
            chosen = ranks < KEPT * n_observations
            point = fit(point, chosen)
        value, _ = mean_loss_and_gradient(point, chosen)
        return float(np.nan_to_num(value, nan=np.inf, neginf=np.inf)), point

    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        first_loss, first_estimate = trimmed_fit(theta)
        others = [trimmed_fit(parameters.start)]
        if theta.size <= MOST_PARAMETERS:
            for _ in range(SUBSETS):
                in_sample = rng.permutation(n_observations) < theta.size + 2
                others.append(trimmed_fit(fit(first_estimate, in_sample)))
    yield first_estimate
    best_loss, best_estimate = min(others, key=lambda pair: pair[0])
    if best_loss < first_loss:
        yield best_estimate
