"""Whether the density of one observation reads the value of another."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pymc_scores.checks.base import Density, Point
from pymc_scores.spaces.base import Space


def reads_other_rows(
    log_density: Callable[[np.ndarray], np.ndarray],
    data: np.ndarray,
    space: Space,
    rows: np.ndarray,
    own_rows: np.ndarray,
) -> bool:
    """`rows` numbers the leading entries of `data`, and `own_rows` those of the log density."""
    before = log_density(data)
    moved = space.nudged(data)
    # Any two rows differ in some bit of their number.
    for bit, side in np.ndindex(int(max(rows.max(), own_rows.max())).bit_length(), 2):
        after = log_density(np.where(((rows >> bit) % 2 == side).T, moved.T, data.T).T)
        still = (own_rows >> bit) % 2 != side
        if not np.allclose(before[still], after[still], rtol=1e-13, atol=0, equal_nan=True):
            return True
    return False


def is_coupled(density: Density, point: Point, space: Space) -> bool:
    shape = density.data.shape[: density.batch_ndim]
    index = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    return reads_other_rows(partial(density.whole, point), density.data, space, index, index)
