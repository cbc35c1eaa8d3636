"""Map the rows of the data to the steps in which a prequential score predicts them.

The score predicts one *step* at a time from the steps before it. A step is one row or, with ``groups=``, all the rows
that share a label. An *order* is a permutation of the row indices, and the steps are numbered as they first appear in
it. For example, with the groups [a, a, b], the order [2, 0, 1] gives the three rows the steps [1, 1, 0].
"""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pymc_scores.errors import ScoreError

# A response may be sorted by chance if it has fewer rows than this, or fewer values that differ from the commonest.
FEWEST_ROWS = 10
FEWEST_UNLIKE = 4
MOSTLY_ONE_WAY = 0.9  # A response counts as sorted if its rises and falls differ by this share of their number.

# A label for each row, or the name of such labels in the model.
type Groups = str | ArrayLike | None


class Timeline:
    """The rows of all the observed variables, and how they are grouped into steps.

    Observed variables that share their first dimension share rows. If there are several such dimensions, their rows are
    numbered one dimension after another. The argument `present` maps each to a mask of its rows that are not missing.

    Attributes
    ----------
    offsets : dict
        The number of each dimension's first row.
    present : array of bool
        Whether each row has data.
    natural : array of int
        The default order. It keeps each dimension's rows in sequence, and interleaves the dimensions evenly.
    grouped : bool
        Whether the user gave groups.
    labels : array of int
        The number of each row's group. Without groups, each row is its own.
    n_steps : int
        The number of groups that have data.
    """

    def __init__(self, present: dict[Hashable, np.ndarray], groups: Groups = None) -> None:
        lengths = [len(mask) for mask in present.values()]
        self.offsets = dict(zip(present, np.cumsum([0, *lengths])))
        self.present = np.concatenate(list(present.values()))
        relative_positions = np.concatenate([(np.arange(n) + 0.5) / n for n in lengths])
        self.natural = np.argsort(relative_positions, kind="stable")
        self.grouped = groups is not None
        n_rows = len(self.present)
        self.labels = np.arange(n_rows) if groups is None else _codes(groups, n_rows)
        self.n_steps = len(np.unique(self.labels[self.present]))

    @classmethod
    def of_rows(cls, count: int) -> "Timeline":
        """The timeline of `count` rows, with no groups and none missing."""
        return cls({"rows": np.ones(count, bool)})

    @property
    def groups(self) -> np.ndarray | None:
        return self.labels if self.grouped else None

    def steps(self, order: np.ndarray) -> np.ndarray:
        """The step of each row under this order. A row or group without data joins the next step, or else the last."""
        # The groups are ranked by their first appearance in the order.
        rank_of_row = np.empty(len(order), int)
        rank_of_row[order] = pd.factorize(self.labels[order])[0]
        has_data = np.bincount(rank_of_row, weights=self.present) > 0
        steps_before = np.r_[0, np.cumsum(has_data)[:-1]]
        return np.minimum(steps_before, self.n_steps - 1)[rank_of_row]

    def steps_of(self, dimension: Hashable, rows: np.ndarray, n_rows: int, order: np.ndarray) -> np.ndarray:
        """The steps of some `rows` of one dimension, which has `n_rows` in all.

        A dimension that is not in the timeline belongs to data that are not scored. Its rows are spread evenly over the
        steps.
        """
        if dimension not in self.offsets:
            return ((rows + 0.5) / n_rows * self.n_steps).astype(int)
        return self.steps(order)[self.offsets[dimension] + rows]

    def arranged(self, order: np.ndarray, first: Sequence[int] = ()) -> np.ndarray:
        """The order with each group's rows together, and with the steps `first` moved to the front."""
        if not self.grouped and len(first) == 0:
            return order
        steps = self.steps(order)[order]
        is_left_behind = ~np.isin(steps, first)
        return order[np.lexsort([steps, is_left_behind])]

    def shuffled(self, rng: np.random.Generator) -> np.ndarray:
        """A random order of the groups, in which each group's rows stay together and in sequence."""
        place_of_group = rng.permutation(self.labels.max() + 1)
        return np.argsort(place_of_group[self.labels], kind="stable")

    def given(self, order: ArrayLike) -> np.ndarray:
        """The user's ``order=`` as an array of shape (orders, rows).

        It may be a permutation of the rows or of the groups, or a matrix of such permutations.
        """
        orders = np.atleast_2d(np.asarray(order))
        n_rows = len(self.labels)
        n_groups = self.labels.max() + 1
        length = orders.shape[-1]
        is_permutation = orders.dtype.kind in "iu" and (np.sort(orders) == np.arange(length)).all()
        if orders.ndim != 2 or length not in (n_rows, n_groups) or not is_permutation:
            raise ScoreError(
                f"order= must hold each of the row positions 0 to {n_rows - 1} once, as np.argsort returns them."
            )
        if length < n_rows:
            place_of_group = np.argsort(orders)
            orders = np.argsort(place_of_group[:, self.labels], kind="stable")
        return np.array([self.arranged(row.astype(int)) for row in orders])


def _codes(groups: ArrayLike, n_rows: int) -> np.ndarray:
    """The user's group labels as integers from 0, in order of first appearance."""
    codes = pd.factorize(pd.Series(groups))[0] if np.ndim(groups) == 1 else np.array([])
    if len(codes) != n_rows or (codes < 0).any():
        raise ScoreError(f"groups= needs one label, not missing, for each of the {n_rows} rows scored.")
    return codes


def sorted_warnings(name: str, y: np.ndarray) -> list[str]:
    """A warning if the response, in the order of its steps, rises or falls almost throughout."""
    directions = np.sign(np.diff(y.astype(float)))
    _, counts = np.unique(y, return_counts=True)
    unlike_commonest = len(y) - counts.max()
    if len(y) < FEWEST_ROWS or unlike_commonest < FEWEST_UNLIKE:
        return []
    if abs(directions.sum()) < MOSTLY_ONE_WAY * np.abs(directions).sum():
        return []
    return [
        f"The rows are sorted by the response '{name}', so each is predicted from a biased sample. Pass a random "
        "order=, or shuffles=. If this is the order of time, pass it as order= to say so."
    ]
