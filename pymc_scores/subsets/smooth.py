"""Sub-models of any smooth likelihood, fitted a batch at a time by quasi-Newton steps on one compiled function."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.exact.zellner import over_g
from pymc_scores.graph.likelihood import Density, Likelihood, Schedule
from pymc_scores.predictive.integrate.marginalised import Marginalised
from pymc_scores.smc.laplace import approximations, coordinate_scales
from pymc_scores.subsets.family import NO_FIT, SEPARATED, Family, Fits
from pymc_scores.subsets.terms import Terms

MAX_STEPS = 200
SETTLED = 1e-7  # the gain in log likelihood that a further step promises
FLAT = 1e-6  # a curvature, of about 1 in the smallest model, that differences of gradients cannot tell from none
FADED = 1e4  # a variance that has grown this much since the smallest model shows a likelihood that only levels off


@dataclass(frozen=True, eq=False)
class Smooth(Family):
    """The smallest model's estimate is at z = 0, where the likelihood's curvature is about 1 along each axis."""

    likelihood: Density  # with its gradient, of all the parameters
    origin: np.ndarray
    axes: np.ndarray  # from z to those parameters
    most_listed, averaged = 2**12, 400

    def at(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        level, slope = self.likelihood(self.origin + z @ self.axes)
        slope = slope @ self.axes.T
        return np.where(np.isfinite(slope).all(axis=1), level, -np.inf), slope

    def curvatures(self, z: np.ndarray) -> np.ndarray:
        """Minus the Hessian at each point."""
        steps = z[:, None] + 1e-3 * np.array([-1, 1])[:, None, None, None] * np.eye(z.shape[1])
        below, above = self.at(steps.reshape(-1, z.shape[1]))[1].reshape(steps.shape)
        return np.nan_to_num((below - above + (below - above).mT) / 4e-3)

    @cached_property
    def _smallest(self) -> tuple[float, np.ndarray]:
        zero = np.zeros((1, len(self.axes)))
        return self.at(zero)[0][0], self.curvatures(zero)[0]

    @cached_property
    def _largest(self) -> tuple[np.ndarray, np.ndarray]:
        """Its estimate and curvature, from which the others are foreseen; or the smallest's, if it has none."""
        free, curvature = np.ones((1, len(self.axes)), bool), self._smallest[1]
        z, _, faults = self._climbed(0.0 * free, _inverse(curvature, free)[0], free)
        return (0 * z[0], curvature) if faults[0] else (z[0], self.curvatures(z)[0])

    def fit(self, masks: np.ndarray, with_moments: bool = False) -> Fits:
        free = np.pad(masks[:, self.owners], [(0, 0), (0, len(self.axes) - len(self.owners))], constant_values=True)
        (floor, first), (estimate, curvature) = self._smallest, self._largest
        inverse, ranks = _inverse(curvature, free)
        foreseen = inverse @ (curvature @ estimate)
        z, level, faults = self._climbed(np.where((self.at(foreseen)[0] > floor)[:, None], foreseen, 0), inverse, free)
        k = ranks - _inverse(first, free[:1] & (np.arange(free.shape[1]) >= len(self.owners)))[1]
        faults = np.where(ranks >= self.n + (faults == 0), NO_FIT, faults)
        log_bf, shrinkage, spread = over_g(
            self.n_obs or self.n, k.clip(0), np.where(faults == NO_FIT, 0, 2 * (level - floor)).clip(0)
        )
        covariance = _inverse(self.curvatures(z), free)[0] if with_moments else inverse
        return Fits(np.where(faults == NO_FIT, -np.inf, log_bf), faults, shrinkage, spread, z, covariance)

    def _climbed(
        self, z: np.ndarray, inverse: np.ndarray, free: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By BFGS with backtracking, from each point along its `free` coordinates. Also the heights and the faults."""
        z, inverse, lengths = z.copy(), inverse.copy(), np.ones(len(z))
        (level, slope), widths, active = self.at(z), inverse.diagonal(0, 1, 2).max(axis=1), np.arange(len(z))
        for _ in range(MAX_STEPS):
            direction = np.vecdot(inverse[active], slope[active, None])
            is_open = (np.vecdot(direction, slope[active]) > SETTLED) & (lengths[active] > 1e-9)
            if not (active := active[is_open]).size:
                break
            step = direction[is_open] * lengths[active, None]
            height, pull = self.at(z[active] + step)
            rose = height > level[active]
            lengths[active] = np.where(rose, np.minimum(4 * lengths[active], 1), lengths[active] / 4)
            moved, step, change = active[rose], step[rose], ((slope[active] - pull) * free[active])[rose]
            z[moved], level[moved], slope[moved] = z[moved] + step, height[rose], pull[rose]
            bend, image = np.vecdot(step, change), np.vecdot(inverse[moved], change[:, None])
            rho = np.where(bend > 0, 1 / np.maximum(bend, 1e-300), 0)[:, None]
            half = rho * (step * (1 + rho * np.vecdot(change, image)[:, None]) / 2 - image)
            inverse[moved] += half[:, :, None] * step[:, None] + step[:, :, None] * half[:, None]
            inverse[moved[bend <= 0]] *= 4  # where the slope does not flatten, go faster
        faults = SEPARATED * (
            inverse.diagonal(0, 1, 2)[:, : len(self.owners)].max(axis=1) > FADED * np.maximum(widths, 1)
        )
        faults[active] = NO_FIT
        return z, level, np.where(np.isfinite(level), faults, NO_FIT)

    def doubts(self) -> list[str]:
        """Climb again from other points of the largest model."""
        (estimate, curvature), free = self._largest, np.ones((16, len(self.axes)), bool)
        starts = estimate + np.random.default_rng(0).normal(size=free.shape) * np.sqrt(self.n / len(estimate))
        _, level, faults = self._climbed(starts, _inverse(curvature, free)[0], free)
        peaks = level[faults == 0]
        if not estimate.any() or not (peaks > self.at(estimate[None])[0][0] + 0.1).any():
            return []
        return [
            "The likelihood has several modes, and the search may have fitted some sub-models at a lower one. Set "
            "initval= near the mode that you mean, or compare a few models with pms.select."
        ]


def _inverse(curvature: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `free`, a positive pseudo-inverse of the curvature among those coordinates, and its rank."""
    size = max(free.sum(axis=1).max(), 1)
    rows, chosen = np.arange(len(free))[:, None, None], np.argsort(~free, axis=1, kind="stable")[:, :size]
    block, inverse = (rows, chosen[:, :, None], chosen[:, None]), np.zeros((*free.shape, free.shape[1]))
    both = free[:, :, None] & free[:, None]
    values, vectors = np.linalg.eigh((curvature * both)[block])
    is_seen = np.abs(values) > FLAT
    inverse[block] = vectors * (is_seen / np.maximum(np.abs(values), FLAT))[:, None] @ vectors.mT
    return inverse * both, is_seen.sum(axis=1)


def smooth_model(model: Marginalised, terms: Terms, n: int) -> Smooth:
    vector, likelihood = model.graph.vector, Likelihood(model.graph, [], None, "always")
    density = likelihood.density(
        Schedule([np.zeros(len(y), int) for y in likelihood.data], 1), 1, gradient=True, start=0
    )
    elements = [(p.name, i) for p in vector.parameters for i in range(p.size)]
    searched = [elements.index(element) for own in terms.elements for element in own]
    origin, identity = np.where(np.isin(range(vector.size), searched), 0, vector.initial), np.eye(vector.size)
    if not np.isfinite(density(origin[None])[0][0]):
        raise ScoreError(
            "Without its terms, the likelihood is zero at the initial point. Keep an intercept, or set initval=."
        )
    plain = np.flatnonzero(~vector.transformed)
    method = "from each sub-model's gain in deviance, under Zellner and Siow's prior"
    whole = Smooth(
        Family.owners_of(terms),
        n,
        [elements[i] for i in plain],
        origin[plain],
        identity,
        method,
        density,
        origin,
        identity,
    )

    def scaled(family: Smooth) -> Smooth:
        scales = coordinate_scales(lambda z: family.at(z)[0], np.zeros(len(family.axes)))
        return replace(family, axes=scales[:, None] * family.axes)

    kept = np.delete(identity, searched, axis=0)
    kept = kept[
        np.any(density(origin + np.random.default_rng(0).normal(0, 1e-3, (2, vector.size)))[1] @ kept.T != 0, axis=0)
    ]
    if len(kept):
        smallest = replace(whole, axes=kept)
        ((mode, _), *_) = approximations(
            lambda z: smallest.at(z)[0], smallest.at, np.zeros((1, len(kept))), np.random.default_rng(0)
        )
        whole = replace(whole, origin=origin + mode.centre @ kept)
        smallest = scaled(replace(whole, axes=kept))
        free = np.ones((1, len(kept)), bool)
        z, _, _ = replace(smallest, owners=np.zeros(len(kept)))._climbed(
            0.0 * free, _inverse(smallest._smallest[1], free)[0], free
        )
        whole = replace(whole, origin=whole.origin + z[0] @ smallest.axes)
    # Each term's axis also moves the kept parameters to their best, so that raw predictors are as good as centred ones.
    whole, p = scaled(replace(whole, axes=np.vstack([identity[searched], kept]))), len(searched)
    raw = np.abs(whole.axes[range(p), searched])
    for _ in range(2):
        curvature, axes = whole._smallest[1], whole.axes.copy()
        values, vectors = np.linalg.eigh(curvature[p:, p:])
        root = vectors[:, np.abs(values) > 1e-12] / np.sqrt(np.abs(values[np.abs(values) > 1e-12]))
        axes[:p] -= curvature[:p, p:] @ root @ root.T @ axes[p:]
        whole = scaled(replace(whole, axes=np.vstack([axes[:p], root.T @ axes[p:]])))
    axes = whole.axes.copy()
    axes[:p] *= (np.abs(axes[range(p), searched]) < raw / FLAT)[:, None]  # or it is aliased with the kept ones
    return replace(whole, axes=axes, centre=whole.origin[plain], basis=axes[:, plain])
