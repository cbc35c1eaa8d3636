"""A log density's graph as the functions that the checks ask for."""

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
    """Implements `checks.base.Density`. A point gives a value to each of the `parameters`."""

    def __init__(
        self, name: str, log_density: Variable, value: Variable, data: np.ndarray, parameters: list[Variable]
    ) -> None:
        self.name = name
        self.data = data
        self.batch_ndim = log_density.ndim
        self._value = pt.tensor(dtype=value.dtype, shape=data.shape)
        self._parameters = [p.type() for p in parameters]
        stand_ins = dict(zip([value, *parameters], [self._value, *self._parameters]))
        self._log_density = frozen([clone_replace(log_density, stand_ins)])[0]
        self._by_order: dict[int, ArrayFunction] = {}

    @cached_property
    def may_be_rough(self) -> bool:
        return may_be_rough(self._log_density, self._value)

    @cached_property
    def _whole(self) -> ArrayFunction:
        return compile_function([self._value, *self._parameters], [self._log_density])

    def whole(self, point: Point, data: np.ndarray) -> np.ndarray:
        return self._whole(data.astype(self._value.dtype), *point)[0]

    def observation(
        self, point: Point, index: int, values: np.ndarray, order: int = 0, coordinate: int = 0
    ) -> list[np.ndarray]:
        if order not in self._by_order:
            self._by_order[order] = self._compiled(order)
        arguments = np.int64(index), np.int64(coordinate), values.astype(self._value.dtype)
        log_q, *slopes = self._by_order[order](*arguments, *point)
        return [np.broadcast_to(log_q, len(values)), *(np.broadcast_to(slope, values.shape) for slope in slopes)]

    def _compiled(self, order: int) -> ArrayFunction:
        size = int(np.prod(self.data.shape[self.batch_ndim :]))
        dtype = self._value.dtype
        index = pt.lscalar()
        coordinate = pt.lscalar()
        y = pt.tensor(dtype=dtype, shape=(size,))
        outputs = [simplified(self._of_one(index, y))]
        if order > 0:
            outputs.append(pt.grad(outputs[0], y, disconnected_inputs="ignore"))
        if order > 1:
            outputs.append(pt.grad(outputs[1][coordinate], y, disconnected_inputs="ignore"))
        batch = pt.tensor(dtype=dtype, shape=(None, size))
        return compile_function([index, coordinate, batch, *self._parameters], vectorised(outputs, {y: batch}))

    def _of_one(self, index: Variable, y: Variable) -> Variable:
        """The log density of observation `index` at `y`, at the cost of one row."""
        data = self.data.astype(y.dtype)
        log_density = simplified(self._log_density)
        if self.batch_ndim == 0:
            return clone_replace(log_density, {self._value: y.reshape(data.shape)})
        table = data.reshape(len(data), -1, y.type.shape[0])
        row = index // table.shape[1]
        within = index % table.shape[1]
        values = pt.where(pt.eq(np.arange(table.shape[1])[:, None], within), y, pt.constant(table)[row])
        values = values.reshape((1, *data.shape[1:]))
        sliced = Slicer(row[None], len(data), {self._value: values}).take(log_density)
        # Where slicing stops short of the value, the row is put back among the data.
        return clone_replace(sliced, {self._value: pt.constant(data)[row[None]].set(values)}).ravel()[within]
