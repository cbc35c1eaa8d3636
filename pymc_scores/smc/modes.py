"""A search for the modes of a posterior, at several points on its way through the data.

Chains that all miss a mode agree with each other, so no diagnostic of theirs can show it. At the start, at the end and
at times between, the search draws points from the prior and from far around the known mode, and climbs from those that
lie beyond a valley. It drops the modes whose mass is negligible throughout, and those that only relabel another. Short
Markov chains then tell a real gap from a funnel. If several modes are left, `mixture.py` covers them.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import softmax

from pymc_scores.smc.hmc import Gradient
from pymc_scores.smc.laplace import NO_DENSITY, Guess, LogDensity, approximations
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.particles import Position, Target
from pymc_scores.smc.population import Population
from pymc_scores.smc.start import initialise

NEGLIGIBLE = 7.0  # a mode whose log mass is this far below the largest changes no score
VALLEY = 1.0  # the fall in log density that separates two modes
ROUNDING = 1e-9  # of a log density
NO_CURVATURE = 1e-12  # a step with less teaches BFGS nothing
APART = 0.42  # how far from ½ the chance that one draw exceeds another is, for Normals 2 standard deviations apart


@dataclass(frozen=True)
class Modes:
    """The modes given the first `steps`. The first is the one that a single search would have followed."""

    steps: int
    guesses: list[Guess]

    @property
    def shares(self) -> np.ndarray:
        return softmax([log_mass for _, log_mass in self.guesses])

    def held(self, theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weight of the particles that belong to each mode."""
        nearest = np.argmax([shape.log_density(theta, 4.0) for shape, _ in self.guesses], axis=0)  # modes may be skewed
        return np.bincount(nearest, weights, len(self.guesses))


def checkpoints(start: int, stop: int, ratio: float) -> list[int]:
    """Numbers of steps from `start` to `stop`, each at most about `ratio` times the last."""
    count = 1 + max(1, int(np.ceil(np.log((stop + 1) / (start + 1)) / np.log(ratio))))
    return sorted(set((np.geomspace(start + 1, stop + 1, count).round().astype(int) - 1).tolist()))


def find_modes(
    target: Target, known: list[Guess], prior: LocationScale, times: list[int], draws: int, rng: np.random.Generator
) -> list[Modes]:
    """Follow the `known` modes through the `times`, and at each look for others from `draws` dispersed points.

    `prior` says how wide to look: about the prior where it is proper, and with a scale of 1 elsewhere. Where the
    mode that is followed jumps, the time of the jump is added.
    """
    at_start = known[0][0]
    found = list[Modes]()

    def laplace(steps: int, point: np.ndarray) -> Guess:
        return approximations(*_functions(target, steps), point[None], rng)[0]

    def modes_from(steps: int, main: Guess, points: list[np.ndarray]) -> Modes:
        (log_density, gradient) = _functions(target, steps)
        tops = np.vstack([main[0].centre, *points])
        tops = _distinct(log_density, _climbed(log_density, gradient, tops, main[0])) if len(tops) > 1 else tops
        heights = log_density(tops)
        tops = tops[~(heights < heights[0] - 1000 * (abs(heights[0]) + 100))]  # no later rows could make up for that
        others = (laplace(steps, top) for top in tops[1 : max(6, draws // 256)])  # each costs a Newton search
        # A search that stalls on a slope has far more mass about it than its height allows a mode.
        peaks = (
            g for g in others if NO_DENSITY < g[1] < log_density(g[0].centre[None])[0] + g[0].log_det + len(tops.T) + 20
        )
        return Modes(steps, [main, *peaks])

    for steps in times:
        main = laplace(steps, known[0][0].centre) if found else known[0]
        ends = np.array([known[0][0].centre, main[0].centre])
        if found and (jump := _jump(target, ends, found[-1].steps, steps)) is not None:
            found.append(modes_from(jump, laplace(jump, ends[0]), [ends]))
        points = _dispersed(ends[1], at_start, prior, draws, rng)
        points = _beyond_a_valley(_functions(target, steps)[0], ends[1], points, max(8, draws // 64))  # to climb
        found.append(modes_from(steps, main, [*(shape.centre for shape, _ in known[1:]), points]))
        known = found[-1].guesses
    return found


def _functions(target: Target, steps: int) -> tuple[LogDensity, Gradient]:
    return partial(target.log_density, position=Position(steps)), partial(target.gradient, position=Position(steps))


def _jump(target: Target, ends: np.ndarray, first: int, last: int) -> int | None:
    """The time at which the second of two points overtakes the first, if a valley then parts them."""
    if last - first < 2:
        return None
    heights = target.log_density(ends, Position(first))[:, None] + target.increments(ends, first, last - 1).cumsum(
        axis=1
    )
    steps = first + 1 + int(np.nan_to_num(np.abs(heights[1] - heights[0]), nan=np.inf).argmin())
    return steps if len(_distinct(_functions(target, steps)[0], ends)) > 1 else None


def rivals(target: Target, found: list[Modes]) -> list[Modes]:
    """The same, without modes that never matter, or that only relabel another and so predict as it does."""
    times = [modes.steps for modes in found]
    kept = []
    for i, modes in enumerate(found):
        first = times[max(i - 1, 0)]
        last = times[min(i + 1, len(times) - 1)]
        terms = target.increments(np.array([shape.centre for shape, _ in modes.guesses]), 0, last)
        masses = np.array([log_mass for _, log_mass in modes.guesses])
        # Each mode's mass between the neighbouring times, as if it stayed where it is.
        paths = np.insert(terms.clip(-1e30).cumsum(axis=1), 0, 0, axis=1)
        paths = masses[:, None] + paths[:, first:] - paths[:, [modes.steps]]
        chosen = [0]
        for k in np.flatnonzero((paths - paths.max(axis=0)).max(axis=1) > -NEGLIGIBLE):
            if not any(np.allclose(terms[k], terms[j], rtol=0.01, atol=0.01) for j in chosen):  # a search's error
                chosen.append(int(k))
        kept.append(Modes(modes.steps, [modes.guesses[k] for k in chosen]))
    return kept


def _dispersed(
    centre: np.ndarray, at_start: LocationScale, prior: LocationScale, count: int, rng: np.random.Generator
) -> np.ndarray:
    """The centre with one, some or all of its coordinates drawn afresh.

    A fresh value comes from the prior, from up to 300 standard deviations away, from a change of sign, or from
    another coordinate. The last two find mirror images and exchanged labels, of which there are few, so they get
    the fewest draws. The prior is widened a little, and given heavy tails, to reach modes at its edge.
    """
    d = len(centre)
    sd = np.linalg.norm(at_start.root, axis=0)
    shape = (count, d)
    fresh = [
        prior.centre + 1.2 * rng.standard_t(4, shape) @ prior.root,
        centre + sd * rng.choice([-1, 1], shape) * 10 ** (rng.uniform(0, 2.2, (count, 1)) + rng.uniform(0, 0.3, shape)),
        -centre + sd * rng.normal(size=shape),
        centre[rng.permuted(np.broadcast_to(np.arange(d), shape), axis=1)] + sd * rng.normal(size=shape),
    ]
    values = np.array(fresh)[rng.choice(4, count, p=[0.5, 0.3, 0.1, 0.1]), np.arange(count)]
    changed = rng.random(shape) < rng.choice([0, min(0.5, 2 / d), 1], (count, 1))
    changed[np.arange(count), rng.integers(d, size=count)] = True
    return np.where(changed, values, centre)


def _beyond_a_valley(log_density: LogDensity, centre: np.ndarray, points: np.ndarray, count: int) -> np.ndarray:
    """The highest points to which the density rises again on the way from the centre. A log-concave one has none."""
    # Three points show a fall and a rise, and 0.1 is well above rounding and below any valley that matters.
    rays = centre + np.array([0.35, 0.7, 1.0])[:, None, None] * (points - centre)
    near, middle, far = log_density(rays.reshape(-1, len(centre))).reshape(3, -1)
    heights = np.concatenate(
        [np.where(middle > near + 0.1, middle, -np.inf), np.where(far > np.minimum(near, middle) + 0.1, far, -np.inf)]
    )
    ranked = np.argsort(-heights)[: np.isfinite(heights).sum()]
    # The very highest may all be on one hill, so half come from further down.
    picks = np.concatenate(
        [np.arange(count // 2), np.geomspace(count // 2, max(len(ranked) / 2, count), count // 2)]
    ).astype(int)
    return rays[1:].reshape(-1, len(centre))[ranked[np.unique(picks[picks < len(ranked)])]]


def _climbed(log_density: LogDensity, gradient: Gradient, points: np.ndarray, metric: LocationScale) -> np.ndarray:
    """Climb from all the points at once by BFGS, which SciPy would do with a call for each point and step."""
    points, d, lengths = points.copy(), points.shape[1], 4.0 ** np.arange(-5, 3)
    inverse = np.tile(np.eye(d), (len(points), 1, 1))
    active = np.arange(len(points))
    heights, slopes = gradient(points)
    slopes = np.nan_to_num(slopes @ metric.root.T, posinf=0, neginf=0)
    for _ in range(40 + 2 * d):  # BFGS needs about d steps to learn the curvature, and then converges fast
        direction = np.einsum("kij,kj->ki", inverse[active], slopes[active])
        # A short step stays on the same hill; far from the main mode the hills are wider.
        reach = 1 + np.linalg.norm(metric.standardise(points[active]), axis=1, keepdims=True) / 50
        direction /= np.maximum(1, np.linalg.norm(direction, axis=1, keepdims=True) / reach)
        steps = lengths[:, None, None] * direction
        levels = log_density((points[active] + steps @ metric.root).reshape(-1, d)).reshape(len(lengths), -1)
        best = np.argmin(np.vstack([np.diff(levels, axis=0) > -ROUNDING, np.zeros(len(active))]), axis=0)
        rising = levels[best, np.arange(len(active))] > heights[active] + 1e-3  # Newton's method finishes the climb
        step = steps[best, np.arange(len(active))][rising]
        active = active[rising]
        if len(active) == 0:
            break
        points[active] += step @ metric.root
        heights[active], new = gradient(points[active])
        new = np.nan_to_num(new @ metric.root.T, posinf=0, neginf=0)
        change = slopes[active] - new
        slopes[active] = new
        curvature = np.einsum("ki,ki->k", step, change)[:, None, None]
        rho = np.where(curvature > NO_CURVATURE, 1 / curvature, 0)
        left = np.eye(d) - rho * step[:, :, None] * change[:, None]
        inverse[active] = left @ inverse[active] @ left.mT + rho * step[:, :, None] * step[:, None]
        inverse[active] *= np.where(rho > 0, 1, 8)  # where the slope does not flatten, go faster
    return points


def _distinct(log_density: LogDensity, tops: np.ndarray) -> np.ndarray:
    """The first point, and then from the highest down each that a valley parts from all those before it."""
    heights = log_density(tops)
    left = np.concatenate([[0], 1 + np.argsort(-heights[1:])])
    kept = []
    while len(left):
        first = left[0]
        left = left[1:][np.isfinite(heights[left[1:]])]
        kept.append(first)
        between = tops[first] + np.linspace(0, 1, 11)[1:-1, None, None] * (tops[left] - tops[first])
        lowest = log_density(between.reshape(-1, tops.shape[1])).reshape(9, -1).min(axis=0) if len(left) else 0
        left = left[lowest < np.minimum(heights[first], heights[left]) - VALLEY]
    return tops[kept]


def are_separated(target: Target, modes: Modes, rng: np.random.Generator) -> bool:
    """Whether Markov chains that start at the first two modes stay apart.

    A funnel has several peaks, parted by a valley on the straight line, that chains pass between with ease.
    """
    population = Population(192, len(modes.guesses[0][0].centre))
    samples = []
    for guess in modes.guesses[:2]:
        state, _ = initialise(target, [guess], population, Position(modes.steps), rng)
        samples.append(target.converted(state.particles.resampled(population.base, rng), state.kernel.target))
    exceeds = (samples[0][:, None] > samples[1]).mean(axis=(0, 1))
    return bool(np.abs(exceeds - 0.5).max() > APART)
