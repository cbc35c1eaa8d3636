"""The neighbours by which a density of counts is probed."""

import numpy as np
import pytest

from pymc_scores.spaces.integers import Integers


@pytest.mark.parametrize(
    "lower, upper, y, expected",
    [
        (0, np.inf, [1, 4, 1], [2, 3, 2]),
        (0, 1, [1, 1, 1], [0, 0, 0]),
        (np.array([0, 3]), np.inf, [0, 3], [1, 4]),
        (0, np.array([0, 5]), [0, 2], [0, 1]),
    ],
)
def test_a_nudged_count_stays_within_its_bounds(lower, upper, y, expected):
    assert Integers(lower, upper).nudged(np.array(y)).tolist() == expected
