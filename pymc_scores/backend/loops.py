"""Scans, and scalar loops for a whole array at once: PyTensor differentiates gammainc and its like with those."""

from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar.loop import ScalarLoop
from pytensor.scan.op import ScanInfo
from pytensor.tensor.elemwise import Elemwise


def loop_body(op: ScalarLoop) -> tuple[list[Variable], list[Variable]]:
    """The inputs and outputs of one step, as a graph on vectors."""
    vectors = {v: pt.vector(dtype=v.dtype) for v in op.inputs}
    for node in toposort(op.outputs):
        inputs = [_constant(op, v) if isinstance(v, Constant) else vectors[v] for v in node.inputs]
        vectors.update(zip(node.outputs, Elemwise(node.op)(*inputs, return_list=True)))
    return [vectors[v] for v in op.inputs], [vectors[v] for v in op.outputs]


def _constant(op: ScalarLoop, constant: Constant) -> Variable:
    """The continued fraction for gammaincc stops at a change below ε. Rounding delays that by up to 250 steps."""
    is_tolerance = op.name == "gammaincc_grad_cf" and constant.data == np.finfo(float).eps
    return pt.constant(constant.data * 64 if is_tolerance else constant.data, dtype=constant.dtype)


def run_loop(
    step: Callable[..., list[np.ndarray]], n_states: int, gives_up_on_nan: bool, *arguments: np.ndarray
) -> list[np.ndarray]:
    """The last states of each element, and whether it converged. Elements leave the loop as they finish.

    The arguments are the greatest number of steps, the first states, and the constants.
    """
    arrays = np.broadcast_arrays(*arguments)
    results = [a.flatten() for a in arrays[1 : 1 + n_states]] + [np.zeros(arrays[0].size, bool)]
    active = np.flatnonzero(arrays[0] > 0)
    limits, *inputs = (a.ravel()[active] for a in arrays)
    count = 0
    while active.size:
        count += 1
        outputs = step(*inputs)
        inputs[:n_states] = outputs[:n_states]
        finished = outputs[-1] | (limits == count)
        if gives_up_on_nan:
            finished |= np.isnan(outputs[0])
        if finished.any():
            leaving = np.flatnonzero(finished)
            staying = np.flatnonzero(~finished)
            for result, output in zip(results, outputs):
                result[active[leaving]] = output[leaving]
            active, limits, *inputs = (a[staying] for a in (active, limits, *inputs))
    return [result.reshape(arrays[0].shape) for result in results]


def run_scan(step: Callable[..., list[np.ndarray]], info: ScanInfo, count: int, *arguments: np.ndarray) -> object:
    """A plain Scan. Its own implementation would spend seconds compiling the step, in vain for one evaluation."""
    taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    sequences = arguments[: info.n_seqs]
    rest = arguments[info.n_seqs :]
    states = [a.copy() for a in rest[: len(taps)]]
    constants = rest[len(taps) + info.n_nit_sot :]
    traces = []
    for t in range(count):
        past = (state[t - min(own) + tap] for state, own in zip(states, taps) for tap in own)
        results = step(*(sequence[t] for sequence in sequences), *past, *constants)
        for state, own, result in zip(states, taps, results):
            state[t - min(own)] = result
        traces.append(results[len(taps) :])
    outputs = [*states, *map(np.array, zip(*traces))]
    return outputs if len(outputs) > 1 else outputs[0]
