"""What a run does about several modes: one importance sample over them all, or else a check on the particles."""

from functools import partial

import numpy as np

from pymc_scores.predictive.chains.posterior import Order, Posterior
from pymc_scores.smc.funnel import section
from pymc_scores.smc.laplace import Guess, coordinate_scales
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.mixture import MAX_DIMENSIONS, Multimodality, fit_mixture
from pymc_scores.smc.modes import are_separated, checkpoints, find_modes, rivals
from pymc_scores.smc.particles import Position

MAX_SEARCHED = 100  # parameters
WIDE_PRIOR = 10  # times the posterior: the tails of a proposal reach across a prior that is narrower
LEVEL = 1.0  # the most that the log likelihood changes across a plateau
SERIOUS = 0.05  # the share of the mass from which a mode that the particles lack gets a warning
MANY_STEPS = 2000  # beyond which the quick search tries fewer points


def has_rival_modes(posterior: Posterior, order: Order, rng: np.random.Generator) -> bool:
    """A search that is quick enough for every model."""
    start = order.start
    guesses = order.guesses
    stop = posterior.schedule.n_steps
    earliest = stop if order.straightened else start  # before that, the peaks of the funnel would pass for modes
    if not 0 < len(posterior.likelihood.initial) <= MAX_SEARCHED:
        return False
    is_costly = stop > MANY_STEPS or any(posterior.likelihood.needs_history)
    with np.errstate(all="ignore"):
        found = find_modes(
            posterior, guesses, prior_shape(posterior), checkpoints(start, stop, 12), 96 if is_costly else 384, rng
        )
        return any(
            len(modes.guesses) > 1 and modes.steps >= earliest and are_separated(posterior, modes, rng)
            for modes in rivals(posterior, found)
        )


def cover_modes(posterior: Posterior, start: int, guesses: list[Guess], rng: np.random.Generator) -> Multimodality:
    """A thorough search, and a proposal that covers what it finds."""
    times = checkpoints(start, posterior.schedule.n_steps, 1.7)
    prior = prior_shape(posterior)
    with np.errstate(all="ignore"):
        found = find_modes(posterior, guesses, prior, times, 4096 if len(prior.centre) <= MAX_DIMENSIONS else 512, rng)
        several = [modes for modes in rivals(posterior, found) if len(modes.guesses) > 1]
        return Multimodality(several, fit_mixture(posterior, found, prior, rng) if several else None)


def mode_warnings(found: Multimodality, held: list[dict[int, np.ndarray]], labels: list[str]) -> list[str]:
    """`held` gives, for each chain and each time, the weight of its particles in each mode."""
    for k, modes in reversed(list(enumerate(found.modes if found.mixture is None else []))):
        expected = modes.shares
        actual = np.mean([chain[k] for chain in held], axis=0)
        lacking = (expected > SERIOUS) & ((actual < expected / 5) | (actual < expected - 0.25))
        if lacking.any():
            one, other = (modes.guesses[i][0] for i in (np.argmax(lacking * expected), np.argmax(actual - expected)))
            apart = np.abs(one.centre - other.centre) / np.linalg.norm(other.root, axis=0)
            return [
                f"The posterior has several modes, most of all in '{labels[apart.argmax()]}', and after {modes.steps} "
                "steps the particles do not hold them in proportion. The score may be far off, whatever its mcse. "
                "Rule out all but one mode with a prior or a constraint, and score each as a model of its own."
            ]
    return []


def plateaus(posterior: Posterior, mode: LocationScale) -> list[tuple[int, np.ndarray, float]]:
    """Each coordinate that can roam over its wide prior while the likelihood stays level.

    It comes with a point on that plateau, and the prior's standard deviation. The level after a switchpoint that may
    never come is one. A plateau is far lower than the peak and can hold more mass, and a sampler that starts at the
    peak would seldom find it.
    """
    prior = prior_shape(posterior)
    prior_sd = np.diag(prior.root)
    sd = np.linalg.norm(mode.root, axis=0)
    found = []
    for j in np.flatnonzero((prior_sd > WIDE_PRIOR * sd) & (posterior.likelihood.roles != "latent")):
        for sign in (-1, 1):
            points = np.tile(mode.centre, (2, 1))
            points[:, j] = prior.centre[j] + sign * prior_sd[j] * np.array([0.5, 1.0])
            near, far = posterior.log_likelihood(points, posterior.schedule.n_steps)
            if abs(near - far) < LEVEL:
                found.append((int(j), points[0], prior_sd[j]))
                break
    return found


def on_plateau(posterior: Posterior, position: Position, j: int, point: np.ndarray, prior_sd: float) -> Guess:
    """A guess at the part of the posterior in which coordinate `j` follows its prior."""
    sd = np.full(len(point), prior_sd)
    if len(point) == 1:
        return LocationScale.diagonal(point, sd), posterior.log_density(point[None], position)[0] + np.log(prior_sd)
    others, log_mass = section(posterior, position, point, j)
    sd[np.arange(len(point)) != j] = np.linalg.norm(others.root, axis=0)
    return LocationScale.diagonal(np.insert(others.centre, j, point[j]), sd), log_mass + np.log(prior_sd)


def prior_shape(posterior: Posterior) -> LocationScale:
    point = posterior.converted(posterior.likelihood.initial[None], posterior.as_written())[0]
    return LocationScale.diagonal(point, coordinate_scales(partial(posterior.log_density, position=Position(0)), point))
