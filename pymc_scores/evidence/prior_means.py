"""The mean of each variable's log prior density under that prior itself, by drawing from it.

It shows how much a prior bears on an ordinary Bayes factor. Suppose that a prior π is raised to a power near 1, and
normalised again. The log marginal likelihood then changes at the rate E[log π | data] − E[log π]. The first mean comes
from the posterior, and this file finds the second.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.replace import clone_replace

from pymc_scores.backend.compiled import evaluate
from pymc_scores.graph.families import family
from pymc_scores.predictive.integrate.sequential import Sequential
from pymc_scores.workers.settings import WITHOUT_C

DRAWS = 4000  # of each prior
MOST_VALUES = 2**20  # a large model gets fewer draws, so that draws × parameters stays within this
# A transform, such as an ordering, cannot take every draw. A prior with fewer usable draws than this gets no mean.
FEWEST_POSSIBLE = 100


def means_under_prior(model: Sequential, centre: np.ndarray) -> dict[str, float]:
    """E[log π] for each variable of a compiled model, by name.

    Each variable is drawn from its prior with all the others held at `centre`, an unconstrained parameter vector.
    Latent variables, discrete variables, flat priors and priors that PyMC cannot draw from are left out.
    """
    # `model.model` holds the graphs that were compiled. Its vector maps between the variables and their unconstrained
    # coordinates.
    vector = model.model.graph.vector
    log_priors = model.log_priors  # It has a column for each of its `names`, which omit latent and discrete variables.
    as_written = np.ones(vector.size, bool)  # Each hierarchy stays centred or non-centred, as the user wrote it.
    point = {vector.theta: centre, vector.as_written: as_written} | {o.value: o.data for o in model.model.observed}
    # These are the variables' values at `centre`, on their natural scales.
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
            with WITHOUT_C:  # Compiling C code would take longer than the draws do.
                # One seed serves all the models, so that the error of a prior that they share cancels.
                dist = change_dist_size(clone_replace(p.dist, fixed), (count,), expand=True)
                draws[j] = pm.draw(dist, random_seed=0, mode="FAST_COMPILE")
        except NotImplementedError:
            continue
        theta = vector.unconstrain(draws, count)
        log_densities = log_priors(theta, as_written)[:, log_priors.names.index(p.name)]
        is_possible = np.isfinite(log_densities) & np.isfinite(theta).all(axis=1)
        if is_possible.sum() >= FEWEST_POSSIBLE:
            means[p.name] = float(log_densities[is_possible].mean())
    return means
