"""Detect whether a regression's predictors hold lagged responses, and so whether its rows may be shuffled.

A predictive score takes the rows in turn, by default in random orders. That is wrong if a predictor of row t is the
response of row t − 1, since one row then gives away the answer to another. Nothing marks such a lag column, and it may
have been centred, transformed or rounded, so it is recognised by its values. Three searches are tried in turn:

1. One series, listed from the oldest row to the newest or the other way. Some column is a monotone function of the
   response a fixed number of rows before, or a linear combination of the last few responses.
2. A *panel*, that is, several *units* (such as subjects) with a series each, listed unit by unit. Some column rises
   with the earlier response in every row but the first of each unit.
3. Rows in any order. Many of a column's values equal the responses of other rows.

Throughout, `table` holds the predictors, with shape (rows, columns), and `y` holds the response or responses. The
answer is a `Precedence`, which gives for each row the row that it must follow, or NO_ROW if there is none.
"""

from bisect import bisect_right

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import gammaln
from scipy.stats import rankdata

from pymc_scores.protocol.precedence import NO_ROW, Precedence

# These serve more than one of the searches.
MIN_ROWS = 11  # A lag is believed only if at least this many rows show it.
MIN_CHANGES = 5  # A column that changes less often than this from row to row is not examined.
ROWS_EXAMINED = 300  # The first two searches look for a lag in this many rows, which bounds their cost.
MAX_RESPONSES = 300  # The first search looks at this many columns of a multivariate response.
MAX_RESPONSES_SEARCHED_FULLY = 4  # The other two look at this many.
EXACT = 1e-6  # A relative error under this may be only the rounding of single precision.

# These serve the search for one series.
MAX_LAG = 60  # The longest lag covers a year of weeks, and a little more.
MAX_WINDOW = 24  # A moving average may span this many rows.
BEYOND_CHANCE = 17  # A monotone match must have a log probability under −17, or one in 2·10⁷, of arising by chance.
FAR_BETTER = 5  # A rounded moving average must fit the past responses this many times as closely as the present one.
MOST_DECIMALS = 6  # Rounding is looked for to fewer decimal places than this.
ON_GRID = 0.01  # A value counts as a multiple of a rounding unit if it is within this share of the unit from one.

# These serve the search for a panel.
MAX_PANEL_LAG = 4  # The longest lag covers a year of quarters.
LEAST_CORRELATION = 0.3  # A lag's rank correlation exceeds this even if half of the rows are first in their units.
LEAD_OF_PANEL = 2.5  # This many times √n more rows must fit the earlier response than fit the present or a later one.
SLACK = 2  # A row fits the lag if a rising sequence through it is at most this much shorter than the longest.

# These serve the search by value, which needs responses that seldom coincide by chance.
LEAST_SHARE_DISTINCT = 0.9  # At least this share of the responses must be distinct.
SPARSE = 20  # Their smallest spacing must be this many times finer than their mean spacing.
TOP_VALUES = 3  # A shift of the column is sought by pairing this many of its largest values with the largest responses.


def lag_order(table: np.ndarray, responses: np.ndarray) -> Precedence | None:
    """Which rows must come before which, or None if no predictor holds the responses of other rows."""
    table = _varying_columns(table)
    responses = _varying_columns(responses)[:, :MAX_RESPONSES]
    n = len(table)
    if n <= MIN_ROWS or not table.size or not responses.size:
        return None
    forwards = np.arange(n)
    directions = (forwards, forwards[::-1])
    for rows in directions:
        examined = rows[:ROWS_EXAMINED]
        if _is_series(table[examined], responses[examined]):
            return Precedence.along(rows, follows=np.ones(n, bool))
    for y in responses.T[:MAX_RESPONSES_SEARCHED_FULLY]:
        for rows in directions:
            follows = _follows_in_panel(table[rows], y[rows])
            if follows is not None:
                return Precedence.along(rows, follows)
        found = _matched_by_value(table, y)
        if found is not None:
            return found
    return None


def _varying_columns(array: np.ndarray) -> np.ndarray:
    """The array as a matrix of floats, without the columns that are not finite or that seldom change."""
    columns = array.reshape(len(array), -1).astype(float)
    columns = columns[:, np.isfinite(columns).all(axis=0)]
    return columns[:, np.count_nonzero(np.diff(columns, axis=0), axis=0) >= MIN_CHANGES]


def _is_series(table: np.ndarray, y: np.ndarray) -> bool:
    """Whether a column is monotone in one earlier response or in its absolute value, or is linear in several.

    `y` has shape (rows, responses), and the rows are taken to run from the oldest to the newest.
    """
    longest_lag = min(MAX_LAG, len(table) - MIN_ROWS)
    has_both_signs = (y.min(axis=0) < 0) & (y.max(axis=0) > 0)
    for response in np.column_stack([y, np.abs(y[:, has_both_signs])]).T:
        # A column that is monotone in the present response would match at any lag if the rows were sorted.
        candidates = table[:, ~_is_monotone(table, response)]
        if any(_holds_lag(candidates[lag:], response[:-lag]) for lag in range(1, longest_lag + 1)):
            return True
    # The window is kept short enough for the rows to outnumber the coefficients of the regression well.
    window = min(MAX_WINDOW, (len(y) - MIN_ROWS) // (2 + 2 * y.shape[1]))
    return _is_linear(table, y, lags=1) or _is_linear(table, y, lags=window)


def _is_monotone(table: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each column, whether it never falls, or never rises, as the vector y rises.

    Ties are allowed on either side, since either may have been rounded.
    """
    order = np.argsort(y)
    # Rows with equal y form a run, and a column's range in each run is compared with its range in the next.
    run_starts = np.flatnonzero(np.diff(y[order], prepend=-np.inf))
    least = np.minimum.reduceat(table[order], run_starts)
    most = np.maximum.reduceat(table[order], run_starts)
    never_falls = (most[:-1] <= least[1:]).all(axis=0)
    never_rises = (least[:-1] >= most[1:]).all(axis=0)
    return never_falls | never_rises


def _holds_lag(table: np.ndarray, past: np.ndarray) -> bool:
    """Whether some column is a monotone function of `past`, the earlier responses, beyond what chance would give."""
    monotone = table.T[_is_monotone(table, past)]
    # A sorted column, such as the date, would match any responses that drift steadily.
    unsorted = (column for column in monotone if not _is_sorted(column))
    return any(_odds_against(column, past) > BEYOND_CHANCE for column in unsorted)


def _is_sorted(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool((steps >= 0).all() or (steps <= 0).all())


def _odds_against(x: np.ndarray, y: np.ndarray) -> float:
    """Minus the log of the chance that a random pairing gives this table of x by y, as in Fisher's exact test."""

    def log_arrangements(values: np.ndarray) -> float:
        return gammaln(np.unique(values, return_counts=True)[1] + 1).sum()

    pairs = x + 1j * y  # Complex numbers let np.unique count the distinct pairs.
    return gammaln(len(x) + 1) + log_arrangements(pairs) - log_arrangements(x) - log_arrangements(y)


def _is_linear(table: np.ndarray, y: np.ndarray, lags: int) -> bool:
    """Whether a column is linear in the last `lags` responses and their running total, as a moving average is."""
    n_coefficients = (lags + 1) * y.shape[1]
    rows_needed = MIN_ROWS + n_coefficients if lags > 1 else MIN_ROWS
    if lags < 1 or len(y) - lags < rows_needed or n_coefficients > len(y) / 2:
        return False
    past = sliding_window_view(y[:-1], lags, axis=0).reshape(len(y) - lags, -1)
    running_total = y.cumsum(axis=0)[lags - 1 : -1]
    design = np.column_stack([past, running_total])
    # If the response is so regular that its own lags are collinear, as 1, 2, 3, … is, an exact fit proves nothing.
    if np.linalg.matrix_rank(_standardised(design), EXACT) < design.shape[1]:
        return False
    later = _varying_columns(table[lags:])
    if (_misfit(later, design) < EXACT * np.ptp(later, axis=0)).any():
        return True
    # A rounded column fits only to within its last decimal. So could a column of dates, if the responses drift, and
    # the running total would fit it better still. So this looser test leaves out sorted columns and the total.
    later = later[:, [not _is_sorted(column) for column in later.T]]
    misfit = _misfit(later, past)
    is_within_rounding = misfit < np.array([_last_decimal(column) for column in later.T])
    fits_past_better = FAR_BETTER * misfit < _misfit(later, y[lags:])
    return bool((is_within_rounding & fits_past_better).any())


def _standardised(design: np.ndarray) -> np.ndarray:
    """The columns centred, and scaled so that the largest absolute value of each is 1."""
    centred = design - design.mean(axis=0)
    return centred / np.maximum(np.abs(centred).max(axis=0), np.finfo(float).tiny)


def _misfit(table: np.ndarray, design: np.ndarray) -> np.ndarray:
    """The largest absolute residual of each column of `table`, in its regression on `design` with an intercept."""
    centred = table - table.mean(axis=0)
    design = _standardised(design)
    return np.abs(centred - design @ np.linalg.lstsq(design, centred)[0]).max(axis=0)


def _last_decimal(values: np.ndarray) -> float:
    """The unit (1, 0.1, 0.01, …) to which the values were rounded, even if they were then shifted. It is 0 if none."""
    for unit in 10.0 ** -np.arange(MOST_DECIMALS):
        multiples = (values - values[0]) / unit
        if np.abs(multiples - multiples.round()).max() < ON_GRID:
            return unit
    return 0.0


def _follows_in_panel(table: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """For each row, whether it continues the unit of the row before it. None unless some column is a lag within units.

    A lag column rises with the earlier response in all rows but those that begin a unit. So the rows that continue a
    unit are the largest set in which it does. A unit's first row that fits by chance joins two units, which does no
    harm: it only keeps more rows in order than need be.
    """
    n = min(len(y), ROWS_EXAMINED)
    first_y = y[:n]
    ranks = _standardised(rankdata(np.column_stack([table[:n], first_y]), axis=0))
    ranks /= np.maximum(np.linalg.norm(ranks, axis=0), np.finfo(float).tiny)
    for lag in range(1, MAX_PANEL_LAG + 1):
        # The rank correlation with the earlier response is a cheap screen for the columns worth testing.
        correlations = ranks[:-lag, -1] @ ranks[lag:, :-1]
        for column in table.T[correlations > LEAST_CORRELATION]:
            x = column[:n]
            with_earlier = _longest_rise(x[lag:], first_y[:-lag])
            with_present = _longest_rise(x, first_y)
            with_later = _longest_rise(x[:-lag], first_y[lag:])
            if with_earlier > max(with_present, with_later) + LEAD_OF_PANEL * np.sqrt(n):
                fits = _is_on_longest_rise(column[lag:], y[:-lag])
                # A row that holds the response from `lag` rows before is in one unit with all the rows between them.
                return np.convolve(np.r_[False, fits], np.ones(lag)) > 0
    return None


def _rises(values: np.ndarray) -> np.ndarray:
    """For each value, the length of the longest subsequence that ends in it and never falls."""
    # Entry k is the lowest value in which any such subsequence of length k + 1 has ended so far.
    lowest_ends: list[float] = []
    lengths = []
    for value in values.tolist():
        place = bisect_right(lowest_ends, value)
        if place == len(lowest_ends):
            lowest_ends.append(value)
        else:
            lowest_ends[place] = value
        lengths.append(place + 1)
    return np.array(lengths)


def _longest_rise(x: np.ndarray, y: np.ndarray) -> int:
    """The size of the largest set of rows among which x never falls as y rises."""
    return _rises(x[np.lexsort([x, y])]).max()


def _is_on_longest_rise(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each row, whether it is in a set of nearly the largest size among which x never falls as y rises."""
    order = np.lexsort([x, y])
    ending_here = _rises(x[order])
    starting_here = _rises(-x[order][::-1])[::-1]
    through_here = ending_here + starting_here
    is_on_rise = through_here >= through_here.max() - SLACK
    return is_on_rise[np.argsort(order)]


def _matched_by_value(table: np.ndarray, y: np.ndarray) -> Precedence | None:
    """The precedence given by a column in which half the values or more are other rows' responses, or else None.

    The column may have been shifted by a constant, as centring does. Each row then follows the row whose response it
    holds.
    """
    distinct, row_of_value = np.unique(y, return_index=True)
    if len(distinct) < max(LEAST_SHARE_DISTINCT * len(y), MIN_ROWS):
        return None
    if np.diff(distinct).min() * SPARSE * len(y) > np.ptp(y):
        return None
    tolerance = EXACT * np.ptp(y)
    for column in table.T:
        # One of the largest few values of a lag column is one of the largest few responses, which reveals the shift.
        shifts = np.subtract.outer(np.sort(column)[-TOP_VALUES:], distinct[-TOP_VALUES:]).ravel()
        for shift in np.r_[0, shifts]:
            places = np.searchsorted(distinct, column - shift - tolerance).clip(max=len(distinct) - 1)
            is_a_response = np.abs(distinct[places] + shift - column) <= tolerance
            is_match = is_a_response & (y != distinct[places])
            if len(np.unique(places[is_match])) >= max(len(y) / 2, MIN_ROWS):
                found = Precedence(np.where(is_match, row_of_value[places], NO_ROW))
                is_circular = found.times is None  # No order exists if some rows follow each other in a circle.
                return None if is_circular else found
    return None
