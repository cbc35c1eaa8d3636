"""One rule, one sample space and one scale for all the models of the same data."""

import zlib
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from pymc_scores.backend.compiled import evaluate
from pymc_scores.errors import ScoreError, about
from pymc_scores.graph.factors import Observed
from pymc_scores.graph.families import Space, narrowest, parse_support
from pymc_scores.predictive.prepared import PreparedModel
from pymc_scores.results.pairing import different_data, different_spaces, incomparable, matching
from pymc_scores.results.score import Scored
from pymc_scores.rules import Brier, DerivativeRule, Log, RatioRule, Rule
from pymc_scores.rules.choice import choose_rule
from pymc_scores.spaces.scales import SquareRoot, choose_transform
from pymc_scores.validation import for_variable, require_known, same_values


@dataclass(frozen=True, eq=False)
class Outcome:
    """A scored variable v of one model. The common response is y, and the scale scored is z."""

    index: int
    observed: Observed
    rule: Rule
    support: Space  # of y, with bounds in the shape of the data
    scale: str  # the name of the map from y to z
    z: np.ndarray
    slopes: np.ndarray  # the first three derivatives of v in z
    log_jacobian: float  # Σ log|dy/dz|

    @property
    def space(self) -> str:
        if isinstance(self.rule, RatioRule):
            at_ends = np.array([~self.support.contains(self.z + k) for k in self.rule.offsets])
            return "counts" + fingerprint(at_ends, "cut by an end of their support")
        if self.support.discrete:
            return "discrete"
        return "circular" if self.support.kind == "circular" and isinstance(self.rule, DerivativeRule) else "continuous"

    def scored(self, detail: str = "") -> Scored:
        o, jacobians = self.observed, (float(np.log(np.abs(self.slopes[0])).sum()), self.log_jacobian)
        return Scored(o.layout, o.positions, self.z, self.rule.name, self.space + detail, self.scale, jacobians)


def fingerprint(mask: np.ndarray, what: str) -> str:
    return f" with {mask.sum()} {what} (pattern {zlib.crc32(mask.tobytes()):08x})" if mask.any() else ""


def agree(
    models_read: dict[Hashable, PreparedModel], rule: Any, transform: Any, support: Any
) -> dict[Hashable, list[Outcome]]:
    """The outcomes of each model, once all score the same data in the same way."""
    require_known(transform, "transform", (name for c in models_read.values() for name in c.names))
    require_known(support, "support", (o.name for c in models_read.values() for o in c.observed))
    first, reference = next(iter(models_read.items()))
    columns: list[dict[Hashable, tuple[int, np.ndarray, Space]]] = [{} for _ in reference.scored]
    for name, c in models_read.items():
        if len(c.scored) != len(columns):
            raise incomparable(first, name, "they observe different numbers of variables. Choose with var_names=.")
        with about(name):
            c.find_supports(support, warn=not (rule == "log" or isinstance(rule, Log)))
            names = ([m.observed[i].name for i in m.scored] for m in (reference, c))
            for column, k in zip(columns, matching(*names)):
                column[name] = (c.scored[k], *_common_response(c, c.scored[k], support))

    outcomes: dict[Hashable, list[Outcome]] = {name: [] for name in models_read}
    for column in columns:
        for name, (index, y, own) in column.items():
            c, variable = models_read[name], models_read[name].observed[index].name
            peers = {other: s for other, (_, data, s) in column.items() if same_values(y, data)}
            for other, s in peers.items():
                if s.discrete != own.discrete:
                    kinds = ("discrete" if t.discrete else "continuous" for t in (own, s))
                    raise incomparable(name, other, different_spaces(variable, *kinds))
            # A transform given under one model's name for the variable holds for the others too.
            scale = "auto"
            for other in [*peers, name]:
                scale = for_variable(transform, models_read[other].observed[column[other][0]].name, scale)
            with about(name):
                outcomes[name].append(_outcome(c, index, y, own, list(peers.values()), rule, scale))
            ours, theirs = outcomes[first][-1], outcomes[name][-1]
            if not same_values(ours.z, theirs.z):
                raise incomparable(first, name, different_data(variable))
            if ours.space != theirs.space:
                raise incomparable(first, name, different_spaces(variable, ours.space, theirs.space))

    for name, c in models_read.items():
        with about(name):
            c.audit({o.index: o.rule for o in outcomes[name]}, c.probes)
            for outcome in outcomes[name]:
                _require_inside(outcome, c.responses[outcome.index])
        c.warnings += _unit_warnings(outcomes[name], transform)
    return outcomes


def _apply(function: Any, values: np.ndarray) -> np.ndarray:
    return evaluate([function(pt.constant(np.asarray(values, float)))])[0]


def _common_response(prepared: PreparedModel, index: int, given: Any) -> tuple[np.ndarray, Space]:
    """The data y of which the model observes a function, and their support under this model."""
    o, support, response = prepared.observed[index], prepared.supports[index], prepared.responses[index]
    y, lower, upper = o.data, o.like_data(support.lower), o.like_data(support.upper)
    if response is not None:
        y = _apply(response.backward, y)
        if support.discrete or not same_values(o.data, _apply(response.forward, y)):
            raise ScoreError(
                f"'{o.name}' cannot be that function of a response: it is discrete, or has values that the "
                "function does not take. Correct response=."
            )
        lower = np.maximum(lower, 0) if isinstance(response, SquareRoot) else lower
        lower, upper = np.sort([_apply(response.backward, end) for end in (lower, upper)], axis=0)
    support = replace(support, lower=np.ravel(lower), upper=np.ravel(upper))
    if (stated := for_variable(given, o.name, None)) is not None:
        stated = parse_support(stated)
        lower, upper = (o.like_data(end).ravel() for end in (stated.lower, stated.upper))
        support = narrowest([support, replace(stated, lower=lower, upper=upper)])
    return y, support


def _outcome(
    prepared: PreparedModel, index: int, y: np.ndarray, own: Space, peers: list[Space], rule: Any, scale: Any
) -> Outcome:
    o, response, common = prepared.observed[index], prepared.responses[index], narrowest(peers)
    chosen = choose_rule(rule, common.kind, o.name, binary=common.binary)
    if isinstance(chosen, Log | Brier):
        _require_normalised_rule_applies(prepared, index, chosen, own, scale)
    # A normalised rule judges each model on its own sample space.
    support = own if isinstance(chosen, Log | Brier) or own.kind == "circular" else common
    support = replace(support, lower=support.lower.reshape(y.shape), upper=support.upper.reshape(y.shape))
    transform = None if isinstance(chosen, Log | Brier) else choose_transform(scale, support, o.name)
    if isinstance(chosen, DerivativeRule):
        prepared.warnings += _edge_warnings(o.name, support, transform)
    z = y if transform is None else _apply(transform.forward, y)
    slopes, log_jacobian = _slopes(z, transform, response)
    outcome = Outcome(index, o, chosen, support, getattr(transform, "name", ""), z, slopes, log_jacobian)
    if not np.isfinite(z).all():
        prepared.audit({index: chosen}, prepared.probes)  # an atom at an end is the better explanation
        _require_inside(outcome, response)
    return outcome


def _slopes(z: np.ndarray, transform: Transform | None, response: Transform | None) -> tuple[np.ndarray, float]:
    if transform is None and response is None:
        return np.broadcast_to(np.reshape([1.0, 0.0, 0.0], (3,) + (1,) * z.ndim), (3, *z.shape)), 0.0
    point = pt.tensor(shape=z.shape, dtype="float64")
    y = point if transform is None else transform.backward(point)
    graphs = [y if response is None else response.forward(y)]
    for _ in range(3):
        graphs.append(pt.grad(graphs[-1].sum(), point, disconnected_inputs="ignore"))
    *slopes, log_slope = evaluate([*graphs[1:], pt.log(pt.abs(pt.grad(y.sum(), point)))], {point: z})
    return np.array(slopes), float(log_slope.sum())


def _require_normalised_rule_applies(prepared: PreparedModel, index: int, rule: Rule, own: Space, scale: Any) -> None:
    term, name = prepared.graph.terms[index], prepared.observed[index].name
    if prepared.kind == "joint" and isinstance(rule, Log):
        raise ScoreError(
            'The joint log score is leave-one-out cross-validation: use az.loo, or rule="log" in pms.prequential_score.'
        )
    if isinstance(rule, Log):
        return  # it is on the scale of y, whatever the transform
    if prepared.kind == "joint" and not (own.discrete and np.isfinite(own.upper - own.lower).all()):
        raise ScoreError(
            f"A joint Brier score exists for finite supports only, and '{name}' lives on {own}. Use "
            'rule="hyvarinen", or the prequential score.'
        )
    multivariate = prepared.kind == "prequential" and term.logp.ndim < term.observed.data.ndim
    if multivariate or prepared.responses[index] is not None or scale not in ("auto", None):
        raise ScoreError(
            f"The Brier score is taken one number at a time and on the data's own scale, but '{name}' is "
            'multivariate or transformed. Use rule="hyvarinen" or rule="log".'
        )


def _require_inside(outcome: Outcome, response: Transform | None) -> None:
    o, support = outcome.observed, outcome.support
    y = o.data if response is None else _apply(response.backward, o.data)
    inside = support.contains(y)
    if not support.discrete and not isinstance(outcome.rule, DerivativeRule):
        inside = (y >= support.lower) & (y <= support.upper)
    if (outside := ~(inside & np.isfinite(outcome.z))).any():
        row = o.rows[np.argwhere(outside)[0][0]]
        raise ScoreError(
            f"'{o.name}' has {outside.sum()} values outside or at an end of {support}, or outside the domain of its "
            f"transform; the first is {y[outside][0]:g}, in row {row}. Correct the data, support= or transform=, or "
            'use a likelihood that allows such values. If they are exact zeros, a hurdle model with rule="log" does.'
        )


def _edge_warnings(name: str, support: Space, transform: Transform | None) -> list[str]:
    ends = [end if transform is None else _apply(transform.forward, end) for end in (support.lower, support.upper)]
    if not np.isfinite(ends).any():
        return []
    return [
        f"'{name}' is scored on a scale on which its support {support} has an end. The score is proper there only "
        'if the density and its slope vanish at that end. Use transform="auto".'
    ]


def _unit_warnings(outcomes: list[Outcome], transform: Any) -> list[str]:
    """Logarithms, logits and probabilities have no units; raw continuous responses do."""
    raw = [
        o
        for o in outcomes
        if not isinstance(o.rule, Log)
        and not o.support.discrete
        and o.log_jacobian == 0
        and for_variable(transform, o.observed.name, "auto") == "auto"
    ]
    if len(outcomes) < 2 or not raw:
        return []
    return [
        f"The scores of {[o.observed.name for o in outcomes]} are added, and that of '{raw[0].observed.name}' "
        "depends on its units. Score one variable with var_names=, or pass transform=None if they share units."
    ]
