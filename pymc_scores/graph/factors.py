"""The package's own description of a model: the factors of its joint density, as plain PyTensor graphs.

`Factors` holds a `Parameter` with its log prior for each free variable, and an `Observed` with its log likelihood for
each observed one. For ``y ~ Normal(mu, sigma)`` that makes two Parameters and one Observed. Each has a symbolic input,
its `value`, and every graph is a function of those inputs. Nothing is shared with the user's model, so the graphs may
be rewritten freely. `ParameterVector` lays all the parameters end to end in one unconstrained vector, for a sampler.

A *row* is one entry along the first axis of an observed variable. A *latent* is a free variable such as a group effect
or a hidden state, whose prior is a part of the model's structure and which may be integrated out of the likelihood.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_scores.backend.compiled import evaluate
from pymc_scores.graph.operations import depends_on
from pymc_scores.graph.state_space import StateSpace
from pymc_scores.protocol.precedence import Precedence
from pymc_scores.spaces.base import Space

# Numerical checks move each unconstrained coordinate by up to this much from its initial value. That value is often a
# special one, such as zero, at which a mistake would not show.
JITTER = 0.3


@dataclass(frozen=True, eq=False)
class Parameter:
    """A free variable with its prior. The graphs may refer to the `value` of earlier parameters and of the data."""

    name: str
    value: Variable  # the input that stands for the variable, on its natural scale
    initial: np.ndarray  # its initial value, on that scale
    logp: Variable  # the log prior of `value`, summed over its elements
    dist: Variable  # the prior, as a PyMC distribution
    unconstrained: Variable  # the input that stands for the variable on its unconstrained scale, such as log σ
    forward: Variable  # the unconstrained value, as a graph of `value`
    backward: Variable  # the natural value, as a graph of `unconstrained`
    log_jacobian: Variable  # the log determinant of the Jacobian of `backward`
    transformed: bool  # whether the model gives it a transform
    layout: xr.DataArray  # an empty array with the user's dims and coords
    is_restricted: bool = False  # whether it has an unusual transform, which may cut off a part of the prior
    role: str = "parameter"  # or "latent", or "hyperparameter" if it sets the spread of a latent's prior
    is_fixed: bool = False  # whether it is a latent whose prior has a fixed spread

    # The other fields let a sampler switch between the centred and non-centred forms of a hierarchy.
    # If the variable is written centred, `unconstrained` has a prior with this location and scale. That prior is then
    # left out of `logp`, and `ParameterVector` adds it in the form that is chosen.
    location: Variable | None = None
    scale: Variable | None = None
    is_normal: np.ndarray | bool = True  # which coordinates have that prior; the first value of a random walk does not
    standard: Variable | None = None  # if it is not Normal: its log density in `unconstrained`, at location 0, scale 1
    # If the variable is written non-centred, as a standard Normal z that enters the likelihood as τ·z, this is τ.
    multiplier: Variable | None = None

    @property
    def size(self) -> int:
        """The number of unconstrained coordinates."""
        return int(np.prod(self.unconstrained.type.shape))

    def stands_alone(self, values: list[Variable]) -> bool:
        """Whether its transform, and the switch to its other form, are free of the parameters with these `values`."""
        graphs = [g for g in (self.backward, self.scale, self.multiplier, self.standard) if g is not None]
        return not depends_on(graphs, *values)


@dataclass(frozen=True, eq=False)
class DenseNormal:
    """A multivariate Normal distribution with a full covariance matrix, or a Student t if it has `nu`."""

    mean: Variable
    scale: Variable  # the covariance matrix, or the scale matrix of the Student t
    nu: Variable | None = None
    logged: bool = False  # whether it is the distribution of the data's logarithm


@dataclass(frozen=True, eq=False)
class Marginal:
    """A likelihood from which latents have been integrated out, written as a graph of any choice of rows.

    `logp[t]` belongs to the row `rows[t]`. It takes that row's value from `value[t]`, and any other row's from the
    data, so that it can be differentiated in one value at a time. It is one of four things:

    - the log density of the row, if the rows are independent;
    - the log density of the row given the rows `rows[:t]`, if `needs_history` is set;
    - the log density of the row given all the rows that arrive earlier, whether or not they are among `rows`, if
      `arrivals` is set. Rows of one step arrive in their own order;
    - the row's share of the joint log density of its group, if `alone` is set. The shares add up to that joint log
      density, and each changes with `value[t]` as the whole of it does.
    """

    rows: Variable  # an input: a vector of indices into the data
    value: Variable  # an input: the values in those rows
    logp: Variable
    needs_history: bool = False
    weights: Variable | None = None  # an input of `total`: a weight for each of the rows
    total: Variable | None = None  # a cheaper graph for Σ weights · logp, valid where `value` holds the data
    alone: Variable | None = None  # the log density of each row if the rest of its group were not seen
    error: Variable | None = None  # the error in the whole log likelihood, if a sum or an integral is not exact
    arrivals: Variable | None = None  # an input: for every row of the data, the step at which it arrives
    latent: str = ""  # the name of what was integrated out, for messages

    def whole(self, observed: "Observed") -> Variable:
        """`logp` for all the rows in their own order, as a graph of `observed.value`."""
        all_rows = pt.arange(len(observed.data))
        replacements = {self.rows: all_rows, self.value: observed.value}
        if self.arrivals is not None:
            replacements[self.arrivals] = all_rows
        logp = clone_replace(self.logp, replacements)
        return pt.specify_shape(logp, observed.data.shape[: logp.ndim])


@dataclass(frozen=True, eq=False)
class Observed:
    """An observed variable, or a ``pm.Data`` whose likelihood is a Potential, with its log density."""

    name: str
    value: Variable  # the input that stands for `data`
    data: np.ndarray  # the observed values, without the missing ones and with at least one axis
    logp: Variable  # a term for each observation, so its shape is a leading part of that of `data`, and may be ()
    dist: Variable | None  # the PyMC distribution, or None if `logp` is not the log density of one
    support: Space  # the sample space
    layout: xr.DataArray  # an empty array with the user's shape, dims and coords, missing values included
    positions: np.ndarray  # where each element of `data` lies in the flattened `layout`
    dim: str | None = None  # the leading dimension, if the user named it
    in_time_order: bool = False  # whether its rows are predicted from earlier rows, and so must keep their order
    precedence: Precedence | None = None  # which row must follow which, if there are lags in a panel or out of order
    is_stepped: bool = False  # whether `logp[t]` is log p(y[t] | y[:t]), the one-step conditional of a series
    dense: DenseNormal | None = None  # the distribution, if all the rows together are one multivariate Normal or t
    gaps: bool = False  # whether it is multivariate, with missing coordinates that are still parameters
    is_censored: bool = False  # whether it stands for the censored rows of another variable
    marginal: Marginal | None = None  # the likelihood of any rows, if latents have been integrated out
    state_space: StateSpace | None = None  # the matrices, if it is a state-space model of pymc-extras

    def for_all_rows(self, parameter: Variable) -> Variable:
        """A parameter of `dist`, such as its mean, with entries for the missing rows too.

        If values are missing, PyMC writes the parameter as ``whole[mask]``, and this returns ``whole``. A parameter of
        any other form is returned as it is.
        """
        is_indexed = parameter.owner is not None and isinstance(parameter.owner.op, AdvancedSubtensor)
        if not is_indexed or len(self.data) >= self.n_rows:
            return parameter
        whole, *indices = parameter.owner.inputs
        if whole.ndim != 1 or not all(isinstance(v, Constant) for v in graph_inputs(indices)):
            return parameter
        (picked_rows,) = evaluate([parameter.owner.op(pt.arange(self.n_rows), *indices)])
        return whole if np.array_equal(picked_rows, self.rows) else parameter

    def new_rows(self) -> tuple[Variable, Variable]:
        """Two new symbolic inputs: a vector of row indices, and the values in those rows."""
        return pt.lvector(), pt.TensorType(self.value.dtype, (None, *self.data.shape[1:]))(self.name)

    def with_marginal(self, marginal: Marginal, latent: str = "") -> "Observed":
        """The variable with `marginal` as its likelihood. `latent` names what was integrated out."""
        return replace(self, logp=marginal.whole(self), dist=None, marginal=replace(marginal, latent=latent))

    @property
    def n_rows(self) -> int:
        """The length of the user's leading axis, missing rows included."""
        return self.layout.shape[0] if self.layout.ndim else 1

    @property
    def rows(self) -> np.ndarray:
        """For each entry along the first axis of `data`, the row of the user's array that it comes from."""
        first_positions = self.positions.reshape(len(self.data), -1)[:, 0]
        elements_per_row = self.layout.size // self.n_rows
        return first_positions // elements_per_row

    @property
    def is_elementwise(self) -> bool:
        """Whether each element of the data has a density of its own, given the earlier rows."""
        if self.dense is not None:
            return True
        # A support that is not `declared` marks a hand-written density. For a matrix of data, its terms may belong
        # together within a row.
        return self.logp.ndim == self.data.ndim and (self.support.declared or self.data.ndim == 1)

    @property
    def space(self) -> Space:
        """The support, with bounds in the shape of `data`."""
        return self.shaped(self.support)

    def shaped(self, space: Space) -> Space:
        """Any sample space, with its bounds in the shape of `data`."""
        return replace(space, lower=self.like_data(space.lower), upper=self.like_data(space.upper))

    def like_data(self, values: np.ndarray | float) -> np.ndarray:
        """`values` in the shape of `data`. If they match the user's array, those at missing positions are dropped."""
        if np.ndim(values) == 0 or np.shape(values) == self.data.shape:
            return np.broadcast_to(values, self.data.shape)
        return np.broadcast_to(values, self.layout.shape).ravel()[self.positions]


@dataclass(frozen=True, eq=False)
class Factors:
    """A whole model. Its joint log density is the sum of the `logp` of all its variables, and of the `potentials`."""

    parameters: list[Parameter]
    observed: list[Observed]
    potentials: list[Variable]  # further scalar terms of the log prior; the user's own Potentials come first
    passes: list[str] = field(default_factory=list)  # what was integrated out and how, such as "z by quadrature"
    potential_names: list[str] = field(default_factory=list)  # the names of the user's Potentials in `potentials`
    unlabelled_potentials: list[str] = field(default_factory=list)  # those of them that the user did not call priors

    def without(self, latents: list[Parameter], replaced: Sequence[Observed] = ()) -> "Factors":
        """The model without `latents`, and with each of `replaced` in place of the observed variable of its name."""
        new = {o.name: o for o in replaced}
        return replace(
            self,
            parameters=[p for p in self.parameters if p not in latents],
            observed=[new.get(o.name, o) for o in self.observed],
        )

    @property
    def prior_terms(self) -> list[Variable]:
        """The terms of the log prior density on the unconstrained scale."""
        return [p.logp + p.log_jacobian for p in self.parameters] + self.potentials

    def conditioned_on(self, given: Observed) -> "Factors":
        """The model with one observed variable fixed at its data, and its whole likelihood moved into the prior."""
        others = [o for o in self.observed if o is not given]
        moved = replace(self, observed=others, potentials=[*self.potentials, given.logp.sum()])
        return moved.substituted({given.value: pt.constant(given.data)})

    def substituted(self, replacements: dict[Variable, Variable]) -> "Factors":
        """The model with each key of `replacements` replaced by its value, in every graph that the model holds."""

        def substitute[T](item: T) -> T:
            if isinstance(item, Variable):
                return clone_replace(item, replacements)
            if isinstance(item, Parameter | Observed | DenseNormal | Marginal | StateSpace):
                new_fields = {name: substitute(part) for name, part in vars(item).items()}
                return replace(item, **new_fields)  # type: ignore[type-var]
            return item

        return replace(
            self,
            parameters=[substitute(p) for p in self.parameters],
            observed=[substitute(o) for o in self.observed],
            potentials=[substitute(term) for term in self.potentials],
        )


class ParameterVector:
    """All of a model's parameters as one unconstrained vector, `theta`.

    A group effect u ~ N(μ, τ) can be held in `theta` centred, as u, or non-centred, as (u − μ) / τ. A second input,
    `as_written`, chooses for each coordinate: True is the form that the user wrote, and False is the other one. So one
    compiled function serves both forms.

    Attributes
    ----------
    theta, as_written
        The two symbolic inputs, each of length `size`.
    initial
        The initial value of `theta`, in the written form.
    labels, roles, transformed
        For each coordinate: a name such as "beta[0]", and the role of its variable and whether that has a transform.
    can_uncentre, can_centre
        For each coordinate: whether it has another form and is written centred, or has one and is written non-centred.
    hierarchy_terms
        The part of the log prior that depends on the form. With `Factors.prior_terms` it makes the whole log prior.
    """

    def __init__(self, factors: Factors) -> None:
        self.parameters = factors.parameters
        self._data = {o.value: o.data for o in factors.observed}
        ends = np.cumsum([0, *(p.size for p in self.parameters)])
        sizes = np.diff(ends)
        self.size = int(ends[-1])
        self.theta = pt.tensor("theta", shape=(self.size,), dtype="float64")
        self.as_written = pt.tensor("as_written", shape=(self.size,), dtype="bool")
        self.labels = [label for p in self.parameters for label in _labels(p)]
        self.roles = np.repeat([p.role for p in self.parameters], sizes).astype(str)
        self.transformed = np.repeat([p.transformed for p in self.parameters], sizes).astype(bool)
        self.can_uncentre = np.repeat([p.scale is not None for p in self.parameters], sizes).astype(bool)
        self.can_centre = np.repeat([p.multiplier is not None for p in self.parameters], sizes).astype(bool)
        self.hierarchy_terms = pt.constant(0.0, dtype="float64")
        self._in_theta: dict[Variable, Variable] = {}  # each parameter's two inputs, as graphs of `theta`

        # The parameters that need no others are added first, so that the rest find their scales and bounds ready.
        values = [p.value for p in self.parameters]
        places = zip(self.parameters, ends, ends[1:])
        for p, start, stop in sorted(places, key=lambda place: not place[0].stands_alone(values)):
            self._add_parameter(p, start, stop)
        self.initial = self.unconstrain([p.initial[None] for p in self.parameters], count=1)[0]

    def _add_parameter(self, p: Parameter, start: int, stop: int) -> None:
        """Record the unconstrained and natural values of `p` as graphs of ``theta[start:stop]``."""
        shape = p.unconstrained.type.shape
        coordinates = _piece(self.theta, start, stop, shape)
        is_written = _piece(self.as_written, start, stop, shape)
        if p.scale is not None:
            coordinates = self._add_centred(p, coordinates, is_written)
        elif p.multiplier is not None:
            coordinates = self._add_non_centred(p, coordinates, is_written)
        self._in_theta[p.unconstrained] = pt.specify_shape(coordinates, shape).astype(p.unconstrained.dtype)
        (natural,) = self.bind([p.backward])  # The bounds of a transform may depend on earlier parameters.
        self._in_theta[p.value] = pt.specify_shape(natural, p.initial.shape).astype(p.value.dtype)

    def _add_centred(self, p: Parameter, coordinates: Variable, is_written: Variable) -> Variable:
        """Add the prior of a variable u that is written centred to `hierarchy_terms`, and return the graph of u.

        The `coordinates` hold u where `is_written`, and z = (u − location) / scale elsewhere.
        """
        location, scale = self.bind([p.location, p.scale])
        # Where z is given it is used as it is, since recovering it from u at a tiny scale would round it to zero.
        z = pt.where(is_written, (coordinates - location) / scale, coordinates)
        if p.standard is None:
            logp_of_z = -(z**2 + np.log(2 * np.pi)) / 2
        else:
            (standard,) = self.bind([p.standard])
            logp_of_z = clone_replace(standard, {p.unconstrained: pt.specify_shape(z, p.unconstrained.type.shape)})
        logp = pt.where(scale > 0, logp_of_z - pt.where(is_written, pt.log(scale), 0), -np.inf)
        self.hierarchy_terms += pt.where(np.asarray(p.is_normal), logp, 0).sum()
        return pt.where(is_written, coordinates, location + scale * coordinates)

    def _add_non_centred(self, p: Parameter, coordinates: Variable, is_written: Variable) -> Variable:
        """Add the log Jacobian of a variable z that is written non-centred to `hierarchy_terms`, and return z.

        The `coordinates` hold z where `is_written`, and multiplier · z elsewhere.
        """
        (multiplier,) = self.bind([p.multiplier])
        divisor = pt.where(is_written, 1, multiplier)
        if multiplier.ndim > 0:
            self.hierarchy_terms -= pt.log(abs(divisor)).sum()
        else:  # One logarithm serves all the elements.
            n_centred = (~is_written).sum()
            self.hierarchy_terms -= n_centred * pt.log(abs(pt.where(is_written.all(), 1, multiplier)))
        return coordinates / divisor

    @property
    def probes(self) -> np.ndarray:
        """Three values of `theta` near the initial one, for numerical checks. They have the shape (3, size)."""
        return self.initial + np.random.default_rng(0).uniform(-JITTER, JITTER, (3, self.size))

    def bind(self, graphs: list[Variable]) -> list[Variable]:
        """Graphs of the parameters, rewritten as graphs of `theta` and `as_written`."""
        return clone_replace(graphs, self._in_theta)

    def standardisation(self) -> list[Variable]:
        """Graphs of two vectors, shift and factor, such that written form = shift + factor · other form."""
        shifts = []
        factors = []
        for p in self.parameters:
            shift, factor = _shift_and_factor(p)
            shifts.append(pt.full(p.unconstrained.type.shape, shift, "float64").ravel())
            factors.append(pt.full(p.unconstrained.type.shape, factor, "float64").ravel())
        return self.bind([pt.concatenate(shifts), pt.concatenate(factors)])

    def unconstrain(self, draws: list[np.ndarray], count: int) -> np.ndarray:
        """Values of `theta` with the shape (count, size), from `count` draws of each parameter on its natural scale."""
        batches = {p.value: pt.tensor(dtype=p.value.dtype, shape=(None, *p.initial.shape)) for p in self.parameters}
        point = dict(zip(batches.values(), draws)) | self._data
        pieces = evaluate(vectorize_graph([p.forward for p in self.parameters], batches), point)
        no_columns = np.empty((count, 0))  # This gives the right shape for a model without parameters.
        return np.column_stack([no_columns, *(piece.reshape(count, -1) for piece in pieces)])


def _labels(p: Parameter) -> list[str]:
    """A name for each unconstrained coordinate, such as "sigma" or "beta[0, 1]"."""
    shape = p.unconstrained.type.shape
    if not shape:
        return [p.name]
    return [f"{p.name}[{', '.join(map(str, index))}]" for index in np.ndindex(shape)]


def _shift_and_factor(p: Parameter) -> tuple[Variable | float, Variable | float]:
    """The affine map from a variable's other form to its written form, which is the identity if it has only one."""
    if p.scale is not None:
        return p.location, p.scale
    if p.multiplier is not None:
        return 0.0, 1 / p.multiplier
    return 0.0, 1.0


def _piece(vector: Variable, start: int, stop: int, shape: tuple[int, ...]) -> Variable:
    """``vector[start:stop]`` in the given shape, without a reshape where indexing will do."""
    if not shape:
        return vector[start]
    if len(shape) == 1:
        return vector[start:stop]
    return vector[start:stop].reshape(shape)
