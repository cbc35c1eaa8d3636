"""One model as it is written: what it observes, on which sample space, and whether it is a series."""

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

MAX_DENSE = {"prequential": 2000, "joint": 5000}


@dataclass(frozen=True, eq=False)
class Candidate:
    model: Model
    kind: str
    names: list[str]  # of the variables scored
    written: Factors
    factors: Factors  # the same, but with angles and shares in canonical form, and series in steps
    responses: dict[str, Transform | None]
    stated: dict[str, Space]  # from support=, for the variables that are not a function of the response
    groups: Groups
    draws: np.ndarray | None = None  # a few parameter vectors from the user's fit
    # Set once the models agree on a rule, a sample space and a scale.
    outcomes: list[Outcome] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unit_warnings: list[str] = field(default_factory=list)  # which weights would cure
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
        return sum(o.data.size for o in self.scored)

    @cached_property
    def initial_rows(self) -> int:
        """How many first rows of a series depend on the prior of its initial state."""
        sizes = [system.size for _, _, system in latent_series(self.factors, self.names)]
        for o in self.written.observed:
            kind = family(o.dist) if o.dist is not None and o.data.ndim == 1 else ""
            sizes += [o.state_space.size] if o.state_space else []
            sizes += [getattr(o.dist.owner.op, "ar_order", 1)] if kind in SERIES and kind != "GARCH11" else []  # type: ignore[union-attr]
        return max(sizes, default=0)

    @cached_property
    def vector(self) -> ParameterVector:
        return ParameterVector(self.factors)

    @cached_property
    def probes(self) -> np.ndarray:
        """Parameter vectors at which to inspect the densities."""
        if self.draws is not None:
            return self.draws
        vector = self.vector
        observed = self.factors.observed
        (total,) = vector.bind([pt.add(0.0, *(o.logp.sum() for o in observed))])
        function = compile_function([vector.theta, *(o.value for o in observed)], [total], stable=True)
        log_likelihood = given(function, vector.initial, *(o.data for o in observed))
        return within_reach(vector.probes, vector.initial, lambda theta: log_likelihood(theta)[0], self.n_values)

    @cached_property
    def timeline(self) -> Timeline:
        present: dict[Hashable, np.ndarray] = {}
        for o in self.scored:
            present.setdefault(self.dimensions[o.name], np.zeros(o.n_rows, bool))[o.rows] = True
        return Timeline(present, named_column(self.model, self.groups) if isinstance(self.groups, str) else self.groups)

    @cached_property
    def dimensions(self) -> dict[str, Hashable]:
        return dict(zip(self.observed, dimensions_of(self.factors.observed)))

    def steps_of(self, o: Observed) -> Callable[[np.ndarray], np.ndarray]:
        """The function from an order to the step of each of a variable's rows. It holds no graph."""
        return partial(self.timeline.steps_of, self.dimensions[o.name], o.rows, o.n_rows)

    @cached_property
    def series(self) -> Series | None:
        parameters = self.factors.parameters
        observed = self.factors.observed
        for o in (o for o in observed if o.in_time_order or (o.gaps and o.layout.ndim == 1)):
            return Series(f"'{o.name}' is a time series", is_binding=True)
        for o in observed:
            if o.precedence is None:
                continue
            if len(self.timeline.offsets) > 1 or len(self.timeline.present) != o.n_rows:
                return Series(f"'{o.name}' is a time series", is_binding=True)
            return Series.of_lags(o.precedence, f"a predictor holds earlier values of '{o.name}'")
        for p in (p for p in parameters if family(p.dist) == "DiscreteMarkovChain"):
            return Series(f"'{p.name}' is the hidden chain of a time series", is_binding=True)
        for _, latents, _ in latent_series(self.factors, self.names) if self.groups is None else ():
            return Series(f"'{latents[0].name}' is a latent series", is_filtered=True)
        for o in observed:
            name = switchpoint_of(o, self.factors)
            if name:
                return Series(f"'{name}' is a position in the rows")
            sums = [v for v in ancestors([o.logp]) if v.owner and isinstance(v.owner.op, CumOp)]
            for p in (p for p in parameters if p.initial.shape and abs(len(p.initial) - o.n_rows) <= 2):
                if depends_on([o.logp] if family(p.dist) in SERIES else sums, p.value):
                    return Series(f"'{p.name}' is a latent series")
        return None

    @property
    def is_sorted_by_predictor(self) -> bool:
        tables = (t for o in self.written.observed for t in predictors([o.logp], len(o.data)) if t.dtype.kind == "f")
        return any(map(has_sorted_column, tables))

    @cached_property
    def densities(self) -> dict[str, DensityGraph]:
        """Each hand-written density, split into the smallest observations that are independent."""
        found = {}
        for o in (o for o in self.factors.observed if not o.support.declared):
            fixed = {other.value: pt.constant(other.data) for other in self.factors.observed if other is not o}
            logp = clone_replace(self.vector.bind([o.logp])[0], fixed)
            for ndim in range(logp.ndim, -1, -1):
                summed = logp.sum(axis=list(range(ndim, logp.ndim))) if ndim < logp.ndim else logp
                found[o.name] = DensityGraph(o.name, summed, o.value, o.data, [self.vector.theta])
                if not is_coupled(found[o.name], [self.probes[0]], o.space):
                    break
        return found

    @cached_property
    def supports(self) -> dict[str, Space]:
        """The sample space of each observed variable, as the model itself sees it."""
        supports = {name: o.space for name, o in self.observed.items()}
        for name, density in self.densities.items():
            o = self.observed[name]
            if name in self.stated:
                supports[name] = o.shaped(replace(self.stated[name], obstacle=o.support.obstacle))
            else:
                supports[name] = o.shaped(find_support(density, list(self.probes[:, None]), o.space))
        return supports

    def point_at(self, theta: np.ndarray) -> Assignment:
        """The value of each parameter, and the data."""
        values = [p.value for p in self.factors.parameters]
        data = {o.value: o.data for o in self.factors.observed}
        return dict(zip(values, evaluate(self.vector.bind(values), {self.vector.theta: theta} | data))) | data

    def updated(self, **changes: Any) -> Self:
        """A copy that keeps what is cached."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def check(self, rules: Mapping[str, Rule], thetas: np.ndarray | None = None) -> list[str]:
        """Refuse a density on which its rule is not proper, or whose normaliser is missing. Returns notes."""
        notes = []
        points = list((self.probes if thetas is None else thetas)[:, None]) if self.densities else []
        for name, o in self.observed.items():
            rule = rules.get(name)
            support = self.supports[name]
            notes += check_density(name, support, rule, self.densities.get(name), points, is_likelihood=True)
            notes += self._rounding_notes(name, support) if isinstance(support, Surface) else []
            if rule and (rule.is_local or self.kind == "joint"):  # the others predict it before its children
                require_proper(name, self._obstacle_in_children(o), rule)
        return notes

    def _rounding_notes(self, name: str, surface: Surface) -> list[str]:
        (as_given,) = (o.data for o in self.written.observed if o.name == name)
        notes = surface.rounding_notes(name, as_given)
        if notes and self.kind == "joint":
            raise ScoreError(
                f"The rows of '{name}' are rounded, and the draws were fitted to them as they stand. Divide each row "
                f"by its {surface.radii}, and sample again."
            )
        return notes

    def _obstacle_in_children(self, parent: Observed) -> str | None:
        """Why another variable's density is not smooth in this one, if it is not."""
        for child in (o for o in self.factors.observed if o is not parent and depends_on([o.logp], parent.value)):
            if child.support.obstacle and not child.support.discrete:
                return f"is a parent of '{child.name}', which {child.support.obstacle}"
            inputs = child.dist.owner.inputs if child.dist is not None and child.support.declared else [child.logp]
            tensors = [simplified(v) for v in inputs if hasattr(v.type, "broadcastable")]
            if not parent.support.discrete and has_break(tensors, parent.value):
                return f"enters the density of '{child.name}' through a kink or a jump"
        return None


type Candidates = dict[Hashable, Candidate]


def read_candidate(name: Hashable, model: Model, reading: Reading) -> Candidate:
    """A private copy of the model as it stands now."""
    model = built_bambi(model) if is_bambi(model) else model
    response = (reading.response or {}).get(name)
    potentials = (reading.potentials or {}).get(name)
    with inside_graph([rv.name for rv in as_pymc_model(model).observed_RVs]):
        written = with_tails_as_censored(read_model(model, potentials, MAX_DENSE[reading.kind]))
        if reading.kept_priors is not None:
            written = without_automatic_priors(written, automatic_priors(model), reading.kept_priors)
        names = _scored_names([o.name for o in written.observed], reading.var_names)
        require_known(response, "response", names)
        responses = dict[str, Transform | None]()
        stated = {}
        for o in written.observed:
            if o.name in names:
                responses[o.name] = None if o.is_censored else named_response(for_variable(response, o.name, None))
            is_meant = o.name in names or isinstance(reading.support, Mapping)
            support = for_variable(reading.support, o.name, None) if is_meant else None
            if support is not None and not responses.get(o.name) and not o.is_censored:
                stated[o.name] = _checked_against(o, parse_support(support))
            if o.state_space and reading.kind == "joint":
                raise ScoreError(
                    f"'{o.name}' is a state-space model, which has no joint score. Use the prequential score."
                )
        observed = [_reading_canonical(o, stated.get(o.name, o.support)) for o in written.observed]
        factors = continued_off_surfaces(replace(written, observed=observed), stated)
        factors = factors if reading.kind == "joint" else with_given_states(as_steps(with_imputed_coordinates(factors)))
    return Candidate(model, reading.kind, names, written, factors, responses, stated, reading.groups)


def _checked_against(observed: Observed, stated: Space) -> Space:
    own = observed.support
    if not own.declared and observed.data.dtype.kind != "f" and not stated.discrete:
        raise ScoreError(
            f"'{observed.name}' is stored as integers, so its density has no derivative in it. Pass the data as floats."
        )
    if own.declared and (
        stated.discrete != own.discrete or own.kind != stated.kind in ("circular", "simplex", "sphere")
    ):
        raise ScoreError(
            f"support= contradicts the distribution of '{observed.name}', which lives on {own}. Drop it, or "
            "change the likelihood."
        )
    return stated


def _reading_canonical(observed: Observed, space: Space) -> Observed:
    """The variable with a density that takes the data as the user holds them, such as angles from 0 to 2π."""
    if space.kind != "circular" or np.array_equal(space.canonical(observed.data), observed.data):
        return observed
    fresh = observed.value.type()
    logp = clone_replace(
        clone_replace(observed.logp, {observed.value: fresh}), {fresh: space.canonical(observed.value)}
    )
    return replace(observed, logp=logp)


def _scored_names(observed: list[str], var_names: Names) -> list[str]:
    names = observed if var_names is None else list(var_names) if is_list_like(var_names) else [var_names]
    if not names or not all(isinstance(name, str) and name in observed for name in names):
        raise ScoreError(f"var_names={var_names!r} must name some of the observed variables, {observed}.")
    return names  # type: ignore[return-value]
