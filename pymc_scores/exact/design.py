"""A regression's arrays as users hold them, and a start that identifies its coefficients."""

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

TOLERANCE = 1e-11  # of a direction's size, relative to the row, with all columns on one scale
LARGEST_SIZE = 1e75  # of the response, whose fourth power must neither overflow nor underflow
FEW_DEGREES = 4  # of freedom, up to which the joint score −ν(ν − 4)/RSS has the wrong sign


class Design:
    def __init__(
        self, X: ArrayLike, y: ArrayLike, kind: str, sigma: float | None, start: int | None, order: ArrayLike | None
    ) -> None:
        if kind not in ("prequential", "joint"):
            raise ScoreError(f'kind={kind!r} is unknown. Use "prequential" or "joint".')
        if kind == "joint" and (start is not None or order is not None):
            raise ScoreError('start= and order= belong to the prequential score. Drop them, or use kind="prequential".')
        labelled = [a.index for a in (X, y) if isinstance(a, pd.Series | pd.DataFrame)]
        if len(labelled) == 2 and not labelled[0].equals(labelled[1]):
            raise ScoreError("X and y have different indexes. Align them, or pass arrays to match rows by position.")
        self.y = as_numbers(y, "y")
        self.y = self.y[:, 0] if self.y.shape[1:] == (1,) else self.y
        self.X = np.empty(np.shape(X)) if np.shape(X)[1:] == (0,) else as_numbers(X, "X")
        self.X = self.X[:, None] if self.X.ndim == 1 else self.X
        if self.y.ndim != 1 or self.X.ndim != 2 or len(self.X) != len(self.y):
            raise ScoreError(f"X has shape {self.X.shape} and y {self.y.shape}. Pass a row of X for each value of y.")
        if sigma is not None and (np.ndim(sigma) or as_numbers(sigma, "sigma") <= 0):
            raise ScoreError(f"sigma={sigma!r} must be one positive number, or None if it is unknown.")
        self.sigma = None if sigma is None else float(sigma)
        # Scores have the units of 1/y², and their errors are found from their squares.
        size = self.sigma or np.abs(self.y).max()
        if size and not 1 / LARGEST_SIZE < size < LARGEST_SIZE:
            raise ScoreError(f"The response is of size {size:.0e}, so its score would overflow. Change its units.")
        self.index = labelled[0] if labelled else pd.RangeIndex(len(self.y))
        self.columns = list(X.columns if isinstance(X, pd.DataFrame) else range(self.X.shape[1]))
        self.kind = kind
        self._start = start
        self._order = order

    def training_sample(self, flat: bool) -> tuple[np.ndarray, int]:
        """The order and the start, chosen as for a PyMC model. `flat` is whether the coefficients' prior is."""
        (n, p) = self.X.shape
        protocol = self.protocol(Request(start=self._start, order=self._order))
        if len(protocol.orders) > 1:
            raise ScoreError("order= must be one permutation of the rows. Call this once for each order.")

        def needs(k: int, order: np.ndarray, start: int) -> list[int]:
            return self._informative_rows(order) if flat else []

        def fault(k: int, order: np.ndarray, start: int) -> tuple[int, ScoreError] | None:
            last = max(needs(k, order, start), default=-1)
            return None if last < start else (0, ScoreError(
                f"The first {start} rows do not identify the coefficients of {self._loose(self.X[order[:start]])}. Use "
                f"start={last + 1} or later. Without start= and order=, the rows needed are moved for you."
            ))  # fmt: skip

        if self.kind == "joint":
            needs(0, protocol.orders[0], 0)  # refuses collinear columns
            return protocol.orders[0], 0
        default = default_start(p + 1 if self.sigma is None else p, n)
        default = default if default > p * flat else start_after(p * flat, n)
        orders, start = find_start(protocol, first_start(protocol, default), needs, fault)
        return orders[0], start

    def protocol(self, request: Request, series: Series | None = None, random_seed: RandomSeed = None) -> Protocol:
        return Protocol.settle(request, Timeline.of_rows(len(self.y)), series, generator(random_seed))

    def require_residual(self, rows: np.ndarray) -> None:
        """With σ unknown, the posterior is improper until some row departs from the fit."""
        q = np.linalg.qr(rows[:, :-1])[0]
        y = rows[:, -1]
        if self.sigma is None and np.abs(y - q @ (q.T @ y)).max() <= 1e-13 * np.abs(y).max():
            raise ScoreError(
                "The rows up to the first one scored are fitted exactly, so sigma is unidentified. Use more rows, a "
                "later start or another order, or give sigma=."
            )

    def warnings(self, residual_degrees: int) -> list[str]:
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
        return self.X.shape[1] + 1 if self.sigma is None else self.X.shape[1]

    @property
    def layout(self) -> xr.DataArray:
        labels = pd.Index(self.index.to_flat_index(), tupleize_cols=False).rename(None)
        n = len(self.y)
        name = self.index.name
        dim = name if isinstance(name, str) and name != "y" else "y_dim_0"
        return xr.DataArray(np.full(n, np.nan), {dim: (dim, labels)}, [dim], name="y")

    def result(self, terms: Terms, orders: np.ndarray, rule: str, **details: Any) -> ScoreResult:
        return build_result(
            self.kind, [Scored(self.layout, np.arange(len(self.y)), self.y, rule)], terms, orders, **details
        )

    @cached_property
    def rss(self) -> float:
        q = np.linalg.qr(self.X)[0]
        return float(((self.y - q @ (q.T @ self.y)) ** 2).sum())

    @property
    def fit(self) -> float:
        """The largest log likelihood, up to a constant that all designs share."""
        return -self.rss / (2 * self.sigma**2) if self.sigma else -len(self.y) / 2 * np.log(self.rss)

    def gain(self, fraction: float) -> float:
        """log m(1) − log m(b), for m(b) = ∫ likelihood^b under flat priors on the coefficients and on log σ."""
        (n, p) = self.X.shape
        b = np.array([1.0, fraction or 1.0])
        if self.sigma:
            levels = -(b * self.rss / self.sigma**2 + b * n * np.log(2 * np.pi * self.sigma**2) + p * np.log(b)) / 2
        else:
            levels = gammaln((b * n - p) / 2) - ((b * n - p) * np.log(np.pi * b * self.rss) + p * np.log(b)) / 2
        return float(levels[0] - levels[1] if fraction else levels[0])  # models without parameters need no fraction

    def improper(self, fraction: float) -> list[str]:
        """The parameters whose posterior this fraction of the likelihood leaves improper."""
        n, p = self.X.shape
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
        """Whether each row of indices identifies the coefficients, and σ if that is unknown."""
        columns = self._with_response()
        if not 0 < columns.shape[1] <= samples.shape[1]:
            return np.full(len(samples), columns.shape[1] == 0)
        values = np.linalg.svd(columns[samples], compute_uv=False)
        return values[:, -1] > TOLERANCE * values[:, 0]

    def rows_needed(self, order: np.ndarray) -> list[int]:
        """The first places in the order that make a proper training sample."""
        return self._rising_rank(self._with_response()[order])

    def _with_response(self) -> np.ndarray:
        """An orthonormal basis of the columns, and of the response if its residuals must tell σ."""
        return np.linalg.qr(self.X if self.sigma else np.column_stack([self.X, self.y]))[0]

    def _scaled(self, X: np.ndarray) -> np.ndarray:
        sizes = np.abs(self.X).max(axis=0)
        return X / np.where(sizes > 0, sizes, 1)

    def _loose(self, X: np.ndarray) -> list[Hashable]:
        factor = np.linalg.qr(np.vstack([np.zeros(X.shape[1]), self._scaled(X)]), "r")
        weights = np.linalg.norm(null_space(factor, 10 * TOLERANCE), axis=1)
        return [name for name, weight in zip(self.columns, weights) if weight >= 1e-3 * weights.max()]

    def _informative_rows(self, order: np.ndarray) -> list[int]:
        """The places in the order at which the rank rises."""
        return self._rising_rank(self._scaled(self.X[order]))

    def _rising_rank(self, rows: np.ndarray) -> list[int]:
        needed = list[int]()
        sizes = np.linalg.norm(rows, axis=1)
        for _ in range(rows.shape[1]):  # Gram-Schmidt on the rows, always with the earliest that has something new
            is_new = np.linalg.norm(rows, axis=1) > TOLERANCE * sizes
            if not is_new.any():
                (n, p) = self.X.shape
                empty = [c for c, used in zip(self.columns, self.X.any(axis=0)) if not used]
                cause = (
                    f"The columns {empty} of X are empty"
                    if empty
                    else f"The columns {self._loose(self.X)} of X are collinear"
                )
                raise ScoreError(
                    f"{f'X has {p} columns and only {n} rows' if p > n else cause}, so under a flat prior some "
                    "coefficients are unidentified. Drop some columns, or give a prior with prior_cov=."
                )
            needed.append(int(is_new.argmax()))
            rows = rows @ null_space(rows[needed[-1]][None])
        return sorted(needed)


def proper_orders(designs: Sequence[Design], protocol: Protocol) -> tuple[np.ndarray, int]:
    """The orders, with the rows that any design's start needs moved to the front, and that start."""

    def needs(k: int, order: np.ndarray, start: int) -> set[int]:
        return {place for design in designs for place in design.rows_needed(order)}

    def fault(k: int, order: np.ndarray, start: int) -> tuple[int, ScoreError] | None:
        needed = needs(k, order, start)
        if max(needed, default=-1) < start:
            return None
        least = len(needed) if protocol.may_move_rows else max(needed) + 1
        return least, ScoreError(
            f"A start of {start} rows leaves some model improper. Use start={least} or more, or fewer predictors."
        )

    largest = max(design.size for design in designs)
    spare = protocol.request.spare_steps
    start = first_start(protocol, start_after(largest, protocol.timeline.n_steps, spare))
    is_proper = np.all([design.is_proper(protocol.orders[:, :start]) for design in designs], axis=0)
    return find_start(protocol, start, needs, fault, np.flatnonzero(~is_proper).tolist())


def independent(columns: np.ndarray) -> list[int]:
    """A largest set of independent columns, if they are all on one scale."""
    if not columns.size:
        return []
    factor, pivots = qr(columns, mode="r", pivoting=True, check_finite=False)
    sizes = np.abs(factor.diagonal())
    return sorted(pivots[: np.sum(sizes > 10 * TOLERANCE * sizes[0])].tolist())


def identified(X: ArrayLike, y: ArrayLike, sigma: float | None) -> Design:
    design = Design(X, y, "prequential", sigma, None, None).by_rank()
    design.require_residual(np.column_stack([design.X, design.y]))
    return design
