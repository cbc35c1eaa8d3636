"""The score of a distribution, or of an unnormalised density, as a graph."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable
from pytensor.xtensor.type import XTensorVariable

from pymc_scores.backend.sparse import without_sparse_products
from pymc_scores.errors import ScoreError
from pymc_scores.estimation import audit
from pymc_scores.estimation.conditionals import Density, ignores_its_argument, require_unchanged
from pymc_scores.estimation.data import as_outcomes, read_support, require_inside, support_warnings
from pymc_scores.estimation.integrals import normalised_conditionals, squared_norm
from pymc_scores.estimation.locality import dependents
from pymc_scores.graph.distributions import log_density_of, lowered
from pymc_scores.graph.families import KINK, MOVING, Space, family, unwrap
from pymc_scores.graph.probing import concrete
from pymc_scores.rules import Brier, Conditional, DerivativeRule, Hyvarinen, Log, RatioRule, Rule
from pymc_scores.rules.choice import choose_rule
from pymc_scores.spaces.scales import Unbounded, choose_transform


@dataclass(frozen=True, eq=False)
class Scoring:
    """How one variable is scored. It holds no graph, so it stays true when a model is copied."""

    name: str
    rule: Rule
    rule_name: str
    support: Space
    states: np.ndarray | None
    transform: Transform | None
    normalised: bool
    hand_written: bool
    live_bounds: bool  # whether the ends of the support follow pm.Data
    colours: np.ndarray | None = None  # if the Hessian's sparsity was found numerically
    dense: bool = False
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class SymbolicScore:
    """`terms` has an entry for each coordinate where the rule has one, and else for each observation."""

    terms: TensorVariable
    density: Density
    scoring: Scoring

    @property
    def by_observation(self) -> TensorVariable:
        return self.terms.sum(tuple(range(self.density.batch_ndim, self.terms.ndim)))


def symbolic_score(name: str, dist: Any, value: Any, rule: Any, transform: Any, support: Any) -> SymbolicScore:
    """Check the pairing of density, data and rule, and build the score."""
    rule, transform = option_for(name, "rule", rule, "auto"), option_for(name, "transform", transform, "auto")
    is_distribution = isinstance(dist, Variable)
    if isinstance(dist, type) or not (callable(dist) or (is_distribution and dist.owner is not None)):
        raise ScoreError(
            f"The density of '{name}' must be a PyMC distribution, such as pm.Normal.dist(mu, sigma), or a "
            f"function from a value to its unnormalised log density; got {dist!r}."
        )
    conditional = isinstance(rule, Conditional)
    states = np.array(rule.states) if conditional and rule.states is not None else None
    rv = unwrap(lowered(dist)) if is_distribution else None
    if isinstance(dist, XTensorVariable) and isinstance(value, XTensorVariable):
        value = value.transpose(*dist.dims, missing_dims="ignore")
    space, hand_written = read_support(name, rv, option_for(name, "support", support, None), states)
    value, data = as_outcomes(name, value, space, states)
    density = _density(name, dist if rv is None else rv, value, data, space)

    binary = space.binary or (states is not None and len(states) == 2)
    chosen = choose_rule(rule.rule if conditional else rule, space.kind, name, binary=binary)
    if space.discrete and isinstance(chosen, Log | Brier):
        # A finite sum is no obstacle, for a single coordinate; for several, the default goes through each.
        simple = not density.event_axes or rule == "auto"
        conditional = conditional or (simple and not is_distribution)
        states = _states(name, space) if conditional and states is None else states
    if density.data is not None:
        require_inside(name, density.data, space, states, chosen)
    scale = _scale(name, chosen, transform, space, density.data)
    joint_rule = isinstance(chosen, Log | Brier) and not conditional
    _require_valid(density, chosen, joint_rule, rv)
    if hand_written:
        audit.require_shape(density)
        audit.require_independent(density)
    scoring = Scoring(
        name=name,
        rule=chosen,
        rule_name=f"conditional {chosen.name}"
        if conditional and density.event_axes and isinstance(chosen, Log | Brier)
        else chosen.name,
        support=replace(space, sources=()),
        states=states,
        transform=scale,
        normalised=is_distribution,
        hand_written=hand_written,
        live_bounds=bool(space.sources),
    )
    audit_density(density, scoring)
    if hand_written and joint_rule:
        audit.require_normalised(density)

    if isinstance(chosen, DerivativeRule):
        terms = _derivative_terms(density, chosen, scale)
    elif isinstance(chosen, RatioRule):
        terms = _ratio_terms(density, chosen, states)
    else:
        assert isinstance(chosen, Log | Brier)
        terms = _normalised_terms(density, chosen, None if conditional else rv, states)
    scoring = replace(
        scoring,
        colours=density.colours,
        dense=density.dense,
        warnings=tuple(support_warnings(name, space, density.data, scale, chosen)),
    )
    return SymbolicScore(_guarded(pt.as_tensor(terms), density, scoring, joint_rule), density, scoring)


def pilot_terms(density: Density, scoring: Scoring) -> TensorVariable | None:
    """A score that is easier to minimise from afar, and has its minimum nearby, if there is one."""
    if scoring.normalised:
        return None if isinstance(scoring.rule, Log) else -density.log_density
    if scoring.support.discrete or isinstance(scoring.rule, Hyvarinen):
        return None
    return _derivative_terms(density, Hyvarinen(), choose_transform("auto", scoring.support, scoring.name))


def option_for(name: str, option: str, given: Any, default: Any) -> Any:
    """Read an option that may be a dict by variable name."""
    if not isinstance(given, Mapping):
        return given
    if set(given) - {name}:
        raise ScoreError(f"{option}= names {list(given)}, but the only variable here is '{name}'.")
    return given.get(name, default)


def audit_density(density: Density, scoring: Scoring) -> None:
    """Refuse a hand-written density on which the derivatives would give a plausible wrong number."""
    if not (scoring.hand_written and isinstance(scoring.rule, DerivativeRule)):
        return
    support, scale = scoring.support, scoring.transform
    if support.kind == "circular":
        audit.require_periodic(density)
        scale = Unbounded(-np.pi, np.pi) if np.abs(density.probe.data).max() < np.pi else None
    elif scale is None and not support.declared and (density.probe.data > 0).all():
        scale = choose_transform("log", support, scoring.name)  # its edge at zero has a warning of its own
    if obstacle := audit.obstacle_to_derivatives(density, scale):
        if obstacle == MOVING:
            obstacle = f"has a density that ends inside {support}: pass its fixed bounds as support=, or it {MOVING}"
        raise _not_smooth(scoring.name, obstacle, scoring.rule)


def _density(name: str, dist: Any, value: TensorVariable, data: np.ndarray | None, space: Space) -> Density:
    if isinstance(dist, Variable):
        given, value = value, _broadcast_like_logp(dist, value)
        data = data if data is None or value is given else concrete(value)
    # Copies give the graph nodes of its own, apart from any use of the same data as a predictor.
    value = value.copy()
    try:
        log_density = pt.as_tensor(
            log_density_of(dist, value) if isinstance(dist, Variable) else dist(value),
            allow_xtensor_conversion=True,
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
        raise audit.wrong_shape(name, log_density.type.shape, value.type.shape)
    log_density = without_sparse_products(log_density, value)
    return Density(name, value, pt.cast(log_density, "float64").copy(), space, data)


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
    lower, upper = np.min(space.lower), np.max(space.upper)
    if not np.isfinite(upper - lower):
        raise ScoreError(
            f"The log and Brier scores of '{name}' need a sum over infinitely many counts. Use "
            'rule="hyvarinen", which needs none, or list the counts that matter, as in '
            'pms.rules.Conditional("log", states=range(100)).'
        )
    return np.arange(int(lower), int(upper) + 1)


def _scale(name: str, rule: Rule, transform: Any, space: Space, data: np.ndarray | None) -> Transform | None:
    scale = choose_transform(transform, space, name)
    automatic = isinstance(transform, str) and transform == "auto"
    if not isinstance(rule, DerivativeRule):
        if scale is not None and not automatic and not isinstance(rule, Log):
            raise ScoreError(f"The {rule.name} score of '{name}' is on the data's own scale. Drop transform=.")
        return None
    if getattr(scale, "ndim_supp", None):
        raise ScoreError(f"The transform of '{name}' mixes its coordinates. Use one that acts on each alone.")
    if data is not None and not np.isfinite(audit.on_scale(data, scale)).all():
        raise ScoreError(f"'{name}' has values outside the domain of its transform. Use transform=\"auto\".")
    return scale


def _require_valid(density: Density, rule: Rule, joint_rule: bool, rv: Variable | None) -> None:
    name, obstacle = density.name, density.support.obstacle
    if joint_rule and rv is None:
        raise ScoreError(
            f"The {rule.name} score needs the normalising constant of '{name}', and a callable has none. "
            f'Use rule="hyvarinen", or pms.rules.Conditional("{rule.name}"), which normalises each '
            "coordinate given the rest. If it is normalised, wrap it in pm.CustomDist.dist(logp=...)."
        )
    if obstacle is None or (joint_rule and isinstance(rule, Log)):
        return
    closed_form = obstacle == MOVING and joint_rule and family(rv) == "Uniform"
    if not closed_form and (obstacle != KINK or isinstance(rule, DerivativeRule)):
        raise _not_smooth(name, obstacle, rule)


def _not_smooth(name: str, obstacle: str, rule: Rule) -> ScoreError:
    return ScoreError(
        f"'{name}' {obstacle}, so the rule {rule.name} would give a wrong number. Use rule=\"log\" with a "
        "normalised distribution, or a smooth density on a fixed support."
    )


def _derivative_terms(density: Density, rule: DerivativeRule, scale: Transform | None) -> TensorVariable:
    u, du = density.derivatives()
    if scale is None:
        return rule.score(density.value, u, du)
    # The chain rule for log q(y(z)) + log |y′(z)|.
    scaled = scale.forward(density.value)
    z = scaled.type()

    def derivative(f: TensorVariable) -> TensorVariable:
        return pt.grad(f.sum(), z, disconnected_inputs="ignore")

    slope = derivative(scale.backward(z))
    jacobian_slope = derivative(scale.log_jac_det(z))
    u_z = u * slope + jacobian_slope
    du_z = (du * slope + u * jacobian_slope) * slope + derivative(jacobian_slope)
    return rule.score(scaled, *graph_replace([u_z, du_z], {z: scaled}))


def _normalised_terms(
    density: Density, rule: Log | Brier, joint: Variable | None, states: np.ndarray | None
) -> TensorVariable:
    """The score of the `joint` distribution, or without one, of each coordinate's conditional."""
    if joint is None:
        log_q, norm, penalty = normalised_conditionals(density, states, isinstance(rule, Brier))
        return penalty + (rule.score(log_q, norm) if isinstance(rule, Brier) else rule.score(log_q))
    if isinstance(rule, Brier):
        return rule.score(density.log_density, squared_norm(joint, density))
    return rule.score(density.log_density)


def _ratio_terms(density: Density, rule: RatioRule, states: np.ndarray | None) -> TensorVariable:
    y, support = density.value, density.support
    here = density.conditional(y)
    ratio, inside = {}, {}
    for k in rule.offsets:
        if states is not None:
            position = pt.searchsorted(pt.constant(states), y.ravel()).reshape(y.shape) + k
            inside[k] = (position >= 0) & (position < len(states))
            other = pt.constant(states)[pt.clip(position, 0, len(states) - 1)]
        elif support.sources:  # bounds that follow pm.Data
            other, inside[k] = y + k, pt.isfinite(disconnected_grad(density.conditional(y + k)))
        else:
            other, inside[k] = y + k, (y + k >= support.lower) & (y + k <= support.upper)
        ratio[k] = pt.exp(density.conditional(pt.where(inside[k], other, y)) - here)
    return rule.score(y, ratio, inside)


def _guarded(terms: TensorVariable, density: Density, scoring: Scoring, joint_rule: bool) -> TensorVariable:
    """Derivatives forget a density's checks, so restore them: invalid parameters or data cost infinity."""
    y, support = density.value, density.support
    if terms.ndim not in (y.ndim, density.batch_ndim):
        raise ScoreError(f"The rule {scoring.rule.name} must return one score for each value of '{scoring.name}'.")
    if joint_rule:
        return terms
    valid = density.per_coordinate(pt.isfinite(disconnected_grad(density.log_density)))
    if scoring.states is not None:
        valid &= pt.eq(pt.shape_padright(y), scoring.states).any(axis=-1)
    elif support.sources and isinstance(scoring.rule, RatioRule):
        return pt.where(valid, terms, np.inf)
    elif support.discrete:
        valid &= (y >= support.lower) & (y <= support.upper)
    else:
        valid &= (y > support.lower) & (y < support.upper)
    return require_unchanged(pt.where(valid, terms, np.inf), support.sources, f"the bounds of '{scoring.name}'")
