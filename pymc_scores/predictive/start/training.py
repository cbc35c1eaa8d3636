"""A start, and an order of the rows, that leave every compared model with a proper posterior."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Self

import numpy as np

from pymc_scores.graph.series import initial_rows
from pymc_scores.predictive.integrate.sequential import Sequentials
from pymc_scores.predictive.read.candidate import Candidates
from pymc_scores.predictive.start.examiner import Examiner, Launch, NoStart
from pymc_scores.predictive.start.propriety import ProprietyCheck
from pymc_scores.protocol.protocol import SPARE_STEPS, Protocol
from pymc_scores.protocol.start import Examine, Examined, default_start, find_start, first_start
from pymc_scores.results.cautions import before_scoring
from pymc_scores.workers.pool import Workers


@dataclass(frozen=True, eq=False)
class Start:
    length: int
    orders: np.ndarray
    launches: dict[Hashable, list[Launch]]  # for each model and order
    checks: dict[Hashable, ProprietyCheck]  # of each model's posterior given the start, in one of the orders
    n_scored: int
    is_sorted: bool  # whether the rows come as they are held, sorted by a predictor

    def cautions(self, models: int) -> list[str]:
        return before_scoring(models, self.n_scored, self.is_sorted)

    def joined(self, more: Self) -> Self:
        launches = {name: own + more.launches[name] for name, own in self.launches.items()}
        return replace(self, orders=np.vstack([self.orders, more.orders]), launches=launches)


def require_spare_rows(candidates: Candidates) -> None:
    """A proper prior would hide that the likelihood needs every row, as that of a saturated table does."""
    for name, candidate in candidates.items():
        if candidate.size >= candidate.n_values:
            raise NoStart(f"Model '{name}': It has a parameter for each row, so a start would take them all.")


def proper_start(models: Sequentials, protocol: Protocol, workers: Workers, earlier: Start | None = None) -> Start:
    """The start for the protocol's orders. It is no shorter than an `earlier` one, which was for other orders."""
    examiner = Examiner(
        {name: model.posteriors for name, model in models.items()},
        is_minimal=protocol.request.purpose == "training",
        first=earlier.checks if earlier else {},
    )
    launches: dict[int, list[Launch]] = {}

    def each(examine: Examine, numbers: list[int], start: int) -> Iterator[Examined]:
        """One order is examined here, unless one is known for this start. The others begin at its modes."""
        if not any(check.start == start for check in examiner.first.values()):
            k, *numbers = numbers
            examined, launches[k] = examiner.examined(examine, start, k)
            examiner.first = examiner.latest
            yield examined
        task = partial(examiner.examined, examine, start)
        for k, (examined, found) in zip(numbers, workers.prepare([(task, k) for k in numbers])):
            launches[k] = found
            yield examined

    length = max(_default_length(models, protocol), earlier.length if earlier else 0)
    orders, length = find_start(protocol, first_start(protocol, length), examiner.needs, examiner.fault, each=each)
    candidates = [model.candidate for model in models.values()]
    return Start(
        length=length,
        orders=orders,
        launches={name: [launches[k][i] for k in range(len(orders))] for i, name in enumerate(models)},
        checks=examiner.first,
        n_scored=protocol.timeline.n_steps - length,
        is_sorted=protocol.as_held and not protocol.series and any(c.is_sorted_by_predictor for c in candidates),
    )


def _default_length(models: Sequentials, protocol: Protocol) -> int:
    """The steps that a start has before any is found to be improper."""
    steps = protocol.timeline.n_steps
    purpose = protocol.request.purpose
    candidates = [model.candidate for model in models.values()]
    if purpose == "formula":
        length = default_start(max(model.model.size_as_written for model in models.values()), steps)
    elif purpose == "training" and all(candidate.size < candidate.n_values for candidate in candidates):
        # A minimal training sample has as many steps as hold one value for each parameter.
        length = max(ceil(candidate.size * steps / candidate.n_values) for candidate in candidates)
        length = min(length + max(candidate.initial_rows for candidate in candidates), steps - 1)
    else:
        sampled = max(model.model.graph.vector.size for model in models.values())
        length = default_start(sampled, steps, SPARE_STEPS["comparison"])
    # The first values of a series have no predictive density.
    return max(length, *(initial_rows(o) for candidate in candidates for o in candidate.written.observed))
