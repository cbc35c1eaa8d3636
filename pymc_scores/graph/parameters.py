"""A model's parameters as one unconstrained vector, and functions of it with exact derivatives."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import pytensor.scalar as ps
import pytensor.tensor as pt
import xarray as xr
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.transforms import CircularTransform, LogTransform, Transform
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_scores.backend.compiled import compile_function, evaluate
from pymc_scores.backend.graphs import frozen
from pymc_scores.checks.base import NO_DERIVATIVE
from pymc_scores.errors import ScoreError
from pymc_scores.graph.distributions import as_tensors
from pymc_scores.graph.operations import operation
from pymc_scores.graph.probing import stabilised

MAX_PARAMETERS = 2000  # the Hessian is dense, and each of its columns costs a pass over the data


class Parameters:
    """The free variables of a model, laid end to end in the vector `theta`."""

    def __init__(self, model: BaseModel) -> None:
        self.model = model
        self.variables = list(model.free_RVs)
        self.reported = [model[getattr(rv.tag, "reported_as", rv.name)] for rv in self.variables]
        starts = make_initial_point_expression(
            free_rvs=self.variables,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies={rv: None if isinstance(v, str) else v for rv, v in model.rvs_to_initial_values.items()},
            return_transformed=True,
        )
        starts = evaluate(as_tensors(starts))
        self.sizes = [np.size(start) for start in starts]
        if sum(self.sizes) > MAX_PARAMETERS:
            largest = self.variables[int(np.argmax(self.sizes))].name
            raise ScoreError(
                f"The model has {sum(self.sizes):,} parameters, most of them in '{largest}', and the limit "
                f"is {MAX_PARAMETERS:,}. Use fewer; latent variables must be integrated out."
            )
        self.start = np.array([value for start in starts for value in np.ravel(start)], float)
        self.theta = pt.dvector("theta", shape=(self.start.size,))
        self._pieces = {}
        for rv, start, end in zip(self.variables, starts, np.cumsum(self.sizes)):
            value = model.rvs_to_values[rv]
            piece = self.theta[end - np.size(start) : end].reshape(np.shape(start)).astype(value.dtype)
            self._pieces[value] = value.type.filter_variable(piece)
        owners = [rv for rv, size in zip(self.variables, self.sizes) for _ in range(size)]
        self.transformed, self.logged, self.circular = (
            np.array([isinstance(model.rvs_to_transforms[rv], kind) for rv in owners], bool)
            for kind in (Transform, LogTransform, CircularTransform)
        )

    def in_theta(self, graphs: Sequence[Variable]) -> list[TensorVariable]:
        """Rewrite graphs of the model's variables as graphs of `theta`."""
        tensors = as_tensors(clone_replace(self.model.replace_rvs_by_values(graphs), self._pieces))
        return _in_double(tensors) if any(value.dtype == "float32" for value in self._pieces) else tensors

    def unconstrained(self) -> TensorVariable:
        """`theta` as a graph of the model's variables."""
        transforms = self.model.rvs_to_transforms
        values = [
            rv if transforms[rv] is None else transforms[rv].forward(rv, *rv.owner.inputs) for rv in self.variables
        ]
        flat = pt.concatenate([pt.as_tensor(v, allow_xtensor_conversion=True).ravel() for v in values])
        return self.theta.type.filter_variable(flat.astype("float64"))

    @cached_property
    def own_scale(self) -> "SmoothFunction":
        """From `theta` to the values of each variable in `reported`."""
        return SmoothFunction(self.theta, self.in_theta(self.reported))

    def values(self, theta: np.ndarray) -> dict[Variable, np.ndarray]:
        """The value of each free variable."""
        return dict(zip(self.variables, evaluate(self.in_theta(self.variables), {self.theta: theta})))

    def names(self, involved: np.ndarray) -> str:
        """The variables that own the marked entries of `theta`, as text."""
        owners = np.repeat([rv.name for rv in self.reported], self.sizes)
        return ", ".join(f"'{name}'" for name in dict.fromkeys(owners[involved].tolist()))

    def labelled(self, arrays: Sequence[np.ndarray]) -> xr.Dataset:
        """One array for each variable, under the model's dims and coords."""
        variables = {}
        coords = {}
        for rv, array in zip(self.reported, arrays):
            named = self.model.named_vars_to_dims.get(rv.name, [None] * np.ndim(array))
            dims = [
                f"{rv.name}_dim_{axis}" if dim is None or dim in named[:axis] else dim for axis, dim in enumerate(named)
            ]
            variables[rv.name] = (dims, np.array(array))
            for dim, original, length in zip(dims, named, np.shape(array)):
                labels = self.model.coords.get(original)
                coords[dim] = np.arange(length) if labels is None else pd.Index(list(labels), tupleize_cols=False)
        return xr.Dataset(variables, {dim: (dim, labels) for dim, labels in coords.items()})


class SmoothFunction:
    """Arrays that depend on a vector, with the derivatives of their sum and of each entry."""

    def __init__(self, theta: TensorVariable, arrays: Sequence[TensorVariable]) -> None:
        self.theta = theta
        self.arrays = stabilised(frozen(arrays), theta)
        self.values = compile_function([theta], self.arrays, stable=True)
        self._total = pt.add(*(array.sum() for array in self.arrays), 0.0)

    @cached_property
    def _gradient_graph(self) -> TensorVariable:
        try:
            return pt.grad(self._total, self.theta, disconnected_inputs="ignore")
        except NO_DERIVATIVE as error:
            raise ScoreError(
                f"PyTensor cannot differentiate the score in the parameters: {error}. Fix the parameter that "
                "enters that operation, or use a local rule, which drops the normalising constant."
            ) from error

    @cached_property
    def total_and_gradient(self) -> Callable[[np.ndarray], list[np.ndarray]]:
        return compile_function([self.theta], [self._total, self._gradient_graph], stable=True)

    @cached_property
    def gradient_of_some(self) -> Callable[..., list[np.ndarray]]:
        """The gradient of the sum of some entries. After `theta`, it takes a mask of them for each array."""
        masks = [pt.TensorType("bool", array.type.shape)() for array in self.arrays]
        total = pt.add(*(pt.where(mask, array, 0).sum() for mask, array in zip(masks, self.arrays)), 0.0)
        gradient = pt.grad(total, self.theta, disconnected_inputs="ignore")
        return compile_function([self.theta, *masks], [gradient], stable=True)

    def hessian(self, theta: np.ndarray) -> np.ndarray:
        columns = np.array([self.hessian_times(theta, direction)[0] for direction in np.eye(theta.size)])
        return (columns + columns.T) / 2

    @cached_property
    def slopes(self) -> Callable[[np.ndarray, np.ndarray], list[np.ndarray]]:
        """The derivative of every entry of every array along a direction."""

        def by_two_reverse_passes(direction: TensorVariable) -> list[TensorVariable]:
            weights = [pt.ones_like(array) for array in self.arrays]
            total = pt.add(*((w * array).sum() for w, array in zip(weights, self.arrays)), 0.0)
            gradient = pt.grad(total, self.theta, disconnected_inputs="ignore")
            return pt.grad(gradient @ direction, weights, disconnected_inputs="ignore")

        return self._directional(by_two_reverse_passes, self.values)

    @cached_property
    def hessian_times(self) -> Callable[[np.ndarray, np.ndarray], list[np.ndarray]]:
        gradient = self._gradient_graph
        return self._directional(
            lambda direction: [pt.grad(gradient @ direction, self.theta, disconnected_inputs="ignore")],
            lambda theta: self.total_and_gradient(theta)[1:],
        )

    def _directional(self, exact: Callable[[TensorVariable], list], function: Callable) -> Callable:
        direction = self.theta.type()
        try:
            return compile_function([self.theta, direction], exact(direction), stable=True)
        except NO_DERIVATIVE:
            pass  # a few special functions, such as the incomplete gamma, have only a first derivative

        def central_difference(theta: np.ndarray, direction: np.ndarray) -> list[np.ndarray]:
            step = 1e-5 * max(np.abs(theta @ direction), 1e-2)
            pairs = zip(function(theta + step * direction), function(theta - step * direction))
            return [(above - below) / (2 * step) for above, below in pairs]

        return central_difference


def _in_double(graphs: list[TensorVariable]) -> list[TensorVariable]:
    """Undo floatX="float32", under which rounding hides the last steps to a minimum."""
    new: dict[Variable, Variable] = {}
    for node in toposort(graphs):
        op = node.op
        inputs = [new.get(v, v) for v in node.inputs]
        if isinstance(operation(node), ps.Cast) and node.outputs[0].dtype == "float32":
            outputs = [pt.cast(inputs[0], "float64")]
        elif isinstance(op, Sum) and inputs[0].dtype == "float64":
            outputs = [inputs[0].sum(op.axis)]
        elif isinstance(op, Elemwise | DimShuffle | Dot | Subtensor | AdvancedSubtensor | CheckAndRaise):
            outputs = op.make_node(*inputs).outputs
        else:
            inputs = [v if v.type == old.type else v.astype(old.dtype) for v, old in zip(inputs, node.inputs)]
            outputs = node.clone_with_new_inputs(inputs).outputs
        new.update(zip(node.outputs, outputs))
    return [new.get(graph, graph) for graph in graphs]
