"""The rule that scores each coordinate of an observation given all the others, as a pseudo-likelihood does.

The class only records the user's choice. The conditional distributions are built in `pymc_scores.estimation`.
"""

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

    is_local = True  # A local rule does without the forecast's normalising constant.

    def __init__(self, rule: str | Rule = "log", states: Iterable[float] | None = None) -> None:
        if isinstance(rule, Conditional) or not isinstance(rule, str | Rule):
            raise ScoreError(f"Conditional needs a rule for one coordinate, such as 'log', and got {rule!r}.")
        self.rule = rule
        self.states = None if states is None else _sorted_states(states)

    @property
    def name(self) -> str:
        if self.states is None:
            return f"Conditional({self.rule})"
        return f"Conditional({self.rule}, states={self.states})"


def _sorted_states(states: Iterable[float]) -> tuple[float, ...]:
    """The states in increasing order, as integers if all are whole numbers."""
    try:
        values = np.array(list(states), dtype=float)
    except (TypeError, ValueError):
        values = np.empty(0)  # An empty list is refused below.
    is_list = values.ndim == 1 and values.size > 1
    if not (is_list and np.unique(values).size == values.size and np.isfinite(values).all()):
        raise ScoreError(
            f"states={states!r} must list two or more distinct finite numbers, such as (-1, 1) or range(5)."
        )
    dtype = int if (values % 1 == 0).all() else float
    return tuple(np.sort(values).astype(dtype).tolist())
