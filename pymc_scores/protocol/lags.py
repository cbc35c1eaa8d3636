"""Whether a table of predictors holds earlier responses, so that its rows cannot be reordered."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import gammaln

MAX_LAG = 60  # a year of weeks, and a little more
MIN_ROWS = 11  # that must agree
ENOUGH = 300  # rows that are looked at: a longer run would add cost and no certainty


def has_lag(table: np.ndarray, responses: np.ndarray) -> bool:
    """Whether a column is a one-to-one function of one earlier response or of its size, or is linear in several."""
    if (longest := min(MAX_LAG, len(table) - MIN_ROWS)) < 1:
        return False
    table, y = (a.reshape(len(a), -1)[:ENOUGH].astype(float) for a in (table, responses))
    table, y = (
        a[:, np.isfinite(a).all(axis=0) & (np.count_nonzero(np.diff(a, axis=0), axis=0) >= 5)] for a in (table, y)
    )
    if not table.size or not y.size:
        return False
    y = y[:, :ENOUGH]
    signed = y[:, (y.min(axis=0) < 0) & (y.max(axis=0) > 0)]
    for own in np.column_stack([y, np.abs(signed)]).T:
        is_later = ~_is_monotone(table, own, 0)  # sorted rows would match at any lag
        if any((_is_monotone(table, own, lag) & is_later).any() for lag in range(1, longest + 1)):
            return True
    return _is_linear(table, y, 1) or _is_linear(table, y, min(24, (len(y) - MIN_ROWS) // (2 + 2 * y.shape[1])))


def _is_monotone(table: np.ndarray, y: np.ndarray, lag: int) -> np.ndarray:
    """For each column, whether it rises or falls with the response `lag` rows before, beyond any chance."""
    past = y[: len(y) - lag]
    order = np.argsort(past)
    rises = np.diff(past[order]) > 0
    runs = np.diff(np.flatnonzero(np.concatenate([[True], rises, [True]])))
    is_sorted = (np.diff(past) >= 0).all() or (np.diff(past) <= 0).all()
    if lag and (is_sorted or gammaln(len(past) + 1) - gammaln(runs + 1).sum() < 17):  # one arrangement in 2·10⁷
        return np.zeros(table.shape[1], bool)
    changes = np.diff(table[lag:][order], axis=0)
    return ((changes[rises] > 0).all(axis=0) | (changes[rises] < 0).all(axis=0)) & ~changes[~rises].any(axis=0)


def _is_linear(table: np.ndarray, y: np.ndarray, lags: int) -> bool:
    """Whether a column is a combination of the last few responses and their running total, as a moving average is."""
    if (
        lags < 1
        or len(y) - lags < MIN_ROWS + (lags > 1) * y.shape[1] * (lags + 1)
        or (lags + 1) * y.shape[1] > len(y) / 2
    ):
        return False
    past = sliding_window_view(y[:-1], lags, axis=0).reshape(len(y) - lags, -1)
    design, later = (
        a - a.mean(axis=0) for a in (np.column_stack([past, y.cumsum(axis=0)[lags - 1 : -1]]), table[lags:])
    )
    design /= np.maximum(np.abs(design).max(axis=0), 1e-300)
    if np.linalg.matrix_rank(design, 1e-6) < design.shape[1]:  # the response is itself regular, as a count of rows is
        return False
    residuals = later - design @ np.linalg.lstsq(design, later)[0]
    varies = np.count_nonzero(np.diff(later, axis=0), axis=0) >= 5
    return bool((varies & (np.abs(residuals).max(axis=0) < 1e-6 * np.abs(later).max(axis=0))).any())
