"""The integral of a hand-written density over several coordinates, by importance sampling around its modes."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import optimize, stats
from scipy.special import logsumexp

type Surface = Callable[[np.ndarray], Sequence[np.ndarray]]  # points in rows -> log densities, gradients
type Peak = tuple[np.ndarray, np.ndarray]  # a mode, and a root of the covariance around it

_TAILS = ((100, 1.0), (3, 1.2), (1, 3.0))  # (degrees of freedom, width) of the proposals around each mode


def log_volume(surface: Surface, rows: np.ndarray, spread: np.ndarray, searches: int) -> tuple[float, float]:
    """The log of the integral and its standard error, or NaN where sampling cannot tell.

    Modes are sought `searches` times, from the observed `rows` and from around the modes found so far.
    """
    rng, size = np.random.default_rng(0), rows.shape[1]
    peaks: list[Peak] = []
    with np.errstate(all="ignore"):
        for search in range(searches):
            start = rows[rng.integers(len(rows))]
            if peaks and search % 2:
                known, root = peaks[rng.integers(len(peaks))]
                start = known + 10 ** rng.uniform(0.3, 2) * root @ rng.normal(size=size)
            mode = _climb(surface, start, spread)
            if mode is None or any(np.linalg.norm(np.linalg.solve(r, mode - m)) < 1 for m, r in peaks):
                continue
            if (width := _width(surface, mode, spread)) is not None:
                peaks.append((mode, _rescaled(surface, mode, width, rng)))
        return _sampled(surface, peaks, rng) if peaks else (np.nan, np.nan)


def _climb(surface: Surface, start: np.ndarray, spread: np.ndarray) -> np.ndarray | None:
    def depth(step: np.ndarray) -> tuple[float, np.ndarray]:
        level, slope = surface((start + spread * step)[None])
        return -level[0], -slope[0] * spread

    found = optimize.minimize(depth, np.zeros(len(start)), jac=True, method="BFGS", options={"maxiter": 300})
    return start + spread * found.x if np.isfinite(found.fun) and np.abs(found.x).max() < 1e8 else None


def _width(surface: Surface, mode: np.ndarray, spread: np.ndarray) -> np.ndarray | None:
    """Curvature over steps as wide as the peak itself, which a kink at the mode does not spoil."""
    root = np.diag(1e-3 * spread)
    for _ in range(30):
        secant = (surface(mode - root.T)[1] - surface(mode + root.T)[1]) @ root / 2
        if not np.isfinite(secant).all():
            return None
        curvatures, axes = np.linalg.eigh(secant + secant.T)
        stretch = np.clip(np.abs(curvatures / 2) ** -0.5, 0.1, 10)
        root = root @ (axes * stretch) @ axes.T
        if np.abs(np.log(stretch)).max() < 0.05:
            break
    return root if np.linalg.cond(root / spread[:, None]) < 1e7 else None


def _rescaled(surface: Surface, mode: np.ndarray, root: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """In many dimensions the mass lies far from the mode. Stein's identity gives the width that reaches it."""
    steps, scale = rng.normal(size=(64, len(mode))) @ root.T, 1.0
    for _ in range(6):
        pull = -scale * np.mean(steps * surface(mode + scale * steps)[1])
        scale = np.clip(scale / np.sqrt(pull), 1, 2) if pull > 0 else scale
    return scale * root


def _sampled(surface: Surface, peaks: list[Peak], rng: np.random.Generator) -> tuple[float, float]:
    size, each = len(peaks[0][0]), max(2**13 // len(peaks), 256)
    parts = [
        (mode, width * root, stats.multivariate_t(np.zeros(size), df=df))
        for mode, root in peaks
        for df, width in _TAILS
    ]
    points = np.vstack([mode + unit.rvs(each, rng).reshape(each, size) @ root.T for mode, root, unit in parts])
    proposal = np.full(len(points), -np.inf)
    for mode, root, unit in parts:
        log_density = unit.logpdf(np.linalg.solve(root, (points - mode).T).T) - np.linalg.slogdet(root)[1]
        proposal = np.logaddexp(proposal, log_density - np.log(len(parts)))
    levels = np.concatenate([surface(chunk)[0] for chunk in np.array_split(points, len(points) // 512)])
    log_weights = np.where(np.isnan(levels), -np.inf, levels) - proposal
    total = logsumexp(log_weights)
    error = float(np.exp(log_weights - total).std() * np.sqrt(len(points)))
    return (total - np.log(len(points)), error) if error < 0.03 else (np.nan, np.nan)
