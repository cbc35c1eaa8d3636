"""The score of every subset of a regression's predictors."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import batched, combinations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from rich.progress import track
from scipy.special import ndtr

from pymc_scores.errors import ScoreError, warn
from pymc_scores.exact.design import Design, independent
from pymc_scores.exact.recursion import joint_terms, prequential_terms
from pymc_scores.results.cautions import before_scoring

MAX_PREDICTORS = 20
QUICK = 10**8  # subsets × rows × columns, which take some seconds
MAX_TERMS = 10**9  # subsets × rows


def subsets_by_size(items: Sequence[int], most: int) -> Iterator[tuple[tuple[int, ...], ...]]:
    """All the subsets, in batches of one size."""
    for size in range(len(items) + 1):
        yield from batched(combinations(items, size), most)


def compare_subsets(
    X: ArrayLike,
    y: ArrayLike,
    *,
    kind: str = "prequential",
    sigma: float | None = None,
    start: int | None = None,
    order: ArrayLike | None = None,
    intercept: bool = True,
    always: Sequence[Hashable] = (),
    progressbar: bool = True,
) -> pd.DataFrame:
    """Rank all 2ᵏ subsets of k predictors by `linear_score` under flat priors, on one start and order.

    Parameters
    ----------
    X : pandas.DataFrame or array-like
        Up to 20 predictors, besides those in `always`. Aliased ones count once in a subset.
    y, kind, sigma, start, order
        As in `linear_score`. The default start is that of the largest model.
    intercept : bool, default True
        Keep an intercept in every model. A constant column of `X` serves as that intercept.
    always : sequence of column names
        Predictors to keep in every model.
    progressbar : bool
        Whether a long job shows the time left.

    Returns
    -------
    pandas.DataFrame
        Best first, with ``rank``, ``score``, ``score_diff``, ``dse``, ``p_worse`` and ``se`` as in `compare`, and
        each model's ``predictors`` and their number ``size``. ``attrs`` holds the start and the order.

    Examples
    --------
    >>> rng = np.random.default_rng(1)
    >>> X = pd.DataFrame(rng.normal(size=(200, 3)), columns=["a", "b", "c"])
    >>> compare_subsets(X, X.a - X.c + rng.normal(size=200)).index[0]
    'a + c'
    """
    design = Design(X, y, kind, sigma, start, order)
    always = [always] if isinstance(always, str) else list(always)
    unknown = [name for name in always if name not in design.columns]
    if unknown:
        raise ScoreError(f"always= names {unknown}, but the columns of X are {design.columns}.")
    constant = [int(j) for j in np.flatnonzero((np.ptp(design.X, axis=0) == 0) & (design.X[0] != 0) & intercept)]
    if intercept and not constant:
        constant = [len(design.columns)]
        design.X, design.columns = (np.column_stack([design.X, np.ones(len(design.y))]), [*design.columns, "intercept"])
    kept = [j for j, name in enumerate(design.columns) if name in always or j in constant]
    optional = [j for j in range(len(design.columns)) if j not in kept]
    if len(optional) > MAX_PREDICTORS or 2 ** len(optional) * len(design.y) > MAX_TERMS:
        raise ScoreError(
            f"{len(optional):,} predictors make 2^{len(optional)} subsets. The limits are {MAX_PREDICTORS} "
            f"predictors and {MAX_TERMS:,} subsets × rows. Drop some, or keep some in every model with always=."
        )
    whole = design.by_rank()
    rows, first = whole.training_sample(flat=True)
    data = np.column_stack([design.X, design.y])[rows]
    is_aliased = whole.size < design.size
    whole.require_residual(np.column_stack([whole.X, whole.y])[rows if kind == "joint" else rows[: first + 1]])
    factor = np.linalg.qr(design.X / np.maximum(np.abs(design.X).max(axis=0), 1e-300), "r")
    warn(
        design.warnings(len(data) - whole.X.shape[1])
        + before_scoring(2 ** len(optional), len(data) - first, design.is_sorted)
    )

    def terms(subsets: Sequence[tuple[int, ...]]) -> np.ndarray:
        columns = [[*kept, *subset] for subset in subsets]
        columns = [[own[j] for j in independent(factor[:, own])] for own in columns] if is_aliased else columns
        ranks = np.array(list(map(len, columns)))
        found = np.empty((len(columns), len(data) - first))
        for alike in (np.flatnonzero(ranks == rank) for rank in np.unique(ranks)):
            batch = data.T[np.array([[*columns[i], -1] for i in alike])].mT
            found[alike] = (
                joint_terms(batch, design.sigma) if kind == "joint" else prequential_terms(batch, first, design.sigma)
            )
        return found

    batches = list(subsets_by_size(optional, 1 + 2**19 // data.size))
    # Two passes, so that memory does not grow with subsets × rows.
    subsets = [subset for batch in batches for subset in batch]
    shown = partial(track, batches, disable=not progressbar or len(subsets) * data.size < QUICK)
    scores = np.concatenate([terms(batch).sum(axis=1) for batch in shown(description="Scores (1 of 2)")])
    best = terms([subsets[scores.argmin()]])
    variances = [
        np.var([own := terms(batch), own - best], axis=2, ddof=1) for batch in shown(description="Errors (2 of 2)")
    ]
    se, dse = np.sqrt(best.size * np.concatenate(variances, axis=1))
    dse[scores.argmin()] = 0
    predictors = [tuple(design.columns[j] for j in sorted((*kept, *s)) if j not in constant) for s in subsets]
    with np.errstate(invalid="ignore", divide="ignore"):
        columns = {"score": scores, "score_diff": scores - scores.min(), "dse": dse}
        columns |= {"p_worse": ndtr(columns["score_diff"] / dse), "se": se}
    labels = [" + ".join(map(str, names)) or "(none)" for names in predictors]
    table = pd.DataFrame({**columns, "size": list(map(len, predictors)), "predictors": predictors}, labels)
    table = table.sort_values("score", kind="stable")
    table.insert(0, "rank", np.arange(len(table)))
    table.attrs = {"start": first, "order": tuple(rows.tolist())}
    return table
