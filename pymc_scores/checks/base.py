"""What the checks need of a hand-written density. Both readers of a model supply it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from pytensor.gradient import NullTypeGradError
from pytensor.graph.utils import MethodNotDefined

from pymc_scores.spaces.base import Space
from pymc_scores.spaces.scales import Bound, on_scale
from pymc_scores.spaces.sphere import Sphere

type Point = Sequence[np.ndarray]  # a value for each parameter

NO_DERIVATIVE = (MethodNotDefined, NotImplementedError, NullTypeGradError)  # what asking for one may raise
TRACED = 12  # values along which a density is traced
WIDEST_TRACED = 1000  # coordinates of one observation; each further line through a wider one costs too much
NEAR_AN_AXIS = 0.8  # a unit vector with a larger coordinate lies nearly along that axis


class Density(Protocol):
    """The leading `batch_ndim` axes of `data` run over observations, and the others over their coordinates."""

    name: str
    data: np.ndarray
    batch_ndim: int

    @property
    def may_be_rough(self) -> bool:
        """False if the data pass through smooth operations only."""

    def whole(self, point: Point, data: np.ndarray) -> np.ndarray:
        """The log density of each observation."""

    def observation(
        self, point: Point, index: int, values: np.ndarray, order: int = 0, coordinate: int = 0
    ) -> list[np.ndarray]:
        """The log density of one observation at each row of `values`.

        Order 1 adds its gradient, and order 2 one `coordinate`'s column of its Hessian.
        """


def by_observation(density: Density, values: Bound) -> np.ndarray:
    """Values that broadcast against the data, with the shape (observations, coordinates)."""
    shape = density.data.shape
    return np.broadcast_to(values, shape).reshape(-1, int(np.prod(shape[density.batch_ndim :])))


class Lines:
    """The density along a few of the data's values, each of which varies alone.

    A grid has a column for each such value. For continuous data it is on the space's unbounded scale.
    """

    def __init__(self, density: Density, space: Space) -> None:
        self.density = density
        self.rows = by_observation(density, density.data)
        flat = density.data.ravel()
        _, first, counts = np.unique(flat, return_index=True, return_counts=True)
        # An atom shows at the commonest value, and an edge beside the extremes.
        chosen = [first[counts.argmax()], first[0], first[-1]]
        width = self.rows.shape[1]
        if width < WIDEST_TRACED:
            some = np.linspace(0, len(self.rows) - 1, TRACED).astype(int)
            chosen += list(some * width + np.linspace(0, width - 1, TRACED).astype(int))
        if isinstance(space, Sphere):  # the line along an axis would pass through the origin
            width = density.data.shape[-1]
            chosen = [i - i % width + (i + 1) % width if abs(flat[i]) > NEAR_AN_AXIS else i for i in chosen]
        self.elements = np.unique(chosen)
        lower, upper = (by_observation(density, b).ravel()[self.elements] for b in (space.lower, space.upper))
        self.space = replace(space, lower=lower, upper=upper)
        z = flat.astype(float).reshape(density.data.shape)
        z = z if space.discrete else np.nan_to_num(on_scale(space.canonical(z), space.scale), posinf=30, neginf=-30)
        self.centres = z.ravel()[self.elements]
        self.spread = float(z.std()) or 1.0
        self.ends = (z.min(), z.max())

    def at_values(self, point: Point, y: np.ndarray, order: int = 0) -> np.ndarray:
        """log q and its first `order` derivatives, stacked, on a grid of the data's own scale."""
        result = np.empty((order + 1, *y.shape))
        for column, (index, coordinate) in enumerate(zip(*np.divmod(self.elements, self.rows.shape[1]))):
            for part in np.array_split(np.arange(len(y)), min(len(y), 1 + len(y) * self.rows.shape[1] // 2**20)):
                values = np.tile(self.rows[index].astype(float), (len(part), 1))
                values[:, coordinate] = y[part, column]
                log_q, *slopes = self.density.observation(point, index, values, order, coordinate)
                result[:, part, column] = [log_q, *(slope[:, coordinate] for slope in slopes)]
        return result

    def with_slopes(self, point: Point, z: np.ndarray) -> list[np.ndarray]:
        """log q and its first two derivatives in z."""
        y, slope, bend = self.space.scale.inverse(z)
        log_q, u, du = self.at_values(point, y, 2)
        return [log_q, u * slope, du * slope**2 + u * bend]

    def log_measure(self, point: Point, z: np.ndarray) -> np.ndarray:
        """The log density with respect to z; for discrete data, the log probability."""
        if self.space.discrete:
            inside = self.space.contains(z)
            return np.where(inside, self.at_values(point, np.where(inside, z, self.centres))[0], -np.inf)
        y, slope, _ = self.space.scale.inverse(z)
        return self.at_values(point, y)[0] + np.log(slope)
