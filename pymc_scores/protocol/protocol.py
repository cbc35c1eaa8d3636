"""The protocol: the terms on which all the models meet, settled before any of them is rewritten."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from pymc_scores.errors import ScoreError
from pymc_scores.protocol.timeline import Timeline
from pymc_scores.protocol.weights import Weights, is_auto, weights_by_row
from pymc_scores.validation import whole_number

ORDERS, FIRST_ORDERS = 32, 8
LOG_FOR_SERIES = ", since a series has one order only, in which a local rule decides less well"
ONE_ORDER = (
    "One random order cannot show how much another would change the result, so mcse is NaN. Use shuffles=8 or more."
)


@dataclass(frozen=True)
class Defaults:
    """Where the public functions differ."""

    spare: int  # steps in the start beyond the largest model's parameters
    spare_if_grown: int  # the same, beyond the steps that identify the parameters, where those are more
    counts: str  # which of those count: all as "written", those that are "sampled", or "parameters" and no latent
    pools_orders: bool  # whether the orders share the particles of the usual chains, and their spread is the mcse
    checks_fit: bool = False


SCORING = Defaults(10, 10, "written", False)  # the first terms after the posterior becomes proper are heavy-tailed
SELECTION = Defaults(
    4, 4, "sampled", True, True
)  # weights and many orders tame them, and a short start charges size better
TRAINING = Defaults(0, 0, "parameters", True)  # the minimal training samples of a Bayes factor
CLOSED_FORM = Defaults(4, 0, "parameters", True)


@dataclass(frozen=True, eq=False)
class Request:
    """The arguments that bear on the protocol. See `prequential_score` and `select`."""

    rule: Any = "auto"  # a name or a Rule
    weights: Weights = None
    start: int | None = None
    order: ArrayLike | None = None
    shuffles: int | str = 0
    defaults: Defaults = SCORING
    standardises: bool = False  # whether a rule that no weight frees of units takes the response in units of its spread
    why_rule: str = ""  # a clause for the report, if the rule was chosen for the user

    def __post_init__(self) -> None:
        is_auto(self.weights)
        if self.start is not None:
            whole_number(self.start, "start", 0)
        if not self.chooses_orders and whole_number(self.shuffles, "shuffles", 0) and self.order is not None:
            raise ScoreError("order= fixes the order and shuffles= draws it at random. Give only one of them.")

    @property
    def chooses_orders(self) -> bool:
        return self.defaults.pools_orders and isinstance(self.shuffles, str) and self.shuffles == "auto"


@dataclass(frozen=True)
class Series:
    """Why the order of the rows is part of a model."""

    reason: str
    is_binding: bool = False  # whether no other order has a likelihood
    is_filtered: bool = False  # whether a filter takes the rows, if they come singly and as they are held


@dataclass(frozen=True, eq=False)
class Protocol:
    request: Request
    timeline: Timeline
    weights: Weights  # an array has one for each row
    orders: np.ndarray  # before any rows are moved into the start
    why_order: str  # a clause for the report
    series: Series | None
    shuffled: bool
    in_row_order: bool  # whether the rows come singly and as they are held, so that a filter can take a latent series
    held_back: int = 0  # further orders that the protocol has, and that are not among these

    @classmethod
    def settle(cls, request: Request, timeline: Timeline, series: Series | None, rng: np.random.Generator) -> Self:
        count, why_order = 0 if request.chooses_orders else int(request.shuffles), "as asked"
        if request.chooses_orders and request.order is None and series:
            why_order = f"that of the rows, since {series.reason}"
        elif request.chooses_orders and request.order is None:
            count = ORDERS if timeline.n_steps <= 2000 else ORDERS // 2  # a long run has few particles to share
            why_order = "drawn at random, since no model depends on the order of the steps"
        if request.order is not None:
            orders = timeline.given(request.order)
        else:
            orders = np.array([timeline.shuffled(rng) for _ in range(count)] or [timeline.arranged(timeline.natural)])
        is_reordered = bool(count or (request.order is not None and (orders != timeline.natural).any()))
        if is_reordered and series and series.is_binding:
            raise ScoreError(
                f"The rows cannot be reordered, since {series.reason}: each is predicted from those before it. Leave "
                "out order= and shuffles=."
            )
        weights = request.weights
        weights = weights if weights is None or is_auto(weights) else weights_by_row(weights, timeline)
        shuffled = bool(count) or np.ndim(request.order) == 2  # type: ignore[arg-type]
        return cls(
            request, timeline, weights, orders, why_order, series, shuffled, not (is_reordered or timeline.grouped)
        )

    def part(self, first: int, stop: int) -> Self:
        """With some of the orders, since the first few may settle the ranking."""
        return replace(self, orders=self.orders[first:stop], held_back=len(self.orders) - len(self.orders[first:stop]))

    @property
    def may_stop_early(self) -> bool:
        return self.request.chooses_orders and self.request.order is None and len(self.orders) > FIRST_ORDERS

    @property
    def in_time_order(self) -> bool:
        return self.series is not None and (self.series.is_binding or (self.series.is_filtered and self.in_row_order))

    @property
    def as_held(self) -> bool:
        """Whether the order is the rows' own, and nothing says that it is meant."""
        return not (self.shuffled or self.in_time_order) and self.request.order is None

    @property
    def may_move_rows(self) -> bool:
        """Whether the rows that the start needs may be brought to the front."""
        request = self.request
        return not self.in_time_order and request.order is None and (request.start is None or self.shuffled)

    @property
    def pools_orders(self) -> bool:
        return self.request.defaults.pools_orders and len(self.orders) > 1

    @property
    def errors(self) -> Literal["own", "orders"]:
        """Where the Monte Carlo error comes from. See `Terms`."""
        return "orders" if self.pools_orders or (self.request.defaults.pools_orders and self.shuffled) else "own"

    @property
    def cautions(self) -> list[str]:
        """A warning if the choice of orders is part of the error, and cannot be judged."""
        return [ONE_ORDER] * (self.errors == "orders" and len(self.orders) == 1)
