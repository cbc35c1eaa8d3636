"""A log density as a PyTensor graph, with the quantities that scoring rules need of each coordinate of the data.

The Hyvärinen score needs the gradient of the log density in the data, and the diagonal of its Hessian. Rules for
counts, and pseudo-likelihoods, need the *conditionals*: the log density as one coordinate changes and the others stay.
An observation may be a whole lattice, so we avoid one evaluation for each coordinate where we can:

- If the graph is a sum of terms that each read a few coordinates, `LocalTerms` gives all the conditionals at once.
- Otherwise the coordinates get *colours*, such that no two of one colour interact (have a mixed second derivative). The
  Hessian times the indicator vector of a colour then holds the diagonal entries of all its coordinates.

The parameters are still symbolic here. Where numbers are needed, they come from a *probe*: the data, with a few trial
values of the parameters at which the density is finite. Before a graph is differentiated, `stabilised` applies
PyTensor's rewrites for a numerically stable gradient.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.gradient import DisconnectedInputError
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable

from pymc_scores.backend.colouring import find_colours, is_isolated
from pymc_scores.checks.base import NO_DERIVATIVE
from pymc_scores.errors import ScoreError
from pymc_scores.estimation.locality import LocalTerms
from pymc_scores.graph.density import DensityGraph
from pymc_scores.graph.operations import operation
from pymc_scores.graph.probing import Probe, find_probe, leaves, stabilised
from pymc_scores.spaces.base import Space

MAX_ARRAY = 30_000_000  # The most elements in one intermediate array. A second derivative holds several such arrays.
SMALL_EVENT = 8  # For an observation with up to this many coordinates, looking for colours saves nothing.
MAX_UNROLLED = 3  # Up to this many evaluations are written out one by one. More are vectorised.

_WRITE_LOCALLY = (
    "Write the density as a sum of elementwise terms in slices or indexed copies of its argument, such as "
    "pt.sum(v[i] * v[j]), or split it into pieces with a ScorePotential each."
)


class SymbolicDensity:
    """The graph `log_density` of the data `value`, with one entry for each independent observation.

    The leading `batch_ndim` axes of `value` run over observations, and the `event_axes` over their coordinates. `data`
    holds the numbers in `value`, or is None if it has none yet.
    """

    def __init__(
        self, name: str, value: TensorVariable, log_density: TensorVariable, support: Space, data: np.ndarray | None
    ) -> None:
        self.name = name
        self.value = value
        self.log_density = log_density
        self.support = support
        self.data = data
        self.batch_ndim = log_density.ndim
        self.event_axes = tuple(range(log_density.ndim, value.ndim))
        self.local = LocalTerms(log_density, value)  # Its `terms` are None if the graph is no sum of local terms.
        # These three are filled in while a score is built.
        self.colours: np.ndarray | None = None  # The colour of each coordinate, if colours are used.
        self.dense = False  # Whether every coordinate is taken to interact with every other.
        self.copies = 1  # The most copies of the data that the score holds at once.

    @cached_property
    def probe(self) -> Probe:
        """The data, and a few values of the parameters at which the log density is finite."""
        return find_probe(self.log_density, self.value, self.data, self.support, self.name)

    @cached_property
    def graph(self) -> DensityGraph:
        """The density as compiled functions of arrays, in the form that the numerical checks take."""
        return DensityGraph(self.name, self.log_density, self.value, self.probe.data, self.probe.parameters)

    def per_coordinate(self, var: TensorVariable) -> TensorVariable:
        """Pad a tensor that has a value for each observation, so that it broadcasts over the coordinates."""
        return pt.shape_padright(var, len(self.event_axes))

    def conditional(self, trial: TensorVariable) -> TensorVariable:
        """For each i, the log density with coordinate i alone set to ``trial[i]``.

        `trial` and the result have the shape of the data. Entry i may lack terms that do not depend on coordinate i.
        """
        trial = self.value.type.filter_variable(trial.astype(self.value.dtype))
        if not self.event_axes:
            return graph_replace(self.log_density, {self.value: trial})
        if self.local.terms is not None:
            return self.local.conditional(trial)
        self.require_room(self._event_size, "Changing its coordinates one at a time", _WRITE_LOCALLY)

        def with_one_changed(chosen: TensorVariable) -> TensorVariable:
            changed = self.value.type.filter_variable(pt.where(chosen, trial, self.value))
            log_density = graph_replace(self.log_density, {self.value: changed})
            return pt.where(chosen, self.per_coordinate(log_density), 0)

        return over_leading_axis(with_one_changed, self._unit_vectors).sum(axis=0)

    def conditionals(self, trials: TensorVariable) -> TensorVariable:
        """`conditional` for each entry along the first axis of `trials`. Each entry broadcasts against the data."""
        shape = (trials.shape[0], *self.value.shape)
        static_shape = (trials.type.shape[0], *self.value.type.shape)
        return over_leading_axis(self.conditional, pt.specify_shape(pt.broadcast_to(trials, shape), static_shape))

    def derivatives(self) -> tuple[TensorVariable, TensorVariable]:
        """The gradient of the log density in the data, and the diagonal of its Hessian, in the shape of the data."""
        try:
            if self.event_axes and self.local.terms is None:
                return self._derivatives_by_colour()
            # Entry i of the conditionals depends on y[i] alone, so the gradient of a sum gives each one's derivative.
            y = self.value.type()
            (stable_conditionals,) = stabilised([self.conditional(y)], y)
            u = pt.grad(stable_conditionals.sum(), y)
            du = pt.grad(u.sum(), y, disconnected_inputs="ignore")
            u, du = graph_replace([u, du], {y: self.value}, strict=False)
            return u, du
        except DisconnectedInputError as error:
            raise ignores_its_argument(self.name) from error
        except NO_DERIVATIVE as error:
            raise ScoreError(
                f"PyTensor cannot differentiate the log density of '{self.name}' twice in the data "
                f'({error}). Write it with differentiable operations, or use rule="log" on a PyMC '
                "distribution."
            ) from error

    def require_room(self, copies: int | None, task: str, remedy: str) -> None:
        """Record that a `task` holds this many `copies` of the data at once, and refuse it if they are too large.

        `copies` is None if it is not known. `task` and `remedy` are text for the error message.
        """
        self.copies = max(self.copies, copies or 1)
        if self.data is not None and copies is not None and copies * self.data.size > MAX_ARRAY:
            raise ScoreError(
                f"'{self.name}' has {self.data.size:,} values. {task} needs {copies:,} copies of them, and "
                f"the limit is {MAX_ARRAY:,} numbers. {remedy}"
            )

    def separates(self, colours: np.ndarray) -> bool:
        """Whether no two coordinates of the same colour interact."""
        product = self._hessian_product()
        return all(is_isolated(product, colours == colour) for colour in range(colours.max() + 1))

    def _hessian_product(self) -> Callable[[np.ndarray], np.ndarray]:
        """A function that multiplies a vector by the Hessian in the data, at each of the probe's parameter values.

        The vector runs over one observation's coordinates. The products are stacked along a new first axis.
        """
        probe = self.probe
        direction = self.value.type()
        function = probe.compile([self.hessian_times(direction)], direction)

        def products(vector: np.ndarray) -> np.ndarray:
            vector = np.broadcast_to(vector, probe.data.shape)
            return np.stack([function(probe.data, vector, point=i)[0] for i in range(len(probe.points))])

        # Parameter values that are far apart give products of very different size. Each is rescaled, or the largest
        # would hide the rest.
        typical = np.abs(products(np.random.default_rng(0).uniform(1, 2, probe.data.shape)))
        sizes = typical.mean(axis=tuple(range(1, typical.ndim)), keepdims=True)
        usable = np.isfinite(sizes).ravel()
        return lambda vector: products(vector)[usable] / np.where(sizes > 0, sizes, 1)[usable]

    @cached_property
    def gradient(self) -> TensorVariable:
        """The gradient of the total log density in the data."""
        return pt.grad(stabilised([self.log_density], self.value)[0].sum(), self.value)

    def hessian_times(self, direction: TensorVariable) -> TensorVariable:
        """The Hessian of the total log density in the data, times `direction`, which has the shape of the data."""
        return pt.grad((self.gradient * direction).sum(), self.value, disconnected_inputs="ignore")

    @property
    def _event_size(self) -> int | None:
        """The number of coordinates of one observation, or None if it is not known yet."""
        shape = (self.value.type.shape if self.data is None else self.data.shape)[self.batch_ndim :]
        return None if None in shape else int(np.prod(shape))

    @property
    def _unit_vectors(self) -> TensorVariable:
        """A mask for each coordinate of one observation, true at that coordinate alone, stacked on a first axis."""
        static = self.value.type.shape[self.batch_ndim :]
        shape = [self.value.shape[axis] if n is None else n for axis, n in zip(self.event_axes, static)]
        size = pt.prod(shape) if None in static else int(np.prod(static))
        return pt.eye(size, dtype="bool").reshape([size, *shape])

    def _derivatives_by_colour(self) -> tuple[TensorVariable, TensorVariable]:
        """`derivatives`, from one product with the Hessian for each colour, or failing that for each coordinate."""
        size = self._event_size
        indicators = self._unit_vectors
        n_products = size
        if size is not None and size > SMALL_EVENT:
            # Colours are not trusted after a linear solve, which may link all coordinates at other parameter values.
            nodes = [var.owner for var in self.local.moving if var.owner]  # These nodes change with the data.
            has_solve = any("Solve" in type(operation(node)).__name__ for node in nodes)
            colours = find_colours(self._hessian_product(), self.probe.data.shape[self.batch_ndim :])
            n_colours = int(colours.max()) + 1
            self.dense = n_colours == size
            if not self.dense and not has_solve:
                self.colours = colours
                n_products = n_colours
                indicators = pt.constant(np.equal.outer(np.arange(n_colours), colours))
        else:
            # No colours are sought. The coordinates count as all interacting, unless their number is unknown.
            self.dense = size is not None
        self.require_room(n_products, "Its coordinates interact so widely that the Hessian", _WRITE_LOCALLY)
        diagonal = over_leading_axis(lambda chosen: chosen * self.hessian_times(chosen), indicators).sum(axis=0)
        if self.colours is not None:
            subject = f"the pattern of dependence in '{self.name}'"
            diagonal = require_unchanged(diagonal, self._sparsity_sources(), subject)
        return self.gradient, diagonal

    def _sparsity_sources(self) -> Sequence[tuple[Variable, ArrayLike]]:
        """What the colours rest on and pm.set_data could change, as pairs of a graph and its present value.

        These are the shape of one observation, any arrays of integers, which may be indices, and the positions of the
        zeros in other inputs.
        """
        sources = [(self.value.shape[self.batch_ndim :], self.probe.data.shape[self.batch_ndim :])]
        for var in leaves([self.log_density], [self.value]):  # These are what the density reads besides its `value`.
            if isinstance(var, SharedVariable) and isinstance(var, TensorVariable):
                now = var.get_value()
                if now.ndim and not var.dtype.startswith("float"):
                    sources.append((var, now))
                elif (now == 0).any():
                    sources.append((pt.eq(var, 0), now == 0))
        return sources


def ignores_its_argument(name: str) -> ScoreError:
    """The error for a log density that does not depend on the data."""
    return ScoreError(
        f"The log density of '{name}' does not depend on its argument, so its score would be zero. Build it "
        "from the value that it is passed, not from the data array, and with PyTensor operations."
    )


def over_leading_axis(function: Callable[[TensorVariable], TensorVariable], stack: TensorVariable) -> TensorVariable:
    """The results of `function` for each entry along the first axis of `stack`, stacked in the same way."""
    length = stack.type.shape[0]
    if length is not None and length <= MAX_UNROLLED:
        return pt.stack([function(stack[i]) for i in range(length)])
    entry = stack[0].type()
    return vectorize_graph(function(entry), {entry: stack})


def require_unchanged(
    var: TensorVariable, sources: Iterable[tuple[Variable, ArrayLike]], subject: str
) -> TensorVariable:
    """`var`, with a check that raises an error when it is computed after pm.set_data has changed one of the `sources`.

    Each source is a graph, paired with the value that it must keep. `subject` names them in the error message.
    """
    message = f"New data changed {subject}, which was fixed when the model was built. Build the model again."
    conditions = []
    for source, original in sources:
        original = np.asarray(original)
        if np.all(original == original.flat[0]):
            conditions.append(pt.all(pt.eq(source, original.flat[0])))
        else:
            # The original values are repeated to the new length, or a change of length would raise a shape error first.
            repeated = pt.constant(original.ravel())[pt.arange(source.size) % original.size]
            conditions.append(pt.eq(source.size, original.size) & pt.all(pt.eq(source.ravel(), repeated)))
    if not conditions:
        return var
    unchanged = pt.all(conditions)
    # The JAX backend drops such checks. There, the factor of NaN spoils both the value and its gradient instead.
    return CheckAndRaise(ScoreError, message)(var, unchanged) * pt.where(unchanged, 1, np.nan).astype(var.dtype)


def wrong_shape(name: str, returned: tuple, expected: tuple) -> ScoreError:
    """The error for a log density whose shape does not match the leading axes of the data."""
    return ScoreError(
        f"The log density of '{name}' has shape {returned} for data of shape {expected}. It must give one "
        "value for each independent observation, along the data's leading axes, or a scalar if the whole "
        "array is one observation. Check how its parameters broadcast, or sum its terms with pt.sum."
    )
