"""Examine whether a start leaves every model proper, in each order of the rows."""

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

    guesses: list[Guess]
    straightened: tuple[Funnel, list[Guess]] | None  # other coordinates for the particles, and guesses in those


class Examiner:
    """Answers the questions of `find_start` for all the models. It holds no graph, and can be sent to a worker.

    `first` holds each model's check of one order that is known to be proper. The searches in other orders begin at its
    modes, which saves most of their time.
    """

    def __init__(
        self, models: dict[Hashable, Posteriors], is_minimal: bool, first: dict[Hashable, ProprietyCheck]
    ) -> None:
        self.models = models
        self.is_minimal = is_minimal  # whether the start is as long as it must be, whatever the reason
        self.first = first
        self._latest_key: tuple = ()
        self.latest: dict[Hashable, ProprietyCheck] = {}

    def examined(self, examine: Examine, start: int, k: int) -> tuple[Examined, list[Launch]]:
        """Order `k` made proper, and each model's launch in it."""
        self._latest_key = ()
        order_and_start = examine(k, start)
        # A start with no steps to spare leaves the posterior of a scale and its coefficients in the shape of a funnel.
        launches = [
            Launch(check.search.guesses, check.straightened if self.is_minimal else None)
            for check in self.latest.values()
        ]
        return order_and_start, launches

    def _checks(self, order: np.ndarray, start: int) -> dict[Hashable, ProprietyCheck]:
        def check(name: Hashable, model: Posteriors) -> ProprietyCheck:
            if name in self.first and self.first[name].start == start and not model.has_moving_support:
                return self.first[name].carried_to(model.in_order(order))
            return ProprietyCheck(model.in_order(order), start, model.names, model.is_discrete)

        key = (start, order.tobytes())
        if key != self._latest_key:
            self.latest = for_each(self.models, check)
            self._latest_key = key
        return self.latest

    def needs(self, k: int, order: np.ndarray, start: int) -> set[int]:
        checks = self._checks(order, start).values()
        # These come first and one at a time, so that the same rows can identify the other parameters too.
        found = [(check.replicate, model.is_weighted) for check, model in zip(checks, self.models.values())]
        replicates = [step for own, is_weighted in found if own.improper or is_weighted for step in own.needed]
        if replicates:
            return {max(replicates)}
        needed = {step for check in checks for step in check.rank.needed}
        for check in checks if max(needed, default=-1) < start else ():
            needed |= (check.by_search(check.wide) if check.wide.any() else check.search).needed
        return needed

    def fault(self, k: int, order: np.ndarray, start: int) -> tuple[int, ScoreError] | None:
        for name, check in self._checks(order, start).items():
            finding, is_too_short = first_fault(check)
            if finding.improper:
                (text,) = prefixed(name, [explained(finding, start, check.posterior.schedule.n_steps)])
                is_out_of_rows = not finding.hopeless and max(finding.needed) + 1 >= check.posterior.schedule.n_steps
                error = NoStart(text) if is_out_of_rows else ScoreError(text)
                if finding.hopeless:
                    error = Improper(text, finding.improper + finding.involved)
                return max(finding.needed, default=0) + 1 if is_too_short or self.is_minimal else 0, error
        return None


def first_fault(check: ProprietyCheck) -> tuple[Finding, bool]:
    """Why the posterior is improper, if it is, and whether any longer start would help, whatever its rows."""
    search = check.search
    best = check.search.guesses[0][0]
    count = check.by_count()
    if count.improper:
        return count, True
    if check.replicate.improper:
        return check.replicate, False
    rank = check.by_rank(check.flat)
    if rank.improper and not search.improper:  # far from the data, rounding can hide a direction
        rank = check.by_rank(check.flat, near=best)
    if rank.improper or (search.improper and not search.hopeless):
        return rank if rank.improper else search, False
    profile = check.by_profile(best)  # a search that is lost in a funnel looks hopeless
    if not (profile.improper or search.improper) and check.start <= len(check.point) + 1 and check.flat.any():
        profile = check.by_funnel()
    return (profile, True) if profile.improper else (search, False)


def explained(finding: Finding, start: int = 0, n_steps: int = 0) -> str:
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
