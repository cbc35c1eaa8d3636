"""Build the likelihood that is left when a latent with one element for each row, or each group, is integrated out.

In y[i] ~ f(z[g[i]]), row i reads only the element g[i] of the latent z. That element, with the rows that read it, is a
*unit*. If the elements are independent given the parameters, the integral over z splits into one small integral for
each unit. This file recognises that form in a model's PyTensor graphs, and builds the graphs of those integrals.

Each integral is a weighted sum over *nodes*, which a *rule* supplies: all the states of a discrete latent, or the
quadrature points of a continuous one. Several latents with the same units are summed over together. The result is a
`Marginal`: the integrated log likelihood, as a graph of any choice of rows and of the values in those rows.

Each latent is a `Parameter`, and each observed variable an `Observed`. Both have a symbolic input `value` and a log
density `logp`. A latent's `initial` is an array of its initial values. An observed variable's `data` leave out missing
values, and `rows` gives the user's row number for each of their rows. Its `marginal` is None unless some latent has
already been integrated out of its likelihood.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_scores.backend.compiled import evaluate
from pymc_scores.backend.graphs import simplified, vectorised
from pymc_scores.graph.factors import Factors, Marginal, Observed, Parameter
from pymc_scores.graph.operations import by_row, dependents, depends_on, unsummed
from pymc_scores.graph.slicing import Slicer, members_of
from pymc_scores.spaces.interval import REAL

UNROLLED = 8  # With no more states than this, each gets a graph of its own, in which a term such as 0·λ simplifies.
_ELEMENTWISE_OPS = ("Elemwise", "CheckParameterValue", "XLogY", "XLog1PY", "SpecifyShape")

# A rule takes the log integrand of some units, the inputs that stand for their latents, and the indices of those units.
# It returns the nodes of each latent, and the log weights of the nodes: a graph, or 0 for a plain sum over states.
type Quadrature = Callable[[Variable, list[Variable], Variable], tuple[list, Variable | float]]


@dataclass(frozen=True, eq=False)
class RowView:
    """A log density, rewritten as a graph of some chosen rows and of the latent elements that those rows read."""

    rows: Variable  # an input: the indices of the chosen rows
    value: Variable  # an input: the observed values in those rows
    z: list[Variable]  # an input for each latent: the element that each chosen row reads
    logp: Variable  # the log density of each chosen row
    units: np.ndarray  # for every row of the data, the index of the element that it reads

    @property
    def is_grouped(self) -> bool:
        """Whether some element is read by more than one row."""
        return len(np.unique(self.units)) < len(self.units)

    def at(self, rows: Variable, value: Variable, z: list[Variable]) -> Variable:
        """`logp`, with these graphs in place of its inputs."""
        return clone_replace(self.logp, {self.rows: rows, self.value: value} | dict(zip(self.z, z)))


def row_view(observed: Observed, latents: list[Parameter]) -> RowView | None:
    """The likelihood as a `RowView`, or None unless each row reads one element, at the same index in every latent.

    A latent may also be a matrix with the shape of the data, if each observation reads only its own entry.
    """
    values = [p.value for p in latents]
    shapes = {p.initial.shape for p in latents}
    if observed.marginal or observed.logp.ndim == 0 or len(shapes) > 1:
        return None
    shape = shapes.pop()
    if len(shape) == 0 or shape[0] < 2:
        return None
    is_matrix = np.prod(shape[1:]) > 1
    if is_matrix and not (shape == observed.data.shape and _is_elementwise(observed.logp, values)):
        return None

    # We push the choice of rows down through the graph. It reaches each latent as a lookup, latent[index[rows]], which
    # we replace by a new input. If the density still depends on a latent after that, it reads it in some other way.
    n = len(observed.data)
    rows, value = observed.new_rows()
    logp = Slicer(rows, n, {observed.value: value}, through=values).take(observed.logp)
    z = [pt.tensor(dtype=v.dtype, shape=(None, *shape[1:])) for v in values]
    lookups = [v for v in ancestors([logp]) if _is_lookup(v, values, rows)]
    logp = clone_replace(logp, {lookup: z[values.index(lookup.owner.inputs[0])] for lookup in lookups})
    if not lookups or logp in dependents(logp, *values):
        return None

    indices = [lookup.owner.inputs[1] % shape[0] for lookup in lookups]  # The remainder makes negative ones positive.
    units, *others = evaluate(indices, {rows: np.arange(n)})
    if units.shape != (n,) or not all(np.array_equal(units, other) for other in others):
        return None
    # `dependents` ignores a latent that only gives a shape, or appears in PyMC's checks of the parameters. Such uses
    # may remain, and the latent's initial value will do for them.
    logp = clone_replace(logp, {p.value: pt.constant(p.initial) for p in latents})
    # Each entry of a matrix has its own integral, so its terms stay apart. Otherwise `by_row` adds up those of a row.
    view = RowView(rows, value, z, logp if is_matrix else by_row(logp), units.astype(np.int64))
    return None if is_matrix and view.is_grouped else view


def _is_lookup(var: Variable, tables: list[Variable], rows: Variable) -> bool:
    """Whether `var` is ``table[index]`` for one of the tables, with a vector of indices that depends only on `rows`."""
    if not (var.owner and isinstance(var.owner.op, AdvancedSubtensor) and var.owner.op.idx_list == (0,)):
        return False
    table, index = var.owner.inputs
    free_inputs = [v for v in ancestors([index]) if v.owner is None and not hasattr(v, "data")]  # Constants have data.
    return table in tables and index.ndim == 1 and free_inputs == [rows]


def _is_elementwise(graph: Variable, latents: list[Variable]) -> bool:
    """Whether each element of `graph` depends only on the same element of the latents."""
    moving = dependents(graph, *latents)
    for var in moving - set(latents):
        if var.ndim != graph.ndim:
            return False
        op = var.owner.op
        # A latent may serve as the index into a table that does not depend on it, as a label does in means[label].
        indexes_fixed_table = isinstance(op, AdvancedSubtensor) and var.owner.inputs[0] not in moving
        if type(op).__name__ not in _ELEMENTWISE_OPS and not indexes_fixed_table:
            return False
    return True


def prior_view(latents: list[Parameter]) -> RowView | None:
    """The latents' log prior as a `RowView` whose rows are the units, or None if the units are not independent."""
    # A latent's log prior and log Jacobian are sums over its elements, and `unsummed` recovers the terms of such a sum.
    terms = []
    for p in latents:
        terms += [unsummed(term) for term in (p.logp, p.log_jacobian) if depends_on([term], p.value)]
    first = latents[0]
    if not terms or any(term.ndim != first.initial.ndim for term in terms):
        return None
    # `row_view` works on a likelihood, so we present the prior as that of a dummy variable, whose value it never reads.
    dummy = Observed(
        name="",
        value=first.value.type(),
        data=first.initial,
        logp=simplified(pt.add(0.0, *terms)),
        dist=None,
        support=REAL,
        layout=first.layout,
        positions=np.arange(first.initial.size).reshape(first.initial.shape),
    )
    view = row_view(dummy, latents)
    return view if view is not None and np.array_equal(view.units, np.arange(len(first.initial))) else None


def readers(factors: Factors, latents: list[Parameter], scored: list[str]) -> list[Observed]:
    """The observed variables whose likelihood depends on the latents.

    `scored` names the variables that are to be predicted. Those, and any that depend on their values, come last, so
    that they can be conditioned on the others. The list is empty if another variable's prior depends on the latents.
    """
    values = [p.value for p in latents]
    if depends_on(factors.without(latents).prior_terms, *values):
        return []
    found = [o for o in factors.observed if depends_on([o.logp], *values)]
    scored_values = [o.value for o in factors.observed if o.name in scored]

    def comes_last(o: Observed) -> bool:
        return o.name in scored or depends_on([o.logp], *scored_values)

    return sorted(found, key=comes_last)


def over(graph: Variable, z: list[Variable], nodes: list, count: Variable) -> Variable:
    """The graph evaluated at each node, stacked along a new first axis.

    `z` are the graph's inputs for the latents, each of the length `count`. For each of them, `nodes` has either a NumPy
    vector of states that all the units share, or a graph with the shape (nodes, count, …).
    """
    if isinstance(nodes[0], np.ndarray):
        shape = (count, *z[0].type.shape[1:])
        if len(nodes[0]) <= UNROLLED:
            at_states = []
            for state in zip(*nodes):
                constants = {v: pt.alloc(x.astype(v.dtype), *shape) for v, x in zip(z, state)}
                at_states.append(simplified(clone_replace(graph, constants)))
            return pt.stack(at_states)
        columns = [x.astype(v.dtype).reshape(-1, *(1,) * v.ndim) for v, x in zip(z, nodes)]
        nodes = [pt.alloc(column, len(column), *shape) for column in columns]
    return vectorised([simplified(graph)], dict(zip(z, nodes)))[0]


def within_rows(view: RowView, prior: RowView, rule: Quadrature) -> Variable:
    """The integrated log density of each of the rows `view.rows`, as if no other row shared its unit."""
    units = pt.constant(view.units)[view.rows]
    joint = view.logp + prior.at(units, prior.value, view.z)
    nodes, log_weights = rule(joint, view.z, units)
    return pt.logsumexp(over(joint, view.z, nodes, view.rows.shape[0]) + log_weights, axis=0)


def in_turn(observed: list[Observed], latents: list[Parameter], rule: Quadrature) -> list[Marginal] | None:
    """The integrated likelihood of each observed variable given those before it, or None unless each row is a unit.

    If x[i] and y[i] both read z[i], the results are log p(x[i]), and then log p(x[i], y[i]) − log p(x[i]).
    """
    prior = prior_view(latents)
    if prior is None:
        return None
    for o in observed:
        if o.marginal or o.logp.ndim == 0 or not np.array_equal(o.rows, observed[0].rows):
            return None

    conditionals = []
    joints: list[Marginal] = []  # The k-th is the integrated density of the variables up to the k-th, together.
    for k, o in enumerate(observed):
        logp = o.logp if k == 0 else pt.add(*(by_row(each.logp) for each in observed[: k + 1]))
        view = row_view(replace(o, logp=logp), latents)
        if view is None or view.is_grouped or (len(observed) > 1 and view.logp.ndim > 1):
            return None
        density = within_rows(view, prior, rule)
        joints.append(Marginal(view.rows, view.value, density))
        if k > 0:
            earlier = joints[k - 1]
            # The earlier joint density has inputs of its own, so it is first evaluated in this variable's rows.
            in_same_rows = {earlier.rows: view.rows, earlier.value: observed[k - 1].value[view.rows]}
            density = density - clone_replace(earlier.logp, in_same_rows)
        conditionals.append(Marginal(view.rows, view.value, density))
    return conditionals


def within_groups(observed: Observed, view: RowView, prior: RowView, rule: Quadrature) -> Marginal:
    """The integrated likelihood where the rows of a group share a unit, and are predicted together.

    Only a whole group has a density. Each row is given an equal share of its log, plus the change in that log when the
    row's value is `view.value` and not the observed one. So at the data the rows add up to the group's log density, and
    the derivative of a row's term in its own value is that of the whole group.

    The result also has `total`, a weighted sum of the shares that is cheaper but holds only at the data, and `alone`,
    the log density that each row would have if the rest of its group were not seen.
    """
    rows = view.rows
    data = pt.constant(observed.data)
    # `units` are the groups of the chosen rows, and `members` are all the rows of those groups, chosen or not.
    # The other two give each chosen row's, and each member's, place in `units`.
    units, unit_of_row = pt.unique(pt.constant(view.units)[rows], return_inverse=True)
    members, unit_of_member = members_of(units, view.units)

    z = [v.type() for v in view.z]  # These inputs have an element for each of the `units`.
    member_logp = view.at(members, data[members], [v[unit_of_member] for v in z])
    log_prior = prior.at(units, prior.value, z)

    def added_by_unit(totals: Variable, member_terms: Variable) -> Variable:
        """`totals`, which has an element for each unit, with each member's term added to that of its unit."""
        return totals[unit_of_member].inc(member_terms)

    joint = added_by_unit(log_prior, member_logp)
    nodes, log_weights = rule(joint, z, units)
    group_logp = pt.logsumexp(over(joint, z, nodes, units.shape[0]) + log_weights, axis=0)[unit_of_row]

    # To change one row's value, we subtract its observed term from its group's total, and add the new term. But −inf
    # cannot be subtracted, and a new value may allow a state that the observed one rules out. So we total the finite
    # terms, and count the infinite ones apart.
    observed_logp = view.at(rows, data[rows], [v[unit_of_row] for v in z])
    varied_logp = view.at(rows, view.value, [v[unit_of_row] for v in z])
    n_infinite = added_by_unit(pt.zeros_like(log_prior), pt.isinf(member_logp) * 1.0)[unit_of_row]
    another_is_infinite = n_infinite - pt.isinf(observed_logp) > 0
    finite_total = added_by_unit(log_prior, _zero_if_infinite(member_logp))[unit_of_row]
    without_own_term = pt.where(another_is_infinite, -np.inf, finite_total - _zero_if_infinite(observed_logp))
    varied_joint = over(without_own_term + varied_logp, z, nodes, units.shape[0])
    row_log_weights = log_weights[:, unit_of_row] if isinstance(log_weights, Variable) else 0
    varied_group_logp = pt.logsumexp(varied_joint + row_log_weights, axis=0)

    group_size = pt.constant(np.bincount(view.units))[units][unit_of_row]
    share = group_logp / group_size
    weights = pt.dvector()
    return Marginal(
        rows,
        view.value,
        logp=share + varied_group_logp - group_logp,
        weights=weights,
        total=pt.dot(share, weights),
        alone=within_rows(view, prior, rule),
    )


def _zero_if_infinite(logp: Variable) -> Variable:
    return pt.where(pt.isinf(logp), 0, logp)


def arrive_together(view: RowView, observed: Observed, steps: np.ndarray | None) -> bool:
    """Whether the rows of each unit are all predicted at once, as `within_groups` requires.

    `steps` gives, for each row, the group in which it is predicted. It is None if the rows are predicted singly. The
    answer is also False for a density that the user wrote by hand, if its support has not been declared.
    """
    if steps is None or len(steps) != observed.n_rows or not observed.support.declared:
        return False
    unit_and_step_pairs = np.unique(np.column_stack([view.units, steps[observed.rows]]), axis=0)
    return len(unit_and_step_pairs) == len(np.unique(view.units))


def pieces_at(observed: list[Observed], latents: list[Parameter], state: list[np.ndarray]) -> Variable:
    """The log prior of the latents plus the log likelihood, as the views compute them, with the latents at `state`.

    The integrals are built from those views, so comparing this with the model's own density checks them. It is NaN if
    a view cannot be made.
    """
    z = [pt.constant(x.astype(p.value.dtype)) for p, x in zip(latents, state)]
    views = [prior_view(latents), *(row_view(o, latents) for o in observed)]
    values = [z[0], *(o.value for o in observed)]  # The prior's view reads no value, but needs one of the right type.
    total = pt.constant(0.0, dtype="float64")
    for view, value in zip(views, values):
        if view is None:
            total += np.nan
        else:
            total += view.at(pt.arange(len(view.units)), value, [x[view.units] for x in z]).sum()
    return total
