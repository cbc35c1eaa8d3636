"""A regression's arrays as users hold them, and a start that identifies its coefficients."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.linalg import null_space

from pymc_scores.errors import ScoreError
from pymc_scores.results.timeline import (
    Timeline,
    checked_start,
    default_start,
    sorted_warnings,
    start_after,
)
from pymc_scores.validation import as_numbers

TOLERANCE = 1e-11  # of a direction's size, relative to the row, with all columns on one scale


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
        if (size := self.sigma or np.abs(self.y).max()) and not 1e-75 < size < 1e75:
            raise ScoreError(f"The response is of size {size:.0e}, so its score would overflow. Change its units.")
        self.index = labelled[0] if labelled else pd.RangeIndex(len(self.y))
        self.columns = list(X.columns if isinstance(X, pd.DataFrame) else range(self.X.shape[1]))
        self.kind, self._start, self._order = kind, start, order

    def training_sample(self, flat: bool) -> tuple[np.ndarray, int]:
        """The order and the start, chosen as for a PyMC model. `flat` is whether the coefficients' prior is."""
        (n, p), timeline = self.X.shape, Timeline({"rows": np.ones(len(self.y), bool)})
        orders = timeline.natural[None] if self._order is None else timeline.given(self._order)
        if len(orders) > 1:
            raise ScoreError("order= must be one permutation of the rows. Call this once for each order.")
        order = orders[0]
        needed = self._informative_rows(order) if flat else []
        if self.kind == "joint":
            return order, 0
        if self._start is not None:
            start = checked_start(self._start, n)
        else:
            start = default_start(p + (self.sigma is None), n)
            start = checked_start(start if start > len(needed) else start_after(len(needed), n), n)
        if max(needed, default=-1) < start:
            return order, start
        if self._start is None and self._order is None:
            return timeline.arranged(order, needed), start
        raise ScoreError(
            f"The first {start} rows do not identify the coefficients of {self._loose(self.X[order[:start]])}. Use "
            f"start={needed[-1] + 1} or later. Without start= and order=, the rows needed are moved for you."
        )

    def require_residual(self, rows: np.ndarray) -> None:
        """With σ unknown, the posterior is improper until some row departs from the fit."""
        q, y = np.linalg.qr(rows[:, :-1])[0], rows[:, -1]
        if self.sigma is None and np.abs(y - q @ (q.T @ y)).max() <= 1e-13 * np.abs(y).max():
            raise ScoreError(
                "The rows up to the first one scored are fitted exactly, so sigma is unidentified. Use more rows, a "
                "later start or another order, or give sigma=."
            )

    def warnings(self, residual_degrees: int) -> list[str]:
        if self.kind == "prequential":
            return sorted_warnings("y", self.y) if self._order is None else []
        if self.sigma is None and residual_degrees <= 4:
            return [
                f"With sigma unknown and {residual_degrees} residual degrees of freedom, the joint score does not "
                "reward a good fit. It needs at least 5: use more rows or fewer predictors, or give sigma=."
            ]
        return []

    def _scaled(self, X: np.ndarray) -> np.ndarray:
        sizes = np.abs(self.X).max(axis=0)
        return X / np.where(sizes > 0, sizes, 1)

    def _loose(self, X: np.ndarray) -> list[Hashable]:
        factor = np.linalg.qr(np.vstack([np.zeros(X.shape[1]), self._scaled(X)]), "r")
        weights = np.linalg.norm(null_space(factor, 10 * TOLERANCE), axis=1)
        return [name for name, weight in zip(self.columns, weights) if weight >= 1e-3 * weights.max()]

    def _informative_rows(self, order: np.ndarray) -> list[int]:
        """The places in the order at which the rank rises."""
        rows, needed = self._scaled(self.X[order]), list[int]()
        sizes = np.linalg.norm(rows, axis=1)
        for _ in self.columns:  # Gram-Schmidt on the rows, always with the earliest that has something new
            is_new = np.linalg.norm(rows, axis=1) > TOLERANCE * sizes
            if not is_new.any():
                raise ScoreError(
                    f"The columns {self._loose(self.X)} of X are collinear, so under a flat prior their coefficients "
                    "are unidentified. Drop one, or give a prior with prior_cov=."
                )
            needed.append(int(is_new.argmax()))
            rows = rows @ null_space(rows[needed[-1]][None])
        return sorted(needed)
