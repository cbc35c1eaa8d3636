"""Decide in which orders the data are predicted, once for all the models of a comparison.

A prequential score predicts the data one *step* (a row, or a group of rows) at a time from the steps before it, and
adds up the losses, or *terms*. The first steps, the *start*, are only conditioned on. The sum depends on the *order* of
the steps, so a comparison averages it over many random orders, unless the rows are a time series and have only one.

Scores can be compared only if all the models get the same steps, orders and weights. Those shared settings are the
*protocol*. `Protocol.settle` makes it from the user's arguments (a `Request`), and from what is known of any time
order in the data (a `Series`).
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from pymc_scores.errors import ScoreError
from pymc_scores.protocol.precedence import Precedence
from pymc_scores.protocol.timeline import Timeline
from pymc_scores.protocol.weights import Weights, is_auto, weights_by_row
from pymc_scores.validation import whole_number

ORDERS = 32  # A comparison draws this many random orders by default.
FIRST_ORDERS = 8  # `select` runs the orders this many at a time, and stops once the gaps in score are clear.
# The orders share the sampler's particles, of which it keeps fewer as the steps go on. So past this many steps there
# are half as many orders.
LONG_RUN = 2000
ONE_ORDER = (
    "One random order cannot show how much another would change the result, so mcse is NaN. Use shuffles=8 or more."
)


# What the score is for. A "formula" is one model's plain sum, as `prequential_score` gives it. A "comparison" ranks
# several models. For "training", each order's start is a training sample: the rows that make the priors proper for an
# intrinsic Bayes factor.
type Purpose = Literal["formula", "comparison", "training"]

# A start has this many steps beyond those that make the posterior proper. The first terms after that point are
# heavy-tailed, so a formula skips them. In a comparison, weights and many orders tame those terms, and a shorter start
# penalises needless parameters better. A training sample is minimal by definition.
SPARE_STEPS: dict[Purpose, int] = {"formula": 10, "comparison": 4, "training": 0}


@dataclass(frozen=True, eq=False)
class Request:
    """What the caller asks of a prequential score.

    Attributes
    ----------
    rule, weights, start, order, shuffles
        The user's arguments: the scoring rule or its name, the steps' weights, the length of the start, an order of
        the rows, and the number of random orders or "auto".
    purpose : "formula", "comparison" or "training"
        What the score is for, as `Purpose` explains.
    is_second_opinion : bool
        Whether the scores are reported beside Bayes factors, in which case each model's fit is also tested.
    standardises : bool
        Whether the response is divided by its standard deviation for the log cosh rule, whose dependence on the
        units of the data no weight can remove.
    why_rule : str
        A clause for the printed plan, if the rule was chosen for the user.
    """

    rule: Any = "auto"
    weights: Weights = None
    start: int | None = None
    order: ArrayLike | None = None
    shuffles: int | str = 0
    purpose: Purpose = "formula"
    is_second_opinion: bool = False
    standardises: bool = False
    why_rule: str = ""

    def __post_init__(self) -> None:
        is_auto(self.weights)  # This refuses any string but "auto".
        if self.start is not None:
            whole_number(self.start, "start", least=0)
        if self.chooses_orders:
            return
        shuffles = whole_number(self.shuffles, "shuffles", least=0)
        if shuffles > 0 and self.order is not None:
            raise ScoreError("order= fixes the order and shuffles= draws it at random. Give only one of them.")

    @property
    def chooses_orders(self) -> bool:
        """Whether the number of random orders is left to the package."""
        return self.purpose != "formula" and isinstance(self.shuffles, str) and self.shuffles == "auto"

    @property
    def spare_steps(self) -> int:
        return SPARE_STEPS[self.purpose]


@dataclass(frozen=True)
class Series:
    """The finding that a model depends on the order of the rows, as a time series does.

    Attributes
    ----------
    reason : str
        A clause for messages, such as "'y' is a time series".
    is_binding : bool
        Whether the rows can be predicted in one order only.
    is_filtered : bool
        Whether the model has a latent series that a filter, such as Kalman's, can integrate out. That needs the rows
        one at a time, in their own order.
    precedence : Precedence, optional
        Which row must follow which, if the series was found from lagged responses among the predictors.
    """

    reason: str
    is_binding: bool = False
    is_filtered: bool = False
    precedence: Precedence | None = None

    @classmethod
    def of_lags(cls, precedence: Precedence, reason: str) -> Self:
        """The series of a regression whose predictors hold lagged responses."""
        return cls(reason, is_binding=not precedence.is_panel, precedence=precedence)

    @property
    def is_panel(self) -> bool:
        """Whether there are several units, such as subjects, whose own series can be interleaved in many orders."""
        return self.precedence is not None and self.precedence.is_panel

    @property
    def why_log_rule(self) -> str:
        """A clause for the printed plan, on why these data get the log rule and not a local one such as Hyvärinen's."""
        if self.is_panel:
            return ", since a predictor holds earlier responses"
        return ", since a series has one order only, in which a local rule decides less well"


@dataclass(frozen=True, eq=False)
class Protocol:
    """The steps, orders and weights that all the models of a comparison share.

    Attributes
    ----------
    request : Request
    timeline : Timeline
        Which rows make each step. It is `grouped` if the user gave groups. Its `natural` order is the rows' own, and
        `arranged` brings the rows of each group together in an order.
    weights : "auto", None, or an array with one for each row
    orders : array of shape (orders, rows)
        Permutations of the row indices. Rows that the start needs may later be moved to the front of each.
    why_order : str
        A clause for the printed plan, on how the orders were chosen.
    series : Series or None
        None if no model depends on the order of the rows.
    shuffled : bool
        Whether the orders were drawn at random, or given by the user as a matrix.
    in_row_order : bool
        Whether the rows come one at a time in their own order, as a filter for a latent series needs them.
    held_back : int
        How many of the orders that were drawn have been left out of `orders` by `part`.
    """

    request: Request
    timeline: Timeline
    weights: Weights
    orders: np.ndarray
    why_order: str
    series: Series | None
    shuffled: bool
    in_row_order: bool
    held_back: int = 0

    @classmethod
    def settle(cls, request: Request, timeline: Timeline, series: Series | None, rng: np.random.Generator) -> Self:
        """The protocol that meets the request, with any random orders drawn from `rng`."""
        n_random, why_order = _number_of_orders(request, timeline, series)
        orders = _orders(request, timeline, series, n_random, rng)
        is_reordered = n_random > 0 or (orders != timeline.arranged(timeline.natural)).any()
        weights = request.weights
        if weights is not None and not is_auto(weights):
            weights = weights_by_row(weights, timeline)
        is_matrix_given = np.ndim(request.order) == 2  # type: ignore[arg-type]
        return cls(
            request=request,
            timeline=timeline,
            weights=weights,
            orders=orders,
            why_order=why_order,
            series=series,
            shuffled=n_random > 0 or is_matrix_given,
            in_row_order=not (is_reordered or timeline.grouped),
        )

    def part(self, first: int, stop: int) -> Self:
        """The same protocol with only ``orders[first:stop]``, so that the orders can be run a few at a time."""
        kept = self.orders[first:stop]
        return replace(self, orders=kept, held_back=len(self.orders) - len(kept))

    def moved_together(self, order: np.ndarray, positions: Collection[int]) -> list[int]:
        """The positions in `order` that must go to its front if these do. A panel's row takes its unit's past along."""
        if self.series is None or self.series.precedence is None or self.timeline.grouped:
            return sorted(positions)
        rows = self.series.precedence.with_earlier_rows(order[list(positions)])
        return np.flatnonzero(np.isin(order, rows)).tolist()

    @property
    def kind_of_weights(self) -> Literal["auto", "given", "none"]:
        if self.weights is None:
            return "none"
        return "auto" if is_auto(self.weights) else "given"

    @property
    def may_stop_early(self) -> bool:
        """Whether the later orders may be skipped, which is so only if the user did not choose them or their number."""
        return self.request.chooses_orders and self.request.order is None and len(self.orders) > FIRST_ORDERS

    @property
    def in_time_order(self) -> bool:
        """Whether the models need the rows in the order of time, so that no row may be moved."""
        if self.series is None:
            return False
        return self.series.is_binding or (self.series.is_filtered and self.in_row_order)

    @property
    def is_one_series(self) -> bool:
        """Whether neighbouring steps are neighbours in time, so that their terms may be correlated."""
        return self.series is not None and not self.shuffled

    @property
    def as_held(self) -> bool:
        """Whether the rows keep their own order only by default, and not because the user or a model asks for it."""
        return not (self.shuffled or self.in_time_order) and self.request.order is None

    @property
    def may_move_rows(self) -> bool:
        """Whether rows may be moved into the start, if the posterior would be improper without them."""
        request = self.request
        return not self.in_time_order and request.order is None and (request.start is None or self.shuffled)

    @property
    def pools_orders(self) -> bool:
        """Whether the sampler divides its particles among the orders, and runs one small chain for each."""
        return self.request.purpose != "formula" and len(self.orders) > 1

    @property
    def errors(self) -> Literal["own", "orders"]:
        """Whether the Monte Carlo error is read from the spread between the orders, or between a model's own chains."""
        return "orders" if self.request.purpose != "formula" and self.shuffled else "own"

    @property
    def cautions(self) -> list[str]:
        """A warning if the Monte Carlo error should come from the spread between the orders, and there is only one."""
        return [ONE_ORDER] if self.errors == "orders" and len(self.orders) == 1 else []


def _number_of_orders(request: Request, timeline: Timeline, series: Series | None) -> tuple[int, str]:
    """How many orders to draw at random, which is 0 for a fixed order, and a clause that says why."""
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
    """The orders, of shape (orders, rows): the user's, or `count` random ones, or else the one default order.

    Raises a ScoreError if the user's choice would break up a time series.
    """
    precedence = series.precedence if series else None
    default = timeline.natural
    # `in_time` sorts an order by time, so that each row comes after those whose responses it has among its predictors.
    if precedence and not precedence.allows(default):
        default = precedence.in_time(default)
    if request.order is not None:
        orders = timeline.given(request.order)
    elif count == 0:
        return timeline.arranged(default)[None]
    elif precedence and not timeline.grouped:
        orders = np.array([precedence.in_time(timeline.shuffled(rng)) for _ in range(count)])
    else:
        orders = np.array([timeline.shuffled(rng) for _ in range(count)])

    if series is None:
        return orders
    if series.is_binding:
        is_allowed = count == 0 and (orders == default).all()
    else:
        # Groups that the user gave are trusted over the units that were inferred from the lags.
        is_allowed = precedence is None or timeline.grouped or all(map(precedence.allows, orders))
    if not is_allowed:
        raise ScoreError(
            f"The rows cannot be reordered, since {series.reason}: each is predicted from those before it. Leave "
            "out order= and shuffles=."
        )
    return orders
