"""Group the coordinates of a function, so that a few Hessian-vector products give the whole diagonal of its Hessian.

Two coordinates interact if their mixed second derivative is not zero. Take a set in which no two interact, and multiply
the Hessian H by the vector that is 1 on the set and 0 elsewhere. Entry i of the product is then Hᵢᵢ, for every i in the
set. We call such a set a colour, and the vector a probe. Independent observations need one colour. A Markov chain needs
two, for its even and its odd times. The Hessian is never formed: all we have is a function that multiplies by it.
"""

from collections.abc import Callable

import numpy as np

MAX_PERIOD = 64  # Repeating patterns of colours are tried if they are shorter than this.
MAX_COLOURS = 256  # The search for an irregular colouring gives up after this many colours.
# Two estimates of one diagonal entry differ only by rounding if they agree within these relative tolerances. The first
# two are for the check of a whole colour, relative to the entry and to the mean entry. The third, for admitting a
# coordinate to a colour, is stricter than the first.
SAME_ENTRY = 1e-9
NEGLIGIBLE_ENTRY = 1e-11
SAME_ON_ADMISSION = 1e-10
# An irregular colour grows by random batches of candidates. This share of them is tried at first. The share grows after
# a batch that was mostly admitted, and shrinks after any other.
FIRST_SHARE = 0.25
SHARE_GROWTH = 1.5
SHARE_SHRINKAGE = 0.25


def find_colours(product: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """An integer array of this shape with a colour for each coordinate, such that no two of one colour interact.

    `product` maps a probe of `shape` to the Hessian times it, at one or several arbitrary parameter values (stacked on
    leading axes). Colours that repeat, as in 0, 1, 2, 0, 1, 2, serve for independent rows, chains, bands and lattices.
    Other sparse patterns are coloured greedily. Failing that, every coordinate gets a colour of its own.
    """
    size = int(np.prod(shape))
    index = np.arange(size).reshape(shape)
    row_size = size // shape[0] if shape else 1
    periods = set(range(1, min(size, MAX_PERIOD)))
    if row_size < size:  # A colour for each column serves if the rows are independent, however long they are.
        periods.add(row_size)
    for period in sorted(periods):
        colours = index % period
        if all(is_isolated(product, colours == colour) for colour in range(period)):
            return colours
    return _grow_colours(product, shape)


def is_isolated(product: Callable[[np.ndarray], np.ndarray], chosen: np.ndarray) -> bool:
    """Whether no two of the `chosen` coordinates interact.

    If so, entry i of the product with a probe r is Hᵢᵢrᵢ, and dividing by rᵢ gives the same for any r.
    """
    weights = np.random.default_rng(0).uniform(1, 2, (2, *chosen.shape))
    one, other = ((product(np.where(chosen, r, 0)) / r)[..., chosen] for r in weights)
    return bool(np.allclose(one, other, rtol=SAME_ENTRY, atol=NEGLIGIBLE_ENTRY * np.abs(one).mean(), equal_nan=True))


def _grow_colours(product: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """A greedy colouring, which fills one colour at a time. If that fails, each coordinate gets its own colour."""
    rng = np.random.default_rng(0)
    colours = np.full(shape, -1)  # −1 marks a coordinate that has no colour yet.
    all_different = np.arange(int(np.prod(shape))).reshape(shape)
    weights = rng.uniform(1, 2, (2, *shape))
    for colour in range(min(colours.size // 2, MAX_COLOURS)):
        members = _grow_one_colour(product, colours < 0, weights, rng)
        colours[members] = colour
        # If even the first colour holds a single coordinate, the Hessian is probably dense.
        if not is_isolated(product, members) or (colour == 0 and np.count_nonzero(members) == 1):
            break
        if (colours >= 0).all():
            return colours
    return all_different


def _grow_one_colour(
    product: Callable[[np.ndarray], np.ndarray], candidates: np.ndarray, weights: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A mask of some `candidates` that do not interact, to which no other candidate can be added.

    `weights` holds two random probes, for the same test as in `is_isolated`.
    """
    shape = candidates.shape
    members = np.zeros(shape, bool)
    share = FIRST_SHARE
    while candidates.any():
        batch = candidates & (rng.random(shape) < share)
        batch.flat[rng.choice(np.flatnonzero(candidates))] = True  # The batch must not be empty.
        one, other = (product(np.where(batch, r, 0)).reshape(-1, *shape) / r for r in weights)
        admitted = batch & np.isclose(one, other, rtol=SAME_ON_ADMISSION, atol=0, equal_nan=True).all(axis=0)
        is_mostly_admitted = 2 * np.count_nonzero(admitted) > np.count_nonzero(batch)
        share *= SHARE_GROWTH if is_mostly_admitted else SHARE_SHRINKAGE
        members |= admitted
        from_members = product(np.where(members, weights[0], 0)).reshape(-1, *shape)
        touches_a_member = (from_members != 0).any(axis=0)
        candidates = candidates & ~members & ~touches_a_member
    return members
