"""The columns of a comparison table."""

from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import ndtr

from pymc_scores.results.pairing import Difference
from pymc_scores.results.terms import Terms


def ranking_columns(terms: Mapping[Hashable, Terms], doubtful: Collection[Hashable]) -> dict[str, list]:
    """One entry for each model, in the order given, against the first."""
    own = list(terms.values())
    gaps = [Difference(t, own[0]) for t in own]
    totals = np.array([gap.total for gap in gaps])
    errors = np.array([gap.se for gap in gaps])
    return {
        "rank": list(range(len(own))),
        "score": [t.total for t in own],
        "score_diff": totals.tolist(),
        "dse": errors.tolist(),
        "mcse_diff": [gap.mcse for gap in gaps],
        "p_worse": [np.nan, *ndtr(totals[1:] / np.maximum(errors[1:], 1e-300)).tolist()],
        "se": [t.se for t in own],
        "mcse": [t.mcse for t in own],
        "warning": [name in doubtful for name in terms],
    } | ({"shuffle_sd_diff": [gap.shuffle_sd for gap in gaps]} if len(own[0].steps) > 1 else {})


def index_of(names: Sequence[Hashable]) -> pd.Index:
    """pandas would turn None into NaN, and tuples into levels."""
    return pd.Index(names, dtype=object if any(name is None for name in names) else None, tupleize_cols=False)


def as_table(
    columns: Mapping[str, list], names: Sequence[Hashable], rule: str, start: int, steps: int, step: str = "step"
) -> pd.DataFrame:
    """The corner of the table says what its scores are."""
    table = pd.DataFrame(columns, index_of(names))
    after = f" after {start}" if start else ""
    table.columns.name = f"{rule}, {steps} {step}s{after}" if steps else None
    table.attrs = {"rule": rule, "start": start, "steps": steps}
    return table
