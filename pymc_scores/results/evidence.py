"""Put the objective Bayes factors of several models on one scale, so that the models can be ranked.

A model's *evidence* is its marginal likelihood, after some of the data have been spent on making its prior proper.
There are two ways to spend them:

- A *training sample* is a few rows. The evidence is the predictive density of the other rows given those.
- A *fraction* b is a power of the likelihood L. With m(b) = ∫π(θ)L(θ)ᵇdθ, the log evidence is log m(1) − log m(b),
  which this file calls the model's *gain*. This is the fractional Bayes factor of O'Hagan (1995).

The fraction depends on which two models are compared, so `from_fractions` has to link the factors of pairs.

`Evidence` also holds ordinary marginal likelihoods, which take the priors as written and spend no data.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pymc_scores.results.pairing import Difference
from pymc_scores.results.priors import Effects, difference, notes_on_factors
from pymc_scores.results.terms import Terms

NEARLY_ONE = 1 - 1e-9  # A fraction that is 1 but for rounding leaves no data to compare the models on.

# The fraction for each pair (model, other), where the other has no more parameters than the model.
type Fractions = Mapping[tuple[Hashable, Hashable], float]
# From a model's name and a fraction to independent Monte Carlo estimates of its gain.
type Gain = Callable[[Hashable, float], np.ndarray]
# A sum of several models' gains, split by model. Each model's part is an array of independent estimates.
type Replicates = dict[Hashable, np.ndarray]


@dataclass(frozen=True)
class Evidence:
    """Each model's log evidence, up to a constant that they all share.

    Attributes
    ----------
    kind : "fractional", "intrinsic", "partial" or "ordinary"
    values : dict
        The log evidence by model, so that ``values[a] - values[b]`` is the log Bayes factor of a against b.
    error : callable
        From two models' names to the Monte Carlo error of their log Bayes factor.
    fits : dict
        Each model's log likelihood at its posterior mode, if known.
    sensitivity : dict
        For each multiple 1, 2, 4, …, what `values` would be with all the fractions multiplied by it.
    fractions : tuple
        The least and the largest fraction that were used, if any.
    cautions, warnings, notes
        The warnings that bear on all the models, each model's own warnings, and remarks that are no warnings.
    training : array of shape (samples, rows in a sample)
        The row indices of each training sample, padded with −1.
    prior_effects : dict
        By model and variable, about how far the model's log evidence would move if that prior were twice as wide.
    prior_shifts : dict
        The same for the model's entry in `values`. If that entry was reached through a factor against another
        model, that model's priors move it too.
    """

    kind: str
    values: Mapping[Hashable, float]
    error: Callable[[Hashable, Hashable], float]
    fits: Mapping[Hashable, float] = field(default_factory=dict)
    sensitivity: Mapping[int, Mapping[Hashable, float]] = field(default_factory=dict)
    fractions: tuple[float, ...] = ()
    cautions: Sequence[str] = ()
    warnings: Mapping[Hashable, Sequence[str]] = field(default_factory=dict)
    notes: Sequence[str] = ()
    training: np.ndarray = field(default_factory=lambda: np.empty((0, 0), int))
    prior_effects: Mapping[Hashable, Effects] = field(default_factory=dict)
    prior_shifts: Mapping[Hashable, Effects] = field(default_factory=dict)

    def prior_notes(self, first: Hashable) -> list[str]:
        """A sentence on each prior that moves a Bayes factor of the model `first` by enough to matter."""
        return notes_on_factors(self.prior_shifts, first) if self.prior_shifts else []


def from_training(log_terms: Mapping[Hashable, Terms]) -> Evidence:
    """The evidence given training samples, from each model's log score of the remaining rows.

    A log score is minus a log predictive density. It is averaged over one or more orders of the rows, and the first
    rows of each order are one training sample. One order gives the partial factor, and several the geometric intrinsic
    factor.
    """

    def error(a: Hashable, b: Hashable) -> float:
        return Difference(log_terms[a], log_terms[b]).mcse if a != b else 0.0

    n_orders = len(next(iter(log_terms.values())).steps)  # Any model's `steps` has a row for each order.
    return Evidence(
        kind="intrinsic" if n_orders > 1 else "partial",
        values={name: -terms.total for name, terms in log_terms.items()},
        error=error,
    )


def multiples(fractions: Fractions) -> list[int]:
    """The multiples 1, 2, 4, … by which all the fractions can be raised and stay under 1. The list always holds 1."""
    largest = max(fractions.values())
    found = [1]
    while 0 < 2 * found[-1] * largest < NEARLY_ONE:
        found.append(2 * found[-1])
    return found


@dataclass(frozen=True)
class Link:
    """One pairwise comparison: a model, the best of the smaller models (the leader), and the fraction for the two."""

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
    """The evidence for all the models, from fractional Bayes factors of pairs.

    The models are sorted by `sizes`, their numbers of parameters, and the first gets a log evidence of 0. Each later
    one is compared with the best of the strictly smaller ones, or with the first if none is smaller. Its log evidence
    is that model's, plus their log Bayes factor. For example, with sizes 2, 3 and 6, the second is compared with the
    first, and the third with the better of those two. So adding a model that is larger than all the others changes no
    factor between them. Nor does adding a hopeless small one, unless models that tied for the smallest are then each
    compared with it, at other fractions.

    `fits` is passed on to the result. `effects` takes a model's name and a fraction. It returns, by variable, about how
    far the gain would move if that variable's prior were twice as wide.
    """
    first, *others = sorted(sizes, key=sizes.__getitem__)

    def compared(times: int) -> tuple[dict[Hashable, float], list[Link]]:
        """Each model's log evidence with all the fractions multiplied by `times`, and the comparisons that gave it."""
        values = {first: 0.0}
        links = []
        for name in others:
            smaller = [other for other in values if sizes[other] < sizes[name]]
            leader = max(smaller, key=values.__getitem__, default=first)
            b = times * fractions[name, leader]
            values[name] = values[leader] + float(gain(name, b).mean() - gain(leader, b).mean())
            links.append(Link(name, leader, b))
        return values, links

    values, links = compared(times=1)

    # Monte Carlo errors and the effects of priors follow the same links as the values do:
    # value of the model = value of the leader + gain of the model − gain of the leader.
    parts: dict[Hashable, Replicates] = {first: {}}
    shifts: dict[Hashable, Effects] = {first: {}}
    own_effects = {first: effects(first, links[0].fraction)}
    for link in links:
        inherited = parts[link.leader]
        parts[link.model] = inherited | {
            link.model: gain(link.model, link.fraction),
            link.leader: inherited.get(link.leader, 0) - gain(link.leader, link.fraction),
        }
        own_effects[link.model] = effects(link.model, link.fraction)
        # `difference` subtracts variable by variable, so the shift is own effect − (leader's effect − leader's shift).
        through_leader = difference(effects(link.leader, link.fraction), shifts[link.leader])
        shifts[link.model] = difference(own_effects[link.model], through_leader)

    used = [link.fraction for link in links]
    return Evidence(
        kind="fractional",
        values=values,
        error=lambda a, b: _error_of_difference(parts[a], parts[b]),
        fits=fits,
        sensitivity={times: compared(times)[0] for times in multiples(fractions)},
        fractions=(min(used), max(used)),
        prior_effects=own_effects,
        prior_shifts=shifts,
    )


def _error_of_difference(one: Replicates, other: Replicates) -> float:
    """The Monte Carlo error of one sum of gains minus another. The models' parts are independent, so variances add."""
    variance = 0.0
    for name in one | other:
        estimates = np.atleast_1d(one.get(name, 0) - other.get(name, 0))
        if len(estimates) > 1:
            variance += estimates.var(ddof=1) / len(estimates)
    return float(np.sqrt(variance))
