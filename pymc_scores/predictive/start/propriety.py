"""Test numerically whether a posterior is proper given the first rows, and find the rows that would make it so.

The data arrive in steps, each of which is one row or one group of rows. The first steps, called the start, are
conditioned on and not scored. Under flat priors they must be enough to give the posterior a finite integral. For
example, if each of four groups has a mean with a flat prior, the start needs a row from each group.

No numerical test can prove that an integral is finite. So `ProprietyCheck` has one test for each common way in which it
is not, and each test returns a `Finding`. The thresholds below are tolerances of those tests, and are not derived from
theory. A coordinate is one element of the parameter vector on its unconstrained scale, such as log σ.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pymc_scores.errors import ScoreError
from pymc_scores.predictive.chains.posterior import Posterior
from pymc_scores.smc.funnel import Funnel, endless, section, straightened
from pymc_scores.smc.hmc import Gradient
from pymc_scores.smc.laplace import NO_DENSITY, Guess, LogDensity, approximations, coordinate_scales
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.particles import Position
from pymc_scores.smc.propriety import Escape, escapes, first_replicate, reaches_cut_off

# Finding a point of positive density.
# Each distance from the initial point has this number of random tries. The nearest that works is taken.
TRIES_BY_DISTANCE = {0: 1, 1e-3: 1, 0.3: 8, 1: 16, 3: 32, 10: 64}
JITTER = 0.5  # small random moves are this share of a coordinate's width, or of 1, so that no link function saturates

# Telling flat, vague and wide priors from the others.
PRIOR_POINTS = 8  # the gradient of the log prior is compared at this many random points
FLAT_TOLERANCE = 1e-12  # a gradient that varies by at most this share of its size is constant but for rounding
VAGUE_PRECISION = 1e-6  # a prior with no more precision, such as a Normal of sd 1,000, identifies nothing in practice
WIDE_RATIO = 25  # a prior with this many times less precision than one step gives is too weak to stop a separation

# The test of rank.
FEWEST_RANK_POINTS = 3  # gradients are taken at no fewer points, since at one point a step shows only one direction
GRADIENT_ROUNDING = 1e-9  # a part of a gradient that is a smaller share of its largest element is taken for rounding
LEAST_BLAME = 1e-3  # a coordinate is named as unidentified if it is at least this share as much so as the worst one
TINY = 1e-300  # the least divisor, which keeps a gradient of zeros from becoming NaN

# The search for the mode, and along rays from it.
SEARCHES = 3  # the mode is sought from this many points, in case there are several modes
MOST_RESTARTED = 50  # with more coordinates there is only one search, since each costs the cube of their number
SEARCH_SPREAD = 2  # the searches begin up to this many jitters from the first point, so that they differ
WIDEST_AXES = 8  # only this many of the posterior's axes are followed, since an improper direction is among the widest
FAR_TRAVEL = 10  # a search that moved by more jitters than this may itself have followed an improper direction
LEAST_CLIMB = 0.01  # its move is followed only if the log density changed this much, as a Normal's does over 0.14 sd
CLEAR_LOSS = 3  # a step stops a ray if its log likelihood falls by this much along it, which is odds of 20 to 1
INVOLVED_SHARE = 0.1  # a coordinate is named as moving with a ray if it makes this share of the largest move

# Separation that no ray finds.
LOOK_AHEAD = 256  # later steps that are searched for a replicate or a contradiction; of even 10,000 groups some recur
RULED_OUT = 50  # a log probability below minus this, for one value, takes a linear predictor of about this size
LARGEST_SMALL_COUNT = 12  # past this, that bound grows with the counts, as does the loss of a row that fits badly

# A noise scale that collapses to zero.
RUNAWAY = 20  # a collapse is looked for only if the search moved this far, which on a log scale is a factor of 5·10⁸
ABSURD_LOSS = 1e18  # a later row that loses this much log density is about 10⁹ standard deviations from its prediction
# A coordinate has collapsed if its sd is below share · |mode| + floor. With an absurd later row as evidence, a loose
# test is enough. Without one the sd must be at the limit of rounding, which ends the search about two digits early.
LOOSE_COLLAPSE = (1e-9, 1e-9)  # (share, floor)
STRICT_COLLAPSE = (2e-14, 1e-40)
SHRUNK_SD = 1e-3  # a coordinate with a smaller sd is taken to be narrowed by the noise scale, and not to be that scale

# Sections. A section is the posterior of the other coordinates while one is held fixed. Its mass is that coordinate's
# marginal density.
MOST_SECTIONED = 200  # with more coordinates no sections are taken, since each needs a search for its mode
MOST_FLAT_SCALES = 6  # more flat coordinates are taken for coefficients and not scales, and each costs twelve searches
TAIL_PLACES = (-18, -6, 0, 6, 18)  # in posterior sds; over a threefold distance an integrable tail more than halves
NO_MASS = 30  # a section whose log mass is this far below the main one is too faint for its estimate to mean anything
FUNNEL_PLACES = range(-9, 10, 3)  # on a log scale, so that a scale grows about twentyfold from one section to the next
FUNNEL_REACH = 12  # their middle stays this near the first point, since far down a funnel rounding hides its shape
SAME_MASS = 1.5  # three log masses within this range are level; a density that falls as √scale loses twice as much
NARROWING = 4  # the least product of two successive changes in log volume, each of which is about 3 in a funnel


@dataclass
class Finding:
    """The outcome of one test. The test has found a fault only if `improper` is not empty."""

    needed: set[int] = field(default_factory=set)  # the steps that the start should hold, counted from 0
    improper: list[str] = field(default_factory=list)  # the coordinates that the present start leaves improper
    hopeless: bool = False  # whether they stay improper given all the data
    guesses: list[Guess] = field(default_factory=list)  # the shape and log mass of each mode found, the heaviest first
    identified: int = 0  # the number of independent directions on which the data bear
    cause: str = ""  # "count", "empty", "aliased", "separation" or "ties", which chooses the advice in a message
    involved: list[str] = field(default_factory=list)  # the coordinates that move along with the improper ones


class ProprietyCheck:
    """Tests of one model's posterior, given the first `start` steps of one order of the rows.

    Each test looks for one fault:

    - `by_count`: there are more flat parameters than observed values.
    - `by_rank`: no row bears on some direction, as with an empty cell or aliased columns.
    - `by_search`: the density does not fall along some straight ray, as under separation in a logistic model.
    - `replicate`: tied rows within a group let the noise go to zero.
    - `by_funnel` and `by_profile`: the density falls along a scale, but the other parameters widen just as fast.

    The tests use non-centred coordinates, in which a flat hyperprior shows as a flat coordinate. Three masks mark the
    coordinates: `flat` where the log prior is linear, `vague` where it is nearly so, and `free` for all but the latent
    variables, such as random effects, that their own prior holds in place.

    `written` is the posterior with its hierarchies as the user wrote them, and ``Position(k)`` selects the one given k
    steps. `names` are the observed variables, for messages, and `is_discrete` says whether any of them is discrete.
    A mode is a `LocationScale`: a `centre`, and a matrix `root` whose rows are moves of one sd, so that rootᵀ·root is
    the covariance.
    """

    def __init__(self, written: Posterior, start: int, names: list[str], is_discrete: bool = False) -> None:
        self.is_discrete = is_discrete
        self.near: LocationScale | None = None  # the mode of a similar posterior, if there is one
        self.posterior = written.with_centring(centred=False)
        self.start = start
        self.labels = written.likelihood.labels
        self.rng = np.random.default_rng(0)
        initial = self.posterior.converted(written.likelihood.initial[None], written)[0]
        self.point = self._finite_point(initial, names)
        self.jitter = JITTER * np.minimum(self._widths_after(start), 1)

        # The posterior after no steps is the prior. A linear log prior has the same gradient everywhere.
        points = self.point + self.rng.uniform(-1, 1, (PRIOR_POINTS, len(initial)))
        with np.errstate(invalid="ignore"):
            _, prior_gradients = self.posterior.gradient(points, Position(0))
            gradient_range = np.ptp(prior_gradients, axis=0)
            self._prior_precision = gradient_range / 2  # The points are up to 2 apart in each coordinate.
            self.vague = self._prior_precision <= VAGUE_PRECISION
            self.flat = gradient_range <= FLAT_TOLERANCE * np.abs(prior_gradients).max(axis=0, initial=0)
        self.free = (written.likelihood.roles != "latent") | self.vague

    def _finite_point(self, initial: np.ndarray, names: list[str]) -> np.ndarray:
        """The initial point, or else a random point near it at which the log density is finite."""
        distances = np.repeat(list(TRIES_BY_DISTANCE), list(TRIES_BY_DISTANCE.values()))
        points = initial + distances[:, None] * self.rng.normal(size=(len(distances), len(initial)))
        finite = np.isfinite(self.posterior.log_density(points, Position(self.start)))
        if not finite.any():
            raise ScoreError(
                f"The log density of the model of {names} is not finite at or near its initial point. Look for the "
                "cause with model.debug(), and set initval= where the data are possible."
            )
        return points[finite.argmax()]

    def _widths_after(self, steps: int) -> np.ndarray:
        """The rough width in each coordinate of the posterior given this many steps, judged at `self.point`."""
        return coordinate_scales(partial(self.posterior.log_density, position=Position(steps)), self.point)

    def carried_to(self, written: Posterior) -> Self:
        """A check of a similar posterior of the same model, whose search begins at this one's mode to save time.

        The other posterior may have the rows in another order, or the likelihood under another power.
        """
        other = copy.copy(self)
        other.posterior = written.with_centring(centred=False)
        other.near = self.mode
        # A fresh generator makes the result independent of which other posteriors were checked first.
        other.rng = np.random.default_rng(0)
        for cached in ("search", "rank", "replicate", "straightened"):
            vars(other).pop(cached, None)
        return other

    @cached_property
    def search(self) -> Finding:
        """The finding of `by_search` under the priors as they are written."""
        return self.by_search()

    @property
    def mode(self) -> LocationScale:
        """The centre and shape of the heaviest mode that the search found."""
        shape, _ = self.search.guesses[0]
        return shape

    @cached_property
    def rank(self) -> Finding:
        """The finding of `by_rank` for all the `free` coordinates."""
        return self.by_rank(self.free)

    @cached_property
    def wide(self) -> np.ndarray:
        """A mask of the coordinates whose prior is proper, but so wide that the start should treat it as flat.

        A coordinate is left out if even all the data would leave it improper under a flat prior.
        """
        wide = self.vague & ~self.flat
        n_steps = self.posterior.schedule.n_steps
        if self.is_discrete:
            # The first rows of discrete data can be separated, and then only the prior holds a coefficient back.
            widths = self._widths_after(n_steps)
            is_coefficient = self.free & ~self.flat & ~self.posterior.likelihood.transformed
            # One step's share of the posterior precision is about 1 / (n_steps · width²).
            is_weak = WIDE_RATIO * self._prior_precision * n_steps * widths**2 < 1
            wide |= is_coefficient & is_weak
        if not wide.any():
            return wide
        given_all_data = copy.copy(self)
        given_all_data.start = n_steps
        return wide & ~np.isin(self.labels, given_all_data.by_search(wide).improper)

    @cached_property
    def replicate(self) -> Finding:
        """Find the first step that keeps the noise away from zero, if it comes after the start.

        Where group effects are integrated out, only a second row of some group tells the noise from the effects. If
        such a row exactly repeats the first, the posterior is improper until a row comes that does not.
        """
        likelihood = self.posterior.likelihood
        if not any(likelihood.needs_history):  # The rows are independent given the parameters.
            return Finding()
        stop = min(self.posterior.schedule.n_steps, self.start + LOOK_AHEAD)
        possible_scales = np.flatnonzero(likelihood.transformed & self.free).tolist()
        for coordinate in possible_scales:
            with np.errstate(all="ignore"):
                mode = self.near or self.mode
                found = first_replicate(self.posterior, mode.centre, coordinate, self.start, stop)
            if found:
                step, follows_a_tie = found
                improper = [self.labels[coordinate]] if follows_a_tie else []
                return Finding(needed={step}, improper=improper, cause="ties")
        return Finding()

    def by_count(self) -> Finding:
        """Find whether the flat coordinates outnumber the observed values in the start."""
        schedule = self.posterior.schedule
        data = self.posterior.likelihood.data
        # Element k is the number of values in the first k steps.
        values_so_far = sum(rows_so_far * y[0].size for rows_so_far, y in zip(schedule.bounds, data))
        enough_steps = int(np.searchsorted(values_so_far, self.flat.sum()))
        if enough_steps <= self.start:
            return Finding()
        return Finding(
            needed={enough_steps - 1},
            improper=list(np.array(self.labels)[self.flat]),
            hopeless=enough_steps > schedule.n_steps,
            cause="count",
        )

    def by_rank(self, which: np.ndarray, near: LocationScale | None = None) -> Finding:
        """Find the steps that first bear on each direction among the coordinates in the mask `which`.

        A step bears on the directions in which its log likelihood has a gradient. In a linear model the gradient is a
        multiple of the row of the design matrix, so this finds the first rows that give that matrix its full rank. The
        gradients are taken at a few random points, around the mode `near` if it is given.
        """
        size = int(which.sum())
        if size == 0:
            return Finding()
        schedule = self.posterior.schedule
        points = self._points_for_rank(size, near)

        def gradients(first: int, stop: int) -> np.ndarray:
            _, at_points = self.posterior.likelihood.density(schedule, stop, gradient=True, start=first)(points)
            at_points = at_points[:, which]
            return np.where(np.isfinite(at_points).all(axis=1, keepdims=True), at_points, 0)

        # Each coordinate is put in units of its typical gradient, so that the units of a predictor do not matter.
        magnitudes = np.abs([gradients(0, stop) for stop in {max(self.start, 1), schedule.n_steps}]).max(axis=0)
        units = np.median(_unit_rows(magnitudes), axis=0)
        units = np.where(units > 0, units, 1.0)
        span = _GradientSpan(lambda first, stop: gradients(first, stop) / units, size)

        finding = Finding()
        basis_after_start = None  # It stays None if the start itself bears on every direction.
        step = 0
        while len(span.basis) < size and step < schedule.n_steps:
            if step >= self.start:
                if basis_after_start is None:
                    basis_after_start = span.basis
                if not span.is_extended_by(step, schedule.n_steps):
                    break
                step = span.first_extending_step(step, schedule.n_steps)
            if span.extend(step):
                finding.needed.add(step)
            step += 1

        finding.identified = len(span.basis)
        finding.hopeless = finding.identified < size
        # A coordinate that never has a gradient is like an empty cell. Otherwise the fault lies in a combination.
        finding.cause = "aliased" if magnitudes.any(axis=0).all() else "empty"
        basis = span.basis if finding.hopeless else basis_after_start
        if basis is not None:
            # The distance of each coordinate's own axis from the span is 0 if the rows identify that coordinate.
            distances = np.sqrt(np.maximum(1 - (basis**2).sum(axis=0), 0))
            finding.improper = list(np.array(self.labels)[which][distances > LEAST_BLAME * distances.max()])
        return finding

    def _points_for_rank(self, size: int, near: LocationScale | None) -> np.ndarray:
        """Random points at which to take gradients, enough for the start to show `size` directions twice over."""
        count = FEWEST_RANK_POINTS + 2 * size // max(self.start, 1)
        is_long_move = np.arange(count) % 2 == 1  # Every second point moves by up to 1, and the rest by up to a jitter.
        reaches = np.where(is_long_move[:, None], 1.0, self.jitter)
        moves = reaches * self.rng.uniform(-1, 1, (count, len(self.point)))
        if near is None:
            return self.point + moves
        # If a predictor is far from zero, a move of its coefficient alone shifts all the rows alike. Only moves along
        # the posterior's own axes show that the predictor differs from the intercept.
        along_axes = self.rng.uniform(-1, 1, moves.shape) @ near.root
        return near.centre + np.vstack([moves, along_axes])

    def by_search(self, wide: np.ndarray | None = None) -> Finding:
        """Find the modes, any ray from the mode along which the density does not fall, and the first step to stop it.

        Such a ray is called an escape. The priors of the coordinates in the mask `wide` are taken as flat, so that a
        wide prior gets the same start as a flat one.
        """
        if len(self.point) == 0:
            return Finding(guesses=[(LocationScale.diagonal(self.point, self.point), 0.0)])
        log_density, gradient = self._density_with_flat(wide)
        points = self._points_for_search(log_density)
        has_all_data = self.start == self.posterior.schedule.n_steps
        with np.errstate(all="ignore"):
            guesses = approximations(log_density, gradient, points, self.rng, self.near)
            mode, _ = guesses[0]
            rays = self._escapes_from(mode, log_density)
            if np.abs(mode.centre - self.point).max() > RUNAWAY and not has_all_data:
                collapse = self._collapse(mode, guesses)
                if collapse is not None:
                    return collapse

        finding = Finding(guesses=guesses, cause="separation" if self.is_discrete else "")
        for ray in rays:
            stopping_step = None if has_all_data else self._first_step_against(ray)
            if stopping_step is None:
                finding.hopeless = True
            else:
                finding.needed.add(stopping_step)
        if finding.hopeless and self.near is not None:
            # The mode of the similar posterior may lie on a steep slope of this one, so search again without it.
            self.near = None
            return self.by_search(wide)
        if not rays and not has_all_data and (self.flat.any() or wide is not None):
            finding.needed.update(self._against_separation(mode))

        finding.improper = list(dict.fromkeys(self.labels[ray.coordinate] for ray in rays))
        for ray in rays:
            moves = np.abs(ray.far - ray.near) / self.jitter
            finding.involved += [self.labels[j] for j in np.flatnonzero(moves > INVOLVED_SHARE * moves.max())]
        return finding

    def _density_with_flat(self, wide: np.ndarray | None) -> tuple[LogDensity, Gradient]:
        """The log posterior given the start, without and with its gradient, if the `wide` priors were flat."""
        posterior = self.posterior
        if wide is None:
            position = Position(self.start)
            return partial(posterior.log_density, position=position), partial(posterior.gradient, position=position)

        def gradient(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            of_start = posterior.likelihood.density(posterior.schedule, self.start, gradient=True, start=0)
            log_likelihood, likelihood_gradient = of_start(theta)
            # Holding the wide coordinates at one point makes the prior constant in them.
            log_prior, prior_gradient = posterior.gradient(np.where(wide, self.point, theta), Position(0))
            return log_likelihood + log_prior, likelihood_gradient + np.where(wide, 0, prior_gradient)

        def log_density(theta: np.ndarray) -> np.ndarray:
            return gradient(theta)[0]

        return log_density, gradient

    def _points_for_search(self, log_density: LogDensity) -> np.ndarray:
        """The points from which the mode is sought: that of a similar posterior, or else a few random ones."""

        def is_possible(point: np.ndarray) -> bool:
            return np.isfinite(log_density(point[None])[0])

        count = SEARCHES if len(self.point) <= MOST_RESTARTED else 1
        jittered = self.point + self.jitter * self.rng.uniform(-SEARCH_SPREAD, SEARCH_SPREAD, (count, len(self.point)))
        if self.near is not None and is_possible(self.near.centre):
            return self.near.centre[None]
        return np.array([point if is_possible(point) else self.point for point in jittered])

    def _escapes_from(self, mode: LocationScale, log_density: LogDensity) -> list[Escape]:
        """The rays from the mode along which the density does not fall.

        Those tried are each coordinate, the posterior's widest principal axes, and the way that the search came.
        """
        axes = np.linalg.svd(mode.root / self.jitter)
        directions = (axes.S[:, None] * axes.Vh * self.jitter)[:WIDEST_AXES]
        travelled = mode.centre - self.point
        if np.abs(travelled / self.jitter).max() > FAR_TRAVEL:
            # Where only one part of the likelihood is separated, such as a hurdle's, the search moved the other
            # parameters too. So the ray is also tried with only its part along the axes on which the posterior is wide.
            wide_axes = axes.Vh[axes.S > FAR_TRAVEL]
            along_wide_axes = (travelled / self.jitter) @ wide_axes.T @ wide_axes * self.jitter
            moves = np.array([travelled, along_wide_axes])
            # A move that is short beside the posterior's width would look level, however proper the posterior is.
            climbs = log_density(mode.centre[None]) - log_density(mode.centre - moves)
            is_too_short = np.abs(climbs) < LEAST_CLIMB
            directions = np.vstack([directions, moves[~is_too_short]])
        rays = escapes(log_density, mode.centre, coordinate_scales(log_density, mode.centre), directions)
        if self.posterior.likelihood.is_cut_off:
            # This likelihood is set to zero where a parameter is too large to compute with, which could pass for a
            # fall of the density.
            for coordinate in np.flatnonzero(self.flat).tolist():
                rays += reaches_cut_off(log_density, mode.centre, coordinate)
        return rays

    def _first_step_against(self, ray: Escape) -> int | None:
        """The first step after the start whose likelihood clearly falls along the ray, if there is one."""
        ends = np.array([ray.near, ray.far])
        at_near, at_far = self.posterior.increments(ends, self.start, self.posterior.schedule.n_steps)
        falls = (at_far < at_near - CLEAR_LOSS) | np.isneginf(at_far)
        return self.start + int(falls.argmax()) if falls.any() else None

    def _against_separation(self, mode: LocationScale) -> list[int]:
        """The first later step, if any, that a point one sd from the mode all but rules out. It needs discrete data.

        Where only some rows are separated, the improper directions form a narrow cone that straight rays can miss. The
        posterior is then so wide that it predicts with near certainty, and some later row contradicts it.
        """
        data = self.posterior.likelihood.data
        n_steps = self.posterior.schedule.n_steps
        if not self.is_discrete:
            return []
        axes = mode.root
        if not self.free.all():
            # A latent that its prior holds cannot be separated, though it may be wide enough to rule out a row of its
            # own group. So only the other coordinates move. The R of a QR decomposition is a root of their covariance.
            axes = np.zeros((self.free.sum(), len(self.point)))
            axes[:, self.free] = np.linalg.qr(mode.root[:, self.free], mode="r")
        points = mode.centre + np.vstack([axes, -axes])
        with np.errstate(all="ignore"):
            log_likelihoods = self.posterior.increments(points, self.start, min(n_steps, self.start + LOOK_AHEAD))
        values_per_step = sum(y.size for y in data) / n_steps
        largest_count = max(np.abs(y).max() for y in data)
        bound = RULED_OUT * values_per_step * max(1, largest_count / LARGEST_SMALL_COUNT)
        ruled_out = np.flatnonzero((log_likelihoods < -bound).any(axis=0))
        return (self.start + ruled_out[:1]).tolist()

    def _collapse(self, mode: LocationScale, guesses: list[Guess]) -> Finding | None:
        """Find a noise scale that has run off to zero, as it does where the model fits the start exactly.

        The step that is needed is the first that does not fit exactly too. If there is none, the fault is hopeless.
        """
        sd = np.linalg.norm(mode.root, axis=0)
        (later,) = self.posterior.increments(mode.centre[None], self.start, self.posterior.schedule.n_steps)
        absurd_steps = self.start + np.flatnonzero(later < -ABSURD_LOSS)
        share, floor = LOOSE_COLLAPSE if len(absurd_steps) else STRICT_COLLAPSE
        if not (sd < share * np.abs(mode.centre) + floor).any():
            return None
        # The scale is the coordinate that moved furthest, among those that are still wide.
        is_still_wide = sd >= min(SHRUNK_SD, sd.max())
        scale = int(np.argmax(np.where(is_still_wide, np.abs(mode.centre - self.point), 0)))
        return Finding(
            needed=set(absurd_steps[:1].tolist()),
            improper=[self.labels[scale]],
            hopeless=len(absurd_steps) == 0,
            guesses=guesses,
        )

    def by_funnel(self) -> Finding:
        """Find a flat scale whose growth widens the other coordinates as fast as the density falls.

        A flat prior on σ does this while the rows are few. The finding asks for one more step.
        """
        with np.errstate(all="ignore"):
            found = endless(self.posterior, Position(self.start), self.mode, self.flat)
        return Finding(needed={self.start}, improper=[self.labels[j] for j in found])

    @cached_property
    def straightened(self) -> tuple[Funnel, list[Guess]] | None:
        """Coordinates for the sampler in which a funnel-shaped posterior is nearly Normal, and its modes in them.

        It is None if they would not help, if the model is too large, or if it is hierarchical, since the sampler then
        chooses between the centred and the non-centred form itself.
        """
        likelihood = self.posterior.likelihood
        is_hierarchical = (likelihood.can_centre | likelihood.can_uncentre).any()
        if is_hierarchical or len(self.point) > MOST_SECTIONED:
            return None
        with np.errstate(all="ignore"):
            return straightened(self.posterior, Position(self.start), self.mode)

    def by_profile(self, guess: LocationScale) -> Finding:
        """Find a flat scale whose marginal density does not fall, when the coordinates outnumber the start's steps.

        The other parameters can then fit the start at any value of the scale. The mass escapes along a funnel, which
        no straight ray follows. `guess` is the mode. The finding asks for one step more than there are coordinates.
        """
        dimension = len(self.point)
        is_affordable = dimension <= MOST_SECTIONED and self.flat.sum() <= MOST_FLAT_SCALES
        if dimension <= max(self.start, 1) or not is_affordable:
            return Finding()
        may_be_scale = self.flat
        if self.is_discrete:
            # Discrete data have no scale of the noise, which leaves the scales of the priors.
            likelihood = self.posterior.likelihood
            may_be_scale = self.flat & (likelihood.transformed | (likelihood.roles == "hyperparameter"))
        with np.errstate(all="ignore"):
            level = [j for j in np.flatnonzero(may_be_scale).tolist() if self._has_level_marginal(j, guess)]
        if not level:
            return Finding()
        return Finding(needed={dimension}, improper=[self.labels[j] for j in level])

    def _has_level_marginal(self, coordinate: int, mode: LocationScale) -> bool:
        """Whether one coordinate's marginal density falls too slowly to be integrable, judged from a few sections."""

        def section_at(value: float) -> Guess:
            point = mode.centre.copy()
            point[coordinate] = value
            return section(self.posterior, Position(self.start), point, coordinate)

        centre = mode.centre[coordinate]
        sd = np.linalg.norm(mode.root[:, coordinate])
        far_left, left, middle, right, far_right = (section_at(centre + place * sd)[1] for place in TAIL_PLACES)
        # A tail is too heavy if the outer section keeps over half of the inner one's mass, unless that is negligible.
        for inner, outer in [(left, far_left), (right, far_right), (middle, left), (middle, right)]:
            half_of_inner = inner - np.log(2)
            if inner > middle - NO_MASS and outer > half_of_inner > NO_DENSITY:
                return True

        # The search may have ended far down the funnel, where its sd means nothing. So fixed distances are tried too.
        first = self.point[coordinate]
        origin = np.clip(centre, first - FUNNEL_REACH, first + FUNNEL_REACH)
        return _is_level_funnel([section_at(origin + place) for place in FUNNEL_PLACES])


class _GradientSpan:
    """The directions on which the steps so far bear, as the orthonormal rows of `basis`. It grows by Gram–Schmidt.

    `gradients(first, stop)` gives the gradients of the log likelihood of those steps, with shape (points, `size`).
    """

    def __init__(self, gradients: Callable[[int, int], np.ndarray], size: int) -> None:
        self.gradients = gradients
        self.size = size
        self.basis = np.empty((0, size))

    def _orthogonal_part(self, rows: np.ndarray) -> np.ndarray:
        return rows - rows @ self.basis.T @ self.basis

    def _new_parts(self, first: int, stop: int) -> np.ndarray:
        """The parts of these steps' gradients that lie outside the span, without those that are only rounding."""
        rows = _unit_rows(self.gradients(first, stop))
        # The second projection removes the rounding error of the first.
        rows = self._orthogonal_part(self._orthogonal_part(rows))
        return rows[np.abs(rows).max(axis=1) > GRADIENT_ROUNDING]

    def is_extended_by(self, first: int, stop: int) -> bool:
        """Whether the steps from `first` up to `stop` bear on a new direction."""
        return len(self._new_parts(first, stop)) > 0

    def first_extending_step(self, first: int, stop: int) -> int:
        """The first of these steps that bears on a new direction, by bisection. There must be one."""
        while stop - first > 1:
            middle = (first + stop) // 2
            if self.is_extended_by(first, middle):
                stop = middle
            else:
                first = middle
        return first

    def extend(self, step: int) -> bool:
        """Add the new directions on which one step bears, and return whether there were any."""
        rows = self._new_parts(step, step + 1)
        if len(rows) == 0:
            return False
        _, lengths, directions = np.linalg.svd(rows, full_matrices=False)
        # Half the tolerance ensures that a row which passed it above gives at least one direction here.
        new = directions[lengths > GRADIENT_ROUNDING / 2][: self.size - len(self.basis)]
        orthonormal, _ = np.linalg.qr(self._orthogonal_part(new).T)
        self.basis = np.vstack([self.basis, orthonormal.T])
        return True


def _is_level_funnel(sections: list[Guess]) -> bool:
    """Whether some three successive sections hold about the same mass, although they steadily narrow or widen."""
    log_volumes = sliding_window_view([shape.log_det for shape, _ in sections], 3)
    log_masses = sliding_window_view([log_mass for _, log_mass in sections], 3)
    is_level = np.ptp(log_masses, axis=1) < SAME_MASS
    has_mass = log_masses.min(axis=1) > max(log_masses.max() - NO_MASS, NO_DENSITY)
    is_funnel = np.diff(log_volumes).prod(axis=1) > NARROWING
    return bool((is_level & has_mass & is_funnel).any())


def _unit_rows(rows: np.ndarray) -> np.ndarray:
    """Each row divided by its largest absolute element."""
    return rows / np.maximum(np.abs(rows).max(axis=1, keepdims=True), TINY)
