"""Integrate out the Normal random effects of a linear mixed model, one group at a time.

In y[i] ~ Normal(a + u[g[i]] + v[g[i]]·x[i], σ), the rows of one group g share the effects (u[g], v[g]), and the groups
are independent. That is a state-space model in which the group plays the part of time, and the state (u[g], v[g]) is
drawn afresh at each time. So the Kalman filter gives each row's density, given the earlier rows of its group.

`grouping.py` finds the groups, each effect's prior, and its *loading* in a row, which is its coefficient in that row's
mean. The result is used only if it passes the numerical check in `rewritten`.

A model is held as its `Factors`: the log densities of its free and observed variables, as PyTensor graphs.
"""

import numpy as np
import pytensor.tensor as pt

from pymc_scores.graph.certificate import rewritten
from pymc_scores.graph.factors import Factors
from pymc_scores.graph.families import variance_of
from pymc_scores.graph.state_space import StateSpace
from pymc_scores.marginalise.discrete import discrete
from pymc_scores.marginalise.gaussian import mean_and_noise, sole_normal
from pymc_scores.marginalise.grouping import find_group_effects, indexed_gaussian_latents
from pymc_scores.marginalise.kalman import filtered


def without_group_effects(factors: Factors) -> Factors:
    """The model with its random effects integrated out, or the same model if it is not a linear mixed model."""
    observed = sole_normal(factors)  # This is None unless the model's only likelihood is a Normal or a LogNormal.
    # Discrete parameters are summed out later. That needs independent rows, and the rows of a group would not be.
    if observed is None or discrete(factors) or not indexed_gaussian_latents(factors, observed):
        return factors
    mean, noise = mean_and_noise(observed)
    effects = find_group_effects(factors, observed, mean, other=noise)
    if effects is None:
        return factors
    n_groups, width = effects.table.shape  # The width is the largest number of effects in a group.
    # The state moves by x ← Tx + c + N(0, W), and a row is offset + Zx + N(0, H). With T = 0, each group's state is
    # drawn afresh from its prior N(c, W).
    system = StateSpace(
        offset=effects.offset,
        Z=effects.loadings,
        H=variance_of(noise),
        T=pt.zeros((n_groups, width, width)),
        c=effects.prior_mean,
        W=effects.prior_covariance,
        times=effects.groups,
        size=width,
    )
    n_rows = len(observed.data)
    # `places` says which of the system's rows have data, and here all of them do.
    marginal = filtered(observed, system, effects.latents[0].name, places=np.arange(n_rows), length=n_rows)
    return rewritten(factors, effects.latents, [marginal], "for each group, by the Kalman filter")
