"""The terms of a predictive score, their sum, and the three uncertainties of that sum.

A score is a sum of losses, called *terms*, with one for each *element* (each scalar) of the observed data. The data
are predicted one *step* (a row, or a group of rows) at a time from the steps before it. The first steps, the *start*,
are only conditioned on. This may be repeated for several *orders* of the steps, and the score is the mean over them. A
term that is estimated by sampling has several *replicates*, such as one from each independent chain.

The score would change with other data (`se`), with another order (`shuffle_sd`), and with another seed (`mcse`).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
from scipy import signal


@dataclass(frozen=True, eq=False)
class Terms:
    """All the terms of one model's score.

    Attributes
    ----------
    values : array of shape (orders, replicates, elements)
        The terms, already multiplied by any weights. Exact terms have one replicate.
    steps : array of shape (orders, elements)
        The step, counted from 0, at which each element is predicted.
    start : int
        Only the elements whose step is this or later count towards the score.
    errors : "own", "shared" or "orders"
        Where the Monte Carlo error is read from. With "own" it is the spread of the replicates, which is independent
        between models. With "shared" it is that spread too, but part of it comes from estimated weights that all the
        models share. With "orders" it is the spread between the random orders.
    weights : array of shape (orders, elements), optional
        The weights by which the terms were multiplied, averaged over any replicates.
    is_series : bool
        Whether the steps are in the order of time, so that neighbouring terms may be correlated.
    """

    values: np.ndarray
    steps: np.ndarray
    start: int
    errors: Literal["own", "shared", "orders"] = "own"
    weights: np.ndarray | None = None
    is_series: bool = False

    @cached_property
    def _means(self) -> np.ndarray:
        """Each term's mean over the replicates, of shape (orders, elements), with 0 in the start."""
        return np.where(self.steps >= self.start, self.values.mean(axis=1), 0.0)

    @cached_property
    def by_step(self) -> np.ndarray:
        """The sum of the terms at each step, of shape (orders, steps scored)."""
        return totals_by_step(self._means, self.steps)[:, self.start :]

    @property
    def by_element(self) -> np.ndarray:
        """Each element's share of the score: its mean term over the orders, or NaN if it is always in the start."""
        is_ever_scored = (self.steps >= self.start).any(axis=0)
        return np.where(is_ever_scored, self._means.mean(axis=0), np.nan)

    @property
    def by_order(self) -> np.ndarray:
        """The score under each order."""
        return self._means.sum(axis=1)

    @property
    def total(self) -> float:
        """The score, averaged over the orders."""
        return float(self.by_order.mean())

    @property
    def se(self) -> float:
        """The standard error of the score due to the data."""
        if self.errors != "orders" or len(self.steps) == 1:
            return error_of_sum(self.by_step, self.is_series)
        # The noise of the orders counts as Monte Carlo error here, so it must not count again. Each row or group is
        # therefore first averaged over the orders that score it. Its step in the first order serves as its label.
        labels = self.steps[0]
        times_scored = (self.steps >= self.start).sum(axis=0)
        element_means = self._means.sum(axis=0) / np.maximum(times_scored, 1)
        is_ever_scored = np.bincount(labels, weights=times_scored) > 0
        step_means = np.bincount(labels, weights=element_means)[is_ever_scored]
        # Each order scores only some of those steps, so the error of their sum is scaled down to match.
        steps_per_order = self.by_step.shape[1]
        return error_of_sum(step_means[None]) * steps_per_order / len(step_means)

    @property
    def shuffle_sd(self) -> float:
        """The standard deviation of the score over the orders, or NaN for one order."""
        return spread(self.by_order)

    @cached_property
    def mcse_path(self) -> np.ndarray:
        """The Monte Carlo error of the running total, at each step scored."""
        n_orders, n_replicates, _ = self.values.shape
        n_steps = self.by_step.shape[1]
        if self.errors == "orders":
            if n_orders == 1:
                return np.full(n_steps, np.nan)
            return self.by_step.cumsum(axis=1).std(axis=0, ddof=1) / np.sqrt(n_orders)
        if n_replicates == 1:
            return np.zeros(n_steps)
        variance = np.zeros(n_steps)
        for steps, replicates in zip(self.steps, self.values):
            running_totals = np.array([np.bincount(steps, weights=one)[self.start :].cumsum() for one in replicates])
            variance += running_totals.var(axis=0, ddof=1) / n_replicates
        return np.sqrt(variance) / n_orders

    @property
    def mcse(self) -> float:
        """The Monte Carlo error of the score."""
        return float(self.mcse_path[-1])

    def weighted(self, weights: np.ndarray) -> Self:
        """The terms multiplied by `weights`, which have the shape of `values`, or one replicate if they are exact."""
        mean_weights = weights.mean(axis=1, keepdims=True)
        mean_values = self.values.mean(axis=1, keepdims=True)
        # The product is expanded to first order about the means. The replicates then carry the noise of both
        # factors, while their mean is exactly the product of the means.
        values = mean_weights * self.values + (weights - mean_weights) * mean_values
        are_estimated = weights.shape[1] > 1
        errors = "shared" if are_estimated and self.errors == "own" else self.errors
        return replace(self, values=values, weights=mean_weights[:, 0], errors=errors)


def error_of_sum(by_step: np.ndarray, is_series: bool = False) -> float:
    """The standard error √(n × variance) of a sum of n steps, from `by_step` of shape (orders, n).

    The variance is averaged over the orders. For a series it is first raised to allow for autocorrelation.
    """
    count = by_step.shape[1]
    if count < 2:
        return np.nan
    variances = by_step.var(axis=1, ddof=1)
    if is_series:
        variances = variances * [_autocorrelation_time(own) for own in by_step]
    return float(np.sqrt(count * variances.mean()))


def _autocorrelation_time(terms: np.ndarray) -> float:
    """The factor by which autocorrelation raises the variance of a sum. It is taken to be at least 1.

    The autocorrelations are summed in pairs for as long as those stay positive, and a pair is lowered if it exceeds an
    earlier one. See Geyer (1992), Practical Markov chain Monte Carlo, Statistical Science 7, 473–483.
    """
    centred = terms - terms.mean()
    if not centred.any():
        return 1.0
    correlations = signal.correlate(centred, centred)[len(terms) - 1 :] / (centred @ centred)
    pairs = correlations[:-1:2] + correlations[1::2]
    falling_pairs = np.minimum.accumulate(pairs).clip(min=0)
    return max(2 * falling_pairs.sum() - 1, 1.0)


def spread(by_order: np.ndarray) -> float:
    """The sample standard deviation of one value for each order, or NaN if there is only one."""
    return float(by_order.std(ddof=1)) if len(by_order) > 1 else np.nan


def totals_by_step(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The sum of the values at each step, of shape (orders, steps). Both arguments have shape (orders, elements)."""
    n_orders = len(steps)
    n_steps = steps.max() + 1
    # Each pair of an order and a step gets its own bin, so that one call adds them all up.
    bins = steps + n_steps * np.arange(n_orders)[:, None]
    totals = np.bincount(bins.ravel(), weights=values.ravel(), minlength=n_orders * n_steps)
    return totals.reshape(-1, n_steps)
