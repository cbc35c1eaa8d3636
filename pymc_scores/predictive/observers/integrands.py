"""Functions of the parameters whose posterior means describe the predictive density near each observation.

The integrands are averaged first and the rule is applied afterwards: a mean of per-draw scores is another number.
These objects hold arrays only, and are sent to workers.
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
    index: int  # of the observed variable

    @property
    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def evaluate(self, likelihood: Likelihood, theta: np.ndarray, tile: Tile) -> Iterator[np.ndarray]:
        """Each integrand, with the shape (draws, *values in the tile)."""

    def size(self, k: int, integrand: np.ndarray, rows: np.ndarray) -> np.ndarray | float:
        """For each draw, what integrand k adds to the positive statistic whose tail is checked."""
        return 0.0

    def empty_means(self, likelihood: Likelihood) -> np.ndarray:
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
        """Add weighted sums over `theta` to `means`, and return each draw's statistic.

        `means` has the shape (integrands, rows, values in a row). `weights` may have a column for each step.
        """
        statistic = np.zeros(len(theta))
        for tile in likelihood.tiles(schedule, steps.start, steps.stop):
            own = tile.own[self.index]
            rows = tile.rows[self.index][own]
            columns = tile.steps[self.index] - steps.start
            if len(rows) == 0:
                continue
            sums = np.zeros((self.count, len(rows), means.shape[2]))
            for batch in tile.batches(len(theta)):
                w = weights[batch] if weights.ndim == 1 else weights[batch, columns]
                for k, integrand in enumerate(self.evaluate(likelihood, theta[batch], tile)):
                    integrand = integrand[:, own].reshape(len(w), *sums.shape[1:])
                    sums[k] += _weighted(w, integrand)
                    statistic[batch] += self.size(k, integrand.reshape(len(w), -1), rows)
            means[:, rows] += sums
        return statistic


def _weighted(weights: np.ndarray, integrand: np.ndarray) -> np.ndarray:
    if weights.ndim == 1:
        return (weights @ integrand.reshape(len(weights), -1)).reshape(integrand.shape[1:])
    total = np.einsum("br,bre->re", weights, integrand)
    if np.isfinite(total).all():
        return total
    return np.einsum("br,bre->re", weights, np.where(weights[..., None] > 0, integrand, 0))


@dataclass(frozen=True, eq=False)
class Slopes(Integrands):
    """g and h + g², for the first and second derivative g and h of the log likelihood in each value."""

    colours: np.ndarray  # values that interact have different colours; broadcasts against the tile
    stretch: np.ndarray | None  # the squared slope of the value in its transform, for the tail check

    @property
    def count(self) -> int:
        return 2

    def evaluate(self, likelihood: Likelihood, theta: np.ndarray, tile: Tile) -> Iterator[np.ndarray]:
        shape = tile.values[self.index].shape
        last = int(self.colours.max())
        curvature: np.ndarray | float = 0.0
        for colour in range(last + 1):
            probe = np.broadcast_to((self.colours == colour).astype(float), shape)
            slope, product = likelihood.slopes(self.index, theta, tile.arguments(), probe)
            curvature = curvature + product * probe if last else product
        yield slope
        second = slope * slope
        second += curvature
        yield second

    def size(self, k: int, integrand: np.ndarray, rows: np.ndarray) -> np.ndarray | float:
        if k > 0:
            return 0.0
        return np.vecdot(integrand, integrand if self.stretch is None else integrand * self.stretch[rows].ravel())


@dataclass(frozen=True, eq=False)
class Ratios(Integrands):
    """p(y′|θ)/p(y|θ) for each of some other outcomes y′, with all other values as they are."""

    alternatives: np.ndarray  # (integrands, *data); y itself where there is no such outcome
    readers: dict[int, np.ndarray]  # for each variable whose density reads y: the row of y for each of its rows
    elementwise: bool  # whether each value has a density of its own, and enters no other
    latents: list[str]  # discrete parameters

    @property
    def count(self) -> int:
        return len(self.alternatives)

    def evaluate(self, likelihood: Likelihood, theta: np.ndarray, tile: Tile) -> Iterator[np.ndarray]:
        y = tile.values[self.index]
        rows = tile.rows[self.index]
        densities = likelihood.varying(self.index, theta, tile)
        base = densities(y)

        def changes(values: np.ndarray) -> list[np.ndarray]:
            return [new - old for new, old in zip(densities(values), base)]

        for other in self.alternatives[:, rows]:
            if self.elementwise:
                log_ratio = changes(other)[self.index + 1]
            else:
                log_ratio = np.zeros((len(theta), *y.shape))
                for place in np.ndindex(y.shape if likelihood.whole else y.shape[1:]):
                    where = (..., *place)
                    moved = y.copy()
                    moved[where] = other[where]
                    parts = changes(moved)
                    log_ratio[where] = (
                        sum(part.reshape(len(theta), -1).sum(axis=1) for part in parts)
                        if likelihood.whole
                        else self._by_own_row(parts[1:], tile)
                    )
            if self.latents and np.isneginf(log_ratio).any():
                raise ScoreError(
                    f"Some values of the discrete parameters {self.latents} rule out some outcomes, so the draws "
                    "cannot show how likely those outcomes are. Marginalise them, with pm.Mixture or a "
                    "zero-inflated distribution."
                )
            yield np.exp(log_ratio)

    def _by_own_row(self, parts: list[np.ndarray], tile: Tile) -> np.ndarray:
        rows = tile.rows[self.index]
        total = np.zeros((len(parts[0]), len(rows)))
        ranking = np.argsort(rows)
        for reader, source in self.readers.items():
            wanted = source[tile.rows[reader]]
            places = ranking[np.minimum(np.searchsorted(rows, wanted, sorter=ranking), len(rows) - 1)]
            found = rows[places] == wanted
            total[:, places[found]] += parts[reader].reshape(len(total), len(wanted), -1).sum(axis=2)[:, found]
        return total

    def size(self, k: int, integrand: np.ndarray, rows: np.ndarray) -> np.ndarray | float:
        return integrand.sum(axis=1)


@dataclass(frozen=True, eq=False)
class Densities(Integrands):
    """p(y′|θ) at the observation and on a grid of outcomes, to be averaged before the observation is seen."""

    alternatives: np.ndarray  # (integrands, *data)

    @property
    def count(self) -> int:
        return len(self.alternatives)

    def evaluate(self, likelihood: Likelihood, theta: np.ndarray, tile: Tile) -> Iterator[np.ndarray]:
        densities = likelihood.varying(self.index, theta, tile)
        for other in self.alternatives[:, tile.rows[self.index]]:
            yield np.exp(np.fmax(densities(other)[self.index + 1], -np.inf))


@dataclass(frozen=True, eq=False)
class Means(Observer):
    """Keeps the posterior ``means`` of each variable's integrands, and their ``pareto_k`` by step."""

    integrands: list[Integrands]

    def watch(self, chain: Chain, order: Order, first: State, rng: np.random.Generator) -> Watcher:
        chain["means"] = [f.empty_means(posterior_of(first).likelihood) for f in self.integrands]
        chain["pareto_k"] = np.full(order.schedule.n_steps, np.nan)
        checked = None
        tail = np.nan

        def see(block: Before | After) -> None:
            nonlocal checked, tail
            theta = block.state.particles.theta
            likelihood = posterior_of(block.state).likelihood
            # Densities are averaged under the posterior before the step, and all else under the one after it.
            statistics = [
                f.accumulate(sums, likelihood, order.schedule, theta, block.weights, block.steps)
                for f, sums in zip(self.integrands, chain["means"])
                if isinstance(block, After) != isinstance(f, Densities)
            ]
            if isinstance(block, After):
                if theta is not checked:  # once for each set of particles
                    checked = theta
                    tail = np.fmax.reduce([np.nan, *(tail_shape(s, block.weights[:, -1]) for s in statistics)])
                chain["pareto_k"][block.steps] = tail

        return see
