"""Sum the discrete latent variables out of a model, since a sampler that follows gradients cannot move them.

A label is a discrete latent that picks a case, such as the component of a mixture. Four forms are covered:

- a label for each row or group of rows, with a separate sum for each (`without_labels`);
- a hidden Markov chain of labels, by the forward recursion (`without_labels` too);
- the missing values of a discrete predictor (`without_missing_labels`);
- a few parameters that all rows share, such as a switchpoint, by one sum over their joint values (`without_shared`).

A state is one joint value of the latents in a sum. A list of `states` has an array for each latent, whose leading axis
runs over the states. Each function takes the model's `Factors`, which are its log densities as PyTensor graphs, and
gives an observed variable a `Marginal`: its log density after the sum, as a graph of any chosen `rows` and of a `value`
for each. `rewritten` accepts the change only after a check. For that it gets `Pieces`: the log of the term that the sum
has for one state, which must equal the model's own joint log density in that state.

A *filter* goes through the rows in turn, and predicts each from the earlier ones with the state summed out. A *unit* is
one element of a latent, with the rows that read it. `over` evaluates a graph in each state, along a new leading axis.
"""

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
from pymc_scores.spaces.base import Space

MAX_STATES = 2**14  # The most terms in one sum.
MAX_CELLS = 10**7  # The most entries in a table of log densities by state and row.
MAX_LISTED = 8 * MAX_STATES  # The most states that are listed, before those that the prior rules out are dropped.
# An unbounded range at first extends this far from the latent's initial value. The distance is doubled until the range
# leaves out less than NEGLECTED_MASS of the prior.
FIRST_REACH = 16
NEGLECTED_MASS = 1e-9
# An unbounded range also extends past this multiple of the largest count in the data, since a latent such as the size
# of a population must exceed what was counted.
COUNT_MULTIPLE = 4


def discrete(factors: Factors) -> list[Parameter]:
    """The model's discrete free variables."""
    return [p for p in factors.parameters if p.initial.dtype.kind != "f"]


def without_labels(factors: Factors, scored: list[str], steps: np.ndarray | None) -> Factors:
    """The model without its Markov chains, and without the labels of which each row reads one element.

    `scored` names the observed variables that are to be predicted. If several rows are predicted at once, `steps` gives
    those rows the same number.
    """
    chains = [p for p in discrete(factors) if family(p.dist) == "DiscreteMarkovChain"]
    for chain in chains:
        factors = _without_chain(factors, chain, scored)
    # Labels with the same shape are taken to belong to the same rows or groups, and are summed out together.
    for shape in dict.fromkeys(p.initial.shape for p in discrete(factors)):
        labels = [p for p in discrete(factors) if p.initial.shape == shape]
        factors = _without_alike_labels(factors, labels, scored, steps)
    return factors


def _without_alike_labels(
    factors: Factors, labels: list[Parameter], scored: list[str], steps: np.ndarray | None
) -> Factors:
    """The model without these labels of one shape, if their elements are independent and each row reads only one."""
    # These are the observed variables that depend on the labels. The list is empty if some prior depends on them too.
    observed = readers(factors, labels, scored)
    if not observed:
        return factors
    # A view is a log density as a graph of chosen rows and of the elements that they read, or None if it is not one.
    prior = prior_view(labels)
    if prior is None:
        return factors
    view = row_view(observed[0], labels)
    if view is None:
        return factors
    states, is_cut = _states(factors, labels, len(view.units), per_element=False)
    attempts = [_label_marginals(observed, labels, view, prior, some, steps) for some in _all_and_fewer(states, is_cut)]
    sums = [marginals for marginals in attempts if marginals]
    if not sums:
        return factors
    by_variable = zip(*sums)  # Each variable has its marginal from all the states, and perhaps one from fewer.
    replaced = [o.with_marginal(_with_error(o, *own), labels[0].name) for o, own in zip(observed, by_variable)]

    shape = labels[0].initial.shape
    # For the check, each element takes a random state. The seed is repeated, so all the labels take the same one.
    checked_state = [x[np.random.default_rng(0).integers(len(x), size=shape)] for x in states]
    pieces = Pieces(pieces_at(observed, labels, checked_state), {p.value: x for p, x in zip(labels, checked_state)})
    how = "by a sum for each group" if view.is_grouped else "by a sum for each row"
    return rewritten(factors, labels, replaced, how, pieces)


def _label_marginals(
    observed: list[Observed],
    labels: list[Parameter],
    view: RowView,
    prior: RowView,
    states: list[np.ndarray],
    steps: np.ndarray | None,
) -> list[Marginal] | None:
    """The marginal of each observed variable with the labels summed over `states`, or None if there is no way to it.

    `view` is the log density of each row of the first observed variable, and `prior` that of each element of the
    labels. Both are graphs of the labels' elements `z`. `view.units` says which element each row reads.
    """

    def plain_sum(*_: object) -> tuple[list[np.ndarray], float]:
        """A sum as a rule of quadrature: its nodes are the states, and each has a log weight of zero."""
        return states, 0.0

    if not view.is_grouped or len(observed) > 1:
        # This sums within each row, for each variable given those before it. It gives None if rows share a label.
        return in_turn(observed, labels, plain_sum)
    (o,) = observed
    if arrive_together(view, o, steps):
        # The rows of a group are predicted in one step, so one sum gives their joint density.
        return [within_groups(o, view, prior, plain_sum)]

    # The rows of a group are predicted one by one, so a filter must track what the earlier ones say about its label.
    groups = pt.constant(view.units)[view.rows]
    n_rows = view.rows.shape[0]
    n_states = len(states[0])
    _, first_rows = pt.unique(groups, return_index=True)
    # The filter has one prior for all groups, but theirs may differ. So it is given a log prior of zero, and each
    # group's own is added to the log density of its first row.
    log_prior = over(prior.at(groups, prior.value, view.z), view.z, states, n_rows)
    log_prior = log_prior * pt.zeros(n_rows)[first_rows].set(1)
    log_prior = pt.where(pt.isnan(log_prior), 0, log_prior).T  # A state that is ruled out has given −inf × 0.
    logp = over(view.logp, view.z, states, n_rows).T
    # Each state is a class of its own. `_filtered` explains classes and the two lists of arguments.
    classes = np.broadcast_to(np.arange(n_states), (len(view.units), n_states))
    integers = [view.rows, groups, pt.argsort(groups, kind="stable"), pt.constant(classes)]
    floats = [np.zeros(n_states)]
    return [_filtered("mixture", o, view.rows, view.value, logp + log_prior, floats, integers, first_rows)]


def without_missing_labels(factors: Factors) -> Factors:
    """The model without the missing values of its discrete predictors, where one response reads them row by row."""
    for imputed, predictor in product(discrete(factors), factors.observed):
        if imputed.name == f"{predictor.name}_unobserved":  # This is PyMC's name for the missing values.
            factors = _without_imputed(factors, imputed, predictor)
    return factors


def _without_imputed(factors: Factors, imputed: Parameter, predictor: Observed) -> Factors:
    """The model with each missing value of the predictor summed out, within the row of the response that reads it."""
    responses = readers(factors, [imputed], scored=[])
    if len(responses) != 1:
        return factors
    (response,) = responses
    if response.logp.ndim != 1 or predictor.layout.shape != (response.n_rows,):
        return factors
    (states,), is_cut = _states(factors, [imputed], predictor.n_rows, per_element=False)
    # The sum needs a range that was not cut off, a response from which nothing has been summed out yet, and a log prior
    # for each missing value. `unsummed` strips the final sum from a log prior, to give its terms.
    if is_cut or response.marginal or unsummed(imputed.logp).ndim != 1:
        return factors

    # A variable's `rows` are those that are not missing, among the `n_rows` of the user's array.
    missing_rows = np.setdiff1d(np.arange(predictor.n_rows), predictor.rows)
    lacks_predictor = np.isin(response.rows, missing_rows)
    places = np.searchsorted(missing_rows, response.rows).clip(max=imputed.size - 1)  # Each row's element of `imputed`.
    filled = [np.outer(states, np.ones(imputed.size, int))]
    log_prior = _in_each_state(unsummed(imputed.logp), [imputed.value], filled)  # (states, missing values)
    # A row whose predictor is known has the same density in every state, so equal weights leave that density as it is.
    log_weights = pt.where(lacks_predictor, log_prior[:, places], -np.log(len(states)))
    joint = _in_each_state(response.logp, [imputed.value], filled) + log_weights  # (states, rows)
    marginal = replace(response, logp=simplified(pt.logsumexp(joint, axis=0)), dist=None)

    # For the check, we take the equal weights out again, and add the priors of the values whose response is missing.
    picks = np.random.default_rng(0).integers(len(states), size=imputed.size)
    checked_logp = joint[picks[places], np.arange(len(places))].sum()
    checked_logp += np.count_nonzero(~lacks_predictor) * np.log(len(states))
    without_response = np.flatnonzero(~np.isin(missing_rows, response.rows))
    checked_logp += log_prior[picks, np.arange(imputed.size)][without_response].sum()
    pieces = Pieces(checked_logp, {imputed.value: states[picks]})
    return rewritten(factors, [imputed], [marginal], "by a sum for each row", pieces)


def _without_chain(factors: Factors, chain: Parameter, scored: list[str]) -> Factors:
    """The model with a hidden Markov chain summed out by the forward recursion."""
    transition, _, initial_dist, *_ = chain.dist.owner.inputs
    observed = readers(factors, [chain], scored)
    is_simple = len(observed) == 1 and chain.initial.ndim == 1 and transition.ndim == 2
    view = row_view(observed[0], [chain]) if is_simple else None
    if view is None or (np.diff(view.units) < 0).any():
        raise ScoreError(
            f"The Markov chain '{chain.name}' can be summed out if it is one chain of order 1 with one transition "
            "matrix, and each row of one observed variable reads one of its states, in time order. Write it that way."
        )
    (o,) = observed
    times = view.units
    states = np.arange(len(_at_initial_point(factors, transition)))
    log_initial = [pm.logp(initial_dist, pt.full(initial_dist.type.shape, k), warn_rvs=False).sum() for k in states]
    initial = pt.exp(pt.stack(log_initial))
    logp = over(view.logp, view.z, [states], view.rows.shape[0]).T  # (rows, states)
    integers = [pt.constant(times)[view.rows]]
    marginal = _filtered("markov", o, view.rows, view.value, logp, [initial, transition], integers)
    replaced = replace(o.with_marginal(marginal, chain.name), in_time_order=True)

    # The check uses one random path of the chain.
    path = np.random.default_rng(0).choice(states, chain.size)
    logp_of_data = clone_replace(logp, {view.rows: pt.arange(len(times)), view.value: o.value})
    checked_logp = logp_of_data[np.arange(len(times)), path[times]].sum()
    checked_logp += pt.log(initial[path[0]]) + pt.log(transition[path[:-1], path[1:]]).sum()
    pieces = Pieces(checked_logp, {chain.value: path})
    return rewritten(factors, [chain], [replaced], "by the forward recursion", pieces)


def _filtered(
    recursion: str,
    o: Observed,
    rows: Variable,
    value: Variable,
    logp: Variable,
    floats: list,
    integers: list[Variable],
    rows_with_prior: Variable | None = None,
) -> Marginal:
    """Each row's density given the earlier rows, from the filter that is named `recursion`.

    A class is a set of states in which a row has the same density. `logp`, with shape (rows, classes), is the log
    density of `value` in each class. In the `rows_with_prior`, `logp` already includes the log probability of each
    class. `floats` and `integers` are the filter's other arguments:

    - "mixture" takes the log prior of the states. Its integers are the rows, their groups, the order that sorts them by
      group, and the table of the class of each row in each state.
    - "switchpoint" takes the same prior. Its integers are the rows, and the first row after the switch in each state.
    - "markov" takes the initial probabilities and the transition matrix. Its integers are the times of the rows.
    """
    logp_of_data = clone_replace(logp, {value: pt.constant(o.data)[rows], o.value: pt.constant(o.data)})
    weights = pt.dvector()  # This input weights the rows in `total`, which is a cheaper graph for their sum.
    floats = [logp_of_data, *(simplified(pt.as_tensor(v).astype("float64")) for v in floats)]
    (log_class_probabilities,) = Filter(recursion).predict(floats, *integers)
    if rows_with_prior is not None:
        log_class_probabilities = log_class_probabilities[rows_with_prior].set(0)
    total = Filter(recursion).total(floats, weights, *integers)
    one_step = pt.logsumexp(log_class_probabilities + logp, axis=1)
    return Marginal(rows, value, one_step, needs_history=True, weights=weights, total=total)


def without_shared(factors: Factors) -> Factors:
    """The model with all its remaining discrete parameters summed out, by one sum over their joint states."""
    latents = discrete(factors)
    if not latents:
        return factors
    values = [p.value for p in latents]
    names = [p.name for p in latents]
    observed = [o for o in factors.observed if depends_on([o.logp], *values)]
    rest = factors.without(latents)
    # A scalar `logp` has no term for each row, and a marginal has a `total` only if its rows depend on each other.
    has_independent_rows = all(o.logp.ndim and not (o.marginal and o.marginal.total is not None) for o in observed)
    # `backward` is a parameter's map from its unconstrained scale, and so contains its bounds.
    sets_a_bound = depends_on([p.backward for p in rest.parameters], *values)
    if len(observed) > 1 or not has_independent_rows or sets_a_bound:
        raise ScoreError(
            f"The discrete parameters {names} can be summed out if they enter one observed variable, whose rows are "
            "independent given them, and no bound of another parameter. Use the joint score."
        )
    n_rows = max([1, *(len(o.data) for o in observed)])
    states, is_cut = _states(factors, latents, n_rows, per_element=True)
    state_lists = _all_and_fewer(states, is_cut)
    n_states = len(states[0])

    # The weight of a state includes each prior and each Potential that depends on the latents.
    children = [p for p in rest.parameters if depends_on([p.logp], *values)]
    potentials = [v for v in rest.potentials if depends_on([v], *values)]
    joint_prior = pt.add(0.0, *(p.logp for p in [*latents, *children]), *potentials)
    log_weights = [_in_each_state(joint_prior, values, some) for some in state_lists]

    checked = n_states // 3  # An arbitrary state for the check, away from both ends of the range.
    checked_logp = log_weights[0][checked]
    replaced = []
    for o in observed:
        sums = [
            _shared_marginal(o, values, some, pt.special.log_softmax(weights, axis=0), checked)
            for some, weights in zip(state_lists, log_weights)
        ]
        marginals, checked_likelihoods = zip(*sums)
        replaced.append(o.with_marginal(_with_error(o, *marginals), names[0]))
        checked_logp += checked_likelihoods[0]
    pieces = Pieces(checked_logp, {value: x[checked] for value, x in zip(values, states)})
    summed = rewritten(factors, latents, replaced, f"by a sum over {n_states:,} states", pieces)
    if summed is factors:  # `rewritten` returns the model unchanged if the check fails.
        raise misread(names[0])

    # The priors that depended on the state become one mixture, which enters as a Potential beside flat priors.
    flat = {p: replace(p, logp=pt.constant(0.0), dist=pm.Flat.dist(shape=p.initial.shape)) for p in children}
    mixture = [pt.logsumexp(log_weights[0])] if children or potentials else []
    return replace(
        summed,
        parameters=[flat.get(p, p) for p in summed.parameters],
        potentials=[v for v in summed.potentials if v not in potentials] + mixture,
    )


def _shared_marginal(
    o: Observed, latents: list[Variable], states: list[np.ndarray], log_prior: Variable, checked: int
) -> tuple[Marginal, Variable]:
    """The marginal of a variable whose rows share one state, and its log likelihood in the state number `checked`."""
    if o.marginal is None:
        rows, value = o.new_rows()
        logp = by_row(Slicer(rows, len(o.data), {o.value: value}).take(o.logp))
    else:
        rows = o.marginal.rows
        value = o.marginal.value
        logp = by_row(o.marginal.logp)
    n_rows = len(o.data)
    by_class, classes = _by_class(logp, latents, states, rows, n_rows)
    logp_of_data = clone_replace(by_class, {rows: pt.arange(n_rows), value: o.value})
    checked_logp = logp_of_data[classes[:, checked], np.arange(n_rows)].sum()

    # A switchpoint has two classes, and in each state the class changes at most once, always in the same direction.
    changes = np.diff(classes, axis=0)
    most_changes = np.count_nonzero(changes, axis=0).max(initial=0)
    if classes.max() == 1 and most_changes == 1 and ((changes >= 0).all() or (changes <= 0).all()):
        recursion = "switchpoint"
        early_class = 1 if changes.sum() < 0 else 0
        first_late_rows = np.count_nonzero(classes == early_class, axis=0)
        integers = [rows, pt.constant(first_late_rows)]
        if early_class == 1:  # The filter expects the early class to come first.
            by_class = by_class[::-1]
    else:
        recursion = "mixture"
        one_group = pt.zeros_like(rows)
        integers = [rows, one_group, pt.arange(rows.shape[0]), pt.constant(classes)]
    return _filtered(recursion, o, rows, value, by_class.T, [log_prior], integers), checked_logp


def _by_class(
    logp: Variable, latents: list[Variable], states: list[np.ndarray], rows: Variable, n_rows: int
) -> tuple[Variable, np.ndarray]:
    """The log density by class and chosen row, and a table with shape (n_rows, states) of the class of each pair.

    Many states may give a row the same density. A switchpoint has a state for each row, yet each row has only two
    classes: before the switch, and after it. Where we find no such saving, each state is a class of its own.
    """
    n_states = len(states[0])
    features = _functions_of_latents(logp, latents, rows)
    tables = []
    if all(v.ndim == 1 and depends_on([v], rows) for v in features):
        tables = evaluate([_in_each_state(v, latents, states) for v in features], {rows: np.arange(n_rows)})
    if tables and all(table.shape == (n_states, n_rows) for table in tables):
        # A class is a combination of values of the features.
        levels, codes = zip(*(np.unique(table, return_inverse=True) for table in tables))
        sizes = [len(level) for level in levels]
        if np.prod(sizes, dtype=float) < n_states:
            combinations, classes = np.unique(np.ravel_multi_index(codes, sizes), return_inverse=True)
            values_by_class = [level[index] for level, index in zip(levels, np.unravel_index(combinations, sizes))]
            placeholders = [v.type() for v in features]
            of_features = clone_replace(logp, dict(zip(features, placeholders)))
            by_class = over(of_features, placeholders, values_by_class, rows.shape[0])
            return by_class, np.ascontiguousarray(classes.reshape(n_states, n_rows).T)
    return _in_each_state(logp, latents, states), np.tile(np.arange(n_states), (n_rows, 1))


def switchpoint_of(o: Observed, factors: Factors) -> str | None:
    """The name of a discrete latent that acts as a switchpoint in the likelihood of `o`, or None if none does.

    We try several values of the latents, and see between which rows the functions of the latents change. A switchpoint
    makes only a few such cuts, and they move with it.
    """
    # A latent with more than a few elements is not taken for a set of switchpoints.
    latents = [p for p in discrete(factors) if p.size <= UNROLLED and depends_on([o.logp], p.value)]
    if not latents or not o.logp.ndim:
        return None
    features = _functions_of_latents(o.logp, [p.value for p in latents])
    supports = [support_of(p.dist, p.name) for p in latents]
    n_rows = len(o.data)
    most_cuts = sum(p.size for p in latents)  # Each element of a switchpoint makes one cut.
    patterns_of_cuts = set()
    for shift in (0, -1, 1, -n_rows // 4, n_rows // 4):
        point = {p.value: np.clip(p.initial + shift, s.lower, s.upper) for p, s in zip(latents, supports)}
        for feature in evaluate(features, point):
            if np.shape(feature)[:1] != (n_rows,):
                continue
            table = feature.reshape(n_rows, -1)
            cuts = np.flatnonzero((table[1:] != table[:-1]).any(axis=1))
            if 0 < len(cuts) <= most_cuts:
                patterns_of_cuts.add(tuple(cuts))
    return latents[0].name if len(patterns_of_cuts) > 1 else None


def _functions_of_latents(logp: Variable, latents: list[Variable], *rows: Variable) -> list[Variable]:
    """The largest parts of the graph that depend on the latents, and otherwise only on constants and the `rows`.

    In `where(year < switchpoint, early_rate, late_rate)`, that is `year < switchpoint`.
    """
    free_of_parameters = {v for v in graph_inputs([logp]) if isinstance(v, Constant)} | {*rows, *latents}
    found = []
    for node in toposort([logp]):
        if free_of_parameters.issuperset(node.inputs):
            free_of_parameters.update(node.outputs)
        else:
            found += [v for v in node.inputs if v in free_of_parameters and depends_on([v], *latents)]
    return list(dict.fromkeys(found))


def _in_each_state(graph: Variable, latents: list[Variable], states: list[np.ndarray]) -> Variable:
    """The graph with the latents set to each of the states, stacked on a new leading axis."""
    n_states = len(states[0])
    if n_states <= UNROLLED:  # A few states get a copy of the graph each, in which a term such as 0·λ simplifies away.
        copies = []
        for state in zip(*states):
            constants = {v: pt.constant(x, dtype=v.dtype) for v, x in zip(latents, state)}
            copies.append(simplified(clone_replace(graph, constants)))
        return pt.stack(copies)
    batches = {v: pt.constant(x.astype(v.dtype)) for v, x in zip(latents, states)}
    (stacked,) = vectorised([simplified(graph)], batches)
    return stacked if stacked.ndim > graph.ndim else pt.repeat(stacked[None], n_states, axis=0)


def _states(
    factors: Factors, latents: list[Parameter], n_rows: int, per_element: bool
) -> tuple[list[np.ndarray], bool]:
    """The joint states of the latents, and whether a range without an upper bound had to be cut off.

    The states are sorted by their largest value. With `per_element`, a state gives each element of each latent its own
    value, so a latent's array has shape (states, *its shape). Otherwise a state gives a latent one number, for a sum
    that is taken separately for each element. Raises ScoreError if the states are too many for `n_rows` rows.
    """
    supports = [support_of(p.dist, p.name) for p in latents]
    names = [p.name for p in latents]
    largest_count = max([0, *(o.data.max() for o in factors.observed if o.support.discrete)])
    log_prior = pt.add(0.0, *(p.logp if per_element else unsummed(p.logp) for p in latents))
    is_bounded = all(np.isfinite(s.upper - s.lower).all() for s in supports)
    # A support has an `obstacle` if it is no plain range, as when its bound is set by another parameter.
    is_cut = any(not np.isfinite(np.max(s.upper)) and not s.obstacle for s in supports)

    reach = FIRST_REACH
    while True:
        ranges = [_range_of(p, support, reach, largest_count) for p, support in zip(latents, supports)]
        if per_element:
            states = _all_combinations(ranges, [p.initial.shape for p in latents], names, n_rows)
            filled = states
        else:
            states = _all_combinations(ranges, [() for _ in latents], names, n_rows)
            if len(states[0]) * n_rows > MAX_CELLS:
                raise _too_many(names, f"{len(states[0]):,}", n_rows)
            filled = [np.multiply.outer(x, np.ones(p.initial.shape, int)) for x, p in zip(states, latents)]
        log_masses = _in_each_state(log_prior, [p.value for p in latents], filled)
        covered_mass = np.exp(_at_initial_point(factors, log_masses)).sum(axis=0)
        if is_bounded or (covered_mass > 1 - NEGLECTED_MASS).all():
            break
        reach *= 2

    # If the prior has no free parameter, a state that it rules out can never matter.
    if per_element and all(isinstance(v, Constant) for v in graph_inputs([log_masses])):
        is_possible = np.isfinite(evaluate([log_masses])[0])
        states = [x[is_possible] for x in states]
    n_states = len(states[0])
    if n_states > MAX_STATES or n_states * n_rows > MAX_CELLS:
        raise _too_many(names, f"{n_states:,}", n_rows)
    return states, is_cut


def _range_of(latent: Parameter, support: Space, reach: int, largest_count: int) -> range:
    """The values of one element of a latent. An unbounded end is cut off at least `reach` from the initial value."""
    low = np.min(support.lower)
    high = np.max(support.upper)
    if not np.isfinite(low):
        low = latent.initial.min() - reach
    if not np.isfinite(high):
        beyond_data = 0 if support.obstacle else COUNT_MULTIPLE * largest_count + FIRST_REACH
        high = max(latent.initial.max() + reach, beyond_data)
    return range(int(low), int(high) + 1)


def _all_combinations(
    ranges: list[range], shapes: list[tuple[int, ...]], names: list[str], n_rows: int
) -> list[np.ndarray]:
    """Every way to fill arrays of these shapes, each from its own range, sorted by the largest value.

    The result has an array with shape (combinations, *shape) for each shape. `names` and `n_rows` are for the error.
    """
    sizes = [int(np.prod(shape)) for shape in shapes]
    element_ranges = []
    for values, size in zip(ranges, sizes):
        element_ranges += [values] * size
    log10_count = sum(np.log10(len(values)) for values in element_ranges)
    if log10_count > np.log10(MAX_LISTED):
        raise _too_many(names, f"about 10^{log10_count:.0f}", n_rows)
    grid = np.array(list(product(*element_ranges)))
    grid = grid[np.argsort(grid.max(axis=1), kind="stable")]
    blocks = np.split(grid, np.cumsum(sizes)[:-1], axis=1)
    return [block.reshape(len(grid), *shape) for block, shape in zip(blocks, shapes)]


def _too_many(names: list[str], count: str, n_rows: int) -> ScoreError:
    limit = min(MAX_STATES, MAX_CELLS // n_rows)
    return ScoreError(
        f"The discrete parameters {names} have {count} joint states, and for {n_rows:,} rows the prequential score "
        f"sums up to {limit:,}. Narrow their priors, or use the joint score."
    )


def _at_initial_point(factors: Factors, graph: Variable) -> np.ndarray:
    """The value of a graph at the data and the initial values of the parameters."""
    point = {p.value: p.initial for p in factors.parameters} | {o.value: o.data for o in factors.observed}
    return evaluate([graph], point)[0]


def _all_and_fewer(states: list[np.ndarray], is_cut: bool) -> list[list[np.ndarray]]:
    """The states, followed by their first three quarters if a range was cut off.

    The difference between the two sums shows whether the cut matters.
    """
    if not is_cut:
        return [states]
    return [states, [x[: 3 * len(x) // 4] for x in states]]


def _with_error(o: Observed, marginal: Marginal, shorter: Marginal | None = None) -> Marginal:
    """The marginal with an estimate of its error: how far its log likelihood lies from that of a `shorter` sum."""
    if shorter is None:
        return marginal
    return replace(marginal, error=marginal.whole(o).sum() - shorter.whole(o).sum())
