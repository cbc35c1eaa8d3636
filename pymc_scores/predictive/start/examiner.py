"""Run the tests of propriety on every model, and turn what they find into rows to move or into an error message.

A prequential score takes the rows in some order, in steps of one row or one group. The first steps, called the start,
are conditioned on and not scored, and they must leave every model's posterior proper. The search for a start
(`protocol.start.find_start`) knows nothing of models. It asks two questions about each order, which `Examiner` answers:
which steps must be moved into the start (`needs`), and whether a posterior is still improper afterwards (`fault`).

A `ProprietyCheck` holds the tests of one model under one order and start. Each test looks for one fault:

- `by_count`: there are more parameters with flat priors than observed values.
- `by_rank`: no row bears on some direction. `rank` is its result for all but the latents that their prior holds.
- `by_search`: the density does not fall along some ray from the mode. `search` is its result under the model's priors.
- `replicate`: tied rows within a group let the noise go to zero.
- `by_profile` and `by_funnel`: the density falls along a scale, but the other parameters widen just as fast.

The masks `flat` and `wide` mark the coordinates whose prior is flat, or is proper but so wide that the start should
treat it as flat. Given a mask, `by_rank` tests only those coordinates, and `by_search` takes their priors as flat.

A test returns a `Finding`, which names the `improper` coordinates and any that move with them (`involved`). It lists
the steps that are `needed` in the start (counted from 0), and is `hopeless` if even all the data would not make the
posterior proper.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from pymc_scores.errors import Improper, ScoreError, for_each, prefixed
from pymc_scores.predictive.chains.posterior import Posteriors
from pymc_scores.predictive.start.propriety import Finding, ProprietyCheck
from pymc_scores.protocol.start import Examine, Examined
from pymc_scores.results.text import listed
from pymc_scores.smc.funnel import Funnel
from pymc_scores.smc.laplace import Guess

# The advice for a posterior that stays improper given all the data, by the cause that the test names.
_REMEDIES = {
    "count": "There are more such parameters than data, as with more columns than rows. Use fewer, or proper priors.",
    "empty": "No row bears on it, as with an empty cell or an unused level. Drop it, or use a proper prior.",
    "aliased": "The data bear on a combination only, as with aliased columns. Drop one, or use proper priors.",
    "separation": "The likelihood has no peak, as under separation or in a cell of zeros. Use a proper prior.",
}


class NoStart(ScoreError):
    """A proper start would leave no step to score."""


@dataclass(frozen=True, eq=False)
class Launch:
    """Where one model's posterior lies after the start of one order. The sampler begins there."""

    guesses: list[Guess]  # the shape and log mass of each mode, the heaviest first
    # If the posterior is a funnel: coordinates in which it is nearly Normal, and its modes in them.
    straightened: tuple[Funnel, list[Guess]] | None


class Examiner:
    """Checks all the models under a given order and start. It holds no PyTensor graph, so it can go to another process.

    `is_minimal` says that the start should be as short as possible, as the training sample of a Bayes factor is.
    `first` holds each model's check of one order that is known to be proper, if there is one. The searches in other
    orders begin at its modes, which saves most of their time. `latest` holds the checks of the order last asked about.
    """

    def __init__(
        self, models: dict[Hashable, Posteriors], is_minimal: bool, first: dict[Hashable, ProprietyCheck]
    ) -> None:
        self.models = models
        self.is_minimal = is_minimal
        self.first = first
        self._latest_key: tuple = ()
        self.latest: dict[Hashable, ProprietyCheck] = {}

    def examined(self, examine: Examine, start: int, k: int) -> tuple[Examined, list[Launch]]:
        """Order number `k` and its start once both are made proper, and where each model's posterior then lies.

        `examine` does the reordering. It calls `needs` and `fault`, which leave their final checks in `latest`.
        """
        self._latest_key = ()
        order_and_start = examine(k, start)
        # A start with no steps to spare leaves the posterior of a scale and its coefficients in the shape of a funnel.
        launches = [
            Launch(check.search.guesses, check.straightened if self.is_minimal else None)
            for check in self.latest.values()
        ]
        return order_and_start, launches

    def _checks(self, order: np.ndarray, start: int) -> dict[Hashable, ProprietyCheck]:
        """Each model's check for this order and start. The latest are kept, since `needs` and `fault` share them."""

        def check(name: Hashable, model: Posteriors) -> ProprietyCheck:
            # If the support moves with a parameter, the mode of one order may be impossible in another.
            if name in self.first and self.first[name].start == start and not model.has_moving_support:
                return self.first[name].carried_to(model.in_order(order))
            return ProprietyCheck(model.in_order(order), start, model.names, model.is_discrete)

        key = (start, order.tobytes())
        if key != self._latest_key:
            self.latest = for_each(self.models, check)
            self._latest_key = key
        return self.latest

    def needs(self, k: int, order: np.ndarray, start: int) -> set[int]:
        """The steps of this order that some model needs in the start. The order's number `k` is not used."""
        checks = self._checks(order, start)
        # A replicate is a further row of some group, which tells the noise from the group effects. It is needed after
        # tied rows, and also under automatic weights, since its predictive has infinite information.
        replicates: list[int] = []
        for name, check in checks.items():
            if check.replicate.improper or self.models[name].is_weighted:
                replicates += check.replicate.needed
        if replicates:
            # Replicates are moved first and one at a time, since the same rows may identify other parameters too.
            return {max(replicates)}

        needed = {step for check in checks.values() for step in check.rank.needed}
        if max(needed, default=-1) >= start:
            return needed
        # The start bears on every direction that any row does, so what is left to find is a fault such as separation.
        for check in checks.values():
            search = check.by_search(check.wide) if check.wide.any() else check.search
            needed |= search.needed
        return needed

    def fault(self, k: int, order: np.ndarray, start: int) -> tuple[int, ScoreError] | None:
        """None if every posterior is proper. Otherwise a length of start, and the error to raise if it cannot grow.

        The length is the number of steps that would do, or 0 if no longer start is to be tried. `k` is not used.
        """
        for name, check in self._checks(order, start).items():
            finding, is_too_short = first_fault(check)
            if finding.improper:
                enough_steps = max(finding.needed, default=0) + 1
                length_to_try = enough_steps if is_too_short or self.is_minimal else 0
                return length_to_try, _error(name, finding, start, check.posterior.schedule.n_steps)
        return None


def first_fault(check: ProprietyCheck) -> tuple[Finding, bool]:
    """The first finding that the posterior is improper, and whether the cure is more steps and not particular ones.

    If all the tests pass, the finding's `improper` is empty.
    """
    search = check.search
    count = check.by_count()
    if count.improper:
        return count, True
    if check.replicate.improper:
        return check.replicate, False

    rank = check.by_rank(check.flat)
    if rank.improper and not search.improper:
        # Far from the data, rounding can hide a direction. So the test is repeated at the mode.
        rank = check.by_rank(check.flat, near=check.mode)
    if rank.improper:
        return rank, False
    if search.improper and not search.hopeless:
        return search, False

    # A search that is lost in a funnel looks hopeless although more rows would help, so funnels are tested first.
    funnel = check.by_profile(check.mode)
    has_few_steps = check.start <= len(check.point) + 1  # `point` has an element for each coordinate.
    if not funnel.improper and not search.improper and has_few_steps and check.flat.any():
        funnel = check.by_funnel()
    if funnel.improper:
        return funnel, True
    return search, False


def _error(name: Hashable, finding: Finding, start: int, n_steps: int) -> ScoreError:
    """The error for one model's improper posterior. Its class tells a caller whether there is another way on."""
    (text,) = prefixed(name, [explained(finding, start, n_steps)])
    if finding.hopeless:
        return Improper(text, finding.improper + finding.involved)
    if max(finding.needed) + 1 >= n_steps:
        return NoStart(text)
    return ScoreError(text)


def explained(finding: Finding, start: int = 0, n_steps: int = 0) -> str:
    """The message for an improper posterior, with its way out. A hopeless finding needs no `start` or `n_steps`."""
    names = listed(finding.improper)
    if finding.hopeless:
        remedy = _REMEDIES.get(
            finding.cause, "Use a proper prior, remove a redundant parameter, or centre and scale very large data."
        )
        return f"The posterior of {names} is improper or unidentified even given all the data. {remedy}"
    enough = max(finding.needed) + 1
    if finding.cause == "ties" and enough < n_steps:
        return (
            f"Tied rows let {names} take the noise towards zero, and no row stops that until step {enough}. Use "
            f"start={enough} or later, or a prior that rules out tiny noise, such as a narrow LogNormal."
        )
    if enough >= n_steps:
        return (
            f"The posterior of {names} is still improper or unidentified until the last of the {n_steps} steps, as "
            "when each group has a flat effect of its own. Use a proper prior, smaller steps, or the joint score."
        )
    return (
        f"The posterior of {names} is still improper or unidentified after the start of {start} steps. Use "
        f"start={enough} or later, an order= that brings the rows bearing on it forward, or a proper prior. Without "
        "start= and order=, independent rows are moved for you."
    )
