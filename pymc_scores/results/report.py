"""A selection in sentences: the winner, the strength of the evidence, what is not ruled out, and then the method."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from pymc_scores.results.bayes_factor import strength
from pymc_scores.results.cautions import RULED_OUT
from pymc_scores.results.fit import MISFIT
from pymc_scores.results.text import listed, rounded
from pymc_scores.results.verdict import Method


def sentences(names: Sequence[Hashable], attrs: dict[str, Any]) -> list[str]:
    parts = (_winner, _strength, _contenders, _fit, _score_factor, _method)
    return [sentence for part in parts for sentence in part(names, attrs)]


def _winner(names: Sequence[Hashable], attrs: dict[str, Any]) -> Iterator[str]:
    criterion = "the Bayes factor" if attrs["ranked_by_evidence"] else "the score"
    if attrs["is_tie"]:
        error = attrs["columns"]["mcse_log_bf" if attrs["ranked_by_evidence"] else "mcse_diff"][1]
        within = ", to within Monte Carlo error" * (error > 1e-9)
        yield f"'{names[0]}' and '{names[1]}' are tied for the best of {len(names)} models by {criterion}{within}."
    else:
        yield f"'{names[0]}' is the best of {len(names)} models by {criterion}."


def _strength(names: Sequence[Hashable], attrs: dict[str, Any]) -> Iterator[str]:
    if not attrs["evidence"]:
        return
    columns = attrs["columns"]
    k = 1 + int(np.argmax(columns["log_bf"][1:]))
    value, error, best, rival = -columns["log_bf"][k], columns["mcse_log_bf"][k], f"'{names[0]}'", f"'{names[k]}'"
    factor = rounded(np.exp(abs(value)), 2) if abs(value) < 13 else f"10^{abs(value) / np.log(10):.0f}"
    details = f"Bayes factor {factor}; log {rounded(abs(value), 3)}" + f", Monte Carlo error {rounded(error, 1)}" * (
        error > 0
    )
    closest = ", its closest rival," * (len(names) > 2)
    if abs(value) <= np.fmax(2 * error, 1e-9):
        yield f"The Bayes factor does not tell {best} from {rival}" + f" ({details})" * (error > 0) + "."
    elif value > 0:
        yield f"The evidence for {best} against {rival}{closest} is {strength(value)} ({details})."
    else:
        yield f"The two criteria disagree: the Bayes factor favours {rival} over {best}."
        yield f"That evidence is {strength(value)} ({details})."
    odds, p = "equal prior odds" if np.ptp(columns["prior"]) == 0 else "the prior odds given", columns["probability"]
    other = f", and that of '{names[top]}' is {_probability(p[top])}" if (top := int(np.argmax(p))) else ""
    yield f"With {odds} among these models, the probability of {best} is {_probability(p[0])}{other}."


def _probability(p: float) -> str:
    return "over 0.99" if p > 0.99 else "under 0.001" if p < 0.001 else rounded(p, 2)


def _contenders(names: Sequence[Hashable], attrs: dict[str, Any]) -> Iterator[str]:
    columns = attrs["columns"]
    rivals = [k for k in range(1, len(names)) if columns["contender"][k]]
    subject = "The data" if attrs["ruled_out_by_evidence"] else "The scores"
    if not rivals:
        yield f"{subject} rule out {'the other model' if len(names) == 2 else 'all the others'}."
        return
    yield f"{subject} do not rule out {listed([names[k] for k in rivals])}."
    if unlikely := [names[k] for k in rivals if 2 * (max(columns["log_bf"]) - columns["log_bf"][k]) > RULED_OUT]:
        reason = "the gap in fit is small beside its standard error, as it is when both models are wrong"
        reason = (
            reason if attrs["ruled_out_by_evidence"] else "the gap in score is small, or has a large standard error"
        )
        yield f"The Bayes factor is over 20 against {listed(unlikely)}, but {reason}."


def _fit(names: Sequence[Hashable], attrs: dict[str, Any]) -> Iterator[str]:
    p = attrs["columns"]["fit_p"][0]
    if p < MISFIT:
        yield (
            f"But '{names[0]}' does not fit: the data are not spread over its predictive distributions as they should "
            f"be (p < {MISFIT}). Look at pms.plot_pit, and add other models."
        )
    elif np.isfinite(p):
        yield f"A test of the calibration of its predictive distributions gives p = {rounded(p, 2)}."


def _score_factor(names: Sequence[Hashable], attrs: dict[str, Any]) -> Iterator[str]:
    if not attrs["steps"]:
        return
    columns, allowance = attrs["columns"], attrs["allowance"] / attrs["scale"] * (not attrs["ranked_by_evidence"])
    gap, named = (
        columns["score_diff"][1],
        {"standard error": columns["dse"][1], "Monte Carlo error": columns["mcse_diff"][1]},
    )
    errors = ", ".join(f"{label} {rounded(value, 2)}" for label, value in named.items() if value > 1e-9)
    ranking = f", and the ranking adds {rounded(allowance, 2)} for each effective parameter" * bool(allowance)
    lead = f"is {rounded(abs(gap), 3)} {'below' if gap > 0 else 'above'}" if abs(gap) > 1e-9 else "equals"
    errors = f" ({errors})" * bool(errors)
    yield f"The score of '{names[0]}' {lead} that of '{names[1]}'{errors}; lower is better{ranking}."
    if attrs["ranked_by_evidence"] and not attrs["is_tie"]:
        k = int(
            np.argmin(np.add(columns["score_diff"], np.multiply(attrs["sizes"], attrs["allowance"] / attrs["scale"])))
        )
        if k and -columns["score_diff"][k] > 2 * np.nan_to_num(columns["mcse_diff"][k]):
            yield f"The two criteria disagree: the score, from its {attrs['steps']} steps, favours '{names[k]}'."


def _method(names: Sequence[Hashable], attrs: dict[str, Any]) -> Iterator[str]:
    method, start, steps = Method(**attrs["method"]), attrs["start"], attrs["steps"]
    scale = ", and are put in words on Kass and Raftery's scale"
    if attrs["evidence"] == "fractional":
        fractions = " to ".join(dict.fromkeys(rounded(b, 2) for b in attrs["fractions"]))
        yield f"The Bayes factors are fractional ones, at the minimal fraction ({fractions}){scale}."
    elif attrs["evidence"]:
        yield f"The Bayes factors are {attrs['evidence']} ones, trained on the score's start{scale}."
    if not steps:
        yield "They rank the models, and there is no score, since its start would take all the rows."
        return
    if attrs["ranked_by_evidence"]:
        yield f"They rank the models, since the score's start takes {start} of the {start + steps} steps."
    weights = ", weighted to be free of units" * method.unit_free
    yield f"The score is the prequential {method.rule} score{method.scale}{weights}{method.why_rule}."
    orders = f"averaged over {attrs['orders']} orders" if attrs["orders"] > 1 else "in one order"
    yield f"It sums {steps} step{'s' * (steps > 1)} after a start of {start}, {orders}, {method.why_order}."
