"""Composite scores built from the full conditionals."""

from collections.abc import Iterable

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.rules.base import Rule


class Conditional(Rule):
    """The composite score Σᵢ S(yᵢ, Q(· | y₋ᵢ)): `rule` on each coordinate given all the others.

    Each conditional is derived from the unnormalised joint density and normalised on its own, so the joint
    normalising constant is never needed. With ``"log"`` this is the negative log pseudo-likelihood.

    Parameters
    ----------
    rule : str or Rule
        The rule for one coordinate.
    states : sequence of numbers, optional
        The values that a discrete coordinate can take. Without them, a conditional is normalised over
        the support: by a sum if that is a finite range, and by quadrature if it is continuous.

    Examples
    --------
    >>> Conditional("log", states=(-1, 1))
    Conditional(log, states=(-1, 1))
    """

    is_local = True

    def __init__(self, rule: str | Rule = "log", states: Iterable[float] | None = None) -> None:
        if isinstance(rule, Conditional) or not isinstance(rule, str | Rule):
            raise ScoreError(f"Conditional needs a rule for one coordinate, such as 'log', and got {rule!r}.")
        self.rule = rule
        self.states = None if states is None else _sorted_states(states)

    @property
    def name(self) -> str:
        return f"Conditional({self.rule}{'' if self.states is None else f', states={self.states}'})"


def _sorted_states(states: Iterable[float]) -> tuple[float, ...]:
    try:
        values = np.array(list(states), dtype=float)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not 1 < values.size == np.unique(values).size or not np.isfinite(values).all():
        raise ScoreError(
            f"states={states!r} must list two or more distinct finite numbers, such as (-1, 1) or range(5)."
        )
    return tuple(np.sort(values).astype(int if (values % 1 == 0).all() else float).tolist())
