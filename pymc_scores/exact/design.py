"""One normal linear model y ~ N(Xβ, σ²I): its checked arrays, and which rows it takes to make its posterior proper.

The prequential score predicts each row from the rows before it, in some *order*. Under flat priors nothing can be
predicted until the rows seen identify β, and σ if that is unknown. So the first rows, the *start*, are only conditioned
on, and any rows that are needed to bring X to full rank are moved into it. A *training sample* for a Bayes factor is a
set of rows with the same property. The joint score takes all the rows at once, and has no start.

Columns are *aliased* if some are linear combinations of the others. A `Protocol` holds the orders, and says whether
rows may be moved. `find_start` does the moving. It calls two functions, `needs` and `fault`, with the index k of an
order, that order, and a length of start. The index is not used here.
"""

import copy
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy.linalg import null_space, qr
from scipy.special import gammaln

from pymc_scores.errors import ScoreError
from pymc_scores.protocol.protocol import Protocol, Request, Series
from pymc_scores.protocol.start import default_start, find_start, first_start, start_after
from pymc_scores.protocol.timeline import Timeline, sorted_warnings
from pymc_scores.results.cautions import has_sorted_column
from pymc_scores.results.score import Scored, ScoreResult, build_result
from pymc_scores.results.terms import Terms
from pymc_scores.validation import RandomSeed, as_numbers, generator

# With all the columns on one scale, a row adds to the rank if more than this share of its length is in a new direction.
TOLERANCE = 1e-11
RANK_TOLERANCE = 10 * TOLERANCE  # In a whole matrix, a direction under this share of the largest counts as absent.
EXACT_FIT = 1e-13  # Residuals under this share of the largest response are only rounding error.
INVOLVED = 1e-3  # A message names the columns whose part in a collinearity is at least this share of the largest part.
LARGEST_SIZE = 1e75  # The size of the response must lie within this factor of 1, so that its fourth power is a float.
FEW_DEGREES = 4  # Up to this many degrees of freedom ν, the joint score −ν(ν − 4)/RSS does not reward a good fit.


class Design:
    """A regression of y, of shape (n,), on X, of shape (n, p), with the user's options for scoring it.

    `kind` is "prequential" or "joint". `sigma` is the noise, or None if it is unknown and has a flat prior on its log.
    `start` and `order` are None unless the user chose them. The attributes `index` and `columns` label the rows and
    columns.
    """

    def __init__(
        self, X: ArrayLike, y: ArrayLike, kind: str, sigma: float | None, start: int | None, order: ArrayLike | None
    ) -> None:
        if kind not in ("prequential", "joint"):
            raise ScoreError(f'kind={kind!r} is unknown. Use "prequential" or "joint".')
        if kind == "joint" and (start is not None or order is not None):
            raise ScoreError('start= and order= belong to the prequential score. Drop them, or use kind="prequential".')
        indexes = [array.index for array in (X, y) if isinstance(array, pd.Series | pd.DataFrame)]
        if len(indexes) == 2 and not indexes[0].equals(indexes[1]):
            raise ScoreError("X and y have different indexes. Align them, or pass arrays to match rows by position.")
        self.X, self.y = _as_arrays(X, y)
        if sigma is not None and (np.ndim(sigma) > 0 or as_numbers(sigma, "sigma") <= 0):
            raise ScoreError(f"sigma={sigma!r} must be one positive number, or None if it is unknown.")
        self.sigma = None if sigma is None else float(sigma)
        # Scores have the units of 1/y², and their errors are found from their squares.
        size = self.sigma or np.abs(self.y).max()
        if size > 0 and not 1 / LARGEST_SIZE < size < LARGEST_SIZE:
            raise ScoreError(f"The response is of size {size:.0e}, so its score would overflow. Change its units.")
        self.index = indexes[0] if indexes else pd.RangeIndex(len(self.y))
        self.columns = list(X.columns if isinstance(X, pd.DataFrame) else range(self.X.shape[1]))
        self.kind = kind
        self._start = start
        self._order = order

    def order_and_start(self, *, flat: bool) -> tuple[np.ndarray, int]:
        """The order of the rows and the length of the start, for scoring this model by itself.

        If the prior on β is `flat`, the rows of the start must have full rank. Under a proper prior any rows will do.
        """
        n, p = self.X.shape
        protocol = self.protocol(Request(start=self._start, order=self._order))
        if len(protocol.orders) > 1:
            raise ScoreError("order= must be one permutation of the rows. Call this once for each order.")
        if self.kind == "joint":
            if flat:
                self._informative_rows(protocol.orders[0])  # This refuses collinear columns.
            return protocol.orders[0], 0

        def needs(k: int, order: np.ndarray, start: int) -> list[int]:
            """The places in the order of the rows that the start must hold."""
            return self._informative_rows(order) if flat else []

        def fault(k: int, order: np.ndarray, start: int) -> tuple[int, ScoreError] | None:
            """None if the start holds those rows. Otherwise 0, which asks for no longer start, and the error."""
            last = max(needs(k, order, start), default=-1)
            if last < start:
                return None
            columns = self._unidentified_columns(self.X[order[:start]])
            return 0, ScoreError(
                f"The first {start} rows do not identify the coefficients of {columns}. Use "
                f"start={last + 1} or later. Without start= and order=, the rows needed are moved for you."
            )

        rows_for_rank = p if flat else 0
        default = default_start(self.size, n)
        if default <= rows_for_rank:  # With many parameters the usual default is short, and may not reach full rank.
            default = start_after(rows_for_rank, n)
        orders, start = find_start(protocol, first_start(protocol, default), needs, fault)
        return orders[0], start

    def protocol(self, request: Request, series: Series | None = None, random_seed: RandomSeed = None) -> Protocol:
        """The orders and weights that `request` asks for on these rows. `series` says if they are in time order."""
        return Protocol.settle(request, Timeline.of_rows(len(self.y)), series, generator(random_seed))

    def require_residual(self, rows: np.ndarray) -> None:
        """If σ is unknown, refuse `rows` of [X, y] that are fitted exactly, since they leave its posterior improper."""
        y = rows[:, -1]
        if self.sigma is None and np.abs(_residuals(rows[:, :-1], y)).max() <= EXACT_FIT * np.abs(y).max():
            raise ScoreError(
                "The rows up to the first one scored are fitted exactly, so sigma is unidentified. Use more rows, a "
                "later start or another order, or give sigma=."
            )

    def warnings(self, residual_degrees: int) -> list[str]:
        """The warnings for this model's score: rows sorted by the response, or too few degrees of freedom."""
        if self.kind == "prequential":
            return sorted_warnings("y", self.y) if self._order is None else []
        if self.sigma is None and residual_degrees <= FEW_DEGREES:
            return [
                f"With sigma unknown and {residual_degrees} residual degrees of freedom, the joint score does not "
                "reward a good fit. It needs at least 5: use more rows or fewer predictors, or give sigma=."
            ]
        return []

    @property
    def is_sorted(self) -> bool:
        """Whether the rows are taken as they stand, and are sorted by a predictor."""
        return self.kind == "prequential" and self._order is None and has_sorted_column(self.X)

    @property
    def size(self) -> int:
        """The number of parameters: the coefficients, and σ if it is unknown."""
        return self.X.shape[1] + 1 if self.sigma is None else self.X.shape[1]

    @property
    def layout(self) -> xr.DataArray:
        """An array of NaN with the labels of the rows, for results that have a value for each row."""
        labels = pd.Index(self.index.to_flat_index(), tupleize_cols=False).rename(None)
        name = self.index.name
        dim = name if isinstance(name, str) and name != "y" else "y_dim_0"
        return xr.DataArray(np.full(len(self.y), np.nan), coords={dim: (dim, labels)}, dims=[dim], name="y")

    def result(self, terms: Terms, orders: np.ndarray, rule: str, **details: Any) -> ScoreResult:
        """The ScoreResult that holds the rows' losses `terms` under the user's labels."""
        response = Scored(self.layout, positions=np.arange(len(self.y)), data=self.y, rule=rule)
        return build_result(self.kind, [response], terms, orders, **details)

    @cached_property
    def rss(self) -> float:
        """The residual sum of squares of the least-squares fit."""
        return float((_residuals(self.X, self.y) ** 2).sum())

    @property
    def fit(self) -> float:
        """The largest log likelihood, up to a constant that all designs share."""
        if self.sigma is None:
            return -len(self.y) / 2 * np.log(self.rss)
        return -self.rss / (2 * self.sigma**2)

    def gain(self, fraction: float) -> float:
        """This model's part in a log fractional Bayes factor: log m(1) − log m(b), for b = `fraction`.

        Here m(b) = ∫ likelihoodᵇ under flat priors on β and on log σ, up to a constant that does not depend on b.
        """
        n, p = self.X.shape
        # Models without parameters have a fraction of 0 and set nothing aside, so only log m(1) is needed.
        b = np.array([1.0, fraction] if fraction > 0 else [1.0])
        if self.sigma is None:
            log_m = gammaln((b * n - p) / 2) - ((b * n - p) * np.log(np.pi * b * self.rss) + p * np.log(b)) / 2
        else:
            log_m = -(b * self.rss / self.sigma**2 + b * n * np.log(2 * np.pi * self.sigma**2) + p * np.log(b)) / 2
        return float(log_m[0] - log_m[1] if fraction > 0 else log_m[0])

    def improper(self, fraction: float) -> list[str]:
        """The parameters whose posterior this fraction of the likelihood leaves improper."""
        n, p = self.X.shape
        # The posterior of σ needs fraction·n > p. The tolerance keeps rounding from passing a fraction of exactly p/n.
        return ["sigma"] if self.sigma is None and fraction * n <= p * (1 + TOLERANCE) else []

    def by_rank(self) -> Self:
        """The design without its aliased columns, whose coefficients change no prediction."""
        other = copy.copy(self)
        kept = independent(self._scaled(self.X))
        other.X = self.X[:, kept]
        other.columns = [self.columns[j] for j in kept]
        if len(kept) >= len(self.y):
            raise ScoreError(
                f"X has {self.X.shape[1]} columns and only {len(self.y)} rows, which it fits exactly. Use fewer "
                "predictors, or more rows."
            )
        return other

    def is_proper(self, samples: np.ndarray) -> np.ndarray:
        """For each row of `samples`, a set of row indices, whether those rows identify β, and σ if that is unknown."""
        basis = self._basis()
        n_samples, sample_size = samples.shape
        n_parameters = basis.shape[1]
        if n_parameters == 0:
            return np.ones(n_samples, bool)
        if n_parameters > sample_size:
            return np.zeros(n_samples, bool)
        singular_values = np.linalg.svd(basis[samples], compute_uv=False)
        return singular_values[:, -1] > TOLERANCE * singular_values[:, 0]

    def rows_needed(self, order: np.ndarray) -> list[int]:
        """The places in `order` of the earliest rows that together identify β, and σ if that is unknown."""
        return self._rising_rank(self._basis()[order])

    def _basis(self) -> np.ndarray:
        """An orthonormal basis of the columns of X, with y among them if σ is unknown.

        Some rows identify all the parameters exactly if those rows of this matrix have full column rank.
        """
        columns = np.column_stack([self.X, self.y]) if self.sigma is None else self.X
        return np.linalg.qr(columns).Q

    def _scaled(self, X: np.ndarray) -> np.ndarray:
        """Some rows of the design, with each column divided by its largest absolute value in the whole design."""
        sizes = np.abs(self.X).max(axis=0)
        return X / np.where(sizes > 0, sizes, 1)

    def _unidentified_columns(self, X: np.ndarray) -> list[Hashable]:
        """The names of the columns whose coefficients these rows of the design leave unidentified."""
        # The triangular factor has the same null space and is small. A row of zeros lets X have no rows at all.
        triangle = np.linalg.qr(np.vstack([np.zeros(X.shape[1]), self._scaled(X)]), mode="r")
        parts = np.linalg.norm(null_space(triangle, rcond=RANK_TOLERANCE), axis=1)
        return [name for name, part in zip(self.columns, parts) if part >= INVOLVED * parts.max()]

    def _informative_rows(self, order: np.ndarray) -> list[int]:
        """The places in `order` of the earliest rows that together identify β."""
        return self._rising_rank(self._scaled(self.X[order]))

    def _rising_rank(self, rows: np.ndarray) -> list[int]:
        """The indices of the rows that raise the rank of those before them. Raises a ScoreError if it is never full.

        This is Gram–Schmidt on the rows: take the earliest that is not zero, project it out of all of them, and repeat.
        """
        needed = []
        lengths = np.linalg.norm(rows, axis=1)
        for _ in range(rows.shape[1]):
            is_new = np.linalg.norm(rows, axis=1) > TOLERANCE * lengths
            if not is_new.any():
                raise ScoreError(
                    f"{self._why_rank_is_short()}, so under a flat prior some "
                    "coefficients are unidentified. Drop some columns, or give a prior with prior_cov=."
                )
            earliest = int(is_new.argmax())
            needed.append(earliest)
            rows = rows @ null_space(rows[earliest][None])
        return sorted(needed)

    def _why_rank_is_short(self) -> str:
        n, p = self.X.shape
        if p > n:
            return f"X has {p} columns and only {n} rows"
        empty = [name for name, is_used in zip(self.columns, self.X.any(axis=0)) if not is_used]
        if empty:
            return f"The columns {empty} of X are empty"
        return f"The columns {self._unidentified_columns(self.X)} of X are collinear"


def proper_orders(designs: Sequence[Design], protocol: Protocol) -> tuple[np.ndarray, int]:
    """The protocol's orders and one start for several models, with the rows that any of them needs moved into it."""

    def needs(k: int, order: np.ndarray, start: int) -> set[int]:
        """The places in the order of the rows that the start must hold."""
        return {place for design in designs for place in design.rows_needed(order)}

    def fault(k: int, order: np.ndarray, start: int) -> tuple[int, ScoreError] | None:
        """None if the start holds those rows. Otherwise a length that would, and the error if it cannot grow."""
        needed = needs(k, order, start)
        if max(needed, default=-1) < start:
            return None
        least = len(needed) if protocol.may_move_rows else max(needed) + 1
        return least, ScoreError(
            f"A start of {start} rows leaves some model improper. Use start={least} or more, or fewer predictors."
        )

    largest = max(design.size for design in designs)
    spare = protocol.request.spare_steps  # The start has up to this many rows beyond one for each parameter.
    start = first_start(protocol, start_after(largest, protocol.timeline.n_steps, spare))
    is_proper = np.all([design.is_proper(protocol.orders[:, :start]) for design in designs], axis=0)
    # Only the orders that fail this quick test are examined row by row.
    return find_start(protocol, start, needs, fault, suspects=np.flatnonzero(~is_proper).tolist())


def independent(columns: np.ndarray) -> list[int]:
    """The indices of a largest set of linearly independent columns, by pivoted QR. They must all be on one scale."""
    if not columns.size:
        return []
    factor, pivots = qr(columns, mode="r", pivoting=True, check_finite=False)
    sizes = np.abs(factor.diagonal())
    rank = np.count_nonzero(sizes > RANK_TOLERANCE * sizes[0])
    return sorted(pivots[:rank].tolist())


def identified(X: ArrayLike, y: ArrayLike, sigma: float | None) -> Design:
    """The Design without its aliased columns, checked to have a proper posterior given all the rows."""
    design = Design(X, y, kind="prequential", sigma=sigma, start=None, order=None).by_rank()
    design.require_residual(np.column_stack([design.X, design.y]))
    return design


def _as_arrays(X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """X as a matrix and y as a vector, both of finite floats. X may be one vector, or have no columns."""
    response = as_numbers(y, "y")
    if response.shape[1:] == (1,):
        response = response[:, 0]
    has_no_columns = np.shape(X)[1:] == (0,)
    matrix = np.empty(np.shape(X)) if has_no_columns else as_numbers(X, "X")
    if matrix.ndim == 1:
        matrix = matrix[:, None]
    if response.ndim != 1 or matrix.ndim != 2 or len(matrix) != len(response):
        raise ScoreError(f"X has shape {matrix.shape} and y {response.shape}. Pass a row of X for each value of y.")
    return matrix, response


def _residuals(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The residuals of the least-squares fit of y on X."""
    q = np.linalg.qr(X).Q
    return y - q @ (q.T @ y)
