"""The integral of a density: by quadrature in one coordinate, and by importance sampling in several."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import logsumexp

from pymc_scores.smc.laplace import climb
from pymc_scores.smc.location_scale import LocationScale, StudentMixture
from pymc_scores.spaces.scales import sinh_nodes

type WithGradient = Callable[[np.ndarray], Sequence[np.ndarray]]  # points in rows -> log densities, gradients

MAX_ERROR = 0.03  # of a log integral that is found by sampling
_TAILS = ((100, 1.0), (3, 1.2), (1, 3.0))  # (degrees of freedom, width) of the proposals around each mode
LOST = 1e8  # spreads of the data: a search that goes further has found no mode
SETTLED_WIDTH = 0.05  # the change in the log of a peak's width at which it is left alone
WORST_CONDITION = 1e7  # a peak that is more elongated is a ridge, which sampling cannot measure
SETTLED_MASS = 1e-4  # the most by which halving the nodes may change a log integral


def log_normaliser(surface: WithGradient, rows: np.ndarray, spread: np.ndarray, searches: int) -> tuple[float, float]:
    """The log of the integral and its standard error, or NaN where sampling cannot tell.

    Modes are sought `searches` times, from the observed `rows` and from around the modes found so far.
    """
    rng = np.random.default_rng(0)
    size = rows.shape[1]
    peaks: list[LocationScale] = []
    with np.errstate(all="ignore"):
        for search in range(searches):
            start = rows[rng.integers(len(rows))]
            if peaks and search % 2:
                known = peaks[rng.integers(len(peaks))]
                start = known.centre + 10 ** rng.uniform(0.3, 2) * rng.normal(size=size) @ known.root
            mode = climb(surface, start, spread, 300)
            is_lost = not np.abs((mode - start) / spread).max() < LOST or not np.isfinite(surface(mode[None])[0][0])
            if is_lost or any(np.linalg.norm(other.standardise(mode)) < 1 for other in peaks):
                continue
            peak = _peak(surface, mode, spread)
            if peak is not None:
                peaks.append(_rescaled(surface, peak, rng))
        return _sampled(surface, peaks, rng) if peaks else (np.nan, np.nan)


def _peak(surface: WithGradient, mode: np.ndarray, spread: np.ndarray) -> LocationScale | None:
    """The curvature over steps as wide as the peak itself, since a kink at the mode has no Hessian."""
    peak = LocationScale.diagonal(mode, 1e-3 * spread)
    for _ in range(30):
        secant = (surface(mode - peak.root)[1] - surface(mode + peak.root)[1]) @ peak.root.T / 2
        if not np.isfinite(secant).all():
            return None
        curvatures, axes = np.linalg.eigh(secant + secant.T)
        stretch = np.clip(np.abs(curvatures / 2) ** -0.5, 0.1, 10)
        peak = peak.reshaped(np.zeros(len(mode)), axes * stretch**2 @ axes.T)
        if np.abs(np.log(stretch)).max() < SETTLED_WIDTH:
            break
    return peak if np.linalg.cond(peak.root / spread) < WORST_CONDITION else None


def _rescaled(surface: WithGradient, peak: LocationScale, rng: np.random.Generator) -> LocationScale:
    """In many dimensions the mass lies far from the mode. Stein's identity gives the width that reaches it."""
    steps = rng.normal(size=(64, len(peak.centre))) @ peak.root
    scale = 1.0
    for _ in range(6):
        pull = -scale * np.mean(steps * surface(peak.centre + scale * steps)[1])
        scale = np.clip(scale / np.sqrt(pull), 1, 2) if pull > 0 else scale
    return _widened(peak, scale)


def _widened(peak: LocationScale, factor: float) -> LocationScale:
    return peak.reshaped(np.zeros(len(peak.centre)), factor**2 * np.eye(len(peak.centre)))


def _sampled(surface: WithGradient, peaks: list[LocationScale], rng: np.random.Generator) -> tuple[float, float]:
    shapes, tails = zip(*((_widened(peak, width), nu) for peak in peaks for nu, width in _TAILS))
    mixture = StudentMixture(shapes, np.full(len(shapes), 1 / len(shapes)), tails)
    points = mixture.draws([max(2**14 // len(peaks), 256)] * len(shapes), rng)
    levels = np.concatenate([surface(chunk)[0] for chunk in np.array_split(points, len(points) // 512)])
    log_weights = np.where(np.isnan(levels), -np.inf, levels) - mixture.log_density(points)
    total = logsumexp(log_weights)
    error = float(np.exp(log_weights - total).std() * np.sqrt(len(points)))
    return (total - np.log(len(points)), error) if error < MAX_ERROR else (np.nan, np.nan)


def log_mass(
    log_density: Callable[[np.ndarray], np.ndarray], observed: np.ndarray, spread: float, discrete: bool
) -> np.ndarray:
    """The log of each curve's integral or sum: +inf if it diverges, NaN where quadrature cannot tell."""

    def evaluate(grid: np.ndarray) -> np.ndarray:
        return np.nan_to_num(log_density(grid), nan=-np.inf, neginf=-np.inf, posinf=np.inf)

    with np.errstate(all="ignore"):
        if discrete:
            values = evaluate(observed + np.arange(-2048.0, 2049.0)[:, None])
            total = logsumexp(values, axis=0)
            return np.where(np.maximum(values[0], values[-1]) < total - 25, total, np.nan)

        centre = observed
        columns = np.arange(len(observed))
        for scale in (spread, 1e-3 * spread, 1e-6 * spread):
            grid = sinh_nodes(centre, scale, 12.0, 513)[0]
            values = evaluate(grid)
            centre = grid[values.argmax(axis=0), columns]
        near_peak = values > values.max(axis=0) - 0.5
        width = np.maximum(np.where(near_peak, np.abs(grid - centre), 0).max(axis=0), scale)
        grid, spacing = sinh_nodes(centre, width, 16.0, 4097)
        terms = evaluate(grid) + np.log(spacing)
        fine = logsumexp(terms, axis=0)
        coarse = logsumexp(terms[::2], axis=0) + np.log(2)
        ends = np.maximum(terms[0], terms[-1])
        settled = (np.abs(fine - coarse) < SETTLED_MASS) & (ends < fine - 14)
        return np.where(settled, fine, np.where(ends >= terms.max(axis=0), np.inf, np.nan))
