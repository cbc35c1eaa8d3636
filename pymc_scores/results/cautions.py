"""Doubts about a decision, however right its numbers are."""

from collections.abc import Hashable

import numpy as np

from pymc_scores.results.pairing import Difference
from pymc_scores.results.terms import Terms

FEW_STEPS = 10
MANY_MODELS = 32
MANY_CLOSE = 6
RULED_OUT = 6.0  # the least gap that rules a model out, on the scale of a deviance

SORTED = (
    "The rows are sorted by a predictor, so each is predicted by extrapolation, which penalises flexible models. "
    "Use shuffles=. If this is the order of time, pass it as order= to say so."
)
FEWEST_CHANGES = 9  # a sorted predictor with fewer is a factor, whose levels come one after another


def before_scoring(models: int, steps: int, sorted_by_predictor: bool) -> list[str]:
    texts = [SORTED] if sorted_by_predictor else []
    if steps < FEW_STEPS:
        texts.append(
            f"Only {steps} steps are scored, too few for a standard error, so dse and p_worse mean little. Treat the "
            "ranking as a hint, or score more steps with an earlier start= or smaller groups."
        )
    return texts + many_models(models)


def many_models(models: int) -> list[str]:
    if models < MANY_MODELS:
        return []
    return [
        f"Among {models:,} candidates, some will fit well by chance, so the winner may be one of them. Report all the "
        "models that are not ruled out, or compare fewer."
    ]


def close_field(models: int, close: int) -> list[str]:
    """`close` counts the models, the winner among them, that the data cannot tell from it."""
    if models >= MANY_MODELS or close < MANY_CLOSE:
        return []
    return [
        f"The data cannot tell {close} of the candidates apart, so the winner may be chance. Report them all, or "
        "compare fewer."
    ]


def few_decide(gap: Difference, best: Hashable, other: Hashable, scale: float) -> list[str]:
    """A warning if a gap that looks large comes from three observations at most."""
    shares = np.nan_to_num(gap.one.by_element - gap.other.by_element)
    if gap.by_step.shape[1] < 2 * FEW_STEPS or scale * gap.total < RULED_OUT:
        return []
    largest = np.sort(shares)[-3:]
    if largest.sum() < 0.8 * gap.total or largest @ largest < 2 / 3 * (shares @ shares):
        return []
    count = 1 + int(np.argmax(largest[::-1].cumsum() >= 0.8 * gap.total))
    return [
        f"A few steps decide the gap between '{best}' and '{other}': {count} of the observations make most of it. Find "
        "them with pms.plot_pointwise, and check them or add a model with heavier tails."
    ]


def deviance_scale(terms: Terms, rule: str, unit_free: bool) -> float:
    """The factor that puts a difference of scores on the scale of one in BIC, roughly so unless it is unit-free."""
    if rule == "log":  # whose terms, unlike their differences, change with the units of the data
        return 2.0 if terms.weights is None else 2 / float(terms.weights[terms.steps >= terms.start].mean())
    # Under a right Normal model, the unit-free terms are z² − 2, whose mean absolute value is 1.5.
    typical = np.abs(terms.values.mean(axis=1)[terms.steps >= terms.start]).mean()
    return 1.0 if unit_free or not typical else float(1.5 / typical)


def has_sorted_column(table: np.ndarray) -> bool:
    """Whether a predictor with many values rises or falls throughout."""
    changes = np.sign(np.diff(table.reshape(len(table), -1).astype(float), axis=0))
    count = np.abs(changes).sum(axis=0)
    return bool(((count >= FEWEST_CHANGES) & (np.abs(changes.sum(axis=0)) == count)).any())
