"""Integrate a density numerically, so that the caller can see whether it is normalised.

`log_mass` integrates over one coordinate, by quadrature. `log_normaliser` integrates over several, by importance
sampling: it climbs to the density's modes, measures the shape of the *peak* around each, and draws from a mixture of
Student t distributions with those shapes. Both give NaN where they cannot find a reliable answer.

A peak is a `LocationScale`, which maps a standard Normal row z to ``centre + z @ root``. So each row of `root`
is one *width* long. ``peak.reshaped(shift, covariance)`` is the peak under which that z has this mean and covariance.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import logsumexp

from pymc_scores.smc.laplace import climb
from pymc_scores.smc.location_scale import LocationScale, StudentMixture
from pymc_scores.spaces.scales import sinh_nodes

# A function from points, of shape (n, d), to their log densities, of shape (n,), and gradients, of shape (n, d).
type WithGradient = Callable[[np.ndarray], Sequence[np.ndarray]]

# Importance sampling
MAX_ERROR = 0.03  # A log integral with a larger standard error is not reported.
LOST = 1e8  # A climb that travels this many standard deviations of the data has found no mode.
CLIMBING_STEPS = 300
FIRST_WIDTH = 1e-3  # The first guess at a peak's width, in standard deviations of the data.
MOST_RESHAPINGS = 30
STRETCH_LIMITS = (0.1, 10)  # One reshaping multiplies a width by a factor within these limits.
SETTLED_WIDTH = 0.05  # A peak's shape is final once the log of its width changes by less along every axis.
WORST_CONDITION = 1e7  # A peak that is more elongated is a ridge, which sampling cannot measure.
STEIN_DRAWS = 64  # The number of draws on which `_rescaled` checks Stein's identity.
STEIN_ROUNDS = 6  # The number of times that it adjusts its factor.
# Each peak gets three proposals, from nearly Normal to Cauchy. These are their degrees of freedom and relative widths.
_TAILS = ((100, 1.0), (3, 1.2), (1, 3.0))
DRAWS = 2**14  # The number of draws for each of the three, shared among the peaks.
FEWEST_DRAWS = 256  # Each proposal gets at least this many, however many peaks there are.
CHUNK = 512  # About this many draws are passed to the density at once.

# Sums and quadrature
FURTHEST_COUNT = 2048.0  # A sum over integers runs this far to each side of the observed one.
SETTLED_MASS = 1e-4  # Dropping every second node may change a log integral by no more than this.
# The log of each outermost term must lie this far below the log of the total, or mass may lie beyond it.
END_OF_SUM = 25
END_OF_INTEGRAL = 14


def log_normaliser(surface: WithGradient, rows: np.ndarray, spread: np.ndarray, searches: int) -> tuple[float, float]:
    """The log of the integral of a density over all of Rᵈ, and its standard error. Both are NaN if sampling fails.

    `surface` gives the log density and its gradient. `rows` holds the observed data, of shape (n, d), and `spread`
    their standard deviation in each coordinate. `searches` is the number of climbs to a mode.
    """
    rng = np.random.default_rng(0)
    size = rows.shape[1]
    peaks: list[LocationScale] = []
    with np.errstate(all="ignore"):
        for search in range(searches):
            start = rows[rng.integers(len(rows))]
            if peaks and search % 2 == 1:
                # A mode may have no data near it, so every second climb starts 2 to 100 widths from a known peak.
                known = peaks[rng.integers(len(peaks))]
                distance = 10 ** rng.uniform(0.3, 2)
                start = known.centre + distance * rng.normal(size=size) @ known.root
            mode = climb(surface, start, spread, CLIMBING_STEPS)
            travelled = np.abs((mode - start) / spread).max()
            is_found = travelled < LOST and np.isfinite(surface(mode[None])[0][0])
            if not is_found or any(np.linalg.norm(other.standardise(mode)) < 1 for other in peaks):
                continue
            peak = _peak(surface, mode, spread)
            if peak is not None:
                peaks.append(_rescaled(surface, peak, rng))
        return _sampled(surface, peaks, rng) if peaks else (np.nan, np.nan)


def importance_estimate(log_weights: np.ndarray) -> tuple[float, float]:
    """The log of the mean importance weight, and its standard error. Both are NaN if that error is too large."""
    count = len(log_weights)
    total = logsumexp(log_weights)
    error = float(np.exp(log_weights - total).std() * np.sqrt(count))
    return (total - np.log(count), error) if error < MAX_ERROR else (np.nan, np.nan)


def _peak(surface: WithGradient, mode: np.ndarray, spread: np.ndarray) -> LocationScale | None:
    """A Normal approximation to the density around a mode, or None if there is no usable one.

    A kink at the mode has no Hessian. So the curvature is taken from the gradients one width to either side, and the
    widths are adjusted until they agree with that curvature.
    """
    peak = LocationScale.diagonal(mode, FIRST_WIDTH * spread)
    for _ in range(MOST_RESHAPINGS):
        gradient_change = surface(mode - peak.root)[1] - surface(mode + peak.root)[1]
        secant = gradient_change @ peak.root.T / 2  # This is the identity matrix once the widths are right.
        if not np.isfinite(secant).all():
            return None
        doubled_curvatures, axes = np.linalg.eigh(secant + secant.T)
        stretch = np.clip(np.abs(doubled_curvatures / 2) ** -0.5, *STRETCH_LIMITS)
        covariance = (axes * stretch**2) @ axes.T
        peak = peak.reshaped(np.zeros(len(mode)), covariance)
        if np.abs(np.log(stretch)).max() < SETTLED_WIDTH:
            break
    return peak if np.linalg.cond(peak.root / spread) < WORST_CONDITION else None


def _rescaled(surface: WithGradient, peak: LocationScale, rng: np.random.Generator) -> LocationScale:
    """The peak, widened by a factor between 1 and 2 so that it reaches the bulk of the density.

    In many dimensions the mass lies far from the mode, where the curvature may be different. Draws x from the density
    satisfy Stein's identity, −E[(xᵢ − modeᵢ) ∂ log q/∂xᵢ] = 1. The factor is adjusted so that draws from the widened
    peak do too, on average over the coordinates i.
    """
    steps = rng.normal(size=(STEIN_DRAWS, len(peak.centre))) @ peak.root
    factor = 1.0
    for _ in range(STEIN_ROUNDS):
        gradients = surface(peak.centre + factor * steps)[1]
        stein_mean = -factor * np.mean(steps * gradients)
        if stein_mean > 0:
            factor = np.clip(factor / np.sqrt(stein_mean), 1, 2)
    return _widened(peak, factor)


def _widened(peak: LocationScale, factor: float) -> LocationScale:
    return peak.reshaped(np.zeros(len(peak.centre)), factor**2 * np.eye(len(peak.centre)))


def _sampled(surface: WithGradient, peaks: list[LocationScale], rng: np.random.Generator) -> tuple[float, float]:
    """The log integral and its standard error, from an equal mixture of Student t distributions around the peaks."""
    shapes = []
    freedoms = []
    for peak in peaks:
        for freedom, width in _TAILS:
            shapes.append(_widened(peak, width))
            freedoms.append(freedom)
    mixture = StudentMixture(shapes, np.full(len(shapes), 1 / len(shapes)), freedoms)
    draws_of_each = max(DRAWS // len(peaks), FEWEST_DRAWS)
    draws = mixture.draws([draws_of_each] * len(shapes), rng)
    log_q = np.concatenate([surface(chunk)[0] for chunk in np.array_split(draws, len(draws) // CHUNK)])
    return importance_estimate(np.where(np.isnan(log_q), -np.inf, log_q) - mixture.log_density(draws))


def log_mass(
    log_density: Callable[[np.ndarray], np.ndarray], observed: np.ndarray, spread: float, *, discrete: bool
) -> np.ndarray:
    """The log integral over the real line, or the log sum over the integers, of each of several densities.

    `log_density` maps a grid of shape (nodes, densities) to an array of that shape. `observed` holds an observed value
    for each density, and `spread` is the standard deviation of the data. A result is +inf if the integral diverges, and
    NaN if it could not be found.
    """

    def evaluate(grid: np.ndarray) -> np.ndarray:
        return np.nan_to_num(log_density(grid), nan=-np.inf, neginf=-np.inf, posinf=np.inf)

    with np.errstate(all="ignore"):
        return _log_sum(evaluate, observed) if discrete else _log_integral(evaluate, observed, spread)


def _log_sum(log_density: Callable[[np.ndarray], np.ndarray], observed: np.ndarray) -> np.ndarray:
    """The log sum over the integers around each observed one, or NaN if the terms have not died away by the ends."""
    terms = log_density(observed + np.arange(-FURTHEST_COUNT, FURTHEST_COUNT + 1)[:, None])
    total = logsumexp(terms, axis=0)
    return np.where(np.maximum(terms[0], terms[-1]) < total - END_OF_SUM, total, np.nan)


def _log_integral(log_density: Callable[[np.ndarray], np.ndarray], observed: np.ndarray, spread: float) -> np.ndarray:
    """The log integral of each density, by the trapezoid rule on nodes that are dense at its mode.

    `sinh_nodes` gives the nodes centre + width·sinh(t), for `count` evenly spaced t within ±`reach`, and their weights.
    """
    # The mode is found on finer and finer grids, since the peak may be far narrower than the spread of the data.
    centre = observed
    columns = np.arange(len(observed))
    for resolution in (spread, 1e-3 * spread, 1e-6 * spread):
        grid, _ = sinh_nodes(centre, resolution, reach=12.0, count=513)
        values = log_density(grid)
        centre = grid[values.argmax(axis=0), columns]
    # A Normal log density falls by 0.5 at one standard deviation from its mode.
    near_peak = values > values.max(axis=0) - 0.5
    width = np.maximum(np.where(near_peak, np.abs(grid - centre), 0).max(axis=0), resolution)

    grid, spacing = sinh_nodes(centre, width, reach=16.0, count=4097)
    terms = log_density(grid) + np.log(spacing)
    fine = logsumexp(terms, axis=0)
    coarse = logsumexp(terms[::2], axis=0) + np.log(2)
    outermost = np.maximum(terms[0], terms[-1])
    is_reliable = (np.abs(fine - coarse) < SETTLED_MASS) & (outermost < fine - END_OF_INTEGRAL)
    # A term at the very end that is the largest of all shows that the integrand does not die away.
    diverges = outermost >= terms.max(axis=0)
    return np.select([is_reliable, diverges], [fine, np.inf], default=np.nan)
