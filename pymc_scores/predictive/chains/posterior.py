"""A model's posterior after any part of the data, in the form that the particle sampler needs.

The rows arrive in *steps*, each of one row or one group of rows. An *order* is one sequence in which they may arrive,
and its `Schedule` gives the step of every row. A `Position` is a number of whole steps, with a power of the next one's
likelihood. `Posterior` joins a compiled `Likelihood`, which includes the prior, to a schedule, and so gives the log
density at any position. Its `theta` always has the shape (particles, unconstrained parameters).

A group effect u ~ N(μ, τ) can be held in `theta` *centred*, as u, or *non-centred*, as (u − μ) / τ. The first suits the
sampler once the data pin u down, and the second before that. So a posterior can switch each effect between the two.
"""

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

DENSITIES_KEPT = 6  # This many prepared densities are cached: the value, the gradient and both, at two positions.
NORMAL_IQR = 1.349  # This is the distance between the quartiles of a standard Normal.
# An effect is centred if its posterior precision exceeds its prior's by these factors. The bar is lower for one that is
# centred already, so that noise does not switch it to and fro.
TO_BECOME_CENTRED = 4
TO_STAY_CENTRED = 2


@dataclass(frozen=True, eq=False)
class Order:
    """One order of the rows, with what is known about one model's posteriors along it before the sampler runs."""

    schedule: Schedule
    start: int  # the number of steps that the sampler's first posterior has seen
    guesses: list[Guess]  # a Normal approximation to each mode of that posterior, with its log mass
    # If that posterior is a funnel, these are coordinates in which it is nearly Normal, and the guesses in those.
    straightened: tuple[Funnel, list[Guess]] | None = None
    is_first: bool = False  # whether it is the first of the orders in which the model is run
    # If the posterior has wide plateaus beside its peak, this has the shapes of all those parts after each step.
    parts: list[list[LocationScale]] = field(default_factory=list)
    multimodality: Multimodality = field(default_factory=Multimodality)  # what a search for other modes found


@dataclass(frozen=True, eq=False)
class Posterior:
    """One model's posteriors along one order of the rows. The sampler uses it as its `Target`.

    `likelihood.as_written` marks the coordinates of `theta` that are now in the form that the user wrote. Of those that
    have two forms, `likelihood.can_centre` marks the ones written non-centred, and `can_uncentre` the others.
    """

    likelihood: Likelihood
    schedule: Schedule
    # A search or an HMC trajectory asks many times at one position, so the latest prepared densities are kept.
    _latest: dict[tuple[Position, bool, bool], BatchDensity] = field(default_factory=dict, init=False)

    def _density(self, position: Position, *, value: bool, gradient: bool) -> BatchDensity:
        """A function from `theta` to the log density at this position and its gradient, as far as they are wanted."""
        key = (position, value, gradient)
        if key not in self._latest:
            if len(self._latest) == DENSITIES_KEPT:
                oldest = next(iter(self._latest))
                del self._latest[oldest]
            self._latest[key] = self.likelihood.density(self.schedule, *position, value=value, gradient=gradient)
        return self._latest[key]

    def __getstate__(self) -> dict:
        """Leave the cache behind when the posterior is pickled for another process."""
        return vars(self) | {"_latest": {}}

    def log_density(self, theta: np.ndarray, position: Position) -> np.ndarray:
        """The unnormalised log posterior of each particle."""
        return self._density(position, value=True, gradient=False)(theta)[0]

    def gradient(self, theta: np.ndarray, position: Position) -> tuple[np.ndarray, np.ndarray]:
        """The log density, and its gradient with the shape of `theta`."""
        return self._density(position, value=True, gradient=True)(theta)

    def gradient_alone(self, theta: np.ndarray, position: Position) -> np.ndarray:
        """The gradient, without the work for the log density."""
        return self._density(position, value=False, gradient=True)(theta)[1]

    def increments(self, theta: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The log likelihood of each step in ``range(start, stop)`` given those before it, as (particles, steps)."""
        return self.likelihood.increments(self.schedule, theta, start, stop)

    def log_likelihood(self, theta: np.ndarray, steps: int) -> np.ndarray:
        """The log likelihood of the first `steps` steps together, without the prior."""
        # Passing any `start` leaves out the prior, as well as the steps before that start.
        return self.likelihood.density(self.schedule, steps, start=0)(theta)[0]

    def as_written(self) -> Self:
        """The same posterior, with every effect centred or non-centred as the user wrote it."""
        return replace(self, likelihood=self.likelihood.in_form(np.ones_like(self.likelihood.as_written)))

    def with_centring(self, centred: bool | np.ndarray) -> Self:
        """The same posterior, with the effects centred where `centred` is true, and non-centred elsewhere.

        `centred` is one flag for all the coordinates, or one for each. Those that have only one form ignore it.
        """
        likelihood = self.likelihood
        as_written = np.where(likelihood.can_centre, np.logical_not(centred), centred | ~likelihood.can_uncentre)
        return replace(self, likelihood=likelihood.in_form(as_written))

    def reparametrised(self, theta: np.ndarray, gradient: np.ndarray) -> Self:
        """The posterior with those effects centred about which the data say more than their prior does.

        The others are non-centred. `theta` holds posterior draws, with the `gradient` of the log density at each. If no
        effect changes its form, this very object is returned.
        """
        likelihood = self.likelihood
        if not (likelihood.can_uncentre | likelihood.can_centre).any():
            return self
        # An effect is centred if it was written so and has kept its form, or was written non-centred and has switched.
        is_centred = likelihood.as_written != likelihood.can_centre
        # The written form is a shift plus `factor` times the other form.
        _, factor = likelihood.standardisation(theta)
        with np.errstate(all="ignore"):
            prior_sd = np.where(likelihood.can_centre, 1 / factor, factor)
            non_centred_gradient = gradient * np.where(is_centred, prior_sd, 1)
            # The variance of that gradient is the effect's posterior precision given the other parameters, in units of
            # its prior's. We estimate it from the quartiles, which a few huge gradients cannot upset.
            count = len(non_centred_gradient)
            low, high = np.sort(np.nan_to_num(non_centred_gradient), axis=0)[[count // 4, 3 * count // 4]]
            precision = ((high - low) / NORMAL_IQR) ** 2
        other = self.with_centring(precision > np.where(is_centred, TO_STAY_CENTRED, TO_BECOME_CENTRED))
        return self if np.array_equal(other.likelihood.as_written, likelihood.as_written) else other

    def converted(self, theta: np.ndarray, source: Self) -> np.ndarray:
        """Points whose effects are centred as in `source`, with the effects centred as in this posterior."""
        was_as_written = source.likelihood.as_written
        is_as_written = self.likelihood.as_written
        if np.array_equal(was_as_written, is_as_written):
            return theta
        shift, factor = source.likelihood.standardisation(theta)
        with np.errstate(all="ignore"):
            switched = np.where(is_as_written, shift + factor * theta, (theta - shift) / factor)
        return np.where(was_as_written == is_as_written, theta, switched)


@dataclass(frozen=True, eq=False)
class Posteriors:
    """One model's posteriors in any order of its rows. It holds no PyTensor graph, so it can be sent to a worker."""

    likelihood: Likelihood
    # For each observed variable, this has a function from an order to the step of each of the variable's rows.
    steps_of: list[Callable[[np.ndarray], np.ndarray]]
    n_steps: int
    names: list[str]  # the names of the observed variables that are scored
    is_discrete: bool  # whether any of those is discrete
    is_weighted: bool  # whether the terms of its score get automatic weights
    has_moving_support: bool  # whether a parameter value that suits some rows may be impossible for others

    def in_order(self, order: np.ndarray) -> Posterior:
        """The posteriors when the data arrive in this order."""
        return Posterior(self.likelihood, Schedule([steps(order) for steps in self.steps_of], self.n_steps))


def posterior_of(state: State) -> Posterior:
    """The posterior that the sampler is following, with its effects centred as the particles have them at present."""
    return cast(Posterior, state.kernel.target)


@dataclass(frozen=True, eq=False)
class TemperedPosterior(Posterior):
    """The prior times a rising power of the whole likelihood, as a fractional Bayes factor needs.

    To the sampler, a step here brings a higher power and no new rows: after k steps the power is ``powers[k − 1]``.

    The schedule only says which rows are tempered. Usually that is all of them, and they are all in its step 0. But a
    time series may have a *head*: first rows that it is conditioned on, which always have the power 1. Then the head
    is step 0 of the schedule, and the tempered rows are step 1.
    """

    powers: np.ndarray
    has_head: bool
    # The sampler asks for the likelihood of the same particles again for each further power, so the latest is kept.
    _known: dict[tuple[int, bytes], np.ndarray] = field(default_factory=dict, init=False)

    def _in_schedule(self, position: Position) -> Position:
        """The sampler's position in the schedule's terms: past the head if there is one, and a power of the rest."""
        progress = position.steps + position.fraction
        power = float(np.interp(progress, np.arange(len(self.powers) + 1), [0, *self.powers]))
        is_past_head = self.has_head and position.steps > 0
        return Position(1 if is_past_head else 0, power)

    def log_density(self, theta: np.ndarray, position: Position) -> np.ndarray:
        untempered_steps, power = self._in_schedule(position)
        untempered = super().log_density(theta, Position(untempered_steps))
        if power == 0:  # Multiplying a log likelihood of −inf by it would give NaN.
            return untempered
        return untempered + power * self.log_likelihood(theta, steps=1)

    def gradient(self, theta: np.ndarray, position: Position) -> tuple[np.ndarray, np.ndarray]:
        return super().gradient(theta, self._in_schedule(position))

    def gradient_alone(self, theta: np.ndarray, position: Position) -> np.ndarray:
        return super().gradient_alone(theta, self._in_schedule(position))

    def log_likelihood(self, theta: np.ndarray, steps: int) -> np.ndarray:
        """The log likelihood of all the tempered rows at the power 1. `steps` is ignored."""
        key = (len(theta), theta.tobytes())
        if key not in self._known:
            self._known.clear()
            tempered_step = 1 if self.has_head else 0
            density = self.likelihood.density(self.schedule, tempered_step + 1, start=tempered_step)
            self._known[key] = density(theta)[0]
        return self._known[key]

    def increments(self, theta: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The log likelihood times the rise in its power at each step, with the shape (particles, steps)."""
        rises = np.diff(self.powers, prepend=0)[start:stop]
        return np.where(rises > 0, self.log_likelihood(theta, steps=1)[:, None] * rises, 0)
