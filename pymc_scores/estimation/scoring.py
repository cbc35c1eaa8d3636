"""Build the PyTensor graph of a score, from a density, its data and a scoring rule.

The density is a PyMC distribution, or a function that gives an unnormalised log density. `symbolic_score` settles the
sample space, the rule and the scale, checks that they suit the density, and builds the *terms*: the score of each
observation, or of each of its coordinates. There are three kinds of rule:

- A `DerivativeRule`, such as the Hyvärinen score, reads the derivatives of the log density in the data.
- A `RatioRule`, for counts, reads the ratios of the probabilities of neighbouring counts.
- `Log` and `Tsallis` need a normalised density. They score either the *joint* density of a PyMC distribution, or each
  coordinate's *conditional* density given the others, which is normalised here.

The first two kinds need no normalising constant, and are called *local*. A density is *hand-written* if it is not one
of PyMC's own. It is then checked numerically at a *probe*: the data, with a few trial values of the parameters.

The density is held as a `SymbolicDensity`. The first `batch_ndim` axes of its data run over independent observations,
and the `event_axes`, if there are any, over each observation's coordinates. Its sample space is a `Space`, whose
`sources` are the bounds that pm.set_data can move, and whose `obstacle` is any feature that makes a local rule
improper, such as a kink or a bound that depends on a parameter.
"""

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
from pymc_scores.estimation.data import read_data, read_support, require_scorable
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

CHECKED_POINTS = 2  # A hand-written density is checked at this many of the probe's values of the parameters.


@dataclass(frozen=True, eq=False)
class ScoreSettings:
    """How one variable is scored. It holds no graph, so it stays true when a model is copied."""

    name: str
    rule: Rule
    conditional: bool  # Whether a log or Tsallis rule is applied to each coordinate given the rest.
    rule_name: str  # The label for results, such as "hyvarinen" or "conditional log".
    support: Space
    states: np.ndarray | None  # The values that a discrete coordinate can take, if they are listed.
    transform: Transform | None  # The map to the scale on which the data are scored. None is the identity.
    normalised: bool  # Whether the density is a PyMC distribution, and not a plain function.
    hand_written: bool
    live_bounds: bool  # Whether the bounds of the support depend on a pm.Data, and so may change.
    # If the Hessian in the data was found to be sparse: a label for each coordinate, shared only by ones that do not
    # interact.
    colours: np.ndarray | None = None
    dense: bool = False  # Whether every coordinate of an observation is taken to interact with every other.
    copies: int = 1  # The most copies of the data that the score holds at once, as for the nodes of a quadrature.
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    # The user's arguments to ScorePotential that say which parts of the data are independent.
    groups: Groups = None
    block_size: int | tuple[int, ...] | None = None


@dataclass(frozen=True)
class SymbolicScore:
    """The graph of a score, with the density and the settings from which it was built.

    `terms` has the shape of the data if the rule scores each coordinate, and one entry for each observation otherwise.
    """

    terms: TensorVariable
    density: SymbolicDensity
    scoring: ScoreSettings

    @property
    def by_observation(self) -> TensorVariable:
        """The score of each observation: the terms, summed over its coordinates."""
        return self.terms.sum(tuple(range(self.density.batch_ndim, self.terms.ndim)))


def symbolic_score(
    name: str,
    dist: Dist,
    value: ArrayLike | Variable,
    rules: ByName[RuleLike],
    transforms: ByName[ScaleLike],
    support: ByName[SupportLike | None],
) -> SymbolicScore:
    """The score of the data `value` under `dist`. Raises a ScoreError if the rule does not suit them.

    The last three arguments are the user's ``rule=``, ``transform=`` and ``support=``. Each may be a dict with an entry
    for `name`.
    """
    for argument, option in {"rule": rules, "transform": transforms, "support": support}.items():
        require_known(option, argument, [name])
    asked = rules.get(name, "auto") if isinstance(rules, Mapping) else rules
    _require_density(name, dist)
    # `rv` is the distribution as a plain tensor, without named dims or wrappers. It is None for a function.
    rv = unwrap(lowered(dist)) if isinstance(dist, Variable) else None
    if isinstance(dist, XTensorVariable) and isinstance(value, XTensorVariable):
        value = value.transpose(*dist.dims, missing_dims="ignore")

    # Read the sample space, the data and the density. If nothing declares the space, it is guessed from the density.
    states = np.array(asked.states) if isinstance(asked, Conditional) and asked.states is not None else None
    space, hand_written = read_support(name, rv, for_variable(support, name, default=None), states)
    variable, data, rounding_notes = read_data(name, value, space, states)
    density = _density(name, dist if rv is None else rv, variable, data, space)
    if hand_written:
        _require_one_for_each(density)
    is_guessed = not space.declared and data is not None
    if is_guessed:
        space = find_support(density.graph, density.probe.points[:CHECKED_POINTS], space)
        density.support = space

    transform = for_variable(transforms, name, default="auto")
    scoring = _settings(density, rv, asked, transform, states, hand_written=hand_written)
    notes = check_scoring(density, scoring, density.probe.points[:CHECKED_POINTS] if hand_written else [])
    warnings = edge_warnings(name, space, scoring.transform, scoring.rule)
    # If the guess found no bounds, any transform is the user's own choice, and the guess then gets no warning.
    is_users_formula = rv is None or family(rv) == "CustomDist"
    if is_guessed and is_users_formula and (scoring.transform is None or space.bounded):
        warnings += guess_warnings(name, density.probe.data, space, scoring.rule)

    terms = _terms(density, scoring, rv)
    # Building the terms has shown how the coordinates interact, and how much memory the score takes.
    scoring = replace(
        scoring,
        colours=density.colours,
        dense=density.dense,
        copies=density.copies,
        warnings=tuple(warnings),
        notes=(*rounding_notes, *notes, *rule_notes(scoring.rule)),
    )
    terms = _guarded(pt.as_tensor(terms), density, scoring)
    if isinstance(value, Variable) and value.dtype.startswith("float") and variable.dtype == "int64":
        # The cast to integers would silently truncate any fractions that pm.set_data brings later.
        fractions = pt.as_tensor(value, allow_xtensor_conversion=True) % 1
        terms = require_unchanged(terms, [(fractions, 0)], f"the fact that '{name}' holds whole numbers")
    return SymbolicScore(terms, density, scoring)


def _require_density(name: str, dist: Dist) -> None:
    """Refuse anything but a function or a distribution, such as the class pm.Normal in place of pm.Normal.dist()."""
    is_distribution = isinstance(dist, Variable) and dist.owner is not None
    if isinstance(dist, type) or not (callable(dist) or is_distribution):
        raise ScoreError(
            f"The density of '{name}' must be a PyMC distribution, such as pm.Normal.dist(mu, sigma), or a "
            f"function from a value to its unnormalised log density; got {dist!r}."
        )


def _settings(
    density: SymbolicDensity,
    rv: Variable | None,
    asked: RuleLike,
    transform: ScaleLike,
    states: np.ndarray | None,
    *,
    hand_written: bool,
) -> ScoreSettings:
    """Settle the rule and the scale from what the user `asked` for. `rv` is None if the density is a plain function."""
    name = density.name
    space = density.support
    binary = space.binary or (states is not None and len(states) == 2)
    inner = asked.rule if isinstance(asked, Conditional) else asked
    rule = choose_rule(inner, space.kind, name, binary=binary, has_lower_end=space.has_lower_end)

    conditional = isinstance(asked, Conditional)
    if space.discrete and not rule.is_local:
        # A plain function of discrete data can be normalised by a sum over each coordinate's values. With several
        # coordinates that changes the score, so it is done unasked only if the user left the rule at "auto".
        if rv is None and (not density.event_axes or asked == "auto"):
            conditional = True
        if conditional and states is None:
            states = _states(name, space)
    if conditional and isinstance(space, Surface):
        raise ScoreError(f"On {space}, the other coordinates of '{name}' fix each one. Use rule=\"hyvarinen\".")
    # A local rule gives the same score on the conditionals as on the joint density, so it needs no special treatment.
    conditional = conditional and not rule.is_local

    if density.data is not None:
        require_scorable(name, density.data, space, states, rule)
    if isinstance(rule, Weighted):
        rule = _checked_weighted(density, rule)
    scale = _scale(name, rule, transform, space, density.data)
    needs_constant = not rule.is_local and not conditional
    if needs_constant and rv is None:
        raise ScoreError(
            f"The {rule.name} score needs the normalising constant of '{name}', and a callable has none. "
            f'Use rule="hyvarinen", or pms.rules.Conditional({spelling(rule)}), which normalises each '
            "coordinate given the rest. If it is normalised, wrap it in pm.CustomDist.dist(logp=...)."
        )
    if needs_constant and family(rv) == "Uniform":
        # The ∫q^(1 + power) that a Tsallis rule needs has a closed form for a Uniform, so bounds that depend on a
        # parameter do no harm.
        space = replace(space, obstacle=None)
    return ScoreSettings(
        name=name,
        rule=rule,
        conditional=conditional,
        rule_name=f"conditional {rule.name}" if conditional and density.event_axes else rule.name,
        support=replace(space, sources=()),
        states=states,
        transform=scale,
        normalised=rv is not None,
        hand_written=hand_written,
        live_bounds=bool(space.sources),
    )


def _terms(density: SymbolicDensity, scoring: ScoreSettings, rv: Variable | None) -> TensorVariable:
    """The terms of the score, by the formula for its kind of rule."""
    rule = scoring.rule
    if isinstance(rule, DerivativeRule):
        return _derivative_terms(density, rule, scoring.transform)
    if isinstance(rule, RatioRule):
        return _ratio_terms(density, rule, scoring.states)
    assert isinstance(rule, Log | Tsallis)
    if scoring.conditional:
        return _conditional_terms(density, rule, scoring.states)
    if isinstance(rule, Tsallis):
        return rule.score(density.log_density, power_integral(rv, density, rule))
    return rule.score(density.log_density)


def pilot_terms(density: SymbolicDensity, scoring: ScoreSettings) -> TensorVariable | None:
    """The terms of another score, whose minimum is easier to find from afar and makes a good starting point.

    That is the log score for a PyMC distribution, and the Hyvärinen score for a function of continuous data. Returns
    None if neither applies, or if the score is already of that kind.
    """
    if scoring.normalised:
        return None if isinstance(scoring.rule, Log) else -density.log_density
    if scoring.support.discrete or isinstance(scoring.rule, Hyvarinen | Weighted):
        return None
    scale = choose_transform("auto", scoring.support, scoring.name, Hyvarinen())
    return _derivative_terms(density, Hyvarinen(), scale)


def check_scoring(density: SymbolicDensity, scoring: ScoreSettings, points: Sequence[Point]) -> list[str]:
    """Refuse a density that does not suit its rule at the parameter values `points`.

    Returns notes for the user on whatever could not be checked.
    """
    graph = density.graph if scoring.hand_written else None
    # The numerical test is needless if the graph shows that each log density reads only the value at its own place.
    if graph and not density.local.elementwise and is_coupled(graph, points[0], scoring.support):
        raise ScoreError(
            f"The observations of '{density.name}' are coupled: the log density of one changes with "
            "the value of another. If they are one dependent series or field, pass a callable that "
            "sums the terms to a scalar. To condition on neighbours, read them from the data array."
        )
    rule = Conditional(scoring.rule) if scoring.conditional else scoring.rule
    return check_density(scoring.name, scoring.support, rule, graph, points)


def _checked_weighted(density: SymbolicDensity, rule: Weighted) -> Weighted:
    """Check the weight function of a weighted Hyvärinen rule, and return the rule under a name that identifies it."""
    probe = density.probe
    if density.data is None:
        raise ScoreError(
            f"The weight w is checked at the data, and '{density.name}' has none. Pass an array or a pm.Data."
        )
    weight = Weight(density.name, rule, density.data, density.support)
    # The weight must vanish fast enough at a bound for this density. With parameters, that is checked after the fit.
    if density.support.bounded and not probe.parameters:
        gradient, _ = density.derivatives()
        weight.doubts(probe.compile([gradient]), fitted=False)  # It refuses a weight that vanishes too slowly.
    return weight.rule


def _require_one_for_each(density: SymbolicDensity) -> None:
    """Refuse a log density that does not give exactly one value for each observation."""
    probe = density.probe
    log_densities = density.graph.whole(probe.points[0], probe.data)
    shape = np.shape(log_densities)
    if shape != probe.data.shape[: density.batch_ndim]:
        raise wrong_shape(density.name, shape, probe.data.shape)


def _density(name: str, dist: Dist, value: TensorVariable, data: np.ndarray | None, space: Space) -> SymbolicDensity:
    """Apply the distribution or the function to the data `value`, and check the graph that results."""
    if isinstance(dist, Variable):
        given = value
        value = _broadcast_like_logp(dist, value)
        if data is not None and value is not given:
            data = concrete(value)
    # The same data may also serve as a predictor. With a copy, derivatives in `value` leave that use out.
    value = value.copy()
    # On the simplex or the sphere, the density reads each row rescaled onto it, so that coordinates can vary freely.
    argument = space.canonical(value) if isinstance(space, Surface) else value
    try:
        returned = log_density_of(dist, argument) if isinstance(dist, Variable) else dist(argument)
        log_density = pt.as_tensor(returned, allow_xtensor_conversion=True)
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
        # This extends the density to rows off the surface, with one value for each observation.
        log_density = space.continued(log_density, value)
    return SymbolicDensity(name, value, pt.cast(log_density, "float64").copy(), space, data)


def _broadcast_like_logp(rv: TensorVariable, value: TensorVariable) -> TensorVariable:
    """`value`, broadcast against the distribution's parameters, so that each log density has a value of its own.

    For example, one number under a Normal with three means becomes three numbers, each with its own derivative.
    """
    try:
        log_density = log_density_of(rv, value)
    except (NotImplementedError, TypeError, ValueError, IndexError):
        return value  # The caller meets the same error, and reports it.
    event_ndim = max(getattr(rv.owner.op, "ndim_supp", 0) or 0, value.ndim - log_density.ndim)
    # The template has the shape that the value needs: that of the log density, and then the axes of one observation.
    template = pt.shape_padright(log_density, event_ndim)
    single_in_value = pt.atleast_Nd(value, n=template.ndim).type.broadcastable
    single_in_template = template.type.broadcastable
    # The value is stretched if it has length 1 along an axis on which the template does not.
    is_stretched = any(own and not wanted for own, wanted in zip(single_in_value, single_in_template))
    if template.ndim == value.ndim and not is_stretched:
        return value
    return value + pt.zeros(pm.pytensorf.resolve_shapes([*template.shape]), value.dtype)


def _states(name: str, space: Space) -> np.ndarray:
    """All the integers of a discrete space, which must be finite."""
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
    """The map to the scale on which the data are scored, checked against the data. None is the identity."""
    scale = choose_transform(transform, space, name, rule)
    # A PyMC transform with `ndim_supp` above 0, such as the simplex transform, acts on whole vectors.
    if getattr(scale, "ndim_supp", None):
        raise ScoreError(f"The transform of '{name}' mixes its coordinates. Use one that acts on each alone.")
    if data is not None and scale is not None:
        require_inside(name, data, np.isfinite(on_scale(data, scale)), space)
    return scale


def _derivative_terms(density: SymbolicDensity, rule: DerivativeRule, scale: Transform | None) -> TensorVariable:
    """The score of each coordinate, from the first two derivatives u and du of the log density on the `scale`."""
    u, du = density.derivatives()
    if scale is None:
        return rule.score(density.value, u, du)
    # The chain rule needs the derivatives of the inverse map y(z). They are taken in a stand-in for the scaled data.
    scaled = scale.forward(density.value)
    z = scaled.type()
    in_z = change_scale(u, du, derivatives(scale.backward(z), z))
    scaled_u, scaled_du = graph_replace(in_z, {z: scaled})
    return rule.score(scaled, scaled_u, scaled_du)


def _conditional_terms(density: SymbolicDensity, rule: Log | Tsallis, states: np.ndarray | None) -> TensorVariable:
    """The score of each coordinate under its density given the others. It is infinite if that cannot be normalised."""
    # `integral` is ∫q^(1 + power), which only a Tsallis rule needs. `penalty` is zero unless a quadrature has failed.
    log_q, integral, penalty = normalised_conditionals(density, states, power=getattr(rule, "power", 0.0))
    terms = rule.score(log_q, integral) if isinstance(rule, Tsallis) else rule.score(log_q)
    return penalty + terms


def _ratio_terms(density: SymbolicDensity, rule: RatioRule, states: np.ndarray | None) -> TensorVariable:
    """The score of each count y, from the ratios q(y + k)/q(y) for the rule's offsets k.

    If the `states` are listed, y + k stands for the state that lies k places further along the list.
    """
    y = density.value
    support = density.support
    at_data = density.conditional(y)  # Entry i of conditional(v) is log q with coordinate i alone set to v[i].
    ratio = {}
    inside = {}
    for k in rule.offsets:
        if states is not None:
            place = _place_among(states, y) + k
            inside[k] = (place >= 0) & (place < len(states))
            neighbour = pt.constant(states)[pt.clip(place, 0, len(states) - 1)]
        elif support.sources:
            # pm.set_data may move the bounds, so the density itself is asked where the support ends.
            neighbour = y + k
            inside[k] = pt.isfinite(disconnected_grad(density.conditional(y + k)))
        else:
            neighbour = y + k
            inside[k] = (y + k >= support.lower) & (y + k <= support.upper)
        ratio[k] = pt.exp(density.conditional(pt.where(inside[k], neighbour, y)) - at_data)
    # `between` gives the rule for the counts between two bounds.
    if states is not None and isinstance(rule, Root):
        # The root rule's weights depend on the count itself, for which the place in the list stands.
        return rule.between(0, len(states) - 1).score(_place_among(states, y), ratio, inside)
    return rule.between(support.lower, support.upper).score(y, ratio, inside)


def _place_among(states: np.ndarray, y: TensorVariable) -> TensorVariable:
    """The index of each value of y in the sorted array `states`."""
    return pt.searchsorted(pt.constant(states), y.ravel()).reshape(y.shape)


def _guarded(terms: TensorVariable, density: SymbolicDensity, scoring: ScoreSettings) -> TensorVariable:
    """The terms, made infinite wherever the parameters are invalid or the data lie outside the support.

    A log density is −inf there, but its derivatives and ratios may well be finite.
    """
    y = density.value
    support = density.support
    if terms.ndim not in (y.ndim, density.batch_ndim):
        raise ScoreError(f"The rule {scoring.rule.name} must return one score for each value of '{scoring.name}'.")
    if not scoring.rule.is_local and not scoring.conditional:
        return terms  # They hold the log density itself, with its own checks.
    valid = density.per_coordinate(pt.isfinite(disconnected_grad(density.log_density)))
    if scoring.states is not None:
        valid &= pt.eq(pt.shape_padright(y), scoring.states).any(axis=-1)
    elif support.sources and isinstance(scoring.rule, RatioRule) and not isinstance(scoring.rule, Root):
        # These terms use no stored bound, so they stay right when pm.set_data moves the bounds.
        return pt.where(valid, terms, np.inf)
    elif support.discrete or isinstance(scoring.rule, Weighted):
        valid &= (y >= support.lower) & (y <= support.upper)
    else:
        valid &= (y > support.lower) & (y < support.upper)
    return require_unchanged(pt.where(valid, terms, np.inf), support.sources, f"the bounds of '{scoring.name}'")
