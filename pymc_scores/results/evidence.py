"""Objective Bayes factors among several models."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile

import numpy as np

from pymc_scores.results.pairing import Difference
from pymc_scores.results.terms import Terms

type Fractions = Mapping[tuple[Hashable, Hashable], float]  # for each model, and each that is no larger
type Gain = Callable[[Hashable, float], np.ndarray]  # replicates of log m(1) − log m(b) for a model and a fraction b
type Replicates = dict[Hashable, np.ndarray]  # a sum, with independent replicates of each model's part in it


@dataclass(frozen=True)
class Evidence:
    """Each model's log evidence, up to a constant that they all share."""

    kind: str  # "fractional", "intrinsic" or "partial"
    values: Mapping[Hashable, float]
    error: Callable[[Hashable, Hashable], float]  # the Monte Carlo error of a difference
    fits: Mapping[Hashable, float] = field(default_factory=dict)  # the log likelihood at the mode, if known
    sensitivity: Mapping[int, Mapping[Hashable, float]] = field(default_factory=dict)  # by multiple of the fractions
    fractions: tuple[float, ...] = ()  # the least and the largest that were used
    cautions: Sequence[str] = ()  # warnings that bear on all the models
    warnings: Mapping[Hashable, Sequence[str]] = field(default_factory=dict)
    notes: Sequence[str] = ()
    training: np.ndarray = field(default_factory=lambda: np.empty((0, 0), int))  # as in `BayesFactor`


def from_training(log_terms: Mapping[Hashable, Terms]) -> Evidence:
    """The mean over the orders of the log evidence given the start."""
    kind = "intrinsic" if len(next(iter(log_terms.values())).steps) > 1 else "partial"
    values = {name: -own.total for name, own in log_terms.items()}
    return Evidence(kind, values, lambda a, b: Difference(log_terms[a], log_terms[b]).mcse if a != b else 0.0)


def multiples(fractions: Fractions) -> list[int]:
    """1, 2, 4, …, while all the fractions stay under 1."""
    largest = max(fractions.values())
    return list(takewhile(lambda times: 0 < times * largest < 1 - 1e-9, (2**k for k in count()))) or [1]


def from_fractions(
    sizes: Mapping[Hashable, int], fractions: Fractions, gain: Gain, fits: Mapping[Hashable, float]
) -> Evidence:
    """Going up by size, each model meets the leader among the strictly smaller ones; the smallest meet each other.

    So neither a large bystander nor a hopeless small one moves the factor between two others.
    """
    first, *others = sorted(sizes, key=sizes.__getitem__)

    def ladder(times: int) -> tuple[dict[Hashable, Replicates], dict[Hashable, float], list[float]]:
        parts, values, used = {first: dict[Hashable, np.ndarray]()}, {first: 0.0}, []
        for name in others:
            leader = max((k for k in values if sizes[k] < sizes[name]), key=values.__getitem__, default=first)
            used.append(b := times * fractions[name, leader])
            own, theirs = gain(name, b), gain(leader, b)
            parts[name] = parts[leader] | {name: own, leader: parts[leader].get(leader, 0) - theirs}
            values[name] = values[leader] + float(own.mean() - theirs.mean())
        return parts, values, used

    def error(a: Hashable, b: Hashable) -> float:
        gaps = (np.atleast_1d(parts[a].get(name, 0) - parts[b].get(name, 0)) for name in parts[a] | parts[b])
        return float(np.sqrt(sum(gap.var(ddof=1) / len(gap) for gap in gaps if len(gap) > 1)))

    parts, values, used = ladder(1)
    sensitivity = {times: ladder(times)[1] if times > 1 else values for times in multiples(fractions)}
    return Evidence("fractional", values, error, fits, sensitivity, (min(used), max(used)))
