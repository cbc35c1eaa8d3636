"""Where each of many one-dimensional integrands has its mass."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import toposort

from pymc_scores.backend.compiled import ArrayFunction, compile_function, given
from pymc_scores.backend.graphs import batch_shape, register_batching, simplified, vectorised

MAX_STEPS = 50
PROBE = 1e-3  # the step of a difference, unless the peak is narrower
FEW = 128  # elements, which take no longer to evaluate than fewer would
DROP = 20.0  # of the log integrand, at the ends of the range
NEAR_THE_TOP = 0.02  # the squared distance from the mode, in widths, at which a search stops
SHORTEST_STEP = 1e-12  # a search that finds nothing higher this near has met rounding
SLOW = 0.7  # the ratio of one of Newton's steps to the last from which it is lengthened


def find_peak(log_integrand: Variable, z: Variable, start: Variable) -> list[Variable]:
    """For each element of `z`: the mode, its width, and the reach to the left and right. None has a gradient."""
    graphs = [simplified(log_integrand)]
    moving = {z}
    fixed = dict[Variable, Variable]()
    for node in toposort(graphs):  # what does not depend on z is computed once, outside the search
        if not moving.isdisjoint(node.inputs):
            moving.update(node.outputs)
            fixed |= {v: v.type() for v in node.inputs if v not in moving and not isinstance(v, Constant)}
    fixed |= {graph: graph.type() for graph in graphs if graph not in moving}
    peak = Peak([z, *fixed.values()], clone_replace(graphs, fixed))
    return [disconnected_grad(v) for v in peak(start, *fixed)]


class Peak(Op):
    """Newton's method with backtracking. Differences of the log integrand cost less than its derivatives would."""

    def __init__(self, inputs: list[Variable], outputs: list[Variable], batched: Sequence[int] = ()) -> None:
        self.batched = batched  # the inputs whose leading axis is that of a batch
        self.inputs = inputs
        self.outputs = outputs
        self.functions = list[ArrayFunction]()

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [self.inputs[0].type() for _ in range(4)])

    def prepare_node(self, node: Apply, storage_map: object, compute_map: object, impl: str | None) -> None:
        self.functions = self.functions or [compile_function(self.inputs, self.outputs, "numpy")]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: list) -> None:
        self.prepare_node(node, None, None, None)
        value = given(self.functions[0], *inputs)
        first = np.broadcast_arrays(*_measured(value, inputs[0], PROBE), 2.0, 1.0)
        z, level, _, bend, *_ = self._climbed(value, inputs, first, MAX_STEPS)
        results = [z, width := np.where(bend < 0, (-bend) ** -0.5, 1.0)]
        for side in (-1, 1):
            reach = np.sqrt(2 * DROP) * width
            for attempt in range(MAX_STEPS // 4):
                drop = np.nan_to_num(level - value(z + side * reach)[0], nan=np.inf)
                is_open = np.isfinite(level) & ((drop < 0.7 * DROP) | (drop > 4 * DROP))
                if not is_open.any():
                    break
                factor = np.sqrt(1.5 * DROP / np.fmax(drop, 1)).clip(0.6, 2) ** (0.9**attempt)
                reach = np.where(is_open, reach * factor, reach)
            results.append(reach)
        for cell, result in zip(storage, results):
            cell[0] = result

    def _climbed(
        self, value: ArrayFunction, inputs: Sequence[np.ndarray], state: Sequence[np.ndarray], steps: int
    ) -> list[np.ndarray]:
        z, level, slope, bend, radius, boost = state
        for left in range(steps, 0, -1):
            is_open = np.isfinite(level) & ~(slope * slope <= -NEAR_THE_TOP * bend) & (radius > SHORTEST_STEP)
            if not is_open.any():
                break
            # A few members of a batch take ten times as many steps as the rest.
            if self.batched and z.size > FEW and 2 * (slow := is_open.reshape(len(z), -1).any(axis=1)).sum() <= len(z):
                state = [np.array(part) for part in (z, level, slope, bend, radius, boost)]
                inputs = [x[slow] if i in self.batched else x for i, x in enumerate(inputs)]
                found = self._climbed(given(self.functions[0], *inputs), inputs, [part[slow] for part in state], left)
                for part, own in zip(state, found):
                    part[slow] = own
                return state
            step = np.where(bend < 0, -boost * slope / bend, np.sign(slope) * radius).clip(-radius, radius) * is_open
            h = np.fmin(0.1 * np.abs(bend) ** -0.5, PROBE).clip(1e-9 * (1 + np.abs(z)))
            tried = _measured(value, z + step, h)
            better = is_open & (tried[1] >= level)
            # Down the side of an exponential, Newton's steps never shorten, and so must be lengthened.
            boost = np.where(better & (tried[2] / tried[3] / (slope / bend) > SLOW), 2 * boost, 1.0)
            z, level, slope, bend = (np.where(better, new, old) for new, old in zip(tried, (z, level, slope, bend)))
            radius = np.abs(step) * np.where(better, 4.0, 0.25)
        return [z, level, slope, bend, radius, boost]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False] * 4 for _ in node.inputs]


def _measured(value: ArrayFunction, z: np.ndarray, h: np.ndarray | float) -> list[np.ndarray]:
    """The point, and the log integrand's level, slope and bend there."""
    below, level, above = (value(z + k * h)[0] for k in (-1, 0, 1))
    return [z, level, (above - below) / (2 * h), (above + below - 2 * level) / h**2]


@register_batching(Peak)
def _batched(op: Peak, node: Apply, start: Variable, *fixed: Variable) -> Apply:
    extra = [new.type.shape[: new.ndim - old.ndim] for new, old in zip((start, *fixed), node.inputs)]
    batch = batch_shape(extra)
    z = pt.tensor(dtype="float64", shape=(*batch, *op.inputs[0].type.shape))
    inputs = [z, *(new.type() if new.ndim > old.ndim else old for new, old in zip(fixed, op.inputs[1:]))]
    outputs = vectorised(op.outputs, {old: new for old, new in zip(op.inputs, inputs) if old is not new})
    lengths = [
        next((v.shape[i + len(e)] for v, e in zip((start, *fixed), extra) if len(e) >= -i and e[i] != 1), 1)
        for i in range(-len(batch), 0)
    ]
    core = [start.shape[i] for i in range(-op.inputs[0].ndim, 0)]
    batched = (
        [0, *(i for i, e in enumerate(extra) if i and len(e) == len(batch) and e[:1] != (1,))] if batch else op.batched
    )
    return Peak(inputs, outputs, batched).make_node(pt.alloc(start, *lengths, *core), *fixed)
