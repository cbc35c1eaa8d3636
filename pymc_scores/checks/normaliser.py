"""Whether a hand-written density integrates to one, or at least to the same number for all parameters."""

from collections.abc import Callable, Iterator, Sequence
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
from pymc_scores.spaces.scales import Unbounded, on_scale
from pymc_scores.spaces.surface import Surface

MAX_COORDINATES = 50  # of a multivariate density whose normaliser is checked
MAX_STATES = 2**16  # likewise, of a discrete one
FEW_COORDINATES = 10  # in more, an integral that does not settle seldom lacks a mode


def check_normaliser(density: Density, points: Sequence[Point], space: Space, exactly: bool) -> str | None:
    """Refuse an integral that changes with the parameters or, if `exactly`, is not 1.

    Returns why the check could not be made, if it could not.
    """
    name = density.name
    size = by_observation(density, 0.0).shape[1]
    if size > MAX_COORDINATES:
        return f"it has {size:,} coordinates, and the limit is {MAX_COORDINATES}"
    if isinstance(space, Surface) and size > density.data.shape[-1]:
        return f"one observation holds several points of {space}"
    if size == 1:
        lines = Lines(density, space)
        slack = 1e-3
        measures = (partial(lines.log_measure, point) for point in points)
        masses = np.array([log_mass(measure, lines.centres, lines.spread, space.discrete) for measure in measures])
    elif space.discrete:
        if not (np.max(space.upper) - np.min(space.lower) + 1) ** size <= MAX_STATES:
            return f"it has more than {MAX_STATES:,} states"
        masses = _summed(density, points, space)
        slack = 1e-3
    else:
        masses, slack = _sampled(density, points, space, exactly)

    if np.isposinf(masses).all():
        raise ScoreError(
            f"The density of '{name}' has no finite integral over {space}. Name its sample space with support=."
        )
    if _varies(masses, slack):
        raise ScoreError(
            f"The density of '{name}' does not integrate to 1 over {space}, and what it lacks depends on a "
            "parameter, so it is no likelihood. Add the normaliser, drop any weights, correct support=, or fit it "
            "with pms.ScorePotential under a local rule, which needs none."
        )
    if exactly and _misses_one(masses, slack):
        raise ScoreError(
            f"The density of '{name}' does not integrate to 1 over {space}, which the log, Brier and Tsallis "
            'rules need. Add the missing constant, pass support=, or use rule="hyvarinen".'
        )
    settled = np.isfinite(masses).sum(axis=0).max() >= (1 if exactly else 2)
    return None if settled else "its integral could not be found, as happens with very heavy tails or a funnel"


def _observations(density: Density, space: Space) -> Iterator[tuple[int, Space]]:
    """Two observations, each with its own bounds."""
    lower = by_observation(density, space.lower)
    upper = by_observation(density, space.upper)
    return ((i, replace(space, lower=lower[i], upper=upper[i])) for i in sorted({len(lower) // 3, len(lower) - 1}))


def _summed(density: Density, points: Sequence[Point], space: Space) -> np.ndarray:
    masses = []
    for index, own in _observations(density, space):
        states = np.array(list(product(*map(np.arange, np.ravel(own.lower), np.ravel(own.upper) + 1))))
        masses.append([logsumexp(density.observation(point, index, states)[0]) for point in points])
    return np.transpose(masses)


def _sampled(density: Density, points: Sequence[Point], space: Space, exactly: bool) -> tuple[np.ndarray, float]:
    """The log integrals, by point and observation, and how far off they may be."""

    def surface(point: Point, index: int, scale: Unbounded, z: np.ndarray) -> list[np.ndarray]:
        y, slope, bend = scale.inverse(z)
        log_q, gradient = density.observation(point, index, y, 1)
        return [log_q + np.log(slope).sum(axis=1), gradient * slope + bend / slope]

    rows = by_observation(density, on_scale(space.canonical(density.data), space.scale)).clip(-1e300, 1e300)
    spread = np.where(rows.std(axis=0) > 0, rows.std(axis=0), rows.std() or 1.0)

    def integral(point: Point, index: int, own: Space) -> Callable[[int], tuple[float, float]]:
        if isinstance(space, Surface):
            over = over_simplex if space.kind == "simplex" else over_sphere
            return partial(over, partial(density.observation, point, index), by_observation(density, density.data))
        return partial(log_normaliser, partial(surface, point, index, own.scale), rows, spread)

    integrals = [[integral(p, i, own) for i, own in _observations(density, space)] for p in points]
    # A mode that was overlooked looks like a missing normaliser, so search harder before refusing.
    for searches in (6, 120):
        found = np.array([[find(searches) for find in line] for line in integrals])
        masses = found[..., 0]
        slack = 0.01 + 6 * np.nan_to_num(found[..., 1]).max()
        unsettled = np.isnan(masses).any() and rows.shape[1] <= FEW_COORDINATES  # with more, modes are seldom the cause
        if not (unsettled or _varies(masses, slack) or (exactly and _misses_one(masses, slack))):
            break
    return masses, slack


def _varies(log_masses: np.ndarray, slack: float) -> bool:
    return bool((np.ma.ptp(np.ma.masked_invalid(log_masses), axis=0) > slack).filled(fill_value=False).any())


def _misses_one(log_masses: np.ndarray, slack: float) -> bool:
    return bool((np.abs(log_masses[np.isfinite(log_masses)]) > slack).any())
