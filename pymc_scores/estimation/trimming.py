"""Trimmed maximum likelihood, which gives a robust fit a starting point that outliers cannot drag away.

From some first guess, we keep the observations with the highest likelihood, fit the model to those alone, and repeat.
The result depends on the guess, so fits to a few small random samples are tried as guesses too: some of those samples
are likely to hold no outlier.

A point `theta` holds all the model's unconstrained parameters. `losses` has a `Loss` for each observed variable, which
describes how it is scored. Only its log density is used here: the *loss* of an observation in this file is minus its
log likelihood, whatever the scoring rule of the fit.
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

# This share of the observations is kept, so up to 40% of them can be left out as outliers. It must be over a half, or
# the outliers alone could be fitted. The margin above a half makes the fit less noisy.
KEPT = 0.6
REFITS = 3  # The observations are chosen again and refitted this many times.
STEPS_PER_FIT = 60  # Each fit takes at most this many steps of BFGS, since the result is only a starting point.
SUBSETS = 10  # This many random samples are tried. Each has two more observations than there are parameters.
MOST_PARAMETERS = 10  # With more parameters, such a sample is seldom free of outliers, so none is drawn.


def trimmed_fits(parameters: Parameters, losses: list[Loss], theta: np.ndarray) -> Iterator[np.ndarray]:
    """The trimmed fit that begins at `theta`, and then the best of those that begin elsewhere, if it is better.

    The others begin at the model's initial values, and at the fits to random samples.
    """
    free = parameters.theta  # This is the symbolic vector, of which `theta` is one value.
    # The log densities become numerically stable graphs of that vector alone, with the present data as constants.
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

        return climb(log_likelihood, start, scales=1.0, steps=STEPS_PER_FIT)

    def trimmed_fit(point: np.ndarray) -> tuple[float, np.ndarray]:
        """Trim and refit from `point`. Returns the mean loss of the observations that were kept, and the estimate."""
        for _ in range(REFITS):
            ranks = loss_by_observation(point)[0].argsort().argsort()
            chosen = ranks < KEPT * n_observations
            point = fit(point, chosen)
        value, _ = mean_loss_and_gradient(point, chosen)
        # A mean loss of NaN or −∞ comes from a degenerate fit, which must not be chosen as the best.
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
