"""How many steps make the start, and which: the same search serves sampled models and closed forms."""

from collections.abc import Callable, Collection, Iterable

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.protocol.protocol import SPARE_STEPS, Protocol

MAX_REORDERINGS = 40

# Each takes the number of an order, the order as it now stands, and a start.
type Needs = Callable[[int, np.ndarray, int], Collection[int]]  # the steps that the start must hold
type Fault = Callable[[int, np.ndarray, int], tuple[int, ScoreError] | None]  # a length that would do (or 0), and why
type Examined = tuple[np.ndarray, int]  # an order, and a start that is proper in it
type Examine = Callable[[int, int], Examined]  # from the number of an order and a start
type Each = Callable[[Examine, list[int], int], Iterable[Examined]]  # examines several orders from one start


def default_start(parameters: int, steps: int, spare: int = SPARE_STEPS["formula"]) -> int:
    """The start for a largest model with this many free scalars."""
    return start_after(parameters, steps, spare) if 2 * parameters < steps else min(steps // 4, 30)


def start_after(needed: int, steps: int, spare: int = SPARE_STEPS["formula"]) -> int:
    return min(needed + spare, (steps + needed) // 2)


def first_start(protocol: Protocol, default: int) -> int:
    start = default if protocol.request.start is None else protocol.request.start
    steps = protocol.timeline.n_steps
    if start >= steps:
        raise ScoreError(f"start={start} leaves none of the {steps} steps to score. Use a smaller start.")
    return int(start)


def one_by_one(examine: Examine, numbers: list[int], start: int) -> Iterable[Examined]:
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

    Only the orders among the `suspects` are examined; by default all. `each` may examine several at once.
    """
    timeline = protocol.timeline
    orders = protocol.orders.copy()
    spare = protocol.request.spare_steps

    def grown(start: int, needed: int) -> int:
        """A longer start if this many steps would nearly fill it, provided that leaves something to score."""
        is_crowded = protocol.request.start is None and start - spare // 3 < needed < timeline.n_steps
        return max(start, start_after(needed, timeline.n_steps, spare)) if is_crowded else start

    def made_proper(k: int, start: int, order: np.ndarray | None = None) -> Examined:
        order = orders[k] if order is None else order
        moved = 0
        for _ in range(MAX_REORDERINGS if protocol.may_move_rows else 0):
            needed = sorted({*range(moved), *needs(k, order, start)})
            if max(needed, default=-1) < start or len(needed) > grown(start, len(needed)):
                break
            order = timeline.arranged(order, needed)
            moved = len(needed)
            start = grown(start, len(needed))
        found = fault(k, order, start)
        if found is None:
            return order, start
        if grown(start, found[0]) == start:
            raise found[1]
        return made_proper(k, grown(start, found[0]), order)

    examined = list(range(len(orders)) if suspects is None else suspects)
    pending = examined.copy()
    while pending:
        batch = pending
        pending = []
        for k, (order, needed) in zip(batch, each(made_proper, batch, start)):
            orders[k] = order
            if needed > start:  # all the orders share one start
                start = needed
                pending = [other for other in examined if other != k]
                break
    return orders, start
