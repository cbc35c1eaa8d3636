"""The marginal likelihoods (the *evidence*) behind objective Bayes factors of normal linear models, in closed form.

Under flat priors the marginal likelihood m(y) has an arbitrary constant. Dividing by the marginal likelihood of a small
part of the data cancels it. For the fractional factor of O'Hagan (1995), that part is a power of the whole likelihood.
For the intrinsic factor of Berger and Pericchi (1996), it is a *training sample* ℓ of a few rows, and
log m(y) − log m(y_ℓ) is averaged over many samples. A sample is *proper* if its rows identify every model's parameters.

A `Design` is one model's X and y, and its `size` is its number of parameters. Its `sigma` is the standard deviation
of the noise, or None if that is unknown, and its `fit` is its largest log likelihood, up to a constant.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import combinations
from math import comb

import numpy as np
from numpy.typing import ArrayLike

from pymc_scores.exact.design import Design, proper_orders
from pymc_scores.exact.recursion import log_evidence
from pymc_scores.protocol.evidence import EvidenceRequest, choose_fractions
from pymc_scores.protocol.protocol import Request, Series
from pymc_scores.protocol.start import first_start
from pymc_scores.results.evidence import Evidence, from_fractions

TRAINING_SAMPLES = 2000  # If there are more possible samples than this, this many are drawn at random.
FEWEST_SAMPLES = 100  # If fewer of those drawn are proper, this many are made proper by swapping rows into them.
# With at least this many rows both inside and outside a sample, there are more possible samples than TRAINING_SAMPLES.
# So a larger binomial coefficient need not be computed.
PLENTY_OF_ROWS = 12

type Designs = Mapping[Hashable, Design]


def fractional_evidence(designs: Designs, request: EvidenceRequest) -> Evidence:
    """The evidence for all the models by fractional Bayes factors, with the fractions that `request` asks for."""

    def improper(name: Hashable, fraction: float) -> list[str]:
        return designs[name].improper(fraction)

    def gain(name: Hashable, fraction: float) -> np.ndarray:
        """log m(1) − log m(fraction), as an array of Monte Carlo estimates. It is exact, so there is only one."""
        return np.array([designs[name].gain(fraction)])

    sizes = {name: design.size for name, design in designs.items()}
    observations = {name: len(design.y) for name, design in designs.items()}
    fractions = choose_fractions(request, sizes, observations, improper)
    fits = {name: design.fit for name, design in designs.items()}
    return from_fractions(sizes, fractions, gain, fits)


@dataclass(frozen=True)
class Trained:
    """Each model's log m(y) − log m(y_ℓ), for each training sample ℓ."""

    samples: np.ndarray  # Each row holds the row indices of one sample.
    log_evidence: dict[Hashable, np.ndarray]  # Each model has one value for each sample.
    is_random: bool  # The samples were drawn at random, so a mean over them has a Monte Carlo error.

    def error_of_mean(self, spread: float) -> float:
        """The Monte Carlo error of a mean over the samples, from the standard deviation of what is averaged."""
        return float(spread / np.sqrt(len(self.samples))) if self.is_random else 0.0

    @property
    def evidence(self) -> Evidence:
        """The mean over the samples, which gives the geometric intrinsic factor. One sample gives a partial factor."""
        logs = self.log_evidence
        return Evidence(
            kind="intrinsic" if len(self.samples) > 1 else "partial",
            values={name: float(own.mean()) for name, own in logs.items()},
            error=lambda a, b: self.error_of_mean((logs[a] - logs[b]).std()),
            training=self.samples,
        )


def train(
    designs: Designs,
    start: int | None,
    rng: np.random.Generator,
    *,
    first_rows: bool,
    series: Series | None = None,
    order: ArrayLike | None = None,
) -> Trained:
    """Choose training samples, and compute each model's log evidence given each of them.

    A sample has `start` rows, or by default as many as the largest model has parameters. With `first_rows` there is
    only one sample, at the head of the data. If the user gave an `order`, or the rows are a time `series`, each sample
    is the head of an order that is allowed. Otherwise any rows may make a sample.
    """
    first = next(iter(designs.values()))
    n = len(first.y)
    # A training sample is chosen like the *start* of a prequential score, which is its unscored first rows. So we use a
    # `Protocol`, which holds the orders of the rows that a `Request` asks for.
    size = first_start(first.protocol(Request(start=start)), default=max(design.size for design in designs.values()))
    is_random = not first_rows and comb(n, min(size, n - size, PLENTY_OF_ROWS)) > TRAINING_SAMPLES
    is_any_sample_allowed = not first_rows and series is None and order is None
    samples = None
    if is_any_sample_allowed:
        samples = _proper_samples(designs, size, rng if is_random else None)
    if samples is None:
        # The samples are the heads of orders, into which any rows that they need are moved. This also serves where
        # few samples are proper by chance, as when a factor has a rare level.
        shuffles = 0 if first_rows or order is not None else FEWEST_SAMPLES
        request = Request(start=start, order=order, shuffles=shuffles, purpose="training")
        orders, size = proper_orders(list(designs.values()), first.protocol(request, series, rng))
        samples = orders[:, :size]
        is_random = not first_rows

    def given_samples(design: Design) -> np.ndarray:
        """log m(y) − log m(y_ℓ) for each sample ℓ. `log_evidence` takes a stack of matrices [X y]."""
        rows = np.column_stack([design.X, design.y])
        return log_evidence(rows[None], design.sigma) - log_evidence(rows[samples], design.sigma)

    return Trained(samples, {name: given_samples(design) for name, design in designs.items()}, is_random)


def _proper_samples(designs: Designs, size: int, rng: np.random.Generator | None) -> np.ndarray | None:
    """The proper ones among random samples of `size` rows, or among all such samples if `rng` is None.

    The result has shape (samples, size). It is None if too few are proper.
    """
    n = len(next(iter(designs.values())).y)
    if rng is None:
        samples = np.array(list(combinations(range(n), size)), int)
    else:
        samples = np.array([rng.choice(n, size, replace=False) for _ in range(TRAINING_SAMPLES)])
    is_proper = np.all([design.is_proper(samples) for design in designs.values()], axis=0)
    fewest = 1 if rng is None else FEWEST_SAMPLES
    return samples[is_proper] if is_proper.sum() >= fewest else None
