"""Coordinates that straighten a funnel-shaped posterior, and a test of whether the funnel has a finite integral.

Given about as many observations as parameters, a regression's coefficients β are as uncertain as its noise σ is large,
and σ is itself uncertain by orders of magnitude. So the posterior is a funnel, which widens in β as log σ grows. No one
covariance matrix suits that shape, and particles miss its tails without any sign of trouble. But (β − β̂) / σ is a plain
Normal, so we sample that instead.

This file finds such coordinates from the density alone. A *scale* is a coordinate, such as log σ, along which the
others widen exponentially. A *section* is the posterior of the others while the scales are held fixed. A *guess* is a
Normal approximation to a posterior, as a location and scale, with the log of its *mass*, the integral of its density.
Throughout, `position` says how much of the data the posterior has seen, and `mode` is a Normal approximation to it.
`target` gives its log density and gradient at rows of points. A `LocationScale`, or *shape*, maps a standard Normal row
z to ``centre + z @ root``, and its `inverse` is that of `root`.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from pymc_scores.smc.laplace import TAILS, Guess, approximations
from pymc_scores.smc.location_scale import LocationScale, student_draws
from pymc_scores.smc.particles import Position, Target, efficiency, normalised
from pymc_scores.smc.rejuvenation import State

MAX_SCALES = 4  # Each scale costs a search, and a matrix product in every evaluation.
MIN_GROWTH = 0.2  # A coordinate is no scale unless it changes the log width of the others by this much.
FAINTER = 8  # Nor is it one if another coordinate widens them this many times as fast.
N_DIRECTIONS = 3  # The others' width is measured along this many random directions,
PROBE = 0.1  # with steps of about this many of their conditional standard deviations.

REACH = 3.0  # The widening is fitted over this distance δ along a scale, which holds 95% of a tail exp(−δ).
DIFFERENCE_STEP = 0.01  # This step along a scale shows how the others' mode moves with it.
MAX_RATE = 1.5  # This bounds the fitted rates of widening. A log variance has the rate ½, and a log σ has 1.
TRIAL_DRAWS = 512  # The old and the new coordinates are compared on an importance sample of this size.
# The new ones are used if their effective sample size exceeds this share of the old ones'. It is below 1 because a
# sample that misses the tails looks more efficient than it is.
LEAST_RELATIVE_EFFICIENCY = 0.7

# Whether the integral is finite is judged from the sections at these two distances along a scale. Any proper prior of a
# usable width has begun to fall by then.
FAR = (10.0, 16.0)
SLOWEST_FALL = 0.05  # A log mass that falls by less for each unit of distance has no integral that could be sampled.
LEAST_WIDENING = 10  # Between those two sections, a true scale widens the others by more than this factor.
FAINT_TAIL = 15  # A tail whose log mass is this far below that of the section through the mode does not matter.


@dataclass(frozen=True)
class Funnel:
    """A change of coordinates from z, in which the posterior is nearly Normal, to the model's own parameters θ.

    Write δ for the entries of z at the scales, and v for the rest. With one scale, the map is

        θ[scales] = centre[scales] + δ
        θ[rest] = centre[rest] + δ·shifts + v·exp(δM)·root,  where M = axes·diag(rates)·axesᵀ.

    With several, v is multiplied by the exp(δM) of each in turn.
    """

    scales: np.ndarray  # the indices of the scales
    rest: np.ndarray  # the indices of the other coordinates
    centre: np.ndarray
    shifts: np.ndarray  # (scales, rest): how the mode of the rest moves with each scale
    root: np.ndarray  # (rest, rest): a square root of their covariance at δ = 0
    axes: np.ndarray  # (scales, rest, rest): for each scale, the directions in which they widen, as columns
    rates: np.ndarray  # (scales, rest): the growth of the log width in each of those directions, for a unit of δ

    def plain(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """The parameters θ for each row of `z`, the log Jacobian up to a constant, and the stages of the map.

        There is a stage for each scale: v just after that scale has stretched it, along its axes. Gradients need them.
        """
        delta = z[:, self.scales]
        v = z[:, self.rest]
        stages = []
        for j, (axes, rates) in enumerate(zip(self.axes, self.rates)):
            stretched = v @ axes * np.exp(delta[:, [j]] * rates)
            stages.append(stretched)
            v = stretched @ axes.T
        theta = np.tile(self.centre, (len(z), 1))
        theta[:, self.scales] += delta
        theta[:, self.rest] += delta @ self.shifts + v @ self.root
        return theta, delta @ self.rates.sum(axis=1), stages


@dataclass(frozen=True, eq=False)
class Straightened:
    """A model's posteriors in the coordinates z of a funnel. The sampler can use it as its `Target`."""

    target: Target  # the same posteriors in the model's own coordinates
    funnel: Funnel

    def log_density(self, z: np.ndarray, position: Position) -> np.ndarray:
        theta, log_jacobian, _ = self.funnel.plain(z)
        return self.target.log_density(theta, position) + log_jacobian

    def gradient(self, z: np.ndarray, position: Position) -> tuple[np.ndarray, np.ndarray]:
        """The log density and its gradient in z."""
        theta, log_jacobian, stages = self.funnel.plain(z)
        level, slope_in_theta = self.target.gradient(theta, position)
        return level + log_jacobian, self._slope_in_z(z, stages, slope_in_theta)

    def gradient_alone(self, z: np.ndarray, position: Position) -> np.ndarray:
        theta, _, stages = self.funnel.plain(z)
        return self._slope_in_z(z, stages, self.target.gradient_alone(theta, position))

    def _slope_in_z(self, z: np.ndarray, stages: list[np.ndarray], slope_in_theta: np.ndarray) -> np.ndarray:
        """The chain rule, backwards through the `stages` of `Funnel.plain`. It adds the log Jacobian's gradient too."""
        funnel = self.funnel
        slope_in_rest = slope_in_theta[:, funnel.rest]
        slope = slope_in_theta.copy()
        slope[:, funnel.scales] += slope_in_rest @ funnel.shifts.T + funnel.rates.sum(axis=1)
        slope_in_v = slope_in_rest @ funnel.root.T
        for j in reversed(range(len(stages))):
            slope_in_stage = slope_in_v @ funnel.axes[j]
            slope[:, funnel.scales[j]] += (slope_in_stage * stages[j]) @ funnel.rates[j]
            stretch = np.exp(z[:, funnel.scales[[j]]] * funnel.rates[j])
            slope_in_v = slope_in_stage * stretch @ funnel.axes[j].T
        slope[:, funnel.rest] = slope_in_v
        return slope

    def increments(self, z: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The log likelihood of each step of the data from `start` to `stop`, which needs no Jacobian."""
        theta, _, _ = self.funnel.plain(z)
        return self.target.increments(theta, start, stop)

    def reparametrised(self, theta: np.ndarray, gradient: np.ndarray) -> Self:
        """This very target, since the sampler must not change a funnel's coordinates."""
        return self

    def converted(self, theta: np.ndarray, source: Self) -> np.ndarray:
        """The points as they are, since the coordinates never change."""
        return theta


def in_plain_coordinates(state: State) -> State:
    """The sampler's state with its points and its target in the model's own coordinates, for reading and not moving."""
    target = state.kernel.target
    if not isinstance(target, Straightened):
        return state
    theta, _, _ = target.funnel.plain(state.particles.theta)
    particles = replace(state.particles, theta=theta)
    return replace(state, particles=particles, kernel=replace(state.kernel, target=target.target))


def section(target: Target, position: Position, point: np.ndarray, held: np.ndarray | int) -> Guess:
    """A guess at the posterior of the other coordinates, while those with the indices `held` stay as in `point`."""
    rest = np.delete(np.arange(len(point)), held)

    def completed(others: np.ndarray) -> np.ndarray:
        theta = np.tile(point, (len(others), 1))
        theta[:, rest] = others
        return theta

    def log_density(others: np.ndarray) -> np.ndarray:
        return target.log_density(completed(others), position)

    def gradient(others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        level, slope = target.gradient(completed(others), position)
        return level, slope[:, rest]

    rng = np.random.default_rng(0)  # Every section uses the same draws, so that their errors cancel in a difference.
    return approximations(log_density, gradient, point[None, rest], rng)[0]


def widening(target: Target, position: Position, mode: LocationScale) -> dict[int, int]:
    """The indices of the likely scales, strongest first. Each maps to 1 if the others widen as it grows, or to −1."""
    d = len(mode.centre)
    if d < 2:
        return {}
    # A width is the curvature to the power −½. These are the changes in its log over a unit below and above the mode.
    log_curvatures = np.log(_curvatures_of_others(target, position, mode))
    below, above = np.nan_to_num(-np.diff(log_curvatures, axis=0), posinf=0, neginf=0) / 2
    # A scale widens the others on one side of the mode and narrows them on the other, so its two changes have one sign.
    # A coefficient does the same on both sides. The median with 0 is the smaller change, or 0 if their signs differ.
    rate = np.median([below, above, np.zeros(d)], axis=0)
    # This is the growth of the log volume of all the others, over a standard deviation of the coordinate or a unit.
    sd = np.linalg.norm(mode.root, axis=0)
    growth = rate * (d - 1) * np.minimum(sd, 1)
    strongest = np.argsort(-np.abs(growth))[: min(MAX_SCALES, d - 1)]
    least_growth = max(MIN_GROWTH, np.abs(growth).max() / FAINTER)
    return {int(j): int(np.sign(growth[j])) for j in strongest if abs(growth[j]) > least_growth}


def _curvatures_of_others(target: Target, position: Position, mode: LocationScale) -> np.ndarray:
    """How sharply the log density bends in the other coordinates, when each coordinate is moved by −1, 0 and 1.

    The result has the shape (3, coordinates). It is summed over a few random directions, and only its ratios matter.
    """
    d = len(mode.centre)
    # The axes of these arrays are: the direction, the move of −1, 0 or 1, the coordinate moved, and the point's entry.
    directions = np.random.default_rng(0).normal(size=(N_DIRECTIONS, 1, 1, d))
    inverse_sds = np.linalg.norm(mode.inverse, axis=1)  # These are 1 over the conditional standard deviations.
    off_diagonal = 1 - np.eye(d)  # A step leaves out the coordinate that was moved.
    steps = PROBE * directions / inverse_sds * off_diagonal
    points = mode.centre + np.array([-1, 0, 1])[:, None, None] * np.eye(d)
    _, slopes_ahead = target.gradient((points + steps).reshape(-1, d), position)
    _, slopes_behind = target.gradient((points - steps).reshape(-1, d), position)
    changes = (slopes_behind - slopes_ahead).reshape(N_DIRECTIONS, 3, d, d)
    return np.abs(np.vecdot(changes, steps)).sum(axis=0)


def endless(target: Target, position: Position, mode: LocationScale, flat: np.ndarray) -> list[int]:
    """The scales that make the posterior improper, because the others widen along them as fast as the density falls.

    Only the coordinates that the mask `flat` marks as having a flat prior are tested.
    """
    near_distance, far_distance = FAR
    found = []
    for j, sign in widening(target, position, mode).items():
        if not flat[j]:
            continue
        _, central_mass = section(target, position, mode.centre, held=j)
        near, near_mass = section(target, position, _moved(mode.centre, j, sign * near_distance), held=j)
        far, far_mass = section(target, position, _moved(mode.centre, j, sign * far_distance), held=j)
        # Along a coefficient's heavy tail the others widen too, but in proportion and not exponentially.
        is_scale = np.linalg.norm(np.nan_to_num(far.root @ near.inverse), ord=2) > LEAST_WIDENING
        matters = near_mass > central_mass - FAINT_TAIL
        is_level = far_mass > near_mass - SLOWEST_FALL * (far_distance - near_distance)
        if is_scale and matters and is_level:
            found.append(j)
    return found


def straightened(target: Target, position: Position, mode: LocationScale) -> tuple[Funnel, list[Guess]] | None:
    """Coordinates that straighten the posterior, and guesses at it in them. None if there is no funnel or none helps.

    We try all the likely scales together, and drop one at a time until the new coordinates work.
    """
    signs = widening(target, position, mode)
    while signs:
        funnel = _fitted(target, position, mode, signs)
        if funnel is not None:
            # A coordinate that widens nothing while the other scales are held had only been correlated with one.
            idle = funnel.scales[np.abs(funnel.rates).max(axis=1) < MIN_GROWTH]
            if idle.size:
                del signs[idle[-1]]
                continue
            guesses = _guesses_if_it_helps(Straightened(target, funnel), position, mode)
            if guesses:
                return funnel, guesses
        signs.popitem()  # This drops the weakest.
    return None


def _guesses_if_it_helps(straight: Straightened, position: Position, mode: LocationScale) -> list[Guess] | None:
    """Guesses in the funnel's coordinates, or None if they make a clearly worse importance proposal than `mode`."""
    guesses = approximations(
        partial(straight.log_density, position=position),
        partial(straight.gradient, position=position),
        points=np.zeros((1, len(mode.centre))),
        rng=np.random.default_rng(0),
    )
    shape, _ = guesses[0]
    new_efficiency = _efficiency(straight, position, shape)
    old_efficiency = _efficiency(straight.target, position, mode)
    return guesses if new_efficiency > LEAST_RELATIVE_EFFICIENCY * old_efficiency else None


def _fitted(target: Target, position: Position, mode: LocationScale, signs: dict[int, int]) -> Funnel | None:
    """The funnel whose scales are the keys of `signs`, or None if a section has no finite width.

    For each scale, we compare the section through the mode with one further along in the direction of its sign.
    """
    scales = np.array(list(signs))
    centre = mode.centre.copy()
    rest = np.delete(np.arange(len(centre)), scales)
    central, _ = section(target, position, centre, held=scales)
    centre[rest] = central.centre
    shifts = []
    axes = []
    rates = []
    for j, sign in signs.items():
        # The others' mode moves by their covariance times the change in their gradient. We measure that at the centre.
        neighbours = np.array([_moved(centre, j, DIFFERENCE_STEP), _moved(centre, j, -DIFFERENCE_STEP)])
        _, slopes = target.gradient(neighbours, position)
        above, below = slopes[:, rest]
        shift = (above - below) / (2 * DIFFERENCE_STEP) @ central.root.T @ central.root
        shifts.append(shift)

        # Their widening matters in the tail, so we measure it there.
        distance = sign * REACH
        far_point = _moved(centre, j, distance)
        far_point[rest] += distance * shift
        far, _ = section(target, position, far_point, held=scales)
        ratio = far.root @ central.inverse
        if not np.isfinite(ratio).all():
            return None
        # The singular values are the factors by which the section has widened, along the right singular vectors.
        _, stretches, directions = np.linalg.svd(ratio)
        axes.append(directions.T)
        rates.append((np.log(stretches) / distance).clip(-MAX_RATE, MAX_RATE))
    return Funnel(scales, rest, centre, np.array(shifts), central.root, np.array(axes), np.array(rates))


def _moved(point: np.ndarray, coordinate: int, step: float) -> np.ndarray:
    """A copy of the point, with `step` added to one coordinate."""
    moved = point.astype(float)
    moved[coordinate] += step
    return moved


def _efficiency(target: Target, position: Position, shape: LocationScale) -> float:
    """The effective sample size of importance sampling from a Student t of this shape, as a share of its draws.

    The Student t has TAILS degrees of freedom.
    """
    z = student_draws(np.random.default_rng(0), TRIAL_DRAWS, len(shape.centre), TAILS)
    theta = shape.centre + z @ shape.root
    log_weights = target.log_density(theta, position) - shape.log_density(theta, TAILS)
    return float(np.nan_to_num(efficiency(normalised(log_weights))))
