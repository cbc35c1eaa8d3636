"""One rule, one sample space and one scale for all the models of the same data."""

from collections.abc import Hashable
from dataclasses import replace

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


def agree(models: Candidates, rule: RuleLike, reading: Reading) -> Candidates:
    """The models with their outcomes, in which all score the same data in the same way."""
    transform = reading.transform
    support = reading.support
    require_known(transform, "transform", (name for m in models.values() for name in m.names))
    require_known(support, "support", (name for m in models.values() for name in m.observed))
    for_each(models, lambda _, model: _require_no_censoring(model, rule, reading))
    plain = [o.data for m in models.values() for o in m.scored if m.responses[o.name] is None]
    models = for_each(models, lambda _, model: _with_inverses(model, plain))
    first, reference = next(iter(models.items()))
    # For each variable: its name in each model, the common response, and its support under that model.
    columns: list[dict[Hashable, tuple[str, np.ndarray, Space]]] = [{} for _ in reference.scored]
    for name, model in models.items():
        if len(model.scored) != len(columns):
            raise incomparable(first, name, "they observe different numbers of variables. Choose with var_names=.")
        with about(name), inside_graph(model.names):
            for column, k in zip(columns, matching(*([o.name for o in m.scored] for m in (reference, model)))):
                column[name] = (model.scored[k].name, *_common_response(model, model.scored[k], support))

    outcomes: dict[Hashable, list[Outcome]] = {name: [] for name in models}
    for column in columns:
        for name, (variable, y, own) in column.items():
            peers = {other: s for other, (_, data, s) in column.items() if same_values(y, data)}
            for other, s in peers.items():
                if s.discrete != own.discrete:
                    kinds = ("discrete" if t.discrete else "continuous" for t in (own, s))
                    raise incomparable(name, other, different_spaces(variable, *kinds))
                if s.kind != own.kind and (isinstance(s, Surface) or isinstance(own, Surface)):
                    cause = f"one has '{variable}' on {own} and the other on {s}, which differ in dimension."
                    raise incomparable(name, other, f"{cause} Write both as densities of whole rows.")
            # A transform given under one model's name for the variable holds for the others too.
            scale: ScaleLike = "auto"
            for other in [*peers, name]:
                scale = for_variable(transform, column[other][0], scale)
            with about(name):
                outcomes[name].append(_outcome(models[name], variable, y, own, list(peers.values()), rule, scale))
            ours = outcomes[first][-1]
            theirs = outcomes[name][-1]
            if not same_values(ours.z, theirs.z):
                raise incomparable(first, name, different_data(variable, ours.z.size, theirs.z.size))
            if ours.space != theirs.space:
                raise incomparable(first, name, different_spaces(variable, ours.space, theirs.space))
    return for_each(models, lambda name, model: _checked(model, outcomes[name], transform))


def _require_no_censoring(model: Candidate, rule: RuleLike, reading: Reading) -> None:
    is_whole_log_score = (
        (rule == "log" or isinstance(rule, Log)) and model.kind != "joint" and reading.var_names is None
    )
    for name in (name for name, o in model.observed.items() if o.is_censored and not is_whole_log_score):
        raise NotProper(
            f"'{name}' holds censored rows",
            'so the events alone are a biased sample. Score all rows by the prequential score, with rule="log" and '
            "without var_names=.",
        )


def _with_inverses(model: Candidate, plain: list[np.ndarray]) -> Candidate:
    fitted = {
        o.name: response.fitted(o.name, o.data, plain)
        for o in model.scored
        if isinstance(response := model.responses[o.name], Monotone)
    }
    return model.updated(responses=model.responses | fitted) if fitted else model


def _checked(model: Candidate, outcomes: list[Outcome], transform: ByName[ScaleLike]) -> Candidate:
    notes = model.check({o.observed.name: o.rule for o in outcomes})
    warnings = []
    for outcome in outcomes:
        o = outcome.observed
        _require_inside(outcome, model.responses[o.name])
        hand_written = not o.support.declared and (o.dist is None or family(o.dist) == "CustomDist")
        if hand_written and o.name not in model.stated:
            warnings += guess_warnings(o.name, o.data, model.supports[o.name], outcome.rule)
        warnings += edge_warnings(o.name, outcome.support, outcome.transform, outcome.rule)
    notes += [note for o in outcomes for note in rule_notes(o.rule)]
    return model.updated(
        outcomes=outcomes, warnings=warnings, unit_warnings=_unit_warnings(outcomes, transform), notes=notes
    )


def _common_response(model: Candidate, o: Observed, given: ByName[SupportLike | None]) -> tuple[np.ndarray, Space]:
    """The data y of which the model observes a function, and their support under this model."""
    support = model.supports[o.name]
    y = o.data
    lower = support.lower
    upper = support.upper
    response = model.responses[o.name]
    stated = for_variable(given, o.name, None)
    if response is not None:
        if any(isinstance(space, Surface) for space in (support, stated is None or parse_support(stated))):
            raise ScoreError(f"'{o.name}' holds shares or directions, which have a scale of their own. Drop response=.")
        y = on_scale(y, response, backward=True)
        if support.discrete or not same_values(o.data, on_scale(y, response)):
            raise ScoreError(
                f"'{o.name}' cannot be that function of a response: it is discrete, or has values that the "
                "function does not take. Correct response=."
            )
        lower = np.maximum(lower, 0) if isinstance(response, SquareRoot) else lower
        lower, upper = np.sort([on_scale(end, response, backward=True) for end in (lower, upper)], axis=0)
    support = replace(support, lower=lower, upper=upper)
    if stated is not None:
        support = narrowest([support, o.shaped(parse_support(stated))])
    return y, _reshaped(support, -1)


def _reshaped(space: Space, shape: int | tuple[int, ...]) -> Space:
    return replace(space, lower=np.reshape(space.lower, shape), upper=np.reshape(space.upper, shape))


def _outcome(
    model: Candidate, name: str, y: np.ndarray, own: Space, peers: list[Space], rule: RuleLike, scale: ScaleLike
) -> Outcome:
    o = model.observed[name]
    common = narrowest(peers)
    response = model.responses[o.name]
    chosen = choose_rule(rule, common.kind, o.name, binary=common.binary, has_lower_end=common.has_lower_end)
    if not chosen.is_local:
        _require_normalised_rule_applies(model, name, chosen, own, scale)
    # A normalised rule judges each model on its own sample space.
    support = own if not chosen.is_local or own.kind == "circular" else common
    support = _reshaped(support, y.shape)
    transform = choose_transform(scale, support, o.name, chosen) if chosen.is_local else None
    if isinstance(chosen, Weighted):
        if response is not None:
            raise ScoreError(f"The weighted score of '{o.name}' is on the data's own scale. Drop response=.")
        chosen = Weight(o.name, chosen, y, support).rule
    z = y if transform is None else on_scale(y, transform)
    slopes, log_jacobian = _slopes(z, transform, response)
    outcome = Outcome(o, chosen, support, transform, z, slopes, log_jacobian)
    if not np.isfinite(z).all():
        model.check({name: chosen})  # an atom at an end is the better explanation
        _require_inside(outcome, response)
    return outcome


def _slopes(z: np.ndarray, transform: Transform | None, response: Transform | None) -> tuple[np.ndarray, np.ndarray]:
    if transform is None and response is None:
        return np.broadcast_to(np.reshape([1.0, 0.0, 0.0], (3,) + (1,) * z.ndim), (3, *z.shape)), np.broadcast_to(
            0.0, z.shape
        )
    point = pt.tensor(shape=z.shape, dtype="float64")
    y = point if transform is None else transform.backward(point)
    graphs = derivatives(y if response is None else response.forward(y), point)
    *slopes, log_slope = evaluate([*graphs, pt.log(pt.abs(pt.grad(y.sum(), point)))], {point: z})
    return np.array(slopes), np.broadcast_to(log_slope, z.shape)


def _require_normalised_rule_applies(model: Candidate, name: str, rule: Rule, own: Space, scale: ScaleLike) -> None:
    if model.kind == "joint" and not rule.integrates:
        raise ScoreError(
            'The joint log score is leave-one-out cross-validation: use az.loo, or rule="log" in pms.prequential_score.'
        )
    if not rule.integrates:
        return  # it is on the scale of y, whatever the transform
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
    o = outcome.observed
    support = outcome.support
    y = on_scale(o.data, response, backward=True)
    inside = support.contains(y, ends=outcome.rule.reaches_ends)
    require_inside(o.name, y, inside & np.isfinite(outcome.z), support, o.rows)


def _unit_warnings(outcomes: list[Outcome], transform: ByName[ScaleLike]) -> list[str]:
    """Logarithms, logits and probabilities have no units; raw continuous responses do."""
    raw = [
        o
        for o in outcomes
        if not o.is_unit_free
        and not o.support.discrete
        and not o.log_jacobian.any()
        and for_variable(transform, o.observed.name, "auto") == "auto"
    ]
    if len(outcomes) < 2 or not raw:
        return []
    return [
        f"The scores of {[o.observed.name for o in outcomes]} are added, and that of '{raw[0].observed.name}' "
        "depends on its units. Score one variable with var_names=, or pass transform=None if they share units; "
        'the prequential score also takes weights="auto".'
    ]
