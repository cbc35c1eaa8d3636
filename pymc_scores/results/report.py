"""A verdict, and its report: the best model, both criteria against the runner-up, and what is not ruled out."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pymc_scores.results.bayes_factor import strength
from pymc_scores.results.cautions import RULED_OUT
from pymc_scores.results.fit import MISFIT
from pymc_scores.results.plan import PlanSummary
from pymc_scores.results.text import counted, listed, rounded

SAME_SCORE = 1e-11  # two scores that differ by less than this share of their size differ by rounding
SAME_EVIDENCE = 1e-9  # the same, for a log Bayes factor
LONGEST_FACTOR = 13  # past this log, a Bayes factor is written as a power of ten

# Only a stored selection can have been ranked with an allowance.
CRITERIA = {
    "evidence": "the Bayes factor",
    "score": "the score",
    "score and allowance": "the score, with an allowance for each parameter",
}
NEARLY_SURE = 0.99  # a larger probability is not printed
NEGLIGIBLE = 0.001  # nor is a smaller one


@dataclass(frozen=True)
class Verdict:
    """All that a selection says. Each list has an entry for each of the plan's models, which are ranked best first."""

    plan: PlanSummary
    columns: dict[str, list]  # of the table
    ranked_by: str  # a key of CRITERIA
    ruled_out_by: Literal["evidence", "score"]
    tied: list[int]  # the places of the models, the best among them, that Monte Carlo error alone may set apart
    sensitivity: Sequence[tuple[int, list[float]]]  # log_bf at each multiple of the fraction
    warnings: list[str]
    notes: list[str]
    prior_effects: Sequence[dict[str, float]] = ()  # by variable; empty without Bayes factors

    @property
    def names(self) -> Sequence[Hashable]:
        return self.plan.models


def score_leader(columns: Mapping[str, list]) -> int | None:
    """The place of the model with the lowest score, or None without scores. Of equal scores, it is the first."""
    scores = np.array(columns["score"])
    if np.isnan(scores).any():
        return None
    return int(np.argmax(scores <= scores.min() + SAME_SCORE * np.abs(scores.min())))


def sentences(verdict: Verdict) -> list[str]:
    parts = (_winner, _probabilities, _bayes_factor, _score_factor, _disagreement, _contenders, _misfit)
    return [sentence for part in parts for sentence in part(verdict)]


def _winner(verdict: Verdict) -> Iterator[str]:
    names = verdict.names
    columns = verdict.columns
    criterion = "the penalised score" if verdict.plan.score == "penalised" else CRITERIA[verdict.ranked_by]
    place = f"the best of {len(names)} models by {criterion}"
    if len(verdict.tied) > 1:
        errors = columns["mcse_log_bf" if verdict.ranked_by == "evidence" else "mcse_diff"]
        within = ", to within Monte Carlo error" if any(errors[k] > SAME_EVIDENCE for k in verdict.tied) else ""
        yield f"{listed([names[k] for k in verdict.tied])} are tied for {place}{within}."
    else:
        yield f"'{names[0]}' is {place}."


def _of_best(verdict: Verdict, quantity: str) -> str:
    """The subject of a sentence about the best model. "Its" serves only if the first sentence named no other."""
    return f"The {quantity} of '{verdict.names[0]}'" if len(verdict.tied) > 1 else f"Its {quantity}"


def _probabilities(verdict: Verdict) -> Iterator[str]:
    if not verdict.plan.evidence:
        return
    odds = "equal prior odds" if np.ptp(verdict.columns["prior"]) == 0 else "the prior odds given"
    probabilities = verdict.columns["probability"]
    top = int(np.argmax(probabilities))
    other = f" (that of '{verdict.names[top]}' is {_probability(probabilities[top])})" if top else ""
    yield f"{_of_best(verdict, 'probability')} is {_probability(probabilities[0])}{other}, with {odds}."


def _probability(p: float) -> str:
    if p > NEARLY_SURE:
        return "over 0.99"
    return "under 0.001" if p < NEGLIGIBLE else rounded(p, 2)


def _bayes_factor(verdict: Verdict) -> Iterator[str]:
    if not verdict.plan.evidence:
        return
    rival = verdict.names[1]
    log_factor = 0.0 - verdict.columns["log_bf"][1]
    error = verdict.columns["mcse_log_bf"][1]
    if abs(log_factor) < SAME_EVIDENCE:
        log_factor = 0.0
    factor = rounded(np.exp(log_factor), 2) if abs(log_factor) < LONGEST_FACTOR else f"10^{log_factor / np.log(10):.0f}"
    details = f"log {rounded(log_factor, 3)}"
    if error > 0:
        details += f", Monte Carlo error {rounded(error, 1)}"
    if abs(log_factor) <= np.fmax(2 * error, 0):
        reading = "it favours neither"
    elif log_factor > 0:
        reading = f"the evidence is {strength(log_factor)}"
    else:
        reading = f"the evidence for '{rival}' is {strength(log_factor)}"
    against = f"the runner-up, '{rival}'," if len(verdict.names) > 2 else f"'{rival}'"
    subject = _of_best(verdict, f"{verdict.plan.evidence} Bayes factor")
    yield f"{subject} against {against} is {factor} ({details}): {reading}."


def _score_factor(verdict: Verdict) -> Iterator[str]:
    plan = verdict.plan
    columns = verdict.columns
    if not plan.steps:
        yield "There is no score, since its start would take all the rows."
        return
    best, rival = verdict.names[:2]
    factor = -columns["score_diff"][1]
    details = [f"{plan.rule} rule", counted(plan.steps, plan.step)]
    if abs(factor) <= SAME_SCORE * abs(columns["score"][0]):
        yield f"The scores of '{best}' and '{rival}' are equal ({', '.join(details)})."
        return
    for label, error in (("standard error", columns["dse"][1]), ("Monte Carlo error", columns["mcse_diff"][1])):
        if error > 0:
            details.append(f"{label} {rounded(error, 2)}")
    reading = f"a negative one favours '{best}'" if factor < 0 else f"a positive one favours '{rival}'"
    subject = _of_best(verdict, "score factor")
    yield f"{subject} against '{rival}' is {rounded(factor, 3)} ({', '.join(details)}): {reading}."


def _disagreement(verdict: Verdict) -> Iterator[str]:
    by_score = score_leader(verdict.columns)
    if by_score is None or not verdict.plan.evidence:
        return
    by_evidence = int(np.argmax(verdict.columns["log_bf"]))
    if by_score != by_evidence:
        yield (
            f"The two criteria disagree: '{verdict.names[by_evidence]}' leads by the Bayes factor, and "
            f"'{verdict.names[by_score]}' by the score."
        )


def _contenders(verdict: Verdict) -> Iterator[str]:
    names = verdict.names
    columns = verdict.columns
    rivals = [k for k in range(1, len(names)) if columns["contender"][k]]
    subject = "The data" if verdict.ruled_out_by == "evidence" else "The scores"
    if not rivals:
        yield f"{subject} rule out {'the other model' if len(names) == 2 else 'all the others'}."
        return
    yield f"{subject} do not rule out {listed([names[k] for k in rivals])}."
    if verdict.ruled_out_by != "evidence":
        return
    # The sentence on the disagreement has said why the score's leader stays.
    others = [k for k in rivals if k != score_leader(columns)]
    unlikely = [names[k] for k in others if 2 * (max(columns["log_bf"]) - columns["log_bf"][k]) > RULED_OUT]
    if unlikely:
        yield (
            f"The Bayes factor is over 20 against {listed(unlikely)}, but the gap in fit is small beside its standard "
            "error, as it is when both models are wrong."
        )


def _misfit(verdict: Verdict) -> Iterator[str]:
    if verdict.columns["fit_p"][0] < MISFIT:
        yield (
            f"But '{verdict.names[0]}' does not fit: the data are not spread over its predictive distributions as they "
            f"should be (p < {MISFIT}). Look at pms.plot_pit, and add other models."
        )
