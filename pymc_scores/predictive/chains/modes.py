"""What the sampler does about a model whose posterior has several modes, or a wide plateau beside its peak.

The rows arrive in *steps*, each of one row or one group of rows, and there is a posterior after each. Particles cannot
cross between modes, so every model gets a quick search for them (`has_rival_modes`). If it finds some, a thorough
search follows, and we try to build one importance proposal that covers them all (`cover_modes`). If that fails, the
usual sampler runs, and we check afterwards whether its particles held each mode in proportion (`mode_warnings`).

The *mass* of a mode is the integral of the unnormalised posterior around it. A *guess* is a Normal approximation to a
mode, as a location and scale, with a rough estimate of its log mass. The scale is a matrix `root`, for which the
covariance is rootᵀ·root, so the norms of its columns are the standard deviations.
"""

from functools import partial

import numpy as np

from pymc_scores.predictive.chains.posterior import Order, Posterior
from pymc_scores.smc.funnel import section
from pymc_scores.smc.laplace import Guess, coordinate_scales
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.mixture import MAX_DIMENSIONS, Multimodality, fit_mixture
from pymc_scores.smc.modes import are_separated, checkpoints, find_modes, rivals
from pymc_scores.smc.particles import Position

MAX_SEARCHED = 100  # A model with more parameters than this is not searched.

# A search looks at numbers of steps that grow by a fixed ratio, and at each it scatters some points to climb from.
QUICK_RATIO = 12
QUICK_POINTS = 384
QUICK_POINTS_IF_COSTLY = 96  # This is for a model whose rows depend on all the earlier ones, or that has many steps.
MANY_STEPS = 2000
THOROUGH_RATIO = 1.7
THOROUGH_POINTS = 4096
THOROUGH_POINTS_IF_LARGE = 512  # This is for a model with too many parameters for one proposal to cover its modes.

# A mode gets a warning if it has more than the share `SERIOUS` of the mass, and the particles' share in it is too small
# by the factor `LACKING_FACTOR` or by the amount `LACKING_SHARE`.
SERIOUS = 0.05
LACKING_FACTOR = 5
LACKING_SHARE = 0.25

WIDE_PRIOR = 10  # A proposal's tails reach across a prior that is less than this many times as wide as the peak.
PLATEAU_PROBES = np.array([0.5, 1.0])  # A plateau is sought at these distances from the prior's centre, in its widths.
LEVEL = 1.0  # On a plateau, the log likelihood changes by less than this between them.


def has_rival_modes(posterior: Posterior, order: Order, rng: np.random.Generator) -> bool:
    """Whether a quick search finds, after some number of steps, two modes that matter and that chains do not cross.

    `order` gives the number of steps at which the sampler starts, and the modes that are known there.
    """
    n_parameters = len(posterior.likelihood.initial)
    if not 0 < n_parameters <= MAX_SEARCHED:
        return False
    stop = posterior.schedule.n_steps
    # The order is `straightened` if the first posterior is a funnel. Its peaks would pass for modes, so then only the
    # last posterior counts.
    earliest = stop if order.straightened else order.start
    is_costly = stop > MANY_STEPS or any(posterior.likelihood.needs_history)
    n_points = QUICK_POINTS_IF_COSTLY if is_costly else QUICK_POINTS
    with np.errstate(all="ignore"):
        times = checkpoints(order.start, stop, ratio=QUICK_RATIO)
        found = find_modes(posterior, order.guesses, prior_shape(posterior), times, n_points, rng)
        # `rivals` drops the modes that cannot change a prediction: negligible ones, and copies with swapped labels.
        return any(
            len(modes.guesses) > 1 and modes.steps >= earliest and are_separated(posterior, modes, rng)
            for modes in rivals(posterior, found)
        )


def cover_modes(posterior: Posterior, start: int, guesses: list[Guess], rng: np.random.Generator) -> Multimodality:
    """The modes that a thorough search finds from step `start` on, and a proposal that covers them if one can be built.

    `guesses` are the modes that are known at `start`.
    """
    times = checkpoints(start, posterior.schedule.n_steps, ratio=THOROUGH_RATIO)
    prior = prior_shape(posterior)
    n_points = THOROUGH_POINTS if len(prior.centre) <= MAX_DIMENSIONS else THOROUGH_POINTS_IF_LARGE
    with np.errstate(all="ignore"):
        found = find_modes(posterior, guesses, prior, times, n_points, rng)
        several = [modes for modes in rivals(posterior, found) if len(modes.guesses) > 1]
        mixture = fit_mixture(posterior, found, prior, rng) if several else None
    return Multimodality(several, mixture)


def mode_warnings(found: Multimodality, held: list[dict[int, np.ndarray]], labels: list[str]) -> list[str]:
    """A warning for the latest time at which the particles held too little of some mode, or an empty list.

    ``held[chain][k]`` is the weight of that chain's particles in each of the modes ``found.modes[k]``. `labels` names
    the parameters.
    """
    if found.mixture is not None:  # One proposal covered all the modes, so their weights are right.
        return []
    for k in reversed(range(len(found.modes))):
        modes = found.modes[k]
        expected = modes.shares
        actual = np.mean([chain[k] for chain in held], axis=0)
        is_too_small = (actual < expected / LACKING_FACTOR) | (actual < expected - LACKING_SHARE)
        is_lacking = (expected > SERIOUS) & is_too_small
        if is_lacking.any():
            # We name the parameter in which the largest lacking mode is furthest from the most crowded one.
            lacking, _ = modes.guesses[np.argmax(np.where(is_lacking, expected, 0))]
            crowded, _ = modes.guesses[np.argmax(actual - expected)]
            apart = np.abs(lacking.centre - crowded.centre) / np.linalg.norm(crowded.root, axis=0)
            return [
                f"The posterior has several modes, most of all in '{labels[apart.argmax()]}', and after {modes.steps} "
                "steps the particles do not hold them in proportion. The score may be far off, whatever its mcse. "
                "Rule out all but one mode with a prior or a constraint, and score each as a model of its own."
            ]
    return []


def plateaus(posterior: Posterior, mode: LocationScale) -> list[tuple[int, np.ndarray, float]]:
    """The parameters that can roam over a wide prior, away from the peak `mode`, while the likelihood stays level.

    An example is the mean after a switchpoint, if the switch may come after the last row. Such a plateau is far lower
    than the peak, but can hold more mass, and a sampler that starts at the peak would seldom find it.

    Each result has the parameter's index, a point on the plateau, and the standard deviation of the parameter's prior.
    """
    prior = prior_shape(posterior)
    prior_sd = np.diag(prior.root)
    peak_sd = np.linalg.norm(mode.root, axis=0)
    found = []
    # `roles` gives each parameter's role in the model. Latent variables, such as random effects, are not probed.
    for j in np.flatnonzero((prior_sd > WIDE_PRIOR * peak_sd) & (posterior.likelihood.roles != "latent")):
        for sign in (-1, 1):
            points = np.tile(mode.centre, (len(PLATEAU_PROBES), 1))
            points[:, j] = prior.centre[j] + sign * prior_sd[j] * PLATEAU_PROBES
            near, far = posterior.log_likelihood(points, posterior.schedule.n_steps)
            if abs(near - far) < LEVEL:
                found.append((int(j), points[0], prior_sd[j]))
                break
    return found


def on_plateau(posterior: Posterior, position: Position, j: int, point: np.ndarray, prior_sd: float) -> Guess:
    """A guess at the plateau through `point`, on which parameter `j` is as wide as its prior.

    The other parameters get the means and standard deviations of their posterior with `j` held fixed. `position` says
    how much of the data the posterior has seen.
    """
    sd = np.full(len(point), prior_sd)
    if len(point) == 1:
        return LocationScale.diagonal(point, sd), posterior.log_density(point[None], position)[0] + np.log(prior_sd)
    others, log_mass = section(posterior, position, point, held=j)
    sd[np.arange(len(point)) != j] = np.linalg.norm(others.root, axis=0)
    return LocationScale.diagonal(np.insert(others.centre, j, point[j]), sd), log_mass + np.log(prior_sd)


def prior_shape(posterior: Posterior) -> LocationScale:
    """A rough location and scale of the prior: the model's initial point, and the width of the log prior around it.

    A parameter whose prior is flat gets the scale 1.
    """
    # The initial point is in the coordinates that the user wrote, in which group effects may be centred differently.
    point = posterior.converted(posterior.likelihood.initial[None], posterior.as_written())[0]
    log_prior = partial(posterior.log_density, position=Position(0))  # After no steps, the posterior is the prior.
    return LocationScale.diagonal(point, coordinate_scales(log_prior, point))
