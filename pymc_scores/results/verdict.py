"""Rank models from their Bayes factors and scores, and decide which of them the data rule out.

Each model comes with a log marginal likelihood (its *evidence*), a predictive *score*, or both. A score is a sum of
losses (*terms*), one for each *step* (a row, or a group of rows) after an unscored *start*, so lower is better. The
evidence ranks the models if there is any, and the score does otherwise.

The *contenders* are the models that are not ruled out. With Bayes factors, a model is ruled out if the factor against
it is over 20, it does not have the lowest score, and its gap from the best is too large to be noise. Without them, it
is ruled out if its score trails by a deviance of 6 and by two standard errors. A *deviance* is twice a difference of
log likelihoods, and all gaps are put on that scale so that they can share thresholds. A factor of about 20 is a
deviance of 6, which is the constant RULED_OUT.
"""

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

# "score_diff" is a score minus that of the best model. "dse" is its standard error due to the data, and "mcse_diff" its
# Monte Carlo error. "se" and "mcse" are those errors for the score itself, and "p_worse" is Φ(score_diff / dse).
SCORE_COLUMNS = ("score", "score_diff", "dse", "mcse_diff", "p_worse", "se", "mcse")
ROUNDING = 1e-7  # Two models whose deviances differ by less than this are tied, even with no Monte Carlo error.

type Messages = Mapping[Hashable, Sequence[str]]


@dataclass(frozen=True)
class Scores:
    """All the models' scores, with what was learnt in computing them. ``Scores()`` stands for no scores at all.

    Attributes
    ----------
    terms, log_terms : dict
        Each model's terms under the chosen rule, and under the log rule. There are no log terms if some density
        lacks its normalising constant.
    deviance_scale : float, optional
        The factor that turns a gap in score into a deviance. By default it is worked out from the terms.
    fit_p : dict
        The p-value of a test of each model's fit.
    cautions, warnings, notes
        The warnings that bear on all the scores, each model's own warnings, and remarks that are no warnings.
    details : callable
        Builds the labelled results for each model, when the user first asks for them.
    """

    terms: Mapping[Hashable, Terms] = field(default_factory=dict)
    log_terms: Mapping[Hashable, Terms] = field(default_factory=dict)
    deviance_scale: float | None = None
    fit_p: Mapping[Hashable, float] = field(default_factory=dict)
    cautions: Sequence[str] = ()
    warnings: Messages = field(default_factory=dict)
    notes: Sequence[str] = ()
    details: Callable[[], Details] = Details


def has_few_steps(start: int, steps: int) -> bool:
    """Whether a score that skips `start` steps and scores `steps` sees too little of the data to carry much weight."""
    return start > steps or steps < FEW_STEPS


def decide(plan: PlanSummary, scores: Scores, evidence: Evidence | None) -> Selection:
    """The selection: the models ranked by their Bayes factors, or by their scores if there are none.

    `plan` lists the `models`, their numbers of parameters (`sizes`), and the settings of the comparison. Its `evidence`
    names the kind of Bayes factor, or is None if there is none. The helpers below get the plan with the models sorted
    best first. `evidence.values` holds each model's log evidence.
    """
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
    is_tied_with_best = gaps <= np.fmax(2 * errors, ROUNDING)
    columns["contender"] = _contenders(plan, columns, scores, evidence)
    columns["prior"] = [1 / len(names)] * len(names)
    columns["fit_p"] = [scores.fit_p.get(name, np.nan) for name in names]
    general, of_models, notes = _messages(plan, columns["contender"], scores, evidence)
    columns["warning"] = [bool(general or of_models[name]) for name in names]

    # This maps a multiple to what the log evidences would be if the fractional factor's fractions were so multiplied.
    sensitivity = evidence.sensitivity if evidence else {}
    verdict = Verdict(
        plan=plan,
        columns=columns,
        ranked_by="evidence" if evidence else "score",
        ruled_out_by="evidence" if evidence else "score",
        tied=np.flatnonzero(is_tied_with_best).tolist(),
        sensitivity=[(times, _against_best(names, values)) for times, values in sensitivity.items()],
        warnings=[*general, *by_model(of_models)],
        notes=list(dict.fromkeys(notes)),
        # These say about how far a model's log evidence would move if one of its priors were twice as wide.
        prior_effects=[dict(evidence.prior_effects.get(name, {})) for name in names] if evidence else [],
    )
    return Selection(verdict, scores.details)


def _score_columns(names: list[Hashable], scores: Scores) -> dict[str, list]:
    """The table's columns on the scores, which are NaN if there are no scores."""
    if scores.terms:
        # No model is marked as doubtful here, since `decide` fills in the "warning" column afterwards.
        return ranking_columns({name: scores.terms[name] for name in names}, doubtful=())
    return {"rank": list(range(len(names)))} | dict.fromkeys((*SCORE_COLUMNS, "warning"), [np.nan] * len(names))


def _evidence_columns(names: list[Hashable], evidence: Evidence | None) -> dict[str, list]:
    """The table's columns on the Bayes factors, which are NaN if there are none. The prior odds are equal."""
    if evidence is None:
        return dict.fromkeys(("log_bf", "probability", "mcse_log_bf"), [np.nan] * len(names))
    log_bf = _against_best(names, evidence.values)
    return {
        "log_bf": log_bf,
        "probability": softmax(log_bf).tolist(),
        "mcse_log_bf": [evidence.error(name, names[0]) for name in names],
    }


def _against_best(names: list[Hashable], values: Mapping[Hashable, float]) -> list[float]:
    """Each model's value minus that of the first model in `names`."""
    return [float(values[name] - values[names[0]]) for name in names]


def _scale(plan: PlanSummary, scores: Scores) -> float:
    """The factor that puts a gap in score on the scale of a deviance."""
    if scores.deviance_scale is not None:
        return scores.deviance_scale
    lowest = min(scores.terms.values(), key=lambda terms: terms.total)
    # The automatic weights have already removed the units of the data from the terms.
    return deviance_scale(lowest, plan.rule, unit_free=plan.weights == "auto")


def _gaps(plan: PlanSummary, columns: dict[str, list], scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """How far each model is behind the best by the criterion that ranks, and the Monte Carlo error, as deviances."""
    if plan.evidence:
        return -2 * np.array(columns["log_bf"]), 2 * np.array(columns["mcse_log_bf"])
    scale = _scale(plan, scores)
    return scale * np.array(columns["score_diff"]), scale * np.array(columns["mcse_diff"])


def _contenders(plan: PlanSummary, columns: dict[str, list], scores: Scores, evidence: Evidence | None) -> list[bool]:
    """For each model, best first, whether the data fail to rule it out."""
    if evidence is None:
        gaps, _ = _gaps(plan, columns, scores)
        margins = np.fmax(RULED_OUT, 2 * _scale(plan, scores) * np.array(columns["dse"]))
        return (gaps < margins).tolist()
    # Where the start takes over half of the steps, the rest say too little about the spread of the log factor.
    log_terms = scores.log_terms if plan.start <= plan.steps else {}
    best = plan.models[0]
    favoured_by_score = score_leader(columns)  # This is the row with the lowest score, or None without scores.
    return [
        k == favoured_by_score or not _is_ruled_out(name, best, evidence, log_terms)
        for k, name in enumerate(plan.models)
    ]


def _is_ruled_out(name: Hashable, best: Hashable, evidence: Evidence, log_terms: Mapping[Hashable, Terms]) -> bool:
    """Whether the Bayes factor of `best` against the model `name` is both large and too large to be noise.

    A large factor is not enough, because between two models that are equally wrong its log wanders as far as its
    standard error. Let s be that error, as a deviance. The gap in fit is about s²/4 if the best model is true, and
    about 0 if the two are equally wrong. So the gap must be past the midpoint s²/8, or else past two standard errors.
    That gap is twice the log factor, or twice the difference in log likelihood at the posterior modes if that is known
    and larger.
    """
    twice_log_factor = 2 * (evidence.values[best] - evidence.values[name])
    if twice_log_factor <= RULED_OUT:
        return False
    gap = twice_log_factor
    if evidence.fits:  # These are the models' log likelihoods at their posterior modes, if known.
        gap_at_modes = 2 * (evidence.fits[best] - evidence.fits[name])
        gap = max(gap, gap_at_modes)
    s = 2 * np.nan_to_num(Difference(log_terms[name], log_terms[best]).se) if log_terms else 0.0
    return bool(gap > min(2 * s, s**2 / 8))


def _messages(
    plan: PlanSummary, contenders: list[bool], scores: Scores, evidence: Evidence | None
) -> tuple[list[str], Messages, list[str]]:
    """The warnings that bear on all the models, each model's own warnings, and the notes."""
    names = plan.models
    general = many_models(len(names))  # This warns if there are so many that the winner may be chance.
    of_models = {name: list(evidence.warnings.get(name, ())) if evidence else [] for name in names}
    notes = [*scores.notes]
    if evidence:
        general += evidence.cautions
        notes = [*evidence.prior_notes(names[0]), *evidence.notes, *notes]
    if evidence and has_few_steps(plan.start, plan.steps):
        # Such a score has little say beside the Bayes factors, so its warnings become notes.
        demoted = {name: [f"Of its score: {text}" for text in own] for name, own in scores.warnings.items()}
        notes += by_model(demoted)
    else:
        general += scores.cautions
        for name, own in scores.warnings.items():
            of_models[name] = [*own, *of_models[name]]
        # `few_decide` warns if the runner-up's gap in score is large, but comes mostly from a few observations.
        gap = Difference(scores.terms[names[1]], scores.terms[names[0]])
        general += few_decide(gap, names[0], names[1], _scale(plan, scores))
    # The winner may have won by fitting noise only if some contender has fewer parameters than it has.
    if any(stays and size < plan.sizes[0] for stays, size in zip(contenders, plan.sizes)):
        general += close_field(len(names), sum(contenders))
    return list(dict.fromkeys(general)), of_models, notes
