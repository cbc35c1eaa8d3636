"""Group the terms of a score into independent units, on which its standard errors rest.

The total score is a sum of *terms*, one for each observation or for each of its coordinates. A `Loss` holds the array
of terms of one scored variable. Terms within a *unit* may be dependent, and different units are taken to be
independent. By default each row of the data is a unit. The user can give labels instead (``groups=``), or ask for
blocks of consecutive rows or for tiles of a lattice (``block_size=``).

The first `batch_ndim` axes of a variable's data run over observations. If there are none, the whole array is one
observation, as a time series or a lattice is, and the default gives no independent units.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from pymc_scores.errors import ScoreError
from pymc_scores.estimation.losses import Loss
from pymc_scores.protocol.timeline import Groups
from pymc_scores.validation import ByName

type BlockSize = int | tuple[int, ...]

_HOW = (
    "Pass block_size= (blocks much longer than the range of dependence) or groups= (a label for each "
    "independent cluster)."
)
# The search for columns that are lagged copies of each other is limited to this many columns of each variable,
# this many in all, and this lag.
COLUMNS_PER_VARIABLE = 6
MOST_COLUMNS = 24
LONGEST_LAG = 10
# That search skips a column that changes value at most FEWEST_CHANGES times in its first FIRST_ROWS rows, since such a
# column could match a shifted one by chance.
FIRST_ROWS = 200
FEWEST_CHANGES = 20


@dataclass(frozen=True)
class Clusters:
    """The assignment of a score's terms to units."""

    index: list[np.ndarray]  # For each loss, the number of each term's unit, in the shape of the terms.
    count: int  # The number of units.
    chosen: bool  # Whether the user said what the units are.
    obstacle: str | None  # Why the units cannot be taken as independent, or None if they can.

    def totals(self, terms: list[np.ndarray]) -> np.ndarray:
        """The sum of the terms in each unit, from one array of terms for each loss."""
        by_loss = [
            np.bincount(units.ravel(), weights=np.ravel(own), minlength=self.count)
            for units, own in zip(self.index, terms)
        ]
        return np.sum(by_loss, axis=0)


def find_clusters(
    losses: list[Loss], groups: ByName[Groups], block_size: BlockSize | Mapping[str, BlockSize] | None
) -> Clusters:
    """The units of the losses, from the user's `groups` or `block_size`, or else one for each row.

    Variables with the same number of rows share their units: row i of each belongs to unit i.
    """
    if groups is not None and block_size is not None:
        raise ScoreError("Pass groups= or block_size=, not both. To block within clusters, label the blocks.")
    names = [loss.name for loss in losses]
    for option, given in {"groups": groups, "block_size": block_size}.items():
        if isinstance(given, Mapping) and set(given) != set(names):
            raise ScoreError(f"{option}= must have an entry for each of {names}, and has {list(given)}.")
    shapes = [loss.data.shape[: loss.terms.ndim] for loss in losses]
    index = _by_block(losses, shapes, block_size) if groups is None else _by_group(losses, shapes, groups)
    chosen = groups is not None or block_size is not None
    obstacle = next(_obstacles(losses, index, chosen), None)
    count = 1 + max(int(units.max()) for units in index)
    for_each_term = [_spread(units, shape) for units, shape in zip(index, shapes)]
    return Clusters(for_each_term, count, chosen, obstacle)


def _spread(index: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """An array over the leading axes of `shape`, repeated along the others."""
    return np.broadcast_to(index.reshape(index.shape + (1,) * (len(shape) - index.ndim)), shape)


def _by_group(losses: list[Loss], shapes: list[tuple[int, ...]], groups: ByName[Groups]) -> list[np.ndarray]:
    """For each loss, the user's labels as unit numbers. Equal labels mean the same unit, across losses too."""
    labels = []
    for loss, shape in zip(losses, shapes):
        given = groups[loss.name] if isinstance(groups, Mapping) else groups
        if isinstance(given, pd.MultiIndex):
            given = given.to_flat_index()
        own = np.asarray(given)
        is_one_label_for_all = own.ndim == 0 and not isinstance(groups, Mapping)
        if own.shape != shape[: own.ndim] or is_one_label_for_all:
            raise ScoreError(
                f"groups= has shape {own.shape}, and the terms of '{loss.name}' have shape {shape}. Give a "
                "label for each index of the leading axes, or a dict of such labels by variable name."
            )
        if np.ma.is_masked(given) or np.any(pd.isna(own)):
            raise ScoreError(f"groups= has missing labels for '{loss.name}'. Give every term its cluster.")
        labels.append(own)
    codes = pd.factorize(np.concatenate([own.ravel().astype(object) for own in labels]))[0]
    pieces = np.split(codes, np.cumsum([own.size for own in labels])[:-1])
    return [piece.reshape(own.shape) for piece, own in zip(pieces, labels)]


def _by_block(
    losses: list[Loss], shapes: list[tuple[int, ...]], block_size: ByName[BlockSize] | None
) -> list[np.ndarray]:
    """For each loss, the unit numbers along its leading axes, in blocks. Without a `block_size`, a block is one row."""
    index: list[np.ndarray] = []
    count = 0
    for position, (loss, shape) in enumerate(zip(losses, shapes)):
        size = block_size[loss.name] if isinstance(block_size, Mapping) else block_size
        blocks = _number_blocks(shape, _sides(loss, shape, size))
        # A loss takes the unit numbers of the first earlier loss that shares its units. Otherwise it gets new ones.
        partners = [i for i in range(position) if _share_units(losses[i], loss, blocked=size is not None)]
        if partners and not _line_up(blocks, index[partners[0]]):
            raise ScoreError(
                f"The blocks of '{loss.name}' and '{losses[partners[0]].name}' do not line up. Label them "
                "yourself, with a dict by variable name as groups=."
            )
        first_unit = index[partners[0]].min() if partners else count
        index.append(blocks + first_unit)
        count = max(count, int(index[-1].max()) + 1)
    return index


def _number_blocks(shape: tuple[int, ...], sides: tuple[int, ...]) -> np.ndarray:
    """The number of the block that holds each entry, when the leading axes are cut into blocks with these sides."""
    if not (shape and sides):
        return np.asarray(0)
    blocks_per_axis = [math.ceil(length / side) for length, side in zip(shape, sides)]
    block_along_axis = [np.arange(length) // side for length, side in zip(shape, sides)]
    return np.asarray(np.ravel_multi_index(np.ix_(*block_along_axis), blocks_per_axis))


def _line_up(own: np.ndarray, other: np.ndarray) -> bool:
    """Whether two arrays of block numbers agree where they overlap. `own` counts from 0, and `other` from its least."""
    if own.ndim != other.ndim:
        return False
    common = tuple(slice(min(lengths)) for lengths in zip(own.shape, other.shape))
    return np.array_equal(own[common], other[common] - other.min())


def _sides(loss: Loss, shape: tuple[int, ...], size: BlockSize | None) -> tuple[int, ...]:
    """The length of a block along each leading axis of the terms. A block spans the whole of any further axis."""
    is_one_observation = loss.density.batch_ndim == 0
    if size is None:
        return () if is_one_observation else (1,)
    sides = tuple(size) if isinstance(size, tuple | list) else (size,)
    if not sides or not all(_is_positive_integer(side) for side in sides):
        raise ScoreError(f"block_size={size!r} must be a positive integer, or a tuple with one for each axis.")
    if not isinstance(size, tuple | list):
        # One number cuts a single lattice into square tiles, and other data into runs of rows.
        return sides * len(shape) if is_one_observation else sides
    if len(sides) > len(shape):
        raise ScoreError(f"block_size={size!r} has more axes than the terms of '{loss.name}', of shape {shape}.")
    return sides


def _is_positive_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value > 0)


def _share_units(a: Loss, b: Loss, *, blocked: bool) -> bool:
    """Whether the terms at the same position in two losses belong to the same unit."""
    if a.terms.ndim == 0 or b.terms.ndim == 0:
        return False
    if blocked:
        # They are taken for pieces of one series or lattice, which line up from their start, whatever their lengths.
        return True
    return a.density.batch_ndim > 0 and b.density.batch_ndim > 0 and len(a.data) == len(b.data)


def _obstacles(losses: list[Loss], index: list[np.ndarray], chosen: bool) -> Iterator[str]:
    """The reasons why these units are not independent, as text for the user.

    `index` holds each loss's unit numbers, and `chosen` says whether the user gave the units. A loss is `dense` if
    every coordinate of an observation interacts with every other.
    """
    for loss, own in zip(losses, index):
        coordinate_axes = range(loss.density.batch_ndim, own.ndim)
        splits_observations = any(np.ptp(own, axis=axis).any() for axis in coordinate_axes)
        single = loss.density.batch_ndim == 0 and loss.data.size > 1  # The data are one series or one lattice.
        if loss.scoring.dense and (splits_observations or (single and not chosen)):
            yield (
                f"every coordinate of '{loss.name}' interacts with every other, so one observation has no "
                "independent parts. Only replicates of it can give a variance."
            )
        elif single and loss.terms.ndim == 0:
            yield (
                f"'{loss.name}' is one observation, whose {loss.scoring.rule_name} score is a single term. "
                'Write it as one conditional distribution for each value, or use rule="hyvarinen" with '
                "block_size=."
            )
        elif single and not chosen:
            yield f"'{loss.name}' is one observation, and the terms of its coordinates are dependent. {_HOW}"
    names = None if chosen else _overlapping(losses)
    if names:
        yield f"the data of {names} repeat in neighbouring rows, so those rows are dependent. {_HOW}"


def _overlapping(losses: list[Loss]) -> str | None:
    """The names of variables with columns that are lagged copies of each other, as text. None if there are none.

    This catches a series that was cut into the overlapping rows (y₁, y₂), (y₂, y₃), …
    """
    columns = []
    for loss in losses:
        if loss.density.batch_ndim == 0:
            continue
        for column in loss.data.reshape(len(loss.data), -1).T[:COLUMNS_PER_VARIABLE]:
            if np.count_nonzero(np.diff(column[:FIRST_ROWS])) > FEWEST_CHANGES:
                columns.append((loss.name, column))
    for (name, column), (other_name, other) in product(columns[:MOST_COLUMNS], repeat=2):
        for lag in range(1, LONGEST_LAG + 1):
            length = min(len(column) - lag, len(other))
            if column is not other and np.array_equal(column[lag : lag + length], other[:length]):
                return f"'{name}'" if name == other_name else f"'{name}' and '{other_name}'"
    return None
