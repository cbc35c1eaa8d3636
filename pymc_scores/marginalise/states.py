"""Read a mean that is linear in Gaussian series as a state-space model."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_scores.backend.compiled import evaluate
from pymc_scores.backend.graphs import simplified
from pymc_scores.graph.families import family, parameters, unwrap
from pymc_scores.graph.operations import depends_on
from pymc_scores.graph.state_space import StateSpace

type Loadings = dict[int, Variable]  # by state


class NotLinear(Exception):
    """The graph has a form that the filter does not cover."""


@dataclass
class _State:
    """x[i] ← Σ T[j]·x[j] + c + Σ R[k]·ε[k], each coefficient being a graph of the time."""

    T: Loadings = field(default_factory=dict)
    c: Variable | float = 0.0
    R: Loadings = field(default_factory=dict)


def state_space(mean: Variable, variance: Variable, latents: dict[Variable, Variable], n_rows: int) -> StateSpace:
    """`latents` maps each series to its distribution."""
    reader = _StateReader(latents)
    loadings, times = reader.observed(mean)
    if len(times) != n_rows or (np.diff(times) < 0).any() or depends_on(loadings.values(), reader.time):
        raise NotLinear
    needed = set(loadings) | {j for state in reader.states for j in state.T}
    kept = sorted(needed)
    first = min(reader.changes)
    phases = np.arange(first, max(reader.changes) + 1)

    def matrix(rows: list[Loadings], columns: list[int]) -> Variable:
        entries = [pt.stack([row.get(j, 0.0) + np.zeros(len(phases)) for j in columns], axis=1) for row in rows]
        return clone_replace(pt.stack(entries, axis=1), {reader.time: pt.constant(phases)}, rebuild_strict=False)

    states = [reader.states[i] for i in kept]
    T = matrix([s.T for s in states], kept)
    c = matrix([{0: s.c} for s in states], [0])[..., 0]
    R = matrix([s.R for s in states], sorted({k for s in states for k in s.R}))
    columns = pt.broadcast_arrays(*(pt.atleast_1d(loadings.get(i, 0.0)) for i in kept))
    offset = clone_replace(mean, {v: pt.zeros(v.type.shape) for v in latents})
    W = (R[:, :, None] * R[:, None]).sum(axis=-1)
    return StateSpace(offset, pt.stack(columns, axis=1), variance, T, c, W, times - first, len(kept))


class _StateReader:
    """Walks from the mean to the latents. Element j of a graph read with some `delay` belongs to time j + delay."""

    def __init__(self, latents: dict[Variable, Variable]) -> None:
        self.latents = latents
        self.unread = set(latents)
        self.states: list[_State] = []
        self.time = pt.lvector()
        self.changes = {0}

    def observed(self, var: Variable) -> tuple[Loadings, np.ndarray]:
        """The loadings of each element, which may vary, and the time that it belongs to."""
        if var.ndim != 1:
            raise NotLinear
        op, inputs = (var.owner.op, var.owner.inputs) if var.owner else (None, [])
        if isinstance(op, Subtensor | AdvancedSubtensor) and inputs[0].ndim == 1 and not self._moves(*inputs[1:]):
            loadings, times = self.observed(inputs[0])
            if any(v.owner is None and not hasattr(v, "data") for v in graph_inputs(inputs[1:])):
                raise NotLinear
            picked = {i: v if all(v.type.broadcastable) else op(v, *inputs[1:]) for i, v in loadings.items()}
            return picked, evaluate([op(pt.constant(times), *inputs[1:])])[0]
        if isinstance(op, Elemwise | SpecifyShape | ViewOp):
            parts = [(factor, *self.observed(term)) for factor, term in linear_terms(var, self.latents)]
            if not all(np.array_equal(parts[0][2], times) for _, _, times in parts):
                raise NotLinear
            return {i: factor * v for factor, loadings, _ in parts for i, v in loadings.items()}, parts[0][2]
        return self.hidden(var, 0), np.arange(_length(var))

    def hidden(self, var: Variable, delay: int) -> Loadings:
        """The same for a graph which is zero before its first element, with loadings that are graphs of the time."""
        if var.ndim != 1:
            raise NotLinear
        if var in self.latents:
            if var not in self.unread:  # a second use might be at another delay
                raise NotLinear
            self.unread.remove(var)
            return self._series(self.latents[var], delay)
        op = var.owner.op
        inputs = var.owner.inputs
        if isinstance(op, CumOp) and op.mode == "add":
            return self._summed(self.hidden(inputs[0], delay))
        if isinstance(op, Join) and not self._moves(*inputs[:-1]):
            return self.hidden(inputs[-1], delay + _length(var) - _length(inputs[-1]))
        if isinstance(op, Subtensor) and inputs[0].ndim == 1 and (s := op.idx_list[0]).start is None and s.step is None:
            return self.hidden(inputs[0], delay)
        return {
            i: self._in_time(k, delay) * v
            for k, term in linear_terms(var, self.latents)
            for i, v in self.hidden(term, delay).items()
        }

    def _in_time(self, coefficient: Variable, delay: int) -> Variable:
        coefficient = simplified(pt.as_tensor(coefficient))
        if all(coefficient.type.broadcastable):
            return coefficient.squeeze()
        self.changes.add(delay + (length := _length(coefficient)) - 1)
        return coefficient[(self.time - delay).clip(0, length - 1)]

    def _moves(self, *graphs: Variable) -> bool:
        return depends_on(graphs, *self.latents)

    def _add(self, state: _State) -> Loadings:
        self.states.append(state)
        return {len(self.states) - 1: pt.constant(1.0, dtype="float64")}

    def _summed(self, loadings: Loadings) -> Loadings:
        total = _State({len(self.states): 1.0})
        for i, k in loadings.items():
            part = self.states[i]
            total.c += k * part.c
            for mine, theirs in ((total.T, part.T), (total.R, part.R)):
                mine |= {j: mine.get(j, 0.0) + k * v for j, v in theirs.items()}
        return self._add(total)

    def _series(self, dist: Variable, delay: int) -> Loadings:
        """White noise, a random walk and an autoregression are all autoregressions after some first values."""
        inputs = dist.owner.inputs
        kind = family(dist)
        own = len(self.states)
        if kind == "Normal":
            first = None
            (constant, sigma) = (self._in_time(v, delay) for v in _normal(dist))
            rho = []
        elif kind == "RandomWalk" and dist.ndim == 1:
            first = inputs[0]
            (constant, sigma) = (self._in_time(v, delay + 1) for v in _normal(inputs[1]))
            rho = [1.0]
        elif kind == "AutoRegressive" and dist.ndim == 1:
            op = dist.owner.op
            first = inputs[2]
            sigma = self._in_time(inputs[1], delay)
            constant = inputs[0][0] * int(op.constant_term)
            rho = [inputs[0][op.constant_term + k] for k in range(op.ar_order)]
        else:
            raise NotLinear
        age = self.time - delay
        order = len(rho)
        running = age >= order
        self.changes |= {delay, delay + order}
        state = _State({own + k: running * v for k, v in enumerate(rho)}, running * constant, {own: running * sigma})
        if first is not None:
            mu, sd = (
                pt.broadcast_to(v, (order,))[age.clip(0, order - 1)] * (age >= 0) * ~running for v in _normal(first)
            )
            state.c, state.R[own] = state.c + mu, state.R[own] + sd
        loadings = self._add(state)
        for k in range(1, order):
            self._add(_State({own + k - 1: 1.0}))
        return loadings


def linear_terms(var: Variable, latents: Iterable[Variable]) -> list[tuple[Variable, Variable]]:
    """The factor of each input that depends on the latents, in a linear operation."""
    op = var.owner.op
    inputs = var.owner.inputs
    one = pt.constant(1.0, dtype="float64")
    scalar_op = getattr(op, "scalar_op", None)
    moving = [v for v in inputs if depends_on([v], *latents)]
    if isinstance(op, SpecifyShape | ViewOp) or isinstance(scalar_op, ps.Add | ps.Identity):
        return [(one, v) for v in moving]
    if isinstance(scalar_op, ps.Sub | ps.Neg):
        return [(-one if v is inputs[-1] else one, v) for v in moving]
    if isinstance(scalar_op, ps.Mul) and len(moving) == 1:
        return [(pt.mul(one, *(v for v in inputs if v is not moving[0])), moving[0])]
    if isinstance(scalar_op, ps.TrueDiv) and moving == inputs[:1]:
        return [(one / inputs[1], inputs[0])]
    raise NotLinear


def _normal(dist: Variable) -> list[Variable]:
    dist = unwrap(dist)
    if family(dist) != "Normal":
        raise NotLinear
    return parameters(dist)


def _length(var: Variable) -> int:
    length = simplified(var).type.shape[0]
    if length is None:
        raise NotLinear
    return length
