"""Guess the support of a hand-written density, and warn where a support may make the score wrong.

A PyMC distribution knows its support, but a log density that a user wrote does not. The support matters, because a
score that differentiates the density is taken on the log scale for positive data, and on the logit scale for data
between 0 and 1. If the user did not pass ``support=``, we guess it from the range of the data and from whether the
density is zero beyond that range.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pymc.logprob.transforms import Transform

from pymc_scores.checks.base import Density, Lines, Point
from pymc_scores.rules import Rule
from pymc_scores.spaces.base import Space
from pymc_scores.spaces.scales import on_scale

JUST_BEYOND = 1e-9  # The relative distance beyond 0 or 1 at which the density is evaluated to see if it ends there.


def find_support(density: Density, points: Sequence[Point], space: Space) -> Space:
    """`space` with the bounds that the density appears to have at all the `points`, the values of its parameters.

    For continuous data only the bounds 0 and 1 are tried. A density that ends elsewhere is caught by the check of
    smoothness. For integers, the lower bound may be 0 or 1, and the upper bound the largest observation.
    """
    lines = Lines(density, space)  # It picks a few numbers of the data, its `elements`, and varies each one alone.
    y = density.data

    def excludes(*values: float) -> bool:
        """Whether the density is zero or undefined at all these values, for each of a few observations."""
        grid = np.tile(np.array(values)[:, None], len(lines.elements))
        return not any(np.isfinite(lines.at_values(point, grid)).any() for point in points)

    if space.discrete:
        if y.min() == 1 and excludes(0, -1):
            lower = 1.0
        elif y.min() >= 0:
            lower = 0.0
        else:
            lower = -np.inf
        upper = float(y.max()) if excludes(y.max() + 1, y.max() + 2) else np.inf
        return replace(space, lower=lower, upper=upper)
    if y.min() > 0 and excludes(-JUST_BEYOND * y.min(), -y.min(), -y.max()):
        ends_at_one = y.max() < 1 and excludes(1 + JUST_BEYOND, 2)
        return replace(space, lower=0.0, upper=1.0 if ends_at_one else np.inf)
    return space


def guess_warnings(name: str, y: np.ndarray, space: Space, rule: Rule) -> list[str]:
    """A warning that the guessed `space` may be wrong, if the data y are all integers or none is negative.

    Only a local rule, which reads the density's slopes or ratios, gets this warning.
    """
    if y.size == 1 or not rule.is_local:
        return []
    if (y == np.round(y)).all():
        trait = "integers"
    elif (y >= 0).all():
        trait = "positive"
    else:
        return []
    return [
        f"The support of '{name}' is not declared and its data are all {trait}; it was taken to be {space}. The "
        'score depends on it, so pass support="real", "positive", "unit", "counts" or the bounds.'
    ]


def edge_warnings(name: str, space: Space, transform: Transform | None, rule: Rule) -> list[str]:
    """A warning if the rule differentiates the density on a scale where the support still has a finite bound.

    A rule that `reaches_ends`, such as the weighted Hyvärinen rule, is made for such a bound, and gets no warning.
    """
    ends = (on_scale(end, transform) for end in (space.lower, space.upper))
    if not rule.differentiates or rule.reaches_ends or not any(np.isfinite(end).any() for end in ends):
        return []
    return [
        f"'{name}' is scored on a scale on which its support {space} has an end. The score is proper there only "
        'if the density and its slope vanish at that end. Use transform="auto".'
    ]
