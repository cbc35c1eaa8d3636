"""The compiled recursions as a PyTensor Op."""

from collections.abc import Sequence
from importlib import import_module

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from pymc_scores.backend.graphs import batch_shape, register_batching

# The core dimensions of the inputs; how many of them have a gradient; and the input that each prediction is like.
_LAYOUTS = {
    "mixture": ((2, 1, 1, 1, 1, 1, 2), 2, (0,)),
    "switchpoint": ((2, 1, 1, 1, 1), 2, (0,)),
    "markov": ((2, 1, 2, 1, 1), 3, (0,)),
    "kalman": ((1, 2, 1, 3, 2, 3, 1, 1), 6, (0, 0)),
}


class Filter(Op):
    """Its outputs are a log likelihood, the gradients of that, and the predictions. See `recursions`."""

    __props__ = ("recursion",)

    def __init__(self, recursion: str) -> None:
        self.recursion = recursion
        self.cores, self.n_gradients, self.predictions = _LAYOUTS[recursion]

    def make_node(self, *arguments: Variable) -> Apply:
        inputs = [pt.as_tensor(v) for v in arguments]
        split = [(v.type.shape[: v.ndim - n], v.type.shape[v.ndim - n :]) for v, n in zip(inputs, self.cores)]
        batch = batch_shape(shape for shape, _ in split)
        cores = [(), *(split[i][1] for i in (*range(self.n_gradients), *self.predictions))]
        return Apply(self, inputs, [pt.tensor(dtype="float64", shape=batch + core) for core in cores])

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: list) -> None:
        function = getattr(import_module("pymc_scores.marginalise.recursions"), self.recursion)
        for cell, result in zip(storage, function(*inputs)):
            cell[0] = np.asarray(result)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[i < self.n_gradients] + [False] * (len(node.outputs) - 1) for i in range(len(node.inputs))]

    def pullback(self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Sequence[Variable]) -> list:
        gradients = [cotangents[0] * gradient for gradient in outputs[1 : 1 + self.n_gradients]]
        return gradients + [DisconnectedType()() for _ in inputs[self.n_gradients :]]

    def total(self, floats: list[Variable], weights: Variable, *integers: Variable) -> Variable:
        return self(*floats, weights, *integers)[0]

    def predict(self, floats: list[Variable], *integers: Variable) -> list[Variable]:
        return self(*floats, pt.zeros(integers[0].shape[0]), *integers)[1 + self.n_gradients :]


register_batching(Filter, lambda op, node, *inputs: op.make_node(*inputs))
