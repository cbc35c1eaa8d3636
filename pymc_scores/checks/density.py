"""Decide whether a scoring rule may be used with a density, and raise an error if it may not.

A *local* rule, such as the Hyvärinen score, reads only the slopes or the ratios of a density. It is *proper*, which
means that it favours the true density, only if there is no *obstacle*: a kink, a jump, a point mass, a support that
moves with a parameter, or coordinates that are tied by a constraint. The log, Brier and Tsallis rules need the density
to integrate to one.

For PyMC's own distributions these facts are known, and are recorded on the sample space. A density that the user wrote
by hand is examined numerically.
"""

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
    """Refuse a density on which `rule` is not proper, or that lacks a normalising constant which is needed.

    Parameters
    ----------
    name
        The observed variable, for messages.
    space
        Its sample space, with any obstacle that is known already. An obstacle, such as `KINK`, is a phrase that follows
        the variable's name in a message.
    rule
        None for a variable that is conditioned on, and not scored.
    density, points
        A hand-written density with its data, and the values of its parameters at which to examine it. They are left out
        for one of PyMC's distributions.
    is_likelihood
        Whether a posterior will be computed from the density. Its integral must then be the same for all values of the
        parameters, even under a local rule.

    Returns
    -------
    list of str
        A note for the user if the integral could not be checked.
    """
    obstacle = space.obstacle
    # The root rule, which is for counts, weights each count by its distance from the lower end of the support.
    if isinstance(rule, Root) and not space.has_lower_end:
        obstacle = obstacle or "has a support with no lower end to count from"
    if density is not None and obstacle is None:
        obstacle = _search_for_obstacle(name, space, rule, density, points)
    may_be_on_a_surface = density is not None and obstacle == CONSTRAINED
    require_proper(name, obstacle, rule, hint=_ON_A_SURFACE if may_be_on_a_surface else "")

    must_be_one = rule is not None and not rule.is_local
    if density is None or not (must_be_one or is_likelihood):
        return []
    # A jump together with tied values suggests censoring, and an integral would miss the probability of those values.
    may_be_censored = obstacle == JUMP and len(np.unique(density.data)) < density.data.size
    if obstacle in (ATOM, CONSTRAINED) or may_be_censored:
        reason: str | None = f"it {obstacle}"
    else:
        reason = check_normaliser(density, points, space, must_be_one=must_be_one)
    return [] if reason is None else [f"The normaliser of '{name}' went unchecked: {reason}. Make sure of it yourself."]


def _search_for_obstacle(
    name: str, space: Space, rule: Rule | None, density: Density, points: Sequence[Point]
) -> str | None:
    """The obstacle of a hand-written density, worded to follow the variable's name. None if none is found."""
    if isinstance(space, Circle) and rule is not None and rule.differentiates:
        require_periodic(density, points, space)
    weight = Weight(name, rule, density.data, space) if isinstance(rule, Weighted) else None
    try:
        obstacle = find_obstacle(density, points, space, weight)
    except NO_DERIVATIVE:  # PyTensor lacks a derivative that the search needs.
        return NO_CURVATURE
    if obstacle != MOVING:
        return obstacle
    # The search shows only that the density ends somewhere. That end may be fixed, and merely undeclared.
    if weight:
        return "has a density that ends where the weight w does not vanish"
    return f"has a density that ends inside {space}: pass its fixed bounds as support=, or it {MOVING}"


def require_proper(name: str, obstacle: str | None, rule: Rule | None, hint: str = "") -> None:
    """Raise `NotProper` if the obstacle rules out this rule. The `hint` is added to the message.

    The log rule allows any obstacle. The rules that read slopes or ratios allow none. The others take no derivative of
    the density, and so allow a kink or a missing second derivative.
    """
    if obstacle is None or rule is None or isinstance(rule, Log):
        return
    if isinstance(rule, DerivativeRule | RatioRule) or obstacle not in (KINK, NO_CURVATURE):
        raise NotProper(
            f"'{name}' {obstacle}",
            f"so the {rule.name} score would not be proper, or not right. "
            'Use rule="log" with a normalised distribution; with posterior draws, use az.loo.' + hint,
        )
