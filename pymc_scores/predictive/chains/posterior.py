"""A model's posterior after any number of steps, as the particle sampler wants it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self, cast

import numpy as np

from pymc_scores.graph.likelihood import BatchDensity, Likelihood, Schedule
from pymc_scores.smc.funnel import Funnel
from pymc_scores.smc.laplace import Guess
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.mixture import Multimodality
from pymc_scores.smc.particles import Position
from pymc_scores.smc.rejuvenation import State

DENSITIES_KEPT = 4  # with and without the gradient, for two positions


@dataclass(frozen=True, eq=False)
class Order:
    """One order of the rows, in the sampler's steps."""

    schedule: Schedule
    start: int
    guesses: list[Guess]  # at the posterior given the start
    straightened: tuple[Funnel, list[Guess]] | None = None  # other coordinates for the particles, and guesses in those
    is_first: bool = False
    parts: list[list[LocationScale]] = field(
        default_factory=list
    )  # of the posterior after each step, if it has plateaus
    multimodality: Multimodality = field(default_factory=Multimodality)


@dataclass(frozen=True, eq=False)
class Posterior:
    likelihood: Likelihood
    schedule: Schedule
    # A search or a trajectory asks many times at one position.
    _latest: dict[tuple[Position, bool], BatchDensity] = field(default_factory=dict, init=False)

    def _density(self, position: Position, gradient: bool) -> BatchDensity:
        key = (position, gradient)
        if key not in self._latest:
            if len(self._latest) == DENSITIES_KEPT:
                del self._latest[next(iter(self._latest))]
            self._latest[key] = self.likelihood.density(self.schedule, *position, gradient=gradient)
        return self._latest[key]

    def __getstate__(self) -> dict:
        return vars(self) | {"_latest": {}}

    def log_density(self, theta: np.ndarray, position: Position) -> np.ndarray:
        return self._density(position, gradient=False)(theta)[0]

    def gradient(self, theta: np.ndarray, position: Position) -> tuple[np.ndarray, np.ndarray]:
        return self._density(position, gradient=True)(theta)

    def increments(self, theta: np.ndarray, start: int, stop: int) -> np.ndarray:
        return self.likelihood.increments(self.schedule, theta, start, stop)

    def log_likelihood(self, theta: np.ndarray, steps: int) -> np.ndarray:
        return self.likelihood.density(self.schedule, steps, start=0)(theta)[0]

    def as_written(self) -> Self:
        return replace(self, likelihood=self.likelihood.in_form(np.ones_like(self.likelihood.as_written)))

    def with_centring(self, centred: bool | np.ndarray) -> Self:
        own = self.likelihood
        as_written = np.where(own.can_centre, np.logical_not(centred), centred | ~own.can_uncentre)
        return replace(self, likelihood=own.in_form(as_written))

    def reparametrised(self, theta: np.ndarray, gradient: np.ndarray) -> Self:
        """Centre the latents about which the data say more than their prior does, and uncentre the others."""
        own = self.likelihood
        if not (own.can_uncentre | own.can_centre).any():
            return self
        centred = own.as_written != own.can_centre
        factor = own.standardisation(theta)[1]
        with np.errstate(all="ignore"):
            pull = gradient * np.where(centred, np.where(own.can_centre, 1 / factor, factor), 1)
            low, high = np.sort(np.nan_to_num(pull), axis=0)[[len(pull) // 4, 3 * len(pull) // 4]]
            precision = ((high - low) / 1.349) ** 2  # from a Normal's quartiles, and in units of the prior's
        other = self.with_centring(precision > np.where(centred, 2, 4))
        return self if np.array_equal(other.likelihood.as_written, own.as_written) else other

    def converted(self, theta: np.ndarray, source: Self) -> np.ndarray:
        old = source.likelihood.as_written
        new = self.likelihood.as_written
        if np.array_equal(old, new):
            return theta
        location, scale = source.likelihood.standardisation(theta)
        with np.errstate(all="ignore"):
            return np.where(old == new, theta, np.where(new, location + scale * theta, (theta - location) / scale))


@dataclass(frozen=True, eq=False)
class Posteriors:
    """A model's posteriors in any order of its rows. It holds no graph, and can be sent to a worker."""

    likelihood: Likelihood
    steps_of: list[Callable[[np.ndarray], np.ndarray]]  # for each variable, from an order to the steps of its rows
    n_steps: int
    names: list[str]  # of the variables scored
    is_discrete: bool
    is_weighted: bool  # whether its terms get automatic weights
    has_moving_support: bool  # whether a parameter that suits some rows may be impossible for others

    def in_order(self, order: np.ndarray) -> Posterior:
        return Posterior(self.likelihood, Schedule([steps(order) for steps in self.steps_of], self.n_steps))


def posterior_of(state: State) -> Posterior:
    """The target, in the coordinates that the particles now have."""
    return cast(Posterior, state.kernel.target)


@dataclass(frozen=True, eq=False)
class TemperedPosterior(Posterior):
    """After k steps the likelihood has the power `powers[k − 1]`.

    Its rows are all in step 0 of the schedule, unless it `has_head`: then those of step 0 have their full power.
    """

    powers: np.ndarray
    has_head: bool
    # The particles are weighted by their likelihood as soon as they are drawn, and again for each further power.
    _known: dict[tuple[int, bytes], np.ndarray] = field(default_factory=dict, init=False)

    def _power(self, position: Position) -> Position:
        power = float(np.interp(sum(position), np.arange(len(self.powers) + 1), [0, *self.powers]))
        return Position(int(self.has_head and position.steps > 0), power)

    def log_density(self, theta: np.ndarray, position: Position) -> np.ndarray:
        steps, power = self._power(position)
        untempered = super().log_density(theta, Position(steps))
        return untempered + power * self.log_likelihood(theta, 1) if power else untempered

    def gradient(self, theta: np.ndarray, position: Position) -> tuple[np.ndarray, np.ndarray]:
        return super().gradient(theta, self._power(position))

    def log_likelihood(self, theta: np.ndarray, steps: int) -> np.ndarray:
        key = (len(theta), theta.tobytes())
        if key not in self._known:
            self._known.clear()
            tempered_step = 1 if self.has_head else 0
            density = self.likelihood.density(self.schedule, tempered_step + 1, start=tempered_step)
            self._known[key] = density(theta)[0]
        return self._known[key]

    def increments(self, theta: np.ndarray, start: int, stop: int) -> np.ndarray:
        steps = np.diff(self.powers, prepend=0)[start:stop]
        return np.where(steps > 0, self.log_likelihood(theta, 1)[:, None] * steps, 0)
