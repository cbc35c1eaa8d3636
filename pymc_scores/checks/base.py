"""The interface through which the checks evaluate a log density that a user wrote by hand.

`Density` lists what the checks may ask of such a density. It is always evaluated at a *point*, which gives a value to
each of its parameters.

Most checks look at the density along *lines*: one number of the data is varied, and all the others stay as observed.
That shows kinks, jumps and the ends of the support. `Lines` chooses a few such numbers and evaluates the density along
them.
"""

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

# PyTensor raises one of these when it is asked for a derivative that it does not have.
NO_DERIVATIVE = (MethodNotDefined, NotImplementedError, NullTypeGradError)
TRACED = 12  # Lines are drawn through this many numbers of the data, at evenly spaced positions in their array.
WIDEST_TRACED = 1000  # Observations with this many coordinates get no evenly spaced lines, which would cost too much.
NEAR_AN_AXIS = 0.8  # A unit vector with a larger coordinate lies nearly along that axis.
AT_A_BOUND = 30  # A log or a logit maps a value at a bound to ±infinity, which ± this number replaces.
CHUNK = 2**20  # About this many numbers are passed to the density at once, to limit the memory used.


class Density(Protocol):
    """A log density together with the data at which it is to be scored.

    The leading `batch_ndim` axes of `data` run over observations, and the others over each observation's coordinates.
    """

    name: str
    data: np.ndarray
    batch_ndim: int

    @property
    def may_be_rough(self) -> bool:
        """Whether the density may have a kink or a jump. False if the data pass through smooth operations only."""

    def whole(self, point: Point, data: np.ndarray) -> np.ndarray:
        """The log density of each observation in `data`, an array of the same shape as the observed data."""

    def observation(
        self, point: Point, index: int, values: np.ndarray, order: int = 0, coordinate: int = 0
    ) -> list[np.ndarray]:
        """The log density of observation number `index`, with each row of `values` in place of its observed value.

        `values` has the shape (trials, coordinates). The list holds the log densities, of shape (trials,). If `order`
        is at least 1, the gradients in the data follow. If it is 2, so does column `coordinate` of each Hessian. Both
        have the shape of `values`.
        """


def by_observation(density: Density, values: Bound) -> np.ndarray:
    """`values`, broadcast to the shape of the data and then reshaped to (observations, coordinates)."""
    shape = density.data.shape
    return np.broadcast_to(values, shape).reshape(-1, int(np.prod(shape[density.batch_ndim :])))


class Lines:
    """The density as a function of each of a few numbers of the data, with all the others held fixed.

    The methods take a grid of shape (nodes, lines). They call it y if it is on the data's own scale, and z if the
    sample space has been mapped onto the real line, as by the log for positive data. For discrete data, z is y.

    Attributes
    ----------
    elements
        For each line, the position in the flattened data of the number that varies.
    space
        The sample space, with a lower and an upper bound for each line.
    centres
        For each line, the z of the observed value.
    spread, ends
        The standard deviation, and the minimum and maximum, of the z of all the data.
    """

    def __init__(self, density: Density, space: Space) -> None:
        self.density = density
        self.rows = by_observation(density, density.data)
        self.elements = _choose_elements(density.data, self.rows.shape, space)
        lower = by_observation(density, space.lower).ravel()[self.elements]
        upper = by_observation(density, space.upper).ravel()[self.elements]
        self.space = replace(space, lower=lower, upper=upper)
        z = density.data.astype(float, order="C")
        if not space.discrete:
            # `canonical` puts values in their standard form, such as an angle between −π and π.
            z = np.nan_to_num(on_scale(space.canonical(z), space.scale), posinf=AT_A_BOUND, neginf=-AT_A_BOUND)
        self.centres = z.ravel()[self.elements]
        self.spread = float(z.std()) or 1.0
        self.ends = (z.min(), z.max())

    def at_values(self, point: Point, y: np.ndarray, order: int = 0) -> np.ndarray:
        """The log density and its first `order` derivatives in y, with the shape (order + 1, nodes, lines)."""
        n_nodes = len(y)
        n_coordinates = self.rows.shape[1]
        n_chunks = min(n_nodes, 1 + n_nodes * n_coordinates // CHUNK)
        result = np.empty((order + 1, *y.shape))
        for line, element in enumerate(self.elements):
            index, coordinate = divmod(element, n_coordinates)
            for chunk in np.array_split(np.arange(n_nodes), n_chunks):
                values = np.tile(self.rows[index].astype(float), (len(chunk), 1))
                values[:, coordinate] = y[chunk, line]
                log_q, *slopes = self.density.observation(point, index, values, order, coordinate)
                result[:, chunk, line] = [log_q, *(slope[:, coordinate] for slope in slopes)]
        return result

    def with_slopes(self, point: Point, z: np.ndarray) -> list[np.ndarray]:
        """The log density log q(y(z)), without a Jacobian, and its first two derivatives in z."""
        y, dy, d2y = self.space.scale.inverse(z)  # These are y(z) and its first two derivatives in z.
        log_q, u, du = self.at_values(point, y, order=2)  # u and du are the derivatives of log q in y.
        return [log_q, u * dy, du * dy**2 + u * d2y]

    def log_measure(self, point: Point, z: np.ndarray) -> np.ndarray:
        """The log density of z, Jacobian included. For discrete data it is the log probability."""
        if self.space.discrete:
            inside = self.space.contains(z)
            log_q = self.at_values(point, np.where(inside, z, self.centres))[0]
            return np.where(inside, log_q, -np.inf)
        y, dy, _ = self.space.scale.inverse(z)
        return self.at_values(point, y)[0] + np.log(dy)


def _choose_elements(data: np.ndarray, table_shape: tuple[int, ...], space: Space) -> np.ndarray:
    """The positions, in the flattened data, of the numbers to vary. `table_shape` is (observations, coordinates)."""
    flat = data.ravel()
    _, first_positions, counts = np.unique(flat, return_index=True, return_counts=True)
    # A point mass would show at the commonest value, and an end of the support beside the smallest or the largest.
    chosen = [first_positions[counts.argmax()], first_positions[0], first_positions[-1]]
    n_observations, n_coordinates = table_shape
    if n_coordinates < WIDEST_TRACED:
        observations = np.linspace(0, n_observations - 1, TRACED).astype(int)
        coordinates = np.linspace(0, n_coordinates - 1, TRACED).astype(int)
        chosen += list(observations * n_coordinates + coordinates)
    if isinstance(space, Sphere):
        # A line along the vector itself would pass the origin, which has no direction. The next coordinate is used.
        length = data.shape[-1]
        for k, position in enumerate(chosen):
            if abs(flat[position]) > NEAR_AN_AXIS:
                start_of_vector = position - position % length
                chosen[k] = start_of_vector + (position + 1) % length
    return np.unique(chosen)
