"""The one verdict on a density, whether it is compared or fitted."""

from collections.abc import Sequence

import numpy as np

from pymc_scores.checks.base import NO_DERIVATIVE, Density, Point
from pymc_scores.checks.normaliser import check_normaliser
from pymc_scores.checks.smoothness import find_obstacle, require_periodic
from pymc_scores.checks.weights import Weight
from pymc_scores.errors import NotProper
from pymc_scores.rules import DerivativeRule, Log, RatioRule, Root, Rule, Weighted
from pymc_scores.spaces.base import ATOM, CONSTRAINED, JUMP, KINK, MOVING, NO_CURVATURE, Space
from pymc_scores.spaces.circle import Circle

_ON_A_SURFACE = ' For shares pass support="simplex", and for directions support="sphere".'


def check_density(
    name: str,
    space: Space,
    rule: Rule | None,
    density: Density | None = None,
    points: Sequence[Point] = (),
    *,
    is_likelihood: bool = False,
) -> list[str]:
    """Refuse a density on which `rule` is not proper, or that lacks a normaliser which is needed.

    For one of PyMC's distributions, `space` says it all. A hand-written `density` is examined at the `points`.
    The rule is None for a variable that is only conditioned on. A density that `is_likelihood` may lack a constant,
    but nothing that depends on a parameter. Returns a note on whatever went unchecked.
    """
    obstacle = space.obstacle
    if isinstance(rule, Root) and not space.has_lower_end:
        obstacle = obstacle or "has a support with no lower end to count from"
    if density is not None and obstacle is None:
        if isinstance(space, Circle) and rule is not None and rule.differentiates:
            require_periodic(density, points, space)
        weight = Weight(name, rule, density.data, space) if isinstance(rule, Weighted) else None
        try:
            obstacle = find_obstacle(density, points, space, weight)
        except NO_DERIVATIVE:
            obstacle = NO_CURVATURE
        if obstacle == MOVING and weight:
            obstacle = "has a density that ends where the weight w does not vanish"
        elif obstacle == MOVING:
            obstacle = f"has a density that ends inside {space}: pass its fixed bounds as support=, or it {MOVING}"
    may_be_on_a_surface = density is not None and obstacle == CONSTRAINED
    require_proper(name, obstacle, rule, _ON_A_SURFACE if may_be_on_a_surface else "")

    exactly = rule is not None and not rule.is_local
    if density is None or not (exactly or is_likelihood):
        return []
    # Tied values at a jump are censored ones, whose probability no integral would count.
    if obstacle in (ATOM, CONSTRAINED) or (obstacle == JUMP and len(np.unique(density.data)) < density.data.size):
        reason: str | None = f"it {obstacle}"
    else:
        reason = check_normaliser(density, points, space, exactly)
    return [] if reason is None else [f"The normaliser of '{name}' went unchecked: {reason}. Make sure of it yourself."]


def require_proper(name: str, obstacle: str | None, rule: Rule | None, hint: str = "") -> None:
    """The log rule bears any obstacle, a rule that integrates the density bears a kink, and a local rule none."""
    if obstacle is None or rule is None or isinstance(rule, Log):
        return
    if isinstance(rule, DerivativeRule | RatioRule) or obstacle not in (KINK, NO_CURVATURE):
        raise NotProper(
            f"'{name}' {obstacle}",
            f"so the {rule.name} score would not be proper, or not right. "
            'Use rule="log" with a normalised distribution; with posterior draws, use az.loo.' + hint,
        )
