"""Which rows of a data set must come before which, because a predictor of one holds the response of another.

A predictive score takes the rows in turn, and may shuffle them. With a lagged response as a predictor it must not
take a row before the one whose response it holds, since that would give the answer away. So each row records the one
row that it must follow.

For one series of three rows, that record is [NO_ROW, 0, 1]. A *panel* has several *units*, such as subjects, each with
its own series: two units of two rows give [NO_ROW, 0, NO_ROW, 2].
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

NO_ROW = -1  # This marks a row that need not follow any other.


@dataclass(frozen=True, eq=False)
class Precedence:
    """A constraint on the order of the rows: row i must come after row ``earlier[i]``, unless that is NO_ROW."""

    earlier: np.ndarray

    @classmethod
    def along(cls, rows: np.ndarray, follows: np.ndarray) -> Self:
        """The precedence in which ``rows[k]`` must come after ``rows[k - 1]`` wherever ``follows[k]`` is true.

        `rows` is a permutation of the row indices. Entries of `follows` beyond its length are ignored.
        """
        earlier = np.full(len(rows), NO_ROW)
        earlier[rows[1:]] = np.where(follows[1 : len(rows)], rows[:-1], NO_ROW)
        return cls(earlier)

    @cached_property
    def times(self) -> np.ndarray | None:
        """Each row's time within its unit, which is the length of the chain of rows that it must follow.

        It is None if some rows go round in a circle, as when each of two partners' responses predicts the other's.
        """
        ancestors = self.earlier
        times = (ancestors != NO_ROW).astype(int)
        # `times` counts the links from each row back to its entry in `ancestors`. Each round moves that entry on to the
        # ancestor's own ancestor, which doubles the distance, so log₂ n rounds reach the head of any chain.
        for _ in range(len(times).bit_length()):
            has_ancestor = ancestors != NO_ROW
            times = times + np.where(has_ancestor, times[ancestors], 0)
            ancestors = np.where(has_ancestor, ancestors[ancestors], NO_ROW)
        return times if (ancestors == NO_ROW).all() else None

    @property
    def is_panel(self) -> bool:
        """Whether there are several units, whose rows can be interleaved in many ways."""
        return bool(np.count_nonzero(self.earlier == NO_ROW) > 1)

    def allows(self, order: np.ndarray) -> bool:
        """Whether `order`, a permutation of the row indices, puts every row after the one that it must follow."""
        places = np.argsort(order)
        return bool(((places > places[self.earlier]) | (self.earlier == NO_ROW)).all())

    def with_earlier_rows(self, rows: np.ndarray) -> np.ndarray:
        """These rows, and all those that any of them must follow."""
        is_included = np.zeros(len(self.earlier), bool)
        while len(rows):
            is_included[rows] = True
            rows = self.earlier[rows]
            rows = rows[(rows != NO_ROW) & ~is_included[rows]]
        return np.flatnonzero(is_included)

    def in_time(self, order: np.ndarray) -> np.ndarray:
        """`order` sorted by time: all the units' first rows, then their second rows, and so on. The sort is stable."""
        assert self.times is not None, "a circle is never taken for a series"
        return order[np.argsort(self.times[order], kind="stable")]

    def among(self, rows: np.ndarray, count: int) -> Self:
        """This precedence, which covers only the indices `rows` of a data set, extended to all of its `count` rows.

        The other rows are those with missing data. Each follows the last of `rows` before it, or else the first of
        `rows`.
        """
        earlier = np.full(count, NO_ROW)
        earlier[rows] = np.where(self.earlier == NO_ROW, NO_ROW, rows[self.earlier])
        missing = np.setdiff1d(np.arange(count), rows)
        last_before = np.searchsorted(rows, missing) - 1
        earlier[missing] = rows[last_before.clip(min=0)]
        return type(self)(earlier)
