"""The likelihood as a graph of any chosen rows, and of the values in those rows."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from pymc_scores.backend.compiled import evaluate
from pymc_scores.backend.graphs import simplified
from pymc_scores.backend.interpreter import NumPyFunction
from pymc_scores.checks.independence import reads_other_rows
from pymc_scores.errors import ScoreError
from pymc_scores.graph.centring import with_optional_centring
from pymc_scores.graph.certificate import misread, random_points, same_density
from pymc_scores.graph.factors import Factors, Marginal, Observed, ParameterVector
from pymc_scores.graph.families import ROUGH_PAST
from pymc_scores.graph.operations import depends_on
from pymc_scores.graph.series import one_step_conditionals, whole_density
from pymc_scores.graph.slicing import Slicer


@dataclass(frozen=True, eq=False)
class RowTerm:
    """One observed variable's part of the likelihood, as a function of `theta`, `rows` and `value`."""

    observed: Observed
    rows: Variable
    value: Variable
    logp: Variable
    curvature: Variable | None = None  # the diagonal of this term's Hessian in `value`, if in closed form
    total: Variable | None = None  # see Marginal
    alone: Variable | None = None

    @property
    def needs_history(self) -> bool:
        """Whether `rows` must begin at the first step."""
        return bool(self.logp.ndim and self.observed.marginal and self.observed.marginal.needs_history)

    @property
    def arrivals(self) -> Variable | None:
        """The input that gives the step of every row, if the density reads it: see `Marginal`."""
        return self.observed.marginal.arrivals if self.logp.ndim and self.observed.marginal else None

    @property
    def is_series(self) -> bool:
        return self.needs_history or self.observed.is_stepped


@dataclass(frozen=True, eq=False)
class RowGraph:
    vector: ParameterVector
    terms: list[RowTerm]
    prior: Variable
    whole: bool = False  # whether the rows depend on each other, and are only ever taken all at once

    @property
    def inputs(self) -> list[Variable]:
        pairs = [v for term in self.terms for v in (term.rows, term.value)]
        return pairs + [term.arrivals for term in self.terms if term.arrivals is not None]


def joint_graph(factors: Factors) -> RowGraph:
    """The whole log likelihood, to be differentiated in each value with all the others held fixed."""
    densities = [whole_density(o) for o in factors.observed]
    factors = replace(factors, observed=[replace(o, logp=logp) for o, (logp, _) in zip(factors.observed, densities)])
    curvatures = [curvature for _, curvature in densities]
    values = [o.value for o in factors.observed]
    by_rows = all(o.logp.ndim for o in factors.observed) and not depends_on(factors.prior_terms, *values)
    if by_rows and _entangled(factors) is None:
        return _certified(_sliced(factors, curvatures), factors)
    vector = ParameterVector(factors)
    terms = [
        RowTerm(o, pt.lvector(), o.value, vector.bind([o.logp.sum()])[0], c if c is None else vector.bind([c])[0])
        for o, c in zip(factors.observed, curvatures)
    ]
    return RowGraph(vector, terms, _prior(factors, vector), whole=True)


def sequential_graph(factors: Factors, scored: list[str], together: bool = True) -> RowGraph:
    """The log density of each row given the rows before it.

    If `together`, a variable reads its parents' values from the arguments, so they must come with the same rows.
    """
    while (tangle := _obstruction(factors)) is not None:
        culprit, message = tangle
        ancestors = [o.value for o in factors.observed if o.name in scored]
        if culprit.name in scored or depends_on([culprit.logp], *ancestors):
            raise ScoreError(message)
        factors = factors.conditioned_on(culprit)
    curvatures = [whole_density(o)[1] if o.logp.ndim and not o.is_stepped else None for o in factors.observed]
    return _certified(_sliced(with_optional_centring(factors), curvatures, together), factors)


def as_steps(factors: Factors) -> Factors:
    """The factors with each known series as its one-step conditionals."""
    stepped = []
    for o in factors.observed:
        if o.marginal is None and not o.is_stepped and (conditionals := one_step_conditionals(o)) is not None:
            points = random_points(factors)
            is_by_row = evaluate([conditionals], points[0])[0].shape[:1] == o.data.shape[:1]
            if not (is_by_row and same_density(conditionals.sum(), o.logp.sum(), points)):
                raise ScoreError(
                    f"The one-step conditionals of '{o.name}' do not add up to its log density. Return one log "
                    "density for each row, with its constants, from the function given to pms.register_conditionals."
                )
            is_held_fixed = o.support.obstacle == ROUGH_PAST
            support = replace(o.support, obstacle=None) if is_held_fixed else o.support
            stepped.append(
                replace(o, logp=simplified(conditionals), support=support, in_time_order=True, is_stepped=True)
            )
    return factors.without([], stepped)


def with_rows_untangled(factors: Factors) -> Factors:
    """Rows that cannot be taken one at a time each get an equal share of their variable's whole log density.

    That serves where only the total counts, and no row is predicted.
    """
    if _obstruction(factors) is None:
        return factors
    shared = []
    data = {o.value: pt.constant(o.data) for o in factors.observed}
    for o in factors.observed:
        rows, value = o.new_rows()
        share = clone_replace(o.logp.sum(), data) / len(o.data)
        shared.append(replace(o.with_marginal(Marginal(rows, value, pt.alloc(share, rows.shape[0]))), gaps=False))
    priors = replace(factors, observed=[]).substituted(data)
    return replace(priors, observed=shared)


def _obstruction(factors: Factors) -> tuple[Observed, str] | None:
    """A variable that cannot be taken a row at a time, and why."""
    unknown = (
        "The rows of '{}' depend on each other, and their one-step conditionals are not known. If they are "
        "independent, return one log density for each row. Otherwise supply the conditionals with "
        "pms.register_conditionals, or use the joint score."
    )
    for o in factors.observed:
        if o.gaps:
            return o, (
                f"'{o.name}' is a series or a multivariate variable with missing coordinates, which the "
                "prequential score cannot step over. Drop the incomplete rows, write a Gaussian series as one "
                "pm.MvNormal, or use the joint score."
            )
        if o.logp.ndim == 0 and o.marginal is None:
            return o, unknown.format(o.name)
        if depends_on(factors.prior_terms, o.value):
            return o, (
                f"A prior depends on the observed variable '{o.name}', so all its rows are seen before the "
                "first is predicted. Leave it out of var_names, or use the joint score."
            )
    pair = _entangled(factors)
    if pair is None:
        return None
    parent, child = pair
    return parent, unknown.format(parent.name) if parent is child else (
        f"A row of '{child.name}' depends on other rows of '{parent.name}' than its own, so the two cannot be "
        f'predicted in step. Condition on the parent with var_names=["{child.name}"], or use the joint score.'
    )


def _entangled(factors: Factors) -> tuple[Observed, Observed] | None:
    """A pair (parent, child), possibly twice the same, in which a row's density reads another row's value."""
    dimensions = dimensions_of(factors.observed)
    rng = np.random.default_rng(0)
    vector = ParameterVector(factors)
    for child, child_dimension in zip(factors.observed, dimensions):
        for parent, parent_dimension in zip(factors.observed, dimensions):
            if not depends_on([child.logp], parent.value) or (parent is child and _needs_no_probe(child)):
                continue
            if parent_dimension != child_dimension or (child.marginal and child.marginal.needs_history):
                return parent, child
            if np.array_equal(parent.rows, child.rows):
                slicer = Slicer(pt.lvector(), len(child.data), {parent.value: parent.new_rows()[1]})
                if not depends_on([slicer.take(child.logp)], parent.value):
                    continue
            others = {o.value: pt.constant(o.data) for o in factors.observed if o is not parent}
            density = NumPyFunction([vector.theta, parent.value], clone_replace(vector.bind([child.logp]), others))
            for theta in vector.initial + rng.uniform(-0.2, 0.2, (2, vector.size)):
                log_density = partial(_first_output, density, theta)
                if reads_other_rows(log_density, parent.data, parent.space, parent.rows, child.rows):
                    return parent, child
    return None


def _first_output(function: NumPyFunction, *arguments: np.ndarray) -> np.ndarray:
    return function(*arguments)[0]


def _needs_no_probe(o: Observed) -> bool:
    """A marginal has its own treatment, and a batch axis of one of PyMC's distributions is independent."""
    if o.marginal is not None:
        return True
    if o.dist is None or o.gaps or not o.support.declared:
        return False
    return getattr(o.dist.owner.op, "ndim_supp", o.dist.ndim) < o.dist.ndim  # a transposed distribution has none


def _certified(graph: RowGraph, factors: Factors) -> RowGraph:
    """A marginal is left out: it was a graph of any rows when its own certificate was made."""
    vector = graph.vector
    plain = [term for term in graph.terms if term.observed.marginal is None]
    ours = sum((term.logp.sum() for term in plain), graph.prior)
    theirs = pt.add(0.0, *vector.bind([*factors.prior_terms, *(term.observed.logp.sum() for term in plain)]))
    point = {vector.as_written: np.ones(vector.size, bool)} | {o.value: o.data for o in factors.observed}
    for term in graph.terms:
        order = np.arange(len(term.observed.data))[::-1]
        point |= {term.rows: order, term.value: term.observed.data[order]}
    if not same_density(ours, theirs, [point | {vector.theta: vector.probes[0]}], are_stable=True):
        raise misread(factors.observed[0].name)
    return graph


def _sliced(factors: Factors, curvatures: list[Variable | None], together: bool = True) -> RowGraph:
    vector = ParameterVector(factors)
    observed = factors.observed
    dimensions = dimensions_of(observed)
    rows, values = zip(*((o.marginal.rows, o.marginal.value) if o.marginal else o.new_rows() for o in observed))
    # Where slicing stops short of a value, its rows are put back among the data.
    refilled = {o.value: pt.constant(o.data)[r].set(v) for o, r, v in zip(observed, rows, values)}
    fixed = {o.value: pt.constant(o.data) for o in observed}
    terms = []
    for o, own_rows, value, dimension, curvature in zip(observed, rows, values, dimensions, curvatures):
        m = o.marginal
        if m is not None:
            graphs = {"logp": m.logp, "total": m.total, "alone": m.alone}
        else:
            in_step = {
                other.value: other_value
                for other, other_value, other_dimension in zip(observed, values, dimensions)
                if other_dimension == dimension
                and not (other.marginal and other.marginal.needs_history)
                and np.array_equal(other.rows, o.rows)
                and (together or other is o)
            }
            slicer = Slicer(own_rows, len(o.data), in_step)
            graphs = {
                "logp": slicer.take(o.logp),
                "curvature": None if curvature is None else slicer.take(simplified(curvature)),
            }
        graphs = {name: graph for name, graph in graphs.items() if graph is not None}
        bound = clone_replace(
            vector.bind(list(graphs.values())), refilled if together else fixed | {o.value: refilled[o.value]}
        )
        terms.append(RowTerm(o, own_rows, value, **dict(zip(graphs, bound))))
    return RowGraph(vector, terms, _prior(factors, vector))


def _prior(factors: Factors, vector: ParameterVector) -> Variable:
    return sum(vector.bind(factors.prior_terms), vector.hierarchy_terms)


def dimensions_of(observed: list[Observed]) -> list[Hashable]:
    """Variables advance together if their leading axes are equally long and not named differently."""

    def key(o: Observed) -> Hashable:
        names = {other.dim for other in observed if other.n_rows == o.n_rows} - {None}
        return o.n_rows, o.dim if len(names) > 1 else None

    return [key(o) for o in observed]
