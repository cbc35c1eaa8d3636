"""Check that a hand-written density integrates to one, or at least to the same number for all its parameters.

A likelihood may lack a constant factor. But if the missing factor depends on a parameter, as 1/σ does in a Normal
density, the posterior is wrong. The log, Brier and Tsallis scores need the integral to be exactly one.

The density of a few observations is integrated at each of a few *points*, which are values of the parameters. The logs
of these integrals, called *log masses*, form an array of shape (points, observations). An entry is NaN if its integral
could not be found, and +inf if it diverges.

An observation has one or more *coordinates*, and `by_observation` broadcasts any value to the shape (observations,
coordinates). A `Space` is the sample space, and a `Surface` is one that is a simplex or a sphere. A continuous space
has a `scale`, such as the log, which maps its values y onto the real line, as z.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
from scipy.special import logsumexp

from pymc_scores.checks.base import Density, Lines, Point, by_observation
from pymc_scores.checks.integrals import log_mass, log_normaliser
from pymc_scores.checks.surfaces import over_simplex, over_sphere
from pymc_scores.errors import ScoreError
from pymc_scores.spaces.base import Space
from pymc_scores.spaces.interval import AT_AN_END
from pymc_scores.spaces.scales import Unbounded, on_scale
from pymc_scores.spaces.surface import Surface

MAX_COORDINATES = 50  # The density of an observation with more coordinates is not checked.
MAX_STATES = 2**16  # Nor is that of a discrete vector with more possible values.
TOLERANCE = 1e-3  # The error that is allowed in a log mass from a sum or a quadrature.
# A log mass from importance sampling is allowed this fixed error, plus this many of its standard errors.
SAMPLED_TOLERANCE = 0.01
STANDARD_ERRORS = 6
# Importance sampling starts by searching for modes: a few times at first, and many times if the result is in doubt.
FEW_SEARCHES = 6
MANY_SEARCHES = 120
FEW_COORDINATES = 10  # With more coordinates, a failure of sampling is seldom cured by finding another mode.


def check_normaliser(density: Density, points: Sequence[Point], space: Space, *, must_be_one: bool) -> str | None:
    """Refuse a density whose integral changes with the parameters, or is not 1 when it `must_be_one`.

    Returns the reason why the check could not be made, or None if it was made and passed.
    """
    n_coordinates = by_observation(density, 0.0).shape[1]
    if n_coordinates > MAX_COORDINATES:
        return f"it has {n_coordinates:,} coordinates, and the limit is {MAX_COORDINATES}"
    if isinstance(space, Surface) and n_coordinates > density.data.shape[-1]:
        return f"one observation holds several points of {space}"
    tolerance = TOLERANCE
    if n_coordinates == 1:
        log_masses = _univariate(density, points, space)
    elif space.discrete:
        n_states = (np.max(space.upper) - np.min(space.lower) + 1) ** n_coordinates
        if not n_states <= MAX_STATES:
            return f"it has more than {MAX_STATES:,} states"
        log_masses = _summed(density, points, space)
    else:
        log_masses, tolerance = _sampled(density, points, space, must_be_one=must_be_one)

    name = density.name
    if np.isposinf(log_masses).all():
        raise ScoreError(
            f"The density of '{name}' has no finite integral over {space}. Name its sample space with support=."
        )
    if _varies(log_masses, tolerance):
        raise ScoreError(
            f"The density of '{name}' does not integrate to 1 over {space}, and what it lacks depends on a "
            "parameter, so it is no likelihood. Add the normaliser, drop any weights, correct support=, or fit it "
            "with pms.ScorePotential under a local rule, which needs none."
        )
    if must_be_one and _misses_one(log_masses, tolerance):
        raise ScoreError(
            f"The density of '{name}' does not integrate to 1 over {space}, which the log, Brier and Tsallis "
            'rules need. Add the missing constant, pass support=, or use rule="hyvarinen".'
        )
    # One integral can be compared with 1. Showing that it is constant takes two of the same observation.
    needed = 1 if must_be_one else 2
    if np.isfinite(log_masses).sum(axis=0).max() >= needed:
        return None
    return "its integral could not be found, as happens with very heavy tails or a funnel"


def _univariate(density: Density, points: Sequence[Point], space: Space) -> np.ndarray:
    """The log masses where each observation is one number, by quadrature or by a sum."""
    # `Lines` picks a few observations. Their `log_measure` is the log density of z, Jacobian included, or the log
    # probability of a count. The `centres` are their observed z, and `spread` is the standard deviation of all the z.
    lines = Lines(density, space)
    log_densities = [partial(lines.log_measure, point) for point in points]
    return np.array([log_mass(own, lines.centres, lines.spread, discrete=space.discrete) for own in log_densities])


def _observations(density: Density, space: Space) -> Iterator[tuple[int, Space]]:
    """The index and the sample space of each observation to check: the last, and one a third of the way along."""
    lower = by_observation(density, space.lower)
    upper = by_observation(density, space.upper)
    for index in sorted({len(lower) // 3, len(lower) - 1}):
        yield index, replace(space, lower=lower[index], upper=upper[index])


def _summed(density: Density, points: Sequence[Point], space: Space) -> np.ndarray:
    """The log masses of a discrete vector, by a sum over all its possible values."""
    log_masses = []
    for index, own_space in _observations(density, space):
        bounds = zip(np.ravel(own_space.lower), np.ravel(own_space.upper))
        ranges = [np.arange(lower, upper + 1) for lower, upper in bounds]
        states = np.array(list(product(*ranges)))
        log_masses.append([logsumexp(density.observation(point, index, states)[0]) for point in points])
    return np.transpose(log_masses)


def _sampled(density: Density, points: Sequence[Point], space: Space, *, must_be_one: bool) -> tuple[np.ndarray, float]:
    """The log masses of a continuous vector, by importance sampling, and the error to allow in them."""

    def log_density_of_z(point: Point, index: int, scale: Unbounded, z: np.ndarray) -> list[np.ndarray]:
        """The log density and its gradient after the sample space is mapped onto the real line, as z."""
        y, dy, d2y = scale.inverse(z)  # These are y and its first two derivatives in z.
        log_q, gradient = density.observation(point, index, y, order=1)
        return [log_q + np.log(dy).sum(axis=1), gradient * dy + d2y / dy]

    observed_z = on_scale(space.canonical(density.data), space.scale)
    # A value at a bound has an infinite z, which is replaced by a huge finite number.
    rows = by_observation(density, observed_z).clip(-AT_AN_END, AT_AN_END)
    # A coordinate that never varies borrows the standard deviation of all the data, or else gets 1.
    spread = np.where(rows.std(axis=0) > 0, rows.std(axis=0), rows.std() or 1.0)

    def integrate(point: Point, index: int, own_space: Space, searches: int) -> tuple[float, float]:
        """One log mass and its standard error."""
        if isinstance(space, Surface):
            over_surface = over_simplex if space.kind == "simplex" else over_sphere
            log_density = partial(density.observation, point, index)
            return over_surface(log_density, by_observation(density, density.data), searches)
        return log_normaliser(partial(log_density_of_z, point, index, own_space.scale), rows, spread, searches)

    observations = list(_observations(density, space))
    # A mode that was overlooked looks like a missing normaliser, so we search harder before refusing the density.
    for searches in (FEW_SEARCHES, MANY_SEARCHES):
        log_masses = np.empty((len(points), len(observations)))
        errors = np.empty_like(log_masses)
        for i, point in enumerate(points):
            for j, (index, own_space) in enumerate(observations):
                log_masses[i, j], errors[i, j] = integrate(point, index, own_space, searches)
        tolerance = SAMPLED_TOLERANCE + STANDARD_ERRORS * np.nan_to_num(errors).max()
        may_lack_a_mode = np.isnan(log_masses).any() and rows.shape[1] <= FEW_COORDINATES
        would_refuse = _varies(log_masses, tolerance) or (must_be_one and _misses_one(log_masses, tolerance))
        if not (may_lack_a_mode or would_refuse):
            break
    return log_masses, tolerance


def _varies(log_masses: np.ndarray, tolerance: float) -> bool:
    """Whether the finite log masses of any one observation differ between the points."""
    ranges = np.ma.ptp(np.ma.masked_invalid(log_masses), axis=0)
    return bool((ranges > tolerance).filled(fill_value=False).any())


def _misses_one(log_masses: np.ndarray, tolerance: float) -> bool:
    """Whether any finite integral differs from 1."""
    return bool((np.abs(log_masses[np.isfinite(log_masses)]) > tolerance).any())
