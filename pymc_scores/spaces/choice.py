"""From what a user passes as ``support=``, and what the models say, to one sample space."""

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

_BY_NAME = {"real": REAL, "positive": POSITIVE, "unit": UNIT, "circular": CIRCLE, "counts": COUNTS}
_BY_NAME |= {"simplex": SIMPLEX, "sphere": SPHERE}


def parse_support(support: SupportLike) -> Space:
    if isinstance(support, Space):
        return support
    if isinstance(support, str) and support in _BY_NAME:
        return _BY_NAME[support]
    if isinstance(support, range) and support.step == 1 and len(support) > 1:
        return Integers(float(support[0]), float(support[-1]))
    if isinstance(support, tuple | list) and len(support) == 2:
        lower, upper = (np.asarray(end if b is None else b, float) for b, end in zip(support, (-np.inf, np.inf)))
        if np.all(lower < upper):
            return Interval(lower, upper)
    raise ScoreError(
        f"support={support!r} is not a sample space. Use one of {list(_BY_NAME)}, a pair (lower, upper) with "
        "lower < upper, or a range of consecutive integers."
    )


def narrowest(spaces: Sequence[Space]) -> Space:
    """The sample space that several models of the same data have in common."""
    surface = next((s for s in spaces if isinstance(s, Surface)), None)
    if surface:
        least = max(np.min(surface.lower), -1)
        for other in spaces:
            around = isinstance(other, Interval) and np.max(other.lower) <= least and np.min(other.upper) >= 1
            if not around and type(other) is not type(surface):
                raise ScoreError(f"Data on {surface} cannot also be scored on {other}. Correct support=.")
        return surface
    kind = next(k for k in (Categories, Integers, Interval, Circle) if any(type(s) is k for s in spaces))
    return kind(reduce(np.maximum, (s.lower for s in spaces)), reduce(np.minimum, (s.upper for s in spaces)))


def choose_transform(transform: ScaleLike, support: Space, name: str, rule: Rule) -> Transform | None:
    """The map from the response to the scale scored. None is the identity."""
    if isinstance(transform, str) and transform == "auto":
        return support.scale if support.bounded and not support.discrete and not rule.reaches_ends else None
    if isinstance(support, Surface) and not rule.reaches_ends and (transform is not None or support.bounded):
        raise ScoreError(f"'{name}' lives on {support}, which has a scale of its own. Leave transform at 'auto'.")
    if support.discrete and transform is not None:
        raise ScoreError(f"'{name}' is discrete, so it has no other scale. Leave transform at 'auto'.")
    scale = named_transform(transform, "transform")
    if rule.reaches_ends and scale is not None and not isinstance(rule, Log):
        raise ScoreError(f"The {rule.name} score of '{name}' is on the data's own scale. Drop transform=.")
    return None if rule.reaches_ends else scale
