"""Turn the PyTensor graph of a mean that is linear in Gaussian time series into the matrices of a state-space model.

The Kalman filter needs a model in the form x ← Tx + c + N(0, W), y = offset + Zx + N(0, H). A user writes instead
something like `mu = a + b * pt.cumsum(eps)`, or uses a `GaussianRandomWalk` or an `AR`. So we walk through the graph
from the mean back to the latent series. Each series, and each cumulative sum, adds a component to the state x, and an
autoregression adds one for each lag. Sums and products on the way only change the loadings, which are the coefficients
of the components. In the example, x = (eps[t], cumsum(eps)[t]) and the loadings of the mean are (0, b). No transition
reads the first component, so it is dropped in the end.

T is the transition matrix, c the drift and W the covariance of the state's noise. Z holds the loadings of the mean, the
offset is the mean when all the latents are zero, and H is the variance of the observations' noise.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_scores.backend.compiled import evaluate
from pymc_scores.backend.graphs import simplified
from pymc_scores.graph.families import family, parameters, unwrap
from pymc_scores.graph.operations import depends_on
from pymc_scores.graph.state_space import StateSpace

# A sparse row of a matrix: the coefficient of each component, by its number. Those that are left out are zero.
type Loadings = dict[int, Variable]


class NotLinear(Exception):
    """The graph is not linear in the latents, or not in a way that we recognise."""


@dataclass
class _Component:
    """The equation of one component of the state: x[i] ← Σ T[j]·x[j] + c + Σ R[k]·ε[k], for standard Normals ε.

    Each coefficient is a graph that may depend on the time.
    """

    T: Loadings = field(default_factory=dict)
    c: Variable | float = 0.0
    R: Loadings = field(default_factory=dict)


def state_space(mean: Variable, variance: Variable, latents: dict[Variable, Variable], n_rows: int) -> StateSpace:
    """The state-space form of `n_rows` Normal observations with this mean and variance, or else raise NotLinear.

    `latents` maps each latent series in the graph of the mean to its distribution.
    """
    reader = _StateReader(latents)
    loadings, times = reader.read_observation(mean)
    # The filter needs one time for each row, in order. Z has an entry for each row, so it cannot be a graph of time.
    if len(times) != n_rows or (np.diff(times) < 0).any() or depends_on(loadings.values(), reader.time):
        raise NotLinear
    read_by_transitions = {j for component in reader.components for j in component.T}
    kept = sorted(set(loadings) | read_by_transitions)
    # The matrices are written out for each time up to the last change in a coefficient, and are constant after that.
    first_time = min(reader.times_of_change)
    listed_times = np.arange(first_time, max(reader.times_of_change) + 1)

    def matrix(rows: list[Loadings], columns: list[int]) -> Variable:
        """The sparse rows as an array with shape (times, rows, columns)."""
        dense_rows = []
        for row in rows:
            entries = [row.get(j, 0.0) + np.zeros(len(listed_times)) for j in columns]
            dense_rows.append(pt.stack(entries, axis=1))
        stacked = pt.stack(dense_rows, axis=1)
        return clone_replace(stacked, {reader.time: pt.constant(listed_times)}, rebuild_strict=False)

    components = [reader.components[i] for i in kept]
    noise_terms = sorted({k for component in components for k in component.R})
    T = matrix([component.T for component in components], kept)
    c = matrix([{0: component.c} for component in components], [0])[..., 0]
    R = matrix([component.R for component in components], noise_terms)
    W = (R[:, :, None] * R[:, None]).sum(axis=-1)  # This is R·Rᵀ at each time.
    columns_of_Z = pt.broadcast_arrays(*(pt.atleast_1d(loadings.get(i, 0.0)) for i in kept))
    Z = pt.stack(columns_of_Z, axis=1)
    offset = clone_replace(mean, {v: pt.zeros(v.type.shape) for v in latents})
    return StateSpace(offset=offset, Z=Z, H=variance, T=T, c=c, W=W, times=times - first_time, size=len(kept))


class _StateReader:
    """Walks through the graph from the mean back to the latent series, and collects the components of the state.

    A series may start late, as the second part of `concatenate([[0], x])` does. So each vector is read with a `delay`,
    which says that its element j belongs to the time j + delay.
    """

    def __init__(self, latents: dict[Variable, Variable]) -> None:
        self.latents = latents
        self.unread = set(latents)
        self.components: list[_Component] = []
        self.time = pt.lvector()  # The symbolic times, of which the coefficients are graphs.
        self.times_of_change = {0}  # All coefficients are constant from the greatest of these on.

    def read_observation(self, var: Variable) -> tuple[Loadings, np.ndarray]:
        """The loadings of a vector on the state, and the time to which each of its elements belongs.

        This reads the outer part of the graph, where indexing may pick any times, as in `x[day]`. A loading is a
        scalar, or has an entry for each element.
        """
        if var.ndim != 1:
            raise NotLinear
        op = var.owner.op if var.owner else None
        if isinstance(op, Subtensor | AdvancedSubtensor):
            indexed, *indices = var.owner.inputs
            if indexed.ndim == 1 and not self._reads_latents(indices):
                loadings, times = self.read_observation(indexed)
                # The times must be known now, so an index may read no symbolic input, such as a parameter.
                has_free_index = any(v.owner is None and not hasattr(v, "data") for v in graph_inputs(indices))
                if has_free_index:
                    raise NotLinear
                picked = {i: v if all(v.type.broadcastable) else op(v, *indices) for i, v in loadings.items()}
                (picked_times,) = evaluate([op(pt.constant(times), *indices)])
                return picked, picked_times
        if isinstance(op, Elemwise | SpecifyShape | ViewOp):
            combined: Loadings = {}
            times_of_terms = []
            for factor, term in linear_terms(var, self.latents):
                loadings, times = self.read_observation(term)
                combined |= {i: factor * v for i, v in loadings.items()}
                times_of_terms.append(times)
            if not all(np.array_equal(times_of_terms[0], times) for times in times_of_terms):
                raise NotLinear
            return combined, times_of_terms[0]
        return self.read_series(var, delay=0), np.arange(_length(var))

    def read_series(self, var: Variable, delay: int) -> Loadings:
        """The loadings on the state of a vector that has one element for each time, from the time `delay` on.

        Its part that depends on the latents is zero before that time. The loadings may be graphs of the time.
        """
        if var.ndim != 1:
            raise NotLinear
        if var in self.latents:
            if var not in self.unread:  # A second use of a series might have another delay.
                raise NotLinear
            self.unread.remove(var)
            return self._add_latent(self.latents[var], delay)
        op = var.owner.op
        inputs = var.owner.inputs
        if isinstance(op, CumOp) and op.mode == "add":
            return self._add_cumulative_sum(self.read_series(inputs[0], delay))
        if isinstance(op, Join) and not self._reads_latents(inputs[:-1]):
            # Only the last part holds latents, and it is delayed by the length of the parts before it.
            return self.read_series(inputs[-1], delay + _length(var) - _length(inputs[-1]))
        if isinstance(op, Subtensor) and inputs[0].ndim == 1:
            index = op.idx_list[0]
            if index.start is None and index.step is None:  # A slice x[:n] leaves each element at its time.
                return self.read_series(inputs[0], delay)
        combined = {}
        for factor, term in linear_terms(var, self.latents):
            for i, loading in self.read_series(term, delay).items():
                combined[i] = self._by_time(factor, delay) * loading
        return combined

    def _by_time(self, coefficient: Variable, delay: int) -> Variable:
        """A coefficient as a scalar if it is constant, and otherwise as a graph of the time."""
        coefficient = simplified(pt.as_tensor(coefficient))
        if all(coefficient.type.broadcastable):
            return coefficient.squeeze()
        length = _length(coefficient)
        self.times_of_change.add(delay + length - 1)
        return coefficient[(self.time - delay).clip(0, length - 1)]

    def _reads_latents(self, graphs: list[Variable]) -> bool:
        return depends_on(graphs, *self.latents)

    def _add(self, component: _Component) -> Loadings:
        """Add a component to the state, and return the loadings that pick it out."""
        self.components.append(component)
        return {len(self.components) - 1: pt.constant(1.0, dtype="float64")}

    def _add_cumulative_sum(self, loadings: Loadings) -> Loadings:
        """Add a component for the running total of the series with these loadings, and return its own loadings."""
        # The new total is the old total, plus the new value of each component times its loading.
        total = _Component(T={len(self.components): 1.0})
        for i, loading in loadings.items():
            part = self.components[i]
            total.c += loading * part.c
            for j, coefficient in part.T.items():
                total.T[j] = total.T.get(j, 0.0) + loading * coefficient
            for k, coefficient in part.R.items():
                total.R[k] = total.R.get(k, 0.0) + loading * coefficient
        return self._add(total)

    def _add_latent(self, dist: Variable, delay: int) -> Loadings:
        """Add the components for a latent series with this distribution, and return the loadings of the series.

        White noise and a random walk are autoregressions too, of orders 0 and 1. An autoregression of order p draws its
        first p values from an initial distribution, and follows x[t] = constant + Σ rho[k]·x[t − 1 − k] + σε from then.
        """
        inputs = dist.owner.inputs
        kind = family(dist)
        if kind == "Normal":
            initial_dist = None
            constant, sigma = (self._by_time(v, delay) for v in _normal_parameters(dist))
            rho = []
        elif kind == "RandomWalk" and dist.ndim == 1:
            # The inputs begin with the distributions of the first value and of the increments, which follow it.
            initial_dist = inputs[0]
            constant, sigma = (self._by_time(v, delay + 1) for v in _normal_parameters(inputs[1]))
            rho = [1.0]
        elif kind == "AutoRegressive" and dist.ndim == 1:
            coefficients = inputs[0]
            initial_dist = inputs[2]
            sigma = self._by_time(inputs[1], delay)
            n_constants = 1 if dist.owner.op.constant_term else 0  # PyMC puts a constant first among the coefficients.
            constant = coefficients[0] * n_constants
            rho = [coefficients[n_constants + k] for k in range(dist.owner.op.ar_order)]
        else:
            raise NotLinear

        order = len(rho)
        own = len(self.components)  # The number that the first new component will have.
        age = self.time - delay
        self.times_of_change |= {delay, delay + order}
        running = (age >= order).astype("int8")  # 1 at the times when the recursion applies, and otherwise 0.
        component = _Component(
            T={own + k: running * coefficient for k, coefficient in enumerate(rho)},
            c=running * constant,
            R={own: running * sigma},
        )
        if initial_dist is not None:
            starting = ((age >= 0) & (age < order)).astype("int8")  # 1 at the times of the first values.
            place = age.clip(0, order - 1)
            mu, sd = (pt.broadcast_to(v, (order,))[place] * starting for v in _normal_parameters(initial_dist))
            component.c += mu
            component.R[own] += sd
        loadings = self._add(component)
        for k in range(1, order):  # Each further component holds the value of one time earlier.
            self._add(_Component(T={own + k - 1: 1.0}))
        return loadings


def linear_terms(var: Variable, latents: Iterable[Variable]) -> list[tuple[Variable, Variable]]:
    """The last operation of `var` as pairs (factor, input), for those of its inputs that depend on the latents.

    For example, `a - x` gives [(−1, x)], and `x / s` gives [(1/s, x)]. An operation that is not linear in those inputs
    raises NotLinear.
    """
    op = var.owner.op
    inputs = var.owner.inputs
    one = pt.constant(1.0, dtype="float64")
    scalar_op = getattr(op, "scalar_op", None)
    dependent = [v for v in inputs if depends_on([v], *latents)]
    if isinstance(op, SpecifyShape | ViewOp) or isinstance(scalar_op, ps.Add | ps.Identity):
        return [(one, v) for v in dependent]
    if isinstance(scalar_op, ps.Sub | ps.Neg):
        return [(-one if v is inputs[-1] else one, v) for v in dependent]
    if isinstance(scalar_op, ps.Mul) and len(dependent) == 1:
        other_factors = [v for v in inputs if v is not dependent[0]]
        return [(pt.mul(one, *other_factors), dependent[0])]
    if isinstance(scalar_op, ps.TrueDiv) and dependent == inputs[:1]:
        return [(one / inputs[1], inputs[0])]
    raise NotLinear


def _normal_parameters(dist: Variable) -> list[Variable]:
    """The mean and standard deviation of a Normal distribution. Any other distribution raises NotLinear."""
    dist = unwrap(dist)
    if family(dist) != "Normal":
        raise NotLinear
    return parameters(dist)


def _length(var: Variable) -> int:
    """The length of a vector. Raises NotLinear if that is known only when the graph is run."""
    length = simplified(var).type.shape[0]
    if length is None:
        raise NotLinear
    return length
