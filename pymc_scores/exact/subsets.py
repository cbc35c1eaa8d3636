"""Rank every subset of a linear regression's predictors by its Hyvärinen score, in closed form.

The score is a sum of losses, or *terms*, one for each row, so lower is better. The prequential score predicts each row
from those before it, after a *start* of rows that are only conditioned on. All the subsets get the order of rows and
the start that suit the model with every predictor, so their terms can be compared row by row. Subsets of one size are
scored together, as a batch of matrices. Columns are *aliased* if some are linear combinations of the others.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import batched, chain, combinations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from rich.progress import track
from scipy.special import ndtr

from pymc_scores.errors import ScoreError, warn
from pymc_scores.exact.design import Design, independent
from pymc_scores.exact.recursion import joint_terms, prequential_terms
from pymc_scores.results.cautions import before_scoring

# A job is refused as too long if it has more optional predictors than this, or more subsets × rows.
MAX_PREDICTORS = 20
MAX_TERMS = 10**9
QUICK = 10**8  # A job with fewer subsets × rows × columns takes only seconds, and shows no progress bar.
BATCH_VALUES = 2**19  # A batch of subsets holds up to about this many numbers, which bounds the memory used.
LEAST_SCALE = 1e-300  # This is the scale of a column of zeros, so that rescaling it does not divide by zero.

type Subset = tuple[int, ...]  # The indices of some of the optional columns.


def subsets_by_size(items: Sequence[int], most: int) -> Iterator[tuple[Subset, ...]]:
    """All the subsets of `items`, smallest first, in batches of up to `most` subsets of equal size."""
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
    constant = _ensure_intercept(design) if intercept else []
    kept = [j for j, name in enumerate(design.columns) if name in always or j in constant]
    optional = [j for j in range(len(design.columns)) if j not in kept]
    n = len(design.y)
    n_subsets = 2 ** len(optional)
    if len(optional) > MAX_PREDICTORS or n_subsets * n > MAX_TERMS:
        raise ScoreError(
            f"{len(optional):,} predictors make 2^{len(optional)} subsets. The limits are {MAX_PREDICTORS} "
            f"predictors and {MAX_TERMS:,} subsets × rows. Drop some, or keep some in every model with always=."
        )

    full_model = design.by_rank()  # This has every predictor, but for the aliased columns.
    rows, start = full_model.order_and_start(flat=True)  # Under flat priors, the start's rows must have full rank.
    # If these rows are fitted exactly, an unknown σ has no proper posterior, and the job is refused.
    first_fitted = rows if kind == "joint" else rows[: start + 1]
    full_model.require_residual(np.column_stack([full_model.X, full_model.y])[first_fitted])
    warn(design.warnings(residual_degrees=n - full_model.X.shape[1]))
    warn(before_scoring(n_subsets, steps=n - start, sorted_by_predictor=design.is_sorted))

    scorer = _SubsetScorer(design, kept, rows, start, is_aliased=full_model.size < design.size)
    batches = list(subsets_by_size(optional, most=1 + BATCH_VALUES // scorer.data.size))
    is_long = n_subsets * scorer.data.size >= QUICK
    scores, se, dse = scorer.scores_and_errors(batches, progressbar=progressbar and is_long)

    predictors = []
    for subset in chain.from_iterable(batches):
        columns = sorted([*kept, *subset])
        predictors.append(tuple(design.columns[j] for j in columns if j not in constant))
    table = _ranked_table(predictors, scores, se, dse)
    table.attrs = {"start": start, "order": tuple(rows.tolist())}
    return table


def _ensure_intercept(design: Design) -> list[int]:
    """The indices of the design's constant columns. If it has none, a column of ones is added to it first."""
    is_constant = (np.ptp(design.X, axis=0) == 0) & (design.X[0] != 0)
    if is_constant.any():
        return np.flatnonzero(is_constant).tolist()
    design.X = np.column_stack([design.X, np.ones(len(design.y))])
    design.columns = [*design.columns, "intercept"]
    return [len(design.columns) - 1]


class _SubsetScorer:
    """Scores the models that have the columns `kept` and a subset of the others, with the `rows` in one order.

    `is_aliased` says whether the full design has aliased columns. If so, each subset is searched for its own.
    """

    def __init__(self, design: Design, kept: list[int], rows: np.ndarray, start: int, *, is_aliased: bool) -> None:
        self.design = design
        self.kept = kept
        self.start = start
        self.is_aliased = is_aliased
        self.data = np.column_stack([design.X, design.y])[rows]
        # The columns of this small triangular factor have the same linear dependences as those of X.
        scales = np.maximum(np.abs(design.X).max(axis=0), LEAST_SCALE)
        self.triangle = np.linalg.qr(design.X / scales, mode="r")

    def scores_and_errors(
        self, batches: Sequence[Sequence[Subset]], *, progressbar: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each subset's score, its standard error, and the standard error of its difference from the best score.

        The last needs the best subset's terms. So all the terms are computed twice, since keeping them would take
        memory in proportion to subsets × rows.
        """
        first_pass = track(batches, description="Scores (1 of 2)", disable=not progressbar)
        scores = np.concatenate([self._terms(batch).sum(axis=1) for batch in first_pass])
        best = scores.argmin()
        subsets = list(chain.from_iterable(batches))
        best_terms = self._terms([subsets[best]])

        variances = []
        variances_of_difference = []
        for batch in track(batches, description="Errors (2 of 2)", disable=not progressbar):
            terms = self._terms(batch)
            variances.append(terms.var(axis=1, ddof=1))
            variances_of_difference.append((terms - best_terms).var(axis=1, ddof=1))
        n_scored = best_terms.size
        se = np.sqrt(n_scored * np.concatenate(variances))
        dse = np.sqrt(n_scored * np.concatenate(variances_of_difference))
        dse[best] = 0  # In a batch of another size, rounding may give the best subset slightly different terms.
        return scores, se, dse

    def _terms(self, subsets: Sequence[Subset]) -> np.ndarray:
        """The terms of each subset, of shape (subsets, rows scored)."""
        columns = [[*self.kept, *subset] for subset in subsets]
        if self.is_aliased:
            columns = [self._without_aliased(own) for own in columns]
        ranks = np.array([len(own) for own in columns])
        terms = np.empty((len(columns), len(self.data) - self.start))
        # The matrices of a batch must have one shape, so the subsets are grouped by their number of columns.
        for rank in np.unique(ranks):
            members = np.flatnonzero(ranks == rank)
            with_response = np.array([[*columns[i], -1] for i in members])  # The last column of `data` is y.
            batch = self.data.T[with_response].mT  # Its shape is (subsets, rows, rank + 1).
            if self.design.kind == "joint":
                terms[members] = joint_terms(batch, self.design.sigma)
            else:
                terms[members] = prequential_terms(batch, self.start, self.design.sigma)
        return terms

    def _without_aliased(self, columns: list[int]) -> list[int]:
        return [columns[j] for j in independent(self.triangle[:, columns])]


def _ranked_table(
    predictors: list[tuple[Hashable, ...]], scores: np.ndarray, se: np.ndarray, dse: np.ndarray
) -> pd.DataFrame:
    """The table of the subsets, sorted by score, and labelled by their predictors' names."""
    with np.errstate(invalid="ignore", divide="ignore"):  # The best subset gets 0/0, and so a p_worse of NaN.
        score_diff = scores - scores.min()
        p_worse = ndtr(score_diff / dse)
    columns = {
        "score": scores,
        "score_diff": score_diff,
        "dse": dse,
        "p_worse": p_worse,
        "se": se,
        "size": [len(names) for names in predictors],
        "predictors": predictors,
    }
    labels = [" + ".join(map(str, names)) or "(none)" for names in predictors]
    table = pd.DataFrame(columns, index=labels).sort_values("score", kind="stable")
    table.insert(0, "rank", np.arange(len(table)))
    return table
