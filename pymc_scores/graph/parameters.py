"""Write a PyMC model's score as a smooth function of one parameter vector, for estimation by minimising it.

An optimiser and a sandwich covariance both work on a flat, unconstrained vector, called `theta`. For a model with the
free variables beta and sigma it is (beta[0], beta[1], ..., log sigma). `Parameters` translates between the model's
variables and `theta`. `SmoothFunction` compiles graphs of `theta`, such as the score of each observation, with their
first and second derivatives.
"""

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
RELATIVE_STEP = 1e-5  # the step of a central difference, as a share of the size of `theta` along the direction
LEAST_SIZE = 1e-2  # that size is taken to be at least this, so that the step does not vanish at zero


class Parameters:
    """The free variables of a model, laid end to end on their unconstrained scales in the symbolic vector `theta`.

    Attributes
    ----------
    variables, sizes
        The free variables, and how many entries of `theta` each has.
    reported
        For each free variable, the variable to show to the user. That is the same one, unless a tag names another,
        as it does for the centred intercept of a Bambi model.
    start
        The initial value of `theta`.
    transformed, logged, circular
        For each entry of `theta`, whether its variable has any transform, the log transform, or that of an angle.
    """

    def __init__(self, model: BaseModel) -> None:
        self.model = model
        self.variables = list(model.free_RVs)
        self.reported = [model[getattr(rv.tag, "reported_as", rv.name)] for rv in self.variables]
        starts = _initial_values(model)
        self.sizes = [np.size(start) for start in starts]
        if sum(self.sizes) > MAX_PARAMETERS:
            largest = self.variables[int(np.argmax(self.sizes))].name
            raise ScoreError(
                f"The model has {sum(self.sizes):,} parameters, most of them in '{largest}', and the limit "
                f"is {MAX_PARAMETERS:,}. Use fewer; latent variables must be integrated out."
            )
        self.start = np.array([value for start in starts for value in np.ravel(start)], float)
        self.theta = pt.dvector("theta", shape=(self.start.size,))
        self._pieces = {}  # each of PyMC's value variables, as a graph of `theta`
        for rv, start, end in zip(self.variables, starts, np.cumsum(self.sizes)):
            value = model.rvs_to_values[rv]
            piece = self.theta[end - np.size(start) : end].reshape(np.shape(start)).astype(value.dtype)
            self._pieces[value] = value.type.filter_variable(piece)
        self.transformed = self._has_transform(Transform)
        self.logged = self._has_transform(LogTransform)
        self.circular = self._has_transform(CircularTransform)

    def _has_transform(self, kind: type) -> np.ndarray:
        """For each entry of `theta`, whether its variable has a transform of this class."""
        by_variable = np.array([isinstance(self.model.rvs_to_transforms[rv], kind) for rv in self.variables], bool)
        return np.repeat(by_variable, np.array(self.sizes, int))

    def in_theta(self, graphs: Sequence[Variable]) -> list[TensorVariable]:
        """Graphs of the model's variables, rewritten as graphs of `theta` in double precision."""
        tensors = as_tensors(clone_replace(self.model.replace_rvs_by_values(graphs), self._pieces))
        return _in_double(tensors) if any(value.dtype == "float32" for value in self._pieces) else tensors

    def unconstrained(self) -> TensorVariable:
        """`theta` as a graph of the model's variables."""
        pieces = []
        for rv in self.variables:
            transform = self.model.rvs_to_transforms[rv]
            value = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
            pieces.append(pt.as_tensor(value, allow_xtensor_conversion=True).ravel())
        return self.theta.type.filter_variable(pt.concatenate(pieces).astype("float64"))

    @cached_property
    def own_scale(self) -> "SmoothFunction":
        """The function from `theta` to the `reported` variables, each on its natural scale."""
        return SmoothFunction(self.theta, self.in_theta(self.reported))

    def values(self, theta: np.ndarray) -> dict[Variable, np.ndarray]:
        """The value of each free variable at `theta`, on its natural scale."""
        return dict(zip(self.variables, evaluate(self.in_theta(self.variables), {self.theta: theta})))

    def names(self, involved: np.ndarray) -> str:
        """The quoted names of the variables that own the `involved` entries of `theta`, for a message."""
        owners = np.repeat([rv.name for rv in self.reported], self.sizes)
        return ", ".join(f"'{name}'" for name in dict.fromkeys(owners[involved].tolist()))

    def labelled(self, arrays: Sequence[np.ndarray]) -> xr.Dataset:
        """A Dataset with the model's dims and coords, from one array for each of the `reported` variables."""
        variables = {}
        coords = {}
        for rv, array in zip(self.reported, arrays):
            model_dims = self.model.named_vars_to_dims.get(rv.name, [None] * np.ndim(array))
            dims = []
            for axis, dim in enumerate(model_dims):
                # A covariance matrix may have one dim twice, which xarray does not support.
                needs_new_name = dim is None or dim in model_dims[:axis]
                dims.append(f"{rv.name}_dim_{axis}" if needs_new_name else dim)
            variables[rv.name] = (dims, np.array(array))
            for dim, model_dim, length in zip(dims, model_dims, np.shape(array)):
                labels = self.model.coords.get(model_dim)
                coords[dim] = np.arange(length) if labels is None else pd.Index(list(labels), tupleize_cols=False)
        return xr.Dataset(variables, {dim: (dim, labels) for dim, labels in coords.items()})


def _initial_values(model: BaseModel) -> list[np.ndarray]:
    """The initial value of each free variable, on its unconstrained scale."""
    # A strategy such as initval="prior" would make the result random, so PyMC's default takes its place.
    strategies = {rv: None if isinstance(v, str) else v for rv, v in model.rvs_to_initial_values.items()}
    graphs = make_initial_point_expression(
        free_rvs=list(model.free_RVs),
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=strategies,
        return_transformed=True,
    )
    return evaluate(as_tensors(graphs))


class SmoothFunction:
    """Arrays as compiled functions of the vector `theta`, with the derivatives of each entry and of their total.

    The total is the sum of all the entries of all the arrays. `values(theta)` returns the arrays themselves. Each
    derivative is compiled when it is first used.
    """

    def __init__(self, theta: TensorVariable, arrays: Sequence[TensorVariable]) -> None:
        self.theta = theta
        # Any pm.Data is frozen at its present value. The graphs are made numerically stable once, here, so that each
        # compilation can skip PyTensor's slow rewrites by passing `stable`.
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
        """A function of `theta` that returns the total and its gradient."""
        return compile_function([self.theta], [self._total, self._gradient_graph], stable=True)

    @cached_property
    def gradient_of_some(self) -> Callable[..., list[np.ndarray]]:
        """A function of `theta` and a mask for each array, which returns the gradient of the marked entries' sum."""
        masks = [pt.TensorType("bool", array.type.shape)() for array in self.arrays]
        total = pt.add(*(pt.where(mask, array, 0).sum() for mask, array in zip(masks, self.arrays)), 0.0)
        gradient = pt.grad(total, self.theta, disconnected_inputs="ignore")
        return compile_function([self.theta, *masks], [gradient], stable=True)

    def hessian(self, theta: np.ndarray) -> np.ndarray:
        """The Hessian of the total, made exactly symmetric."""
        columns = np.array([self.hessian_times(theta, direction)[0] for direction in np.eye(theta.size)])
        return (columns + columns.T) / 2

    @cached_property
    def slopes(self) -> Callable[[np.ndarray, np.ndarray], list[np.ndarray]]:
        """A function of `theta` and a direction, which returns the derivative of every entry along that direction."""

        def by_two_gradients(direction: TensorVariable) -> list[TensorVariable]:
            # Let J be the Jacobian of the entries. The gradient of their sum with the weights w is Jᵀw, and the
            # gradient in w of (Jᵀw)·direction is J·direction.
            weights = [pt.ones_like(array) for array in self.arrays]
            total = pt.add(*((w * array).sum() for w, array in zip(weights, self.arrays)), 0.0)
            gradient = pt.grad(total, self.theta, disconnected_inputs="ignore")
            return pt.grad(gradient @ direction, weights, disconnected_inputs="ignore")

        return self._directional_derivative(self.values, exact=by_two_gradients)

    @cached_property
    def hessian_times(self) -> Callable[[np.ndarray, np.ndarray], list[np.ndarray]]:
        """A function of `theta` and a direction, which returns the Hessian of the total times that direction."""
        gradient = self._gradient_graph
        return self._directional_derivative(
            lambda theta: self.total_and_gradient(theta)[1:],
            exact=lambda direction: [pt.grad(gradient @ direction, self.theta, disconnected_inputs="ignore")],
        )

    def _directional_derivative(self, function: Callable, exact: Callable[[TensorVariable], list]) -> Callable:
        """The derivative of the compiled `function` along a direction, as a function of `theta` and that direction.

        `exact` builds the derivative's graph for a symbolic direction. If it cannot, a central difference is used.
        """
        direction = self.theta.type()
        try:
            return compile_function([self.theta, direction], exact(direction), stable=True)
        except NO_DERIVATIVE:
            pass  # PyTensor has only the first derivative of a few special functions, such as the incomplete gamma.

        def central_difference(theta: np.ndarray, direction: np.ndarray) -> list[np.ndarray]:
            step = RELATIVE_STEP * max(np.abs(theta @ direction), LEAST_SIZE)
            pairs = zip(function(theta + step * direction), function(theta - step * direction))
            return [(above - below) / (2 * step) for above, below in pairs]

        return central_difference


def _in_double(graphs: list[TensorVariable]) -> list[TensorVariable]:
    """The graphs of a model that was built with floatX="float32", in double precision wherever their Ops allow it.

    In single precision, rounding would hide the last steps to a minimum.
    """
    new: dict[Variable, Variable] = {}
    for node in toposort(graphs):
        op = node.op
        inputs = [new.get(v, v) for v in node.inputs]
        if isinstance(operation(node), ps.Cast) and node.outputs[0].dtype == "float32":
            outputs = [pt.cast(inputs[0], "float64")]
        elif isinstance(op, Sum) and inputs[0].dtype == "float64":  # A Sum fixes its dtype, so a new one is needed.
            outputs = [inputs[0].sum(op.axis)]
        elif isinstance(op, Elemwise | DimShuffle | Dot | Subtensor | AdvancedSubtensor | CheckAndRaise):
            outputs = op.make_node(*inputs).outputs  # These take the precision of their inputs.
        else:  # Any other Op may insist on its original dtypes.
            inputs = [v if v.type == old.type else v.astype(old.dtype) for v, old in zip(inputs, node.inputs)]
            outputs = node.clone_with_new_inputs(inputs).outputs
        new.update(zip(node.outputs, outputs))
    return [new.get(graph, graph) for graph in graphs]
