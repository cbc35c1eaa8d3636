"""Latents of which each row reads one element: its own, or its group's."""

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

UNROLLED = 8  # so few states each get a graph of their own, in which a term such as 0·λ folds away

# Nodes for each latent, and their log weights, from: the log integrand, its variables, and the units.
type Quadrature = Callable[[Variable, list[Variable], Variable], tuple[list, Variable | float]]


@dataclass(frozen=True, eq=False)
class RowView:
    """A log density as a function of some rows, and of the elements `z` that those rows read."""

    rows: Variable
    value: Variable
    z: list[Variable]
    logp: Variable
    units: np.ndarray  # the element that each row reads

    @property
    def is_grouped(self) -> bool:
        return len(np.unique(self.units)) < len(self.units)

    def at(self, rows: Variable, value: Variable, z: list[Variable]) -> Variable:
        return clone_replace(self.logp, {self.rows: rows, self.value: value} | dict(zip(self.z, z)))


def row_view(observed: Observed, latents: list[Parameter]) -> RowView | None:
    """None unless the graph shows that each row reads one element of each latent, the same for all of them."""
    values = [p.value for p in latents]
    shapes = {p.initial.shape for p in latents}
    if observed.marginal or not observed.logp.ndim or len(shapes) > 1 or not (shape := shapes.pop()) or shape[0] < 2:
        return None
    n = len(observed.data)
    is_matrix = np.prod(shape[1:]) > 1
    if is_matrix and not (shape == observed.data.shape and _is_elementwise(observed.logp, values)):
        return None
    rows, value = observed.new_rows()
    logp = Slicer(rows, n, {observed.value: value}, through=values).take(observed.logp)
    z = [pt.tensor(dtype=v.dtype, shape=(None, *shape[1:])) for v in values]
    lookups = [v for v in ancestors([logp]) if _is_lookup(v, values, rows)]
    logp = clone_replace(logp, {v: z[values.index(v.owner.inputs[0])] for v in lookups})
    if not lookups or logp in dependents(logp, *values):
        return None
    units, *others = evaluate([v.owner.inputs[1] % shape[0] for v in lookups], {rows: np.arange(n)})
    if units.shape != (n,) or not all(np.array_equal(units, other) for other in others):
        return None
    logp = clone_replace(logp, {p.value: pt.constant(p.initial) for p in latents})  # in checks of the parameters
    view = RowView(rows, value, z, logp if is_matrix else by_row(logp), units.astype(np.int64))
    return None if is_matrix and view.is_grouped else view


def _is_lookup(var: Variable, tables: list[Variable], rows: Variable) -> bool:
    if not (var.owner and isinstance(var.owner.op, AdvancedSubtensor) and var.owner.op.idx_list == (0,)):
        return False
    table, index = var.owner.inputs
    roots = [v for v in ancestors([index]) if v.owner is None and not hasattr(v, "data")]
    return table in tables and index.ndim == 1 and roots == [rows]


def _is_elementwise(graph: Variable, latents: list[Variable]) -> bool:
    moving = dependents(graph, *latents)
    plain = ("Elemwise", "CheckParameterValue", "XLogY", "XLog1PY", "SpecifyShape")
    return all(
        v.ndim == graph.ndim
        and (
            type(op := v.owner.op).__name__ in plain
            or (isinstance(op, AdvancedSubtensor) and v.owner.inputs[0] not in moving)
        )
        for v in moving - set(latents)
    )


def prior_view(latents: list[Parameter]) -> RowView | None:
    """The joint prior of each element of the latents, if the elements are independent."""
    terms = [unsummed(term) for p in latents for term in (p.logp, p.log_jacobian) if depends_on([term], p.value)]
    first = latents[0]
    if not terms or any(term.ndim != first.initial.ndim for term in terms):
        return None
    logp = simplified(pt.add(0.0, *terms))
    positions = np.arange(first.initial.size).reshape(first.initial.shape)
    view = row_view(Observed("", first.value.type(), first.initial, logp, None, REAL, first.layout, positions), latents)
    return view if view is not None and np.array_equal(view.units, np.arange(len(first.initial))) else None


def readers(factors: Factors, latents: list[Parameter], scored: list[str]) -> list[Observed]:
    """The observed variables that read the latents, those conditioned on first; none if a prior reads them too."""
    values = [p.value for p in latents]
    rest = factors.without(latents)
    found = [o for o in factors.observed if depends_on([o.logp], *values)]
    parents = [o.value for o in factors.observed if o.name in scored]
    found.sort(key=lambda o: o.name in scored or depends_on([o.logp], *parents))
    return [] if depends_on(rest.prior_terms, *values) else found


def over(graph: Variable, z: list[Variable], nodes: list, count: Variable) -> Variable:
    """The graph at each node, stacked. A latent's nodes are numbers, or a row of `count` for each node."""
    if isinstance(nodes[0], np.ndarray):
        shape = (count, *z[0].type.shape[1:])
        if len(nodes[0]) <= UNROLLED:
            states = ({v: pt.alloc(x.astype(v.dtype), *shape) for v, x in zip(z, state)} for state in zip(*nodes))
            return pt.stack([simplified(clone_replace(graph, state)) for state in states])
        nodes = [pt.alloc(x.astype(v.dtype).reshape(-1, *(1,) * v.ndim), len(x), *shape) for v, x in zip(z, nodes)]
    return vectorised([simplified(graph)], dict(zip(z, nodes)))[0]


def within_rows(view: RowView, prior: RowView, rule: Quadrature) -> Variable:
    """The marginal density of each row, as if it had a latent of its own."""
    units = pt.constant(view.units)[view.rows]
    joint = view.logp + prior.at(units, prior.value, view.z)
    nodes, log_weights = rule(joint, view.z, units)
    return pt.logsumexp(over(joint, view.z, nodes, view.rows.shape[0]) + log_weights, axis=0)


def in_turn(observed: list[Observed], latents: list[Parameter], rule: Quadrature) -> list[Marginal] | None:
    """With a latent for each row: the marginal of each variable, given those before it."""
    marginals = []
    so_far = list[Marginal]()
    prior = prior_view(latents)
    if prior is None or any(
        o.marginal or not o.logp.ndim or not np.array_equal(o.rows, observed[0].rows) for o in observed
    ):
        return None
    for k, o in enumerate(observed):
        joint = pt.add(*(by_row(each.logp) for each in observed[: k + 1])) if k else o.logp
        view = row_view(replace(o, logp=joint), latents)
        if view is None or view.is_grouped or (len(observed) > 1 and view.logp.ndim > 1):
            return None
        so_far.append(Marginal(view.rows, view.value, density := within_rows(view, prior, rule)))
        if k:
            last = so_far[k - 1]
            density -= clone_replace(last.logp, {last.rows: view.rows, last.value: observed[k - 1].value[view.rows]})
        marginals.append(Marginal(view.rows, view.value, density))
    return marginals


def within_groups(observed: Observed, view: RowView, prior: RowView, rule: Quadrature) -> Marginal:
    """The marginal of rows that share a latent, and that arrive in one step."""
    rows = view.rows
    data = pt.constant(observed.data)
    sizes = np.bincount(view.units)
    units, place = pt.unique(pt.constant(view.units)[rows], return_inverse=True)
    members, owner = members_of(units, view.units)

    z = [v.type() for v in view.z]
    each = view.at(members, data[members], [v[owner] for v in z])
    start = prior.at(units, prior.value, z)
    joint = start[owner].inc(each)
    nodes, log_weights = rule(joint, z, units)
    evidence = pt.logsumexp(over(joint, z, nodes, units.shape[0]) + log_weights, axis=0)[place]

    # Another value of one row may revive a state that its own value rules out, so those are counted apart.
    seen, varied = (view.at(rows, y, [v[place] for v in z]) for y in (data[rows], view.value))
    impossible = pt.zeros_like(start)[owner].inc(pt.isinf(each) * 1.0)[place] - pt.isinf(seen)
    others = start[owner].inc(pt.where(pt.isinf(each), 0, each))[place] - pt.where(pt.isinf(seen), 0, seen)
    changed = over(pt.where(impossible > 0, -np.inf, others) + varied, z, nodes, units.shape[0])
    changed = pt.logsumexp(changed + (log_weights[:, place] if isinstance(log_weights, Variable) else 0), axis=0)
    share = evidence / pt.constant(sizes)[units][place]
    weights = pt.dvector()
    return Marginal(
        rows, view.value, share + changed - evidence,
        weights=weights, total=pt.dot(share, weights), alone=within_rows(view, prior, rule),
    )  # fmt: skip


def arrive_together(view: RowView, observed: Observed, steps: np.ndarray | None) -> bool:
    """Whether all rows that share a latent lie in one of the groups `steps`, and may be scored as one step."""
    if steps is None or len(steps) != observed.n_rows or not observed.support.declared:
        return False
    return len(np.unique(np.column_stack([view.units, steps[observed.rows]]), axis=0)) == len(np.unique(view.units))


def pieces_at(observed: list[Observed], latents: list[Parameter], state: list[np.ndarray]) -> Variable:
    """The sum of the terms for each row and for each element of the latents, of which the marginals are built."""
    total = pt.constant(0.0, dtype="float64")
    z = [pt.constant(x.astype(p.value.dtype)) for p, x in zip(latents, state)]
    for view, value in [(prior_view(latents), z[0]), *((row_view(o, latents), o.value) for o in observed)]:
        total += view.at(pt.arange(len(view.units)), value, [x[view.units] for x in z]).sum() if view else np.nan
    return total
