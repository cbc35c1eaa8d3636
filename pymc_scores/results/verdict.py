"""From the scores and the Bayes factors to a ranking, and to the models that are ruled out. This is arithmetic only."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import softmax

from pymc_scores.errors import by_model
from pymc_scores.results.cautions import (
    FEW_STEPS,
    RULED_OUT,
    close_field,
    deviance_scale,
    few_decide,
    many_models,
)
from pymc_scores.results.evidence import Evidence
from pymc_scores.results.pairing import Difference
from pymc_scores.results.plan import PlanSummary
from pymc_scores.results.report import Verdict, score_leader
from pymc_scores.results.selection import Details, Selection
from pymc_scores.results.table import ranking_columns
from pymc_scores.results.terms import Terms

SCORE_COLUMNS = ("score", "score_diff", "dse", "mcse_diff", "p_worse", "se", "mcse")
ROUNDING = 1e-7  # on the scale of a deviance: two models that differ by less are the same model

type Messages = Mapping[Hashable, Sequence[str]]


@dataclass(frozen=True)
class Scores:
    """What the prequential scores bring to a verdict, by model. The default stands for no scores at all."""

    terms: Mapping[Hashable, Terms] = field(default_factory=dict)
    log_terms: Mapping[Hashable, Terms] = field(default_factory=dict)  # empty if a density lacks a constant
    deviance_scale: float | None = None  # the factor that puts a gap on the scale of a deviance, if it is known
    fit_p: Mapping[Hashable, float] = field(default_factory=dict)
    cautions: Sequence[str] = ()  # warnings that bear on all the scores
    warnings: Messages = field(default_factory=dict)
    notes: Sequence[str] = ()
    details: Callable[[], Details] = Details


def has_few_steps(start: int, steps: int) -> bool:
    """Whether the score sees so little of the data that, beside a Bayes factor, doubts about it are only notes."""
    return start > steps or steps < FEW_STEPS


def decide(plan: PlanSummary, scores: Scores, evidence: Evidence | None) -> Selection:
    """Rank the models by their Bayes factors, or by their scores if there are none."""
    if scores.terms:
        # The start may have grown, and the orders may have stopped early, since the plan was made.
        terms = next(iter(scores.terms.values()))
        orders, steps = terms.by_step.shape
        plan = replace(plan, start=int(terms.start), steps=steps, orders=orders)
    if evidence:
        plan = replace(plan, fractions=list(evidence.fractions))
        names = sorted(plan.models, key=lambda name: -evidence.values[name])
    else:
        names = sorted(plan.models, key=lambda name: scores.terms[name].total)
    plan = plan.in_order(names)

    columns = _score_columns(names, scores) | _evidence_columns(names, evidence)
    gaps, errors = _gaps(plan, columns, scores)
    columns["contender"] = _contenders(plan, columns, scores, evidence)
    columns["prior"] = [1 / len(names)] * len(names)
    columns["fit_p"] = [scores.fit_p.get(name, np.nan) for name in names]
    general, of_models, notes = _messages(plan, columns["contender"], scores, evidence)
    columns["warning"] = [bool(general or of_models[name]) for name in names]

    sensitivity = evidence.sensitivity if evidence else {}
    verdict = Verdict(
        plan=plan,
        columns=columns,
        ranked_by="evidence" if evidence else "score",
        ruled_out_by="evidence" if evidence else "score",
        tied=np.flatnonzero(gaps <= np.fmax(2 * errors, ROUNDING)).tolist(),
        sensitivity=[(times, _against_best(names, values)) for times, values in sensitivity.items()],
        warnings=[*general, *by_model(of_models)],
        notes=list(dict.fromkeys(notes)),
        prior_effects=[dict(evidence.prior_effects.get(name, {})) for name in names] if evidence else [],
    )
    return Selection(verdict, scores.details)


def _score_columns(names: list[Hashable], scores: Scores) -> dict[str, list]:
    if scores.terms:
        return ranking_columns({name: scores.terms[name] for name in names}, doubtful=())
    return {"rank": list(range(len(names)))} | dict.fromkeys((*SCORE_COLUMNS, "warning"), [np.nan] * len(names))


def _evidence_columns(names: list[Hashable], evidence: Evidence | None) -> dict[str, list]:
    if evidence is None:
        return dict.fromkeys(("log_bf", "probability", "mcse_log_bf"), [np.nan] * len(names))
    log_bf = _against_best(names, evidence.values)
    return {
        "log_bf": log_bf,
        "probability": softmax(log_bf).tolist(),
        "mcse_log_bf": [evidence.error(name, names[0]) for name in names],
    }


def _against_best(names: list[Hashable], values: Mapping[Hashable, float]) -> list[float]:
    return [float(values[name] - values[names[0]]) for name in names]


def _scale(plan: PlanSummary, scores: Scores) -> float:
    """The factor that puts a gap in score on the scale of a deviance."""
    if scores.deviance_scale is not None:
        return scores.deviance_scale
    lowest = min(scores.terms.values(), key=lambda terms: terms.total)
    return deviance_scale(lowest, plan.rule, unit_free=plan.weights == "auto")


def _gaps(plan: PlanSummary, columns: dict[str, list], scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """How far each model is behind the best by the criterion that ranks, and the Monte Carlo error, as deviances."""
    if plan.evidence:
        return -2 * np.array(columns["log_bf"]), 2 * np.array(columns["mcse_log_bf"])
    scale = _scale(plan, scores)
    return scale * np.array(columns["score_diff"]), scale * np.array(columns["mcse_diff"])


def _contenders(plan: PlanSummary, columns: dict[str, list], scores: Scores, evidence: Evidence | None) -> list[bool]:
    """Whether each model is left standing."""
    if evidence is None:
        gaps, _ = _gaps(plan, columns, scores)
        margins = np.fmax(RULED_OUT, 2 * _scale(plan, scores) * np.array(columns["dse"]))
        return (gaps < margins).tolist()
    # Where the start takes over half of the steps, the rest say too little about the spread of the log factor.
    log_terms = scores.log_terms if plan.start <= plan.steps else {}
    best = plan.models[0]
    favoured_by_score = score_leader(columns)
    return [
        k == favoured_by_score or not _is_ruled_out(name, best, evidence, log_terms)
        for k, name in enumerate(plan.models)
    ]


def _is_ruled_out(name: Hashable, best: Hashable, evidence: Evidence, log_terms: Mapping[Hashable, Terms]) -> bool:
    """A large factor is not enough: between two models that are equally wrong it wanders as far as its standard error.

    With s that error, the gap in fit is about s²/4 if the best model is true, and 0 if the two are equally wrong. The
    model is ruled out if the gap is past the midpoint, or past two standard errors. All are deviances.
    """
    factor = 2 * (evidence.values[best] - evidence.values[name])
    if factor <= RULED_OUT:
        return False
    gap = factor
    if evidence.fits:
        gap = max(factor, 2 * (evidence.fits[best] - evidence.fits[name]))
    s = 2 * np.nan_to_num(Difference(log_terms[name], log_terms[best]).se) if log_terms else 0.0
    return bool(gap > min(2 * s, s**2 / 8))


def _messages(
    plan: PlanSummary, contenders: list[bool], scores: Scores, evidence: Evidence | None
) -> tuple[list[str], Messages, list[str]]:
    """The warnings that bear on all the models, each model's own warnings, and the notes."""
    names = plan.models
    general = many_models(len(names))
    of_models = {name: list(evidence.warnings.get(name, ())) if evidence else [] for name in names}
    notes = [*scores.notes]
    if evidence:
        general += evidence.cautions
        notes = [*evidence.prior_notes(names[0]), *evidence.notes, *notes]
    if evidence and has_few_steps(plan.start, plan.steps):
        notes += by_model({name: [f"Of its score: {text}" for text in own] for name, own in scores.warnings.items()})
    else:
        general += scores.cautions
        for name, own in scores.warnings.items():
            of_models[name] = [*own, *of_models[name]]
        gap = Difference(scores.terms[names[1]], scores.terms[names[0]])
        general += few_decide(gap, names[0], names[1], _scale(plan, scores))
    # A winner that is the smallest of those left did not win by fitting noise.
    if any(stays and size < plan.sizes[0] for stays, size in zip(contenders, plan.sizes)):
        general += close_field(len(names), sum(contenders))
    return list(dict.fromkeys(general)), of_models, notes
