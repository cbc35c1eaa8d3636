"""Whether a table of predictors holds earlier responses, and so which rows must come before which.

Nothing marks a lag column, so it is recognised by its values. Three searches are tried in turn:

1. One series, held from the oldest row to the newest or the other way. Every row fits the lag.
2. A panel that is held unit by unit. Every row fits but the first of each unit.
3. Rows in any order. The column's values are those of other rows' responses.
"""

from bisect import bisect_right

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import gammaln
from scipy.stats import rankdata

from pymc_scores.protocol.precedence import NO_ROW, Precedence

MAX_LAG = 60  # a year of weeks, and a little more
MAX_PANEL_LAG = 4  # a year of quarters
MAX_WINDOW = 24  # of a moving average
MIN_ROWS = 11  # that must agree
MIN_CHANGES = 5  # a column that changes less often from row to row is no lag
ENOUGH = 300  # rows that are looked at: a longer run would add cost and no certainty
BEYOND_CHANCE = 17  # the log of the odds against an agreement by chance: one in 2·10⁷
EXACT = 1e-6  # the relative error of single precision, and a little more
MOST_DECIMALS = 6
FAR_BETTER = 5  # a rounded average of past responses fits those this many times as closely as it fits the present one
LEAST_CORRELATION = 0.3  # of ranks, which the lag of a panel exceeds even if half of its rows are first rows
LEAD_OF_PANEL = 2.5  # in units of √n: how many more rows must fit the lag than fit the present or the next response
SLACK = 2  # a row fits if at most this many others would have to give way to it
SPARSE = 20  # responses are told apart by value if they take under one in this many of the points of their grid
ON_GRID = 0.01  # the share of a unit within which a value counts as a multiple of it


def lag_order(table: np.ndarray, responses: np.ndarray) -> Precedence | None:
    """None unless some column holds responses of other rows."""
    table = _varying_columns(table)
    responses = _varying_columns(responses)[:, :ENOUGH]
    n = len(table)
    if n <= MIN_ROWS or not table.size or not responses.size:
        return None
    directions = (np.arange(n), np.arange(n)[::-1])
    for rows in directions:
        if _is_series(table[rows[:ENOUGH]], responses[rows[:ENOUGH]]):
            return Precedence.along(rows, np.ones(n, bool))
    for y in responses.T[:MAX_PANEL_LAG]:
        for rows in directions:
            follows = _follows_in_panel(table[rows], y[rows])
            if follows is not None:
                return Precedence.along(rows, follows)
        found = _matched_by_value(table, y)
        if found is not None:
            return found
    return None


def _varying_columns(array: np.ndarray) -> np.ndarray:
    columns = array.reshape(len(array), -1).astype(float)
    columns = columns[:, np.isfinite(columns).all(axis=0)]
    return columns[:, np.count_nonzero(np.diff(columns, axis=0), axis=0) >= MIN_CHANGES]


def _is_series(table: np.ndarray, y: np.ndarray) -> bool:
    """Whether a column rises or falls with one earlier response or with its size, or is linear in several."""
    longest = min(MAX_LAG, len(table) - MIN_ROWS)
    signed = y[:, (y.min(axis=0) < 0) & (y.max(axis=0) > 0)]
    for own in np.column_stack([y, np.abs(signed)]).T:
        unsorted = table[:, ~_is_monotone(table, own)]  # sorted rows would match at any lag
        if any(_holds_lag(unsorted[lag:], own[:-lag]) for lag in range(1, longest + 1)):
            return True
    window = min(MAX_WINDOW, (len(y) - MIN_ROWS) // (2 + 2 * y.shape[1]))
    return _is_linear(table, y, 1) or _is_linear(table, y, window)


def _is_monotone(table: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each column, whether no two rows are ordered one way by it and the other way by y, or else all are.

    Ties are allowed on either side, since either may have been rounded.
    """
    order = np.argsort(y)
    firsts = np.flatnonzero(np.diff(y[order], prepend=-np.inf))
    least = np.minimum.reduceat(table[order], firsts)
    most = np.maximum.reduceat(table[order], firsts)
    return (most[:-1] <= least[1:]).all(axis=0) | (least[:-1] >= most[1:]).all(axis=0)


def _holds_lag(table: np.ndarray, past: np.ndarray) -> bool:
    """A column that is sorted would also match responses that merely drift."""
    matches = (column for column in table.T[_is_monotone(table, past)] if not _is_sorted(column))
    return any(_odds_against(column, past) > BEYOND_CHANCE for column in matches)


def _is_sorted(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool((steps >= 0).all() or (steps <= 0).all())


def _odds_against(x: np.ndarray, y: np.ndarray) -> float:
    """Minus the log of the chance that a random pairing gives this table of x by y, as in Fisher's exact test."""

    def log_arrangements(values: np.ndarray) -> float:
        return gammaln(np.unique(values, return_counts=True)[1] + 1).sum()

    return gammaln(len(x) + 1) + log_arrangements(x + 1j * y) - log_arrangements(x) - log_arrangements(y)


def _is_linear(table: np.ndarray, y: np.ndarray, lags: int) -> bool:
    """Whether a column is a combination of the last few responses and their running total, as a moving average is."""
    n_coefficients = (lags + 1) * y.shape[1]
    rows_needed = MIN_ROWS + n_coefficients if lags > 1 else MIN_ROWS
    if lags < 1 or len(y) - lags < rows_needed or n_coefficients > len(y) / 2:
        return False
    past = sliding_window_view(y[:-1], lags, axis=0).reshape(len(y) - lags, -1)
    design = np.column_stack([past, y.cumsum(axis=0)[lags - 1 : -1]])
    # The response may itself be regular, as a count of rows is.
    if np.linalg.matrix_rank(_standardised(design), EXACT) < design.shape[1]:
        return False
    later = _varying_columns(table[lags:])
    if (_misfit(later, design) < EXACT * np.ptp(later, axis=0)).any():
        return True
    # Responses that drift, and still more their running total, would fit a column of times to within its rounding.
    later = later[:, [not _is_sorted(column) for column in later.T]]
    misfit = _misfit(later, past)
    is_within_rounding = misfit < np.array([_last_decimal(column) for column in later.T])
    return bool((is_within_rounding & (FAR_BETTER * misfit < _misfit(later, y[lags:]))).any())


def _standardised(design: np.ndarray) -> np.ndarray:
    centred = design - design.mean(axis=0)
    return centred / np.maximum(np.abs(centred).max(axis=0), np.finfo(float).tiny)


def _misfit(table: np.ndarray, design: np.ndarray) -> np.ndarray:
    """The largest residual of each column, after a regression with an intercept."""
    centred = table - table.mean(axis=0)
    design = _standardised(design)
    return np.abs(centred - design @ np.linalg.lstsq(design, centred)[0]).max(axis=0)


def _last_decimal(values: np.ndarray) -> float:
    """The unit to which the values were rounded, whatever was then added to them all. It is 0 if there is none."""
    for unit in 10.0 ** -np.arange(MOST_DECIMALS):
        multiples = (values - values[0]) / unit
        if np.abs(multiples - multiples.round()).max() < ON_GRID:
            return unit
    return 0.0


def _follows_in_panel(table: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """Whether each row continues the unit of the row before it. None unless some column is a lag within units.

    A first row that fits by chance joins two units, which only keeps more rows in order than need be.
    """
    n = min(len(y), ENOUGH)
    ranks = _standardised(rankdata(np.column_stack([table[:n], y[:n]]), axis=0))
    ranks /= np.maximum(np.linalg.norm(ranks, axis=0), np.finfo(float).tiny)
    for lag in range(1, MAX_PANEL_LAG + 1):
        correlations = ranks[:-lag, -1] @ ranks[lag:, :-1]
        for column in table.T[correlations > LEAST_CORRELATION]:
            x = column[:n]
            own = y[:n]
            by_chance = max(_longest_rise(x, own), _longest_rise(x[:-lag], own[lag:]))
            if _longest_rise(x[lag:], own[:-lag]) > by_chance + LEAD_OF_PANEL * np.sqrt(n):
                fits = _is_on_longest_rise(column[lag:], y[:-lag])
                # A row that reads the response `lag` rows before ties all the rows between them together.
                return np.convolve(np.r_[False, fits], np.ones(lag)) > 0
    return None


def _rises(values: np.ndarray) -> np.ndarray:
    """For each value, the length of the longest subsequence that ends in it and never falls."""
    lowest_ends: list[float] = []
    lengths = []
    for value in values.tolist():
        place = bisect_right(lowest_ends, value)
        lowest_ends[place : place + 1] = [value]
        lengths.append(place + 1)
    return np.array(lengths)


def _longest_rise(x: np.ndarray, y: np.ndarray) -> int:
    """The most rows among which x never falls as y rises."""
    return _rises(x[np.lexsort([x, y])]).max()


def _is_on_longest_rise(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    order = np.lexsort([x, y])
    through = _rises(x[order]) + _rises(-x[order][::-1])[::-1]
    return (through >= through.max() - SLACK)[np.argsort(order)]


def _matched_by_value(table: np.ndarray, y: np.ndarray) -> Precedence | None:
    """For a column of which half the values are responses of other rows, but for a shift such as centring makes."""
    distinct, rows = np.unique(y, return_index=True)
    tolerance = EXACT * np.ptp(y)
    if len(distinct) < max(0.9 * len(y), MIN_ROWS) or np.diff(distinct).min() * SPARSE * len(y) > np.ptp(y):
        return None
    for column in table.T:
        # One of the largest few values of a lag is one of the largest few responses.
        for shift in np.r_[0, np.subtract.outer(np.sort(column)[-3:], distinct[-3:]).ravel()]:
            places = np.searchsorted(distinct, column - shift - tolerance).clip(max=len(distinct) - 1)
            is_match = (np.abs(distinct[places] + shift - column) <= tolerance) & (y != distinct[places])
            if len(np.unique(places[is_match])) >= max(len(y) / 2, MIN_ROWS):
                found = Precedence(np.where(is_match, rows[places], NO_ROW))
                return found if found.times is not None else None
    return None
