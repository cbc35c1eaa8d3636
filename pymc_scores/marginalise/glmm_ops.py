"""PyTensor Ops for the likelihood of a mixed model of counts, with each group's Normal effects integrated out.

The integrals are computed by Numba, in `glmm_integrals.py` for one effect and in `pair_integrals.py` for two. The Ops
let a graph call them for a whole batch of *particles*, each of which is one value of the model's other parameters.

The Ops for one effect begin with the same six inputs, which have an entry for each row of the data:

- `offsets` and `slopes` give the row's linear predictor η = offset + slope·z, for its group's standard Normal effect z.
- `sizes` are the trials of a binomial, or the α of a negative binomial. A Poisson count makes no use of them.
- `counts` are the observed values, and `groups` number the rows' groups from 0.
- `arrivals` are the steps at which the rows are predicted. Within a group, a row is *earlier* than another if it has a
  smaller step, or the same step and a smaller index.

The first three depend on the particle, and may have batch axes in front.

Here "log p" leaves out the term of a row's log density that is free of η, such as −log y! for a Poisson count y. The
caller adds it.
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

from pymc_scores.backend.elementwise import Kernel
from pymc_scores.backend.graphs import batch_shape, register_batching
from pymc_scores.backend.kernels import WithExtraOutputs, kernel


class GroupIntegrals(Op):
    """The base class of the Ops. `family` is "POISSON", "BINOMIAL" or "NEGATIVE_BINOMIAL"."""

    __props__ = ("family",)
    n_parameters = 3  # This many of the first inputs depend on the particle.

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


class Total(GroupIntegrals):
    """The base class of the Ops that give one number for each particle.

    Their other outputs are its derivatives in each input that depends on the particle. One Op gives them all, since
    they come from the same nodes of quadrature.
    """

    def totals(self, parameters: np.ndarray, others: Sequence[np.ndarray], gradients: np.ndarray) -> np.ndarray:
        """The total for each particle. Unless `gradients` is empty, the derivatives are added to it in place.

        `parameters` stacks the inputs that depend on the particle, as `_stacked` does, and `others` are the rest.
        """
        raise NotImplementedError

    def value(self, *inputs: np.ndarray) -> np.ndarray:
        parameters, batch = _stacked(inputs[: self.n_parameters])
        no_gradients = np.empty((0, 0, 0))
        return self.totals(parameters, inputs[self.n_parameters :], no_gradients).reshape(batch)

    def value_and_gradients(self, *inputs: np.ndarray) -> list[np.ndarray]:
        parameters, batch = _stacked(inputs[: self.n_parameters])
        gradients = np.zeros(parameters.shape)
        totals = self.totals(parameters, inputs[self.n_parameters :], gradients)
        return [totals.reshape(batch), *gradients.reshape(self.n_parameters, *batch, -1)]

    def core_shapes(self, inputs: list[Variable]) -> list[tuple[int | None, ...]]:
        return [(), *(v.type.shape[-1:] for v in inputs[: self.n_parameters])]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: list) -> None:
        for cell, result in zip(storage, self.value_and_gradients(*inputs)):
            cell[0] = result

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Only the first output has a gradient, and only in the inputs that depend on the particle."""
        return [[i < self.n_parameters, *[False] * self.n_parameters] for i in range(len(node.inputs))]

    def pullback(self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Sequence[Variable]) -> list:
        """The gradients for one particle. A graph must be differentiated before it is given batch axes."""
        gradients = [cotangents[0] * gradient for gradient in outputs[1:]]
        return gradients + [DisconnectedType()() for _ in inputs[self.n_parameters :]]


@kernel.register(Total)
def _kernel_of_total(op: Total, node: Apply) -> Kernel:
    """The function by which the NumPy backend runs the Op. It skips the derivatives where nothing reads them."""
    return WithExtraOutputs(op.value_and_gradients, first_only=op.value)


class WeightedTotal(Total):
    """Σ weight × log p(row | the earlier rows of its group). The last input has a weight for every row."""

    def totals(self, parameters: np.ndarray, others: Sequence[np.ndarray], gradients: np.ndarray) -> np.ndarray:
        counts, groups, arrivals, weights = others
        code = getattr(_kernels(), self.family)
        ranked, bounds = _ranked(groups, arrivals)
        return _kernels().weighted_total(code, parameters, _floats(counts), _floats(weights), ranked, bounds, gradients)


class PairsTotal(Total):
    """log p(all the rows), where each group has two effects, so that η = offset + slope₁·z₁ + slope₂·z₂.

    The inputs are the offsets, the two slopes, the sizes, the counts, the groups, and two rules of quadrature: the
    usual one, and one for groups with a narrow posterior. A rule is a flat array that lists, for each node in turn,
    its two coordinates and its weight.
    """

    n_parameters = 4

    def totals(self, parameters: np.ndarray, others: Sequence[np.ndarray], gradients: np.ndarray) -> np.ndarray:
        counts, groups, *flat_rules = others
        rules = [_floats(rule).reshape(-1, 3) for rule in flat_rules]
        code = getattr(_kernels(), self.family)
        ranked, bounds = _ranked(groups, arrivals=np.zeros(len(groups)))
        pairs_total = import_module("pymc_scores.marginalise.pair_integrals").pairs_total
        return pairs_total(code, parameters, _floats(counts), ranked, bounds, *rules, gradients)


class LogPredictives(GroupIntegrals):
    """log p(value | the earlier rows of its group). The last two inputs are some row indices, and a value for each.

    The values may have batch axes in front. The earlier rows keep their observed counts.
    """

    def core_shapes(self, inputs: list[Variable]) -> list[tuple[int | None, ...]]:
        return [inputs[-1].type.shape[-1:]]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: list) -> None:
        parameters, particle_shape = _stacked(inputs[: self.n_parameters])
        counts, groups, arrivals, rows, values = inputs[self.n_parameters :]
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


def _stacked(parameters: Sequence[np.ndarray]) -> tuple[np.ndarray, tuple[int, ...]]:
    """The parameters as one array of shape (inputs, particles, rows), and the batch shape that the particles had."""
    *batch, n_rows = np.broadcast_shapes(*(part.shape for part in parameters))
    stacked = np.empty((len(parameters), *batch, n_rows))
    for place, part in zip(stacked, parameters):
        place[...] = part
    return stacked.reshape(len(parameters), -1, n_rows), tuple(batch)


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
