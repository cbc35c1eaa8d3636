"""Find where each of many one-dimensional integrands has its mass, so that a quadrature can put its nodes there.

A model with one latent value z for each row or group needs one integral for each, at every value of the parameters.
Each integrand is taken to have a single peak. We find its mode by Newton's method, its *width* from the curvature
there, and its *reach* to each side: the distance at which it has become negligible. The *level*, *slope* and *bend* at
a point are the log integrand and its first two derivatives.

The search is a loop in NumPy, which is wrapped as a PyTensor Op so that it can be a part of the likelihood's graph.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import toposort

from pymc_scores.backend.compiled import ArrayFunction, compile_function, given
from pymc_scores.backend.graphs import batch_shape, register_batching, simplified, vectorised

N_OUTPUTS = 4  # They are the mode, the width, and the reach to the left and to the right.

PROBE = 1e-3  # Finite differences take this step,
PROBE_IN_WIDTHS = 0.1  # or this share of the width if that is less,
LEAST_RELATIVE_PROBE = 1e-9  # but at least this share of 1 + |z|, so that the step is not lost to rounding.

MAX_STEPS = 50  # This bounds the steps of Newton's method.
FIRST_RADIUS = 2.0  # The first step is no longer than this.
RADIUS_FACTOR = 4.0  # The next may be this many times as long as a step that rose, or as short after one that fell.
NEAR_THE_TOP = 0.02  # A search stops at this squared distance from the mode, in widths.
SHORTEST_STEP = 1e-12  # A search that finds nothing higher this near has met rounding error, and stops too.
SLOW = 0.7  # If Newton's next step is more than this share of the last, we double the multiple of it that is taken.
FEW = 128  # This many elements take no longer to evaluate than fewer would, so finished ones are not set aside.

DROP = 20.0  # The reach is where the log integrand has fallen by about this much.
# Any fall between these two will do. Otherwise the reach is rescaled to aim at the third.
LEAST_DROP = 0.7 * DROP
MOST_DROP = 4 * DROP
AIMED_DROP = 1.5 * DROP
MAX_RESCALINGS = 12
RESCALING_LIMITS = (0.6, 2)  # One rescaling is by a factor within these limits.
DAMPING = 0.9  # Each further one is weaker by this power, so that the reach cannot swing to and fro for ever.


def find_peak(log_integrand: Variable, z: Variable, start: Variable) -> list[Variable]:
    """Graphs for the mode, the width, and the reach to the left and to the right, each with the shape of `z`.

    Each element of `log_integrand` must depend on the same element of `z`, and on no other. The search begins at
    `start`. The results are cut off from any gradient, since an integral hardly depends on where its nodes lie.
    """
    graph = simplified(log_integrand)
    # Whatever does not depend on z becomes an input of the Op, so that it is computed once and not at every step.
    depends_on_z = {z}
    placeholders: dict[Variable, Variable] = {}
    for node in toposort([graph]):
        if not depends_on_z.isdisjoint(node.inputs):
            depends_on_z.update(node.outputs)
            placeholders |= {v: v.type() for v in node.inputs if v not in depends_on_z and not isinstance(v, Constant)}
    if graph not in depends_on_z:
        placeholders[graph] = graph.type()
    peak = Peak([z, *placeholders.values()], clone_replace([graph], placeholders))
    return [disconnected_grad(v) for v in peak(start, *placeholders)]


class _Search(NamedTuple):
    """The state of Newton's method. Each field has an element for each integrand."""

    z: np.ndarray  # the highest point so far
    level: np.ndarray
    slope: np.ndarray
    bend: np.ndarray
    radius: np.ndarray  # the limit on the length of the next step
    boost: np.ndarray  # the multiple of Newton's step that is taken


class Peak(Op):
    """The Op that `find_peak` applies. It holds the log integrand as an inner graph, from `inputs` to `outputs`.

    The first inner input is z, for which the Op is given the start of the search. The others are passed on as they
    come. Derivatives are taken by finite differences, which cost less here than the graphs of the exact ones would.
    """

    def __init__(self, inputs: list[Variable], outputs: list[Variable], batched: Sequence[int] = ()) -> None:
        self.batched = batched  # the positions of the inputs whose first axis runs over a batch of parameter values
        self.inputs = inputs
        self.outputs = outputs
        self.functions: list[ArrayFunction] = []  # This holds the inner graph once it has been compiled.

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [self.inputs[0].type() for _ in range(N_OUTPUTS)])

    def prepare_node(self, node: Apply, storage_map: object, compute_map: object, impl: str | None) -> None:
        if not self.functions:
            self.functions = [compile_function(self.inputs, self.outputs, "numpy")]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: list) -> None:
        self.prepare_node(node, storage_map=None, compute_map=None, impl=None)
        log_integrand = given(self.functions[0], *inputs)  # This is a function of z alone.
        start = inputs[0]
        first = _Search(*np.broadcast_arrays(start, *_level_slope_bend(log_integrand, start, PROBE), FIRST_RADIUS, 1.0))
        top = self._climbed(log_integrand, inputs, first, MAX_STEPS)
        width = np.where(top.bend < 0, (-top.bend) ** -0.5, 1.0)
        left = _reach(log_integrand, top, width, side=-1)
        right = _reach(log_integrand, top, width, side=1)
        for cell, result in zip(storage, (top.z, width, left, right)):
            cell[0] = result

    def _climbed(
        self, log_integrand: ArrayFunction, inputs: Sequence[np.ndarray], search: _Search, max_steps: int
    ) -> _Search:
        """The search after it has reached every mode, or has taken `max_steps` more steps."""
        for steps_left in range(max_steps, 0, -1):
            is_at_the_top = search.slope * search.slope <= -NEAR_THE_TOP * search.bend
            is_climbing = np.isfinite(search.level) & ~is_at_the_top & (search.radius > SHORTEST_STEP)
            if not is_climbing.any():
                break
            # A few members of a batch take ten times as many steps as the rest. So once half are done, we drop those.
            if self.batched and search.z.size > FEW:
                is_unfinished = is_climbing.reshape(len(search.z), -1).any(axis=1)
                if 2 * is_unfinished.sum() <= len(search.z):
                    return self._climbed_for_some(is_unfinished, inputs, search, steps_left)
            search = _newton_step(log_integrand, search, is_climbing)
        return search

    def _climbed_for_some(
        self, is_chosen: np.ndarray, inputs: Sequence[np.ndarray], search: _Search, max_steps: int
    ) -> _Search:
        """The whole search, after only the chosen members of the batch have climbed on."""
        their_inputs = [x[is_chosen] if i in self.batched else x for i, x in enumerate(inputs)]
        merged = _Search(*(np.array(field) for field in search))
        their_search = _Search(*(field[is_chosen] for field in merged))
        finished = self._climbed(given(self.functions[0], *their_inputs), their_inputs, their_search, max_steps)
        for field, their_values in zip(merged, finished):
            field[is_chosen] = their_values
        return merged

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Tell PyTensor that no output has a gradient with respect to any input."""
        return [[False] * N_OUTPUTS for _ in node.inputs]


def _newton_step(log_integrand: ArrayFunction, search: _Search, is_climbing: np.ndarray) -> _Search:
    """Try one step for each integrand that is still climbing, and keep it unless the level falls."""
    z, level, slope, bend, radius, boost = search
    # Where the log integrand is not concave, Newton's step would go downhill, so we go uphill as far as is allowed.
    step = np.where(bend < 0, -boost * slope / bend, np.sign(slope) * radius).clip(-radius, radius)
    step = step * is_climbing  # The mask stops those that have finished.
    probe = np.fmin(PROBE_IN_WIDTHS * np.abs(bend) ** -0.5, PROBE).clip(min=LEAST_RELATIVE_PROBE * (1 + np.abs(z)))
    new_z = z + step
    new_level, new_slope, new_bend = _level_slope_bend(log_integrand, new_z, probe)
    is_better = is_climbing & (new_level >= level)
    # On the side of an exponential, Newton's steps are all of one length however far the mode is, so we lengthen them.
    is_slow = new_slope / new_bend / (slope / bend) > SLOW
    return _Search(
        z=np.where(is_better, new_z, z),
        level=np.where(is_better, new_level, level),
        slope=np.where(is_better, new_slope, slope),
        bend=np.where(is_better, new_bend, bend),
        radius=np.abs(step) * np.where(is_better, RADIUS_FACTOR, 1 / RADIUS_FACTOR),
        boost=np.where(is_better & is_slow, 2 * boost, 1.0),
    )


def _level_slope_bend(
    log_integrand: ArrayFunction, z: np.ndarray, h: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The log integrand at `z`, and its first two derivatives by central differences with the step `h`."""
    below, level, above = (log_integrand(z + k * h)[0] for k in (-1, 0, 1))
    return level, (above - below) / (2 * h), (above + below - 2 * level) / h**2


def _reach(log_integrand: ArrayFunction, top: _Search, width: np.ndarray, side: int) -> np.ndarray:
    """The distance from the mode at which the log integrand has fallen by about `DROP`. `side` is −1 or 1."""
    reach = np.sqrt(2 * DROP) * width  # This is exact for a Normal peak.
    for attempt in range(MAX_RESCALINGS):
        drop = np.nan_to_num(top.level - log_integrand(top.z + side * reach)[0], nan=np.inf)
        is_off = np.isfinite(top.level) & ((drop < LEAST_DROP) | (drop > MOST_DROP))
        if not is_off.any():
            break
        # For a Normal peak, the distance grows as the square root of the fall.
        factor = np.sqrt(AIMED_DROP / np.fmax(drop, 1)).clip(*RESCALING_LIMITS) ** (DAMPING**attempt)
        reach = np.where(is_off, reach * factor, reach)
    return reach


@register_batching(Peak)
def _batched(op: Peak, node: Apply, start: Variable, *fixed: Variable) -> Apply:
    """The search of `node`, for new inputs that have gained leading batch axes, such as one over the particles.

    PyTensor would loop over the batch. We vectorise the inner graph instead, so that one search serves all of it.
    """
    new_inputs = (start, *fixed)
    added_shapes = [new.type.shape[: new.ndim - old.ndim] for new, old in zip(new_inputs, node.inputs)]
    batch = batch_shape(added_shapes)

    old_z, *old_placeholders = op.inputs
    z = pt.tensor(dtype="float64", shape=(*batch, *old_z.type.shape))
    placeholders = [new.type() if new.ndim > old.ndim else old for new, old in zip(fixed, old_placeholders)]
    inputs = [z, *placeholders]
    outputs = vectorised(op.outputs, {old: new for old, new in zip(op.inputs, inputs) if old is not new})

    # Every member of the batch has its own z, so the start is broadcast to the whole batch.
    batch_lengths = [_batch_length(axis, new_inputs, added_shapes) for axis in range(-len(batch), 0)]
    own_lengths = [start.shape[axis] for axis in range(-old_z.ndim, 0)]
    full_start = pt.alloc(start, *batch_lengths, *own_lengths)

    batched = op.batched
    if batch:
        has_first_axis = [len(shape) == len(batch) and shape[0] != 1 for shape in added_shapes]
        batched = [0, *(i for i in range(1, len(new_inputs)) if has_first_axis[i])]
    return Peak(inputs, outputs, batched).make_node(full_start, *fixed)


def _batch_length(axis: int, inputs: Sequence[Variable], added_shapes: list[tuple]) -> Variable | int:
    """The length of a batch axis, read from the first input that does not broadcast along it.

    `axis` is negative, and counts back from the last batch axis. `added_shapes` has each input's own batch axes.
    """
    for var, shape in zip(inputs, added_shapes):
        if len(shape) >= -axis and shape[axis] != 1:
            return var.shape[len(shape) + axis]
    return 1
