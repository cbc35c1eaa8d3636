"""Warnings that a comparison of models may mislead, even though its numbers are computed correctly.

Each model predicts the data one *step* (a row, or a group of rows) at a time from the steps before it. Its score is
the sum of its losses, called *terms*, and the *gap* between two models is the difference of their scores. The first
few steps, the *start*, are not scored. A ranking by score is doubtful if there are few steps, if there are many models,
if the rows are sorted, or if a few observations make most of a gap.

Each check returns a list of messages, which is empty if all is well.
"""

from collections.abc import Hashable

import numpy as np

from pymc_scores.results.pairing import Difference
from pymc_scores.results.terms import Terms

FEW_STEPS = 10  # Fewer scored steps than this give no useful standard error.
MANY_MODELS = 32  # Among this many models, some fit well by chance.
MANY_CLOSE = 6  # If the data cannot tell this many models apart, the winner among them may be chance.
RULED_OUT = 6.0  # The least gap that rules a model out. As a deviance, it is a Bayes factor of about 20.

# A few observations decide a gap if the largest FEW_OBSERVATIONS contributions make up both of these shares.
FEW_OBSERVATIONS = 3
SHARE_OF_GAP = 0.8
SHARE_OF_SQUARES = 2 / 3  # This is a share of the sum of all the squared contributions.

# Under a right Normal model, Hyvärinen terms that are freed of units are z² − 2. This is their mean absolute value.
TYPICAL_TERM = 1.5

SORTED = (
    "The rows are sorted by a predictor, so each is predicted by extrapolation, which penalises flexible models. "
    "Use shuffles=. If this is the order of time, pass it as order= to say so."
)
# A sorted predictor whose value changes fewer times than this is taken for a factor that is listed level by level.
FEWEST_CHANGES = 9


def before_scoring(models: int, steps: int, sorted_by_predictor: bool) -> list[str]:
    """The warnings that need no score: for too many models, too few scored steps, or sorted rows."""
    texts = [SORTED] if sorted_by_predictor else []
    if steps < FEW_STEPS:
        texts.append(
            f"Only {steps} steps are scored, too few for a standard error, so dse and p_worse mean little. Treat the "
            "ranking as a hint, or score more steps with an earlier start= or smaller groups."
        )
    return texts + many_models(models)


def many_models(models: int) -> list[str]:
    """A warning if so many models are compared that the winner may be chance."""
    if models < MANY_MODELS:
        return []
    return [
        f"Among {models:,} candidates, some will fit well by chance, so the winner may be one of them. Report all the "
        "models that are not ruled out, or compare fewer."
    ]


def close_field(models: int, close: int) -> list[str]:
    """A warning if many models are about as good as the winner. `close` counts them, the winner included.

    With MANY_MODELS or more there is none, since `many_models` then gives much the same warning.
    """
    if models >= MANY_MODELS or close < MANY_CLOSE:
        return []
    return [
        f"The data cannot tell {close} of the candidates apart, so the winner may be chance. Report them all, or "
        "compare fewer."
    ]


def few_decide(gap: Difference, best: Hashable, other: Hashable, scale: float) -> list[str]:
    """A warning if a gap that looks large comes from three observations at most.

    `gap` holds the terms of the model named `other` minus those of `best`. `scale` turns a gap into a deviance.
    There is no warning with fewer than twice FEW_STEPS scored steps, or for a gap too small to rule `other` out.
    """
    rival_terms = gap.one
    best_terms = gap.other
    # `by_element` is each observed value's share of a model's score. It is NaN for a value that is never scored.
    contributions = np.nan_to_num(rival_terms.by_element - best_terms.by_element)
    n_steps = gap.by_step.shape[1]
    if n_steps < 2 * FEW_STEPS or scale * gap.total < RULED_OUT:
        return []
    largest = np.sort(contributions)[-FEW_OBSERVATIONS:]
    most_of_gap = SHARE_OF_GAP * gap.total
    if largest.sum() < most_of_gap or largest @ largest < SHARE_OF_SQUARES * (contributions @ contributions):
        return []
    running_total = largest[::-1].cumsum()
    count = 1 + int(np.argmax(running_total >= most_of_gap))
    return [
        f"A few steps decide the gap between '{best}' and '{other}': most of it comes from {count} of the "
        "observations. See where with pms.plot_pointwise, and check those data or add a model with heavier tails."
    ]


def deviance_scale(terms: Terms, rule: str, unit_free: bool) -> float:
    """The factor that puts a gap in score on the scale of a deviance, which is that of a gap in BIC.

    `terms` are those of one well-fitting model. `unit_free` says that they are already weighted to remove the units of
    the data. Otherwise the factor for a rule other than the log rule is rough, since it comes from the size of the
    terms.
    """
    is_scored = terms.steps >= terms.start
    if rule == "log":
        # A deviance is twice a gap in log score, whatever the units of the data. Only weights must be divided out.
        return 2.0 if terms.weights is None else 2 / float(terms.weights[is_scored].mean())
    # The values have shape (orders, Monte Carlo replicates, observed values), and are averaged over the replicates.
    typical = np.abs(terms.values.mean(axis=1)[is_scored]).mean()
    if unit_free or typical == 0:
        return 1.0
    return float(TYPICAL_TERM / typical)


def has_sorted_column(table: np.ndarray) -> bool:
    """Whether some column of a table of predictors takes many values, and only rises or only falls down the rows."""
    columns = table.reshape(len(table), -1).astype(float)
    directions = np.sign(np.diff(columns, axis=0))
    n_changes = np.abs(directions).sum(axis=0)
    is_monotone = np.abs(directions.sum(axis=0)) == n_changes
    return bool(((n_changes >= FEWEST_CHANGES) & is_monotone).any())
