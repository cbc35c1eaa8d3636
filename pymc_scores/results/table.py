"""The table that compares models by their scores, with a row for each model, in the manner of ``az.compare``.

A score is a sum of losses, called *terms*, so lower is better. The data are predicted one *step* (a row, or a group of
rows) at a time, after a *start* of unscored steps, and perhaps in several random *orders*.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import ndtr

from pymc_scores.results.pairing import Difference
from pymc_scores.results.terms import Terms
from pymc_scores.results.text import counted

LEAST_ERROR = 1e-300  # This stands in for a standard error of 0, so that two equal models get a p_worse of ½.


def ranking_columns(terms: Mapping[Hashable, Terms], doubtful: Collection[Hashable]) -> dict[str, list]:
    """The columns of the table, from the terms of models that are already sorted best first.

    "score_diff" is each score minus the best. "dse" is its standard error due to the data, "mcse_diff" its Monte Carlo
    error, and "shuffle_sd_diff" its standard deviation over the orders. "p_worse" is Φ(score_diff/dse). "se" and "mcse"
    are the errors of the score itself, and "warning" marks the models that are named in `doubtful`.
    """
    ranked = list(terms.values())
    best = ranked[0]
    gaps = [Difference(model, best) for model in ranked]
    score_diff = np.array([gap.total for gap in gaps])
    dse = np.array([gap.se for gap in gaps])
    p_worse = ndtr(score_diff[1:] / np.maximum(dse[1:], LEAST_ERROR))
    columns: dict[str, list] = {
        "rank": list(range(len(ranked))),
        "score": [model.total for model in ranked],
        "score_diff": score_diff.tolist(),
        "dse": dse.tolist(),
        "mcse_diff": [gap.mcse for gap in gaps],
        "p_worse": [np.nan, *p_worse.tolist()],
        "se": [model.se for model in ranked],
        "mcse": [model.mcse for model in ranked],
        "warning": [name in doubtful for name in terms],
    }
    n_orders = len(best.steps)  # `steps` has a row for each order, with the step at which each value is predicted.
    if n_orders > 1:
        columns["shuffle_sd_diff"] = [gap.shuffle_sd for gap in gaps]
    return columns


def index_of(names: Sequence[Hashable]) -> pd.Index:
    """An index that keeps the models' names as they are. pandas would turn None into NaN, and tuples into levels."""
    return pd.Index(names, dtype=object if any(name is None for name in names) else None, tupleize_cols=False)


def as_table(
    columns: Mapping[str, list], names: Sequence[Hashable], rule: str, start: int, steps: int, step: str = "step"
) -> pd.DataFrame:
    """The columns as a DataFrame, whose top left corner describes the score, as in "hyvarinen, 23 steps after 7".

    `steps` counts the steps that were scored, and `step` is the word for one of them.
    """
    table = pd.DataFrame(columns, index_of(names))
    after = f" after {start}" if start else ""
    table.columns.name = f"{rule}, {counted(steps, step)}{after}" if steps else None
    table.attrs = {"rule": rule, "start": start, "steps": steps}
    return table
