"""Read one of the user's models, and answer the questions that a score asks about it.

A `Candidate` is one of the models being scored or compared. It holds a private copy of the model's log density, as
`Factors`: a PyTensor graph for the prior of each free variable and for the likelihood of each observed one. From those
it works out, when first asked, each variable's sample space, whether the rows are a time series, and whether a scoring
rule is proper for the density.

A step is a row, or a group of rows, that is predicted at once. A latent is a free variable such as a random effect or a
hidden state. A density is hand-written if no known distribution declares its sample space, as with a `pm.CustomDist` or
a `pm.Potential`. A local rule, such as Hyvärinen's, reads the density only at and near the observed value. An obstacle
is a feature of a density that makes such a rule improper, such as a jump, or a support that moves with a parameter.

An `Observed`, called `o` below, is one observed variable. Its `data` leave out the missing values, its `layout` has the
shape of the user's whole array, and its `value` is the input that stands for the data in the graphs. Its `support` is
its sample space, and `space` is the same with bounds in the shape of the data, which `shaped` gives to any space.
"""

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pandas.api.types import is_list_like
from pymc.logprob.transforms import Transform
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.extra_ops import CumOp

from pymc_scores.backend.compiled import compile_function, evaluate, given
from pymc_scores.backend.graphs import simplified
from pymc_scores.checks.density import check_density, require_proper
from pymc_scores.checks.independence import is_coupled
from pymc_scores.checks.reach import within_reach
from pymc_scores.checks.support import find_support
from pymc_scores.errors import ScoreError, inside_graph
from pymc_scores.graph.automatic import automatic_priors, without_automatic_priors
from pymc_scores.graph.censoring import with_tails_as_censored
from pymc_scores.graph.certificate import Assignment
from pymc_scores.graph.density import DensityGraph
from pymc_scores.graph.factors import Factors, Observed, ParameterVector
from pymc_scores.graph.families import family
from pymc_scores.graph.latents import SERIES
from pymc_scores.graph.model import Model, as_pymc_model, built_bambi, is_bambi, named_column
from pymc_scores.graph.operations import depends_on, has_break, predictors
from pymc_scores.graph.reading import read_model, with_imputed_coordinates
from pymc_scores.graph.rows import as_steps, dimensions_of
from pymc_scores.graph.surfaces import continued_off_surfaces
from pymc_scores.marginalise.discrete import switchpoint_of
from pymc_scores.marginalise.kalman import latent_series, with_given_states
from pymc_scores.predictive.options import Names, Reading
from pymc_scores.predictive.read.outcomes import Outcome
from pymc_scores.protocol.protocol import Series
from pymc_scores.protocol.timeline import Groups, Timeline
from pymc_scores.results.cautions import has_sorted_column
from pymc_scores.rules import Rule
from pymc_scores.spaces.base import Space
from pymc_scores.spaces.choice import parse_support
from pymc_scores.spaces.responses import named_response
from pymc_scores.spaces.surface import Surface
from pymc_scores.validation import for_variable, require_known

# The longest multivariate Normal or Student t observation that each kind of score takes, since it needs a dense matrix.
MAX_DENSE = {"prequential": 2000, "joint": 5000}
SERIES_SLACK = 2  # a latent series may differ in length from the rows by this much, as the steps of a random walk do


@dataclass(frozen=True, eq=False)
class Candidate:
    """One model, with all that has been read from it."""

    model: Model  # the user's own, which is never changed
    kind: str  # of the score: "prequential" or "joint"
    names: list[str]  # of the observed variables that are scored
    written: Factors  # the log density as the user wrote it
    # The same density made ready for scoring. It wraps angles into its own range, and extends off a simplex or a
    # sphere. For a prequential score, a series is a product of one-step conditionals.
    factors: Factors
    responses: dict[str, Transform | None]  # from response=: the function of the common response that each variable is
    stated: dict[str, Space]  # from support=, for the variables that are not such a function
    groups: Groups  # from groups=: which rows form one step
    draws: np.ndarray | None = None  # a few parameter vectors from the user's fit

    # The rest is filled in once all the models agree on a rule, a sample space and a scale.
    outcomes: list[Outcome] = field(default_factory=list)  # how each variable is scored
    warnings: list[str] = field(default_factory=list)
    unit_warnings: list[str] = field(default_factory=list)  # about units, to be shown only if the terms have no weights
    notes: list[str] = field(default_factory=list)

    @property
    def observed(self) -> dict[str, Observed]:
        return {o.name: o for o in self.factors.observed}

    @property
    def scored(self) -> list[Observed]:
        return [o for o in self.factors.observed if o.name in self.names]

    @property
    def latents(self) -> list[str]:
        return [p.name for p in self.factors.parameters if p.role == "latent"]

    @property
    def size(self) -> int:
        """The number of parameters, without latents."""
        return sum(p.size for p in self.factors.parameters if p.role != "latent")

    @property
    def n_values(self) -> int:
        """The number of observed values that are scored."""
        return sum(o.data.size for o in self.scored)

    @cached_property
    def initial_rows(self) -> int:
        """How many first rows of a series depend on the prior of its initial state.

        That is the size of the state in a state-space model, the order of an autoregression, and 1 for a random walk or
        a diffusion. A GARCH has none, since its initial volatility is an ordinary parameter.
        """
        sizes = [system.size for _, _, system in latent_series(self.factors, self.names)]
        for o in self.written.observed:
            if o.state_space:
                sizes.append(o.state_space.size)
            if o.dist is not None and o.data.ndim == 1 and family(o.dist) in SERIES and family(o.dist) != "GARCH11":
                sizes.append(getattr(o.dist.owner.op, "ar_order", 1))
        return max(sizes, default=0)

    @cached_property
    def vector(self) -> ParameterVector:
        """All the free variables as one unconstrained vector, theta."""
        return ParameterVector(self.factors)

    @cached_property
    def probes(self) -> np.ndarray:
        """A few values of theta at which to inspect the densities: the user's draws, or points near the initial one."""
        if self.draws is not None:
            return self.draws
        vector = self.vector
        observed = self.factors.observed
        (total,) = vector.bind([pt.add(0.0, *(o.logp.sum() for o in observed))])
        function = compile_function([vector.theta, *(o.value for o in observed)], [total], stable=True)
        # `given` fixes the data and leaves theta free. `within_reach` then draws each point back towards the initial
        # one, until no single parameter's move changes the log likelihood wildly.
        log_likelihood = given(function, vector.initial, *(o.data for o in observed))
        return within_reach(vector.probes, vector.initial, lambda theta: log_likelihood(theta)[0], self.n_values)

    @cached_property
    def timeline(self) -> Timeline:
        """Which of the scored rows are not missing, and which of them form a step."""
        present: dict[Hashable, np.ndarray] = {}
        for o in self.scored:
            is_present = present.setdefault(self.dimensions[o.name], np.zeros(o.n_rows, bool))
            is_present[o.rows] = True
        groups = named_column(self.model, self.groups) if isinstance(self.groups, str) else self.groups
        return Timeline(present, groups)

    @cached_property
    def dimensions(self) -> dict[str, Hashable]:
        """The leading dimension of each observed variable. Variables that have the same one share their rows."""
        return dict(zip(self.observed, dimensions_of(self.factors.observed)))

    def steps_of(self, o: Observed) -> Callable[[np.ndarray], np.ndarray]:
        """A function from an order of all the rows to the step of each of this variable's rows. It can be pickled."""
        return partial(self.timeline.steps_of, self.dimensions[o.name], o.rows, o.n_rows)

    @cached_property
    def series(self) -> Series | None:
        """Why the order of the rows is part of the model, or None if the rows may be shuffled.

        The reason `is_binding` if the rows can be predicted in one order only. It `is_filtered` if it is a latent
        series that a filter can integrate out, provided that the rows come singly and in their own order.
        """
        return self._observed_series() or self._latent_series()

    def _observed_series(self) -> Series | None:
        """A reason to keep the order because an observed row is predicted from other rows."""
        for o in self.factors.observed:
            # A variable with `gaps` is multivariate and has missing coordinates. In a single vector, those are rows.
            if o.in_time_order or (o.gaps and o.layout.ndim == 1):
                return Series(f"'{o.name}' is a time series", is_binding=True)
        for o in self.factors.observed:
            if o.precedence is None:  # No predictor holds the responses of other rows.
                continue
            # The precedence numbers this variable's rows, so it serves only if they are all the rows of the timeline.
            # The timeline has one offset for each leading dimension of the scored variables.
            has_other_rows = len(self.timeline.offsets) > 1 or len(self.timeline.present) != o.n_rows
            if has_other_rows:
                return Series(f"'{o.name}' is a time series", is_binding=True)
            return Series.of_lags(o.precedence, f"a predictor holds earlier values of '{o.name}'")
        return None

    def _latent_series(self) -> Series | None:
        """A reason to keep the order because a free variable runs along the rows, or is a position in them."""
        parameters = self.factors.parameters
        for p in parameters:
            if family(p.dist) == "DiscreteMarkovChain":
                return Series(f"'{p.name}' is the hidden chain of a time series", is_binding=True)
        if self.groups is None:
            for _, latents, _ in latent_series(self.factors, self.names):
                return Series(f"'{latents[0].name}' is a latent series", is_filtered=True)
        for o in self.factors.observed:
            switchpoint = switchpoint_of(o, self.factors)
            if switchpoint:
                return Series(f"'{switchpoint}' is a position in the rows")
            cumulative_sums = [v for v in ancestors([o.logp]) if v.owner and isinstance(v.owner.op, CumOp)]
            for p in parameters:
                if not p.initial.shape or abs(len(p.initial) - o.n_rows) > SERIES_SLACK:
                    continue
                # The variable is a series if its own prior is one, or if the likelihood reads its cumulative sum.
                readers = [o.logp] if family(p.dist) in SERIES else cumulative_sums
                if depends_on(readers, p.value):
                    return Series(f"'{p.name}' is a latent series")
        return None

    @property
    def is_sorted_by_predictor(self) -> bool:
        """Whether the rows are sorted by some continuous predictor."""
        for o in self.written.observed:
            for table in predictors([o.logp], len(o.data)):
                if table.dtype.kind == "f" and has_sorted_column(table):
                    return True
        return False

    @cached_property
    def densities(self) -> dict[str, DensityGraph]:
        """Each hand-written density, split into the smallest observations that are independent."""
        found = {}
        for o in self.factors.observed:
            if o.support.declared:
                continue
            fixed = {other.value: pt.constant(other.data) for other in self.factors.observed if other is not o}
            logp = clone_replace(self.vector.bind([o.logp])[0], fixed)
            # Sum over more and more of the last axes, until no term depends on the values of another.
            for ndim in range(logp.ndim, -1, -1):
                summed = logp.sum(axis=list(range(ndim, logp.ndim))) if ndim < logp.ndim else logp
                found[o.name] = DensityGraph(o.name, summed, o.value, o.data, [self.vector.theta])
                if not is_coupled(found[o.name], [self.probes[0]], o.space):
                    break
        return found

    @cached_property
    def supports(self) -> dict[str, Space]:
        """The sample space of each observed variable under this model alone.

        That of a hand-written density comes from support=, or else is found by evaluating the density.
        """
        supports = {name: o.space for name, o in self.observed.items()}
        for name, density in self.densities.items():
            o = self.observed[name]
            if name in self.stated:
                supports[name] = o.shaped(replace(self.stated[name], obstacle=o.support.obstacle))
            else:
                # The checks take a point as a sequence of parameters. The new axis makes theta the only one.
                supports[name] = o.shaped(find_support(density, list(self.probes[:, None]), o.space))
        return supports

    def point_at(self, theta: np.ndarray) -> Assignment:
        """A value for each input of the graphs: the free variables at `theta`, on their own scales, and the data."""
        values = [p.value for p in self.factors.parameters]
        data = {o.value: o.data for o in self.factors.observed}
        at_theta = evaluate(self.vector.bind(values), {self.vector.theta: theta} | data)
        return dict(zip(values, at_theta)) | data

    def updated(self, **changes: Any) -> Self:
        """A copy with these fields changed. Unlike `dataclasses.replace`, it keeps the cached properties."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def check(self, rules: Mapping[str, Rule], thetas: np.ndarray | None = None) -> list[str]:
        """Refuse a density on which its rule is not proper, or whose normaliser is missing. Return notes for the user.

        `rules` holds the rule of each scored variable. A hand-written density is examined at the parameter vectors
        `thetas`, or else at the `probes`.
        """
        notes = []
        points = []
        if self.densities:
            thetas = self.probes if thetas is None else thetas
            points = list(thetas[:, None])
        for name, o in self.observed.items():
            rule = rules.get(name)
            support = self.supports[name]
            notes += check_density(name, support, rule, self.densities.get(name), points, is_likelihood=True)
            if isinstance(support, Surface):
                notes += self._rounding_notes(name, support)
            # A local rule or a joint score varies the value inside the densities of the variables that depend on it.
            # The other scores predict it before those variables are seen.
            if rule and (rule.is_local or self.kind == "joint"):
                require_proper(name, self._obstacle_in_children(o), rule)
        return notes

    def _rounding_notes(self, name: str, surface: Surface) -> list[str]:
        """Notes on shares or directions that were rounded off their simplex or sphere. The joint score refuses them."""
        (as_given,) = (o.data for o in self.written.observed if o.name == name)
        notes = surface.rounding_notes(name, as_given)
        if notes and self.kind == "joint":
            raise ScoreError(
                f"The rows of '{name}' are rounded, and the draws were fitted to them as they stand. Divide each row "
                f"by its {surface.radii}, and sample again."
            )
        return notes

    def _obstacle_in_children(self, parent: Observed) -> str | None:
        """Why the density of another observed variable is not smooth in this one, or None if all of them are."""
        for child in self.factors.observed:
            if child is parent or not depends_on([child.logp], parent.value):
                continue
            if child.support.obstacle and not child.support.discrete:
                return f"is a parent of '{child.name}', which {child.support.obstacle}"
            inputs = child.dist.owner.inputs if child.dist is not None and child.support.declared else [child.logp]
            # A distribution's inputs include some that are not tensors, such as its random generator.
            tensors = [simplified(v) for v in inputs if hasattr(v.type, "broadcastable")]
            if not parent.support.discrete and has_break(tensors, parent.value):
                return f"enters the density of '{child.name}' through a kink or a jump"
        return None


type Candidates = dict[Hashable, Candidate]


def read_candidate(name: Hashable, model: Model, reading: Reading) -> Candidate:
    """Read one model under the user's options. Later changes to the model do not reach the candidate's graphs."""
    model = built_bambi(model) if is_bambi(model) else model
    response = (reading.response or {}).get(name)
    potentials = (reading.potentials or {}).get(name)
    with inside_graph([rv.name for rv in as_pymc_model(model).observed_RVs]):
        # A hand-written likelihood that is in fact a tail probability is read as censored rows.
        written = with_tails_as_censored(read_model(model, potentials, MAX_DENSE[reading.kind]))
        # A comparison may replace the priors that Bambi chose automatically, except those named in `kept_priors`.
        if reading.kept_priors is not None:
            written = without_automatic_priors(written, automatic_priors(model), reading.kept_priors)
        names = _scored_names([o.name for o in written.observed], reading.var_names)
        require_known(response, "response", names)
        responses: dict[str, Transform | None] = {}
        stated = {}
        for o in written.observed:
            if o.name in names:
                responses[o.name] = None if o.is_censored else named_response(for_variable(response, o.name, None))
            # A single support= is meant for the scored variables only, but a dict may name any variable.
            may_have_support = o.name in names or isinstance(reading.support, Mapping)
            support = for_variable(reading.support, o.name, None) if may_have_support else None
            if support is not None and not responses.get(o.name) and not o.is_censored:
                stated[o.name] = _checked_against(o, parse_support(support))
            if o.state_space and reading.kind == "joint":
                raise ScoreError(
                    f"'{o.name}' is a state-space model, which has no joint score. Use the prequential score."
                )
        observed = [_with_wrapped_angles(o, stated.get(o.name, o.support)) for o in written.observed]
        # A density on a simplex or a sphere is extended off it, so that it has a derivative in each coordinate.
        factors = continued_off_surfaces(replace(written, observed=observed), stated)
        if reading.kind != "joint":
            # The prequential score needs the density of each row given the earlier ones. These three rewrites give it
            # for multivariate rows with missing values, for known series such as pm.AR, and for state-space models.
            factors = with_imputed_coordinates(factors)
            factors = as_steps(factors)
            factors = with_given_states(factors)
    return Candidate(model, reading.kind, names, written, factors, responses, stated, reading.groups)


def _checked_against(observed: Observed, stated: Space) -> Space:
    """The sample space from support=, unless it contradicts the variable's data type or distribution."""
    own = observed.support
    if not own.declared and observed.data.dtype.kind != "f" and not stated.discrete:
        raise ScoreError(
            f"'{observed.name}' is stored as integers, so its density has no derivative in it. Pass the data as floats."
        )
    has_other_geometry = stated.kind in ("circular", "simplex", "sphere") and stated.kind != own.kind
    if own.declared and (stated.discrete != own.discrete or has_other_geometry):
        raise ScoreError(
            f"support= contradicts the distribution of '{observed.name}', which lives on {own}. Drop it, or "
            "change the likelihood."
        )
    return stated


def _with_wrapped_angles(observed: Observed, space: Space) -> Observed:
    """The variable with a density that wraps angles into its own range first, so that data from 0 to 2π are allowed."""
    if space.kind != "circular" or np.array_equal(space.canonical(observed.data), observed.data):
        return observed
    # The value is replaced by a function of itself, so a placeholder stands in for it in between.
    placeholder = observed.value.type()
    logp = clone_replace(observed.logp, {observed.value: placeholder})
    logp = clone_replace(logp, {placeholder: space.canonical(observed.value)})
    return replace(observed, logp=logp)


def _scored_names(observed: list[str], var_names: Names) -> list[str]:
    """The names in var_names= as a list, or those of all the observed variables if it is None."""
    names: list[Any]
    if var_names is None:
        names = observed
    elif is_list_like(var_names):
        names = list(var_names)
    else:
        names = [var_names]
    if not names or not all(isinstance(name, str) and name in observed for name in names):
        raise ScoreError(f"var_names={var_names!r} must name some of the observed variables, {observed}.")
    return names
