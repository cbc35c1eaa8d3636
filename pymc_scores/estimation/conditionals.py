"""A log density as a graph, and what it says about each coordinate given the rest."""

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

MAX_ARRAY = 30_000_000  # elements in one intermediate array; a second derivative holds several
SMALL_EVENT = 8  # up to this many coordinates, looking for sparsity saves nothing
MAX_UNROLLED = 3


class SymbolicDensity:
    """The log density of `value`, with one entry for each independent observation.

    The leading `batch_ndim` axes of `value` run over observations, and the others over their coordinates.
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
        self.local = LocalTerms(log_density, value)
        self.colours: np.ndarray | None = None  # set if the Hessian's sparsity was found numerically
        self.dense = False  # whether every coordinate was found to interact with every other
        self.copies = 1  # the most copies of the data that the score holds at once

    @cached_property
    def probe(self) -> Probe:
        return find_probe(self.log_density, self.value, self.data, self.support, self.name)

    @cached_property
    def graph(self) -> DensityGraph:
        return DensityGraph(self.name, self.log_density, self.value, self.probe.data, self.probe.parameters)

    def per_coordinate(self, var: TensorVariable) -> TensorVariable:
        """Pad a tensor that has a value for each observation, so that it broadcasts over the coordinates."""
        return pt.shape_padright(var, len(self.event_axes))

    def conditional(self, candidate: TensorVariable) -> TensorVariable:
        """For each i, the log density with coordinate i alone set to ``candidate[i]``, up to a constant."""
        candidate = self.value.type.filter_variable(candidate.astype(self.value.dtype))
        if not self.event_axes:
            return graph_replace(self.log_density, {self.value: candidate})
        if self.local.terms is not None:
            return self.local.conditional(candidate)
        self.require_room(self._event_size, "Changing its coordinates one at a time", _WRITE_LOCALLY)

        def one_at_a_time(chosen: TensorVariable) -> TensorVariable:
            changed = self.value.type.filter_variable(pt.where(chosen, candidate, self.value))
            return pt.where(chosen, self.per_coordinate(graph_replace(self.log_density, {self.value: changed})), 0)

        return over_leading_axis(one_at_a_time, self._unit_vectors).sum(axis=0)

    def conditionals(self, candidates: TensorVariable) -> TensorVariable:
        """`conditional` for each entry of a leading axis."""
        shape = (candidates.shape[0], *self.value.shape)
        static = (candidates.type.shape[0], *self.value.type.shape)
        return over_leading_axis(self.conditional, pt.specify_shape(pt.broadcast_to(candidates, shape), static))

    def derivatives(self) -> tuple[TensorVariable, TensorVariable]:
        """The gradient in the data, and the diagonal of the Hessian."""
        try:
            if self.event_axes and self.local.terms is None:
                return self._derivatives_by_colour()
            y = self.value.type()
            u = pt.grad(stabilised([self.conditional(y)], y)[0].sum(), y)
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
        """Refuse work that would hold `copies` of the data at once, where that is too much."""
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
        """Multiply a vector over one observation's coordinates by the Hessian at each point of the probe."""
        probe = self.probe
        direction = self.value.type()
        function = probe.compile([self.hessian_times(direction)], direction)

        def products(vector: np.ndarray) -> np.ndarray:
            vector = np.broadcast_to(vector, probe.data.shape)
            return np.stack([function(probe.data, vector, point=i)[0] for i in range(len(probe.points))])

        # Points far apart give products of very different size, so each is rescaled, or the largest would hide the
        # rest.
        typical = np.abs(products(np.random.default_rng(0).uniform(1, 2, probe.data.shape)))
        sizes = typical.mean(axis=tuple(range(1, typical.ndim)), keepdims=True)
        usable = np.isfinite(sizes).ravel()
        return lambda vector: products(vector)[usable] / np.where(sizes > 0, sizes, 1)[usable]

    @cached_property
    def gradient(self) -> TensorVariable:
        return pt.grad(stabilised([self.log_density], self.value)[0].sum(), self.value)

    def hessian_times(self, direction: TensorVariable) -> TensorVariable:
        return pt.grad((self.gradient * direction).sum(), self.value, disconnected_inputs="ignore")

    @property
    def _event_size(self) -> int | None:
        shape = (self.value.type.shape if self.data is None else self.data.shape)[self.batch_ndim :]
        return None if None in shape else int(np.prod(shape))

    @property
    def _unit_vectors(self) -> TensorVariable:
        static = self.value.type.shape[self.batch_ndim :]
        shape = [self.value.shape[axis] if n is None else n for axis, n in zip(self.event_axes, static)]
        size = pt.prod(shape) if None in static else int(np.prod(static))
        return pt.eye(size, dtype="bool").reshape([size, *shape])

    def _derivatives_by_colour(self) -> tuple[TensorVariable, TensorVariable]:
        size = self._event_size
        indicators = self._unit_vectors
        count = size
        if size is not None and size > SMALL_EVENT:
            # The inverse of a matrix of parameters is dense for some of their values, however it looks here.
            solves = any("Solve" in type(operation(v.owner)).__name__ for v in self.local.moving if v.owner)
            colours = find_colours(self._hessian_product(), self.probe.data.shape[self.batch_ndim :])
            found = int(colours.max()) + 1
            self.dense = found == size
            if not self.dense and not solves:
                self.colours = colours
                count = found
                indicators = pt.constant(np.equal.outer(np.arange(count), colours))
        else:
            self.dense = size is not None
        self.require_room(count, "Its coordinates interact so widely that the Hessian", _WRITE_LOCALLY)
        du = over_leading_axis(lambda chosen: chosen * self.hessian_times(chosen), indicators).sum(axis=0)
        if self.colours is not None:
            du = require_unchanged(du, self._sparsity_sources(), f"the pattern of dependence in '{self.name}'")
        return self.gradient, du

    def _sparsity_sources(self) -> Sequence[tuple[Variable, ArrayLike]]:
        """What pm.set_data could change so as to link other coordinates: shape, indices and zeros."""
        sources = [(self.value.shape[self.batch_ndim :], self.probe.data.shape[self.batch_ndim :])]
        for var in leaves([self.log_density], [self.value]):
            if isinstance(var, SharedVariable) and isinstance(var, TensorVariable):
                now = var.get_value()
                if now.ndim and not var.dtype.startswith("float"):
                    sources.append((var, now))
                elif (now == 0).any():
                    sources.append((pt.eq(var, 0), now == 0))
        return sources


_WRITE_LOCALLY = (
    "Write the density as a sum of elementwise terms in slices or indexed copies of its argument, such as "
    "pt.sum(v[i] * v[j]), or split it into pieces with a ScorePotential each."
)


def ignores_its_argument(name: str) -> ScoreError:
    return ScoreError(
        f"The log density of '{name}' does not depend on its argument, so its score would be zero. Build it "
        "from the value that it is passed, not from the data array, and with PyTensor operations."
    )


def over_leading_axis(function: Callable[[TensorVariable], TensorVariable], stack: TensorVariable) -> TensorVariable:
    """Apply `function` to each entry of the first axis."""
    length = stack.type.shape[0]
    if length is not None and length <= MAX_UNROLLED:
        return pt.stack([function(stack[i]) for i in range(length)])
    entry = stack[0].type()
    return vectorize_graph(function(entry), {entry: stack})


def require_unchanged(
    var: TensorVariable, sources: Iterable[tuple[Variable, ArrayLike]], subject: str
) -> TensorVariable:
    """Make `var` raise once pm.set_data has changed something that was read when the graph was built."""
    message = f"New data changed {subject}, which was fixed when the model was built. Build the model again."
    conditions = []
    for source, then in sources:
        then = np.asarray(then)
        if np.all(then == then.flat[0]):
            conditions.append(pt.all(pt.eq(source, then.flat[0])))
        else:
            # Cycling the old values keeps a change of length from failing with a less helpful error.
            cycled = pt.constant(then.ravel())[pt.arange(source.size) % then.size]
            conditions.append(pt.eq(source.size, then.size) & pt.all(pt.eq(source.ravel(), cycled)))
    if not conditions:
        return var
    unchanged = pt.all(conditions)
    # JAX drops the check. There, the factor makes both the value and its gradient NaN.
    return CheckAndRaise(ScoreError, message)(var, unchanged) * pt.where(unchanged, 1, np.nan).astype(var.dtype)


def wrong_shape(name: str, returned: tuple, expected: tuple) -> ScoreError:
    return ScoreError(
        f"The log density of '{name}' has shape {returned} for data of shape {expected}. It must give one "
        "value for each independent observation, along the data's leading axes, or a scalar if the whole "
        "array is one observation. Check how its parameters broadcast, or sum its terms with pt.sum."
    )
