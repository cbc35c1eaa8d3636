"""Write a model's likelihood as a graph of any chosen rows of the data, and of the values in those rows.

A row is one entry along the first axis of an observed variable. PyMC's log density covers all the rows at once, but a
score needs a few at a time, and needs to vary their values. So each observed variable gets two new inputs: `rows`, a
vector of indices, and `value`, the values in those rows. The parameters become one unconstrained vector, `theta`.

There is a graph for each of the two scores:

- `sequential_graph` gives the log density of each row given the rows before it. It serves the prequential score, which
  predicts the rows one after another, and the Bayes factors.
- `joint_graph` gives the joint log density. It serves the joint score, which judges each value given all the others.

Rows are *entangled* if the log density of one reads the value of another. One observed variable is the *parent* of
another, its *child*, if the child's distribution depends on it. A variable has a `marginal` if latent variables were
integrated out of it, and that is a graph of any rows already.

An observed variable's `data` leave out any missing rows. Its attribute `rows`, unlike the input of that name, is a
fixed array: the row of the user's array that each row of `data` comes from. Its `support` is its sample space, and
`space` is the same with bounds in the shape of `data`. The support is `declared` unless it was guessed for a
hand-written density, and its `obstacle` is any feature of the density, such as a kink, that rules out a local score.
"""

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

PROBE_JITTER = 0.2  # rows are tested for entanglement at random parameters up to this far from the initial ones
N_PROBES = 2  # the number of such parameter vectors


@dataclass(frozen=True, eq=False)
class RowTerm:
    """One observed variable's part of the likelihood, as graphs of `theta`, `rows` and `value`."""

    observed: Observed
    rows: Variable
    value: Variable
    logp: Variable  # its first axis runs over `rows`, unless it is one number for all of them
    curvature: Variable | None = None  # the diagonal of this term's Hessian in `value`, if it has a closed form
    total: Variable | None = None  # from a marginal: a cheaper graph for a weighted sum of `logp`
    alone: Variable | None = None  # from a marginal: the log density of each row without the rest of its group

    @property
    def needs_history(self) -> bool:
        """Whether each row is conditioned on those before it in `rows`, which must then list all the earlier rows."""
        marginal = self.observed.marginal
        return self.logp.ndim > 0 and marginal is not None and marginal.needs_history

    @property
    def arrivals(self) -> Variable | None:
        """The input that gives the step at which each row of the data is seen, if the density reads it."""
        return self.observed.marginal.arrivals if self.logp.ndim and self.observed.marginal else None

    @property
    def is_series(self) -> bool:
        """Whether `logp` holds the density of each row given earlier rows."""
        return self.needs_history or self.observed.is_stepped


@dataclass(frozen=True, eq=False)
class RowGraph:
    """A whole model: its parameter vector, a term for each observed variable, and its log prior."""

    vector: ParameterVector
    terms: list[RowTerm]
    prior: Variable
    whole: bool = False  # whether the rows depend on each other, and are only ever taken all at once

    @property
    def inputs(self) -> list[Variable]:
        """The `rows` and the `value` of each term in turn, and then the `arrivals` of those that read them."""
        pairs = [v for term in self.terms for v in (term.rows, term.value)]
        return pairs + [term.arrivals for term in self.terms if term.arrivals is not None]


def joint_graph(factors: Factors) -> RowGraph:
    """The joint log density, to be differentiated in each observed value with all the others held fixed.

    If the rows are independent, the graph takes any of them. Otherwise it is `whole`, with a total for each variable.
    """
    observed = []
    curvatures = []
    for o in factors.observed:
        logp, curvature = whole_density(o)  # The curvature is None unless it has a closed form.
        observed.append(replace(o, logp=logp))
        curvatures.append(curvature)
    factors = replace(factors, observed=observed)
    has_term_for_each_row = all(o.logp.ndim > 0 for o in observed)
    prior_reads_data = depends_on(factors.prior_terms, *(o.value for o in observed))
    if has_term_for_each_row and not prior_reads_data and _entangled_pair(factors) is None:
        return _checked(_sliced(factors, curvatures), factors)

    vector = ParameterVector(factors)  # Its `bind` rewrites graphs of the parameters as graphs of `theta`.
    terms = []
    for o, curvature in zip(observed, curvatures):
        (logp,) = vector.bind([o.logp.sum()])
        if curvature is not None:
            (curvature,) = vector.bind([curvature])
        unused_rows = pt.lvector()
        terms.append(RowTerm(o, unused_rows, o.value, logp, curvature))
    return RowGraph(vector, terms, _log_prior(factors, vector), whole=True)


def sequential_graph(factors: Factors, scored: list[str], together: bool = True) -> RowGraph:
    """The log density of each row given the rows before it.

    `scored` names the observed variables that are to be predicted. If one of those cannot be taken a row at a time, the
    model is refused. Any other such variable is conditioned on in full, unless it depends on a scored one.

    If `together` is set, a child reads its parents' values from their `value` inputs, so that all of a row's values can
    be varied at once. They must then be given the same rows. Otherwise a child reads its parents' data.
    """
    obstruction = _obstruction(factors)
    while obstruction is not None:
        culprit, message = obstruction
        scored_values = [o.value for o in factors.observed if o.name in scored]
        if culprit.name in scored or depends_on([culprit.logp], *scored_values):
            raise ScoreError(message)
        factors = factors.conditioned_on(culprit)
        obstruction = _obstruction(factors)
    # The closed forms of the curvature are those of a joint density. So they do not apply to a series that is stepped,
    # which means that `as_steps` has written it as one-step conditionals.
    curvatures = [whole_density(o)[1] if o.logp.ndim > 0 and not o.is_stepped else None for o in factors.observed]
    # With optional centring, the sampler can switch each hierarchy between its centred and non-centred forms.
    return _checked(_sliced(with_optional_centring(factors), curvatures, together=together), factors)


def as_steps(factors: Factors) -> Factors:
    """The model with the log density of each known series, such as a ``pm.AR``, written as log p(y[t] | y[:t])."""
    stepped = []
    for o in factors.observed:
        if o.marginal is not None or o.is_stepped:
            continue
        conditionals = one_step_conditionals(o)
        if conditionals is None:
            continue
        points = random_points(factors)
        has_term_for_each_row = evaluate([conditionals], points[0])[0].shape[:1] == o.data.shape[:1]
        if not (has_term_for_each_row and same_density(conditionals.sum(), o.logp.sum(), points)):
            raise ScoreError(
                f"The one-step conditionals of '{o.name}' do not add up to its log density. Return one log "
                "density for each row, with its constants, from the function given to pms.register_conditionals."
            )
        # A conditional holds the past fixed, so a kink in its dependence on the past no longer rules out a local score.
        support = replace(o.support, obstacle=None) if o.support.obstacle == ROUGH_PAST else o.support
        stepped.append(replace(o, logp=simplified(conditionals), support=support, in_time_order=True, is_stepped=True))
    return factors.without([], replaced=stepped)


def with_rows_untangled(factors: Factors) -> Factors:
    """A model with the same total log likelihood, whose rows can be taken one at a time.

    If any variable's rows cannot be, every row of every variable gets an equal share of its variable's total. That
    serves a marginal likelihood, where only the total counts and no row is predicted.
    """
    if _obstruction(factors) is None:
        return factors
    data = {o.value: pt.constant(o.data) for o in factors.observed}
    in_shares = []
    for o in factors.observed:
        rows, value = o.new_rows()
        share = clone_replace(o.logp.sum(), data) / len(o.data)
        marginal = Marginal(rows, value, logp=pt.alloc(share, rows.shape[0]))
        in_shares.append(replace(o.with_marginal(marginal), gaps=False))
    priors_at_data = replace(factors, observed=[]).substituted(data)
    return replace(priors_at_data, observed=in_shares)


def _obstruction(factors: Factors) -> tuple[Observed, str] | None:
    """A variable that cannot be taken a row at a time and a message that says why, or None if there is none."""
    for o in factors.observed:
        if o.gaps:  # Some of its coordinates are missing, and are parameters of the model.
            return o, (
                f"'{o.name}' is a series or a multivariate variable with missing coordinates, which the "
                "prequential score cannot step over. Drop the incomplete rows, write a Gaussian series as one "
                "pm.MvNormal, or use the joint score."
            )
        if o.logp.ndim == 0 and o.marginal is None:
            return o, _unknown_conditionals(o.name)
        if depends_on(factors.prior_terms, o.value):
            return o, (
                f"A prior depends on the observed variable '{o.name}', so all its rows are seen before the "
                "first is predicted. Leave it out of var_names, or use the joint score."
            )
    pair = _entangled_pair(factors)
    if pair is None:
        return None
    parent, child = pair
    if parent is child:
        return parent, _unknown_conditionals(parent.name)
    return parent, (
        f"A row of '{child.name}' depends on other rows of '{parent.name}' than its own, so the two cannot be "
        f'predicted in step. Condition on the parent with var_names=["{child.name}"], or use the joint score.'
    )


def _unknown_conditionals(name: str) -> str:
    return (
        f"The rows of '{name}' depend on each other, and their one-step conditionals are not known. If they are "
        "independent, return one log density for each row. Otherwise supply the conditionals with "
        "pms.register_conditionals, or use the joint score."
    )


def _entangled_pair(factors: Factors) -> tuple[Observed, Observed] | None:
    """A pair (parent, child) in which the log density of a row of the child reads another row of the parent.

    The two may be the same variable. The result is None if there is no such pair. Where the graph leaves the question
    open, it is settled by moving some rows of the parent and watching which log densities change.
    """
    dimensions = dimensions_of(factors.observed)
    rng = np.random.default_rng(0)
    vector = ParameterVector(factors)
    for child, child_dimension in zip(factors.observed, dimensions):
        for parent, parent_dimension in zip(factors.observed, dimensions):
            if not depends_on([child.logp], parent.value) or (parent is child and _is_known_untangled(child)):
                continue
            if parent_dimension != child_dimension or _needs_history(child):
                return parent, child
            if _graph_keeps_rows_apart(parent, child):
                continue
            others = {o.value: pt.constant(o.data) for o in factors.observed if o is not parent}
            density = NumPyFunction([vector.theta, parent.value], clone_replace(vector.bind([child.logp]), others))
            for theta in vector.initial + rng.uniform(-PROBE_JITTER, PROBE_JITTER, (N_PROBES, vector.size)):
                log_density = partial(_first_output, density, theta)
                if reads_other_rows(log_density, parent.data, parent.space, parent.rows, child.rows):
                    return parent, child
    return None


def _first_output(function: NumPyFunction, *arguments: np.ndarray) -> np.ndarray:
    return function(*arguments)[0]


def _needs_history(o: Observed) -> bool:
    """Whether integrating latents out has made each row depend on the earlier ones."""
    return o.marginal is not None and o.marginal.needs_history


def _is_known_untangled(o: Observed) -> bool:
    """Whether it is known without a test that the log density of a row reads no other row of the variable's input.

    A marginal is built that way. So is one of PyMC's own distributions, if its first axis runs over independent draws.
    """
    if o.marginal is not None:
        return True
    if o.dist is None or o.gaps or not o.support.declared:
        return False
    # A transposed distribution has no `ndim_supp`, and is not known to have such an axis.
    axes_of_one_draw = getattr(o.dist.owner.op, "ndim_supp", o.dist.ndim)
    return axes_of_one_draw < o.dist.ndim


def _graph_keeps_rows_apart(parent: Observed, child: Observed) -> bool:
    """Whether the graph shows that any rows of the child's log density need only the same rows of the parent."""
    if not np.array_equal(parent.rows, child.rows):
        return False
    _, parent_in_rows = parent.new_rows()
    # The slicer pushes the choice of rows down through the graph, and puts `parent_in_rows` wherever it reaches the
    # parent. So the whole parent is left in the result only if the choice could not be pushed that far.
    slicer = Slicer(pt.lvector(), len(child.data), known={parent.value: parent_in_rows})
    return not depends_on([slicer.take(child.logp)], parent.value)


def _checked(graph: RowGraph, factors: Factors) -> RowGraph:
    """`graph`, after a check that it gives the log density of `factors` when it is passed all the rows in reverse.

    A variable with a marginal is left out, since that graph was checked when it was made and has not been sliced.
    """
    vector = graph.vector
    sliced = [term for term in graph.terms if term.observed.marginal is None]
    ours = sum((term.logp.sum() for term in sliced), start=graph.prior)
    original = pt.add(0.0, *vector.bind([*factors.prior_terms, *(term.observed.logp.sum() for term in sliced)]))
    # Setting `as_written` keeps each hierarchy centred or non-centred as the user wrote it.
    point = {vector.as_written: np.ones(vector.size, bool)} | {o.value: o.data for o in factors.observed}
    for term in graph.terms:
        backwards = np.arange(len(term.observed.data))[::-1]
        point[term.rows] = backwards
        point[term.value] = term.observed.data[backwards]
    point[vector.theta] = vector.probes[0]
    if not same_density(ours, original, [point], are_stable=True):
        raise misread(factors.observed[0].name)
    return graph


def _sliced(factors: Factors, curvatures: list[Variable | None], *, together: bool = True) -> RowGraph:
    """The graph of any rows, for a model whose rows are not entangled. `together` is as in `sequential_graph`."""
    vector = ParameterVector(factors)
    observed = factors.observed
    rows = {}
    values = {}
    for o in observed:
        rows[o], values[o] = (o.marginal.rows, o.marginal.value) if o.marginal else o.new_rows()
    # A part of a graph that cannot be cut down to the chosen rows still reads a whole variable. It gets the data, with
    # the new values put into those rows.
    with_new_values = {o.value: pt.constant(o.data)[rows[o]].set(values[o]) for o in observed}
    data = {o.value: pt.constant(o.data) for o in observed}

    terms = []
    for o, curvature in zip(observed, curvatures):
        if o.marginal is not None:
            graphs = {"logp": o.marginal.logp, "total": o.marginal.total, "alone": o.marginal.alone}
        else:
            in_step = _with_same_rows(o, observed) if together else [o]
            slicer = Slicer(rows[o], len(o.data), known={other.value: values[other] for other in in_step})
            graphs = {"logp": slicer.take(o.logp)}
            if curvature is not None:
                graphs["curvature"] = slicer.take(simplified(curvature))
        graphs = {field: graph for field, graph in graphs.items() if graph is not None}
        whole_values = with_new_values if together else data | {o.value: with_new_values[o.value]}
        finished = clone_replace(vector.bind(list(graphs.values())), whole_values)
        terms.append(RowTerm(o, rows[o], values[o], **dict(zip(graphs, finished))))
    return RowGraph(vector, terms, _log_prior(factors, vector))


def _with_same_rows(variable: Observed, observed: list[Observed]) -> list[Observed]:
    """The variables, this one among them, that are always passed the same rows as this one."""
    dimensions = dict(zip(observed, dimensions_of(observed)))
    on_dimension = [o for o in observed if dimensions[o] == dimensions[variable]]
    return [o for o in on_dimension if not _needs_history(o) and np.array_equal(o.rows, variable.rows)]


def _log_prior(factors: Factors, vector: ParameterVector) -> Variable:
    """The log prior density of `theta`."""
    return sum(vector.bind(factors.prior_terms), start=vector.hierarchy_terms)


def dimensions_of(observed: list[Observed]) -> list[Hashable]:
    """A key for each variable, which is the same for variables whose rows belong to the same units.

    Those are the variables with the same number of rows. But if the user gave such variables several different names
    for their leading dimension, the name must match too.
    """

    def key(o: Observed) -> Hashable:
        names = {other.dim for other in observed if other.n_rows == o.n_rows} - {None}
        name = o.dim if len(names) > 1 else None
        return o.n_rows, name

    return [key(o) for o in observed]
