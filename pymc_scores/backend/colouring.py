"""The diagonal of a Hessian from few Hessian-vector products.

Coordinates that do not interact can share a probe: if no two of them have a mixed derivative, the product
with their indicator vector holds their diagonal entries.
"""

from collections.abc import Callable

import numpy as np

MAX_PERIOD = 64
MAX_COLOURS = 256


def find_colours(product: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Label the coordinates so that those with the same label do not interact.

    `product` maps a probe of `shape` to the Hessian times it, at one or several arbitrary parameter values
    (stacked on leading axes). Labels that repeat, as in 0, 1, 2, 0, 1, 2, serve for independent rows, chains, bands
    and lattices. Other sparse patterns are coloured greedily. Failing that, every coordinate gets a label of its own.
    """
    size = int(np.prod(shape))
    index = np.arange(size).reshape(shape)
    row_size = size // shape[0] if shape else 1
    periods = {*range(1, min(size, MAX_PERIOD)), *([row_size] if row_size < size else [])}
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
    one, other = ((product(chosen * r) / r)[..., chosen] for r in weights)
    return bool(np.allclose(one, other, rtol=1e-9, atol=1e-11 * np.abs(one).mean(), equal_nan=True))


def _grow_colours(product: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Colour an irregular sparse graph: grow each colour from random batches until nothing more fits."""
    rng = np.random.default_rng(0)
    colours = np.full(shape, -1)
    dense = np.arange(int(np.prod(shape))).reshape(shape)
    first, second = rng.uniform(1, 2, (2, *shape))
    for colour in range(min(dense.size // 2, MAX_COLOURS)):
        members = np.zeros(shape, bool)
        free = colours < 0
        share = 0.25
        while free.any():
            batch = free & (rng.random(shape) < share)
            batch.flat[rng.choice(np.flatnonzero(free))] = True
            one, other = (product(batch * r).reshape(-1, *shape) / r for r in (first, second))
            alone = batch & np.isclose(one, other, rtol=1e-10, atol=0, equal_nan=True).all(axis=0)
            share *= 1.5 if 2 * alone.sum() > batch.sum() else 0.25
            members |= alone
            free &= ~members & ~(product(members * first).reshape(-1, *shape) != 0).any(axis=0)
        colours[members] = colour
        if not is_isolated(product, members) or (colour == 0 and members.sum() == 1):
            break
        if (colours >= 0).all():
            return colours
    return dense
