"""Which terms of a score are independent of which: the units over which its gradient's variance is taken."""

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
FEWEST_CHANGES = 20  # a column that changes less often could match a shifted one by chance


@dataclass(frozen=True)
class Clusters:
    """For each loss, the unit of each of its terms. `obstacle` says why the units are not independent."""

    index: list[np.ndarray]
    count: int
    chosen: bool  # whether the user said what the units are
    obstacle: str | None

    def totals(self, terms: list[np.ndarray]) -> np.ndarray:
        """Sum the terms of all the losses within each unit."""
        pairs = zip(self.index, terms)
        return np.sum([np.bincount(i.ravel(), np.ravel(t), self.count) for i, t in pairs], axis=0)


def find_clusters(
    losses: list[Loss], groups: ByName[Groups], block_size: BlockSize | Mapping[str, BlockSize] | None
) -> Clusters:
    """Losses that share a leading dimension share its units, which `groups` and `block_size` widen."""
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
    count = 1 + max(int(i.max()) for i in index)
    return Clusters([_spread(i, shape) for i, shape in zip(index, shapes)], count, chosen, obstacle)


def _spread(index: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(index.reshape(index.shape + (1,) * (len(shape) - index.ndim)), shape)


def _by_group(losses: list[Loss], shapes: list[tuple[int, ...]], groups: ByName[Groups]) -> list[np.ndarray]:
    labels = []
    for loss, shape in zip(losses, shapes):
        given = groups[loss.name] if isinstance(groups, Mapping) else groups
        if isinstance(given, pd.MultiIndex):
            given = given.to_flat_index()
        own = np.asarray(given)
        if own.shape != shape[: own.ndim] or (own.ndim == 0 and not isinstance(groups, Mapping)):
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
    index: list[np.ndarray] = []
    count = 0
    for position, (loss, shape) in enumerate(zip(losses, shapes)):
        size = block_size[loss.name] if isinstance(block_size, Mapping) else block_size
        sides = _sides(loss, shape, size)
        grid = [-(-length // side) for length, side in zip(shape, sides)]
        tiles = np.ix_(*(np.arange(length) // side for length, side in zip(shape, sides)))
        own = np.asarray(np.ravel_multi_index(tiles, grid) if grid else 0)
        # Under blocks, pieces of one series or lattice line up from their start, whatever their lengths.
        partners = [i for i in range(position) if _share_units(losses[i], loss, size is not None)]
        if partners and not (own.ndim == index[partners[0]].ndim and _same_tiles(own, index[partners[0]])):
            raise ScoreError(
                f"The blocks of '{loss.name}' and '{losses[partners[0]].name}' do not line up. Label them "
                "yourself, with a dict by variable name as groups=."
            )
        index.append(own + (index[partners[0]].min() if partners else count))
        count = max(count, int(index[-1].max()) + 1)
    return index


def _same_tiles(own: np.ndarray, other: np.ndarray) -> bool:
    common = tuple(slice(min(lengths)) for lengths in zip(own.shape, other.shape))
    return np.array_equal(own[common], other[common] - other.min())


def _sides(loss: Loss, shape: tuple[int, ...], size: BlockSize | None) -> tuple[int, ...]:
    if size is None:
        return (1,) * min(loss.density.batch_ndim, 1)
    sides = tuple(size) if isinstance(size, tuple | list) else (size,)
    if not sides or not all(isinstance(s, int | np.integer) and not isinstance(s, bool) and s > 0 for s in sides):
        raise ScoreError(f"block_size={size!r} must be a positive integer, or a tuple with one for each axis.")
    if not isinstance(size, tuple | list):
        return sides * (len(shape) if loss.density.batch_ndim == 0 else 1)
    if len(sides) > len(shape):
        raise ScoreError(f"block_size={size!r} has more axes than the terms of '{loss.name}', of shape {shape}.")
    return sides


def _share_units(a: Loss, b: Loss, blocked: bool) -> bool:
    if not (a.terms.ndim and b.terms.ndim) or not (blocked or (a.density.batch_ndim and b.density.batch_ndim)):
        return False
    return blocked or len(a.data) == len(b.data)


def _obstacles(losses: list[Loss], index: list[np.ndarray], chosen: bool) -> Iterator[str]:
    for loss, own in zip(losses, index):
        splits_observations = own.ndim > loss.density.batch_ndim and any(
            np.ptp(own, axis=axis).any() for axis in range(loss.density.batch_ndim, own.ndim)
        )
        single = loss.density.batch_ndim == 0 and loss.data.size > 1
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
    if not chosen and (pair := _overlapping(losses)):
        yield f"the data of {pair} repeat in neighbouring rows, so those rows are dependent. {_HOW}"


def _overlapping(losses: list[Loss]) -> str | None:
    """Find columns that are shifted copies of each other, as in the consecutive pairs of one series."""
    columns = [
        (loss.name, column)
        for loss in losses
        if loss.density.batch_ndim
        for column in loss.data.reshape(len(loss.data), -1).T[:6]
        if np.count_nonzero(np.diff(column[:200])) > FEWEST_CHANGES
    ]
    for (name, a), (other, b) in product(columns[:24], repeat=2):
        for lag in range(1, 11):
            length = min(len(a) - lag, len(b))
            if a is not b and np.array_equal(a[lag : lag + length], b[:length]):
                return " and ".join(f"'{n}'" for n in dict.fromkeys([name, other]))
    return None
