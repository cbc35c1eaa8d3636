"""What can be found out about a density that the user wrote: its support, smoothness and normaliser."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from scipy.special import logsumexp

from pymc_scores.backend.compiled import compile_function, evaluate, simplified, vectorised
from pymc_scores.checks import smoothness as inspection
from pymc_scores.checks.normaliser import log_volume
from pymc_scores.errors import ScoreError
from pymc_scores.graph.factors import depends_on
from pymc_scores.graph.families import CONSTRAINED, POSITIVE, UNIT, Space
from pymc_scores.graph.rows import RowGraph, Term
from pymc_scores.spaces.scales import Unbounded

MAX_COORDINATES = 50  # of a multivariate density whose normaliser is checked
MAX_STATES = 2**16  # likewise, of a discrete one

_NOT_SMOOTH = (
    ps.Abs,
    ps.Sign,
    ps.Clip,
    ps.Floor,
    ps.Ceil,
    ps.Maximum,
    ps.Minimum,
    ps.basic.LogicalComparison,
)


def unsmooth_child(graph: RowGraph, parent: Term) -> str | None:
    """Why another variable's density is not smooth in this one, if it is not."""
    value = parent.observed.value
    for child in (term.observed for term in graph.terms if term is not parent):
        if not depends_on([child.logp], value):
            continue
        if child.support.obstacle and not child.support.discrete:
            return f"is a parent of '{child.name}', which {child.support.obstacle}"
        inputs = child.dist.owner.inputs if child.dist is not None and child.support.declared else [child.logp]
        for var in ancestors([simplified(v) for v in inputs if hasattr(v.type, "broadcastable")]):
            breaks = var.owner and isinstance(getattr(var.owner.op, "scalar_op", None), _NOT_SMOOTH)
            if breaks and not parent.observed.support.discrete and depends_on([var], value):
                return f"enters the density of '{child.name}' through a kink or a jump"
    return None


class CustomDensity:
    """One observation's density at a time, as that observation varies and the rest stay as they are."""

    def __init__(self, graph: RowGraph, term: Term) -> None:
        self.graph, self.term, self.observed = graph, term, term.observed
        self.theta = graph.vector.theta
        flat = self.observed.data.ravel()
        _, first, counts = np.unique(flat, return_index=True, return_counts=True)
        # An atom shows at the commonest value, and an edge beside the extremes.
        self.elements = np.unique([first[counts.argmax()], first[0], first[-1], flat.size // 3, flat.size - 1])
        self.univariate = term.logp.ndim == self.observed.data.ndim
        self._rows = flat.reshape(1 if graph.whole else len(self.observed.data), -1)  # those that vary as one
        self._element, self._y = pt.lscalar(), pt.scalar(dtype=term.value.dtype)
        self._logp = self._at_element()
        self._plain = self._compiled([self._logp], self._y)

    def _at_element(self) -> Variable:
        size = self._rows.shape[1]
        row, within = self._element // size, self._element % size
        values = pt.where(pt.eq(pt.arange(size), within), self._y, pt.constant(self._rows)[row])
        logp = self._at_row(row, values)
        return simplified(logp.ravel()[within] if self.univariate else logp.sum())

    def _at_row(self, row: Variable, values: Variable) -> Variable:
        """The log density with flat `values` in one row, or in all of them if they depend on each other."""
        data = self.observed.data
        fixed: dict[Variable, Variable] = {}
        for other in self.graph.terms:
            rows = pt.constant(np.arange(len(other.observed.data)))
            if not self.graph.whole and np.array_equal(other.observed.rows, self.observed.rows):
                rows = row[None]
            fixed |= {other.rows: rows, other.value: pt.constant(other.observed.data)[rows]}
        fixed[self.term.value] = values.reshape(data.shape if self.graph.whole else (1, *data.shape[1:]))
        fixed[self.graph.vector.centred] = pt.constant(np.ones(self.graph.vector.size, bool))
        return clone_replace(self.term.logp, fixed, rebuild_strict=False)

    def _compiled(self, outputs: list[Variable], variable: Variable) -> Callable[..., list[np.ndarray]]:
        grid = pt.vector(dtype=variable.dtype)
        function = compile_function([self.theta, self._element, grid], vectorised(outputs, {variable: grid}))

        def curves(theta: np.ndarray, grid: np.ndarray) -> list[np.ndarray]:
            columns = [
                [np.broadcast_to(part, len(column)) for part in function(theta, element, column.astype(variable.dtype))]
                for element, column in zip(self.elements, grid.T)
            ]
            return [np.column_stack(parts) for parts in zip(*columns)]

        return curves

    def support(self, thetas: np.ndarray) -> Space:
        """The usual support that the density keeps to. Any other edge is later found as an obstacle."""
        support, y = self.observed.support, self.observed.data.ravel()

        def excludes(*points: float) -> bool:
            grid = np.tile(np.array(points)[:, None], len(self.elements))
            return not any(np.isfinite(self._plain(theta, grid)[0]).any() for theta in thetas)

        if support.discrete:
            lower = float(y.min()) if y.min() == 1 and excludes(0, -1) else 0.0 if y.min() >= 0 else -np.inf
            top = float(y.max())
            return replace(support, lower=lower, upper=top if excludes(top + 1, top + 2) else np.inf)
        if y.min() > 0 and excludes(-1e-9 * y.min(), -y.min(), -y.max()):
            bounded = UNIT if y.max() < 1 and excludes(1 + 1e-9, 2) else POSITIVE
            return replace(support, lower=bounded.lower, upper=bounded.upper)
        return support

    def obstacle(self, thetas: np.ndarray, support: Space) -> str | None:
        if self._has_tied_coordinates():
            return CONSTRAINED
        if support.discrete:
            return None
        transform, z = self._unbounded(support), pt.dscalar()
        logp = simplified(clone_replace(self._logp, {self._y: self._y_of(transform, z)}))
        slope = pt.grad(logp, z, disconnected_inputs="ignore")
        curves = self._compiled([logp, slope, pt.grad(slope, z, disconnected_inputs="ignore")], z)
        centres, spread = self._centres(support)
        found = (inspection.find_obstacle(partial(curves, t), centres, spread) for t in thetas)
        return next(filter(None, found), None)

    def _has_tied_coordinates(self) -> bool:
        """Whether every row has one sum or one length, as shares and directions do."""
        rows = self.observed.data.reshape(len(self.observed.data), -1).astype(float)
        if self.univariate or rows.shape[1] < 2 or len(rows) < 5:
            return False
        return any(np.ptp(part.sum(axis=1)) < 1e-5 * np.ptp(part) for part in (rows, rows**2))

    def require_normalised(self, thetas: np.ndarray, support: Space, exactly: bool) -> None:
        """Refuse a density whose integral changes with the parameters or, if `exactly`, is not 1."""
        name = self.observed.name
        if self.univariate:
            masses, slack = self._element_masses(thetas, support), 1e-3
        else:
            masses, slack = self._row_masses(thetas, support, exactly)
        if np.isposinf(masses).all():
            raise ScoreError(
                f"The density of '{name}' has no finite integral over {support}. Name its sample space with support=."
            )
        if _varies(masses, slack):
            raise ScoreError(
                f"The density of '{name}' does not integrate to 1 over {support}, and what it lacks depends on a "
                "parameter, so sampling it does not give the posterior. Add the normaliser, drop any weights, "
                "correct support=, or fit it with pms.ScorePotential, which needs none."
            )
        if exactly and _misses_one(masses, slack):
            raise ScoreError(
                f"The density of '{name}' does not integrate to 1 over {support}, which the log and Brier rules "
                'need. Add the missing constant, or use rule="hyvarinen".'
            )

    def _element_masses(self, thetas: np.ndarray, support: Space) -> np.ndarray:
        centres, spread = self._centres(support)
        if support.discrete:
            lower, upper = (self.observed.like_data(b).ravel()[self.elements] for b in (support.lower, support.upper))

            def density(theta: np.ndarray, grid: np.ndarray) -> np.ndarray:
                inside = (grid >= lower) & (grid <= upper)
                return np.where(inside, self._plain(theta, np.where(inside, grid, centres))[0], -np.inf)
        else:
            transform, z = self._unbounded(support), pt.dscalar()
            y = self._y_of(transform, z)
            curves = self._compiled([clone_replace(self._logp, {self._y: y}) + pt.log(pt.abs(pt.grad(y, z)))], z)

            def density(theta: np.ndarray, grid: np.ndarray) -> np.ndarray:
                return curves(theta, grid)[0]

        return np.array([inspection.log_mass(partial(density, t), centres, spread, support.discrete) for t in thetas])

    def _row_masses(self, thetas: np.ndarray, support: Space, exactly: bool) -> tuple[np.ndarray, float]:
        """The log integral of a few rows' densities at each theta, and how far off it may be."""
        data = self._rows
        chosen, size = np.unique([len(data) // 3, len(data) - 1]), data.shape[1]
        unknown = np.full((len(thetas), len(chosen)), np.nan), 0.0
        if size > MAX_COORDINATES or np.ndim(support.lower) or np.ndim(support.upper):
            return unknown
        row, z = pt.lscalar(), pt.tensor(dtype="float64", shape=(size,))
        points = pt.tensor(dtype="float64", shape=(None, size))
        transform = Unbounded() if support.discrete else self._unbounded(support)
        logp = self._at_row(row, transform.backward(z).astype(self._y.dtype)).sum()
        logp = simplified(logp + transform.log_jac_det(z).sum())
        outputs = [logp] if support.discrete else [logp, pt.grad(logp, z, disconnected_inputs="ignore")]
        function = compile_function([self.theta, row, points], vectorised(outputs, {z: points}))
        surfaces = [[partial(function, theta, np.int64(i)) for i in chosen] for theta in thetas]

        if support.discrete:
            if not (support.upper - support.lower + 1) ** size <= MAX_STATES:
                return unknown
            states = np.array(list(product(np.arange(support.lower, support.upper + 1), repeat=size)))
            return np.array([[logsumexp(surface(states)[0]) for surface in line] for line in surfaces]), 1e-3

        rows = evaluate([transform.forward(pt.constant(data.astype(float)))])[0].clip(-1e300, 1e300)
        spread = np.where(rows.std(axis=0) > 0, rows.std(axis=0), rows.std() or 1.0)
        # A mode that was overlooked looks like a missing normaliser, so search harder before refusing.
        for searches in (6, 120):
            found = np.array([[log_volume(surface, rows, spread, searches) for surface in line] for line in surfaces])
            masses, slack = found[..., 0], 0.01 + 6 * np.nan_to_num(found[..., 1]).max()
            unsettled = np.isnan(masses).any() and size <= 10  # with more coordinates, modes are seldom the cause
            if not (unsettled or _varies(masses, slack) or (exactly and _misses_one(masses, slack))):
                break
        return masses, slack

    def _unbounded(self, support: Space) -> Unbounded:
        lower, upper = (-np.pi, np.pi) if support.kind == "circular" else (support.lower, support.upper)
        return Unbounded(*(self.observed.like_data(b).ravel() if np.ndim(b) else b for b in (lower, upper)))

    def _y_of(self, transform: Unbounded, z: Variable) -> Variable:
        y = transform.backward(z)
        return (y[self._element] if y.ndim else y).astype(self._y.dtype)

    def _centres(self, support: Space) -> tuple[np.ndarray, float]:
        y = self.observed.data.ravel().astype(float)
        if not support.discrete:
            y = np.nan_to_num(evaluate([self._unbounded(support).forward(pt.constant(y))])[0], posinf=30, neginf=-30)
        return y[self.elements], float(y.std()) or 1.0


def _varies(log_masses: np.ndarray, slack: float) -> bool:
    return bool((np.ma.ptp(np.ma.masked_invalid(log_masses), axis=0) > slack).filled(False).any())


def _misses_one(log_masses: np.ndarray, slack: float) -> bool:
    return bool((np.abs(log_masses[np.isfinite(log_masses)]) > slack).any())
