"""Notes and warnings that tell the user when a prior has a real influence on a comparison.

An objective Bayes factor spends a little of the data on the prior, so a vague prior should cancel. The *effect* of a
prior measures how far it does not. For a Normal prior, it is the change in the model's log marginal likelihood (its
*evidence*) if the prior were twice as wide, to first order. It is 0 for a prior that cancels, and −log 2 for one whose
width counts in full. This file computes effects from posterior means of the log prior, and puts large ones into words.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pymc_scores.results.text import listed, rounded

MATTERS = 0.3  # A prior whose effect is larger than this is named in a message.
PER_DOUBLING = 2 * np.log(2)  # Doubling the width of a Normal prior lowers the log of its precision by this much.

# The effect of each prior, by the name of its variable or of its pm.Potential.
type Effects = Mapping[str, float]


@dataclass(frozen=True)
class Conflict:
    """The priors, if any, that keep a model's posterior mode far below the maximum of its likelihood."""

    names: Sequence[str] = field(default_factory=list)
    loss: float = 0.0  # The log likelihood at the mode is this far below what it reaches without the priors.

    @property
    def notes(self) -> list[str]:
        if not self.names:
            return []
        return [
            f"The prior of {listed(self.names)} is at odds with the data: at the posterior's mode, the log likelihood "
            f"is {rounded(self.loss, digits=2)} below what it reaches without priors. Widen that prior, unless you "
            "believe it."
        ]


def prior_effects(names: Sequence[str], before: np.ndarray, after: np.ndarray) -> dict[str, float]:
    """The effect of each named prior, from two posterior means of its log density.

    `before` holds the means given only the data that are spent on the prior, and `after` those given all the data.
    """
    return dict(zip(names, (PER_DOUBLING * (before - after)).tolist()))


def difference(ours: Effects, theirs: Effects) -> dict[str, float]:
    """One model's effects minus another's, by variable. A variable that a model lacks has an effect of 0 there."""
    return {name: ours.get(name, 0.0) - theirs.get(name, 0.0) for name in {**ours, **theirs}}


def notes_on_factors(shifts: Mapping[Hashable, Effects], first: Hashable) -> list[str]:
    """A sentence on each prior that matters to the Bayes factor of the model `first` against some rival.

    `shifts` holds the effects on each model's log evidence. A sentence names the rival whose factor the prior moves
    most.
    """
    on_factors = {rival: difference(shifts[first], own) for rival, own in shifts.items() if rival != first}
    notes = []
    variables = dict.fromkeys(name for own in on_factors.values() for name in own)
    for name in variables:
        by_rival = {rival: own.get(name, 0.0) for rival, own in on_factors.items()}
        rival, effect = max(by_rival.items(), key=lambda pair: abs(pair[1]))
        if abs(effect) > MATTERS:
            notes.append(
                f"The prior of '{name}' matters: its effect on the log Bayes factor of '{first}' against '{rival}' is "
                f"{effect:+.2g}, so a slightly wider one would favour '{first if effect > 0 else rival}' more."
            )
    return notes


def notes_on_score(effects: Effects) -> list[str]:
    """A sentence on each prior that still matters after the start, the first rows that a score conditions on."""
    return [
        f"The prior of '{name}' still matters after the start: its effect on the log evidence is {effect:+.2g}."
        for name, effect in effects.items()
        if abs(effect) > MATTERS
    ]


def doubts_about_potentials(effects: Effects, unlabelled: Sequence[str]) -> list[str]:
    """A warning for each pm.Potential that matters, among the `unlabelled` ones that were assumed to be priors.

    A Potential may be a prior or a likelihood, and if its data are plain constants, nothing shows which. The user is
    asked only where the answer could change the result.
    """
    return [
        f"The Potential '{name}' was taken for a prior, and it bears on the result. If it is one, say so with "
        f'potentials={{"{name}": "prior"}}. If it is a likelihood, write it as an observed variable, or as a function '
        "of a pm.Data that potentials= names."
        for name in unlabelled
        if abs(effects.get(name, 0.0)) > MATTERS
    ]
