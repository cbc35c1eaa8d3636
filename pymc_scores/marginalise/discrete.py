"""Sum out discrete latents: a label for each row or group, a Markov chain of labels, or a few shared ones."""

from dataclasses import replace
from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import graph_inputs, toposort

from pymc_scores.backend.compiled import evaluate
from pymc_scores.backend.graphs import simplified, vectorised
from pymc_scores.errors import ScoreError
from pymc_scores.graph.certificate import Pieces, misread, rewritten
from pymc_scores.graph.factors import Factors, Marginal, Observed, Parameter
from pymc_scores.graph.families import family, support_of
from pymc_scores.graph.operations import by_row, depends_on, unsummed
from pymc_scores.graph.slicing import Slicer
from pymc_scores.marginalise.filters import Filter
from pymc_scores.marginalise.units import (
    UNROLLED,
    RowView,
    arrive_together,
    in_turn,
    over,
    pieces_at,
    prior_view,
    readers,
    row_view,
    within_groups,
)

MAX_STATES = 2**14
MAX_CELLS = 10**7  # states × rows


def discrete(factors: Factors) -> list[Parameter]:
    return [p for p in factors.parameters if p.initial.dtype.kind != "f"]


def without_labels(factors: Factors, scored: list[str], steps: np.ndarray | None) -> Factors:
    """Sum out the labels of rows or groups, and chains of them."""
    for p in (p for p in discrete(factors) if family(p.dist) == "DiscreteMarkovChain"):
        factors = _without_chain(factors, p, scored)
    for shape in dict.fromkeys(p.initial.shape for p in discrete(factors)):
        labels = [p for p in discrete(factors) if p.initial.shape == shape]
        observed = readers(factors, labels, scored)
        if not observed or not (prior := prior_view(labels)) or not (view := row_view(observed[0], labels)):
            continue
        states, is_cut = _states(factors, labels, len(view.units), per_element=False)
        built = [_labelled(observed, labels, view, prior, kept, steps) for kept in _with_fewer(states, is_cut)]
        found = [marginals for marginals in built if marginals]
        if found:
            replaced = [
                o.with_marginal(_with_error(o, *pair), labels[0].name) for o, pair in zip(observed, zip(*found))
            ]
            state = [x[np.random.default_rng(0).integers(len(x), size=shape)] for x in states]
            pieces = Pieces(pieces_at(observed, labels, state), {p.value: x for p, x in zip(labels, state)})
            how = "by a sum for each " + ("group" if view.is_grouped else "row")
            factors = rewritten(factors, labels, replaced, how, pieces)
    return factors


def without_missing_labels(factors: Factors) -> Factors:
    """Sum out the missing values of a discrete predictor, each within the row of the one response that reads it."""
    for p, parent in product(discrete(factors), factors.observed):
        children = readers(factors, [p], []) if p.name == f"{parent.name}_unobserved" else []
        if len(children) != 1 or children[0].logp.ndim != 1 or parent.layout.shape != (children[0].n_rows,):
            continue
        (o,) = children
        ((states,), is_cut) = _states(factors, [p], parent.n_rows, per_element=False)
        missing = np.setdiff1d(np.arange(parent.n_rows), parent.rows)
        whole = [np.outer(states, np.ones(p.size, int))]
        if is_cut or o.marginal or unsummed(p.logp).ndim != 1:
            continue
        prior = _stacked(unsummed(p.logp), [p.value], whole)
        is_open = np.isin(o.rows, missing)
        places = np.searchsorted(missing, o.rows).clip(max=p.size - 1)
        joint = _stacked(o.logp, [p.value], whole) + pt.where(is_open, prior[:, places], -np.log(len(states)))
        k = np.random.default_rng(0).integers(len(states), size=p.size)
        total = joint[k[places], np.arange(len(places))].sum() + (~is_open).sum() * np.log(len(states))
        total += prior[k, np.arange(p.size)][np.flatnonzero(~np.isin(missing, o.rows))].sum()
        new = replace(o, logp=simplified(pt.logsumexp(joint, axis=0)), dist=None)
        factors = rewritten(factors, [p], [new], "by a sum for each row", Pieces(total, {p.value: states[k]}))
    return factors


def _labelled(
    observed: list[Observed], labels: list[Parameter], view: RowView, prior: RowView,
    states: list[np.ndarray], steps: np.ndarray | None,
) -> list[Marginal] | None:  # fmt: skip
    if not view.is_grouped or len(observed) > 1:
        return in_turn(observed, labels, lambda *_: (states, 0.0))
    if arrive_together(view, o := observed[0], steps):
        return [within_groups(o, view, prior, lambda *_: (states, 0.0))]
    # Each group's first row brings the prior of its label, which may differ from group to group.
    units = pt.constant(view.units)[view.rows]
    count = view.rows.shape[0]
    _, firsts = pt.unique(units, return_index=True)
    start = over(prior.at(units, prior.value, view.z), view.z, states, count) * pt.zeros(count)[firsts].set(1)
    start = pt.where(pt.isnan(start), 0, start).T
    now = over(view.logp, view.z, states, count).T
    classes = np.broadcast_to(np.arange(len(states[0])), (len(view.units), len(states[0])))
    integers = [view.rows, units, pt.argsort(units, kind="stable"), pt.constant(classes)]
    return [_filtered("mixture", o, view.rows, view.value, now + start, [np.zeros(len(states[0]))], integers, firsts)]


def _without_chain(factors: Factors, p: Parameter, scored: list[str]) -> Factors:
    P, _, first, *_ = p.dist.owner.inputs
    observed = readers(factors, [p], scored)
    view = row_view(observed[0], [p]) if len(observed) == 1 and p.initial.ndim == 1 and P.ndim == 2 else None
    if view is None or (np.diff(view.units) < 0).any():
        raise ScoreError(
            f"The Markov chain '{p.name}' can be summed out if it is one chain of order 1 with one transition matrix, "
            "and each row of one observed variable reads one of its states, in time order. Write it that way."
        )
    states = np.arange(int(_at_start(factors, [P])[0].shape[0]))
    initial = pt.exp(pt.stack([pm.logp(first, pt.full(first.type.shape, k), warn_rvs=False).sum() for k in states]))
    now = over(view.logp, view.z, [states], view.rows.shape[0]).T
    times = [pt.constant(view.units)[view.rows]]
    marginal = _filtered("markov", observed[0], view.rows, view.value, now, [initial, P], times)
    replaced = replace(observed[0].with_marginal(marginal, p.name), in_time_order=True)
    path = np.random.default_rng(0).choice(states, p.size)
    n = len(view.units)
    total = clone_replace(now, {view.rows: pt.arange(n), view.value: observed[0].value})[
        np.arange(n), path[view.units]
    ].sum()
    total += pt.log(initial[path[0]]) + pt.log(P[path[:-1], path[1:]]).sum()
    return rewritten(factors, [p], [replaced], "by the forward recursion", Pieces(total, {p.value: path}))


def _filtered(
    recursion: str, o: Observed, rows: Variable, value: Variable, now: Variable,
    floats: list, integers: list[Variable], firsts: Variable | None = None,
) -> Marginal:  # fmt: skip
    """`now` is the log density of `value` in each class of states, with shape (rows, classes)."""
    past = clone_replace(now, {value: pt.constant(o.data)[rows], o.value: pt.constant(o.data)})
    weights = pt.dvector()
    floats = [past, *(simplified(pt.as_tensor(v).astype("float64")) for v in floats)]
    (predicted,) = Filter(recursion).predict(floats, *integers)
    predicted = predicted if firsts is None else predicted[firsts].set(0)
    total = Filter(recursion).total(floats, weights, *integers)
    return Marginal(
        rows, value, pt.logsumexp(predicted + now, axis=1), needs_history=True, weights=weights, total=total
    )


def without_shared(factors: Factors) -> Factors:
    """Sum over the joint states of all discrete parameters that are left."""
    latents = discrete(factors)
    if not latents:
        return factors
    values = [p.value for p in latents]
    names = [p.name for p in latents]
    observed = [o for o in factors.observed if depends_on([o.logp], *values)]
    rest = factors.without(latents)
    is_plain = all(o.logp.ndim and not (o.marginal and o.marginal.total is not None) for o in observed)
    if len(observed) > 1 or not is_plain or depends_on([p.backward for p in rest.parameters], *values):
        raise ScoreError(
            f"The discrete parameters {names} can be summed out if they enter one observed variable, whose rows are "
            "independent given them, and no bound of another parameter. Use the joint score."
        )
    states, is_cut = _states(factors, latents, max([1, *(len(o.data) for o in observed)]), per_element=True)
    children = [p for p in rest.parameters if depends_on([p.logp], *values)]
    potentials = [v for v in rest.potentials if depends_on([v], *values)]
    joint = pt.add(0.0, *(p.logp for p in [*latents, *children]), *potentials)
    priors = [_stacked(joint, values, kept) for kept in _with_fewer(states, is_cut)]
    replaced = []
    chosen = len(states[0]) // 3
    total = priors[0][chosen]
    for o in observed:
        built = [
            _shared(o, values, k, pt.special.log_softmax(v, axis=0), chosen)
            for k, v in zip(_with_fewer(states, is_cut), priors)
        ]
        replaced.append(o.with_marginal(_with_error(o, *(m for m, _ in built)), names[0]))
        total += built[0][1]
    pieces = Pieces(total, {value: x[chosen] for value, x in zip(values, states)})
    rest = rewritten(factors, latents, replaced, f"by a sum over {len(states[0]):,} states", pieces)
    if rest is factors:
        raise misread(names[0])
    # The priors that the states select become one mixture.
    flat = {p: replace(p, logp=pt.constant(0.0), dist=pm.Flat.dist(shape=p.initial.shape)) for p in children}
    mixed = [pt.logsumexp(priors[0])] if children or potentials else []
    return replace(
        rest,
        parameters=[flat.get(p, p) for p in rest.parameters],
        potentials=[v for v in rest.potentials if v not in potentials] + mixed,
    )


def _shared(
    o: Observed, latents: list[Variable], states: list[np.ndarray], prior: Variable, chosen: int
) -> tuple[Marginal, Variable]:
    """The marginal, and the sum of its pieces in the `chosen` state."""
    if o.marginal is None:
        rows, value = o.new_rows()
        logp = by_row(Slicer(rows, len(o.data), {o.value: value}).take(o.logp))
    else:
        rows = o.marginal.rows
        value = o.marginal.value
        logp = by_row(o.marginal.logp)
    n = len(o.data)
    count = len(states[0])
    # A switchpoint has a state for each row, yet each row sees two cases only: before it, and after.
    seen = _seen_of(logp, latents, rows)
    is_by_row = all(v.ndim == 1 and depends_on([v], rows) for v in seen)
    tables = evaluate([_stacked(v, latents, states) for v in seen], {rows: np.arange(n)}) if is_by_row else []
    cases = count
    if tables and all(table.shape == (count, n) for table in tables):
        levels, codes = zip(*(np.unique(table, return_inverse=True) for table in tables))
        cases = np.prod([len(level) for level in levels], dtype=float)
    if cases < count:
        sizes = [len(level) for level in levels]
        z = [v.type() for v in seen]
        used, classes = np.unique(np.ravel_multi_index(codes, sizes), return_inverse=True)
        nodes = [level[index] for level, index in zip(levels, np.unravel_index(used, sizes))]
        logp = clone_replace(logp, dict(zip(seen, z)))
        now = over(logp, z, nodes, rows.shape[0])
        classes = np.ascontiguousarray(classes.reshape(count, n).T)
    else:
        now = _stacked(logp, latents, states)
        classes = np.tile(np.arange(count), (n, 1))
    total = clone_replace(now, {rows: pt.arange(n), value: o.value})[classes[:, chosen], np.arange(n)].sum()
    moves = np.diff(classes, axis=0)
    changes = (moves != 0).sum(axis=0).max(initial=0)
    if classes.max() == 1 and changes == 1 and ((moves >= 0).all() or (moves <= 0).all()):
        early = int(moves.sum() < 0)
        recursion = "switchpoint"
        integers = [pt.constant((classes == early).sum(axis=0))]
        now = now[::-1] if early else now
    else:
        recursion = "mixture"
        integers = [pt.zeros_like(rows), pt.arange(rows.shape[0]), pt.constant(classes)]
    return _filtered(recursion, o, rows, value, now.T, [prior], [rows, *integers]), total


def switchpoint_of(o: Observed, factors: Factors) -> str | None:
    """The name of a discrete latent that splits the rows at a place which moves with it, if there is one."""
    latents = [p for p in discrete(factors) if p.size <= UNROLLED and depends_on([o.logp], p.value)]
    if not latents or not o.logp.ndim:
        return None
    seen = _seen_of(o.logp, [p.value for p in latents])
    spaces = [support_of(p.dist, p.name) for p in latents]
    cuts = set()
    n = len(o.data)
    for shift in (0, -1, 1, -n // 4, n // 4):
        point = {p.value: np.clip(p.initial + shift, s.lower, s.upper) for p, s in zip(latents, spaces)}
        tables = [t.reshape(n, -1) for t in evaluate(seen, point) if np.shape(t)[:1] == (n,)]
        cuts |= {tuple(np.flatnonzero((t[1:] != t[:-1]).any(axis=1))) for t in tables}
    return latents[0].name if sum(0 < len(cut) <= sum(p.size for p in latents) for cut in cuts) > 1 else None


def _seen_of(logp: Variable, latents: list[Variable], *rows: Variable) -> list[Variable]:
    """The last functions of the latents alone, before the parameters or the data join in."""
    pure = {v for v in graph_inputs([logp]) if isinstance(v, Constant)} | {*rows, *latents}
    seen: dict[Variable, None] = {}
    for node in toposort([logp]):
        if pure.issuperset(node.inputs):
            pure.update(node.outputs)
        else:
            seen |= {v: None for v in node.inputs if v in pure and depends_on([v], *latents)}
    return list(seen)


def _stacked(graph: Variable, latents: list[Variable], states: list[np.ndarray]) -> Variable:
    if len(states[0]) <= UNROLLED:
        each = ({v: pt.constant(x, dtype=v.dtype) for v, x in zip(latents, state)} for state in zip(*states))
        return pt.stack([simplified(clone_replace(graph, state)) for state in each])
    batches = {v: pt.constant(x.astype(v.dtype)) for v, x in zip(latents, states)}
    (stacked,) = vectorised([simplified(graph)], batches)
    return stacked if stacked.ndim > graph.ndim else pt.repeat(stacked[None], len(states[0]), axis=0)


def _states(
    factors: Factors, latents: list[Parameter], n_rows: int, per_element: bool
) -> tuple[list[np.ndarray], bool]:
    """The joint states, largest last, and whether an endless range was cut off.

    Unless `per_element`, all elements of a latent take the same value.
    """
    spaces = [support_of(p.dist, p.name) for p in latents]
    names = [p.name for p in latents]
    largest = max([0, *(o.data.max() for o in factors.observed if o.support.discrete)])
    prior = pt.add(0.0, *(p.logp if per_element else unsummed(p.logp) for p in latents))
    reach = 16
    while True:
        ranges = []
        is_cut = False
        for p, space in zip(latents, spaces):
            low = np.min(space.lower)
            high = np.max(space.upper)
            is_cut |= not np.isfinite(high) and not space.obstacle
            far = max(p.initial.max() + reach, 0 if space.obstacle else 4 * largest + 16)
            span = range(
                int(low if np.isfinite(low) else p.initial.min() - reach), int(high if np.isfinite(high) else far) + 1
            )
            ranges += [span] * (p.initial.size if per_element else 1)
        digits = sum(np.log10(len(span)) for span in ranges)
        if digits > np.log10(8 * MAX_STATES):
            raise _too_many(names, f"about 10^{digits:.0f}", n_rows)
        grid = np.array(list(product(*ranges)))
        grid = grid[np.argsort(grid.max(axis=1), kind="stable")]
        ends = np.cumsum([p.initial.size if per_element else 1 for p in latents])
        states = [
            x.reshape(len(grid), *(p.initial.shape if per_element else ()))
            for x, p in zip(np.split(grid, ends[:-1], 1), latents)
        ]
        whole = [
            x if per_element else np.multiply.outer(x, np.ones(p.initial.shape, int)) for x, p in zip(states, latents)
        ]
        if not per_element and len(grid) * n_rows > MAX_CELLS:
            raise _too_many(names, f"{len(grid):,}", n_rows)
        stacked = _stacked(prior, [p.value for p in latents], whole)
        mass = np.exp(_at_start(factors, [stacked])[0])
        if all(np.isfinite(s.upper - s.lower).all() for s in spaces) or (mass.sum(axis=0) > 1 - 1e-9).all():
            break
        reach *= 2
    if per_element and all(isinstance(v, Constant) for v in graph_inputs([stacked])):
        states = [x[np.isfinite(evaluate([stacked])[0])] for x in states]
    if len(states[0]) > MAX_STATES or len(states[0]) * n_rows > MAX_CELLS:
        raise _too_many(names, f"{len(states[0]):,}", n_rows)
    return states, is_cut


def _too_many(names: list[str], count: str, n_rows: int) -> ScoreError:
    limit = min(MAX_STATES, MAX_CELLS // n_rows)
    return ScoreError(
        f"The discrete parameters {names} have {count} joint states, and for {n_rows:,} rows the prequential score "
        f"sums up to {limit:,}. Narrow their priors, or use the joint score."
    )


def _at_start(factors: Factors, graphs: list[Variable]) -> list[np.ndarray]:
    return evaluate(
        graphs, {p.value: p.initial for p in factors.parameters} | {o.value: o.data for o in factors.observed}
    )


def _with_fewer(states: list[np.ndarray], is_cut: bool) -> list[list[np.ndarray]]:
    """The states, and for a range that was cut off, a shorter one by which to judge the cut."""
    return [states, [x[: 3 * len(x) // 4] for x in states]] if is_cut else [states]


def _with_error(o: Observed, marginal: Marginal, shorter: Marginal | None = None) -> Marginal:
    return marginal if shorter is None else replace(marginal, error=marginal.whole(o).sum() - shorter.whole(o).sum())
