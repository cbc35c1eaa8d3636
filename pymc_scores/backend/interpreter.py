"""Run a PyTensor graph as a list of NumPy calls, which avoids the wait for a compiler.

Each variable of the graph gets a numbered slot, and each node becomes a call of a kernel: a plain function from arrays
to arrays. For exp(x) + 1, slot 0 holds x, one call writes exp(slot 0) to a second slot, and another adds the constant.
The calls are then written out as the source of one Python function, with a line for each, and that function is run.
A node for which we have no fast kernel uses the Python implementation that PyTensor gives its Op.
"""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import toposort
from pytensor.scalar.loop import ScalarLoop
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, Split
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.rewriting.subtensor import local_blockwise_inc_subtensor
from pytensor.tensor.subtensor import AdvancedSubtensor, IncSubtensor

from pymc_scores.backend.batch_kernels import batch_kernel
from pymc_scores.backend.elementwise import Kernel, memory_order, on_distinct_columns
from pymc_scores.backend.graphs import vectorised
from pymc_scores.backend.kernels import WithExtraOutputs, increment, kernel
from pymc_scores.backend.loops import loop_body, run_loop, run_scan

SHORTEST_DATA = 8  # A shorter constant may be a shape or an axis, whose value an Op needs to see in its node.
CACHED_PROGRAMS = 512  # The most generated Python functions that are kept for reuse.


class Call(NamedTuple):
    """One node of the graph: a kernel, and the numbers of the slots that hold its inputs and its outputs."""

    kernel: Kernel
    reads: list[int]
    writes: list[int]
    frees: list[int]  # Slots that no later call reads. Freeing them lets their memory be reused while it is in cache.
    unstretchable: list[tuple[int, int]]  # Each (input, axis) that must not be broadcast when the call is run.
    is_scratch: bool  # Whether a later call may overwrite the result, which then cannot be kept between runs.


class NumPyFunction:
    """A function from arrays for the `inputs` of a graph to a list of arrays for its `outputs`."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        nodes = list(toposort(outputs, blockers=inputs))
        slots, self.initial = _assign_slots(nodes, inputs, outputs)
        self.inputs = [(i, getattr(v, "dtype", None)) for i, v in enumerate(inputs)]  # The slot and type of each.
        self.calls = _calls_for(nodes, slots, inputs, outputs)
        self.results = [slots[v] for v in outputs]
        self._halves: dict[int, tuple[NumPyFunction, NumPyFunction]] = {}  # A cache of the results of `_split`.

    def pruned(self, output: int = 0) -> "NumPyFunction":
        """A function that computes only this `output`, without the calls that only the others need."""
        other = self._without_calls()
        other.results = [self.results[output]]
        needed = set(other.results)
        for call in reversed(self.calls):
            if needed.isdisjoint(call.writes):
                continue
            # Such a kernel gives, say, a value and its derivatives, and has a faster form for the first output alone.
            if isinstance(call.kernel, WithExtraOutputs) and needed.isdisjoint(call.writes[1:]):
                other.calls.insert(0, call._replace(kernel=call.kernel.first_only, writes=call.writes[:1]))
            else:
                other.calls.insert(0, call)
            needed.update(call.reads)
        return other

    def given(self, *arguments: ArrayLike, but: int = 0) -> "NumPyFunction":
        """The function with all its `arguments` fixed except number `but`, which becomes its only argument.

        Whatever depends only on the fixed arguments is computed once, here.
        """
        if but not in self._halves:
            self._halves[but] = self._split(but)
        once, each_time = self._halves[but]
        each_time = copy.copy(each_time)
        each_time.initial = [None] * len(self.initial)
        for i, value in zip(once.results, once(*arguments)):
            each_time.initial[i] = value
        return each_time

    def _split(self, but: int) -> tuple["NumPyFunction", "NumPyFunction"]:
        """Two functions: the calls that can be made once, and those to be made for each value of input number `but`.

        The outputs of the first are the slots that the second needs.
        """
        once = self._without_calls()
        each_time = self._without_calls()
        varying = {but}
        for call in self.calls:
            if call.is_scratch or not varying.isdisjoint(call.reads):
                each_time.calls.append(call)
                varying.update(call.writes)
            else:
                # These calls free no slots, since the second function may still need them.
                once.calls.append(call._replace(frees=[]))
        needed = {i for call in each_time.calls for i in call.reads}.union(self.results)
        once.results = sorted(needed - varying)
        each_time.inputs = [self.inputs[but]]
        _ = each_time._program  # Reading it fills its cache, which all the copies that `given` makes then share.
        return once, each_time

    def _without_calls(self) -> "NumPyFunction":
        """A copy with the same slots, and with no calls and nothing cached."""
        other = copy.copy(self)
        other.calls = []
        other._halves = {}
        vars(other).pop("_program", None)
        return other

    def __call__(self, *arguments: ArrayLike, watch: Callable[[np.ndarray], None] | None = None) -> list[np.ndarray]:
        """The values of the outputs. `watch`, if given, is called with the result of each kernel."""
        slots: list = self.initial.copy()
        for (i, dtype), argument in zip(self.inputs, arguments):
            slots[i] = argument if dtype is None else np.asarray(argument, dtype)
        source, kernels = self._program
        if watch is not None:
            kernels = [partial(_watched, kernel, watch) for kernel in kernels]
        with np.errstate(all="ignore"):
            return _compiled(source)(slots, *kernels)

    @cached_property
    def _program(self) -> tuple[str, list[Kernel]]:
        """The source of a function `run(slots, k0, k1, ...)` that makes the calls, and the kernels to pass to it.

        A typical line is `v3 = k1(v2, slots[1])`. On small arrays, a loop over the calls would take a third longer.
        """
        local_names: dict[int, str] = {}  # A slot that a call writes becomes a local variable.

        def listed(slots: list[int]) -> str:
            return ", ".join(local_names.get(i, f"slots[{i}]") for i in slots)

        kernel_names = [f"k{k}" for k in range(len(self.calls))]
        lines = [f"def run(slots, {', '.join(kernel_names)}):"]
        for kernel_name, call in zip(kernel_names, self.calls):
            local_names |= {i: f"v{i}" for i in call.writes}
            lines.append(f"{listed(call.writes)} = {kernel_name}({listed(call.reads)})")
            for i, axis in call.unstretchable:
                argument = listed([call.reads[i]])
                lines.append(f"if {argument}.shape[{axis}] == 1: refuse({argument}, {axis}, v{call.writes[0]})")
            lines += [f"del v{i}" for i in set(call.frees) if i in local_names]
        lines.append(f"return [{listed(self.results)}]")
        return "\n    ".join(lines), [call.kernel for call in self.calls]


def _assign_slots(
    nodes: list[Apply], inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> tuple[dict[Variable, int], list[object]]:
    """The slot of each variable, with the inputs first, and what each slot holds before a run: a constant, or None."""
    slots = {v: i for i, v in enumerate(inputs)}
    initial: list[object] = [None] * len(inputs)
    in_nodes = [v for node in nodes for v in (*node.inputs, *node.outputs)]
    for v in [*in_nodes, *outputs]:
        if v in slots:
            continue
        slots[v] = len(slots)
        if isinstance(v, Constant):
            initial.append(v.data)
        elif isinstance(v, SharedVariable):
            initial.append(v.get_value(borrow=True))
        else:
            initial.append(None)
    # On every call, np.take would copy a table that is not in row-major order, such as one that came from pandas.
    for node in nodes:
        if isinstance(node.op, AdvancedSubtensor) and isinstance(node.inputs[0], Constant):
            table = node.inputs[0]
            initial[slots[table]] = np.ascontiguousarray(table.data)
    return slots, initial


def _calls_for(
    nodes: list[Apply], slots: dict[Variable, int], inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> list[Call]:
    """The call for each node, in the same order."""
    last_use = {v: node for node in nodes for v in node.inputs if v not in outputs}
    n_uses = Counter(v for node in nodes for v in node.inputs)
    n_uses.update(outputs)
    varying = set(inputs[:1])  # What depends on the first input, which by convention holds the parameters.
    scratch: set[Variable] = set()
    calls = []
    for node in nodes:
        varies = not varying.isdisjoint(node.inputs)
        if varies:
            varying.update(node.outputs)
        function = _kernel_for(node)
        # A gradient is built by a chain of increments to one array. The first of them makes a copy, and the others can
        # work in place, as long as nothing else reads the array in between.
        # The kernel for x[index] += y is a `partial` of `increment`, and so is known by its `func`.
        is_scratch = varies and getattr(function, "func", None) is increment
        if is_scratch:
            target = node.inputs[0]
            function = partial(function, in_place=target in scratch and n_uses[target] == 1)
            scratch.update(node.outputs)
        call = Call(
            kernel=function,
            reads=[slots[v] for v in node.inputs],
            writes=[slots[v] for v in node.outputs],
            frees=[slots[v] for v in node.inputs if last_use.get(v) is node],
            # An Op's own `perform` already refuses to broadcast these axes.
            unstretchable=[] if isinstance(function, _Performed) else _unstretchable_axes(node),
            is_scratch=is_scratch,
        )
        calls.append(call)
    return calls


@lru_cache(maxsize=CACHED_PROGRAMS)
def _compiled(source: str) -> Callable[..., list[np.ndarray]]:
    """The function `run` that the source defines. It is safe to execute, since none of its text comes from the user."""
    scope = {"__name__": __name__, "refuse": _refuse_stretching}
    exec(source, scope)
    return scope["run"]  # type: ignore[return-value]


def _watched(kernel: Kernel, watch: Callable[[np.ndarray], None], *arguments: np.ndarray) -> np.ndarray:
    result = kernel(*arguments)
    watch(result)
    return result


def _kernel_for(node: Apply) -> Kernel:
    """The fastest function that we have from this node's input arrays to its outputs.

    `kernel` and `batch_kernel` return None for an Op that they do not cover, which then runs its own `perform`.
    """
    op = node.op
    is_batch = isinstance(op, Blockwise)
    fast: Kernel | None
    if isinstance(op.core_op if is_batch else op, OpFromGraph):
        fast = _InnerGraph(node)
    elif isinstance(op, Elemwise) and isinstance(op.scalar_op, ScalarLoop) and op.scalar_op.is_while:
        loop = op.scalar_op
        # The series for the gradient of gammainc never recover from a NaN, yet PyTensor would go on for 100,000 steps.
        gives_up_on_nan = (loop.name or "").startswith("gammainc")
        step = NumPyFunction(*loop_body(loop))
        n_states = loop.nout - 1  # The last output says whether the loop is done.
        # The loop is costly and counts repeat a few values, so columns with equal arguments are computed only once.
        fast = partial(on_distinct_columns, partial(run_loop, step, n_states, gives_up_on_nan))
    elif isinstance(op, Scan) and not (op.info.as_while or op.info.n_mit_mot or op.info.n_untraced_sit_sot):
        # This is a plain Scan. One that can stop early, or has mit-mot or untraced states, is not run by `run_scan`.
        fast = partial(run_scan, NumPyFunction(op.inner_inputs, op.inner_outputs), op.info)  # type: ignore[assignment]
    elif is_batch or isinstance(op, Split) or (isinstance(op, IncSubtensor) and memory_order(node.outputs[0]) == "F"):
        # These kernels can also write their result in column-major order ("F"), which suits a short last axis.
        fast = batch_kernel(op, node)
    else:
        fast = kernel(op, node)
    return fast or _Performed(node)


def _unstretchable_axes(node: Apply) -> list[tuple[int, int]]:
    """Each (input, axis) of unknown length that NumPy would broadcast if that length turned out to be 1.

    PyTensor raises an error in that case, and so must we, since its gradients assume that it never happens.
    """
    if not isinstance(node.op, Elemwise | Blockwise | Alloc):
        return []
    shapes = [v.type.shape for v in node.inputs]
    if isinstance(node.op, Alloc):
        return [(0, axis) for axis in range(-len(shapes[0]), 0) if shapes[0][axis] is None]
    ndim = node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else len(shapes[0])
    found = []
    for axis in range(ndim):
        lengths = [shape[axis] for shape in shapes]
        must_agree = len(lengths) - lengths.count(1) > 1
        if must_agree:
            found += [(i, axis) for i, length in enumerate(lengths) if length is None]
    return found


def _refuse_stretching(argument: np.ndarray, axis: int, result: np.ndarray) -> None:
    """Raise if this axis, which has length 1 in the argument, was broadcast to another length in the result."""
    shape = result.shape
    if shape[axis] != 1:
        raise ValueError(
            f"Runtime broadcasting not allowed: shape {argument.shape} was stretched to {shape}. "
            "If that is intended, use pt.specify_broadcastable."
        )


class _InnerGraph:
    """The kernel for an Op that is defined by a graph of its own, such as Softmax, or for a batch of such Ops."""

    def __init__(self, node: Apply) -> None:
        self.widened_ndim = 0  # The number of batch axes over which the results must be broadcast.
        if not isinstance(node.op, Blockwise):
            self.function = NumPyFunction(node.op.inner_inputs, node.op.inner_outputs)
            return
        op = node.op.core_op
        core_inputs = [v.type() for v in op.inner_inputs]
        core_outputs = op.fgraph.bind(dict(zip(op.fgraph.inputs, core_inputs)))
        inputs = [v.type() for v in node.inputs]
        outputs = vectorised(core_outputs, dict(zip(core_inputs, inputs)))
        outputs = [pt.atleast_Nd(v, n=wanted.ndim) for v, wanted in zip(outputs, node.outputs)]
        outputs = rewrite_graph(outputs, include=(), custom_rewrite=in2out(local_blockwise_inc_subtensor), clone=True)
        self.function = NumPyFunction(inputs, outputs)
        # An output that ignores the batched inputs must still have the batch's shape.
        if any(v.type.broadcastable != wanted.type.broadcastable for v, wanted in zip(outputs, node.outputs)):
            self.widened_ndim = node.op.batch_ndim(node)

    def __call__(self, *arguments: np.ndarray) -> np.ndarray | list[np.ndarray]:
        results = self.function(*arguments)
        ndim = self.widened_ndim
        if ndim:
            batch = np.broadcast_shapes(*(a.shape[:ndim] for a in arguments))
            results = [np.broadcast_to(r, batch + r.shape[ndim:]) for r in results]
        return results[0] if len(results) == 1 else results


class _Performed:
    """The kernel that calls an Op's own `perform`. Its node is detached from the graph, so that it pickles quickly."""

    def __init__(self, node: Apply) -> None:
        inputs = [v if isinstance(v, Constant) and np.size(v.data) < SHORTEST_DATA else v.type() for v in node.inputs]
        self.node = Apply(node.op, inputs, [v.type() for v in node.outputs])
        self.node.op.prepare_node(self.node, None, None, "py")
        self.is_array = [isinstance(v.type, pt.TensorType) for v in inputs]

    def __call__(self, *arguments: object) -> object:
        storage: list[list[object]] = [[None] for _ in self.node.outputs]
        # NumPy may have returned a scalar where PyTensor expects an array with no axes.
        arrays = [
            np.asarray(a) if is_array and isinstance(a, np.generic) else a
            for a, is_array in zip(arguments, self.is_array)
        ]
        self.node.op.perform(self.node, arrays, storage)
        return storage[0][0] if len(storage) == 1 else [cell[0] for cell in storage]
