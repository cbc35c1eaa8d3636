"""The integrals of `glmm_integrals.py` as PyTensor Ops, which take any batch of particles.

The inputs of each Op are vectors, with any batch axes in front. They begin with the offset, slope and size of every row
of the data, go on with its count, group and step of arrival, and end with what the Op is asked about.
"""

from collections.abc import Sequence
from importlib import import_module
from math import prod
from types import ModuleType

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from pymc_scores.backend.graphs import batch_shape, register_batching

N_PARAMETERS = 3  # the offsets, slopes and sizes


class GroupIntegrals(Op):
    """What the Ops share. `family` names one of the constants of `glmm_integrals`, such as "POISSON"."""

    __props__ = ("family",)

    def __init__(self, family: str) -> None:
        self.family = family

    def make_node(self, *arguments: Variable) -> Apply:
        inputs = [pt.as_tensor(v) for v in arguments]
        batch = batch_shape(v.type.shape[:-1] for v in inputs)
        return Apply(
            self, inputs, [pt.tensor(dtype="float64", shape=batch + core) for core in self.core_shapes(inputs)]
        )

    def core_shapes(self, inputs: list[Variable]) -> list[tuple[int | None, ...]]:
        """The shape of each output for one particle."""
        raise NotImplementedError

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False] * len(node.outputs) for _ in node.inputs]


class WeightedTotal(GroupIntegrals):
    """Σ weight × log p(row | the earlier rows of its group). The last input has a weight for every row."""

    def core_shapes(self, inputs: list[Variable]) -> list[tuple[int | None, ...]]:
        return [()]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: list) -> None:
        parameters, batch = _stacked(inputs[:N_PARAMETERS])
        totals = _weighted_total(self.family, parameters, inputs[N_PARAMETERS:], gradients=np.empty((0, 0, 0)))
        storage[0][0] = totals.reshape(batch)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[i < N_PARAMETERS] for i in range(len(node.inputs))]

    def pullback(self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Sequence[Variable]) -> list:
        gradients = [cotangents[0] * gradient for gradient in TotalGradients(self.family)(*inputs)]
        return gradients + [DisconnectedType()() for _ in inputs[N_PARAMETERS:]]


class TotalGradients(GroupIntegrals):
    """The derivatives of `WeightedTotal` in the offsets, slopes and sizes."""

    def core_shapes(self, inputs: list[Variable]) -> list[tuple[int | None, ...]]:
        return [v.type.shape[-1:] for v in inputs[:N_PARAMETERS]]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: list) -> None:
        parameters, batch = _stacked(inputs[:N_PARAMETERS])
        gradients = np.zeros(parameters.shape)
        _weighted_total(self.family, parameters, inputs[N_PARAMETERS:], gradients)
        for cell, gradient in zip(storage, gradients):
            cell[0] = gradient.reshape(*batch, -1)


class LogPredictives(GroupIntegrals):
    """log p(value | the earlier rows of its group). The last two inputs are some rows, and a value for each."""

    def core_shapes(self, inputs: list[Variable]) -> list[tuple[int | None, ...]]:
        return [inputs[-1].type.shape[-1:]]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: list) -> None:
        parameters, particle_shape = _stacked(inputs[:N_PARAMETERS])
        counts, groups, arrivals, rows, values = inputs[N_PARAMETERS:]
        ranked, bounds = _ranked(groups, arrivals)
        histories = np.column_stack([bounds[groups[rows]], np.argsort(ranked)[rows]])

        # The particles and the sets of values have batch axes of their own, which are broadcast against each other.
        shapes = (particle_shape, values.shape[:-1])
        pairs = np.stack(np.broadcast_arrays(*(np.arange(prod(shape)).reshape(shape) for shape in shapes)), axis=-1)
        results = _kernels().log_predictives(
            getattr(_kernels(), self.family),
            parameters,
            _floats(counts),
            _floats(values).reshape(-1, len(rows)),
            pairs.reshape(-1, 2),
            ranked,
            histories,
        )
        storage[0][0] = results.reshape(*pairs.shape[:-1], len(rows))


def _kernels() -> ModuleType:
    return import_module("pymc_scores.marginalise.glmm_integrals")


def _weighted_total(
    family: str, parameters: np.ndarray, others: Sequence[np.ndarray], gradients: np.ndarray
) -> np.ndarray:
    counts, groups, arrivals, weights = others
    code = getattr(_kernels(), family)
    ranked, bounds = _ranked(groups, arrivals)
    return _kernels().weighted_total(code, parameters, _floats(counts), _floats(weights), ranked, bounds, gradients)


def _stacked(parameters: Sequence[np.ndarray]) -> tuple[np.ndarray, tuple[int, ...]]:
    """The parameters as one array of shape (3, particles, rows), and the batch shape that the particles had."""
    *batch, n_rows = np.broadcast_shapes(*(part.shape for part in parameters))
    stacked = np.empty((N_PARAMETERS, *batch, n_rows))
    for place, part in zip(stacked, parameters):
        place[...] = part
    return stacked.reshape(N_PARAMETERS, -1, n_rows), tuple(batch)


def _ranked(groups: np.ndarray, arrivals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows sorted by group and then by arrival, and the place among them at which each group begins."""
    return np.lexsort((arrivals, groups)), np.append(0, np.cumsum(np.bincount(groups)))


def _floats(array: np.ndarray) -> np.ndarray:
    """A fresh copy, since Numba would compile anew for an array that is read-only or not contiguous."""
    return np.array(array, dtype=float, order="C")


register_batching(GroupIntegrals, lambda op, node, *inputs: op.make_node(*inputs))
