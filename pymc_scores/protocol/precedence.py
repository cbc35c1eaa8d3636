"""Which rows must come before which, because a predictor of one holds the response of another."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

NO_ROW = -1


@dataclass(frozen=True, eq=False)
class Precedence:
    earlier: np.ndarray  # for each row, the row that it must follow, or NO_ROW

    @classmethod
    def along(cls, rows: np.ndarray, follows: np.ndarray) -> Self:
        """For rows in the order of time, of which those marked in `follows` continue the one before them."""
        earlier = np.full(len(rows), NO_ROW)
        earlier[rows[1:]] = np.where(follows[1 : len(rows)], rows[:-1], NO_ROW)
        return cls(earlier)

    @cached_property
    def times(self) -> np.ndarray | None:
        """How many rows lead up to each row. None if some go round in a circle, as partners' responses would."""
        ancestors = self.earlier
        times = (ancestors != NO_ROW).astype(int)
        # Each round doubles the distance that is looked back.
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
        places = np.argsort(order)
        return bool(((places > places[self.earlier]) | (self.earlier == NO_ROW)).all())

    def in_time(self, order: np.ndarray) -> np.ndarray:
        """All the first rows, then all the second rows, and so on. Rows of one time come as they do in `order`."""
        assert self.times is not None, "a circle is never taken for a series"
        return order[np.argsort(self.times[order], kind="stable")]

    def among(self, rows: np.ndarray, count: int) -> Self:
        """The same for `count` rows, of which these were looked at. A missing row follows the row that is beside it."""
        earlier = np.full(count, NO_ROW)
        earlier[rows] = np.where(self.earlier == NO_ROW, NO_ROW, rows[self.earlier])
        missing = np.setdiff1d(np.arange(count), rows)
        earlier[missing] = rows[(np.searchsorted(rows, missing) - 1).clip(0)]
        return type(self)(earlier)
