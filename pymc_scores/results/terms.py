"""The terms of a score, and the three uncertainties of their sum."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
from scipy import signal


@dataclass(frozen=True, eq=False)
class Terms:
    """Only the elements whose step is `start` or later count."""

    values: np.ndarray  # (orders, Monte Carlo replicates, elements); one replicate if they are exact
    steps: np.ndarray  # (orders, elements)
    start: int
    # What the Monte Carlo error comes from: each model's own replicates, replicates whose weights all models
    # share, or the random orders themselves.
    errors: Literal["own", "shared", "orders"] = "own"
    weights: np.ndarray | None = None  # (orders, elements); `values` include them
    is_series: bool = False  # whether the steps are in the order of time

    @cached_property
    def _means(self) -> np.ndarray:
        return np.where(self.steps >= self.start, self.values.mean(axis=1), 0.0)

    @cached_property
    def by_step(self) -> np.ndarray:
        """(orders, steps scored)"""
        return totals_by_step(self._means, self.steps)[:, self.start :]

    @property
    def by_element(self) -> np.ndarray:
        return np.where((self.steps >= self.start).any(axis=0), self._means.mean(axis=0), np.nan)

    @property
    def by_order(self) -> np.ndarray:
        return self._means.sum(axis=1)

    @property
    def total(self) -> float:
        return float(self.by_order.mean())

    @property
    def se(self) -> float:
        if self.errors != "orders" or len(self.steps) == 1:
            return error_of_sum(self.by_step, self.is_series)
        # The mean over orders removes their noise, so each step is first averaged over the orders that score it.
        scored = self.steps >= self.start
        times = scored.sum(axis=0)
        means = np.bincount(self.steps[0], self._means.sum(axis=0) / np.maximum(times, 1))
        means = means[np.bincount(self.steps[0], times) > 0]
        return error_of_sum(means[None]) * self.by_step.shape[1] / len(means)

    @property
    def shuffle_sd(self) -> float:
        return spread(self.by_order)

    @cached_property
    def mcse_path(self) -> np.ndarray:
        """The Monte Carlo error of the running total, at each step scored."""
        orders, replicates, _ = self.values.shape
        if self.errors == "orders":
            paths = self.by_step.cumsum(axis=1)
            return paths.std(axis=0, ddof=1) / np.sqrt(orders) if orders > 1 else np.full(paths.shape[1], np.nan)
        if replicates == 1:
            return np.zeros(self.by_step.shape[1])
        variance = np.zeros(self.by_step.shape[1])
        for steps, values in zip(self.steps, self.values):
            paths = np.array([np.bincount(steps, replicate)[self.start :].cumsum() for replicate in values])
            variance += paths.var(axis=0, ddof=1) / replicates
        return np.sqrt(variance) / orders

    def weighted(self, weights: np.ndarray) -> Self:
        """`weights` has the shape of `values`, or one replicate if they are exact."""
        mean = weights.mean(axis=1, keepdims=True)
        noisy = weights.shape[1] > 1
        # To first order, so that the replicates' mean is the product of the means.
        values = mean * self.values + (weights - mean) * self.values.mean(axis=1, keepdims=True)
        return replace(
            self, values=values, weights=mean[:, 0], errors="shared" if noisy and self.errors == "own" else self.errors
        )

    @property
    def mcse(self) -> float:
        return float(self.mcse_path[-1])


def error_of_sum(by_step: np.ndarray, is_series: bool = False) -> float:
    """The standard error of a sum of steps, with its square averaged over the orders."""
    count = by_step.shape[1]
    if count < 2:
        return np.nan
    variances = by_step.var(axis=1, ddof=1)
    if is_series:
        variances = variances * [_autocorrelation_time(own) for own in by_step]
    return float(np.sqrt(count * variances.mean()))


def _autocorrelation_time(terms: np.ndarray) -> float:
    """The factor by which autocorrelation raises the variance of a sum. It is taken to be at least 1.

    The autocorrelations are summed in pairs for as long as those stay positive and fall, as in Geyer (1992), Practical
    Markov chain Monte Carlo, Statistical Science 7, 473–483.
    """
    centred = terms - terms.mean()
    if not centred.any():
        return 1.0
    correlations = signal.correlate(centred, centred)[len(terms) - 1 :] / (centred @ centred)
    pairs = correlations[:-1:2] + correlations[1::2]
    return max(2 * np.minimum.accumulate(pairs).clip(0).sum() - 1, 1.0)


def spread(by_order: np.ndarray) -> float:
    return float(by_order.std(ddof=1)) if len(by_order) > 1 else np.nan


def totals_by_step(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """From (orders, elements) to (orders, steps)."""
    length = steps.max() + 1
    cells = steps + length * np.arange(len(steps))[:, None]
    return np.bincount(cells.ravel(), values.ravel(), len(steps) * length).reshape(-1, length)
