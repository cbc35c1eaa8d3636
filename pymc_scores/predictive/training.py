"""A start, and an order of the rows, that leave every compared model with a proper posterior."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from pymc_scores.errors import ScoreError, about, inside_graph
from pymc_scores.predictive.problem import PrequentialProblem
from pymc_scores.predictive.propriety import Finding, ProprietyCheck
from pymc_scores.results.timeline import start_after
from pymc_scores.smc.laplace import Guess

MAX_REORDERINGS = 40


@dataclass(frozen=True, eq=False)
class TrainingSample:
    order: np.ndarray
    start: int
    guesses: dict[Hashable, list[Guess]]  # at each model's posterior given the start
    checks: dict[Hashable, ProprietyCheck]


def find_training_sample(
    problems: dict[Hashable, PrequentialProblem],
    order: np.ndarray,
    start: int,
    may_reorder: bool,
    spare: int,
    earlier: TrainingSample | None = None,
) -> TrainingSample:
    """A start may grow to `spare` steps more than it needs; with no spare steps it is fixed.

    The modes of an `earlier` order are where the search for this one's begins.
    """
    timeline, moved = next(iter(problems.values())).timeline, 0

    def extended(needed: int) -> int:
        """A longer start if this many steps would nearly fill it, provided that leaves something to score."""
        crowded = spare and start - spare // 3 < needed < timeline.n_steps
        return max(start, start_after(needed, timeline.n_steps, spare)) if crowded else start

    for attempt in range(MAX_REORDERINGS + 1):
        checks, searches = {}, dict[Hashable, Finding]()
        for name, s in problems.items():
            with about(name), inside_graph(s.names):
                checks[name] = (
                    earlier.checks[name].reordered(s.schedule(order), start, earlier.guesses[name][0][0])
                    if earlier and not s.has_moving_support
                    else s.propriety_check(order, start)
                )
        if not may_reorder or attempt == MAX_REORDERINGS:
            break
        needed = set(range(moved)).union(*(p.by_rank(p.vague).needed for p in checks.values()))
        if max(needed, default=-1) < start:
            for name, p in checks.items():
                flattened = bool((p.vague & ~p.flat).any())
                found = p.by_search(flattened)
                needed |= found.needed
                searches |= {} if flattened else {name: found}
        if max(needed, default=-1) < start or len(needed) > extended(len(needed)):
            break
        order, moved, start = timeline.arranged(order, sorted(needed)), len(needed), extended(len(needed))

    for name, p in checks.items():
        searches[name] = searches.get(name) or p.by_search()
        finding, is_too_short = first_fault(p, searches[name])
        if is_too_short and (longer := extended(max(finding.needed) + 1)) > start:
            return find_training_sample(problems, order, longer, may_reorder, spare, earlier)
        with about(name):
            _require_proper(finding, start, timeline.n_steps)
    return TrainingSample(order, start, {name: search.guesses for name, search in searches.items()}, checks)


def first_fault(check: ProprietyCheck, search: Finding) -> tuple[Finding, bool]:
    """Why the posterior is improper, if it is, and whether any longer start would help, whatever its rows."""
    best = search.guesses[0][0]
    if (count := check.by_count()).improper:
        return count, True
    rank = check.by_rank(check.flat)
    if rank.improper and not search.improper:  # far from the data, rounding can hide a direction
        rank = check.by_rank(check.flat, near=best.centre)
    if rank.improper or (search.improper and not search.hopeless):
        return rank if rank.improper else search, False
    profile = check.by_profile(best)  # a search that is lost in a funnel looks hopeless
    return (profile, True) if profile.improper else (search, False)


def _require_proper(finding: Finding, start: int, n_steps: int) -> None:
    if not finding.improper:
        return
    names = ", ".join(f"'{label}'" for label in finding.improper[:6]) + ", …" * (len(finding.improper) > 6)
    if finding.hopeless:
        raise ScoreError(
            f"The posterior of {names} is improper or unidentified even given all the data. Use a proper prior, "
            "remove a redundant parameter, or centre and scale very large data."
        )
    if (enough := max(finding.needed) + 1) >= n_steps:
        raise ScoreError(
            f"The posterior of {names} is still improper or unidentified until the last of the {n_steps} steps, as "
            "when each group has a flat effect of its own. Use a proper prior, smaller steps, or the joint score."
        )
    raise ScoreError(
        f"The posterior of {names} is still improper or unidentified after the start of {start} steps. Use "
        f"start={enough} or later, an order= that brings the rows bearing on it forward, or a proper prior. Without "
        "start= and order=, independent rows are moved for you."
    )
