"""Choose the first steps of a prequential score, so that every posterior is proper before anything is predicted.

The score predicts the data one *step* (a row, or a group of rows) at a time, in each of several *orders*. Under
improper priors the first steps cannot be predicted, so they are only conditioned on. They are the *start*, and the
variable `start` is their number, which all the orders share.

A long enough start may still hold the wrong rows. With a mean for each of eight groups, it needs a row from each. So
`find_start` moves such rows to the front, and lengthens the start if they crowd it. It knows nothing of the models: the
caller passes two functions that say which steps are needed, and whether a start is proper.

A start normally holds some *spare* steps beyond those that it needs, since the first terms after those are
heavy-tailed. `SPARE_STEPS` gives their number for each purpose, where "formula" is the plain score of one model. The
`Protocol` holds the orders, the user's `request`, and the `timeline`, which says which rows make up each step.
"""

from collections.abc import Callable, Collection, Iterable

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.protocol.protocol import SPARE_STEPS, Protocol

MAX_REORDERINGS = 40  # Moving some steps can reveal that others are needed, and this bounds the rounds of that.
LONGEST_FALLBACK = 30  # This caps the default start of a model that has too many parameters for the usual rule.

# From (index of an order, that order, start) to the positions in the order of the steps that the start must hold.
type Needs = Callable[[int, np.ndarray, int], Collection[int]]
# From the same arguments to None if the start is proper. Otherwise, to the number of steps that would do (0 if that is
# unknown), and the error to raise if the start cannot grow.
type Fault = Callable[[int, np.ndarray, int], tuple[int, ScoreError] | None]
# An order, perhaps rearranged, and a start that is proper in it.
type Examined = tuple[np.ndarray, int]
# From (index of an order, start to try) to that pair.
type Examine = Callable[[int, int], Examined]
# This applies an `Examine` to a list of indices with one start, in turn or in parallel.
type Each = Callable[[Examine, list[int], int], Iterable[Examined]]


def default_start(parameters: int, steps: int, spare: int = SPARE_STEPS["formula"]) -> int:
    """The default length of the start, if the largest model has this many parameters and the data this many steps.

    It is normally one step for each parameter, plus `spare`. If the parameters would take half of the steps or more, it
    is a quarter of the steps, up to LONGEST_FALLBACK.
    """
    if 2 * parameters < steps:
        return start_after(parameters, steps, spare)
    return min(steps // 4, LONGEST_FALLBACK)


def start_after(needed: int, steps: int, spare: int = SPARE_STEPS["formula"]) -> int:
    """A start of the `needed` steps and `spare` more, but with no more than half of the other steps as spares."""
    return min(needed + spare, (steps + needed) // 2)


def first_start(protocol: Protocol, default: int) -> int:
    """The length of start to try first: the user's, or else `default`. It must leave a step to score."""
    start = default if protocol.request.start is None else protocol.request.start
    steps = protocol.timeline.n_steps
    if start >= steps:
        raise ScoreError(f"start={start} leaves none of the {steps} steps to score. Use a smaller start.")
    return int(start)


def one_by_one(examine: Examine, numbers: list[int], start: int) -> Iterable[Examined]:
    """Examine the orders with these indices in turn, and only as far as the caller reads the results."""
    return (examine(k, start) for k in numbers)


def find_start(
    protocol: Protocol,
    start: int,
    needs: Needs,
    fault: Fault,
    suspects: Iterable[int] | None = None,
    each: Each = one_by_one,
) -> tuple[np.ndarray, int]:
    """The orders, with the steps that a proper posterior needs moved to the front, and a start that holds them.

    `start` is the length to try first. `suspects` lists the indices of the orders to examine, which by default are all.
    """
    timeline = protocol.timeline
    orders = protocol.orders.copy()
    spare = protocol.request.spare_steps

    def grown(start: int, n_needed: int) -> int:
        """A longer start if the needed steps would nearly fill this one. A start that the user chose never grows."""
        # The start is crowded if it has fewer spare steps than a third of the usual number, rounded down.
        is_crowded = n_needed > start - spare // 3
        if protocol.request.start is None and is_crowded and n_needed < timeline.n_steps:
            return max(start, start_after(n_needed, timeline.n_steps, spare))
        return start

    def moved_forward(k: int, order: np.ndarray, start: int) -> tuple[np.ndarray, int]:
        """Order k with the steps that it needs at the front, as far as they fit, and the start that holds them."""
        n_moved = 0
        for _ in range(MAX_REORDERINGS):
            # The steps that earlier rounds moved stay at the front. In a panel, a row takes its unit's past along.
            needed = protocol.moved_together(order, {*range(n_moved), *needs(k, order, start)})
            are_in_start = max(needed, default=-1) < start
            if are_in_start or len(needed) > grown(start, len(needed)):
                break
            order = timeline.arranged(order, first=needed)
            n_moved = len(needed)
            start = grown(start, n_moved)
        return order, start

    def made_proper(k: int, start: int) -> Examined:
        """Order k and a start that is proper in it, found by moving steps and lengthening the start in turn."""
        order = orders[k]
        while True:
            if protocol.may_move_rows:
                order, start = moved_forward(k, order, start)
            found = fault(k, order, start)
            if found is None:
                return order, start
            n_needed, error = found
            longer = grown(start, n_needed)
            if longer == start:
                raise error
            start = longer

    to_examine = list(range(len(orders)) if suspects is None else suspects)
    pending = to_examine.copy()
    while pending:
        batch = pending
        pending = []
        for k, (order, own_start) in zip(batch, each(made_proper, batch, start)):
            orders[k] = order
            if own_start > start:
                # All the orders share one start, so the others are examined again with the longer one.
                start = own_start
                pending = [other for other in to_examine if other != k]
                break
    return orders, start
