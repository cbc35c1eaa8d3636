"""Maximum likelihood on the observations that fit best, as a start that outliers cannot drag away."""

from collections.abc import Iterator

import numpy as np
import pytensor.tensor as pt

from pymc_scores.backend.compiled import compile_function
from pymc_scores.backend.graphs import frozen
from pymc_scores.estimation.losses import Loss
from pymc_scores.graph.parameters import Parameters
from pymc_scores.graph.probing import stabilised
from pymc_scores.smc.laplace import climb

SUBSETS = 10  # small random samples, of which some will hold no outlier
KEPT = 0.6
REFITS = 3
MOST_PARAMETERS = 10  # with more, a random subset is seldom free of outliers


def trimmed_fits(parameters: Parameters, losses: list[Loss], theta: np.ndarray) -> Iterator[np.ndarray]:
    """The best of the fits that begin at `theta`, at the initial values, and at fits to small random samples."""
    free = parameters.theta
    graphs = stabilised(frozen(parameters.in_theta([loss.density.log_density for loss in losses])), free)
    terms = -pt.concatenate([graph.ravel() for graph in graphs])
    kept = pt.vector(dtype="bool")
    mean = pt.where(kept, terms, 0).sum() / kept.sum()
    by_observation = compile_function([free], [terms], stable=True)
    objective = compile_function([free, kept], [mean, pt.grad(mean, free, disconnected_inputs="ignore")], stable=True)

    def fit(start: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        return climb(lambda at: [-part[None] for part in objective(at[0], chosen)], start, 1.0, 60)

    def concentrated(point: np.ndarray) -> tuple[float, np.ndarray]:
        for _ in range(REFITS):
            chosen = by_observation(point)[0].argsort().argsort() < KEPT * count
            point = fit(point, chosen)
        return float(np.nan_to_num(objective(point, chosen)[0], nan=np.inf, neginf=np.inf)), point

    rng = np.random.default_rng(0)
    count = len(by_observation(theta)[0])
    with np.errstate(all="ignore"):
        fits = [concentrated(theta), concentrated(parameters.start)]
        # The samples cost the most where they help the least: with many parameters, none is free of outliers.
        for _ in range(SUBSETS if theta.size <= MOST_PARAMETERS else 0):
            fits.append(concentrated(fit(fits[0][1], rng.permutation(count) < theta.size + 2)))
    yield fits[0][1]
    best = min(fits, key=lambda pair: pair[0])
    if best is not fits[0]:
        yield best[1]
