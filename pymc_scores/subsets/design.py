"""Coordinates for fitting the sub-models of a regression, which do not depend on the predictors' units or origins.

A term is a set of coefficients that a sub-model may fix at zero. The kept parameters, such as the intercept, are in all
sub-models. A batch of sub-models is given by `masks`, a boolean matrix with shape (sub-models, terms).

A model is described by a matrix X, with a column for each parameter, whose XᵀX is the information about them. For a
linear model, X is the design matrix. The columns of the kept parameters are made orthonormal. Each column of a term is
replaced by its residual from those, scaled to length 1. If only an intercept is kept, that just centres and scales the
predictors. A sub-model then gets an orthonormal basis of its own columns, in which its information is the identity.
A column that is a linear combination of others is called aliased, and adds nothing to a basis.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from pymc_scores.errors import ScoreError
from pymc_scores.subsets.terms import Element, SearchedTerms

# A singular value or a residual of columns of length 1 is only rounding if it is below these. The first bound is for
# the columns as they were given, where a real predictor such as a Unix time may lie very close to the constant. Taking
# out the kept columns loses digits, so the second bound, for the residual columns, is wider.
ALIASED_WITH_KEPT = 1e-11
ALIASED = 1e-9
INVOLVED = 1e-6  # A parameter takes part in an aliased direction of length 1 if its component is above this.


@dataclass(frozen=True, eq=False)
class Coordinates:
    """All the free parameters as one vector, and which of its coordinates belong to each term.

    An element is one entry of a variable, as the user sees it. Usually each coordinate is an element, but a variable
    that sums to zero has fewer coordinates than elements.
    """

    elements: list[Element]  # The elements for which estimates are reported.
    to_elements: np.ndarray  # The linear map from the vector to those, with shape (coordinates, elements).
    searched: np.ndarray  # The positions in the vector of the coordinates that belong to terms.
    owners: np.ndarray  # The number of the term to which each of those belongs.
    kept: np.ndarray  # The directions in which every sub-model may move, with shape (directions, coordinates).


def coordinates_of(variables: dict[str, np.ndarray], terms: SearchedTerms) -> Coordinates:
    """Lay the variables end to end in one vector, and find the terms in it.

    `variables` maps each name to the matrix from that variable's coordinates to its elements. The matrix has no columns
    if the variable is not to be reported.
    """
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
    # If the terms span a constant, as cell means do, every sub-model keeps the direction that changes it. Each
    # entry of `terms.constants` maps elements to the values with which they produce such a constant.
    constants = [to_elements @ [weights.get(e, 0) for e in elements] for weights in terms.constants.values()]
    kept = np.vstack([np.delete(np.eye(len(to_elements)), searched, axis=0), *constants])
    owners = np.repeat(np.arange(len(owned)), [len(rows) for rows in owned])
    return Coordinates(elements, to_elements, searched, owners, kept)


@dataclass(frozen=True, eq=False)
class SearchDesign:
    """The matrix X, as orthonormal columns for the kept parameters and residual columns for the terms.

    Each new column comes with its move: the change in the parameter vector that adds this column to Xθ. So, but for
    rounding, `kept` = X @ `kept_moves`.T and `columns` = X @ `moves`.T.
    """

    coordinates: Coordinates
    kept: np.ndarray  # (rows of X, kept directions)
    kept_moves: np.ndarray  # (kept directions, parameters)
    columns: np.ndarray  # (rows of X, the terms' coordinates). One that the kept columns span is zero.
    moves: np.ndarray  # (the terms' coordinates, parameters)
    is_unidentified: np.ndarray  # For each parameter, whether it is kept and is aliased with other kept ones.

    @property
    def n_kept(self) -> int:
        """The rank of the kept columns."""
        return len(self.kept_moves)

    @cached_property
    def _triangular(self) -> np.ndarray:
        """A square matrix whose columns have the same inner products as `columns`, and so can stand in for them."""
        size = self.columns.shape[1]
        # The rows of zeros make the triangular factor square, however few rows X has.
        return np.linalg.qr(np.vstack([self.columns, np.zeros((size, size))]), "r")

    @cached_property
    def is_full_rank(self) -> bool:
        """Whether the columns of all the terms together are linearly independent."""
        return bool(np.linalg.svd(self._triangular, compute_uv=False).min() > ALIASED)

    def by_size(self, masks: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the sub-models in groups with the same number of columns, so that each group can be taken as one array.

        A group comes as the rows of `masks` that belong to it, and a matrix with the column numbers of each member.
        """
        has_column = masks[:, self.coordinates.owners]
        sizes = np.count_nonzero(has_column, axis=1)
        for size in np.unique(sizes):
            alike = np.flatnonzero(sizes == size)
            yield alike, np.nonzero(has_column[alike])[1].reshape(len(alike), size)

    def sizes(self, masks: np.ndarray) -> np.ndarray:
        """The number of columns that the terms of each sub-model have."""
        return np.count_nonzero(masks[:, self.coordinates.owners], axis=1)

    def ranks(self, masks: np.ndarray) -> np.ndarray:
        """The rank that the terms of each sub-model add to the kept columns."""
        ranks = self.sizes(masks)
        if not self.is_full_rank:
            for alike, chosen in self.by_size(masks):
                singular_values = np.linalg.svd(self._triangular.T[chosen], compute_uv=False)
                ranks[alike] = np.count_nonzero(singular_values > ALIASED, axis=1)
        return ranks

    def bases(self, masks: np.ndarray) -> np.ndarray:
        """For each sub-model, a matrix B such that `columns` @ B.T is an orthonormal basis for its terms' columns.

        The shape is (sub-models, greatest size, all the terms' coordinates). Rows of zeros pad a sub-model that is
        smaller, or that has aliased columns.
        """
        bases = np.zeros((len(masks), self.sizes(masks).max(), len(self.moves)))
        for alike, chosen in self.by_size(masks):
            # If a sub-model's columns are U·S·Vᵀ, then U is the basis, and B is S⁻¹·Vᵀ in the places of those columns.
            own_columns = self._triangular.T[chosen].mT
            _, values, right = np.linalg.svd(own_columns, full_matrices=False)
            inverse = np.where(values > ALIASED, 1 / values.clip(ALIASED), 0)
            rows = np.arange(chosen.shape[1])[:, None]
            bases[alike[:, None, None], rows, chosen[:, None]] = right * inverse[:, :, None]
        return bases

    def axes(self, bases: np.ndarray) -> np.ndarray:
        """For each sub-model, the change in the parameters along each vector of its orthonormal basis.

        The shape is (sub-models, `n_kept` + greatest size, parameters), with the kept directions first.
        """
        kept = np.broadcast_to(self.kept_moves, (len(bases), *self.kept_moves.shape))
        return np.concatenate([kept, bases @ self.moves], axis=1)

    def projected(self, bases: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The least-squares coefficients of `target` on each sub-model's orthonormal basis, with the kept ones first.

        `target` has an entry for each row of X.
        """
        kept = np.broadcast_to(target @ self.kept, (len(bases), self.n_kept))
        return np.hstack([kept, bases @ (target @ self.columns)])


def design_of(X: np.ndarray, coordinates: Coordinates) -> SearchDesign:
    """Make the kept columns of X orthonormal, and replace the terms' columns by their scaled residuals from those."""
    raw_kept = X @ coordinates.kept.T
    kept_lengths = _lengths(raw_kept)
    # Rows of zeros make the decomposition show all the aliased directions, however few rows X has.
    padded = np.vstack([raw_kept / kept_lengths, np.zeros((len(kept_lengths), len(kept_lengths)))])
    left, values, right = np.linalg.svd(padded, full_matrices=False)
    is_identified = values > ALIASED_WITH_KEPT
    # Each row is the change in the parameters along one right singular vector.
    directions = right / kept_lengths @ coordinates.kept
    kept = left[: len(X), is_identified]
    kept_moves = directions[is_identified] / values[is_identified, None]
    is_unidentified = (np.abs(directions[~is_identified] * _lengths(X)) > INVOLVED).any(axis=0)

    raw = X[:, coordinates.searched]
    on_kept = kept.T @ raw
    columns = raw - kept @ on_kept
    # A second projection removes the rounding errors of the first, which can be large beside a small residual.
    on_kept += kept.T @ columns
    columns -= kept @ (kept.T @ columns)
    adds_something = np.linalg.norm(columns, axis=0) > ALIASED_WITH_KEPT * _lengths(raw)
    scales = np.where(adds_something, 1 / _lengths(columns), 0)
    moves = np.eye(X.shape[1])[coordinates.searched] - on_kept.T @ kept_moves
    return SearchDesign(coordinates, kept, kept_moves, columns * scales, moves * scales[:, None], is_unidentified)


def _lengths(columns: np.ndarray) -> np.ndarray:
    """The length of each column, but 1 for a column of zeros, so that it is safe to divide by them."""
    lengths = np.linalg.norm(columns, axis=0)
    return np.where(lengths > 0, lengths, 1)
