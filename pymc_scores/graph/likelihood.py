"""Compute a model's log likelihood for many parameter vectors at once, over any part of the data.

A sequential Monte Carlo sampler holds a population of *particles*: values of the unconstrained parameter vector,
stacked in an array `theta` with the shape (particles, parameters). It takes in the data one *step* at a time. A step is
one row of the data or a group of rows, and a `Schedule` says which rows arrive at which step. The sampler needs the log
likelihood of the next steps (`Likelihood.increments`), and the log posterior given the steps so far
(`Likelihood.density`). Scoring rules also need the derivatives of the log density in the observed values.

An array of all particles × all rows would not fit in the processor's cache. So the rows are split into *tiles* of
consecutive steps, and each tile is computed for one batch of particles at a time.

Integrating out latent variables can tie the rows of a variable together, in two ways. If it *needs its history*, the
density of a row is conditional on the earlier rows, which must be computed along with it. If it reads the *arrivals*,
it takes the step of every row of the data as an input, and finds the earlier rows from that. A Poisson mixed model does
so, since each row's density is an integral over its group's effect, given the group's earlier rows.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_scores.backend.compiled import ArrayFunction, compile_function, given
from pymc_scores.backend.graphs import for_cheap_gradient, simplified, simplified_together, vectorised
from pymc_scores.backend.interpreter import NumPyFunction
from pymc_scores.checks.base import NO_DERIVATIVE
from pymc_scores.errors import ScoreError
from pymc_scores.graph.operations import by_row, depends_on
from pymc_scores.graph.repeats import representatives
from pymc_scores.graph.rounding import without_cancellation
from pymc_scores.graph.rows import RowGraph

# From `theta` to the log density of each particle, and its gradient. Each is empty unless it was asked for.
type BatchDensity = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

TILE_ELEMENTS = 2**17  # 1 MB an array: smaller ones waste time in Python, and larger ones miss the cache
TILE_ROWS = 1024  # the usual number of rows in a tile, if each row holds one value
SHORT_GRAPH = 64  # a function of no more NumPy calls holds few arrays at once, so each can be twice as large
ROWS_OVER_FIXED = 4  # a tile's rows take at least this many times the space of what each tile computes anew
MAX_PREPARED_ROWS = 4 * TILE_ROWS  # for more rows, keeping what no particle changes saves little and takes much memory
TRIAL_PARTICLES = 3  # the size of the batch with which the sizes of a function's arrays are measured


class Schedule:
    """The step at which each row of each observed variable arrives.

    It is made from an array for each variable, which gives the step of each of its rows. For variable i, `rows[i]`
    lists the rows in the order of their arrival, and `steps[i]` has their steps in that order. The rows of step t are
    ``rows[i][bounds[i][t] : bounds[i][t + 1]]``.
    """

    def __init__(self, steps: list[np.ndarray], n_steps: int) -> None:
        self.n_steps = n_steps
        self.arrivals = steps  # the arrays as they were given, in the order of the data
        self.rows = [np.argsort(s, kind="stable") for s in steps]
        self.steps = [s[rows] for s, rows in zip(steps, self.rows)]
        self.bounds = [np.searchsorted(s, np.arange(n_steps + 1)) for s in self.steps]


@dataclass(frozen=True)
class Tile:
    """The data of a range of steps. Each list has an entry for each observed variable.

    `rows` may hold more than the rows of those steps: all the earlier rows of a variable that needs its history, or one
    filler row of a variable that has none in the range.
    """

    rows: list[np.ndarray]  # the indices of the rows to compute
    values: list[np.ndarray]  # the data in those rows
    steps: list[np.ndarray]  # the step of each row that belongs to the range
    own: list[slice]  # the part of `rows` that belongs to the range
    batch_size: int  # the number of particles to compute at once
    arrivals: Sequence[np.ndarray] = ()  # the step of every row, for each variable whose density reads it

    def arguments(self, changed: int | None = None, value: np.ndarray | None = None) -> list[np.ndarray]:
        """The rows and the values of each variable in turn, and then the `arrivals`.

        The variable at the index `changed` gets `value` for its data.
        """
        arguments = []
        for i, (rows, data) in enumerate(zip(self.rows, self.values)):
            arguments += [rows, value if i == changed else data]
        return [*arguments, *self.arrivals]  # type: ignore[list-item]

    def batches(self, count: int) -> Iterator[slice]:
        """Slices that split `count` particles into batches."""
        return (slice(i, i + self.batch_size) for i in range(0, count, self.batch_size))


class _Versions(NamedTuple):
    """A compiled log density and its gradient. The value is a function's first output, and the gradient its last."""

    value: ArrayFunction
    gradient: ArrayFunction
    both: ArrayFunction

    def choose(self, *, value: bool, gradient: bool) -> ArrayFunction:
        if not gradient:
            return self.value
        return self.both if value else self.gradient


class Likelihood:
    """The compiled log prior and log likelihood of a model. It holds no graph, and can be sent to another process.

    Parameters
    ----------
    graph
        The log prior and each observed variable's log density, as graphs of one parameter vector and of any rows.
    differentiated
        The indices of the observed variables for which `slopes` will be called.
    backend
        The compiler, or None to have one chosen.
    gradient
        Whether to compile the gradient in the parameters. With "always", a model that has none is refused.
    profiled
        The indices of the observed variables for which `profile` will be called.

    Notes
    -----
    The coordinates of a hierarchy's group effects can be taken centred or non-centred. `as_written` marks those that
    are in the form that the user wrote, and `can_centre` and `can_uncentre` mark those that have another.

    For each coordinate of `theta`, `labels` has its name, `initial` its initial value, and `transformed` whether its
    variable has a transform. `roles` says whether it is a "parameter", a "hyperparameter" or a "latent".
    """

    def __init__(
        self,
        graph: RowGraph,
        differentiated: list[int],
        backend: str | None,
        gradient: Literal["always", "if possible", "never"],
        profiled: Sequence[int] = (),
    ) -> None:
        self.labels = graph.vector.labels
        self.roles = graph.vector.roles
        self.initial = graph.vector.initial
        self.as_written = np.ones(graph.vector.size, bool)
        self.transformed = graph.vector.transformed
        self.can_uncentre = graph.vector.can_uncentre
        self.can_centre = graph.vector.can_centre
        self.data = [term.observed.data for term in graph.terms]
        self.needs_history = [term.needs_history for term in graph.terms]  # whether a row needs all the earlier ones
        self._read_arrivals = [i for i, term in enumerate(graph.terms) if term.arrivals is not None]
        # A density that reads the arrivals takes an integral for each row, and for each value at which it is evaluated.
        self.has_costly_rows = bool(self._read_arrivals)
        self.whole = graph.whole  # whether the rows can only be computed all at once
        self.fixed_shapes = backend == "jax"  # JAX compiles anew for each shape, so only a few shapes are used.
        # If many rows are identical, this gives the first row that is like each. It is None otherwise.
        self._representatives = None if self.fixed_shapes else representatives(graph, graph.terms[0])

        exact = simplified_together([graph.prior, *(term.logp for term in graph.terms)])
        # Differences of log Γ at huge arguments are mostly rounding error, so `without_cancellation` makes the density
        # NaN there, which counts as zero. The model `is_cut_off` if that has changed any of its graphs.
        prior, *logps = (without_cancellation(g, graph.vector.theta) for g in exact)
        self.is_cut_off = [prior, *logps] != exact
        self._pointwise = _compile_batched(graph, [prior, *logps], backend)
        self._compile_totals(graph, prior, logps, backend, gradient)
        if (self.can_uncentre | self.can_centre).any():
            self._standardisation = _compile_batched(graph, graph.vector.standardisation(), backend)
        self._slopes = {}
        for i in differentiated:
            probe = graph.terms[i].value.type()
            self._slopes[i] = _compile_batched(graph, _slopes(graph, exact, i, probe), backend, extra_inputs=[probe])
        self._profiles = {}
        for i in profiled:
            # A row's `logp` may be only its share of a joint log density: that of a group whose latent was integrated
            # out, or of a vector with missing coordinates. Then `alone` is the marginal log density of that row.
            alone = graph.terms[i].alone
            self._profiles[i] = _compile_profile(graph, i, logps[i] if alone is None else simplified(alone), backend)

        self._fixed_size, self._row_size = self._footprint()
        function = self._total.both
        is_short = isinstance(function, NumPyFunction) and len(function.calls) <= SHORT_GRAPH
        self._tile_elements = 2 * TILE_ELEMENTS if is_short else TILE_ELEMENTS

    def _compile_totals(
        self, graph: RowGraph, prior: Variable, logps: list[Variable], backend: str | None, gradient: str
    ) -> None:
        """Set `_total`, which computes a weighted sum of the rows' log densities, `_prior` and `has_gradient`.

        Both functions take a vector of weights for each variable, and a flag that adds the log prior to the total.
        """
        theta = graph.vector.theta
        # Idle rows are the filler rows and the earlier rows of a tile, which are computed but have the weight 0.
        has_idle_rows = len(logps) > 1 or any(self.needs_history)
        weights = []
        sums = []
        for term, logp in zip(graph.terms, logps):
            marginal = term.observed.marginal
            if marginal is not None and term.total is not None:
                # `term.total` is a cheaper graph of the weighted sum. It reads the weights from `marginal.weights`.
                weights.append(marginal.weights)
                sums.append(without_cancellation(simplified(term.total), theta))
            else:
                weights.append(pt.dvector())
                sums.append(_weighted_sum(logp, weights[-1], has_idle_rows=has_idle_rows))
        # The prior is computed along with the first tile, since the two share the transforms of the parameters.
        with_prior = pt.scalar(dtype="bool")
        total = for_cheap_gradient(sum(sums) + pt.where(with_prior, prior, 0))

        prior_outputs = [prior]
        total_outputs = [total]
        self.has_gradient = gradient != "never"
        if self.has_gradient:
            failure = "The model's log density has no gradient in its parameters"
            try:
                prior_gradient = _gradient(prior, theta, failure)
                total_gradient = _gradient(total, theta, failure)
            except ScoreError:
                if gradient == "always":
                    raise
                self.has_gradient = False
            else:
                prior_outputs.append(prior_gradient)
                total_outputs.append(total_gradient)
        inputs = [*weights, with_prior]
        # The prior runs on its own too seldom to repay PyTensor's rewrites, which `stable` skips.
        self._prior = _versions(_compile_batched(graph, prior_outputs, backend, extra_inputs=inputs, stable=True))
        self._total = _versions(_compile_batched(graph, total_outputs, backend, extra_inputs=inputs))

    def _footprint(self) -> tuple[int, float]:
        """The size of the largest intermediate array for one particle, as a pair (fixed size, size for each row).

        With r rows, that array is taken to have max(fixed size, r · size for each row) elements.
        """
        n_rows = max(len(y) for y in self.data)
        if not isinstance(self._pointwise, NumPyFunction):
            # The arrays inside another backend cannot be watched, so their sizes are guessed.
            fixed_size = n_rows**2 if any(self.needs_history) else len(self.initial)
            return fixed_size, max(y[0].size for y in self.data)
        if self.whole or any(self.needs_history):
            return self._largest_array(self._pointwise, n_rows), 1.0
        many = min(n_rows, TILE_ROWS)
        for_few = self._largest_array(self._pointwise, n_rows=min(n_rows, 2))
        for_many = self._largest_array(self._pointwise, n_rows=many)
        row_size = for_many / many if for_many > for_few else 1.0
        return for_few, row_size

    def _largest_array(self, function: NumPyFunction, n_rows: int) -> int:
        """The most elements for each particle in any array that `function` makes for the first `n_rows` rows."""
        sizes = [1]

        def record(result: object) -> None:
            if isinstance(result, np.ndarray) and result.shape[:1] == (TRIAL_PARTICLES,):
                sizes.append(result.size // TRIAL_PARTICLES)

        particles = np.tile(self.initial, (TRIAL_PARTICLES, 1))
        function(particles, self.as_written, *self.arguments(slice(n_rows)), watch=record)
        return max(sizes)

    def arguments(self, rows: slice = slice(None)) -> list[np.ndarray]:
        """The `arguments` of `pointwise` for the same `rows` of each variable. The rows arrive in their own order."""
        arguments = []
        for y in self.data:
            arguments += [np.arange(*rows.indices(len(y))), y[rows]]
        in_own_order = [np.arange(len(self.data[i])) for i in self._read_arrivals]
        return arguments + in_own_order

    def tile(self, schedule: Schedule, start: int, stop: int) -> Tile:
        """One tile for the steps from `start` up to `stop`, however many rows they have."""
        rows = []
        steps = []
        own = []
        for i, (ordered, bounds) in enumerate(zip(schedule.rows, schedule.bounds)):
            first = bounds[start]
            last = bounds[stop]
            if last > first:
                begin = 0 if self.needs_history[i] else first
                rows.append(ordered[begin:last])
                own.append(slice(first - begin, last - begin))
            else:  # Some Ops fail on empty arrays, so one row is computed and then ignored.
                rows.append(ordered[:1])
                own.append(slice(0, 0))
            steps.append(schedule.steps[i][first:last])
        values = [y[r] for y, r in zip(self.data, rows)]
        batch_size = self._batch_size(max(map(len, rows)))
        arrivals = [schedule.arrivals[i] for i in self._read_arrivals]
        return Tile(rows, values, steps, own, batch_size, arrivals)

    def _batch_size(self, n_rows: int) -> int:
        """The number of particles whose arrays for this many rows fit in the cache."""
        elements_per_particle = max(self._fixed_size, self._row_size * n_rows)
        return max(1, int(self._tile_elements // elements_per_particle))

    def tiles(self, schedule: Schedule, start: int, stop: int) -> Iterator[Tile]:
        """Tiles that cover the steps from `start` up to `stop`. Rows that depend on each other stay in one tile."""
        if self.whole or any(self.needs_history):
            yield self.tile(schedule, start, stop)
            return
        rows_per_step = max(map(len, self.data)) / schedule.n_steps
        elements_per_particle = max(TILE_ROWS, ROWS_OVER_FIXED * self._fixed_size)
        steps_per_tile = max(1, int(elements_per_particle / (self._row_size * rows_per_step)))
        while start < stop:
            count = min(steps_per_tile, stop - start)
            if self.fixed_shapes and count < steps_per_tile:
                count = _power_of_eight_below(count)
            yield self.tile(schedule, start, start + count)
            start += count

    def _call(self, function: Callable, theta: np.ndarray, *arguments: np.ndarray | float) -> list[np.ndarray]:
        """The results of a compiled function, each with one entry for each particle."""
        count = len(theta)
        if self.fixed_shapes:  # The batch is filled up with repeats of its particles.
            theta = np.resize(theta, (_power_of_eight_above(count), theta.shape[1]))
        return _for_each_particle(count, function(theta, *arguments))

    def in_form(self, as_written: np.ndarray) -> "Likelihood":
        """The same model, with each coordinate that is not `as_written` switched between centred and non-centred."""
        other = copy.copy(self)
        other.as_written = as_written
        return other

    def standardisation(self, theta: np.ndarray) -> list[np.ndarray]:
        """Two arrays like `theta`, shift and factor, such that written form = shift + factor · other form."""
        return self._call(self._standardisation, theta, self.as_written, *self.arguments(slice(1)))

    def pointwise(self, theta: np.ndarray, arguments: list[np.ndarray]) -> list[np.ndarray]:
        """The log prior with the shape (particles,), and then each variable's log densities, (particles, rows, …).

        `arguments` holds the indices of the rows and the values of each variable in turn, and then the arrivals of each
        variable that reads them.
        """
        if self._representatives is None or arguments[1].ndim > 1:
            return self._call(self._pointwise, theta, self.as_written, *arguments)
        # Rows that are alike and have the same value are computed once. A complex number makes one key of the two.
        rows, values = arguments
        _, firsts, places = np.unique(self._representatives[rows] + 1j * values, return_index=True, return_inverse=True)
        prior, logp = self._call(self._pointwise, theta, self.as_written, rows[firsts], values[firsts])
        return [prior, logp[:, places]]

    def varying(self, index: int, theta: np.ndarray, tile: Tile) -> Callable[[np.ndarray], list[np.ndarray]]:
        """`pointwise` as a function of one variable's values. Where possible, the rest is computed only once."""
        if self._representatives is not None or self.fixed_shapes:
            return lambda values: self.pointwise(theta, tile.arguments(index, values))
        position = 3 + 2 * index  # The arguments are theta, as_written, and then rows and values for each variable.
        function = given(self._pointwise, theta, self.as_written, *tile.arguments(), but=position)
        return lambda values: _for_each_particle(len(theta), function(values))

    def profile(self, index: int, theta: np.ndarray, arguments: list[np.ndarray], grid: np.ndarray) -> np.ndarray:
        """One variable's log densities at each of a `grid` of its values, with the shape (particles, grid, rows, …)."""
        (logp,) = self._profiles[index](theta, self.as_written, *arguments, grid.astype(self.data[index].dtype))
        return np.broadcast_to(logp, (len(theta), *logp.shape[1:]))

    def slopes(self, index: int, theta: np.ndarray, arguments: list[np.ndarray], probe: np.ndarray) -> list[np.ndarray]:
        """The gradient of the joint log density in one variable's values, and its Hessian there times `probe`.

        `probe` has the shape of those values. If the variable's own term has a Hessian whose diagonal is known in
        closed form, only that diagonal is used for it.
        """
        return self._call(self._slopes[index], theta, self.as_written, *arguments, probe)

    def density(
        self,
        schedule: Schedule,
        stop: int,
        fraction: float = 0.0,
        *,
        value: bool = True,
        gradient: bool = False,
        start: int | None = None,
    ) -> BatchDensity:
        """The unnormalised log posterior given the steps before `stop`, as a function of `theta`.

        The likelihood of step `stop` itself enters with the power `fraction`. If `start` is given, the prior and the
        steps before `start` are left out. The flags `value` and `gradient` say which of the two are wanted. A value
        that is not finite becomes −inf.
        """
        first = start or 0
        end = stop + 1 if fraction > 0 else stop
        with_prior = start is None

        def parts() -> Iterator[tuple[ArrayFunction, Tile]]:
            """Functions of `theta` whose results add up to the density, each with the tile that it covers."""
            if with_prior and end == 0:
                # No step has arrived. The prior's function still takes rows as arguments, so they get the weight 0.
                tile = self.tile(schedule, start=0, stop=1 if self.whole else 0)
                no_weights = [np.zeros(len(rows)) for rows in tile.rows]
                prior = self._prior.choose(value=value, gradient=gradient)
                yield self._on_tile(prior, tile, no_weights, with_prior=True), tile
            if first < end:
                total = self._total.choose(value=value, gradient=gradient)
                for k, (tile, weights) in enumerate(self._weighted_tiles(schedule, first, stop, fraction)):
                    yield self._on_tile(total, tile, weights, with_prior=with_prior and k == 0), tile

        n_rows = sum(bounds[end] - bounds[first] for bounds in schedule.bounds)
        # For few rows the parts are made once and kept. For many, they are made again in each call.
        prepared = list(parts()) if n_rows <= MAX_PREPARED_ROWS else None

        def density(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values = np.zeros(len(theta) if value else 0)
            gradients = np.zeros(theta.shape if gradient else 0)
            with np.errstate(all="ignore"):
                for function, tile in prepared or parts():
                    for batch in tile.batches(len(theta)):
                        results = self._call(function, theta[batch])
                        if value:
                            values[batch] += results[0]
                        if gradient:
                            gradients[batch] += results[-1]
            values[~np.isfinite(values)] = -np.inf
            return values, gradients

        return density

    def _on_tile(
        self, function: ArrayFunction, tile: Tile, weights: list[np.ndarray], *, with_prior: bool
    ) -> ArrayFunction:
        """`_prior` or `_total` as a function of `theta` alone.

        `given` fixes all the arguments but the first, so `self.initial` only holds the place of `theta`.
        """
        return given(function, self.initial, self.as_written, *tile.arguments(), *weights, np.array(with_prior))

    def _weighted_tiles(
        self, schedule: Schedule, start: int, stop: int, fraction: float
    ) -> Iterator[tuple[Tile, list[np.ndarray]]]:
        """Tiles with a weight for each row: 1 in the steps from `start` up to `stop`, and `fraction` in step `stop`.

        If many rows are identical, each distinct row comes once, with the sum of the weights of its copies.
        """
        end = stop + 1 if fraction > 0 else stop
        first = schedule.bounds[0][start]
        last = schedule.bounds[0][end]
        if self._representatives is None or first == last:
            for tile in self.tiles(schedule, start, end):
                weights = [np.zeros(len(rows)) for rows in tile.rows]
                for of_variable, own, steps in zip(weights, tile.own, tile.steps):
                    of_variable[own] = np.where(steps < stop, 1.0, fraction)
                yield tile, weights
            return
        # Identical rows are looked for only in a model with one observed variable.
        powers = np.where(schedule.steps[0][first:last] < stop, 1.0, fraction)
        counts = np.bincount(self._representatives[schedule.rows[0][first:last]], weights=powers)
        distinct = np.flatnonzero(counts)
        for rows in np.array_split(distinct, 1 + len(distinct) // TILE_ROWS):
            tile = Tile([rows], [self.data[0][rows]], steps=[], own=[], batch_size=self._batch_size(len(rows)))
            yield tile, [counts[rows]]

    def increments(self, schedule: Schedule, theta: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The log likelihood of each step from `start` up to `stop`, with the shape (particles, steps)."""
        result = np.zeros((len(theta), stop - start))
        with np.errstate(all="ignore"):
            for tile in self.tiles(schedule, start, stop):
                arguments = tile.arguments()
                for batch in tile.batches(len(theta)):
                    _, *logps = self.pointwise(theta[batch], arguments)
                    for logp, own, steps in zip(logps, tile.own, tile.steps):
                        add_by_step(result[batch], _row_totals(logp)[:, own], steps - start)
        result[~np.isfinite(result)] = -np.inf
        return result


def add_by_step(totals: np.ndarray, terms: np.ndarray, steps: np.ndarray) -> None:
    """Add column j of `terms` to column ``steps[j]`` of `totals`, in place. `steps` must be sorted."""
    if len(steps) == 0:
        return
    firsts = np.flatnonzero(np.diff(steps, prepend=-1))
    is_one_row_per_step = len(firsts) == len(steps) == steps[-1] - steps[0] + 1
    if is_one_row_per_step:
        totals[:, steps[0] : steps[-1] + 1] += terms
    else:
        totals[:, steps[firsts]] += np.add.reduceat(terms, firsts, axis=1)


def _power_of_eight_below(count: int) -> int:
    """The largest of 1, 8, 64, ... that is at most `count`."""
    power = 1
    while 8 * power <= count:
        power *= 8
    return power


def _power_of_eight_above(count: int) -> int:
    """The smallest of 1, 8, 64, ... that is at least `count`."""
    power = 1
    while power < count:
        power *= 8
    return power


def _for_each_particle(count: int, results: list[np.ndarray]) -> list[np.ndarray]:
    """The results with `count` entries each: filling is cut off, and a result common to all particles is repeated."""
    return [r[:count] if len(r) >= count else np.broadcast_to(r, (count, *r.shape[1:])) for r in results]


def _row_totals(logp: np.ndarray) -> np.ndarray:
    """Log densities with the shape (particles, rows, …), summed to the shape (particles, rows)."""
    return logp if logp.ndim == 2 else logp.reshape(*logp.shape[:2], -1).sum(axis=2)


def _weighted_sum(logp: Variable, weights: Variable, *, has_idle_rows: bool) -> Variable:
    """The graph of Σ weights · logp over the rows. A `logp` that is one number for all the rows is not weighted.

    An idle row is one that is computed but has the weight 0. Its log density may be infinite, and 0 · ∞ is NaN.
    """
    if logp.ndim == 0:
        return logp
    terms = by_row(logp)
    return pt.dot(pt.where(weights > 0, terms, 0) if has_idle_rows else terms, weights)


def _gradient(cost: Variable, wrt: Variable, failure: str) -> Variable:
    """``pt.grad``, which raises a `ScoreError` that begins with `failure` if there is no gradient."""
    try:
        return pt.grad(cost, wrt, disconnected_inputs="ignore")
    except NO_DERIVATIVE as error:
        advice = 'use rule="log"' if wrt.name != "theta" else "use the joint score"
        raise ScoreError(
            f"{failure} ({error!r}). Write it with differentiable PyTensor operations, or {advice}."
        ) from error


def _compile_batched(
    graph: RowGraph,
    outputs: list[Variable],
    backend: str | None,
    *,
    extra_inputs: Sequence[Variable] = (),
    stable: bool = False,
) -> ArrayFunction:
    """Compile graphs of one parameter vector for a batch of particles.

    The function takes `theta`, `as_written`, the rows and values of each variable, any arrivals, and then the
    `extra_inputs`. Each result has a leading axis for the particles, which has length 1 if the result does not depend
    on them.
    """
    batch = pt.tensor("theta", shape=(None, graph.vector.size), dtype="float64")
    batched = vectorised(outputs, {graph.vector.theta: batch})
    batched = [new if new.ndim > old.ndim else new[None] for new, old in zip(batched, outputs)]
    inputs = [batch, graph.vector.as_written, *graph.inputs, *extra_inputs]
    return compile_function(inputs, batched, backend, stable=stable)


def _versions(function: ArrayFunction) -> _Versions:
    """The function for each choice of its outputs. Only the NumPy backend can skip the work for one of them."""
    if not isinstance(function, NumPyFunction):
        return _Versions(value=function, gradient=function, both=function)
    return _Versions(value=function.pruned(0), gradient=function.pruned(-1), both=function)


def _compile_profile(graph: RowGraph, index: int, logp: Variable, backend: str | None) -> ArrayFunction:
    """Compile one variable's log density for every pair of a particle and a point of a grid of its values.

    The particles and the grid get an axis each, so that what depends on the parameters alone is computed once.
    """
    value = graph.terms[index].value
    batch = pt.tensor(shape=(None, graph.vector.size), dtype="float64")
    grid = pt.tensor(dtype=value.dtype, shape=(None, *value.type.shape))
    (batched,) = vectorised([logp], {graph.vector.theta: batch[:, None], value: grid[None]})
    return compile_function([batch, graph.vector.as_written, *graph.inputs, grid], [batched], backend)


def _slopes(graph: RowGraph, log_densities: list[Variable], index: int, probe: Variable) -> list[Variable]:
    """The graphs of `Likelihood.slopes` for the observed variable at `index`.

    `log_densities` holds the log prior and then the log density of each observed variable. Any of them may read the
    values of this one. `term.curvature` is the diagonal of the Hessian of its own term, if that has a closed form.
    """
    term = graph.terms[index]
    failure = f"The log density has no second derivative in '{term.observed.name}'"
    gradients = []
    products = []
    for position, log_density in enumerate(log_densities):
        if not depends_on([log_density], term.value):
            continue
        gradient = _gradient(log_density.sum(), term.value, failure)
        gradients.append(gradient)
        has_closed_form = position == index + 1 and term.curvature is not None
        if not has_closed_form:
            products.append(_gradient((gradient * probe).sum(), term.value, failure))
    if term.curvature is not None:
        products.append(term.curvature * probe)
    slope = gradients[0] if len(gradients) == 1 else sum(gradients, start=pt.zeros_like(term.value))
    return [slope, sum(products[1:], start=products[0])]
