"""The mass of a density from draws of it, by bridge sampling.

A Student t is fitted to the first half of each chain. The mass then follows from how the second halves fare under that
proposal, and how the proposal's own draws fare under the density. The bridge is the optimal one of Meng and Wong
(1996), Statistica Sinica 6, 831–860. The error is that of Frühwirth-Schnatter (2004), Econometrics Journal 7, 143–167.
"""

import numpy as np
from arviz_stats.base import array_stats
from scipy.optimize import brentq
from scipy.special import expit

from pymc_scores.smc.location_scale import LocationScale, student_draws
from pymc_scores.smc.particles import Position, Target

TAILS = np.array([1000.0, 100.0, 30.0, 10.0, 5.0])  # the degrees of freedom that are tried for the proposal
BRACKET = 50.0  # the root is sought this far beyond the log ratios of all the draws


def bridge_sampling(
    target: Target, position: Position, draws: np.ndarray, rng: np.random.Generator
) -> tuple[float, float]:
    """The log mass and its Monte Carlo error, from `draws` with shape (chains, draws, dimension)."""
    chains, length, dimension = draws.shape
    first = draws[:, : length // 2].reshape(-1, dimension)
    second = draws[:, length // 2 :].reshape(-1, dimension)
    log_density = target.log_density(second, position)
    shape, nu = _proposal(first, target.gradient(first, position)[1], second, log_density)
    proposed = shape.centre + student_draws(rng, len(second), dimension, nu) @ shape.root

    # These are the log ratios of the density to the proposal, at the draws of each.
    of_target = log_density - shape.log_density(second, nu)
    of_proposal = target.log_density(proposed, position) - shape.log_density(proposed, nu)
    # Correlated draws say less than independent ones, so the bridge leans towards the proposal's.
    log_odds = np.log(min(_effective_size(of_target, chains), len(second)) / len(proposed))

    def terms(log_mass: float) -> tuple[np.ndarray, np.ndarray]:
        """Their means agree at the right mass."""
        return np.exp(log_odds) * expit(log_mass - of_target - log_odds), expit(of_proposal + log_odds - log_mass)

    def imbalance(log_mass: float) -> float:
        from_target, from_proposal = terms(log_mass)
        return from_target.mean() - from_proposal.mean()

    ratios = np.concatenate([of_target, of_proposal[np.isfinite(of_proposal)]])
    lowest = np.median(ratios[len(second) :]) if len(ratios) > len(second) else ratios.min()
    log_mass = brentq(imbalance, min(lowest, of_target.min()) - BRACKET, ratios.max() + BRACKET)
    from_target, from_proposal = terms(log_mass)
    variance = from_proposal.var() / from_proposal.mean() ** 2 / len(proposed)
    variance += from_target.var() / from_target.mean() ** 2 / _effective_size(from_target, chains)
    return float(log_mass), float(np.sqrt(variance))


def _proposal(
    first: np.ndarray, gradients: np.ndarray, second: np.ndarray, log_density: np.ndarray
) -> tuple[LocationScale, float]:
    """Of a few fits to the `first` draws, the one whose ratio to the density varies least over the `second`."""
    spread = LocationScale.diagonal(first.mean(axis=0), first.std(axis=0))
    by_moments = spread.matching_moments(first, np.full(len(first), 1 / len(first)))
    # The gradients give the covariance of a Normal exactly, however few the draws are for its dimension.
    shapes = [spread, by_moments, by_moments.matching_gradients(first, gradients)]
    misfits = np.array([(log_density - shape.log_density(second, TAILS)).var(axis=1) for shape in shapes])
    best_shape, best_tail = np.unravel_index(np.nanargmin(misfits), misfits.shape)
    return shapes[best_shape], float(TAILS[best_tail])


def _effective_size(values: np.ndarray, chains: int) -> float:
    return float(array_stats.ess(values.reshape(chains, -1), method="mean"))
