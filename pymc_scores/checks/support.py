"""The sample space of a density that does not declare one, and doubts about a space."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pymc.logprob.transforms import Transform

from pymc_scores.checks.base import Density, Lines, Point
from pymc_scores.rules import Rule
from pymc_scores.spaces.base import Space
from pymc_scores.spaces.scales import on_scale


def find_support(density: Density, points: Sequence[Point], space: Space) -> Space:
    """The usual support that the density keeps to. Any other edge is later found as an obstacle."""
    lines = Lines(density, space)
    y = density.data

    def excludes(*values: float) -> bool:
        grid = np.tile(np.array(values)[:, None], len(lines.elements))
        return not any(np.isfinite(lines.at_values(point, grid)).any() for point in points)

    if space.discrete:
        lower = 1.0 if y.min() == 1 and excludes(0, -1) else 0.0 if y.min() >= 0 else -np.inf
        return replace(space, lower=lower, upper=float(y.max()) if excludes(y.max() + 1, y.max() + 2) else np.inf)
    if y.min() > 0 and excludes(-1e-9 * y.min(), -y.min(), -y.max()):
        return replace(space, lower=0.0, upper=1.0 if y.max() < 1 and excludes(1 + 1e-9, 2) else np.inf)
    return space


def guess_warnings(name: str, y: np.ndarray, space: Space, rule: Rule) -> list[str]:
    """A warning if the data suggest another support than a hand-written density may have been taken to have."""
    trait = "integers" if (y == np.round(y)).all() else "positive" if (y >= 0).all() else None
    if trait is None or y.size == 1 or not rule.is_local:
        return []
    return [
        f"The support of '{name}' is not declared and its data are all {trait}; it was taken to be {space}. The "
        'score depends on it, so pass support="real", "positive", "unit", "counts" or the bounds.'
    ]


def edge_warnings(name: str, space: Space, transform: Transform | None, rule: Rule) -> list[str]:
    ends = (on_scale(end, transform) for end in (space.lower, space.upper))
    if not rule.differentiates or rule.reaches_ends or not any(np.isfinite(end).any() for end in ends):
        return []
    return [
        f"'{name}' is scored on a scale on which its support {space} has an end. The score is proper there only "
        'if the density and its slope vanish at that end. Use transform="auto".'
    ]
