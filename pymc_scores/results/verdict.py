"""From the scores and the Bayes factors to a ranking, and to the models that are ruled out."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from scipy.special import softmax

from pymc_scores.errors import by_model
from pymc_scores.results.cautions import RULED_OUT, close_field, deviance_scale, few_decide
from pymc_scores.results.evidence import Evidence
from pymc_scores.results.pairing import Difference
from pymc_scores.results.table import ranking_columns
from pymc_scores.results.terms import Terms

ALLOWANCE = 0.5  # for each effective parameter, on the scale of a deviance
SHORT_START = 6  # steps; a start this short charges a parameter as much as BIC does, with no allowance
SETTLED = 4  # Monte Carlo errors from 8 orders, which a true tie passes once in 200 times
PRECISE, FAR_BEHIND = 1.0, 20.0  # on the scale of a deviance: a gap under the second needs an error under the first
SCORE_COLUMNS = ("score", "score_diff", "dse", "mcse_diff", "p_worse", "se", "mcse")


@dataclass(frozen=True)
class Method:
    """How the scores were made, and why."""

    rule: str
    unit_free: bool
    why_rule: str  # a clause, or empty
    why_order: str  # a clause
    scale: str = ""  # a clause, on the scale on which the response was scored


@dataclass(frozen=True)
class Findings:
    """All that a verdict rests on, by model. There are no terms if no start would leave any step to score."""

    method: Method
    sizes: Mapping[Hashable, float]  # effective numbers of parameters
    terms: Mapping[Hashable, Terms]
    log_terms: Mapping[Hashable, Terms]
    evidence: Evidence | None
    fit_p: Mapping[Hashable, float] = field(default_factory=dict)
    general: Sequence[str] = ()  # warnings that bear on all the models
    warnings: Mapping[Hashable, Sequence[str]] = field(default_factory=dict)
    notes: Sequence[str] = ()


def is_short_of_steps(start: int, scored: int) -> bool:
    """Whether the start takes over half of the steps, so that a fractional Bayes factor ranks in place of the score."""
    return start > scored


def _adjusted(
    terms: Mapping[Hashable, Terms], sizes: Mapping[Hashable, float], method: Method
) -> tuple[float, float, dict[Hashable, float]]:
    """The factor to the scale of a deviance, the allowance for a parameter, and each model's score with both."""
    lowest = min(terms.values(), key=lambda own: own.total)
    scale = deviance_scale(lowest, method.rule, method.unit_free)
    # One order adds noise, which helps size.
    allowance = ALLOWANCE * (int(lowest.start > SHORT_START) + (len(lowest.steps) == 1))
    return scale, allowance, {name: scale * own.total + allowance * sizes[name] for name, own in terms.items()}


def effort_needed(
    terms: Mapping[Hashable, Terms], sizes: Mapping[Hashable, float], evidence: Evidence, method: Method
) -> float:
    """How many times as many orders would settle which model is best, and make precise the gaps that matter.

    A strong Bayes factor for the best model halves the lead that it needs.
    """
    scale, _, adjusted = _adjusted(terms, sizes, method)
    best, *others = sorted(adjusted, key=adjusted.__getitem__)

    def effort(name: Hashable) -> float:
        gap, error = adjusted[name] - adjusted[best], scale * Difference(terms[name], terms[best]).mcse
        is_backed = 2 * (evidence.values[best] - evidence.values[name]) > RULED_OUT
        allowed = min(gap / SETTLED * (1 + is_backed), np.inf if gap > FAR_BEHIND else PRECISE)
        return (error / allowed) ** 2 if allowed > 0 and np.isfinite(error) else np.inf

    return max(map(effort, others))


def decide(found: Findings, as_released: bool) -> tuple[tuple[Hashable, ...], dict[str, Any]]:
    """The models in their order, and the attributes of a `Selection`.

    If `as_released`, the score alone ranks the models and rules them out.
    """
    terms, evidence, sizes, general = found.terms, found.evidence, found.sizes, list(found.general)
    scale, allowance, adjusted = _adjusted(terms, sizes, found.method) if terms else (1.0, 0.0, {})
    start, orders, steps = next(((int(own.start), *own.by_step.shape) for own in terms.values()), (0, 0, 0))
    by_evidence = bool(evidence and evidence.kind == "fractional" and (not terms or is_short_of_steps(start, steps)))
    losses = {name: -2 * value for name, value in evidence.values.items()} if evidence and by_evidence else adjusted
    names = sorted(sizes, key=losses.__getitem__)
    (best, runner_up), unknown = names[:2], [np.nan] * len(names)
    columns: dict[str, list] = {"rank": list(range(len(names)))} | dict.fromkeys(SCORE_COLUMNS, unknown)
    columns |= ranking_columns({name: terms[name] for name in names}, ()) if terms else {}

    if evidence and not as_released:
        stays = [
            name == best or not _is_ruled_out(name, evidence, {} if by_evidence else found.log_terms) for name in names
        ]
    else:
        margins = np.fmax(RULED_OUT, 2 * scale * np.array(columns["dse"]))
        stays = (np.array([adjusted[name] - adjusted[best] for name in names]) < margins).tolist()
    if not by_evidence:
        general += few_decide(Difference(terms[runner_up], terms[best]), best, runner_up, scale)
    if any(kept and sizes[name] < sizes[best] - 0.5 for name, kept in zip(names, stays)):
        general += close_field(len(names), sum(stays))

    def against_best(values: Mapping[Hashable, float]) -> list[float]:
        return [float(values[name] - values[best]) for name in names]

    log_bf = against_best(evidence.values) if evidence else unknown
    errors = [evidence.error(name, best) for name in names] if evidence else unknown
    columns |= {"warning": [bool(general or found.warnings.get(name)) for name in names]}
    columns |= {"log_bf": log_bf, "probability": softmax(log_bf).tolist(), "mcse_log_bf": errors, "contender": stays}
    columns |= {"prior": [1 / len(names)] * len(names), "fit_p": [found.fit_p.get(name, np.nan) for name in names]}
    error = 2 * errors[1] if by_evidence else scale * columns["mcse_diff"][1]
    attrs = {
        "columns": columns, "sizes": [float(sizes[name]) for name in names], "method": asdict(found.method),
        "scale": scale, "allowance": allowance, "start": start, "steps": steps, "orders": orders,
        "evidence": evidence and evidence.kind, "fractions": list(evidence.fractions if evidence else ()),
        "sensitivity": [[k, against_best(own)] for k, own in (evidence.sensitivity if evidence else {}).items()],
        "ranked_by_evidence": by_evidence, "ruled_out_by_evidence": bool(evidence and not as_released),
        "is_tie": bool(losses[runner_up] - losses[best] <= np.fmax(2 * error, 1e-7)),
        "warnings": [*general, *by_model(found.warnings)], "notes": list(dict.fromkeys(found.notes)),
    }  # fmt: skip
    return tuple(names), attrs


def _is_ruled_out(name: Hashable, evidence: Evidence, log_terms: Mapping[Hashable, Terms]) -> bool:
    """A large factor is not enough: between two models that are equally wrong it wanders as far as its standard error.

    With s that error, the gap in fit is about s²/4 if the leader is true, and 0 if the two are equally wrong.
    """
    leader = evidence.leader
    factor = 2 * (evidence.values[leader] - evidence.values[name])
    gap = max(factor, 2 * (evidence.fits[leader] - evidence.fits[name])) if evidence.fits else factor
    s = (
        2 * float(np.nan_to_num(Difference(log_terms[name], log_terms[leader]).se))
        if log_terms and factor > RULED_OUT
        else 0
    )
    return bool(factor > RULED_OUT and gap > min(2 * s, s**2 / 8))
