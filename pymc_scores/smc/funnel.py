"""Coordinates that straighten a funnel, and a test of whether it holds a finite mass.

Given about as many observations as parameters, a regression's coefficients are as wide as its noise, which is itself
uncertain by orders of magnitude. No one metric suits that shape, and particles miss its tails without a sign. In units
of the noise the coefficients are a plain Normal.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pymc_scores.smc.laplace import TAILS, Guess, approximations
from pymc_scores.smc.location_scale import LocationScale, student_draws
from pymc_scores.smc.particles import Position, Target, efficiency, normalised
from pymc_scores.smc.rejuvenation import State

MAX_SCALES = 4  # each costs a search, and a matrix product in every evaluation
MIN_GROWTH = 0.2  # of the others' log volume over one standard deviation of a coordinate; less is no funnel
REACH = 3.0  # on a log scale: the widths are fitted over the range that holds 95% of a tail exp(−δ)
FAR = (10.0, 16.0)  # where any proper prior of a usable width has begun to tell
LEVEL = 0.05  # a log mass that falls more slowly than this has no integral that could be sampled
LEAST_WIDENING = 10  # of the other parameters between the two far points, if a coordinate is their scale


@dataclass(frozen=True)
class Funnel:
    """The `scales` move by δ, and the rest to centre + δ·shifts + exp(δ·M)v·root, with M = axes·rates·axes′."""

    scales: np.ndarray
    rest: np.ndarray
    centre: np.ndarray
    shifts: np.ndarray
    root: np.ndarray
    axes: np.ndarray
    rates: np.ndarray

    def plain(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """The points, the log Jacobian, and what the gradient needs."""
        delta = z[:, self.scales]
        v = z[:, self.rest]
        stages = []
        for j, (axes, rates) in enumerate(zip(self.axes, self.rates)):
            stages.append(v @ axes * np.exp(delta[:, [j]] * rates))
            v = stages[-1] @ axes.T
        theta = np.tile(self.centre, (len(z), 1))
        theta[:, self.scales] += delta
        theta[:, self.rest] += delta @ self.shifts + v @ self.root
        return theta, delta @ self.rates.sum(axis=1), stages


@dataclass(frozen=True, eq=False)
class Straightened:
    """A target in the coordinates (δ, v) of its funnel."""

    target: Target
    funnel: Funnel

    def log_density(self, z: np.ndarray, position: Position) -> np.ndarray:
        theta, log_jacobian, _ = self.funnel.plain(z)
        return self.target.log_density(theta, position) + log_jacobian

    def gradient(self, z: np.ndarray, position: Position) -> tuple[np.ndarray, np.ndarray]:
        own = self.funnel
        (theta, log_jacobian, stages) = self.funnel.plain(z)
        level, slope = self.target.gradient(theta, position)
        pull = slope[:, own.rest]
        slope = slope.copy()
        slope[:, own.scales] += pull @ own.shifts.T + own.rates.sum(axis=1)
        pull = pull @ own.root.T
        for j in reversed(range(len(stages))):
            pull = pull @ own.axes[j]
            slope[:, own.scales[j]] += (pull * stages[j]) @ own.rates[j]
            pull = pull * np.exp(z[:, own.scales[[j]]] * own.rates[j]) @ own.axes[j].T
        slope[:, own.rest] = pull
        return level + log_jacobian, slope

    def increments(self, z: np.ndarray, start: int, stop: int) -> np.ndarray:
        return self.target.increments(self.funnel.plain(z)[0], start, stop)

    def reparametrised(self, theta: np.ndarray, gradient: np.ndarray) -> Self:
        return self

    def converted(self, theta: np.ndarray, source: Self) -> np.ndarray:
        return theta


def in_plain_coordinates(state: State) -> State:
    own = state.kernel.target
    if not isinstance(own, Straightened):
        return state
    particles = replace(state.particles, theta=own.funnel.plain(state.particles.theta)[0])
    return replace(state, particles=particles, kernel=replace(state.kernel, target=own.target))


def section(target: Target, position: Position, point: np.ndarray, held: np.ndarray | int) -> Guess:
    """The other coordinates' posterior and its log mass, with some `held` where they are in `point`."""
    rest = np.delete(np.arange(len(point)), held)

    def whole(some: np.ndarray) -> np.ndarray:
        theta = np.tile(point, (len(some), 1))
        theta[:, rest] = some
        return theta

    def gradient(some: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        level, slope = target.gradient(whole(some), position)
        return level, slope[:, rest]

    rng = np.random.default_rng(0)  # the same draws for each section, so that their errors cancel
    return approximations(lambda some: target.log_density(whole(some), position), gradient, point[None, rest], rng)[0]


def widening(target: Target, position: Position, mode: LocationScale) -> dict[int, int]:
    """The coordinates along which the others widen most, and the sign of the way in which they do."""
    d = len(mode.centre)
    sd = np.linalg.norm(mode.root, axis=0)
    if d < 2:
        return {}
    # The curvature along a few random directions among the others, here and one unit to each side.
    steps = (
        0.1
        * np.random.default_rng(0).normal(size=(3, 1, 1, d))
        / np.linalg.norm(mode.inverse, axis=1)
        * (1 - np.eye(d))
    )
    sides = mode.centre + np.array([-1, 0, 1])[:, None, None] * np.eye(d)
    ahead, behind = (target.gradient((sides + s * steps).reshape(-1, d), position)[1] for s in (1, -1))
    bends = np.abs(np.vecdot((behind - ahead).reshape(3, 3, d, d), steps)).sum(axis=0)
    # A scale widens them on one side and narrows them on the other. A coefficient does the same on both.
    below, above = np.nan_to_num(-np.diff(np.log(bends), axis=0), posinf=0, neginf=0) / 2
    growth = np.median([below, above, np.zeros(d)], axis=0) * (d - 1) * np.minimum(sd, 1)
    ranked = np.argsort(-np.abs(growth))[: min(MAX_SCALES, d - 1)]
    return {
        int(j): int(np.sign(growth[j])) for j in ranked if abs(growth[j]) > max(MIN_GROWTH, np.abs(growth).max() / 8)
    }


def endless(target: Target, position: Position, mode: LocationScale, flat: np.ndarray) -> list[int]:
    """The `flat` coordinates along which the others widen as fast as the density falls."""
    found = []
    for j, sign in (pair for pair in widening(target, position, mode).items() if flat[pair[0]]):
        (_, here), (inner, near), (outer, far) = (
            section(target, position, _moved(mode.centre, j, sign * k), j) for k in (0, *FAR)
        )
        # Along a coefficient's heavy tail the others widen too, but in proportion and not exponentially.
        is_scale = np.linalg.norm(np.nan_to_num(outer.root @ inner.inverse), 2) > LEAST_WIDENING
        if is_scale and near > here - 15 and far > near - LEVEL * (FAR[1] - FAR[0]):  # or else too faint to matter
            found.append(j)
    return found


def straightened(target: Target, position: Position, mode: LocationScale) -> tuple[Funnel, list[Guess]] | None:
    """The funnel at this position and a guess in its coordinates, unless there is none that helps."""
    found = widening(target, position, mode)
    while found:
        funnel = _fitted(target, position, mode, found)
        if funnel is not None and (idle := funnel.scales[np.abs(funnel.rates).max(axis=1) < MIN_GROWTH]).size:
            del found[idle[-1]]  # it widened the others only through another scale
            continue
        if funnel is not None:
            other = Straightened(target, funnel)
            rng = np.random.default_rng(0)
            guesses = approximations(
                lambda z, other=other: other.log_density(z, position),  # type: ignore[misc]
                lambda z, other=other: other.gradient(z, position),  # type: ignore[misc]
                np.zeros((1, len(mode.centre))),
                rng,
            )
            # A plain guess that misses the tails flatters itself, so the funnel need not quite match it.
            if _efficiency(other, position, guesses[0][0]) > 0.7 * _efficiency(target, position, mode):
                return funnel, guesses
        found.popitem()
    return None


def _fitted(target: Target, position: Position, mode: LocationScale, signs: dict[int, int]) -> Funnel | None:
    scales = np.array(list(signs))
    centre = mode.centre.copy()
    rest = np.delete(np.arange(len(centre)), scales)
    (axis, _) = section(target, position, centre, scales)
    centre[rest] = axis.centre
    shifts = []
    axes = []
    rates = []
    for j, sign in signs.items():
        # How the others' mode moves with the scale is a matter of its neighbourhood, and how they widen of its tail.
        slopes = target.gradient(np.array([_moved(centre, j, h) for h in (0.01, -0.01)]), position)[1][:, rest]
        shifts.append((slopes[0] - slopes[1]) / 0.02 @ axis.root.T @ axis.root)
        far = _moved(centre, j, sign * REACH)
        far[rest] += sign * REACH * shifts[-1]
        ratio = section(target, position, far, scales)[0].root @ axis.inverse
        if not np.isfinite(ratio).all():
            return None
        _, widths, directions = np.linalg.svd(ratio)
        axes.append(directions.T)
        rates.append((np.log(widths) / (sign * REACH)).clip(-1.5, 1.5))  # a variance's log gives ½, and a deviation's 1
    return Funnel(scales, rest, centre, np.array(shifts), axis.root, np.array(axes), np.array(rates))


def _moved(point: np.ndarray, coordinate: int, step: float) -> np.ndarray:
    return point + step * (np.arange(len(point)) == coordinate)


def _efficiency(target: Target, position: Position, shape: LocationScale) -> float:
    theta = shape.centre + student_draws(np.random.default_rng(0), 512, len(shape.centre), TAILS) @ shape.root
    return float(
        np.nan_to_num(efficiency(normalised(target.log_density(theta, position) - shape.log_density(theta, TAILS))))
    )
