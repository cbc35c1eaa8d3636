"""The coordinates in which sub-models are fitted, which do not depend on the units or the origins of the predictors.

A model is described by a matrix X whose XᵀX is the information about its parameters. For a linear model, X is the
design matrix. The columns of the kept parameters are made orthonormal, and each term's columns are replaced by what
they add to those, scaled to length 1. A sub-model then gets an orthonormal basis of its own columns, in which its
information is the identity.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from pymc_scores.errors import ScoreError
from pymc_scores.subsets.terms import Element, SearchedTerms

# What is new in a column of length 1 is only rounding below these. A raw column, such as a Unix time, may lie very
# close to the constant. Once the kept columns are taken out, those digits are lost, and the bound must be wider.
ALIASED_WITH_KEPT = 1e-11
ALIASED = 1e-9
INVOLVED = 1e-6  # the least share of a direction of length 1 by which a parameter takes part in it


@dataclass(frozen=True, eq=False)
class Coordinates:
    """The parameters laid end to end, and which of them the terms own."""

    elements: list[Element]  # those that are reported
    to_elements: np.ndarray  # with a row for each coordinate
    searched: np.ndarray  # the places of the terms' coordinates
    owners: np.ndarray  # the term of each of those
    kept: np.ndarray  # its rows are the directions in which every sub-model may move


def coordinates_of(variables: dict[str, np.ndarray], terms: SearchedTerms) -> Coordinates:
    """Each variable has a matrix from its coordinates to its elements. It has no columns if it is not reported."""
    elements = [(name, i) for name, matrix in variables.items() for i in range(matrix.shape[1])]
    places = {element: k for k, element in enumerate(elements)}
    to_elements = block_diag(*variables.values())
    owned = []
    for label, own in zip(terms.labels, terms.elements):
        columns = [places[element] for element in own]
        rows = np.flatnonzero(to_elements[:, columns].any(axis=1))
        if np.delete(to_elements[rows], columns, axis=1).any():
            raise ScoreError(
                f"'{label}' holds only some of the elements of a variable that sums to zero. Make all of them one term."
            )
        owned.append(rows)
    searched = np.concatenate(owned)
    constants = [to_elements @ [weights.get(e, 0) for e in elements] for weights in terms.constants.values()]
    kept = np.vstack([np.delete(np.eye(len(to_elements)), searched, axis=0), *constants])
    owners = np.repeat(np.arange(len(owned)), [len(rows) for rows in owned])
    return Coordinates(elements, to_elements, searched, owners, kept)


@dataclass(frozen=True, eq=False)
class SearchDesign:
    """`kept` and `columns` have the rows of X.

    Each of their columns has a row of moves: its change in the parameters.
    """

    coordinates: Coordinates
    kept: np.ndarray
    kept_moves: np.ndarray
    columns: np.ndarray
    moves: np.ndarray
    is_unidentified: np.ndarray  # for each coordinate, whether it is aliased with other kept ones

    @property
    def n_kept(self) -> int:
        return len(self.kept_moves)

    @cached_property
    def _triangular(self) -> np.ndarray:
        """A square matrix whose columns have the same lengths and angles as `columns`."""
        size = self.columns.shape[1]
        return np.linalg.qr(np.vstack([self.columns, np.zeros((size, size))]), "r")

    @cached_property
    def is_full_rank(self) -> bool:
        return bool(np.linalg.svd(self._triangular, compute_uv=False).min() > ALIASED)

    def by_size(self, masks: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each number of columns, the sub-models that have so many, and the places of their columns."""
        has_column = masks[:, self.coordinates.owners]
        sizes = has_column.sum(axis=1)
        for size in np.unique(sizes):
            alike = np.flatnonzero(sizes == size)
            yield alike, np.nonzero(has_column[alike])[1].reshape(len(alike), size)

    def sizes(self, masks: np.ndarray) -> np.ndarray:
        return masks[:, self.coordinates.owners].sum(axis=1)

    def ranks(self, masks: np.ndarray) -> np.ndarray:
        """How many directions each sub-model adds to the smallest."""
        ranks = self.sizes(masks)
        if not self.is_full_rank:
            for alike, chosen in self.by_size(masks):
                ranks[alike] = (np.linalg.svd(self._triangular.T[chosen], compute_uv=False) > ALIASED).sum(axis=1)
        return ranks

    def bases(self, masks: np.ndarray) -> np.ndarray:
        """For each sub-model, rows that combine its columns into orthonormal ones.

        Rows of zeros pad the smaller ones.
        """
        bases = np.zeros((len(masks), self.sizes(masks).max(), len(self.moves)))
        for alike, chosen in self.by_size(masks):
            _, values, right = np.linalg.svd(self._triangular.T[chosen].mT, full_matrices=False)
            inverse = np.where(values > ALIASED, 1 / values.clip(ALIASED), 0)
            rows = np.arange(chosen.shape[1])[:, None]
            bases[alike[:, None, None], rows, chosen[:, None]] = right * inverse[:, :, None]
        return bases

    def axes(self, bases: np.ndarray) -> np.ndarray:
        """For each sub-model, the change in the parameters along each of its coordinates. The kept ones come first."""
        kept = np.broadcast_to(self.kept_moves, (len(bases), *self.kept_moves.shape))
        return np.concatenate([kept, bases @ self.moves], axis=1)

    def projected(self, bases: np.ndarray, target: np.ndarray) -> np.ndarray:
        """For each sub-model, the coordinates of its nearest point to a vector that has the rows of X."""
        kept = np.broadcast_to(target @ self.kept, (len(bases), self.n_kept))
        return np.hstack([kept, bases @ (target @ self.columns)])


def design_of(X: np.ndarray, coordinates: Coordinates) -> SearchDesign:
    kept = X @ coordinates.kept.T
    sizes = _lengths(kept)
    # Rows of zeros make the decomposition show all the aliased directions, however few the rows are.
    padded = np.vstack([kept / sizes, np.zeros((len(sizes), len(sizes)))])
    left, values, right = np.linalg.svd(padded, full_matrices=False)
    is_seen = values > ALIASED_WITH_KEPT
    directions = right / sizes @ coordinates.kept
    kept = left[: len(X), is_seen]
    kept_moves = directions[is_seen] / values[is_seen, None]
    is_unidentified = (np.abs(directions[~is_seen] * _lengths(X)) > INVOLVED).any(axis=0)

    raw = X[:, coordinates.searched]
    shares = kept.T @ raw
    columns = raw - kept @ shares
    # A second pass removes the rounding of the first, which is large beside what is left of a raw column.
    shares += kept.T @ columns
    columns -= kept @ (kept.T @ columns)
    lengths = np.linalg.norm(columns, axis=0)
    scales = np.where(lengths > ALIASED_WITH_KEPT * _lengths(raw), 1 / _lengths(columns), 0)
    moves = np.eye(X.shape[1])[coordinates.searched] - shares.T @ kept_moves
    return SearchDesign(coordinates, kept, kept_moves, columns * scales, moves * scales[:, None], is_unidentified)


def _lengths(columns: np.ndarray) -> np.ndarray:
    """With 1 for a column of zeros, so that one can divide by them."""
    lengths = np.linalg.norm(columns, axis=0)
    return np.where(lengths > 0, lengths, 1)
