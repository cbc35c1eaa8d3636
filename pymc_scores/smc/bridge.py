"""The mass of an unnormalised posterior, which is its integral, from MCMC draws of it by bridge sampling.

A Student t proposal is fitted to the first half of each chain. The ratio of the posterior to the proposal is then
evaluated at the second halves, and at as many draws from the proposal. Each set of ratios alone would give an
importance sampling estimate of the mass, and bridge sampling combines the two. The bridge is the optimal one of Meng
and Wong (1996), Statistica Sinica 6, 831–860. The error is that of Frühwirth-Schnatter (2004), Econometrics Journal 7,
143–167.
"""

import numpy as np
from arviz_stats.base import array_stats
from scipy.optimize import brentq
from scipy.special import expit

from pymc_scores.smc.location_scale import LocationScale, student_draws
from pymc_scores.smc.particles import Position, Target

TAILS = np.array([1000.0, 100.0, 30.0, 10.0, 5.0])  # These degrees of freedom are tried for the proposal.
BRACKET = 50.0  # The log mass is sought up to this far beyond the log ratios, so that the range surely holds it.


def bridge_sampling(
    target: Target, position: Position, draws: np.ndarray, rng: np.random.Generator
) -> tuple[float, float]:
    """The log mass of a posterior and its Monte Carlo standard error, from `draws` as (chains, draws, parameters).

    `position` says how much of the data the posterior of `target` has seen.
    """
    chains, length, dimension = draws.shape
    first = draws[:, : length // 2].reshape(-1, dimension)
    second = draws[:, length // 2 :].reshape(-1, dimension)
    log_density = target.log_density(second, position)
    _, gradients = target.gradient(first, position)
    shape, nu = _proposal(first, gradients, second, log_density)
    proposed = shape.centre + student_draws(rng, len(second), dimension, nu) @ shape.root

    target_log_ratios = log_density - shape.log_density(second, nu)
    proposal_log_ratios = target.log_density(proposed, position) - shape.log_density(proposed, nu)
    # The bridge weighs the two samples by their sizes. The MCMC draws are correlated, so we use their effective size.
    target_size = min(_effective_size(target_log_ratios, chains), len(second))
    log_size_ratio = np.log(target_size / len(proposed))

    def terms(log_mass: float) -> tuple[np.ndarray, np.ndarray]:
        """A term for each draw of the posterior, and of the proposal. The two means are equal at the estimate."""
        from_target = np.exp(log_size_ratio) * expit(log_mass - target_log_ratios - log_size_ratio)
        from_proposal = expit(proposal_log_ratios + log_size_ratio - log_mass)
        return from_target, from_proposal

    def imbalance(log_mass: float) -> float:
        from_target, from_proposal = terms(log_mass)
        return from_target.mean() - from_proposal.mean()

    log_mass = brentq(imbalance, *_bracket(target_log_ratios, proposal_log_ratios))
    from_target, from_proposal = terms(log_mass)
    # The variance of the log mass is about the sum of the squared relative errors of the two means.
    variance = from_proposal.var() / from_proposal.mean() ** 2 / len(proposed)
    variance += from_target.var() / from_target.mean() ** 2 / _effective_size(from_target, chains)
    return float(log_mass), float(np.sqrt(variance))


def _bracket(target_log_ratios: np.ndarray, proposal_log_ratios: np.ndarray) -> tuple[float, float]:
    """Two values between which the estimate of the log mass lies."""
    finite = proposal_log_ratios[np.isfinite(proposal_log_ratios)]
    lowest = target_log_ratios.min()
    if len(finite):
        # The proposal's own lowest ratio can be astronomically small, and its median is low enough.
        lowest = min(np.median(finite), lowest)
    highest = np.concatenate([target_log_ratios, finite]).max()
    return lowest - BRACKET, highest + BRACKET


def _proposal(
    first: np.ndarray, gradients: np.ndarray, second: np.ndarray, log_density: np.ndarray
) -> tuple[LocationScale, float]:
    """The location and scale of the Student t proposal, and its degrees of freedom.

    We make a few fits to the `first` draws and their `gradients`. We keep the one whose log ratio to the posterior
    varies least over the `second` draws, at which the posterior has this `log_density`.
    """
    uncorrelated = LocationScale.diagonal(first.mean(axis=0), first.std(axis=0))
    by_moments = uncorrelated.matching_moments(first, np.full(len(first), 1 / len(first)))
    # The gradients give the covariance of a Normal exactly, however few the draws are for its dimension.
    by_gradients = by_moments.matching_gradients(first, gradients)
    shapes = [uncorrelated, by_moments, by_gradients]
    misfits = np.array([(log_density - shape.log_density(second, TAILS)).var(axis=1) for shape in shapes])
    best_shape, best_tail = np.unravel_index(np.nanargmin(misfits), misfits.shape)
    return shapes[best_shape], float(TAILS[best_tail])


def _effective_size(values: np.ndarray, chains: int) -> float:
    """The effective sample size for the mean of `values`, which hold the chains one after another."""
    return float(array_stats.ess(values.reshape(chains, -1), method="mean"))
