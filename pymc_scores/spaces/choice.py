"""Choose a variable's sample space, and the scale on which it is scored, from the user's arguments.

`parse_support` reads ``support=``, and `narrowest` combines the spaces that several models give to the same data.
`choose_transform` reads ``transform=``: a rule that differentiates the density needs a space without edges, so positive
data, for example, are scored on the log scale by default.

A `Surface` is the simplex or the sphere, on which a constraint ties the coordinates of each observation.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike
from pymc.logprob.transforms import Transform

from pymc_scores.errors import ScoreError
from pymc_scores.rules import Log, Rule
from pymc_scores.spaces.base import Space
from pymc_scores.spaces.circle import CIRCLE, Circle
from pymc_scores.spaces.integers import COUNTS, Categories, Integers
from pymc_scores.spaces.interval import POSITIVE, REAL, UNIT, Interval
from pymc_scores.spaces.scales import ScaleLike, named_transform
from pymc_scores.spaces.simplex import SIMPLEX
from pymc_scores.spaces.sphere import SPHERE
from pymc_scores.spaces.surface import Surface

type SupportLike = str | range | tuple[ArrayLike | None, ArrayLike | None] | Space

_BY_NAME = {
    "real": REAL,
    "positive": POSITIVE,
    "unit": UNIT,
    "circular": CIRCLE,
    "counts": COUNTS,
    "simplex": SIMPLEX,
    "sphere": SPHERE,
}


def parse_support(support: SupportLike) -> Space:
    """The space that a name, a range of integers or a pair of bounds stands for. A bound of None is infinite."""
    if isinstance(support, Space):
        return support
    if isinstance(support, str) and support in _BY_NAME:
        return _BY_NAME[support]
    if isinstance(support, range) and support.step == 1 and len(support) > 1:
        return Integers(float(support[0]), float(support[-1]))
    if isinstance(support, tuple | list) and len(support) == 2:
        lower = np.asarray(-np.inf if support[0] is None else support[0], float)
        upper = np.asarray(np.inf if support[1] is None else support[1], float)
        if np.all(lower < upper):
            return Interval(lower, upper)
    raise ScoreError(
        f"support={support!r} is not a sample space. Use one of {list(_BY_NAME)}, a pair (lower, upper) with "
        "lower < upper, or a range of consecutive integers."
    )


def narrowest(spaces: Sequence[Space]) -> Space:
    """The intersection of the sample spaces that several models give to the same data."""
    surface = next((space for space in spaces if isinstance(space, Surface)), None)
    if surface:
        for other in spaces:
            if type(other) is not type(surface) and not _encloses(other, surface):
                raise ScoreError(f"Data on {surface} cannot also be scored on {other}. Correct support=.")
        return surface
    # If the spaces are of different classes, the first in this list is taken.
    classes = {type(space) for space in spaces}
    space_class = next(own for own in (Categories, Integers, Interval, Circle) if own in classes)
    lower = reduce(np.maximum, (space.lower for space in spaces))
    upper = reduce(np.minimum, (space.upper for space in spaces))
    return space_class(lower, upper)


def _encloses(space: Space, surface: Surface) -> bool:
    """Whether `space` is an interval that holds every coordinate: from 0 to 1 on a simplex, or −1 to 1 on a sphere."""
    least = max(np.min(surface.lower), -1)
    return bool(isinstance(space, Interval) and np.max(space.lower) <= least and np.min(space.upper) >= 1)


def choose_transform(transform: ScaleLike, support: Space, name: str, rule: Rule) -> Transform | None:
    """The map from the values of the variable `name` to the scale on which they are scored. None is the identity.

    A rule that `reaches_ends`, such as the log or the Brier score, always stays on the data's own scale. A
    transform makes no difference between models under the log score, so that rule ignores one. The others refuse it.
    `support.scale` maps a bounded space onto one without edges.
    """
    if isinstance(transform, str) and transform == "auto":
        has_edge = support.bounded and not support.discrete
        return support.scale if has_edge and not rule.reaches_ends else None
    # A surface takes no transform of the user's. The simplex has edges, so it cannot do without its own either.
    if isinstance(support, Surface) and not rule.reaches_ends and (transform is not None or support.bounded):
        raise ScoreError(f"'{name}' lives on {support}, which has a scale of its own. Leave transform at 'auto'.")
    if support.discrete and transform is not None:
        raise ScoreError(f"'{name}' is discrete, so it has no other scale. Leave transform at 'auto'.")
    scale = named_transform(transform, "transform")
    if rule.reaches_ends and scale is not None and not isinstance(rule, Log):
        raise ScoreError(f"The {rule.name} score of '{name}' is on the data's own scale. Drop transform=.")
    return None if rule.reaches_ends else scale
