"""Make all the models of the same data use one scoring rule, one sample space and one scale.

A local rule, such as Hyvärinen's, reads derivatives of the predictive density, so its value changes with the scale of
the data. Suppose that one model takes incomes as Gamma and another as Normal. The first has the support (0, ∞) and the
second the whole line. Both are then scored on the narrower support, which by default means on the scale of log income.

Three forms of the data appear here. v is the variable that a model observes. y is the response that the models have in
common, which differs from v only if response= says that v is a function of it. z is y on the scale that is scored.
A `Candidate` is one model as it was read, and an `Outcome` records the choices for one of its variables.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from pymc_scores.backend.compiled import evaluate
from pymc_scores.checks.support import edge_warnings, guess_warnings
from pymc_scores.checks.weights import Weight
from pymc_scores.errors import NotProper, ScoreError, about, for_each, inside_graph
from pymc_scores.graph.factors import Observed
from pymc_scores.graph.families import family
from pymc_scores.predictive.options import Reading
from pymc_scores.predictive.read.candidate import Candidate, Candidates
from pymc_scores.predictive.read.outcomes import Outcome
from pymc_scores.results.pairing import different_data, different_spaces, incomparable, matching
from pymc_scores.rules import Log, Rule, Weighted
from pymc_scores.rules.choice import RuleLike, choose_rule, rule_notes
from pymc_scores.spaces.base import Space, require_inside
from pymc_scores.spaces.choice import SupportLike, choose_transform, narrowest, parse_support
from pymc_scores.spaces.responses import Monotone
from pymc_scores.spaces.scales import ScaleLike, SquareRoot, derivatives, on_scale
from pymc_scores.spaces.surface import Surface
from pymc_scores.validation import ByName, for_variable, require_known, same_values


@dataclass(frozen=True, eq=False)
class _Response:
    """One model's view of a scored variable."""

    variable: str  # the model's name for it
    y: np.ndarray
    support: Space  # of y under this model, with flat arrays as its bounds


def agree(models: Candidates, rule: RuleLike, reading: Reading) -> Candidates:
    """The models with their outcomes filled in. It refuses models that cannot score the same data in the same way."""
    transform = reading.transform
    require_known(transform, "transform", (name for m in models.values() for name in m.names))
    require_known(reading.support, "support", (name for m in models.values() for name in m.observed))
    for_each(models, lambda _, model: _require_no_censoring(model, rule, reading))
    untransformed = [o.data for m in models.values() for o in m.scored if m.responses[o.name] is None]
    models = for_each(models, lambda _, model: _with_inverses(model, untransformed))

    first = next(iter(models))
    outcomes: dict[Hashable, list[Outcome]] = {name: [] for name in models}
    for responses in _matched_responses(models, reading.support):
        for name, own in responses.items():
            # A model's peers are those with the same y, itself included. Any others are refused below.
            peers = {other: response for other, response in responses.items() if same_values(own.y, response.y)}
            for other, response in peers.items():
                _require_same_kind(name, own, other, response)
            # A transform given under one model's name for the variable holds for the others too.
            scale: ScaleLike = "auto"
            for response in [*peers.values(), own]:
                scale = for_variable(transform, response.variable, scale)
            with about(name):
                outcome = _outcome(models[name], own, [peer.support for peer in peers.values()], rule, scale)
            outcomes[name].append(outcome)

            # An outcome's `space` is a label for as much of its sample space as affects the score.
            reference = outcomes[first][-1]
            if not same_values(reference.z, outcome.z):
                raise incomparable(first, name, different_data(own.variable, reference.z.size, outcome.z.size))
            if reference.space != outcome.space:
                raise incomparable(first, name, different_spaces(own.variable, reference.space, outcome.space))
    return for_each(models, lambda name, model: _checked(model, outcomes[name], transform))


def _matched_responses(models: Candidates, support: ByName[SupportLike | None]) -> list[dict[Hashable, _Response]]:
    """For each scored variable, every model's view of it. Variables are matched by name, or else by position."""
    first, reference = next(iter(models.items()))
    reference_names = [o.name for o in reference.scored]
    matched: list[dict[Hashable, _Response]] = [{} for _ in reference_names]
    for name, model in models.items():
        if len(model.scored) != len(matched):
            raise incomparable(first, name, "they observe different numbers of variables. Choose with var_names=.")
        with about(name), inside_graph(model.names):
            places = matching(reference_names, [o.name for o in model.scored])
            for responses, place in zip(matched, places):
                responses[name] = _common_response(model, model.scored[place], support)
    return matched


def _require_same_kind(name: Hashable, own: _Response, other_name: Hashable, other: _Response) -> None:
    """Refuse a discrete model beside a continuous one, and one on a simplex or sphere beside one that is not."""
    ours = own.support
    theirs = other.support
    if theirs.discrete != ours.discrete:
        kinds = ("discrete" if space.discrete else "continuous" for space in (ours, theirs))
        raise incomparable(name, other_name, different_spaces(own.variable, *kinds))
    if theirs.kind != ours.kind and (isinstance(theirs, Surface) or isinstance(ours, Surface)):
        cause = f"one has '{own.variable}' on {ours} and the other on {theirs}, which differ in dimension."
        raise incomparable(name, other_name, f"{cause} Write both as densities of whole rows.")


def _require_no_censoring(model: Candidate, rule: RuleLike, reading: Reading) -> None:
    """Refuse a separate term for censored rows, except under the prequential log score of all the variables."""
    is_log_rule = rule == "log" or isinstance(rule, Log)
    if is_log_rule and model.kind != "joint" and reading.var_names is None:
        return
    for name, observed in model.observed.items():
        if observed.is_censored:
            raise NotProper(
                f"'{name}' holds censored rows",
                "so the events alone are a biased sample. Score all rows by the prequential score, with "
                'rule="log" and without var_names=.',
            )


def _with_inverses(model: Candidate, untransformed: list[np.ndarray]) -> Candidate:
    """The model with a numerical inverse for each function that the user gave in response=.

    `untransformed` holds the data of the variables without a response=, which show where the inverse must lie.
    """
    fitted = {}
    for o in model.scored:
        response = model.responses[o.name]
        if isinstance(response, Monotone):
            fitted[o.name] = response.fitted(o.name, o.data, untransformed)
    return model.updated(responses=model.responses | fitted) if fitted else model


def _checked(model: Candidate, outcomes: list[Outcome], transform: ByName[ScaleLike]) -> Candidate:
    """The model with these outcomes and their warnings, once its densities and data are found to suit them."""
    # `check` refuses a density on which its rule is not proper, and otherwise returns notes for the user.
    notes = model.check({o.observed.name: o.rule for o in outcomes})
    warnings = []
    for outcome in outcomes:
        o = outcome.observed
        _require_inside(outcome, model.responses[o.name])
        # A support is `declared` if it is known, from a PyMC distribution or from support=.
        hand_written = not o.support.declared and (o.dist is None or family(o.dist) == "CustomDist")
        if hand_written and o.name not in model.stated:  # Without a support= from the user, its support is a guess.
            warnings += guess_warnings(o.name, o.data, model.supports[o.name], outcome.rule)
        warnings += edge_warnings(o.name, outcome.support, outcome.transform, outcome.rule)
    notes += [note for o in outcomes for note in rule_notes(o.rule)]
    return model.updated(
        outcomes=outcomes, warnings=warnings, unit_warnings=_unit_warnings(outcomes, transform), notes=notes
    )


def _common_response(model: Candidate, o: Observed, given: ByName[SupportLike | None]) -> _Response:
    """The response y behind an observed variable, and its support under this model, narrowed by any `given` one."""
    support = model.supports[o.name]
    y = o.data
    lower = support.lower
    upper = support.upper
    response = model.responses[o.name]  # This is the map from y to v, or None if they are the same.
    stated = for_variable(given, o.name, None)
    if response is not None:
        stated_space = None if stated is None else parse_support(stated)
        if isinstance(support, Surface) or isinstance(stated_space, Surface):
            raise ScoreError(f"'{o.name}' holds shares or directions, which have a scale of their own. Drop response=.")
        y = on_scale(y, response, backward=True)
        if support.discrete or not same_values(o.data, on_scale(y, response)):
            raise ScoreError(
                f"'{o.name}' cannot be that function of a response: it is discrete, or has values that the "
                "function does not take. Correct response=."
            )
        if isinstance(response, SquareRoot):
            lower = np.maximum(lower, 0)
        # A decreasing function swaps the two ends.
        lower, upper = np.sort([on_scale(end, response, backward=True) for end in (lower, upper)], axis=0)
    support = replace(support, lower=lower, upper=upper)
    if stated is not None:
        support = narrowest([support, o.shaped(parse_support(stated))])
    return _Response(o.name, y, _reshaped(support, -1))


def _reshaped(space: Space, shape: int | tuple[int, ...]) -> Space:
    return replace(space, lower=np.reshape(space.lower, shape), upper=np.reshape(space.upper, shape))


def _outcome(model: Candidate, variable: _Response, peers: list[Space], rule: RuleLike, scale: ScaleLike) -> Outcome:
    """Choose the rule, the support and the scale of one variable. `peers` holds its support under each model."""
    name = variable.variable
    y = variable.y
    own = variable.support
    o = model.observed[name]
    common = narrowest(peers)
    response = model.responses[o.name]
    chosen = choose_rule(rule, common.kind, o.name, binary=common.binary, has_lower_end=common.has_lower_end)
    if not chosen.is_local:
        _require_normalised_rule_applies(model, name, chosen, own, scale)
    # A rule that needs the normalised density, such as the log rule, judges each model on its own sample space.
    # A model of angles keeps its circle under any rule.
    support = own if not chosen.is_local or own.kind == "circular" else common
    support = _reshaped(support, y.shape)
    transform = choose_transform(scale, support, o.name, chosen) if chosen.is_local else None
    if isinstance(chosen, Weighted):
        if response is not None:
            raise ScoreError(f"The weighted score of '{o.name}' is on the data's own scale. Drop response=.")
        # `Weight` checks the user's weight function, and gives a copy of the rule whose name identifies that function.
        chosen = Weight(o.name, chosen, y, support).rule
    z = y if transform is None else on_scale(y, transform)
    slopes, log_jacobian = _slopes(z, transform, response)
    outcome = Outcome(o, chosen, support, transform, z, slopes, log_jacobian)
    if not np.isfinite(z).all():
        # A value lies at or beyond an end of the support. If the density has an atom there, that is the more useful
        # error, so the density is checked first.
        model.check({name: chosen})
        _require_inside(outcome, response)
    return outcome


def _slopes(z: np.ndarray, transform: Transform | None, response: Transform | None) -> tuple[np.ndarray, np.ndarray]:
    """The first three derivatives of v in z, with shape (3, *z.shape), and log|dy/dz|."""
    if transform is None and response is None:
        of_identity = np.reshape([1.0, 0.0, 0.0], (3,) + (1,) * z.ndim)
        return np.broadcast_to(of_identity, (3, *z.shape)), np.broadcast_to(0.0, z.shape)
    z_input = pt.tensor(shape=z.shape, dtype="float64")
    y = z_input if transform is None else transform.backward(z_input)
    v = y if response is None else response.forward(y)
    graphs = [*derivatives(v, z_input), pt.log(pt.abs(pt.grad(y.sum(), z_input)))]
    *slopes, log_jacobian = evaluate(graphs, {z_input: z})
    return np.array(slopes), np.broadcast_to(log_jacobian, z.shape)


def _require_normalised_rule_applies(model: Candidate, name: str, rule: Rule, own: Space, scale: ScaleLike) -> None:
    """Refuse the log, Brier or Tsallis rule where it cannot be computed. The last two integrate over all outcomes."""
    if model.kind == "joint" and not rule.integrates:
        raise ScoreError(
            'The joint log score is leave-one-out cross-validation: use az.loo, or rule="log" in pms.prequential_score.'
        )
    if not rule.integrates:
        return  # The log score is on the scale of y, whatever the transform.
    if model.kind == "joint" and not (own.discrete and np.isfinite(own.upper - own.lower).all()):
        raise ScoreError(
            f"A joint {type(rule).__name__} score exists for finite supports only, and '{name}' lives on {own}. Use "
            'rule="hyvarinen", or the prequential score.'
        )
    if model.responses[name] is not None or scale not in ("auto", None):
        raise ScoreError(
            f"The {type(rule).__name__} score is taken on the data's own scale, but '{name}' is transformed. "
            'Use rule="hyvarinen" or rule="log".'
        )


def _require_inside(outcome: Outcome, response: Transform | None) -> None:
    """Refuse data that lie outside the agreed support, or that the transform takes to infinity."""
    o = outcome.observed
    support = outcome.support
    y = on_scale(o.data, response, backward=True)
    inside = support.contains(y, ends=outcome.rule.reaches_ends)
    require_inside(o.name, y, inside & np.isfinite(outcome.z), support, o.rows)


def _unit_warnings(outcomes: list[Outcome], transform: ByName[ScaleLike]) -> list[str]:
    """A warning if the scores of several variables are added, and one of them depends on its variable's units.

    That is so for a continuous variable on its own scale. There is no warning if the user chose that scale.
    """
    raw = [
        o
        for o in outcomes
        if not o.is_unit_free
        and not o.support.discrete
        and not o.log_jacobian.any()  # A log Jacobian of zero means that z is on the scale of y.
        and for_variable(transform, o.observed.name, "auto") == "auto"
    ]
    if len(outcomes) < 2 or not raw:
        return []
    return [
        f"The scores of {[o.observed.name for o in outcomes]} are added, and that of '{raw[0].observed.name}' "
        "depends on its units. Score one variable with var_names=, or pass transform=None if they share units; "
        'the prequential score also takes weights="auto".'
    ]
