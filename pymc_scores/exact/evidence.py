"""The evidence for normal linear models: fractional, or from training samples."""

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

TRAINING_SAMPLES = 2000  # all of them if there are no more than this, and otherwise this many at random
FEWEST_SAMPLES = 100  # if fewer of those are proper, this many are made proper
PLENTY_OF_ROWS = 12  # choosing this many rows from twice as many has more ways than TRAINING_SAMPLES

type Designs = Mapping[Hashable, Design]


def fractional_evidence(designs: Designs, request: EvidenceRequest) -> Evidence:
    sizes = {name: design.size for name, design in designs.items()}
    observations = {name: len(design.y) for name, design in designs.items()}
    fractions = choose_fractions(request, sizes, observations, lambda name, b: designs[name].improper(b))
    fits = {name: design.fit for name, design in designs.items()}
    return from_fractions(sizes, fractions, lambda name, b: np.array([designs[name].gain(b)]), fits)


@dataclass(frozen=True)
class Trained:
    """Each model's log m(y) − log m(y_ℓ), for each training sample ℓ."""

    samples: np.ndarray  # a row of indices for each
    log_evidence: dict[Hashable, np.ndarray]
    is_random: bool  # whether the samples are a random few of all that there are

    def error_of_mean(self, spread: float) -> float:
        return float(spread / np.sqrt(len(self.samples))) if self.is_random else 0.0

    @property
    def evidence(self) -> Evidence:
        """The mean over the samples, which gives the geometric intrinsic factor."""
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
    """The training samples are minimal unless their size is given as `start`. There may be one: the `first_rows`."""
    first = next(iter(designs.values()))
    n = len(first.y)
    size = first_start(first.protocol(Request(start=start)), default=max(d.size for d in designs.values()))
    is_random = not first_rows and comb(n, min(size, n - size, PLENTY_OF_ROWS)) > TRAINING_SAMPLES
    is_any_sample_allowed = not first_rows and series is None and order is None
    samples = _proper_samples(designs, size, rng if is_random else None) if is_any_sample_allowed else None
    if samples is None:
        # Where few samples are proper, as with a rare level, the rows that they need are moved into them.
        shuffles = 0 if first_rows or order is not None else FEWEST_SAMPLES
        request = Request(start=start, order=order, shuffles=shuffles, purpose="training")
        orders, size = proper_orders(list(designs.values()), first.protocol(request, series, rng))
        samples = orders[:, :size]
        is_random = not first_rows

    def given_samples(design: Design) -> np.ndarray:
        rows = np.column_stack([design.X, design.y])
        return log_evidence(rows[None], design.sigma) - log_evidence(rows[samples], design.sigma)

    return Trained(samples, {name: given_samples(design) for name, design in designs.items()}, is_random)


def _proper_samples(designs: Designs, size: int, rng: np.random.Generator | None) -> np.ndarray | None:
    """Those that are proper among random samples, or without `rng` among all samples. None if they are too few."""
    n = len(next(iter(designs.values())).y)
    if rng is None:
        samples = np.array(list(combinations(range(n), size)), int)
    else:
        samples = np.array([rng.choice(n, size, replace=False) for _ in range(TRAINING_SAMPLES)])
    is_proper = np.all([design.is_proper(samples) for design in designs.values()], axis=0)
    return samples[is_proper] if is_proper.sum() >= (1 if rng is None else FEWEST_SAMPLES) else None
