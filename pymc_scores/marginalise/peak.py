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
DROP = 20.0  # of the log integrand, at the ends of the range


def find_peak(log_integrand: Variable, z: Variable, start: Variable) -> list[Variable]:
    """For each element of `z`: the mode, its width, and the reach to the left and right. None has a gradient."""
    graphs, moving, fixed = [simplified(log_integrand)], {z}, dict[Variable, Variable]()
    for node in toposort(graphs):  # what does not depend on z is computed once, outside the search
        if not moving.isdisjoint(node.inputs):
            moving.update(node.outputs)
            fixed |= {v: v.type() for v in node.inputs if v not in moving and not isinstance(v, Constant)}
    fixed |= {graph: graph.type() for graph in graphs if graph not in moving}
    peak = Peak([z, *fixed.values()], clone_replace(graphs, fixed))
    return [disconnected_grad(v) for v in peak(start, *fixed)]


class Peak(Op):
    """Newton's method with backtracking. Differences of the log integrand cost less than its derivatives would."""

    def __init__(self, inputs: list[Variable], outputs: list[Variable]) -> None:
        self.inputs, self.outputs, self.functions = inputs, outputs, list[ArrayFunction]()

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [self.inputs[0].type() for _ in range(4)])

    def prepare_node(self, node: Apply, storage_map: object, compute_map: object, impl: str | None) -> None:
        self.functions = self.functions or [compile_function(self.inputs, self.outputs, "numpy")]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: list) -> None:
        self.prepare_node(node, None, None, None)
        value, z = given(self.functions[0], *inputs), inputs[0]

        def measured(z: np.ndarray, h: np.ndarray | float) -> list[np.ndarray]:
            below, level, above = (value(z + k * h)[0] for k in (-1, 0, 1))
            return [z, level, (above - below) / (2 * h), (above + below - 2 * level) / h**2]

        z, level, slope, bend = np.broadcast_arrays(*measured(z, PROBE))
        radius, boost = np.full(z.shape, 2.0), np.ones(z.shape)
        for _ in range(MAX_STEPS):
            is_open = np.isfinite(level) & ~(slope * slope <= -0.02 * bend) & (radius > 1e-12)
            if not is_open.any():
                break
            step = np.where(bend < 0, -boost * slope / bend, np.sign(slope) * radius).clip(-radius, radius) * is_open
            tried = measured(z + step, np.fmin(0.1 * np.abs(bend) ** -0.5, PROBE).clip(1e-9 * (1 + np.abs(z))))
            better = is_open & (tried[1] >= level)
            # Down the side of an exponential, Newton's steps never shorten, and so must be lengthened.
            boost = np.where(better & (tried[2] / tried[3] / (slope / bend) > 0.7), 2 * boost, 1.0)
            z, level, slope, bend = (np.where(better, new, old) for new, old in zip(tried, (z, level, slope, bend)))
            radius = np.abs(step) * np.where(better, 4.0, 0.25)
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

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False] * 4 for _ in node.inputs]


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
    return Peak(inputs, outputs).make_node(pt.alloc(start, *lengths, *core), *fixed)
