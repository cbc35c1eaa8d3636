"""Functions of the parameters whose posterior means describe the predictive density near each observation.

A scoring rule needs the derivatives of the log predictive density at the observed value (`Slopes`), or the ratios of
its probabilities at other values to that one (`Ratios`), or the density itself on a grid (`Densities`). Each of these
comes from posterior means of the like quantities of the likelihood, which are the integrands. The means are taken first
and the rule is applied afterwards, since the mean of each draw's own score would be another number.

The rows arrive in steps, as a `Schedule` lays down. To fit the cache they are evaluated in tiles: a `Tile` holds the
rows of a range of steps, along with any earlier rows that their density needs. The classes here hold only arrays, so
that they can be sent to other processes.

`Likelihood` is the compiled model. Its method `varying` gives a function of one variable's values, which returns the
log prior and then each observed variable's log densities. It is `whole` if the rows can only be computed all at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.graph.likelihood import Likelihood, Schedule, Tile
from pymc_scores.predictive.chains.posterior import Order, posterior_of
from pymc_scores.predictive.observers.base import Chain, Observer, Watcher
from pymc_scores.predictive.observers.tails import tail_shape
from pymc_scores.smc.ibis import After, Before
from pymc_scores.smc.rejuvenation import State


@dataclass(frozen=True, eq=False)
class Integrands(ABC):
    """The integrands of one observed variable."""

    index: int  # the variable's place among the model's observed variables

    @property
    @abstractmethod
    def count(self) -> int:
        """The number of integrands for each observed value."""

    @abstractmethod
    def evaluate(self, likelihood: Likelihood, theta: np.ndarray, tile: Tile) -> Iterator[np.ndarray]:
        """Yield each integrand at the draws `theta`, with the shape (draws, *values in the tile)."""

    def tail_statistic(self, k: int, integrand: np.ndarray, rows: np.ndarray) -> np.ndarray | float:
        """What integrand number k, with shape (draws, values), adds to a positive measure of size for each draw.

        If that measure is heavy-tailed over the draws, the means are unreliable.
        """
        return 0.0

    def empty_means(self, likelihood: Likelihood) -> np.ndarray:
        """Zeros with shape (integrands, rows, values in a row), for `accumulate` to add to."""
        data = likelihood.data[self.index]
        return np.zeros((self.count, len(data), data[0].size))

    def accumulate(
        self,
        means: np.ndarray,
        likelihood: Likelihood,
        schedule: Schedule,
        theta: np.ndarray,
        weights: np.ndarray,
        steps: range,
    ) -> np.ndarray:
        """Add the weighted sums over the draws `theta` to `means`, for the rows of `steps`.

        `means` has the shape (integrands, rows, values in a row). `weights` has the shape (draws,) or (draws, steps).
        It returns each draw's total of `tail_statistic`.
        """
        statistic = np.zeros(len(theta))
        for tile in likelihood.tiles(schedule, steps.start, steps.stop):
            own = tile.own[self.index]  # This leaves out the rows that the tile holds only as history.
            rows = tile.rows[self.index][own]
            # `tile.steps` covers just those rows, each of which uses the column of `weights` for its step.
            columns = tile.steps[self.index] - steps.start
            if len(rows) == 0:
                continue
            sums = np.zeros((self.count, len(rows), means.shape[2]))
            for batch in tile.batches(len(theta)):
                batch_weights = weights[batch] if weights.ndim == 1 else weights[batch, columns]
                n_draws = len(batch_weights)
                for k, integrand in enumerate(self.evaluate(likelihood, theta[batch], tile)):
                    integrand = integrand[:, own].reshape(n_draws, *sums.shape[1:])
                    sums[k] += _weighted_sum(batch_weights, integrand)
                    statistic[batch] += self.tail_statistic(k, integrand.reshape(n_draws, -1), rows)
            means[:, rows] += sums
        return statistic


def _weighted_sum(weights: np.ndarray, integrand: np.ndarray) -> np.ndarray:
    """Sum an integrand with shape (draws, rows, values) over the draws. `weights` is (draws,) or (draws, rows)."""
    if weights.ndim == 1:
        return (weights @ integrand.reshape(len(weights), -1)).reshape(integrand.shape[1:])
    total = np.einsum("br,bre->re", weights, integrand)
    if np.isfinite(total).all():
        return total
    # A draw of weight zero must not count, even if its integrand is infinite.
    return np.einsum("br,bre->re", weights, np.where(weights[..., None] > 0, integrand, 0))


@dataclass(frozen=True, eq=False)
class Slopes(Integrands):
    """g and h + g², for the first and second derivative g and h of the log likelihood in each value."""

    # A label for each value, which broadcasts against the tile. Values with the same label, or colour, have no mixed
    # derivative, so one Hessian-vector product gives the h of them all.
    colours: np.ndarray
    stretch: np.ndarray | None  # the factor that takes g² to the scale scored, if it differs between the values

    @property
    def count(self) -> int:
        return 2

    def evaluate(self, likelihood: Likelihood, theta: np.ndarray, tile: Tile) -> Iterator[np.ndarray]:
        shape = tile.values[self.index].shape
        n_colours = int(self.colours.max()) + 1
        curvature: np.ndarray | float = 0.0
        for colour in range(n_colours):
            probe = np.broadcast_to((self.colours == colour).astype(float), shape)
            slope, product = likelihood.slopes(self.index, theta, tile.arguments(), probe)
            # `product` is the Hessian times the probe. It equals h at the values of this colour.
            curvature = product if n_colours == 1 else curvature + product * probe
        yield slope
        second = slope * slope
        second += curvature
        yield second

    def tail_statistic(self, k: int, integrand: np.ndarray, rows: np.ndarray) -> np.ndarray | float:
        """The sum of g² over the values."""
        if k > 0:
            return 0.0
        return np.vecdot(integrand, integrand if self.stretch is None else integrand * self.stretch[rows].ravel())


@dataclass(frozen=True, eq=False)
class Ratios(Integrands):
    """p(y′|θ)/p(y|θ) for each of some other values y′ of one observation, with all the other data as they are."""

    alternatives: np.ndarray  # the y′, with shape (integrands, *data); y itself where y′ is outside the support
    # For each observed variable whose density depends on y, this one included: the row of y behind each of its rows.
    readers: dict[int, np.ndarray]
    elementwise: bool  # whether each value has a density of its own and enters no other, so all can change at once
    latents: list[str]  # the names of the model's discrete free variables

    @property
    def count(self) -> int:
        return len(self.alternatives)

    def evaluate(self, likelihood: Likelihood, theta: np.ndarray, tile: Tile) -> Iterator[np.ndarray]:
        y = tile.values[self.index]
        rows = tile.rows[self.index]
        densities = likelihood.varying(self.index, theta, tile)
        base = densities(y)

        def changes(values: np.ndarray) -> list[np.ndarray]:
            """The change in the log prior, and then in each observed variable's log densities."""
            return [new - old for new, old in zip(densities(values), base)]

        for other in self.alternatives[:, rows]:
            if self.elementwise:
                log_ratio = changes(other)[self.index + 1]
            else:
                log_ratio = np.zeros((len(theta), *y.shape))
                # One place is changed at a time: in all the rows at once if the rows are independent.
                for place in np.ndindex(y.shape if likelihood.whole else y.shape[1:]):
                    where = (..., *place)
                    moved = y.copy()
                    moved[where] = other[where]
                    parts = changes(moved)
                    if likelihood.whole:
                        log_ratio[where] = sum(part.reshape(len(theta), -1).sum(axis=1) for part in parts)
                    else:
                        log_ratio[where] = self._by_own_row(parts[1:], tile)
            if self.latents and np.isneginf(log_ratio).any():
                raise ScoreError(
                    f"Some values of the discrete parameters {self.latents} rule out some outcomes, so the draws "
                    "cannot show how likely those outcomes are. Marginalise them, with pm.Mixture or a "
                    "zero-inflated distribution."
                )
            yield np.exp(log_ratio)

    def _by_own_row(self, parts: list[np.ndarray], tile: Tile) -> np.ndarray:
        """Add up all the variables' changes in log density by the row of y that caused them, as (draws, rows)."""
        rows = tile.rows[self.index]
        total = np.zeros((len(parts[0]), len(rows)))
        ranking = np.argsort(rows)
        for reader, source in self.readers.items():
            # Find the place in this tile of the row of y behind each of the reader's rows, if it is there.
            wanted = source[tile.rows[reader]]
            places = ranking[np.minimum(np.searchsorted(rows, wanted, sorter=ranking), len(rows) - 1)]
            found = rows[places] == wanted
            by_reader_row = parts[reader].reshape(len(total), len(wanted), -1).sum(axis=2)
            total[:, places[found]] += by_reader_row[:, found]
        return total

    def tail_statistic(self, k: int, integrand: np.ndarray, rows: np.ndarray) -> np.ndarray | float:
        """The sum of the ratios over the values."""
        return integrand.sum(axis=1)


@dataclass(frozen=True, eq=False)
class Densities(Integrands):
    """p(y′|θ) at the observed value and on a grid, to be averaged under the posterior before that value is seen."""

    alternatives: np.ndarray  # the y′, with shape (integrands, *data); the first is the observed value

    @property
    def count(self) -> int:
        return len(self.alternatives)

    def evaluate(self, likelihood: Likelihood, theta: np.ndarray, tile: Tile) -> Iterator[np.ndarray]:
        densities = likelihood.varying(self.index, theta, tile)
        for other in self.alternatives[:, tile.rows[self.index]]:
            log_density = densities(other)[self.index + 1]  # The first entry is the log prior.
            yield np.exp(np.fmax(log_density, -np.inf))  # fmax turns NaN into a density of zero.


@dataclass(frozen=True, eq=False)
class Means(Observer):
    """Records the posterior ``means`` of each variable's integrands while the particle sampler runs through the data.

    ``pareto_k`` holds, for each step, the heaviest tail that any variable's `tail_statistic` has over the particles.
    """

    integrands: list[Integrands]

    def watch(self, chain: Chain, order: Order, first: State, rng: np.random.Generator) -> Watcher:
        chain["means"] = [f.empty_means(posterior_of(first).likelihood) for f in self.integrands]
        chain["pareto_k"] = np.full(order.schedule.n_steps, np.nan)
        checked_particles = None
        pareto_k = np.nan

        def see(block: Before | After) -> None:
            """Take in a block of steps, for which the particles are weighted as before or as after each step."""
            nonlocal checked_particles, pareto_k
            theta = block.state.particles.theta
            likelihood = posterior_of(block.state).likelihood
            is_after = isinstance(block, After)
            statistics = []
            for own, means in zip(self.integrands, chain["means"]):
                # Densities are averaged under the posterior before the step, and all else under the one after it.
                is_wanted_after = not isinstance(own, Densities)
                if is_after == is_wanted_after:
                    statistic = own.accumulate(means, likelihood, order.schedule, theta, block.weights, block.steps)
                    statistics.append(statistic)
            if not is_after:
                return
            if theta is not checked_particles:  # The tail is fitted only once for each set of particles.
                checked_particles = theta
                shapes = [tail_shape(statistic, block.weights[:, -1]) for statistic in statistics]
                pareto_k = np.fmax.reduce([np.nan, *shapes])
            chain["pareto_k"][block.steps] = pareto_k

        return see
