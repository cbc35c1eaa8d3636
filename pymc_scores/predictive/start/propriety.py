"""Whether the start makes the posterior proper, and which further steps would."""

import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pymc_scores.errors import ScoreError
from pymc_scores.predictive.chains.posterior import Posterior
from pymc_scores.smc.funnel import Funnel, endless, section, straightened
from pymc_scores.smc.laplace import NO_DENSITY, Guess, approximations, coordinate_scales
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.particles import Position
from pymc_scores.smc.propriety import escapes, first_replicate, reaches_cut_off

VAGUE = 1e-6  # the precision below which a prior identifies nothing in practice
WIDE = 25  # a prior that says this many times less than one step does would not stop a separation in time
UNSEEN = 1e-9  # a gradient's component that is this small a share of it is rounding
RUNAWAY = 20  # on a log scale, a search that travels this far has left the data behind by a factor of 5·10⁸
REPLICATE_WITHIN = 256  # steps after the start; by then some of even 10,000 groups have come twice
INVOLVED = 0.1  # the share of the largest move along a ray from which a coordinate counts as moving too
SMALL_COUNT = 12  # larger counts can be far from their prediction under any posterior
CERTAINTY = 50  # a loss of log probability, for one value, that takes a linear predictor of about this size
NO_MASS = 30  # a section this far below the largest, in log mass, is too faint for its Laplace mass to mean anything
MOST_RESTARTED = 50  # parameters, up to which the mode is sought from three points
FAR_TRAVEL = 10  # jitters: a search that went further may have been following an escape
ABSURD_LOSS = 1e18  # of log density, which a residual of 10⁹ standard deviations costs
MOST_SECTIONED = 200  # parameters, up to which sections through the posterior are searched
MOST_FLAT_SCALES = 6  # more flat coordinates than this are coefficients, and not scales
SAME_MASS = 1.5  # over three sections; a density that falls as the root of a scale loses twice that
NARROWING = 4  # the product of two changes in log volume, each of which is 3 in a funnel


@dataclass
class Finding:
    """`needed` are steps that must be in the start; `improper` are parameters that it leaves improper."""

    needed: set[int] = field(default_factory=set)
    improper: list[str] = field(default_factory=list)
    hopeless: bool = False  # whether they stay improper given all the data
    guesses: list[Guess] = field(default_factory=list)
    identified: int = 0  # the directions on which the data bear
    cause: str = ""  # if it is one that has a name
    involved: list[str] = field(default_factory=list)  # the parameters that move along with the improper ones


class ProprietyCheck:
    """Whether the posterior given the start is proper. No one test can tell, so each method looks for one fault.

    - `by_count`: there are more flat parameters than values.
    - `by_rank`: no row bears on some direction.
    - `by_search`: the density does not fall along some straight ray, as under separation.
    - `replicate`: tied rows let the noise go to zero.
    - `by_funnel` and `by_profile`: the density falls along a scale, but the other parameters widen as fast.

    It works in non-centred coordinates, where a flat hyperprior shows as a flat coordinate. `flat` marks the
    coordinates whose log prior is linear, `vague` those where it is nearly so, and `free` all that are not latents.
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
        scales = coordinate_scales(partial(self.posterior.log_density, position=Position(start)), self.point)
        self.jitter = 0.5 * np.minimum(scales, 1)  # never so far that a link function saturates
        points = self.point + self.rng.uniform(-1, 1, (8, len(initial)))
        with np.errstate(invalid="ignore"):
            pull = self.posterior.gradient(points, Position(0))[1]
            bend = np.ptp(pull, axis=0)
            self.vague = bend <= 2 * VAGUE  # the points are up to 2 apart
            self.flat = bend <= 1e-12 * np.abs(pull).max(axis=0, initial=0)  # to within rounding
        self.free = (written.likelihood.roles != "latent") | self.vague
        self._precision = bend / 2

    @cached_property
    def wide(self) -> np.ndarray:
        """The proper priors that a start should do without, as it would have to if they were flat."""
        wide = self.vague & ~self.flat
        steps = self.posterior.schedule.n_steps
        if self.is_discrete:  # where a few rows can be separated, as zeros from ones, however many there are
            scales = coordinate_scales(partial(self.posterior.log_density, position=Position(steps)), self.point)
            is_coefficient = self.free & ~self.flat & ~self.posterior.likelihood.transformed
            wide |= is_coefficient & (WIDE * self._precision * steps * scales**2 < 1)
        everything = copy.copy(self)
        everything.start = steps
        return wide & ~np.isin(self.labels, everything.by_search(wide).improper) if wide.any() else wide

    def carried_to(self, written: Posterior) -> Self:
        """The check for another order or another power of the same model, which begins where this one's mode is."""
        other = copy.copy(self)
        other.posterior = written.with_centring(centred=False)
        other.near = self.search.guesses[0][0]
        other.rng = np.random.default_rng(0)  # so that it does not matter which others were checked first
        for cached in ("search", "rank", "replicate", "straightened"):
            vars(other).pop(cached, None)
        return other

    @cached_property
    def search(self) -> Finding:
        return self.by_search()

    @cached_property
    def rank(self) -> Finding:
        return self.by_rank(self.free)

    @cached_property
    def replicate(self) -> Finding:
        """The step that first bounds the noise away from zero. After a tie, the posterior is improper until then."""
        own = self.posterior.likelihood
        stop = min(self.posterior.schedule.n_steps, self.start + REPLICATE_WITHIN)
        for j in np.flatnonzero(own.transformed & self.free).tolist() if any(own.needs_history) else ():
            with np.errstate(all="ignore"):
                found = first_replicate(
                    self.posterior, (self.near or self.search.guesses[0][0]).centre, j, self.start, stop
                )
            if found:
                step, follows_a_tie = found
                return Finding({step}, [self.labels[j]] if follows_a_tie else [], cause="ties")
        return Finding()

    def _finite_point(self, initial: np.ndarray, names: list[str]) -> np.ndarray:
        # The nearest will do, and a wider ring needs more tries.
        spreads = np.repeat([0, 1e-3, 0.3, 1, 3, 10], [1, 1, 8, 16, 32, 64])[:, None]
        points = initial + spreads * self.rng.normal(size=(len(spreads), len(initial)))
        finite = np.isfinite(self.posterior.log_density(points, Position(self.start)))
        if not finite.any():
            raise ScoreError(
                f"The log density of the model of {names} is not finite at or near its initial point. Look for the "
                "cause with model.debug(), and set initval= where the data are possible."
            )
        return points[finite.argmax()]

    def by_count(self) -> Finding:
        """Flat parameters that outnumber the values in the start."""
        likelihood = self.posterior.likelihood
        schedule = self.posterior.schedule
        values = sum(bounds * y[0].size for bounds, y in zip(schedule.bounds, likelihood.data))
        enough = int(np.searchsorted(values, self.flat.sum()))
        if enough <= self.start:
            return Finding()
        return Finding({enough - 1}, list(np.array(self.labels)[self.flat]), enough > schedule.n_steps, cause="count")

    def by_rank(self, which: np.ndarray, near: LocationScale | None = None) -> Finding:
        """The steps that first bear on each direction among the coordinates `which`, at or `near` a mode."""
        size = int(which.sum())
        n_steps = self.posterior.schedule.n_steps
        if size == 0:
            return Finding()
        count = 3 + 2 * size // max(self.start, 1)  # a step shows one direction at each point, and may bear on several
        widths = np.where(np.arange(count)[:, None] % 2, 1.0, self.jitter)
        moves = widths * self.rng.uniform(-1, 1, (count, len(self.point)))
        points = self.point + moves
        if near is not None:
            # Beside a predictor that is far from zero, any move of a single coefficient shifts all the rows alike. Only
            # moves along the posterior's own axes show that the predictor differs from the intercept.
            points = near.centre + np.vstack([moves, self.rng.uniform(-1, 1, moves.shape) @ near.root])

        def gradient(first: int, stop: int) -> np.ndarray:
            likelihood = self.posterior.likelihood
            schedule = self.posterior.schedule
            rows = likelihood.density(schedule, stop, gradient=True, start=first)(points)[1][:, which]
            return np.where(np.isfinite(rows).all(axis=1, keepdims=True), rows, 0)

        # Each point has its own magnitude, and each coordinate its own units.
        whole = np.abs([gradient(0, stop) for stop in {max(self.start, 1), n_steps}]).max(axis=0)
        units = np.median(_unit_rows(whole), axis=0)
        units = np.where(units > 0, units, 1.0)
        seen = np.empty((0, size))
        finding = Finding()

        def news(first: int, stop: int) -> np.ndarray:
            """These steps' gradients, less their parts in the directions that earlier steps bear on."""
            rows = _unit_rows(gradient(first, stop) / units)
            for _ in range(2):  # the second time removes the rounding of the first
                rows = rows - rows @ seen.T @ seen
            return rows[np.abs(rows).max(axis=1) > UNSEEN]

        def next_step(first: int, stop: int) -> int:
            while stop - first > 1:
                middle = (first + stop) // 2
                first, stop = (first, middle) if len(news(first, middle)) else (middle, stop)
            return first

        step = 0
        at_start = None
        while len(seen) < size and step < n_steps:
            if step >= self.start:
                at_start = seen if at_start is None else at_start
                if not len(news(step, n_steps)):
                    break
                step = next_step(step, n_steps)
            rows = news(step, step + 1)
            if len(rows):
                finding.needed.add(step)
                _, lengths, directions = np.linalg.svd(rows, full_matrices=False)
                new = directions[lengths > UNSEEN / 2][: size - len(seen)]
                seen = np.vstack([seen, np.linalg.qr((new - new @ seen.T @ seen).T)[0].T])
            step += 1
        finding.hopeless = len(seen) < size
        finding.cause = "aliased" if whole.any(axis=0).all() else "empty"
        finding.identified = len(seen)
        known = seen if finding.hopeless else at_start
        if known is not None:
            weights = np.sqrt(np.maximum(1 - (known**2).sum(axis=0), 0))
            finding.improper = list(np.array(self.labels)[which][weights > 1e-3 * weights.max()])  # the rest is noise
        return finding

    def by_search(self, wide: np.ndarray | None = None) -> Finding:
        """Find the modes, any ray along which the density does not fall, and the first step that makes it fall.

        The `wide` priors are taken as flat, so that they lead to the same order.
        """
        position = Position(self.start)
        posterior = self.posterior
        if len(self.point) == 0:
            return Finding(guesses=[(LocationScale.diagonal(self.point, self.point), 0.0)])

        def gradient(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if wide is None:
                return posterior.gradient(theta, position)
            value, slope = posterior.likelihood.density(posterior.schedule, self.start, gradient=True, start=0)(theta)
            prior, pull = posterior.gradient(np.where(wide, self.point, theta), Position(0))
            return value + prior, slope + pull * ~wide

        def log_density(theta: np.ndarray) -> np.ndarray:
            return posterior.log_density(theta, position) if wide is None else gradient(theta)[0]

        count = 3 if len(self.point) <= MOST_RESTARTED else 1  # each search costs the cube of the dimension
        points = self.point + self.jitter * self.rng.uniform(-2, 2, (count, len(self.point)))
        points = np.array([p if np.isfinite(log_density(p[None])[0]) else self.point for p in points])
        if self.near is not None and np.isfinite(log_density(self.near.centre[None])[0]):
            points = self.near.centre[None]
        with np.errstate(all="ignore"):
            finding = Finding(guesses=approximations(log_density, gradient, points, self.rng, self.near))
            best = finding.guesses[0][0]
            axes = np.linalg.svd(best.root / self.jitter)
            slanted = (axes.S[:, None] * axes.Vh * self.jitter)[:8]  # an escape is among the widest axes
            travelled = best.centre - self.point  # if far beyond the jitter, this way may be an escape too
            slanted = np.vstack([slanted, travelled]) if np.abs(travelled / self.jitter).max() > FAR_TRAVEL else slanted
            found = escapes(log_density, best.centre, coordinate_scales(log_density, best.centre), slanted)
            if posterior.likelihood.is_cut_off:
                found += [
                    e for j in np.flatnonzero(self.flat).tolist() for e in reaches_cut_off(log_density, best.centre, j)
                ]
            is_last = self.start == posterior.schedule.n_steps
            if (
                np.abs(travelled).max() > RUNAWAY
                and not is_last
                and (collapse := self._collapse(best, finding.guesses))
            ):
                return collapse
        finding.hopeless = bool(found) and is_last
        for escape in () if finding.hopeless else found:
            near, far = posterior.increments(
                np.array([escape.near, escape.far]), self.start, posterior.schedule.n_steps
            )
            stops = np.flatnonzero((far < near - 3) | np.isneginf(far))  # a step that is 20 to 1 against the ray
            finding.needed.update(self.start + stops[:1])
            finding.hopeless |= len(stops) == 0
        if finding.hopeless and self.near is not None:  # another order's mode may lie on a steep slope of this one
            self.near = None
            return self.by_search(wide)
        if not found and not is_last and (self.flat.any() or wide is not None):
            finding.needed.update(self._against_separation(best))
        finding.cause = "separation" if self.is_discrete else ""
        finding.improper = list(dict.fromkeys(self.labels[escape.coordinate] for escape in found))
        for escape in found:
            moves = np.abs(escape.far - escape.near) / self.jitter
            finding.involved += [self.labels[j] for j in np.flatnonzero(moves > INVOLVED * moves.max())]
        return finding

    def _against_separation(self, mode: LocationScale) -> list[int]:
        """The first later step that a typical point of this posterior would all but rule out, if the data are
        categories.

        Where only some rows are separated, the way out is a narrow cone that straight rays can miss. The posterior is
        then so wide that it predicts with a certainty which no small count or category can bear.
        """
        data, n_steps = self.posterior.likelihood.data, self.posterior.schedule.n_steps
        if not self.is_discrete or max(np.abs(y).max() for y in data) > SMALL_COUNT:
            return []
        points = mode.centre + np.vstack([mode.root, -mode.root])
        with np.errstate(all="ignore"):
            terms = self.posterior.increments(points, self.start, min(n_steps, self.start + REPLICATE_WITHIN))
        values_per_step = sum(y.size for y in data) / n_steps
        ruled_out = np.flatnonzero((terms < -CERTAINTY * values_per_step).any(axis=0))
        return (self.start + ruled_out[:1]).tolist()

    def _collapse(self, mode: LocationScale, guesses: list[Guess]) -> Finding | None:
        """A noise scale that has run off to zero, as it does where the start is fitted exactly."""
        sd = np.linalg.norm(mode.root, axis=0)
        later = self.posterior.increments(mode.centre[None], self.start, self.posterior.schedule.n_steps)[0]
        absurd = np.flatnonzero(later < -ABSURD_LOSS)
        share, floor = (1e-9, 1e-9) if len(absurd) else (2e-14, 1e-40)  # rounding ends the search two digits early
        if not (sd < share * np.abs(mode.centre) + floor).any():
            return None
        culprit = int(
            np.argmax(np.abs(mode.centre - self.point) * (sd >= min(1e-3, sd.max())))
        )  # not one that it shrank
        return Finding(set((self.start + absurd[:1]).tolist()), [self.labels[culprit]], len(absurd) == 0, guesses)

    def by_funnel(self) -> Finding:
        """Find a flat scale that widens the others as fast as the density falls, as a flat σ does at first."""
        with np.errstate(all="ignore"):
            found = endless(self.posterior, Position(self.start), self.search.guesses[0][0], self.flat)
        return Finding({self.start}, [self.labels[j] for j in found])

    @cached_property
    def straightened(self) -> tuple[Funnel, list[Guess]] | None:
        """None for a hierarchy, which the sampler centres or not as it goes."""
        own = self.posterior.likelihood
        with np.errstate(all="ignore"):
            is_plain = (
                not (own.can_centre | own.can_uncentre).any() and len(self.point) <= MOST_SECTIONED
            )  # as in `by_profile`
            return straightened(self.posterior, Position(self.start), self.search.guesses[0][0]) if is_plain else None

    def by_profile(self, guess: LocationScale) -> Finding:
        """Find a flat scale that the other parameters can absorb, as when they outnumber the start's rows.

        The mass then escapes along a funnel, which no straight ray follows, so the marginal density is examined.
        """
        d = len(self.point)
        position = Position(self.start)
        finding = Finding()
        # Each flat coordinate costs a dozen searches, and many flat ones are coefficients, not scales.
        if not (self.start < d <= MOST_SECTIONED and d > 1 and self.flat.sum() <= MOST_FLAT_SCALES):
            return finding

        def at(coordinate: int, value: float) -> Guess:
            return section(
                self.posterior, position, np.where(np.arange(d) == coordinate, value, guess.centre), coordinate
            )

        for j in np.flatnonzero(self.flat).tolist():
            centre = guess.centre[j]
            width = np.linalg.norm(guess.root[:, j])
            with np.errstate(all="ignore"):
                levels = np.array([at(j, centre + k * width)[1] for k in (-18, -6, 0, 6, 18)])
                far_left, left, middle, right, far_right = levels
                outward = [(left, far_left), (right, far_right), (middle, left), (middle, right)]
                # From one of these points to the next, an integrable tail loses more than half of its density.
                is_level = any(near > middle - NO_MASS and far > near - np.log(2) > NO_DENSITY for near, far in outward)
                if not is_level:  # far down a funnel, rounding hides both its width and its end
                    origin = np.clip(centre, self.point[j] - 12, self.point[j] + 12)
                    is_level = _is_level_funnel([at(j, origin + k) for k in range(-9, 10, 3)])
            if is_level:
                finding.needed, finding.improper = {d}, [*finding.improper, self.labels[j]]
        return finding


def _is_level_funnel(sections: list[Guess]) -> bool:
    """Whether three sections in a row hold the same mass, though each is narrower than the last."""
    volumes, masses = sliding_window_view([(shape.log_det, mass) for shape, mass in sections], 3, axis=0).swapaxes(0, 1)
    is_level = (np.ptp(masses, axis=1) < SAME_MASS) & (masses.min(axis=1) > max(masses.max() - NO_MASS, NO_DENSITY))
    return bool((is_level & (np.diff(volumes).prod(axis=1) > NARROWING)).any())


def _unit_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-300)
