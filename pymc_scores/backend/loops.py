"""Run PyTensor's two kinds of loop with NumPy, without a compiler.

A `ScalarLoop` repeats a step on one number until it converges. PyTensor uses such loops for the gradients of special
functions, such as the incomplete gamma function, and in Python it would run one for each element of an array.
`run_loop` takes the step for all the elements at once. A `Scan` is a loop over time, as in an autoregression, and
`run_scan` runs the simple ones. In both, the states are the values that one step hands on to the next.
"""

from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar.loop import ScalarLoop
from pytensor.scan.op import ScanInfo
from pytensor.tensor.elemwise import Elemwise

# PyTensor stops the continued fraction for the gradient of gammaincc at a change below machine precision. Rounding can
# delay that by up to 250 steps, so we loosen the tolerance by this factor.
LOOSER_TOLERANCE = 64


def loop_body(op: ScalarLoop) -> tuple[list[Variable], list[Variable]]:
    """The inputs and outputs of one step of a scalar loop, rebuilt as a graph on vectors."""
    vectors = {v: pt.vector(dtype=v.dtype) for v in op.inputs}
    for node in toposort(op.outputs):
        inputs = [_constant(op, v) if isinstance(v, Constant) else vectors[v] for v in node.inputs]
        vectors.update(zip(node.outputs, Elemwise(node.op)(*inputs, return_list=True)))
    return [vectors[v] for v in op.inputs], [vectors[v] for v in op.outputs]


def _constant(op: ScalarLoop, constant: Constant) -> Variable:
    """A scalar constant of the loop as a tensor. If it is the tolerance of gammaincc's gradient, it is loosened."""
    is_tolerance = op.name == "gammaincc_grad_cf" and constant.data == np.finfo(float).eps
    return pt.constant(constant.data * LOOSER_TOLERANCE if is_tolerance else constant.data, dtype=constant.dtype)


def run_loop(
    step: Callable[..., list[np.ndarray]], n_states: int, gives_up_on_nan: bool, *arguments: np.ndarray
) -> list[np.ndarray]:
    """Run a scalar loop on every element. Returns an array for each final state, and then whether each converged.

    The `arguments` broadcast together, and are the greatest number of steps, the initial states, and the constants.
    `step` maps vectors of states and constants to the new states, and to whether each element has converged. An element
    leaves the loop as it finishes, or, with `gives_up_on_nan`, when its first state is NaN. That option is for series
    that never recover from a NaN, and would otherwise run on to their greatest number of steps.
    """
    arrays = np.broadcast_arrays(*arguments)
    step_limits = arrays[0]
    initial_states = arrays[1 : 1 + n_states]
    results = [state.flatten() for state in initial_states] + [np.zeros(step_limits.size, bool)]
    active = np.flatnonzero(step_limits > 0)  # The elements that are still in the loop.
    limits, *inputs = (a.ravel()[active] for a in arrays)
    n_steps = 0
    while active.size:
        n_steps += 1
        outputs = step(*inputs)
        inputs[:n_states] = outputs[:n_states]
        finished = outputs[-1] | (limits == n_steps)
        if gives_up_on_nan:
            finished |= np.isnan(outputs[0])
        if finished.any():
            leaving = np.flatnonzero(finished)
            staying = np.flatnonzero(~finished)
            for result, output in zip(results, outputs):
                result[active[leaving]] = output[leaving]
            active = active[staying]
            limits = limits[staying]
            inputs = [a[staying] for a in inputs]
    return [result.reshape(step_limits.shape) for result in results]


def run_scan(step: Callable[..., list[np.ndarray]], info: ScanInfo, n_steps: int, *arguments: np.ndarray) -> object:
    """The outputs of a Scan with a fixed number of steps: the history of each state, then that of each other output.

    Scan's own implementation would spend seconds compiling the step, which is wasted on one evaluation. The `arguments`
    are in Scan's order: the sequences, a buffer for each state that begins with its initial values, the length of each
    other output, and the constants. A single output is returned by itself, and several as a list.
    """
    # For each state, these are the lags at which the step reads it, such as (−2, −1). Scan calls a state
    # "sit_sot" if only its last value is read, and otherwise "mit_sot". An output that is not read back is "nit_sot".
    lags_by_state = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    n_states = len(lags_by_state)
    n_initial = [-min(lags) for lags in lags_by_state]
    sequences = arguments[: info.n_seqs]
    rest = arguments[info.n_seqs :]
    histories = [buffer.copy() for buffer in rest[:n_states]]
    constants = rest[n_states + info.n_nit_sot :]
    other_outputs_by_step = []
    for t in range(n_steps):
        past = []
        for history, offset, lags in zip(histories, n_initial, lags_by_state):
            past += [history[offset + t + lag] for lag in lags]
        results = step(*(sequence[t] for sequence in sequences), *past, *constants)
        for history, offset, result in zip(histories, n_initial, results):
            history[offset + t] = result
        other_outputs_by_step.append(results[n_states:])
    other_histories = [np.array(values) for values in zip(*other_outputs_by_step)]
    outputs = histories + other_histories
    return outputs if len(outputs) > 1 else outputs[0]
