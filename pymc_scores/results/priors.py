"""What to say of the priors that bear on a result."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pymc_scores.results.text import listed, rounded

MATTERS = 0.3  # a prior that moves a log Bayes factor by more than this is named
PER_DOUBLING = 2 * np.log(2)  # doubling the width of a Normal prior lowers the log of its precision by this much

type Effects = Mapping[str, float]  # by the name of a variable or a Potential


@dataclass(frozen=True)
class Conflict:
    """Priors that hold a model far from its best fit."""

    names: Sequence[str] = field(default_factory=list)
    loss: float = 0.0  # of log likelihood

    @property
    def notes(self) -> list[str]:
        if not self.names:
            return []
        return [
            f"The prior of {listed(self.names)} is at odds with the data: at the posterior's mode, the log likelihood "
            f"is {rounded(self.loss, 2)} below what it reaches without priors. Widen that prior, unless you believe it."
        ]


def prior_effects(names: Sequence[str], before: np.ndarray, after: np.ndarray) -> dict[str, float]:
    """From the mean of each log prior `before` and `after` the part of the likelihood that a Bayes factor counts."""
    return dict(zip(names, (PER_DOUBLING * (before - after)).tolist()))


def difference(ours: Effects, theirs: Effects) -> dict[str, float]:
    """A variable that only one of two models has counts in full."""
    return {name: ours.get(name, 0.0) - theirs.get(name, 0.0) for name in {**ours, **theirs}}


def notes_on_factors(shifts: Mapping[Hashable, Effects], first: Hashable) -> list[str]:
    """A sentence on each prior that moves the Bayes factor of `first` against some rival.

    It names the rival most hit.
    """
    on_factors = {rival: difference(shifts[first], own) for rival, own in shifts.items() if rival != first}
    notes = []
    for name in dict.fromkeys(name for own in on_factors.values() for name in own):
        by_rival = {rival: own.get(name, 0.0) for rival, own in on_factors.items()}
        rival, effect = max(by_rival.items(), key=lambda pair: abs(pair[1]))
        if abs(effect) > MATTERS:
            notes.append(
                f"The prior of '{name}' matters: its effect on the log Bayes factor of '{first}' against '{rival}' is "
                f"{effect:+.2g}, so a slightly wider one would favour '{first if effect > 0 else rival}' more."
            )
    return notes


def notes_on_score(effects: Effects) -> list[str]:
    return [
        f"The prior of '{name}' still matters after the start: its effect on the log evidence is {effect:+.2g}."
        for name, effect in effects.items()
        if abs(effect) > MATTERS
    ]


def doubts_about_potentials(effects: Effects, unlabelled: Sequence[str]) -> list[str]:
    """Nothing in a Potential of plain numbers shows whether it is a prior. It is worth asking only if it matters."""
    return [
        f"The Potential '{name}' was taken for a prior, and it bears on the result. If it is one, say so with "
        f'potentials={{"{name}": "prior"}}. If it is a likelihood, write it as an observed variable, or as a function '
        "of a pm.Data that potentials= names."
        for name in unlabelled
        if abs(effects.get(name, 0.0)) > MATTERS
    ]
