"""Make the Numba filters of `recursions.py` usable in a PyTensor graph, with gradients and batching.

A filter, such as Kalman's, goes through the rows of the data and predicts each one from the rows before it, with a
latent state integrated out. All the filters take their arguments in the same order: the float arrays that describe the
model, a weight for each row, and then integer arrays, such as the time of each row. All return, in this order:

- the total Σ weight[t] · log p(row t | earlier rows);
- the gradient of that total in each of the float arrays;
- the predictions for each row, which are meant to be read from a call whose weights are all zero.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from pymc_scores.backend.graphs import batch_shape, register_batching


class _Layout(NamedTuple):
    """The shapes of one filter's inputs and outputs."""

    core_ndims: tuple[int, ...]  # The number of axes of each input. Any further leading axes make a batch.
    n_gradients: int  # The number of float arrays, which come first and have a gradient each.
    predictions_like: tuple[int, ...]  # For each array of predictions, the input whose shape it has.


_LAYOUTS = {
    "mixture": _Layout(core_ndims=(2, 1, 1, 1, 1, 1, 2), n_gradients=2, predictions_like=(0,)),
    "switchpoint": _Layout(core_ndims=(2, 1, 1, 1, 1), n_gradients=2, predictions_like=(0,)),
    "markov": _Layout(core_ndims=(2, 1, 2, 1, 1), n_gradients=3, predictions_like=(0,)),
    "kalman": _Layout(core_ndims=(1, 2, 1, 3, 2, 3, 1, 1), n_gradients=6, predictions_like=(0, 0)),
}


class Filter(Op):
    """The PyTensor Op that calls the filter named `recursion`. Build graphs with `total` and `predict`."""

    __props__ = ("recursion",)

    def __init__(self, recursion: str) -> None:
        self.recursion = recursion
        self.core_ndims, self.n_gradients, self.predictions_like = _LAYOUTS[recursion]

    def make_node(self, *arguments: Variable) -> Apply:
        inputs = [pt.as_tensor(v) for v in arguments]
        batch = batch_shape(v.type.shape[: v.ndim - n] for v, n in zip(inputs, self.core_ndims))
        core_shapes = [v.type.shape[v.ndim - n :] for v, n in zip(inputs, self.core_ndims)]
        gradient_shapes = core_shapes[: self.n_gradients]
        prediction_shapes = [core_shapes[i] for i in self.predictions_like]
        output_shapes = [(), *gradient_shapes, *prediction_shapes]
        return Apply(self, inputs, [pt.tensor(dtype="float64", shape=batch + shape) for shape in output_shapes])

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: list) -> None:
        # Numba is slow to import, so the filters are loaded only when one is run.
        function = getattr(import_module("pymc_scores.marginalise.recursions"), self.recursion)
        for cell, result in zip(storage, function(*inputs)):
            cell[0] = np.asarray(result)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Tell PyTensor that only the total can be differentiated, and only in the float arrays."""
        other_outputs = [False] * (len(node.outputs) - 1)
        return [[i < self.n_gradients, *other_outputs] for i in range(len(node.inputs))]

    def pullback(self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Sequence[Variable]) -> list:
        """The chain rule, with the gradients that the filter computes beside its total."""
        gradients = [cotangents[0] * gradient for gradient in outputs[1 : 1 + self.n_gradients]]
        return gradients + [DisconnectedType()() for _ in inputs[self.n_gradients :]]

    def total(self, floats: list[Variable], weights: Variable, *integers: Variable) -> Variable:
        """The graph of Σ weights[t] · log p(row t | earlier rows)."""
        return self(*floats, weights, *integers)[0]

    def predict(self, floats: list[Variable], *integers: Variable) -> list[Variable]:
        """The graphs of the predictions for each row: a mean and a variance, or the log probability of each class.

        A class is a discrete state, or a set of states that give the row the same density. The first of the `integers`
        has an entry for each row.
        """
        zero_weights = pt.zeros(integers[0].shape[0])
        return self(*floats, zero_weights, *integers)[1 + self.n_gradients :]


# The filters broadcast over leading axes, so the same Op serves for a batch.
register_batching(Filter, lambda op, node, *inputs: op.make_node(*inputs))
