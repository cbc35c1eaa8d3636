"""The score of a distribution, or of an unnormalised density, as a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.logprob.transforms import Transform
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable
from pytensor.xtensor.type import XTensorVariable

from pymc_scores.backend.sparse import without_sparse_products
from pymc_scores.checks.base import Point
from pymc_scores.checks.density import check_density
from pymc_scores.checks.independence import is_coupled
from pymc_scores.checks.support import edge_warnings, find_support, guess_warnings
from pymc_scores.checks.weights import Weight
from pymc_scores.errors import ScoreError
from pymc_scores.estimation.conditionals import SymbolicDensity, ignores_its_argument, require_unchanged, wrong_shape
from pymc_scores.estimation.data import as_outcomes, read_support, require_scorable
from pymc_scores.estimation.integrals import normalised_conditionals, power_integral
from pymc_scores.graph.distributions import log_density_of, lowered
from pymc_scores.graph.families import family, unwrap
from pymc_scores.graph.operations import dependents
from pymc_scores.graph.probing import concrete
from pymc_scores.protocol.timeline import Groups
from pymc_scores.rules import Conditional, DerivativeRule, Hyvarinen, Log, RatioRule, Root, Rule, Tsallis, Weighted
from pymc_scores.rules.choice import RuleLike, choose_rule, rule_notes, spelling
from pymc_scores.spaces.base import Space, require_inside
from pymc_scores.spaces.choice import SupportLike, choose_transform
from pymc_scores.spaces.scales import ScaleLike, change_scale, derivatives, on_scale
from pymc_scores.spaces.surface import Surface
from pymc_scores.validation import ByName, for_variable, require_known

type Dist = TensorVariable | Callable[[TensorVariable], TensorVariable]


@dataclass(frozen=True, eq=False)
class ScoreSettings:
    """How one variable is scored. It holds no graph, so it stays true when a model is copied."""

    name: str
    rule: Rule
    conditional: bool  # whether a normalised rule is applied to each coordinate given the rest
    rule_name: str
    support: Space
    states: np.ndarray | None
    transform: Transform | None
    normalised: bool
    hand_written: bool
    live_bounds: bool  # whether the ends of the support follow pm.Data
    colours: np.ndarray | None = None  # if the Hessian's sparsity was found numerically
    dense: bool = False
    copies: int = 1  # of the data, that the score holds at once, as for the nodes of a quadrature
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    # The units that the user gave to ScorePotential.
    groups: Groups = None
    block_size: int | tuple[int, ...] | None = None


@dataclass(frozen=True)
class SymbolicScore:
    """`terms` has an entry for each coordinate where the rule has one, and else for each observation."""

    terms: TensorVariable
    density: SymbolicDensity
    scoring: ScoreSettings

    @property
    def by_observation(self) -> TensorVariable:
        return self.terms.sum(tuple(range(self.density.batch_ndim, self.terms.ndim)))


def symbolic_score(
    name: str,
    dist: Dist,
    value: ArrayLike | Variable,
    rules: ByName[RuleLike],
    transforms: ByName[ScaleLike],
    support: ByName[SupportLike | None],
) -> SymbolicScore:
    """Check the pairing of density, data and rule, and build the score."""
    for argument, option in {"rule": rules, "transform": transforms, "support": support}.items():
        require_known(option, argument, [name])
    rule = rules.get(name, "auto") if isinstance(rules, Mapping) else rules
    transform = for_variable(transforms, name, "auto")
    is_distribution = isinstance(dist, Variable)
    if isinstance(dist, type) or not (callable(dist) or (is_distribution and dist.owner is not None)):
        raise ScoreError(
            f"The density of '{name}' must be a PyMC distribution, such as pm.Normal.dist(mu, sigma), or a "
            f"function from a value to its unnormalised log density; got {dist!r}."
        )
    conditional = isinstance(rule, Conditional)
    states = np.array(rule.states) if isinstance(rule, Conditional) and rule.states is not None else None
    rv = unwrap(lowered(dist)) if is_distribution else None
    if isinstance(dist, XTensorVariable) and isinstance(value, XTensorVariable):
        value = value.transpose(*dist.dims, missing_dims="ignore")
    space, hand_written = read_support(name, rv, for_variable(support, name, None), states)
    given = value
    (value, data, rounding) = as_outcomes(name, value, space, states)
    density = _density(name, dist if rv is None else rv, value, data, space)
    if hand_written:
        _require_one_for_each(density)
    guessed = not space.declared and data is not None
    if guessed:
        density.support = space = find_support(density.graph, density.probe.points[:2], space)

    binary = space.binary or (states is not None and len(states) == 2)
    asked = rule.rule if isinstance(rule, Conditional) else rule
    chosen = choose_rule(asked, space.kind, name, binary=binary, has_lower_end=space.has_lower_end)
    if space.discrete and not chosen.is_local:
        # A finite sum is no obstacle, for a single coordinate; for several, the default goes through each.
        simple = not density.event_axes or rule == "auto"
        conditional = conditional or (simple and not is_distribution)
        states = _states(name, space) if conditional and states is None else states
    if conditional and isinstance(space, Surface):
        raise ScoreError(f"On {space}, the other coordinates of '{name}' fix each one. Use rule=\"hyvarinen\".")
    if density.data is not None:
        require_scorable(name, density.data, space, states, chosen)
    if isinstance(chosen, Weighted):
        chosen = _checked_weighted(density, chosen)
    scale = _scale(name, chosen, transform, space, density.data)
    joint_rule = not chosen.is_local and not conditional
    if joint_rule and rv is None:
        raise ScoreError(
            f"The {chosen.name} score needs the normalising constant of '{name}', and a callable has none. "
            f'Use rule="hyvarinen", or pms.rules.Conditional({spelling(chosen)}), which normalises each '
            "coordinate given the rest. If it is normalised, wrap it in pm.CustomDist.dist(logp=...)."
        )
    if joint_rule and family(rv) == "Uniform":  # its ∫q² is known wherever its ends are
        space = replace(space, obstacle=None)
    scoring = ScoreSettings(
        name=name,
        rule=chosen,
        conditional=not chosen.is_local and conditional,
        rule_name=f"conditional {chosen.name}"
        if conditional and density.event_axes and not chosen.is_local
        else chosen.name,
        support=replace(space, sources=()),
        states=states,
        transform=scale,
        normalised=is_distribution,
        hand_written=hand_written,
        live_bounds=bool(space.sources),
    )
    notes = check_scoring(density, scoring, density.probe.points[:2] if hand_written else [])
    warnings = edge_warnings(name, space, scale, chosen)
    if guessed and (rv is None or family(rv) == "CustomDist") and (scale is None or space.bounded):
        warnings += guess_warnings(name, density.probe.data, space, chosen)

    if isinstance(chosen, DerivativeRule):
        terms = _derivative_terms(density, chosen, scale)
    elif isinstance(chosen, RatioRule):
        terms = _ratio_terms(density, chosen, states)
    else:
        assert isinstance(chosen, Log | Tsallis)
        terms = _normalised_terms(density, chosen, None if conditional else rv, states)
    scoring = replace(
        scoring,
        colours=density.colours,
        dense=density.dense,
        copies=density.copies,
        warnings=tuple(warnings),
        notes=(*rounding, *notes, *rule_notes(chosen)),
    )
    terms = _guarded(pt.as_tensor(terms), density, scoring, joint_rule)
    if isinstance(given, Variable) and given.dtype.startswith("float") and value.dtype == "int64":
        fractions = pt.as_tensor(given, allow_xtensor_conversion=True) % 1
        terms = require_unchanged(terms, [(fractions, 0)], f"the fact that '{name}' holds whole numbers")
    return SymbolicScore(terms, density, scoring)


def pilot_terms(density: SymbolicDensity, scoring: ScoreSettings) -> TensorVariable | None:
    """A score that is easier to minimise from afar, and has its minimum nearby, if there is one."""
    if scoring.normalised:
        return None if isinstance(scoring.rule, Log) else -density.log_density
    if scoring.support.discrete or isinstance(scoring.rule, Hyvarinen | Weighted):
        return None
    return _derivative_terms(density, Hyvarinen(), choose_transform("auto", scoring.support, scoring.name, Hyvarinen()))


def check_scoring(density: SymbolicDensity, scoring: ScoreSettings, points: Sequence[Point]) -> list[str]:
    """Refuse a density that does not suit its rule at these `points`. Returns notes on what went unchecked."""
    graph = density.graph if scoring.hand_written else None
    if graph and not density.local.elementwise and is_coupled(graph, points[0], scoring.support):
        raise ScoreError(
            f"The observations of '{density.name}' are coupled: the log density of one changes with "
            "the value of another. If they are one dependent series or field, pass a callable that "
            "sums the terms to a scalar. To condition on neighbours, read them from the data array."
        )
    rule = Conditional(scoring.rule) if scoring.conditional else scoring.rule
    return check_density(scoring.name, scoring.support, rule, graph, points)


def _checked_weighted(density: SymbolicDensity, rule: Weighted) -> Weighted:
    probe = density.probe
    if density.data is None:
        raise ScoreError(
            f"The weight w is checked at the data, and '{density.name}' has none. Pass an array or a pm.Data."
        )
    weight = Weight(density.name, rule, density.data, density.support)
    if density.support.bounded and not probe.parameters:  # or else the check waits for their estimate
        weight.doubts(probe.compile(density.derivatives()[:1]), fitted=False)
    return weight.rule


def _require_one_for_each(density: SymbolicDensity) -> None:
    probe = density.probe
    shape = np.shape(density.graph.whole(probe.points[0], probe.data))
    if shape != probe.data.shape[: density.batch_ndim]:
        raise wrong_shape(density.name, shape, probe.data.shape)


def _density(name: str, dist: Dist, value: TensorVariable, data: np.ndarray | None, space: Space) -> SymbolicDensity:
    if isinstance(dist, Variable):
        given = value
        value = _broadcast_like_logp(dist, value)
        data = data if data is None or value is given else concrete(value)
    # Copies give the graph nodes of its own, apart from any use of the same data as a predictor.
    value = value.copy()
    read = space.canonical(value) if isinstance(space, Surface) else value
    try:
        log_density = pt.as_tensor(
            log_density_of(dist, read) if isinstance(dist, Variable) else dist(read), allow_xtensor_conversion=True
        )
    except (NotImplementedError, TypeError, ValueError, IndexError) as error:
        raise ScoreError(
            f"The log density of '{name}' could not be built: {error}. A distribution's shape must fit the "
            "data's, and a callable must map one PyTensor variable to another with PyTensor operations "
            "(pytensor.sparse.dot for a sparse matrix)."
        ) from error
    if log_density not in dependents(log_density, value):
        raise ignores_its_argument(name)
    if log_density.ndim > value.ndim:
        raise wrong_shape(name, log_density.type.shape, value.type.shape)
    log_density = without_sparse_products(log_density, value)
    if isinstance(space, Surface):
        log_density = space.continued(log_density, value)
    return SymbolicDensity(name, value, pt.cast(log_density, "float64").copy(), space, data)


def _broadcast_like_logp(rv: TensorVariable, value: TensorVariable) -> TensorVariable:
    """Give each of several distributions its own copy of a value that they share."""
    try:
        log_density = log_density_of(rv, value)
    except (NotImplementedError, TypeError, ValueError, IndexError):
        return value  # reported when the density is built
    event_ndim = max(getattr(rv.owner.op, "ndim_supp", 0) or 0, value.ndim - log_density.ndim)
    template = pt.shape_padright(log_density, event_ndim)
    shared = pt.atleast_Nd(value, n=template.ndim).type.broadcastable
    if template.ndim == value.ndim and not any(a and not b for a, b in zip(shared, template.type.broadcastable)):
        return value
    return value + pt.zeros(pm.pytensorf.resolve_shapes([*template.shape]), value.dtype)


def _states(name: str, space: Space) -> np.ndarray:
    lower = np.min(space.lower)
    upper = np.max(space.upper)
    if not np.isfinite(upper - lower):
        raise ScoreError(
            f"The log, Brier and Tsallis scores of '{name}' need a sum over infinitely many counts. Use "
            'rule="root", which needs none, or list the counts that matter, as in '
            'pms.rules.Conditional("log", states=range(100)).'
        )
    return np.arange(int(lower), int(upper) + 1)


def _scale(name: str, rule: Rule, transform: ScaleLike, space: Space, data: np.ndarray | None) -> Transform | None:
    scale = choose_transform(transform, space, name, rule)
    if getattr(scale, "ndim_supp", None):
        raise ScoreError(f"The transform of '{name}' mixes its coordinates. Use one that acts on each alone.")
    if data is not None and scale is not None:
        require_inside(name, data, np.isfinite(on_scale(data, scale)), space)
    return scale


def _derivative_terms(density: SymbolicDensity, rule: DerivativeRule, scale: Transform | None) -> TensorVariable:
    u, du = density.derivatives()
    if scale is None:
        return rule.score(density.value, u, du)
    scaled = scale.forward(density.value)
    z = scaled.type()
    return rule.score(scaled, *graph_replace(change_scale(u, du, derivatives(scale.backward(z), z)), {z: scaled}))


def _normalised_terms(
    density: SymbolicDensity, rule: Log | Tsallis, joint: Variable | None, states: np.ndarray | None
) -> TensorVariable:
    """The score of the `joint` distribution, or without one, of each coordinate's conditional."""
    if joint is None:
        log_q, integral, penalty = normalised_conditionals(density, states, getattr(rule, "power", 0.0))
        return penalty + (rule.score(log_q, integral) if isinstance(rule, Tsallis) else rule.score(log_q))
    if isinstance(rule, Tsallis):
        return rule.score(density.log_density, power_integral(joint, density, rule))
    return rule.score(density.log_density)


def _ratio_terms(density: SymbolicDensity, rule: RatioRule, states: np.ndarray | None) -> TensorVariable:
    y = density.value
    support = density.support
    here = density.conditional(y)
    ratio = {}
    inside = {}
    for k in rule.offsets:
        if states is not None:
            position = pt.searchsorted(pt.constant(states), y.ravel()).reshape(y.shape) + k
            inside[k] = (position >= 0) & (position < len(states))
            other = pt.constant(states)[pt.clip(position, 0, len(states) - 1)]
        elif support.sources:  # bounds that follow pm.Data
            other = y + k
            inside[k] = pt.isfinite(disconnected_grad(density.conditional(y + k)))
        else:
            other = y + k
            inside[k] = (y + k >= support.lower) & (y + k <= support.upper)
        ratio[k] = pt.exp(density.conditional(pt.where(inside[k], other, y)) - here)
    if states is not None and isinstance(rule, Root):  # it counts along the states
        places = pt.searchsorted(pt.constant(states), y.ravel()).reshape(y.shape)
        return rule.between(0, len(states) - 1).score(places, ratio, inside)
    return rule.between(support.lower, support.upper).score(y, ratio, inside)


def _guarded(
    terms: TensorVariable, density: SymbolicDensity, scoring: ScoreSettings, joint_rule: bool
) -> TensorVariable:
    """Derivatives forget a density's checks, so restore them: invalid parameters or data cost infinity."""
    y = density.value
    support = density.support
    if terms.ndim not in (y.ndim, density.batch_ndim):
        raise ScoreError(f"The rule {scoring.rule.name} must return one score for each value of '{scoring.name}'.")
    if joint_rule:
        return terms
    valid = density.per_coordinate(pt.isfinite(disconnected_grad(density.log_density)))
    if scoring.states is not None:
        valid &= pt.eq(pt.shape_padright(y), scoring.states).any(axis=-1)
    elif support.sources and isinstance(scoring.rule, RatioRule) and not isinstance(scoring.rule, Root):
        return pt.where(valid, terms, np.inf)
    elif support.discrete or isinstance(scoring.rule, Weighted):
        valid &= (y >= support.lower) & (y <= support.upper)
    else:
        valid &= (y > support.lower) & (y < support.upper)
    return require_unchanged(pt.where(valid, terms, np.inf), support.sources, f"the bounds of '{scoring.name}'")
