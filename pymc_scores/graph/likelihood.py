"""The likelihood of any range of steps, for a batch of parameter vectors, in pieces that fit the cache."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_scores.backend.compiled import ArrayFunction, compile_function, given
from pymc_scores.backend.graphs import simplified, simplified_together, vectorised
from pymc_scores.backend.interpreter import NumPyFunction
from pymc_scores.checks.base import NO_DERIVATIVE
from pymc_scores.errors import ScoreError
from pymc_scores.graph.operations import by_row, depends_on
from pymc_scores.graph.repeats import representatives
from pymc_scores.graph.rounding import without_cancellation
from pymc_scores.graph.rows import RowGraph

type BatchDensity = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # values, and gradients if asked for

TILE_ELEMENTS = 2**17  # 1 MB an array: smaller ones waste time in Python, and larger ones miss the cache
TILE_ROWS = 1024
SHORT_GRAPH = 64  # calls; a shorter graph holds few arrays at once, so each can be twice as large


class Schedule:
    """The step at which each row of each observed variable arrives."""

    def __init__(self, steps: list[np.ndarray], n_steps: int) -> None:
        self.n_steps = n_steps
        self.arrivals = steps
        self.rows = [np.argsort(s, kind="stable") for s in steps]
        self.steps = [s[rows] for s, rows in zip(steps, self.rows)]
        self.bounds = [np.searchsorted(s, np.arange(n_steps + 1)) for s in self.steps]


@dataclass(frozen=True)
class Tile:
    """The arguments for a range of steps. For each variable, `own` picks the rows that are in the range."""

    rows: list[np.ndarray]
    values: list[np.ndarray]
    steps: list[np.ndarray]
    own: list[slice]
    batch_size: int
    arrivals: Sequence[np.ndarray] = ()  # the step of every row, for each variable whose density reads it

    def arguments(self, changed: int | None = None, value: np.ndarray | None = None) -> list[np.ndarray]:
        values = [value if i == changed else y for i, y in enumerate(self.values)]
        pairs = [array for pair in zip(self.rows, values) for array in pair]
        return [*pairs, *self.arrivals]  # type: ignore[list-item]

    def batches(self, count: int) -> Iterator[slice]:
        return (slice(i, i + self.batch_size) for i in range(0, count, self.batch_size))


class Likelihood:
    """Compiled functions of a model. It holds no graph, and can be sent to another process."""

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
        self.needs_history = [term.needs_history for term in graph.terms]
        self._read_arrivals = [i for i, term in enumerate(graph.terms) if term.arrivals is not None]
        self._like = None if backend == "jax" else representatives(graph, graph.terms[0])
        self.whole = graph.whole
        self.fixed_shapes = backend == "jax"
        theta = graph.vector.theta
        exact = simplified_together([graph.prior, *(t.logp for t in graph.terms)])
        prior, *logps = (without_cancellation(g, theta) for g in exact)
        self.is_cut_off = [prior, *logps] != exact  # whether huge parameters are given no density

        def compiled(outputs: list[Variable], extra: list[Variable], stable: bool = False) -> ArrayFunction:
            batch = pt.tensor("theta", shape=(None, graph.vector.size), dtype="float64")
            batched = vectorised(outputs, {theta: batch})
            batched = [b if b.ndim > o.ndim else b[None] for b, o in zip(batched, outputs)]
            return compile_function(
                [batch, graph.vector.as_written, *graph.inputs, *extra], batched, backend, stable=stable
            )

        self._pointwise = compiled([prior, *logps], [])
        weights = [
            m.weights if (m := t.observed.marginal) and t.total is not None else pt.dvector() for t in graph.terms
        ]
        has_idle_rows = len(logps) > 1 or any(self.needs_history)
        total = sum(
            _weighted_sum(logp, w, has_idle_rows)
            if t.total is None
            else without_cancellation(simplified(t.total), theta)
            for t, logp, w in zip(graph.terms, logps, weights)
        )
        # The prior rides with the first tile, since the two share the transforms of the parameters.
        with_prior = pt.scalar(dtype="bool")
        total += pt.where(with_prior, prior, 0)
        self.has_gradient = gradient != "never"
        outputs = [[prior], [total]]
        if self.has_gradient:
            try:
                failure = "The model's log density has no gradient in its parameters"
                outputs = [[part, _gradient(part, theta, failure)] for part in (prior, total)]
            except ScoreError:
                if gradient == "always":
                    raise
                self.has_gradient = False
        # Each is a pair of functions, without and with the gradient. The prior alone runs too seldom to repay rewrites.
        self._prior, self._total = (
            (f.pruned() if isinstance(f, NumPyFunction) else f, f)
            for f in (compiled(o, [*weights, with_prior], stable=o[0] is prior) for o in outputs)
        )
        if (self.can_uncentre | self.can_centre).any():
            self._standardisation = compiled(graph.vector.standardisation(), [])
        self._slopes = {}
        for i in differentiated:
            probe = graph.terms[i].value.type()
            self._slopes[i] = compiled(_slopes(graph, exact, i, probe), [probe])
        self._profiles = {
            i: _profile(graph, i, logps[i] if (t := graph.terms[i]).alone is None else simplified(t.alone), backend)
            for i in profiled
        }
        self._fixed_size, self._row_size = self._footprint()
        is_short = isinstance(self._total[1], NumPyFunction) and len(self._total[1].calls) <= SHORT_GRAPH
        self._tile_elements = 2 * TILE_ELEMENTS if is_short else TILE_ELEMENTS

    def _footprint(self) -> tuple[int, float]:
        """The largest intermediate array for one particle: its size for any rows, and for each further row."""
        longest = max(len(y) for y in self.data)
        if not isinstance(self._pointwise, NumPyFunction):
            return (longest**2 if any(self.needs_history) else len(self.initial)), max(y[0].size for y in self.data)
        function = self._pointwise
        particles = np.tile(self.initial, (3, 1))
        sizes = list[int]()

        def largest(count: int) -> int:
            sizes.clear()
            arguments = self.arguments(slice(count))
            function(
                particles, self.as_written, *arguments, watch=lambda a: sizes.append(a.size if _is_batch(a) else 0)
            )
            return max([3, *sizes]) // 3

        if self.whole or any(self.needs_history):
            return largest(longest), 1.0
        count = min(longest, TILE_ROWS)
        fixed = largest(min(longest, 2))
        for_count = largest(count)
        return fixed, for_count / count if for_count > fixed else 1.0

    def arguments(self, rows: slice = slice(None)) -> list[np.ndarray]:
        """The same rows of every variable, and their values, whatever their steps."""
        pairs = [a for y in self.data for a in (np.arange(*rows.indices(len(y))), y[rows])]
        return pairs + [np.arange(len(self.data[i])) for i in self._read_arrivals]

    def tile(self, schedule: Schedule, start: int, stop: int) -> Tile:
        rows = []
        steps = []
        own = []
        for i, (order, bounds) in enumerate(zip(schedule.rows, schedule.bounds)):
            first = bounds[start]
            last = bounds[stop]
            taken = slice(0 if self.needs_history[i] else first, last) if last > first else slice(0, 1)
            rows.append(order[taken])  # never empty, since some Ops cannot cope with that
            own.append(slice(first - taken.start, last - taken.start) if last > first else slice(0, 0))
            steps.append(schedule.steps[i][first:last])
        size = max(self._fixed_size, self._row_size * max(map(len, rows)))
        values = [y[r] for y, r in zip(self.data, rows)]
        arrivals = [schedule.arrivals[i] for i in self._read_arrivals]
        return Tile(rows, values, steps, own, max(1, int(self._tile_elements // size)), arrivals)

    def tiles(self, schedule: Schedule, start: int, stop: int) -> Iterator[Tile]:
        if self.whole or any(self.needs_history):
            yield self.tile(schedule, start, stop)
            return
        rows_per_step = max(map(len, self.data)) / schedule.n_steps
        length = max(1, int(max(TILE_ROWS, 4 * self._fixed_size) / (self._row_size * rows_per_step)))
        while start < stop:
            count = min(length, stop - start)
            if self.fixed_shapes and count < length:  # JAX compiles once for each shape
                count = 8 ** ((count.bit_length() - 1) // 3)
            yield self.tile(schedule, start, start + count)
            start += count

    def _call(self, function: Callable, theta: np.ndarray, *arguments: np.ndarray | float) -> list[np.ndarray]:
        count = len(theta)
        if self.fixed_shapes:
            theta = np.resize(theta, (8 ** -(-(count - 1).bit_length() // 3), theta.shape[1]))
        return _for_each(count, function(theta, *arguments))

    def in_form(self, as_written: np.ndarray) -> "Likelihood":
        """The same model, with the latents that are not `as_written` in the other form of their hierarchy."""
        other = copy.copy(self)
        other.as_written = as_written
        return other

    def standardisation(self, theta: np.ndarray) -> list[np.ndarray]:
        """The shift and factor that take each coordinate from its other form to the written one."""
        return self._call(self._standardisation, theta, self.as_written, *self.arguments(slice(1)))

    def pointwise(self, theta: np.ndarray, arguments: list[np.ndarray]) -> list[np.ndarray]:
        """The log prior, then each variable's log densities, for one batch and one tile."""
        if self._like is None or arguments[1].ndim > 1:
            return self._call(self._pointwise, theta, self.as_written, *arguments)
        rows, values = arguments
        _, firsts, places = np.unique(self._like[rows] + 1j * values, return_index=True, return_inverse=True)
        prior, logp = self._call(self._pointwise, theta, self.as_written, rows[firsts], values[firsts])
        return [prior, logp[:, places]]

    def varying(self, index: int, theta: np.ndarray, tile: Tile) -> Callable[[np.ndarray], list[np.ndarray]]:
        """`pointwise` as a function of one variable's values. What depends on the parameters alone is done once."""
        if self._like is not None or self.fixed_shapes:
            return lambda values: self.pointwise(theta, tile.arguments(index, values))
        function = given(self._pointwise, theta, self.as_written, *tile.arguments(), but=3 + 2 * index)
        return lambda values: _for_each(len(theta), function(values))

    def profile(self, index: int, theta: np.ndarray, arguments: list[np.ndarray], grid: np.ndarray) -> np.ndarray:
        """One variable's log densities at each of a `grid` of its values, with shape (particles, grid, rows, …)."""
        (logp,) = self._profiles[index](theta, self.as_written, *arguments, grid.astype(self.data[index].dtype))
        return np.broadcast_to(logp, (len(theta), *logp.shape[1:]))

    def slopes(self, index: int, theta: np.ndarray, arguments: list[np.ndarray], probe: np.ndarray) -> list[np.ndarray]:
        """The gradient in one variable's values, and the Hessian times `probe`."""
        return self._call(self._slopes[index], theta, self.as_written, *arguments, probe)

    def density(
        self, schedule: Schedule, stop: int, fraction: float = 0.0, *, gradient: bool = False, start: int | None = None
    ) -> BatchDensity:
        """The log posterior given the steps before `stop`, and `fraction` of the next.

        With `start`, it is the log likelihood of the steps from there, without the prior.
        """

        def parts() -> Iterator[tuple[ArrayFunction, Tile]]:
            if start is None and end == 0:
                tile = self.tile(schedule, 0, int(self.whole))
                yield (
                    self._on(self._prior[gradient], tile, [np.zeros(len(rows)) for rows in tile.rows], with_prior=True),
                    tile,
                )
            tiles = self._weighted_tiles(schedule, first, stop, fraction) if first < end else ()
            for k, (tile, weights) in enumerate(tiles):
                yield self._on(self._total[gradient], tile, weights, start is None and k == 0), tile

        first = start or 0
        end = stop + 1 if fraction > 0 else stop
        # Past a few tiles, what they share would save little time and take much memory.
        kept = list(parts()) if sum(b[end] - b[first] for b in schedule.bounds) <= 4 * TILE_ROWS else None

        def density(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            total = np.zeros(len(theta))
            slope = np.zeros(theta.shape if gradient else 0)
            with np.errstate(all="ignore"):
                for function, tile in kept or parts():
                    for batch in tile.batches(len(theta)):
                        results = self._call(function, theta[batch])
                        total[batch] += results[0]
                        if gradient:
                            slope[batch] += results[1]
            total[~np.isfinite(total)] = -np.inf
            return total, slope

        return density

    def _on(self, function: ArrayFunction, tile: Tile, weights: list[np.ndarray], with_prior: bool) -> ArrayFunction:
        return given(function, self.initial, self.as_written, *tile.arguments(), *weights, np.array(with_prior))

    def _weighted_tiles(
        self, schedule: Schedule, start: int, stop: int, fraction: float
    ) -> Iterator[tuple[Tile, list[np.ndarray]]]:
        """The rows with their powers. One row stands for all that repeat it."""
        end = stop + 1 if fraction > 0 else stop
        if self._like is None or schedule.bounds[0][start] == schedule.bounds[0][end]:
            for tile in self.tiles(schedule, start, end):
                weights = [np.zeros(len(rows)) for rows in tile.rows]
                for w, own, steps in zip(weights, tile.own, tile.steps):
                    w[own] = np.where(steps < stop, 1.0, fraction)
                yield tile, weights
            return
        taken = slice(*schedule.bounds[0][[start, end]])
        counts = np.bincount(
            self._like[schedule.rows[0][taken]], np.where(schedule.steps[0][taken] < stop, 1.0, fraction)
        )
        distinct = np.flatnonzero(counts)
        for rows in np.array_split(distinct, 1 + len(distinct) // TILE_ROWS):
            size = max(1, int(self._tile_elements // max(self._fixed_size, self._row_size * len(rows))))
            yield Tile([rows], [self.data[0][rows]], [], [], size), [counts[rows]]

    def increments(self, schedule: Schedule, theta: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The log likelihood of each step, with shape (particles, steps)."""
        result = np.zeros((len(theta), stop - start))
        with np.errstate(all="ignore"):
            for tile in self.tiles(schedule, start, stop):
                arguments = tile.arguments()
                for batch in tile.batches(len(theta)):
                    for logp, own, steps in zip(self.pointwise(theta[batch], arguments)[1:], tile.own, tile.steps):
                        add_by_step(result[batch], _by_row(logp)[:, own], steps - start)
        result[~np.isfinite(result)] = -np.inf
        return result


def add_by_step(totals: np.ndarray, terms: np.ndarray, steps: np.ndarray) -> None:
    """Add each column of `terms` to the column of `totals` for its step. `steps` is sorted."""
    if len(steps) == 0:
        return
    firsts = np.flatnonzero(np.diff(steps, prepend=-1))
    if len(firsts) == len(steps) == steps[-1] - steps[0] + 1:
        totals[:, steps[0] : steps[-1] + 1] += terms
    else:
        totals[:, steps[firsts]] += np.add.reduceat(terms, firsts, axis=1)


def _for_each(count: int, results: list[np.ndarray]) -> list[np.ndarray]:
    return [r[:count] if len(r) >= count else np.broadcast_to(r, (count, *r.shape[1:])) for r in results]


def _by_row(logp: np.ndarray) -> np.ndarray:
    return logp if logp.ndim == 2 else logp.reshape(*logp.shape[:2], -1).sum(axis=2)


def _is_batch(result: object) -> bool:
    return isinstance(result, np.ndarray) and result.shape[:1] == (3,)


def _weighted_sum(logp: Variable, weights: Variable, has_idle_rows: bool) -> Variable:
    """Idle rows have weight zero, and perhaps an infinite log density."""
    if logp.ndim == 0:
        return logp
    terms = by_row(logp)
    return pt.dot(pt.where(weights > 0, terms, 0) if has_idle_rows else terms, weights)


def _gradient(cost: Variable, wrt: Variable, failure: str) -> Variable:
    try:
        return pt.grad(cost, wrt, disconnected_inputs="ignore")
    except NO_DERIVATIVE as error:
        advice = 'use rule="log"' if wrt.name != "theta" else "use the joint score"
        raise ScoreError(
            f"{failure} ({error!r}). Write it with differentiable PyTensor operations, or {advice}."
        ) from error


def _profile(graph: RowGraph, index: int, logp: Variable, backend: str | None) -> ArrayFunction:
    """Batched over the particles and the grid apart, so that what depends on the parameters alone is done once."""
    value = graph.terms[index].value
    batch = pt.tensor(shape=(None, graph.vector.size), dtype="float64")
    grid = pt.tensor(dtype=value.dtype, shape=(None, *value.type.shape))
    (batched,) = vectorised([logp], {graph.vector.theta: batch[:, None], value: grid[None]})
    return compile_function([batch, graph.vector.as_written, *graph.inputs, grid], [batched], backend)


def _slopes(graph: RowGraph, factors: list[Variable], index: int, probe: Variable) -> list[Variable]:
    term = graph.terms[index]
    value = term.value
    failure = f"The log density has no second derivative in '{term.observed.name}'"
    parts = {i - 1: _gradient(f.sum(), value, failure) for i, f in enumerate(factors) if depends_on([f], value)}
    slope = sum(parts.values(), pt.zeros_like(value)) if len(parts) != 1 else next(iter(parts.values()))
    probed = [part for i, part in parts.items() if i != index or term.curvature is None]
    products = [_gradient((part * probe).sum(), value, failure) for part in probed]
    products += [] if term.curvature is None else [term.curvature * probe]
    return [slope, sum(products[1:], products[0])]
