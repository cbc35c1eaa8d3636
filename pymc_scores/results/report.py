"""The outcome of a model selection (a `Verdict`), and the sentences that report it.

Each model has up to two criteria: a Bayes factor (its *evidence*), where higher is better, and a predictive *score*,
where lower is better. The *score factor* of A against B is A's score minus B's. The *contenders* are the models that
the data do not rule out. The report names the best model, gives both criteria against the runner-up, lists the
contenders, and says if the best model fits badly.

`sentences` assembles the report from one generator for each topic, which yields nothing if its topic does not apply.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pymc_scores.results.bayes_factor import SAME_EVIDENCE, strength
from pymc_scores.results.cautions import RULED_OUT
from pymc_scores.results.fit import MISFIT
from pymc_scores.results.plan import PlanSummary
from pymc_scores.results.text import counted, listed, rounded

SAME_SCORE = 1e-11  # Two scores that differ by less than this share of their size differ only by rounding.
LONGEST_FACTOR = 13  # A Bayes factor whose log is past this is written as a power of ten.

# The words for what ranked the models. The last occurs only in selections that an earlier release stored.
CRITERIA = {
    "evidence": "the Bayes factor",
    "score": "the score",
    "score and allowance": "the score, with an allowance for each parameter",
}
# A probability outside these limits is printed as "over 0.99" or "under 0.001".
NEARLY_SURE = 0.99
NEGLIGIBLE = 0.001


@dataclass(frozen=True)
class Verdict:
    """The outcome of a selection. Wherever models are listed, the best comes first.

    Attributes
    ----------
    plan : PlanSummary
        The models' names, and the choices that were made in comparing them. Its `evidence` is the kind of Bayes factor,
        such as "fractional", or None. Its `steps` counts the terms of the score, and `step` is the word for one. There
        are none if the *start*, the first rows that a score only conditions on, would take all the rows.
    columns : dict of list
        The comparison table. "log_bf" and "score_diff" are each model's against the best, and "mcse_log_bf" and
        "mcse_diff" are their Monte Carlo errors. "dse" is the standard error of "score_diff" due to the data, and
        "fit_p" is the p-value of a test of the model's fit. "prior" and "probability" are the model's prior and
        posterior probabilities, and "contender" says whether it is a contender.
    ranked_by, ruled_out_by : str
        The criterion that ranked the models, which is a key of CRITERIA, and the one that chose the contenders.
    tied : list of int
        The ranks of the models that share first place to within Monte Carlo error. It is [0] for a clear winner.
    sensitivity : list of (int, list of float)
        For fractional Bayes factors, "log_bf" again with the fraction of the likelihood multiplied by 1, 2, 4, ….
    warnings, notes : list of str
    prior_effects : list of dict
        For each model, how much each variable's prior moves its log evidence. It is empty without Bayes factors.
    """

    plan: PlanSummary
    columns: dict[str, list]
    ranked_by: str
    ruled_out_by: Literal["evidence", "score"]
    tied: list[int]
    sensitivity: Sequence[tuple[int, list[float]]]
    warnings: list[str]
    notes: list[str]
    prior_effects: Sequence[dict[str, float]] = ()

    @property
    def names(self) -> Sequence[Hashable]:
        return self.plan.models


def score_leader(columns: Mapping[str, list]) -> int | None:
    """The row of the table with the lowest score, or None if there are no scores. Of equal scores, the first wins."""
    scores = np.array(columns["score"])
    if np.isnan(scores).any():
        return None
    lowest = scores.min()
    is_lowest = scores <= lowest + SAME_SCORE * np.abs(lowest)
    return int(np.argmax(is_lowest))


def sentences(verdict: Verdict) -> list[str]:
    """The whole report, as a list of sentences."""
    parts = (_winner, _probabilities, _bayes_factor, _score_factor, _disagreement, _contenders, _misfit)
    return [sentence for part in parts for sentence in part(verdict)]


def _winner(verdict: Verdict) -> Iterator[str]:
    """Name the best model, or those that are tied for first place."""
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
    """The subject of a sentence on the best model: "Its probability", or after a tie "The probability of 'a'"."""
    return f"The {quantity} of '{verdict.names[0]}'" if len(verdict.tied) > 1 else f"Its {quantity}"


def _probabilities(verdict: Verdict) -> Iterator[str]:
    """Give the best model's posterior probability, and that of any model which the user's prior odds put above it."""
    if not verdict.plan.evidence:
        return
    odds = "equal prior odds" if np.ptp(verdict.columns["prior"]) == 0 else "the prior odds given"
    probabilities = verdict.columns["probability"]
    top = int(np.argmax(probabilities))
    other = f" (that of '{verdict.names[top]}' is {_probability(probabilities[top])})" if top != 0 else ""
    yield f"{_of_best(verdict, 'probability')} is {_probability(probabilities[0])}{other}, with {odds}."


def _probability(p: float) -> str:
    if p > NEARLY_SURE:
        return "over 0.99"
    return "under 0.001" if p < NEGLIGIBLE else rounded(p, digits=2)


def _bayes_factor(verdict: Verdict) -> Iterator[str]:
    """Give the Bayes factor of the best model against the runner-up, and its strength in words."""
    if not verdict.plan.evidence:
        return
    rival = verdict.names[1]
    log_factor = -verdict.columns["log_bf"][1]
    error = verdict.columns["mcse_log_bf"][1]
    if abs(log_factor) < SAME_EVIDENCE:  # Anything smaller is only rounding error.
        log_factor = 0.0
    if abs(log_factor) < LONGEST_FACTOR:
        factor = rounded(np.exp(log_factor), digits=2)
    else:
        factor = f"10^{log_factor / np.log(10):.0f}"
    details = f"log {rounded(log_factor, digits=3)}"
    if error > 0:
        details += f", Monte Carlo error {rounded(error, digits=1)}"
    # A log factor within two Monte Carlo errors of zero has no sure sign. `fmax` takes an error of NaN for zero.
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
    """Give the best model's score minus the runner-up's, with its errors."""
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
            details.append(f"{label} {rounded(error, digits=2)}")
    reading = f"a negative one favours '{best}'" if factor < 0 else f"a positive one favours '{rival}'"
    subject = _of_best(verdict, "score factor")
    yield f"{subject} against '{rival}' is {rounded(factor, digits=3)} ({', '.join(details)}): {reading}."


def _disagreement(verdict: Verdict) -> Iterator[str]:
    """Say so if the Bayes factor and the score favour different models."""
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
    """List the models that are not ruled out, and explain any that stays despite a large Bayes factor against it."""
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
    # The model with the lowest score is never ruled out, and `_disagreement` has already named it.
    others = [k for k in rivals if k != score_leader(columns)]
    log_bf = columns["log_bf"]
    # RULED_OUT is on the scale of a deviance, which is twice a log Bayes factor. It stands for a factor of about 20.
    unlikely = [names[k] for k in others if 2 * (max(log_bf) - log_bf[k]) > RULED_OUT]
    if unlikely:
        yield (
            f"The Bayes factor is over 20 against {listed(unlikely)}, but the gap in fit is small beside its standard "
            "error, as it is when both models are wrong."
        )


def _misfit(verdict: Verdict) -> Iterator[str]:
    """Say so if even the best model fails the test of fit."""
    if verdict.columns["fit_p"][0] < MISFIT:
        yield (
            f"But '{verdict.names[0]}' does not fit: the data are not spread over its predictive distributions as they "
            f"should be (p < {MISFIT}). Look at pms.plot_pit, and add other models."
        )
