"""The mean of each log prior under that prior itself, which gives its effect on an ordinary Bayes factor."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.replace import clone_replace

from pymc_scores.backend.compiled import evaluate
from pymc_scores.graph.families import family
from pymc_scores.predictive.integrate.sequential import Sequential
from pymc_scores.workers.settings import WITHOUT_C

DRAWS = 4000  # of each prior, and fewer where the model is so large that they would hold more than MOST_VALUES
MOST_VALUES = 2**20
FEWEST_POSSIBLE = 100  # a transform, such as an ordering, rejects the draws that it cannot take


def means_under_prior(model: Sequential, centre: np.ndarray) -> dict[str, float]:
    """Each variable is drawn with all the others held at `centre`. One that cannot be drawn is left out."""
    vector = model.model.graph.vector
    log_priors = model.log_priors
    as_written = np.ones(vector.size, bool)
    point = {vector.theta: centre, vector.as_written: as_written} | {o.value: o.data for o in model.model.observed}
    values = evaluate(vector.bind([p.value for p in vector.parameters]), point)
    fixed = {p.value: pt.constant(value) for p, value in zip(vector.parameters, values)}
    fixed |= {o.value: pt.constant(o.data) for o in model.model.observed}
    count = min(DRAWS, MOST_VALUES // max(vector.size, 1))

    means = {}
    for j, p in enumerate(vector.parameters):
        if p.name not in log_priors.names or family(p.dist) in ("Flat", "HalfFlat"):
            continue
        draws = [np.broadcast_to(value, (count, *np.shape(value))) for value in values]
        try:
            with WITHOUT_C:
                # One seed serves all the models, so that the error of a prior that they share cancels.
                dist = change_dist_size(clone_replace(p.dist, fixed), (count,), expand=True)
                draws[j] = pm.draw(dist, random_seed=0, mode="FAST_COMPILE")
        except NotImplementedError:
            continue
        theta = vector.unconstrain(draws, count)
        levels = log_priors(theta, as_written)[:, log_priors.names.index(p.name)]
        is_possible = np.isfinite(levels) & np.isfinite(theta).all(axis=1)
        if is_possible.sum() >= FEWEST_POSSIBLE:
            means[p.name] = float(levels[is_possible].mean())
    return means
