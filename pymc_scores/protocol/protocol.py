"""The protocol: the terms on which all the models meet, settled before any of them is rewritten."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from pymc_scores.errors import ScoreError
from pymc_scores.protocol.precedence import Precedence
from pymc_scores.protocol.timeline import Timeline
from pymc_scores.protocol.weights import Weights, is_auto, weights_by_row
from pymc_scores.validation import whole_number

ORDERS = 32
FIRST_ORDERS = 8  # `select` takes the orders this many at a time, and stops once they settle the scores
LONG_RUN = 2000  # steps, beyond which there are half as many orders, since a long run has few particles to share
ONE_ORDER = (
    "One random order cannot show how much another would change the result, so mcse is NaN. Use shuffles=8 or more."
)


# A formula is the paper's sum for one model. A comparison decides among several. Training samples give a Bayes factor.
type Purpose = Literal["formula", "comparison", "training"]

# The steps in a start beyond those that the parameters need. The first terms after the posterior becomes proper are
# heavy-tailed, so a formula skips them. In a comparison, weights and many orders tame those terms, and a shorter start
# charges better for a model's size. A training sample is minimal by definition.
SPARE_STEPS: dict[Purpose, int] = {"formula": 10, "comparison": 4, "training": 0}


@dataclass(frozen=True, eq=False)
class Request:
    """The arguments that bear on the protocol. See `prequential_score` and `select`."""

    rule: Any = "auto"  # a name or a Rule
    weights: Weights = None
    start: int | None = None
    order: ArrayLike | None = None
    shuffles: int | str = 0
    purpose: Purpose = "formula"
    is_second_opinion: bool = False  # whether the scores stand beside Bayes factors, with a check of each model's fit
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
        return self.purpose != "formula" and isinstance(self.shuffles, str) and self.shuffles == "auto"

    @property
    def spare_steps(self) -> int:
        return SPARE_STEPS[self.purpose]


@dataclass(frozen=True)
class Series:
    """Why the order of the rows is part of a model."""

    reason: str
    is_binding: bool = False  # whether no other order has a likelihood
    is_filtered: bool = False  # whether a filter takes the rows, if they come singly and as they are held
    precedence: Precedence | None = None  # if time does not simply run down the rows

    @classmethod
    def of_lags(cls, precedence: Precedence, reason: str) -> Self:
        return cls(reason, is_binding=not precedence.is_panel, precedence=precedence)

    @property
    def is_panel(self) -> bool:
        return self.precedence is not None and self.precedence.is_panel

    @property
    def why_log_rule(self) -> str:
        """A clause for the report."""
        if self.is_panel:
            return ", since a predictor holds earlier responses"
        return ", since a series has one order only, in which a local rule decides less well"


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
        count, why_order = _number_of_orders(request, timeline, series)
        orders = _orders(request, timeline, series, count, rng)
        is_reordered = bool(count or (orders != timeline.arranged(timeline.natural)).any())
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
    def kind_of_weights(self) -> Literal["auto", "given", "none"]:
        if self.weights is None:
            return "none"
        return "auto" if is_auto(self.weights) else "given"

    @property
    def may_stop_early(self) -> bool:
        return self.request.chooses_orders and self.request.order is None and len(self.orders) > FIRST_ORDERS

    @property
    def in_time_order(self) -> bool:
        return self.series is not None and (self.series.is_binding or (self.series.is_filtered and self.in_row_order))

    @property
    def is_one_series(self) -> bool:
        """Whether neighbouring steps are neighbours in time, so that their terms may be correlated."""
        return self.series is not None and not self.shuffled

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
        """Whether the orders share the particles of the usual chains, so that each has one small chain."""
        return self.request.purpose != "formula" and len(self.orders) > 1

    @property
    def errors(self) -> Literal["own", "orders"]:
        """Where the Monte Carlo error comes from. See `Terms`."""
        return "orders" if self.request.purpose != "formula" and self.shuffled else "own"

    @property
    def cautions(self) -> list[str]:
        """A warning if the choice of orders is part of the error, and cannot be judged."""
        return [ONE_ORDER] if self.errors == "orders" and len(self.orders) == 1 else []


def _number_of_orders(request: Request, timeline: Timeline, series: Series | None) -> tuple[int, str]:
    """How many are drawn at random, and a clause that says why."""
    if not request.chooses_orders:
        return int(request.shuffles), "as asked"
    if request.order is not None:
        return 0, "as asked"
    count = ORDERS if timeline.n_steps <= LONG_RUN else ORDERS // 2
    if series is None:
        return count, "drawn at random, since no model depends on the order of the steps"
    if series.is_panel and not timeline.grouped:
        return count, f"each with the units interleaved at random and their rows in time order, since {series.reason}"
    is_as_held = series.precedence is None or series.precedence.allows(timeline.natural)
    return 0, f"that of {'the rows' if is_as_held else 'time'}, since {series.reason}"


def _orders(
    request: Request, timeline: Timeline, series: Series | None, count: int, rng: np.random.Generator
) -> np.ndarray:
    precedence = series.precedence if series else None
    usual = timeline.natural
    if precedence and not precedence.allows(usual):
        usual = precedence.in_time(usual)
    if request.order is not None:
        orders = timeline.given(request.order)
    elif count and precedence and not timeline.grouped:
        orders = np.array([precedence.in_time(timeline.shuffled(rng)) for _ in range(count)])
    elif count:
        orders = np.array([timeline.shuffled(rng) for _ in range(count)])
    else:
        return timeline.arranged(usual)[None]

    if series and series.is_binding:
        is_allowed = not count and (orders == usual).all()
    else:
        # Where whole units are the steps, the user knows them better than the lags show.
        is_allowed = precedence is None or timeline.grouped or all(map(precedence.allows, orders))
    if series and not is_allowed:
        raise ScoreError(
            f"The rows cannot be reordered, since {series.reason}: each is predicted from those before it. Leave "
            "out order= and shuffles=."
        )
    return orders
