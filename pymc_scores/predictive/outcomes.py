"""One rule, one sample space and one scale for all the models of the same data."""

import zlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from pymc_scores.backend.compiled import evaluate
from pymc_scores.checks.support import edge_warnings, guess_warnings
from pymc_scores.checks.weights import Weight
from pymc_scores.errors import ScoreError, about, for_each, inside_graph
from pymc_scores.graph.factors import Observed
from pymc_scores.graph.families import family
from pymc_scores.predictive.prepared import PreparedModel
from pymc_scores.results.pairing import different_data, different_spaces, incomparable, matching
from pymc_scores.results.score import Scored
from pymc_scores.rules import DerivativeRule, Log, RatioRule, Root, Rule, Tsallis, Weighted
from pymc_scores.rules.choice import RuleLike, choose_rule
from pymc_scores.spaces.base import Space, require_inside
from pymc_scores.spaces.choice import SupportLike, choose_transform, narrowest, parse_support
from pymc_scores.spaces.responses import Monotone
from pymc_scores.spaces.scales import ScaleLike, SquareRoot, derivatives, on_scale
from pymc_scores.spaces.surface import Surface
from pymc_scores.validation import ByName, for_variable, require_known, same_values


@dataclass(frozen=True, eq=False)
class Outcome:
    """A scored variable v of one model. The common response is y, and the scale scored is z."""

    index: int
    observed: Observed
    rule: Rule
    support: Space  # of y, with bounds in the shape of the data
    transform: Transform | None  # from y to z
    z: np.ndarray
    slopes: np.ndarray  # the first three derivatives of v in z
    log_jacobian: np.ndarray  # log|dy/dz|

    @property
    def is_unit_free(self) -> bool:
        return isinstance(self.rule, Log) or (isinstance(self.rule, Tsallis) and self.support.discrete)

    @property
    def space(self) -> str:
        if isinstance(self.rule, Root):
            bounds = np.array([self.support.lower, self.support.upper], float)
            return f"counts within bounds (pattern {zlib.crc32(bounds.tobytes()):08x})"
        if isinstance(self.rule, RatioRule):
            at_ends = np.array([~self.support.contains(self.z + k) for k in self.rule.offsets])
            return "counts" + fingerprint(at_ends, "cut by an end of their support")
        if self.support.discrete:
            return "discrete"
        return self.support.kind if isinstance(self.rule, DerivativeRule) else "continuous"

    def scored(self, detail: str = "") -> Scored:
        o, jacobians = self.observed, (float(np.log(np.abs(self.slopes[0])).sum()), float(self.log_jacobian.sum()))
        return Scored(
            o.layout,
            o.positions,
            self.z,
            self.rule.name,
            self.space + detail,
            getattr(self.transform, "name", ""),
            jacobians,
            potential=o.dist is None and o.marginal is None,
        )


def fingerprint(mask: np.ndarray, what: str) -> str:
    return f" with {mask.sum()} {what} (pattern {zlib.crc32(mask.tobytes()):08x})" if mask.any() else ""


@dataclass(frozen=True, eq=False)
class ScoredModel:
    """A model with the rule, sample space and scale that it shares with its rivals."""

    prepared: PreparedModel
    outcomes: list[Outcome]
    warnings: list[str]
    unit_warnings: list[str]  # which weights would cure
    notes: list[str]

    @property
    def names(self) -> list[str]:
        return self.prepared.names

    @property
    def rules(self) -> dict[int, Rule]:
        return {o.index: o.rule for o in self.outcomes}

    @property
    def differentiated(self) -> list[int]:
        return [o.index for o in self.outcomes if isinstance(o.rule, DerivativeRule)]


def borrowed_supports(
    models: dict[Hashable, PreparedModel], support: ByName[SupportLike | None]
) -> dict[Hashable, dict[str, SupportLike | None]]:
    """``support=`` for each model that has a hand-written density of what a rival's distribution says are shares."""
    known = [o for m in models.values() for o in m.as_written.observed if isinstance(o.support, Surface)]
    borrowed = {}
    for name, model in models.items():
        own = [o for o in model.as_written.observed if not o.support.declared and o.name in model.names]
        own = [o for o in own if not isinstance(model.stated.get(o.name), Surface)]
        if found := {o.name: rival.support for o in own for rival in known if same_values(o.data, rival.data)}:
            given = support if isinstance(support, Mapping) else dict.fromkeys(model.names, support)
            borrowed[name] = {**given, **found}
    return borrowed


def agree(
    models: dict[Hashable, PreparedModel],
    rule: RuleLike,
    transform: ByName[ScaleLike],
    support: ByName[SupportLike | None],
) -> dict[Hashable, ScoredModel]:
    """Settle how all the models score the same data in the same way."""
    require_known(transform, "transform", (name for m in models.values() for name in m.names))
    require_known(support, "support", (o.name for m in models.values() for o in m.observed))
    plain = [m.observed[i].data for m in models.values() for i in m.scored if m.responses[m.observed[i].name] is None]
    models = for_each(models, lambda _, model: _with_inverses(model, plain))
    first, reference = next(iter(models.items()))
    # For each variable: its index in each model, the common response, and its support under that model.
    columns: list[dict[Hashable, tuple[int, np.ndarray, Space]]] = [{} for _ in reference.scored]
    for name, model in models.items():
        if len(model.scored) != len(columns):
            raise incomparable(first, name, "they observe different numbers of variables. Choose with var_names=.")
        with about(name), inside_graph(model.names):
            names = ([m.observed[i].name for i in m.scored] for m in (reference, model))
            for column, k in zip(columns, matching(*names)):
                column[name] = (model.scored[k], *_common_response(model, model.scored[k], support))

    outcomes: dict[Hashable, list[Outcome]] = {name: [] for name in models}
    for column in columns:
        for name, (index, y, own) in column.items():
            variable = models[name].observed[index].name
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
                scale = for_variable(transform, models[other].observed[column[other][0]].name, scale)
            with about(name):
                outcomes[name].append(_outcome(models[name], index, y, own, list(peers.values()), rule, scale))
            ours, theirs = outcomes[first][-1], outcomes[name][-1]
            if not same_values(ours.z, theirs.z):
                raise incomparable(first, name, different_data(variable, ours.z.size, theirs.z.size))
            if ours.space != theirs.space:
                raise incomparable(first, name, different_spaces(variable, ours.space, theirs.space))
    return for_each(models, lambda name, model: _checked(model, outcomes[name], transform))


def _with_inverses(prepared: PreparedModel, plain: list[np.ndarray]) -> PreparedModel:
    fitted = {
        o.name: response.fitted(o.name, o.data, plain)
        for o in prepared.observed
        if isinstance(response := prepared.responses.get(o.name), Monotone)
    }
    return replace(prepared, responses=prepared.responses | fitted) if fitted else prepared


def _checked(prepared: PreparedModel, outcomes: list[Outcome], transform: ByName[ScaleLike]) -> ScoredModel:
    notes, warnings = prepared.check({o.index: o.rule for o in outcomes}, prepared.probes), []
    for outcome in outcomes:
        o = outcome.observed
        _require_inside(outcome, prepared.responses[o.name])
        (written,) = (own.dist for own in prepared.as_written.observed if own.name == o.name)
        hand_written = not o.support.declared and (written is None or family(written) == "CustomDist")
        if hand_written and o.name not in prepared.stated:
            warnings += guess_warnings(o.name, o.data, prepared.supports[outcome.index], outcome.rule)
        warnings += edge_warnings(o.name, outcome.support, outcome.transform, outcome.rule)
    return ScoredModel(prepared, outcomes, warnings, _unit_warnings(outcomes, transform), notes)


def _common_response(
    prepared: PreparedModel, index: int, given: ByName[SupportLike | None]
) -> tuple[np.ndarray, Space]:
    """The data y of which the model observes a function, and their support under this model."""
    o, support = prepared.observed[index], prepared.supports[index]
    y, lower, upper, response = o.data, support.lower, support.upper, prepared.responses[o.name]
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
    prepared: PreparedModel, index: int, y: np.ndarray, own: Space, peers: list[Space], rule: RuleLike, scale: ScaleLike
) -> Outcome:
    o, common = prepared.observed[index], narrowest(peers)
    response = prepared.responses[o.name]
    chosen = choose_rule(rule, common.kind, o.name, binary=common.binary)
    if isinstance(chosen, Log | Tsallis):
        _require_normalised_rule_applies(prepared, index, chosen, own, scale)
    # A normalised rule judges each model on its own sample space.
    support = own if isinstance(chosen, Log | Tsallis) or own.kind == "circular" else common
    support = _reshaped(support, y.shape)
    transform = None if isinstance(chosen, Log | Tsallis) else choose_transform(scale, support, o.name, chosen)
    if isinstance(chosen, Weighted):
        if response is not None:
            raise ScoreError(f"The weighted score of '{o.name}' is on the data's own scale. Drop response=.")
        chosen = Weight(o.name, chosen, y, support).rule
    z = y if transform is None else on_scale(y, transform)
    slopes, log_jacobian = _slopes(z, transform, response)
    outcome = Outcome(index, o, chosen, support, transform, z, slopes, log_jacobian)
    if not np.isfinite(z).all():
        prepared.check({index: chosen}, prepared.probes)  # an atom at an end is the better explanation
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


def _require_normalised_rule_applies(
    prepared: PreparedModel, index: int, rule: Rule, own: Space, scale: ScaleLike
) -> None:
    term, name = prepared.graph.terms[index], prepared.observed[index].name
    if prepared.kind == "joint" and isinstance(rule, Log):
        raise ScoreError(
            'The joint log score is leave-one-out cross-validation: use az.loo, or rule="log" in pms.prequential_score.'
        )
    if isinstance(rule, Log):
        return  # it is on the scale of y, whatever the transform
    if prepared.kind == "joint" and not (own.discrete and np.isfinite(own.upper - own.lower).all()):
        raise ScoreError(
            f"A joint {type(rule).__name__} score exists for finite supports only, and '{name}' lives on {own}. Use "
            'rule="hyvarinen", or the prequential score.'
        )
    multivariate = prepared.kind == "prequential" and term.logp.ndim < term.observed.data.ndim
    if multivariate or prepared.responses[name] is not None or scale not in ("auto", None):
        raise ScoreError(
            f"The {type(rule).__name__} score is taken one number at a time and on the data's own scale, but "
            f"'{name}' is "
            'multivariate or transformed. Use rule="hyvarinen" or rule="log".'
        )


def _require_inside(outcome: Outcome, response: Transform | None) -> None:
    o, support = outcome.observed, outcome.support
    y = on_scale(o.data, response, backward=True)
    inside = support.contains(y, ends=outcome.rule.reaches_ends)
    require_inside(o.name, y, inside & np.isfinite(outcome.z), support, o.rows)


def _unit_warnings(outcomes: list[Outcome], transform: ByName[ScaleLike]) -> list[str]:
    """Logarithms, logits and probabilities have no units; raw continuous responses do."""
    raw = [
        o
        for o in outcomes
        if not isinstance(o.rule, Log)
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
