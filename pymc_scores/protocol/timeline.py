"""Which rows make a step, and in which order the steps arrive."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pymc_scores.errors import ScoreError

FEWEST_ROWS = 10  # fewer may be sorted by chance
FEWEST_UNLIKE = 4  # so may a response in which fewer values differ from the commonest

type Groups = str | ArrayLike | None  # a label for each row, or the name of such labels in the model


class Timeline:
    """The rows of each leading dimension, numbered one dimension after another.

    `present` maps each dimension to a mask of its rows that are not missing.
    """

    def __init__(self, present: dict[Hashable, np.ndarray], groups: Groups = None) -> None:
        lengths = [len(mask) for mask in present.values()]
        self.offsets = dict(zip(present, np.cumsum([0, *lengths])))
        self.present = np.concatenate(list(present.values()))
        self.natural = np.argsort(np.concatenate([(np.arange(n) + 0.5) / n for n in lengths]), kind="stable")
        self.grouped = groups is not None
        self.labels = _codes(groups, len(self.present)) if groups is not None else np.arange(len(self.present))
        self.n_steps = len(np.unique(self.labels[self.present]))

    @classmethod
    def of_rows(cls, count: int) -> "Timeline":
        return cls({"rows": np.ones(count, bool)})

    @property
    def groups(self) -> np.ndarray | None:
        return self.labels if self.grouped else None

    def steps(self, order: np.ndarray) -> np.ndarray:
        """The step of each row. A missing row goes with the next step, and makes none of its own."""
        ranks = np.empty(len(order), int)
        ranks[order] = pd.factorize(self.labels[order])[0]
        counted = np.bincount(ranks, self.present) > 0
        return np.minimum(np.cumsum(counted) - counted, self.n_steps - 1)[ranks]

    def steps_of(self, dimension: Hashable, rows: np.ndarray, n_rows: int, order: np.ndarray) -> np.ndarray:
        """The step of some of a dimension's `n_rows` rows. If it is not scored, they are spread evenly."""
        if dimension not in self.offsets:
            return ((rows + 0.5) / n_rows * self.n_steps).astype(int)
        return self.steps(order)[self.offsets[dimension] + rows]

    def arranged(self, order: np.ndarray, first: Sequence[int] = ()) -> np.ndarray:
        """The order with each group's rows together, and with the steps `first` moved to the front."""
        steps = self.steps(order)[order]
        return order[np.lexsort([steps, ~np.isin(steps, first)])] if self.grouped or len(first) else order

    def shuffled(self, rng: np.random.Generator) -> np.ndarray:
        return np.argsort(rng.permutation(self.labels.max() + 1)[self.labels], kind="stable")

    def given(self, order: ArrayLike) -> np.ndarray:
        """Read ``order=``: a permutation of the rows or of the groups, or a matrix of such permutations."""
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
            orders = np.argsort(np.argsort(orders)[:, self.labels], kind="stable")
        return np.array([self.arranged(row.astype(int)) for row in orders])


def _codes(groups: ArrayLike, n_rows: int) -> np.ndarray:
    codes = pd.factorize(pd.Series(groups))[0] if np.ndim(groups) == 1 else np.array([])
    if len(codes) != n_rows or (codes < 0).any():
        raise ScoreError(f"groups= needs one label, not missing, for each of the {n_rows} rows scored.")
    return codes


def sorted_warnings(name: str, y: np.ndarray) -> list[str]:
    """A warning if the response, in the order of its steps, rises or falls almost throughout."""
    changes = np.sign(np.diff(y.astype(float)))
    unlike_most = len(y) - np.unique(y, return_counts=True)[1].max()
    if len(y) < FEWEST_ROWS or unlike_most < FEWEST_UNLIKE or abs(changes.sum()) < 0.9 * np.abs(changes).sum():
        return []
    return [
        f"The rows are sorted by the response '{name}', so each is predicted from a biased sample. Pass a random "
        "order=, or shuffles=. If this is the order of time, pass it as order= to say so."
    ]
