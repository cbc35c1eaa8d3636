"""A start, and an order of the rows, that leave every compared model with a proper posterior."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from pymc_scores.errors import ScoreError, for_each, prefixed
from pymc_scores.graph.series import initial_rows
from pymc_scores.predictive.integrate.sequential import Sequential, Sequentials
from pymc_scores.predictive.options import Compute
from pymc_scores.predictive.read.candidate import Candidates
from pymc_scores.predictive.start.propriety import Finding, ProprietyCheck
from pymc_scores.protocol.protocol import Protocol
from pymc_scores.protocol.start import Examined, default_start, find_start, first_start
from pymc_scores.results.cautions import before_scoring
from pymc_scores.results.text import listed

_REMEDIES = {
    "count": "There are more such parameters than data, as with more columns than rows. Use fewer, or proper priors.",
    "empty": "No row bears on it, as with an empty cell or an unused level. Drop it, or use a proper prior.",
    "aliased": "The data bear on a combination only, as with aliased columns. Drop one, or use proper priors.",
    "separation": "The likelihood has no peak, as under separation or in a cell of zeros. Use a proper prior.",
}


class NoStart(ScoreError):
    """A proper start would leave no step to score."""


@dataclass(frozen=True, eq=False)
class Start:
    length: int
    orders: np.ndarray
    checks: dict[Hashable, list[ProprietyCheck]]  # of each model's posterior given the start, for each order
    notes: dict[Hashable, list[str]]  # on the priors whose width bears on each model's score
    n_scored: int
    is_sorted: bool  # whether the rows come as they are held, sorted by a predictor

    def cautions(self, models: int) -> list[str]:
        return before_scoring(models, self.n_scored, self.is_sorted)

    def joined(self, more: Self) -> Self:
        checks = {name: own + more.checks[name] for name, own in self.checks.items()}
        return replace(self, orders=np.vstack([self.orders, more.orders]), checks=checks)


def require_spare_rows(candidates: Candidates) -> None:
    """A proper prior would hide that the likelihood needs every row, as that of a saturated table does."""
    for name in (name for name, candidate in candidates.items() if candidate.size >= candidate.n_values):
        raise NoStart(f"Model '{name}': It has a parameter for each row, so a start would take them all.")


def proper_start(models: Sequentials, protocol: Protocol, compute: Compute, earlier: Start | None = None) -> Start:
    """It is no shorter than an `earlier` one, for other orders. The models are compiled here, if they are not yet."""
    if earlier is None:
        for name, likelihood in compute.for_each(models, lambda _, model: model.likelihood).items():
            models[name].likelihood = likelihood
    defaults, steps = protocol.request.defaults, protocol.timeline.n_steps
    candidates, examiner = (
        [m.candidate for m in models.values()],
        _Examiner(models, not defaults.spare, compute, earlier),
    )
    if defaults.counts == "parameters":  # as many steps as hold that many values
        default = max(-(-c.size * steps // c.n_values) for c in candidates) + max(c.initial_rows for c in candidates)
        default = min(default, steps - 1)
    else:
        sizes = (
            m.model.size_as_written if defaults.counts == "written" else m.model.graph.vector.size
            for m in models.values()
        )
        default = default_start(max(sizes), steps, defaults.spare)
    least = earlier.length if earlier else 0
    default = max(default, least, *(initial_rows(o) for candidate in candidates for o in candidate.written.observed))
    orders, length = find_start(
        protocol, first_start(protocol, default), examiner.needs, examiner.fault, each=examiner.each
    )
    is_sorted = protocol.as_held and not protocol.series and any(c.is_sorted_by_predictor for c in candidates)
    checks = {name: [examiner.passed[k][name] for k in range(len(orders))] for name in models}
    return Start(length, orders, checks, examiner.notes, steps - length, is_sorted)


class _Examiner:
    """Answers `find_start` for all the models. The modes of the first proper order are where later searches begin."""

    def __init__(self, models: Sequentials, is_minimal: bool, compute: Compute, earlier: Start | None) -> None:
        self.is_minimal = is_minimal  # whether the start is as long as it must be, whatever the reason
        self.models, self.passed = models, dict[int, dict[Hashable, ProprietyCheck]]()
        self.compute, self.notes = compute, earlier.notes if earlier else {}
        self._first = {name: own[0] for name, own in earlier.checks.items()} if earlier else {}
        self._latest: tuple[tuple, dict[Hashable, ProprietyCheck]] = ((), {})

    def each(self, made_proper: Callable[[int], Examined], numbers: list[int]) -> Iterator[Examined]:
        """The first proper order by itself, and then the others on all the cores."""

        def examined(k: int) -> tuple[Examined, list[ProprietyCheck]]:
            self._latest = (), {}
            return made_proper(k), list(self._latest[1].values())

        for batch in [numbers] if self._first else [numbers[:1], numbers[1:]]:
            with self.compute.prepare([partial(examined, k) for k in batch]) as results:
                for k, ((order, start), found) in zip(batch, results):
                    self.passed[k] = checks = dict(zip(self.models, found))
                    if all(first.start != start for first in self._first.values()):
                        self._first = checks
                        self.notes = {name: prior_notes(self.models[name], c, c.rank) for name, c in checks.items()}
                    yield order, start

    def _checks(self, order: np.ndarray, start: int) -> dict[Hashable, ProprietyCheck]:
        def check(name: Hashable, model: Sequential) -> ProprietyCheck:
            if name in self._first and not model.has_moving_support and self._first[name].start == start:
                return self._first[name].carried_to(model.posterior(order))
            return ProprietyCheck(
                model.posterior(order), start, model.names, any(o.support.discrete for o in model.outcomes)
            )

        if self._latest[0] != (key := (start, order.tobytes())):
            self._latest = key, for_each(self.models, check)
        return self._latest[1]

    def needs(self, k: int, order: np.ndarray, start: int) -> set[int]:
        checks = self._checks(order, start).values()
        # These come first and one at a time, so that the same rows can identify the other parameters too.
        found = [(check.replicate, model.informed) for check, model in zip(checks, self.models.values())]
        if replicates := [step for own, is_weighted in found if own.improper or is_weighted for step in own.needed]:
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
                return max(finding.needed, default=0) + 1 if is_too_short or self.is_minimal else 0, error
        return None


def first_fault(check: ProprietyCheck) -> tuple[Finding, bool]:
    """Why the posterior is improper, if it is, and whether any longer start would help, whatever its rows."""
    search, best = check.search, check.search.guesses[0][0]
    if (count := check.by_count()).improper:
        return count, True
    if check.replicate.improper:
        return check.replicate, False
    rank = check.by_rank(check.flat)
    if rank.improper and not search.improper:  # far from the data, rounding can hide a direction
        rank = check.by_rank(check.flat, near=best.centre)
    if rank.improper or (search.improper and not search.hopeless):
        return rank if rank.improper else search, False
    profile = check.by_profile(best)  # a search that is lost in a funnel looks hopeless
    if not (profile.improper or search.improper) and check.start <= len(check.point) + 1 and check.flat.any():
        profile = check.by_funnel()
    return (profile, True) if profile.improper else (search, False)


def prior_notes(model: Sequential, check: ProprietyCheck, rank: Finding) -> list[str]:
    """Name the variables whose priors have a width that does not cancel."""
    sampled = np.array([label.partition("[")[0] for label in check.labels], str)
    free, flat = model.candidate.factors.parameters, set(sampled[check.flat])
    hyper = [p.name for p in free if p.role == "hyperparameter" and p.name not in flat]
    loose = {label.partition("[")[0] for label in rank.improper}
    # A latent with a fixed prior, and a variable too large for any start, are no better identified.
    loose |= {p.name for p in free if p.is_fixed or (p.role == "parameter" and p.size >= model.timeline.n_steps)}
    names, scope = (
        [p.name for p in free if p.name in loose and p.name not in hyper],
        "data do" if rank.hopeless else "start does",
    )
    return [
        *[f"The hyperprior of {listed(hyper)} sets the spread of latents, so its width bears on the result."]
        * bool(hyper),
        *[f"The {scope} not identify {listed(names)}, so the width of that prior bears on the result."] * bool(names),
    ]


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
