"""log m(y) − log ∫πLᵇ, by tempering the likelihood from the power b to 1."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from pymc_scores.errors import Announcer, ScoreError, for_each
from pymc_scores.graph.likelihood import Schedule
from pymc_scores.predictive.chains.posterior import FractionalPosterior, Order
from pymc_scores.predictive.chains.sampler import Sampler
from pymc_scores.predictive.integrate.sequential import Sequential, Sequentials
from pymc_scores.predictive.observers.health import sampler_warnings
from pymc_scores.predictive.options import Compute
from pymc_scores.predictive.prequential import CHAINS, sample
from pymc_scores.predictive.start.propriety import ProprietyCheck


def fractional_evidence(
    models: Sequentials, fraction: float, compute: Compute, announce: Announcer
) -> dict[Hashable, tuple[np.ndarray, list[str]]]:
    """For each model, each chain's estimate and the warnings."""
    samplers, orders, doubts, found = dict[Hashable, Sampler](), dict[Hashable, list[Order]](), {}, {}

    def prepare(name: Hashable, model: Sequential) -> None:
        if len(model.model.scored) < len(model.model.observed):
            raise ScoreError(
                'The fractional factor takes the whole likelihood. Leave out var_names=, or use method="intrinsic".'
            )
        schedule = Schedule([np.zeros(len(y), int) for y in model.likelihood.data], 2)
        check = ProprietyCheck(FractionalPosterior(model.likelihood, schedule, fraction), 1, model.names)
        if improper := check.search.improper or check.by_profile(check.search.guesses[0][0]).improper:
            raise ScoreError(
                f"With a fraction {fraction:.3g} of the likelihood, the posterior of {improper} is improper or "
                "unidentified. Use a larger fraction=, or a proper prior."
            )
        inspection = model.inspected(check.search.guesses[0][0])
        samplers[name] = replace(model.sampler(name, inspection, compute.particles), posterior=check.posterior)
        orders[name], doubts[name] = [Order(schedule, 1, check.search.guesses)], inspection.warnings
        announce(doubts[name], name)

    for_each(models, prepare)
    orders, chains = sample(samplers, orders, compute.chains or CHAINS, compute)
    for name, model in models.items():
        log_jacobian = sum(np.log(np.abs(o.slopes[0])).sum() for o in model.outcomes)
        values = np.array([chain["log_predictive"][1] for chain in chains[name][0]]) + (1 - fraction) * log_jacobian
        found[name] = (
            values,
            doubts[name] + sampler_warnings(samplers[name], orders[name], chains[name], [np.arange(2)]),
        )
    return found
