"""Find out whether the log density of one observation depends on the value of another.

Observations are scored one by one, which is wrong if they are linked, as when a user's function subtracts the mean of
all the data. The test changes some rows of the data slightly, and looks for a change in the log density of the other
rows.

Changing each of n rows in turn would take n evaluations. About 2 log₂ n are enough: for each binary digit of the row
number, we change the rows where it is 0, and then those where it is 1. Any two rows differ in some digit, so each is
changed at some time when the other is not.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from pymc_scores.checks.base import Density, Point
from pymc_scores.spaces.base import Space

ROUNDING = 1e-13  # A smaller relative change of a log density is taken for rounding error.


def reads_other_rows(
    log_density: Callable[[np.ndarray], np.ndarray],
    data: np.ndarray,
    space: Space,
    rows: np.ndarray,
    own_rows: np.ndarray,
) -> bool:
    """Whether any entry of ``log_density(data)`` changes with the data of a row other than its own.

    `rows` gives the row number of each entry along the leading axes of `data`, and `own_rows` does so for the log
    density. `space` is the sample space of the data, inside which the changed values stay.
    """
    before = log_density(data)
    moved = space.nudged(data)
    n_digits = int(max(rows.max(), own_rows.max())).bit_length()
    for digit in range(n_digits):
        for value in (0, 1):
            is_changed = (rows >> digit) % 2 == value
            # The transposes make the mask broadcast along the leading axes of the data, and not the trailing ones.
            after = log_density(np.where(is_changed.T, moved.T, data.T).T)
            is_left_alone = (own_rows >> digit) % 2 != value
            if not np.allclose(before[is_left_alone], after[is_left_alone], rtol=ROUNDING, atol=0, equal_nan=True):
                return True
    return False


def is_coupled(density: Density, point: Point, space: Space) -> bool:
    """Whether any observation's log density depends on another observation, at the parameter values `point`.

    The first `batch_ndim` axes of the density's data run over the observations, and `whole` gives their log densities.
    """
    shape = density.data.shape[: density.batch_ndim]
    index = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    return reads_other_rows(partial(density.whole, point), density.data, space, rows=index, own_rows=index)
