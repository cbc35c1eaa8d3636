"""PyTensor Ops for the likelihood of a mixed model of counts, with each group's Normal effect integrated out.

The integrals are computed by Numba in `glmm_integrals.py`. The Ops let a graph call them for a whole batch of
*particles*, each of which is one value of the model's other parameters.

Every Op begins with the same six inputs, which have an entry for each row of the data:

- `offsets` and `slopes` give the row's linear predictor η = offset + slope·z, for its group's standard Normal effect z.
- `sizes` are the trials of a binomial, or the α of a negative binomial. A Poisson count makes no use of them.
- `counts` are the observed values, and `groups` number the rows' groups from 0.
- `arrivals` are the steps at which the rows are predicted. Within a group, a row is *earlier* than another if it has a
  smaller step, or the same step and a smaller index.

The first three depend on the particle, and may have batch axes in front.

Here "log p" leaves out the term of a row's log density that is free of η, such as −log y! for a Poisson count y. The
caller, in `glmm.py`, adds it.
"""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from math import prod
from types import ModuleType

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from pymc_scores.backend.elementwise import Kernel
from pymc_scores.backend.graphs import batch_shape, register_batching
from pymc_scores.backend.kernels import WithExtraOutputs, kernel

N_PARAMETERS = 3  # This many inputs depend on the particle: the offsets, slopes and sizes.


class GroupIntegrals(Op):
    """The base class of the Ops. `family` is "POISSON", "BINOMIAL" or "NEGATIVE_BINOMIAL"."""

    __props__ = ("family",)

    def __init__(self, family: str) -> None:
        self.family = family

    def make_node(self, *arguments: Variable) -> Apply:
        inputs = [pt.as_tensor(v) for v in arguments]
        batch = batch_shape(v.type.shape[:-1] for v in inputs)
        outputs = [pt.tensor(dtype="float64", shape=batch + core) for core in self.core_shapes(inputs)]
        return Apply(self, inputs, outputs)

    def core_shapes(self, inputs: list[Variable]) -> list[tuple[int | None, ...]]:
        """The shape of each output for one particle."""
        raise NotImplementedError

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Which inputs have a gradient: none, unless a subclass says otherwise."""
        return [[False] * len(node.outputs) for _ in node.inputs]


class WeightedTotal(GroupIntegrals):
    """Σ weight × log p(row | the earlier rows of its group). The last input has a weight for every row.

    Three more outputs are its derivatives in the offsets, slopes and sizes, which come from the same nodes.
    """

    def core_shapes(self, inputs: list[Variable]) -> list[tuple[int | None, ...]]:
        return [(), *(v.type.shape[-1:] for v in inputs[:N_PARAMETERS])]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: list) -> None:
        for cell, result in zip(storage, _total_and_gradients(self.family, *inputs)):
            cell[0] = result

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Only the total has a gradient, and only in the offsets, slopes and sizes."""
        return [[i < N_PARAMETERS, *[False] * N_PARAMETERS] for i in range(len(node.inputs))]

    def pullback(self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Sequence[Variable]) -> list:
        gradients = [cotangents[0] * gradient for gradient in outputs[1:]]
        return gradients + [DisconnectedType()() for _ in inputs[N_PARAMETERS:]]


@kernel.register(WeightedTotal)
def _kernel_of_total(op: WeightedTotal, node: Apply) -> Kernel:
    """The function by which the NumPy backend runs the Op. It skips the derivatives where nothing reads them."""
    return WithExtraOutputs(partial(_total_and_gradients, op.family), first_only=partial(_total, op.family))


def _total(family: str, *inputs: np.ndarray) -> np.ndarray:
    parameters, batch = _stacked(inputs[:N_PARAMETERS])
    no_gradients = np.empty((0, 0, 0))
    return _weighted_total(family, parameters, inputs[N_PARAMETERS:], no_gradients).reshape(batch)


def _total_and_gradients(family: str, *inputs: np.ndarray) -> list[np.ndarray]:
    parameters, batch = _stacked(inputs[:N_PARAMETERS])
    gradients = np.zeros(parameters.shape)
    totals = _weighted_total(family, parameters, inputs[N_PARAMETERS:], gradients)
    return [totals.reshape(batch), *gradients.reshape(N_PARAMETERS, *batch, -1)]


class LogPredictives(GroupIntegrals):
    """log p(value | the earlier rows of its group). The last two inputs are some row indices, and a value for each.

    The values may have batch axes in front. The earlier rows keep their observed counts.
    """

    def core_shapes(self, inputs: list[Variable]) -> list[tuple[int | None, ...]]:
        return [inputs[-1].type.shape[-1:]]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: list) -> None:
        parameters, particle_shape = _stacked(inputs[:N_PARAMETERS])
        counts, groups, arrivals, rows, values = inputs[N_PARAMETERS:]
        ranked, bounds = _ranked(groups, arrivals)
        # A row is conditioned on ranked[first:own], from the first row of its group up to its own place.
        first = bounds[groups[rows]]
        own = np.argsort(ranked)[rows]
        histories = np.column_stack([first, own])

        # The particles and the sets of values have batch axes of their own, which are broadcast against each other.
        # So both are numbered, and each entry of the broadcast batch gets a pair: its particle and its set of values.
        value_shape = values.shape[:-1]
        particle_numbers = np.arange(prod(particle_shape)).reshape(particle_shape)
        set_numbers = np.arange(prod(value_shape)).reshape(value_shape)
        pairs = np.stack(np.broadcast_arrays(particle_numbers, set_numbers), axis=-1)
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
    """The module of compiled integrals. It is imported on first use, since Numba takes a while to import."""
    return import_module("pymc_scores.marginalise.glmm_integrals")


def _weighted_total(
    family: str, parameters: np.ndarray, others: Sequence[np.ndarray], gradients: np.ndarray
) -> np.ndarray:
    """The weighted total for each particle. Unless `gradients` is empty, the derivatives are added to it in place."""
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
    """The row indices sorted by group and then by arrival, and bounds: group g is ``ranked[bounds[g]:bounds[g+1]]``."""
    ranked = np.lexsort((arrivals, groups))
    bounds = np.append(0, np.cumsum(np.bincount(groups)))
    return ranked, bounds


def _floats(array: np.ndarray) -> np.ndarray:
    """A fresh copy, since Numba would compile anew for an array that is read-only or not contiguous."""
    return np.array(array, dtype=float, order="C")


# The Ops handle batch axes themselves, so PyTensor can vectorise one by applying it to the batched inputs.
register_batching(GroupIntegrals, lambda op, node, *inputs: op.make_node(*inputs))
