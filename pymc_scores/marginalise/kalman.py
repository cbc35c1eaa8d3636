"""Integrate out a Gaussian time series by the Kalman filter, at a cost that is linear in the number of rows.

For example, take a random walk x that is seen with noise, as y[t] ~ Normal(x[t], σ). Given the earlier rows, y[t] is
Normal, and the filter gives its mean and variance. These one-step densities replace the likelihood, and x leaves the
model. This file finds the variables that can be treated so, and builds the graph that calls the filter.

A model is held as its `Factors`, which are its log densities as PyTensor graphs. A `StateSpace` holds the matrices of
the state equation x ← Tx + c + N(0, W) and of the observation y = offset + Zx + N(0, H). `rewritten` puts a new
likelihood in place only if it passes a numerical check against the old one. The argument `scored` names the observed
variables that are to be predicted.

An `Observed` variable's `data` leave out its missing values, while its `layout` has the user's full shape. It has
`gaps` if it is multivariate and its missing values are still parameters. The `readers` of some latents are the observed
variables whose likelihood depends on them, with the `scored` ones last. None are listed if another variable's prior
depends on those latents.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.extra_ops import CumOp

from pymc_scores.backend.graphs import simplified
from pymc_scores.errors import ScoreError
from pymc_scores.graph.centring import is_gaussian
from pymc_scores.graph.certificate import Assignment, random_points, rewritten, same_density
from pymc_scores.graph.factors import Factors, Marginal, Observed, Parameter
from pymc_scores.graph.families import family, parameters, variance_of
from pymc_scores.graph.latents import SHORT
from pymc_scores.graph.operations import depends_on
from pymc_scores.graph.slicing import Slicer
from pymc_scores.graph.state_space import StateSpace
from pymc_scores.marginalise.filters import Filter
from pymc_scores.marginalise.states import NotLinear, state_space
from pymc_scores.marginalise.units import readers

HOW = "by the Kalman filter"  # Reports name the method in these words.


def with_given_states(factors: Factors) -> Factors:
    """The model with one-step densities for each observed variable that is itself a state-space model.

    Those are the models of pymc-extras, which come with their matrices, and Gaussian series with missing values.
    """
    for o in factors.observed:
        if o.state_space is not None:
            one_step = _filtered_series(o, o.state_space, latent="")
            require_same_filter(one_step, o, random_points(factors, count=1))
            # `passes` records, for reports, what was integrated out and how.
            with_one_step = factors.without(latents=[], replaced=[one_step])
            factors = replace(with_one_step, passes=[*factors.passes, f"the states {HOW}"])
        elif o.gaps and o.layout.ndim == 1:
            factors = _without_gaps(factors, o)
    return factors


def _without_gaps(factors: Factors, series: Observed) -> Factors:
    """The model with the missing values of an observed Gaussian series integrated out, if nothing else reads them."""
    missing = [p for p in factors.parameters if p.name == f"{series.name}_unobserved"]
    if [o.name for o in readers(factors, missing, scored=[])] not in ([], [series.name]):
        return factors
    # An empty list of readers may also mean that a prior reads the missing values, so that is tested separately.
    if depends_on(factors.without(missing).prior_terms, *(p.value for p in missing)):
        return factors
    # The complete series is treated as a latent one that is seen without noise.
    complete = pt.tensor(shape=series.layout.shape)
    try:
        system = state_space(complete, pt.constant(0.0), {complete: series.dist}, series.n_rows)
    except NotLinear:
        return factors
    one_step = replace(_filtered_series(series, system, latent=""), gaps=False)
    return rewritten(factors, missing, [one_step], HOW)


def require_same_filter(ours: Observed, theirs: Observed, points: list[Assignment]) -> None:
    """Raise unless our filter and that of pymc-extras give the same likelihood at these values of the parameters."""
    if not same_density(ours.logp.sum(), theirs.logp, points):
        raise ScoreError(
            f"The state-space model of '{ours.name}' does not give the likelihood of the standard Kalman filter. Build "
            'it with filter_type="standard" and cov_jitter=0.'
        )


def without_states(factors: Factors, scored: list[str]) -> Factors:
    """The model without the latent Gaussian series that enter the mean of a Normal likelihood linearly."""
    for o, latents, system in list(latent_series(factors, scored)):
        factors = rewritten(factors, latents, [_filtered_series(o, system, latents[0].name)], HOW)
    return factors


def latent_series(factors: Factors, scored: list[str]) -> Iterator[tuple[Observed, list[Parameter], StateSpace]]:
    """Yield each observed variable whose mean is linear in latent series, with those series and its matrices."""
    for o in factors.observed:
        if o.dist is None or family(o.dist) not in ("Normal", "LogNormal") or o.layout.ndim != 1:
            continue
        if depends_on([o.logp], *(other.value for other in factors.observed if other is not o)):
            continue
        mean, noise = map(o.for_all_rows, parameters(o.dist))  # These then cover the missing rows too.
        latents = _series_behind(mean, factors)
        values = [p.value for p in latents]
        if not latents or readers(factors, latents, scored) != [o] or depends_on([noise], *values):
            continue
        try:
            system = state_space(mean, variance_of(noise), {p.value: p.dist for p in latents}, o.n_rows)
        except NotLinear:
            continue
        if not depends_on(system.graphs, *values):
            yield o, latents, system


def _series_behind(mean: Variable, factors: Factors) -> list[Parameter]:
    """The Gaussian latents in the mean that are random walks or autoregressions, or that go into a cumulative sum.

    A vector of no more than `SHORT` values is taken for a few coefficients, and not for a series.
    """
    cumulative_sums = [v for v in ancestors([mean]) if v.owner and isinstance(v.owner.op, CumOp)]
    return [
        p
        for p in factors.parameters
        if p.role == "latent"
        and is_gaussian(p)
        and p.initial.ndim == 1
        and p.size > SHORT
        and depends_on([mean], p.value)
        and (family(p.dist) in ("RandomWalk", "AutoRegressive") or depends_on(cumulative_sums, p.value))
    ]


def _filtered_series(o: Observed, system: StateSpace, latent: str) -> Observed:
    """The variable with its one-step densities, and marked as a series whose rows must be taken in time order."""
    one_step = filtered(o, system, latent, places=o.rows, length=o.n_rows)
    return replace(one_step, in_time_order=True, state_space=None)


def filtered(o: Observed, system: StateSpace, latent: str, places: np.ndarray, length: int) -> Observed:
    """The variable `o` with the states of `system` integrated out, so that each row has its density given earlier ones.

    `system` describes `length` rows, some of which may be missing, and `places` says which of them the data are.
    `latent` names what was integrated out, for messages, and may be empty.

    The new density is a graph of any chosen `rows`, of a trial `value` in each, and of `weights` for their log
    densities. Each row is predicted from the actual data of the earlier ones among `rows`, so it `needs_history`.
    `logp` has a term for each row, and `total` is a cheaper graph of their weighted sum at the actual data.
    """
    rows, value = o.new_rows()
    weights = pt.dvector()
    times = pt.constant(system.times[places])
    count = rows.shape[0]
    # The filter needs the rows sorted by time. Rows with the same time keep the order in which they were given.
    order = pt.argsort(times[rows] * count + pt.arange(count))
    sorted_rows = rows[order]
    slicer = Slicer(pt.constant(places)[sorted_rows], length)

    def for_sorted_rows(graph: Variable, *shape_in_row: int) -> Variable:
        """The graph's entry for each of the sorted rows, from one that has an entry for every row or one for all."""
        graph = simplified(pt.atleast_Nd(graph, n=1 + len(shape_in_row)).astype("float64"))
        is_same_in_all_rows = graph.type.broadcastable[0]
        return pt.alloc(graph if is_same_in_all_rows else slicer.take(graph), count, *shape_in_row)

    is_lognormal = o.dist is not None and family(o.dist) == "LogNormal"
    data = o.data.ravel().astype(float)
    offset = for_sorted_rows(system.offset)
    y = pt.constant(np.log(data) if is_lognormal else data)[sorted_rows]
    transition = [simplified(v.astype("float64")) for v in (system.T, system.c, system.W)]
    # The filter takes the real-valued arrays y − offset, Z, H, T, c and W as one list, and the times separately.
    floats = [y - offset, for_sorted_rows(system.Z, system.size), for_sorted_rows(system.H), *transition]

    mean, variance = Filter("kalman").predict(floats, times[sorted_rows])
    # Indexing by the inverse of `order` puts the predictions back in the order of `rows`.
    mean_and_sd = [v[pt.argsort(order)] for v in (offset + mean, pt.sqrt(variance))]
    if value.ndim > 1:  # pymc-extras holds a series as a matrix with one column.
        mean_and_sd = [v[:, None] for v in mean_and_sd]
    distribution = pm.LogNormal if is_lognormal else pm.Normal
    logp = pm.logp(distribution.dist(*mean_and_sd), value)

    total = Filter("kalman").total(floats, weights[order], times[sorted_rows])
    if is_lognormal:
        total -= pt.dot(y, weights[order])  # The Jacobian of the logarithm.
    return o.with_marginal(Marginal(rows, value, logp, needs_history=True, weights=weights, total=total), latent)
