"""Turn the graph of a hand-written log density into NumPy functions, so that it can be checked numerically.

A density from a ``pm.CustomDist`` or a Potential may have a kink, an atom or a missing normaliser, any of which would
make a score wrong. The checks in `pymc_scores.checks` look for those by moving one observation over a grid of values.
They work on arrays, and `DensityGraph` compiles the functions that they call.
"""

from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from pymc_scores.backend.compiled import ArrayFunction, compile_function
from pymc_scores.backend.graphs import frozen, simplified, vectorised
from pymc_scores.checks.base import Point
from pymc_scores.graph.operations import may_be_rough
from pymc_scores.graph.slicing import Slicer


class DensityGraph:
    """A log density that can be evaluated for all the data, or for one observation at many values.

    `log_density` is a graph of `value`, which stands for the `data`, and of the `parameters`. It has one element for
    each observation. So the first `batch_ndim` axes of the data run over the observations, and any others over the
    coordinates of one observation. A `point` is a list with an array for each of the parameters.

    It implements the protocol `checks.base.Density`.
    """

    def __init__(
        self, name: str, log_density: Variable, value: Variable, data: np.ndarray, parameters: list[Variable]
    ) -> None:
        self.name = name
        self.data = data
        self.batch_ndim = log_density.ndim
        # The graph is copied with inputs of its own, so that later changes to the model do not reach it.
        self._value = pt.tensor(dtype=value.dtype, shape=data.shape)
        self._parameters = [p.type() for p in parameters]
        stand_ins = dict(zip([value, *parameters], [self._value, *self._parameters]))
        self._log_density = frozen([clone_replace(log_density, stand_ins)])[0]
        self._by_order: dict[int, ArrayFunction] = {}  # a compiled function for each order of derivative

    @cached_property
    def may_be_rough(self) -> bool:
        """False if the data pass through smooth operations only, so that there can be no kink or jump."""
        return may_be_rough(self._log_density, self._value)

    @cached_property
    def _whole(self) -> ArrayFunction:
        return compile_function([self._value, *self._parameters], [self._log_density])

    def whole(self, point: Point, data: np.ndarray) -> np.ndarray:
        """The log density of each observation in `data`, which has the shape of the real data."""
        return self._whole(data.astype(self._value.dtype), *point)[0]

    def observation(
        self, point: Point, index: int, values: np.ndarray, order: int = 0, coordinate: int = 0
    ) -> list[np.ndarray]:
        """The log density of observation number `index` at each row of `values`, and its derivatives up to `order`.

        `values` has the shape (n, coordinates), and the first result has the shape (n,). Order 1 adds the gradient, and
        order 2 adds the column of the Hessian for one `coordinate`. Both have the shape of `values`.
        """
        if order not in self._by_order:
            self._by_order[order] = self._compile_observation(order)
        function = self._by_order[order]
        logp, *derivatives = function(np.int64(index), np.int64(coordinate), values.astype(self._value.dtype), *point)
        return [np.broadcast_to(logp, len(values)), *(np.broadcast_to(d, values.shape) for d in derivatives)]

    def _compile_observation(self, order: int) -> ArrayFunction:
        """The function behind `observation`. Its arguments are the index, the coordinate, the values and the point."""
        n_coordinates = int(np.prod(self.data.shape[self.batch_ndim :]))
        dtype = self._value.dtype
        index = pt.lscalar()
        coordinate = pt.lscalar()
        y = pt.tensor(dtype=dtype, shape=(n_coordinates,))
        outputs = [simplified(self._log_density_of_one(index, y))]
        if order > 0:
            outputs.append(pt.grad(outputs[0], y, disconnected_inputs="ignore"))
        if order > 1:
            outputs.append(pt.grad(outputs[1][coordinate], y, disconnected_inputs="ignore"))
        batch = pt.tensor(dtype=dtype, shape=(None, n_coordinates))
        return compile_function([index, coordinate, batch, *self._parameters], vectorised(outputs, {y: batch}))

    def _log_density_of_one(self, index: Variable, y: Variable) -> Variable:
        """The graph of the log density of observation `index`, if it had the value `y` and the others kept theirs.

        Where the graph allows it, only that observation's row of the data (its entry on the first axis) is computed.
        """
        data = self.data.astype(y.dtype)
        log_density = simplified(self._log_density)
        if self.batch_ndim == 0:
            return clone_replace(log_density, {self._value: y.reshape(data.shape)})
        table = data.reshape(len(data), -1, y.type.shape[0])  # (rows, observations in a row, coordinates)
        per_row = table.shape[1]
        row = index // per_row
        place_in_row = index % per_row
        is_chosen = pt.eq(np.arange(per_row)[:, None], place_in_row)
        new_row = pt.where(is_chosen, y, pt.constant(table)[row]).reshape((1, *data.shape[1:]))
        row_log_density = Slicer(row[None], len(data), known={self._value: new_row}).take(log_density)
        # A part of the graph that cannot be cut down to one row still reads all the data, so it gets the new row too.
        changed_data = pt.constant(data)[row[None]].set(new_row)
        return clone_replace(row_log_density, {self._value: changed_data}).ravel()[place_in_row]
