"""A PyTensor graph, run as a list of NumPy calls."""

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
from pytensor.tensor.basic import Alloc
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.rewriting.subtensor import local_blockwise_inc_subtensor
from pytensor.tensor.subtensor import AdvancedSubtensor, IncSubtensor

from pymc_scores.backend.batch_kernels import batch_kernel
from pymc_scores.backend.elementwise import Kernel, memory_order, on_distinct_columns
from pymc_scores.backend.graphs import vectorised
from pymc_scores.backend.kernels import increment, kernel
from pymc_scores.backend.loops import loop_body, run_loop, run_scan

SHORTEST_DATA = 8  # a shorter constant may be a shape or an axis, which an Op needs to know


class Call(NamedTuple):
    kernel: Kernel
    reads: list[int]
    writes: list[int]
    frees: list[int]  # slots that nothing later reads, whose memory can be reused while it is in the cache
    axes: list[tuple[int, int]]  # see _unknown_axes
    is_scratch: bool  # whether a later call may write into the result


class NumPyFunction:
    """A graph as a list of calls, each of which reads and writes numbered slots."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        nodes = list(toposort(outputs, blockers=inputs))
        slots = {v: i for i, v in enumerate(inputs)}
        self.inputs = [(i, getattr(v, "dtype", None)) for i, v in enumerate(inputs)]
        self.initial: list[object] = [None] * len(inputs)
        for v in [*(v for node in nodes for v in (*node.inputs, *node.outputs)), *outputs]:
            if v not in slots:
                slots[v] = len(slots)
                given = v.get_value(borrow=True) if isinstance(v, SharedVariable) else None
                self.initial.append(v.data if isinstance(v, Constant) else given)
        for node in nodes:  # np.take copies a table that is not in row order, as those from pandas are not
            if isinstance(node.op, AdvancedSubtensor) and isinstance(table := node.inputs[0], Constant):
                self.initial[slots[table]] = np.ascontiguousarray(table.data)
        last_use = {v: node for node in nodes for v in node.inputs if v not in outputs}
        uses = Counter([*(v for node in nodes for v in node.inputs), *outputs])
        self.calls = list[Call]()
        varying = set(inputs[:1])
        fresh = set[Variable]()
        for node in nodes:
            reads = [slots[v] for v in node.inputs]
            writes = [slots[v] for v in node.outputs]
            varies = not varying.isdisjoint(node.inputs)
            if varies:
                varying.update(node.outputs)
            function = _kernel_for(node)
            # A gradient is written piece by piece into one array, which need not be copied each time.
            is_scratch = varies and getattr(function, "func", None) is increment
            if is_scratch:
                function = partial(function, in_place=node.inputs[0] in fresh and uses[node.inputs[0]] == 1)
                fresh.update(node.outputs)
            frees = [slots[v] for v in node.inputs if last_use.get(v) is node]
            axes = [] if isinstance(function, _Performed) else _unknown_axes(node)
            self.calls.append(Call(function, reads, writes, frees, axes, is_scratch))
        self.results = [slots[v] for v in outputs]
        self._halves: dict[int, tuple[NumPyFunction, NumPyFunction]] = {}

    def pruned(self) -> "NumPyFunction":
        """The function of the first output alone."""
        other = self._without_calls()
        needed = {self.results[0]}
        other.results = self.results[:1]
        for call in reversed(self.calls):
            if needed.intersection(call.writes):
                other.calls.insert(0, call)
                needed.update(call.reads)
        return other

    def given(self, *arguments: ArrayLike, but: int = 0) -> "NumPyFunction":
        """The function of input number `but` alone. What depends only on the other arguments is computed now."""
        if but not in self._halves:
            self._halves[but] = self._split(but)
        first, rest = self._halves[but]
        rest = copy.copy(rest)
        rest.initial = [None] * len(self.initial)
        for i, value in zip(first.results, first(*arguments)):
            rest.initial[i] = value
        return rest

    def _split(self, but: int) -> tuple["NumPyFunction", "NumPyFunction"]:
        first = self._without_calls()
        rest = self._without_calls()
        varying = {but}
        for call in self.calls:
            if call.is_scratch or not varying.isdisjoint(call.reads):
                rest.calls.append(call)
                varying.update(call.writes)
            else:
                first.calls.append(call._replace(frees=[]))
        first.results = sorted({i for call in rest.calls for i in call.reads}.union(self.results) - varying)
        rest.inputs, rest._program = [self.inputs[but]], rest._program  # written once, for all its copies
        return first, rest

    def _without_calls(self) -> "NumPyFunction":
        other = copy.copy(self)
        other.calls = []
        other._halves = {}
        vars(other).pop("_program", None)
        return other

    def __call__(self, *arguments: ArrayLike, watch: Callable[[np.ndarray], None] | None = None) -> list[np.ndarray]:
        """The outputs. `watch` is shown the result of each call."""
        slots: list = self.initial.copy()
        for (i, dtype), argument in zip(self.inputs, arguments):
            slots[i] = argument if dtype is None else np.asarray(argument, dtype)
        source, kernels = self._program
        with np.errstate(all="ignore"):
            return _compiled(source)(
                slots, *(kernels if watch is None else (partial(_watched, k, watch) for k in kernels))
            )

    @cached_property
    def _program(self) -> tuple[str, list[Kernel]]:
        """The calls as straight-line Python. On small arrays, a loop over them would take a third as long again."""
        names = dict[int, str]()
        lines = list[str]()

        def listed(slots: list[int]) -> str:
            return ", ".join(names.get(i, f"slots[{i}]") for i in slots)

        for k, call in enumerate(self.calls):
            names |= {i: f"v{i}" for i in call.writes}
            lines.append(f"{listed(call.writes)} = k{k}({listed(call.reads)})")
            for argument, axis in ((listed([call.reads[i]]), axis) for i, axis in call.axes):
                lines.append(f"if {argument}.shape[{axis}] == 1: refuse({argument}, {axis}, v{call.writes[0]})")
            lines += [f"del v{i}" for i in set(call.frees) if i in names]
        head = f"def run(slots, {', '.join(f'k{k}' for k in range(len(self.calls)))}):"
        return "\n    ".join([head, *lines, f"return [{listed(self.results)}]"]), [call.kernel for call in self.calls]


@lru_cache(maxsize=512)
def _compiled(source: str) -> Callable[..., list[np.ndarray]]:
    """The source holds only numbers and names of our own making."""
    exec(source, scope := {"__name__": __name__, "refuse": _refuse_stretching})
    return scope["run"]  # type: ignore[return-value]


def _watched(kernel: Kernel, watch: Callable[[np.ndarray], None], *arguments: np.ndarray) -> np.ndarray:
    result = kernel(*arguments)
    watch(result)
    return result


def _kernel_for(node: Apply) -> Kernel:
    op = node.op
    is_batch = isinstance(node.op, Blockwise)
    if isinstance(op.core_op if is_batch else op, OpFromGraph):
        fast: Kernel | None = _InnerGraph(node)
    elif isinstance(op, Elemwise) and isinstance(loop := op.scalar_op, ScalarLoop) and loop.is_while:
        # A NaN never leaves these sums, and PyTensor would carry it through 100,000 steps.
        gives_up_on_nan = (loop.name or "").startswith("gammainc")
        step = NumPyFunction(*loop_body(loop))
        fast = partial(on_distinct_columns, partial(run_loop, step, loop.nout - 1, gives_up_on_nan))
    elif isinstance(op, Scan) and not (op.info.as_while or op.info.n_mit_mot or op.info.n_untraced_sit_sot):
        fast = partial(run_scan, NumPyFunction(op.inner_inputs, op.inner_outputs), op.info)  # type: ignore[assignment]
    elif is_batch or (isinstance(op, IncSubtensor) and memory_order(node.outputs[0]) == "F"):
        fast = batch_kernel(op, node)
    else:
        fast = kernel(op, node)
    return fast or _Performed(node)


def _unknown_axes(node: Apply) -> list[tuple[int, int]]:
    """Each (input, axis) that NumPy would broadcast if its length turned out to be 1. PyTensor would raise."""
    shapes = [v.type.shape for v in node.inputs] if isinstance(node.op, Elemwise | Blockwise | Alloc) else []
    if isinstance(node.op, Alloc):
        return [(0, axis) for axis in range(-len(shapes[0]), 0) if shapes[0][axis] is None]
    ndim = node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else len(shapes[0]) if shapes else 0
    contested = [axis for axis in range(ndim) if sum(shape[axis] != 1 for shape in shapes) > 1]
    return [(i, axis) for axis in contested for i, shape in enumerate(shapes) if shape[axis] is None]


def _refuse_stretching(argument: np.ndarray, axis: int, result: np.ndarray) -> None:
    """PyTensor's gradients assume that nothing is broadcast at run time."""
    shape = result.shape
    if shape[axis] != 1:
        raise ValueError(
            f"Runtime broadcasting not allowed: shape {argument.shape} was stretched to {shape}. "
            "If that is intended, use pt.specify_broadcastable."
        )


class _InnerGraph:
    """An Op that is defined by a graph, such as Softmax, or a batch of such Ops."""

    def __init__(self, node: Apply) -> None:
        op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
        inputs = op.inner_inputs
        outputs = op.inner_outputs
        if op is not node.op:
            cores = [v.type() for v in inputs]
            inputs = [v.type() for v in node.inputs]
            outputs = vectorised(op.fgraph.bind(dict(zip(op.fgraph.inputs, cores))), dict(zip(cores, inputs)))
            outputs = [pt.atleast_Nd(v, n=wanted.ndim) for v, wanted in zip(outputs, node.outputs)]
            outputs = rewrite_graph(
                outputs, include=(), custom_rewrite=in2out(local_blockwise_inc_subtensor), clone=True
            )
        self.function = NumPyFunction(inputs, outputs)
        # An output that ignores the batched inputs must still have the batch's shape.
        is_narrow = any(
            v.type.broadcastable != w.type.broadcastable for v, w in zip(outputs, node.outputs) if op is not node.op
        )
        self.widened_ndim = node.op.batch_ndim(node) if is_narrow else 0

    def __call__(self, *arguments: np.ndarray) -> np.ndarray | list[np.ndarray]:
        results = self.function(*arguments)
        ndim = self.widened_ndim
        if ndim:
            batch = np.broadcast_shapes(*(a.shape[:ndim] for a in arguments))
            results = [np.broadcast_to(r, batch + r.shape[ndim:]) for r in results]
        return results[0] if len(results) == 1 else results


class _Performed:
    """An Op's own Python implementation, detached from the graph so that it pickles quickly."""

    def __init__(self, node: Apply) -> None:
        inputs = [v if isinstance(v, Constant) and np.size(v.data) < SHORTEST_DATA else v.type() for v in node.inputs]
        self.node = Apply(node.op, inputs, [v.type() for v in node.outputs])
        self.node.op.prepare_node(self.node, None, None, "py")
        self.is_array = [isinstance(v.type, pt.TensorType) for v in inputs]

    def __call__(self, *arguments: object) -> object:
        storage: list[list[object]] = [[None] for _ in self.node.outputs]
        arrays = [np.asarray(a) if isinstance(a, np.generic) and t else a for a, t in zip(arguments, self.is_array)]
        self.node.op.perform(self.node, arrays, storage)
        return storage[0][0] if len(storage) == 1 else [cell[0] for cell in storage]
