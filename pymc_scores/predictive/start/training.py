"""Choose the first rows, on which all the compared models are trained before any is scored.

A prequential score takes the rows in one or more orders, in steps of one row or one group, and predicts each step from
those before it. Under an improper prior the first steps have no prediction. So they are only conditioned on, and are
called the start. All the models and orders share one length of start.

`proper_start` begins with a default length. Where a posterior is still improper, it moves the rows that are needed to
the front of the order, or lengthens the start. The `Protocol` holds the steps and orders that the models share.

Its request has one of three purposes. A "formula" is the plain score of one model, and a "comparison" ranks several.
For "training", each order's start is a training sample, which makes the priors proper for a Bayes factor. Each model
has a `Candidate`, which holds it as it was read, with its numbers of parameters (`size`) and of data (`n_values`).
"""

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
    """A start that leaves every model's posterior proper, in each of several orders of the rows."""

    length: int  # in steps
    orders: np.ndarray  # (orders, rows), with the rows that the start needs moved to the front
    launches: dict[Hashable, list[Launch]]  # for each model and order, where the posterior given the start lies
    checks: dict[Hashable, ProprietyCheck]  # each model's tests of that posterior, in one of the orders
    n_scored: int  # the number of steps after the start
    is_sorted: bool  # whether the rows come in the user's own order, and that is sorted by a predictor

    def cautions(self, models: int) -> list[str]:
        """The warnings about comparing this number of models on the steps that are left."""
        return before_scoring(models, self.n_scored, self.is_sorted)

    def joined(self, more: Self) -> Self:
        """This start with the further orders of another that has the same length."""
        launches = {name: own + more.launches[name] for name, own in self.launches.items()}
        return replace(self, orders=np.vstack([self.orders, more.orders]), launches=launches)


def require_spare_rows(candidates: Candidates) -> None:
    """Raise `NoStart` if a model has as many parameters as observed values, as that of a saturated table does.

    The count is checked directly, since a proper prior would hide from the tests of propriety that every row is needed.
    """
    for name, candidate in candidates.items():
        if candidate.size >= candidate.n_values:
            raise NoStart(f"Model '{name}': It has a parameter for each row, so a start would take them all.")


def proper_start(models: Sequentials, protocol: Protocol, workers: Workers, earlier: Start | None = None) -> Start:
    """A start that leaves all the models proper in each of the protocol's orders.

    `earlier` is a start that was found for other orders of the same rows. The new one is no shorter.
    """
    # The examiner tests the posteriors. Its `needs` gives the steps that must be moved into the start, and its `fault`
    # says why a posterior is still improper. `latest` holds its checks of the last order that it saw, and `first` those
    # of one proper order, from whose modes the other searches begin.
    examiner = Examiner(
        {name: model.posteriors for name, model in models.items()},
        is_minimal=protocol.request.purpose == "training",
        first=earlier.checks if earlier else {},
    )
    launches: dict[int, list[Launch]] = {}  # For each order's number, this says where each model's posterior lies.

    def examine_orders(examine: Examine, numbers: list[int], start: int) -> Iterator[Examined]:
        """Make the orders with these numbers proper, in parallel where possible, and record their launches.

        `find_start` calls this. Its `examine` takes an order's number and a length of start, and returns the order as
        rearranged, with a length that is proper in it.
        """
        if not any(check.start == start for check in examiner.first.values()):
            # One order is examined on its own first, so that the searches in the others can begin at its modes.
            k, *numbers = numbers
            examined, launches[k] = examiner.examined(examine, start, k)
            examiner.first = examiner.latest
            yield examined
        task = partial(examiner.examined, examine, start)
        for k, (examined, found) in zip(numbers, workers.prepare([(task, k) for k in numbers])):
            launches[k] = found
            yield examined

    default_length = max(_default_length(models, protocol), earlier.length if earlier else 0)
    first_length = first_start(protocol, default_length)  # A start= from the user takes the place of the default.
    orders, length = find_start(protocol, first_length, examiner.needs, examiner.fault, each=examine_orders)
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
    """The number of steps in the start before any test of propriety, which depends on what the score is for.

    `default_start` normally gives one step for each parameter, and some spare steps that skip the first, heavy-tailed
    terms of the score. `SPARE_STEPS` has their number for each purpose, and the default is that of a "formula".
    """
    steps = protocol.timeline.n_steps
    purpose = protocol.request.purpose
    candidates = [model.candidate for model in models.values()]
    if purpose == "formula":
        # A plain score counts the parameters as the user wrote them.
        length = default_start(max(model.model.size_as_written for model in models.values()), steps)
    elif purpose == "training" and all(candidate.size < candidate.n_values for candidate in candidates):
        # The minimal training sample of a Bayes factor has as many steps as hold one value for each parameter.
        length = max(ceil(candidate.size * steps / candidate.n_values) for candidate in candidates)
        # A series adds its `initial_rows`, which depend on the prior of its initial state.
        length = min(length + max(candidate.initial_rows for candidate in candidates), steps - 1)
    else:
        # A comparison counts only the parameters that are left once latent variables are integrated out.
        sampled = max(model.model.graph.vector.size for model in models.values())
        length = default_start(sampled, steps, SPARE_STEPS["comparison"])
    # The first values of a series have no predictive density.
    return max(length, *(initial_rows(o) for candidate in candidates for o in candidate.written.observed))
