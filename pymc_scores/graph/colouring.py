"""The diagonal of a Hessian from few Hessian-vector products.

Coordinates that do not interact can share a probe: if no two of them have a mixed derivative, the product
with their indicator vector holds their diagonal entries.
"""

from collections.abc import Callable

import numpy as np

LONGEST_PERIOD = 64


def find_colours(product: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Label the coordinates so that those with the same label do not interact.

    `product` maps a probe of `shape` to the Hessian times it, at one or several generic parameter values
    (stacked on leading axes). Periodic labellings cover independent rows, chains, bands and lattices.
    Failing those, every coordinate gets a label of its own.
    """
    size = int(np.prod(shape))
    index = np.arange(size).reshape(shape)
    rng = np.random.default_rng(0)
    first, second = rng.uniform(1, 2, (2, *shape))

    def is_isolated(chosen: np.ndarray) -> bool:
        one, other = ((product(chosen * r) / r)[..., chosen] for r in (first, second))
        return bool(np.allclose(one, other, rtol=1e-9, atol=1e-11 * np.abs(one).mean(), equal_nan=True))

    row_size = size // shape[0] if shape else 1
    for period in sorted({*range(1, min(size, LONGEST_PERIOD)), row_size}):
        colours = index % period
        if all(is_isolated(colours == colour) for colour in range(period)):
            return colours
    return index
