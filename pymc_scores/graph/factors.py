"""A model as the factors of its joint density, in plain tensors that share nothing with the user's graph."""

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


@dataclass(frozen=True, eq=False)
class Parameter:
    """A free variable. The graphs may refer to the `value` of earlier parameters and of the data."""

    name: str
    value: Variable
    initial: np.ndarray
    logp: Variable  # a scalar
    dist: Variable
    unconstrained: Variable
    forward: Variable  # `value` to the unconstrained scale
    backward: Variable  # `unconstrained` to the natural scale
    log_jacobian: Variable
    transformed: bool
    layout: xr.DataArray  # the user's dims and coords
    is_restricted: bool = False  # whether its transform, not being PyMC's usual one, may reach only a part of its prior
    role: str = "parameter"  # or "latent" or "hyperparameter": see `latents`
    is_fixed: bool = False  # whether it is a latent whose prior has no free spread
    # In a hierarchy, the coordinates of `unconstrained` whose prior has this location and scale. `logp` then omits that
    # prior, which `ParameterVector` adds.
    location: Variable | None = None
    scale: Variable | None = None
    is_normal: np.ndarray | bool = True
    standard: Variable | None = None  # if that prior is not Normal: the log density of `unconstrained` in its units
    multiplier: Variable | None = None  # of a standard Normal latent, in a hierarchy that is written non-centred

    @property
    def size(self) -> int:
        """The number of unconstrained coordinates."""
        return int(np.prod(self.unconstrained.type.shape))

    def stands_alone(self, values: list[Variable]) -> bool:
        """Whether its coordinates give its value without these `values` of the other parameters."""
        return not depends_on(
            [g for g in (self.backward, self.scale, self.multiplier, self.standard) if g is not None], *values
        )


@dataclass(frozen=True, eq=False)
class DenseNormal:
    """One long multivariate Normal, or Student t if it has `nu`."""

    mean: Variable
    scale: Variable
    nu: Variable | None = None
    logged: bool = False  # whether it is the distribution of the data's logarithm


@dataclass(frozen=True, eq=False)
class Marginal:
    """What is left of a likelihood once latents are integrated out, as graphs of some `rows` and their `value`.

    `logp[t]` reads `value` at t alone, and the data elsewhere. If it `needs_history`, it is the density given the
    rows before t. If `alone` is set, `logp[t]` is one row's share of its group's log density, and depends on
    `value[t]` as the group's does.
    """

    rows: Variable
    value: Variable
    logp: Variable
    needs_history: bool = False
    weights: Variable | None = None
    total: Variable | None = None  # Σ weights · logp at the data, which costs less
    alone: Variable | None = None  # the density of each row without the rest of its group
    error: Variable | None = None  # of a sum or integral that is not exact, in the whole log likelihood
    # If set, `logp[t]` is the density given all the rows that arrive earlier, whether or not they are among `rows`. This
    # input holds the step of every row of the data, and rows of one step arrive in their own order.
    arrivals: Variable | None = None
    latent: str = ""

    def whole(self, observed: "Observed") -> Variable:
        """`logp` for all rows."""
        n = len(observed.data)
        in_order = {v: pt.arange(n) for v in (self.rows, self.arrivals) if v is not None}
        logp = clone_replace(self.logp, in_order | {self.value: observed.value})
        return pt.specify_shape(logp, observed.data.shape[: logp.ndim])


@dataclass(frozen=True, eq=False)
class Observed:
    """An observed variable, or data whose likelihood is a Potential. Missing values are left out of `data`."""

    name: str
    value: Variable
    data: np.ndarray
    logp: Variable  # its shape is a leading part of the shape of `data`
    dist: Variable | None
    support: Space
    layout: xr.DataArray  # the user's shape, dims and coords
    positions: np.ndarray  # where each element of `data` lies in the flattened `layout`
    dim: str | None = None  # the leading dimension, if the user named it
    in_time_order: bool = False  # whether its rows are predicted from earlier rows
    precedence: Precedence | None = None  # if a predictor holds responses of other rows, in another order than that
    is_stepped: bool = False  # whether `logp` holds the one-step conditionals of a series
    dense: DenseNormal | None = None
    gaps: bool = False  # whether missing coordinates of a multivariate value are parameters
    is_censored: bool = False  # whether it stands for the censored rows of another variable
    marginal: Marginal | None = None
    state_space: StateSpace | None = None  # if the model came with its matrices

    def for_all_rows(self, parameter: Variable) -> Variable:
        """A parameter of `dist` for the missing rows too. PyMC may have dropped them by a mask."""
        if parameter.owner and isinstance(parameter.owner.op, AdvancedSubtensor) and len(self.data) < self.n_rows:
            whole, *indices = parameter.owner.inputs
            if whole.ndim == 1 and all(isinstance(v, Constant) for v in graph_inputs(indices)):
                (taken,) = evaluate([parameter.owner.op(pt.arange(self.n_rows), *indices)])
                return whole if np.array_equal(taken, self.rows) else parameter
        return parameter

    def new_rows(self) -> tuple[Variable, Variable]:
        """Inputs for a choice of rows, and for the values in them."""
        return pt.lvector(), pt.TensorType(self.value.dtype, (None, *self.data.shape[1:]))(self.name)

    def with_marginal(self, marginal: Marginal, latent: str = "") -> "Observed":
        return replace(self, logp=marginal.whole(self), dist=None, marginal=replace(marginal, latent=latent))

    @property
    def n_rows(self) -> int:
        """The length of the user's leading axis, missing rows included."""
        return self.layout.shape[0] if self.layout.ndim else 1

    @property
    def rows(self) -> np.ndarray:
        """The user's row for each leading index of `data`."""
        return self.positions.reshape(len(self.data), -1)[:, 0] // (self.layout.size // self.n_rows)

    @property
    def is_elementwise(self) -> bool:
        """Whether each value has a density of its own, given the earlier rows."""
        return self.dense is not None or (
            self.logp.ndim == self.data.ndim and (self.support.declared or self.data.ndim == 1)
        )

    @property
    def space(self) -> Space:
        """The support, with bounds in the shape of `data`."""
        return self.shaped(self.support)

    def shaped(self, space: Space) -> Space:
        return replace(space, lower=self.like_data(space.lower), upper=self.like_data(space.upper))

    def like_data(self, values: np.ndarray | float) -> np.ndarray:
        """Values that broadcast against the user's array, for the elements in `data`."""
        if np.ndim(values) == 0 or np.shape(values) == self.data.shape:
            return np.broadcast_to(values, self.data.shape)
        return np.broadcast_to(values, self.layout.shape).ravel()[self.positions]


@dataclass(frozen=True, eq=False)
class Factors:
    parameters: list[Parameter]
    observed: list[Observed]
    potentials: list[Variable]  # scalars that belong to the prior
    passes: list[str] = field(default_factory=list)  # what was integrated out, and how
    potential_names: list[str] = field(default_factory=list)  # of the user's Potentials that belong to the prior
    unlabelled_potentials: list[str] = field(default_factory=list)  # those of them that the user did not call priors

    def without(self, latents: list[Parameter], replaced: Sequence[Observed] = ()) -> "Factors":
        """The factors without some latents, and with the marginal variables in place of their namesakes."""
        new = {o.name: o for o in replaced}
        return replace(
            self,
            parameters=[p for p in self.parameters if p not in latents],
            observed=[new.get(o.name, o) for o in self.observed],
        )

    @property
    def prior_terms(self) -> list[Variable]:
        return [p.logp + p.log_jacobian for p in self.parameters] + self.potentials

    def conditioned_on(self, given: Observed) -> "Factors":
        """The factors with all of one observed variable taken into the prior."""
        others = [o for o in self.observed if o is not given]
        moved = replace(self, observed=others, potentials=[*self.potentials, given.logp.sum()])
        return moved.substituted({given.value: pt.constant(given.data)})

    def substituted(self, replacements: dict[Variable, Variable]) -> "Factors":
        def apply[T](item: T) -> T:
            if isinstance(item, Variable):
                return clone_replace(item, replacements)
            if isinstance(item, Parameter | Observed | DenseNormal | Marginal | StateSpace):
                return replace(item, **{name: apply(part) for name, part in vars(item).items()})  # type: ignore[type-var]
            return item

        return Factors(*([apply(item) for item in part] for part in vars(self).values()))


class ParameterVector:
    """All parameters as one unconstrained vector, `theta`."""

    def __init__(self, factors: Factors) -> None:
        self.parameters = factors.parameters
        self._data = {o.value: o.data for o in factors.observed}
        shapes = [p.unconstrained.type.shape for p in self.parameters]
        ends = np.cumsum([0, *(p.size for p in self.parameters)])
        self.size = int(ends[-1])
        self.theta = pt.tensor("theta", shape=(self.size,), dtype="float64")
        self.labels = [
            p.name + (f"[{', '.join(map(str, index))}]" if shape else "")
            for p, shape in zip(self.parameters, shapes)
            for index in np.ndindex(shape)
        ]
        # False for the coordinates of a hierarchy that are written centred and taken non-centred, or the reverse.
        self.as_written = pt.tensor("as_written", shape=(self.size,), dtype="bool")
        self.roles = np.repeat([p.role for p in self.parameters], np.diff(ends)).astype(str)
        self.transformed = np.repeat([p.transformed for p in self.parameters], np.diff(ends)).astype(bool)
        self.can_uncentre = np.repeat([p.scale is not None for p in self.parameters], np.diff(ends)).astype(bool)
        self.can_centre = np.repeat([p.multiplier is not None for p in self.parameters], np.diff(ends)).astype(bool)
        self.hierarchy_terms = pt.constant(0.0, dtype="float64")  # of the log prior, which depend on that form
        self._in_theta: dict[Variable, Variable] = {}
        values = [p.value for p in self.parameters]
        places = zip(self.parameters, shapes, ends, ends[1:])
        for p, shape, start, stop in sorted(places, key=lambda place: not place[0].stands_alone(values)):
            piece, written = (_piece(vector, start, stop, shape) for vector in (self.theta, self.as_written))
            if p.scale is not None:
                location, scale = self.bind([p.location, p.scale])
                # An uncentred coordinate is used as it is: recovering it from a tiny scale would round it to zero.
                z = pt.where(written, (piece - location) / scale, piece)
                log_scale = pt.log(scale)
                standard = -(z**2 + np.log(2 * np.pi)) / 2
                if p.standard is not None:
                    (standard,) = self.bind([p.standard])
                    standard = clone_replace(standard, {p.unconstrained: pt.specify_shape(z, shape)})
                terms = pt.where(scale > 0, standard - pt.where(written, log_scale, 0), -np.inf)
                self.hierarchy_terms += pt.where(np.asarray(p.is_normal), terms, 0).sum()
                piece = pt.where(written, piece, location + scale * piece)
            elif p.multiplier is not None:
                (multiplier,) = self.bind([p.multiplier])
                divisor = pt.where(written, 1, multiplier)
                if multiplier.ndim:
                    self.hierarchy_terms -= pt.log(abs(divisor)).sum()
                else:  # one logarithm serves all the elements
                    self.hierarchy_terms -= (~written).sum() * pt.log(abs(pt.where(written.all(), 1, multiplier)))
                piece /= divisor
            self._in_theta[p.unconstrained] = pt.specify_shape(piece, shape).astype(p.unconstrained.dtype)
            (natural,) = self.bind([p.backward])  # a transform's bounds may depend on earlier parameters
            self._in_theta[p.value] = pt.specify_shape(natural, p.initial.shape).astype(p.value.dtype)
        self.initial = self.unconstrain([p.initial[None] for p in self.parameters], 1)[0]

    @property
    def probes(self) -> np.ndarray:
        """Three points near the initial one."""
        return self.initial + np.random.default_rng(0).uniform(-0.3, 0.3, (3, self.size))

    def bind(self, graphs: list[Variable]) -> list[Variable]:
        """The graphs as functions of `theta` and the data."""
        return clone_replace(graphs, self._in_theta)

    def standardisation(self) -> list[Variable]:
        """The shift and factor that take each coordinate from its other form to the written one."""
        shapes = [p.unconstrained.type.shape for p in self.parameters]
        pairs = [
            (p.location, p.scale) if p.scale is not None else (0.0, 1.0 if p.multiplier is None else 1 / p.multiplier)
            for p in self.parameters
        ]
        return self.bind(
            [
                pt.concatenate([pt.full(shape, x, "float64").ravel() for x, shape in zip(xs, shapes)])
                for xs in zip(*pairs)
            ]
        )

    def unconstrain(self, draws: list[np.ndarray], count: int) -> np.ndarray:
        """Stack `count` draws of each parameter into rows of `theta`."""
        batches = {p.value: pt.tensor(dtype=p.value.dtype, shape=(None, *p.initial.shape)) for p in self.parameters}
        point = dict(zip(batches.values(), draws)) | self._data
        pieces = evaluate(vectorize_graph([p.forward for p in self.parameters], batches), point)
        return np.column_stack([np.empty((count, 0)), *(piece.reshape(count, -1) for piece in pieces)])


def _piece(vector: Variable, start: int, stop: int, shape: tuple[int, ...]) -> Variable:
    return vector[start] if not shape else vector[start:stop] if len(shape) == 1 else vector[start:stop].reshape(shape)
