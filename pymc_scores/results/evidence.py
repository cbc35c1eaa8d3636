"""Objective Bayes factors among several models."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile

import numpy as np

from pymc_scores.results.pairing import Difference
from pymc_scores.results.priors import Effects, difference, notes_on_factors
from pymc_scores.results.terms import Terms

type Fractions = Mapping[tuple[Hashable, Hashable], float]  # for each model, and each that is no larger
type Gain = Callable[[Hashable, float], np.ndarray]  # replicates of log m(1) − log m(b) for a model and a fraction b
type Replicates = dict[Hashable, np.ndarray]  # a sum, with independent replicates of each model's part in it


@dataclass(frozen=True)
class Evidence:
    """Each model's log evidence, up to a constant that they all share."""

    kind: str  # "fractional", "intrinsic", "partial" or "ordinary"
    values: Mapping[Hashable, float]
    error: Callable[[Hashable, Hashable], float]  # the Monte Carlo error of a difference
    fits: Mapping[Hashable, float] = field(default_factory=dict)  # the log likelihood at the mode, if known
    sensitivity: Mapping[int, Mapping[Hashable, float]] = field(default_factory=dict)  # by multiple of the fractions
    fractions: tuple[float, ...] = ()  # the least and the largest that were used
    cautions: Sequence[str] = ()  # warnings that bear on all the models
    warnings: Mapping[Hashable, Sequence[str]] = field(default_factory=dict)
    notes: Sequence[str] = ()
    training: np.ndarray = field(default_factory=lambda: np.empty((0, 0), int))  # as in `BayesFactor`
    prior_effects: Mapping[Hashable, Effects] = field(default_factory=dict)  # on each model's own log evidence
    # The same on `values`. They differ where one model's value rests on its factor against another's.
    prior_shifts: Mapping[Hashable, Effects] = field(default_factory=dict)

    def prior_notes(self, first: Hashable) -> list[str]:
        return notes_on_factors(self.prior_shifts, first) if self.prior_shifts else []


def from_training(log_terms: Mapping[Hashable, Terms]) -> Evidence:
    """The mean over the orders of the log evidence given the start."""
    kind = "intrinsic" if len(next(iter(log_terms.values())).steps) > 1 else "partial"
    values = {name: -own.total for name, own in log_terms.items()}
    return Evidence(kind, values, lambda a, b: Difference(log_terms[a], log_terms[b]).mcse if a != b else 0.0)


def multiples(fractions: Fractions) -> list[int]:
    """1, 2, 4, …, while all the fractions stay under 1."""
    largest = max(fractions.values())
    return list(takewhile(lambda times: 0 < times * largest < 1 - 1e-9, (2**k for k in count()))) or [1]


@dataclass(frozen=True)
class Meeting:
    """One model's Bayes factor against the leader among the smaller ones."""

    model: Hashable
    leader: Hashable
    fraction: float


def from_fractions(
    sizes: Mapping[Hashable, int],
    fractions: Fractions,
    gain: Gain,
    fits: Mapping[Hashable, float],
    effects: Callable[[Hashable, float], Effects] = lambda name, fraction: {},
) -> Evidence:
    """The evidence from factors of pairs, each of which has its own fraction.

    The models are sorted by their number of parameters. Each is compared with the best of the strictly smaller ones,
    and the smallest with each other. So neither a large bystander nor a hopeless small one moves the factor between
    two others.
    """
    first, *others = sorted(sizes, key=sizes.__getitem__)

    def compared(times: int) -> tuple[dict[Hashable, float], list[Meeting]]:
        values = {first: 0.0}
        meetings = []
        for name in others:
            smaller = [other for other in values if sizes[other] < sizes[name]]
            leader = max(smaller, key=values.__getitem__, default=first)
            b = times * fractions[name, leader]
            values[name] = values[leader] + float(gain(name, b).mean() - gain(leader, b).mean())
            meetings.append(Meeting(name, leader, b))
        return values, meetings

    values, meetings = compared(1)
    parts: dict[Hashable, Replicates] = {first: {}}
    shifts: dict[Hashable, Effects] = {first: {}}
    own_effects = {first: effects(first, meetings[0].fraction)}
    for meeting in meetings:
        name = meeting.model
        leader = meeting.leader
        b = meeting.fraction
        parts[name] = parts[leader] | {name: gain(name, b), leader: parts[leader].get(leader, 0) - gain(leader, b)}
        own_effects[name] = effects(name, b)
        shifts[name] = difference(own_effects[name], difference(effects(leader, b), shifts[leader]))

    def error(a: Hashable, b: Hashable) -> float:
        gaps = (np.atleast_1d(parts[a].get(name, 0) - parts[b].get(name, 0)) for name in parts[a] | parts[b])
        return float(np.sqrt(sum(gap.var(ddof=1) / len(gap) for gap in gaps if len(gap) > 1)))

    used = [meeting.fraction for meeting in meetings]
    return Evidence(
        kind="fractional",
        values=values,
        error=error,
        fits=fits,
        sensitivity={times: compared(times)[0] for times in multiples(fractions)},
        fractions=(min(used), max(used)),
        prior_effects=own_effects,
        prior_shifts=shifts,
    )
