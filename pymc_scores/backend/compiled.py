"""From a PyTensor graph to a function on arrays.

Compiling with Numba costs seconds, and more than the whole of a typical score. Batched over particles, the
work sits in a few large array operations, where NumPy is as fast. So a graph runs as a list of NumPy calls,
unless it needs a Python loop over the batch or the user names a backend.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import get_mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.rewriting.basic import MergeOptimizer, in2out, node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.rewriting.shape import ShapeFeature
from pytensor.tensor.shape import Shape
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_scores.backend.batch_kernels import batch_kernel
from pymc_scores.backend.kernels import Kernel, kernel
from pymc_scores.backend.summing import factor_sums
from pymc_scores.errors import ScoreError

type ArrayFunction = Callable[..., list[np.ndarray]]

BACKENDS = ("numpy", "numba", "jax", "c")


def check_backend(backend: str | None) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ScoreError(f"backend={backend!r} is unknown. Use None, to have one chosen, or one of {BACKENDS}.")


def frozen(outputs: Sequence[Variable]) -> list[Variable]:
    """A copy of the graph with each shared variable's present value in its place."""
    shared = [v for v in graph_inputs(outputs) if isinstance(v, SharedVariable) and hasattr(v.type, "dtype")]
    return clone_replace(list(outputs), {v: v.type.constant_type(v.type, v.get_value(), v.name) for v in shared})


def simplified(graph: Variable) -> Variable:
    """A numerically stable copy of the graph, with known shapes and data-only parts worked out."""
    clone = FunctionGraph(outputs=[graph], features=[ShapeFeature()], clone=True, copy_inputs=False)
    return rewrite_pregrad(clone).outputs[0]


def vectorised(outputs: Sequence[Variable], batches: dict[Variable, Variable]) -> list[Variable]:
    """The graph for a batch of inputs. PyMC's own checks would let one invalid member spoil the whole batch."""
    graph = FunctionGraph(outputs=list(outputs), clone=True, copy_inputs=False)
    in2out(local_check_parameter_to_ninf_switch, _known_shape).rewrite(graph)
    return vectorize_graph(graph.outputs, batches)


@node_rewriter([Shape])
def _known_shape(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A shape that is read from a batch is itself batched, and makes its users loop in Python."""
    shape = node.inputs[0].type.shape
    return None if None in shape else [pt.constant(np.array(shape, np.int64))]


def compile_function(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    backend: str | None = None,
    *,
    stable: bool = False,
) -> ArrayFunction:
    """Compile a graph. Invalid parameters give a log density of −inf, and the results may be read-only.

    A graph that is `stable` already is not rewritten, which for a second derivative is most of the cost.
    """
    check_backend(backend)
    fresh = [v.type() for v in inputs]
    graph = FunctionGraph(fresh, frozen(clone_replace(list(outputs), dict(zip(inputs, fresh)))), clone=False)
    in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
    if backend is None and any(_loops_in_python(node.op) for node in graph.apply_nodes):
        backend = "numba"
    if backend not in (None, "numpy"):
        return LinkedFunction(fresh, graph.outputs, backend)
    with pytensor.config.change_flags(cxx=""):  # or folding a constant may start a C compiler
        rewrites = () if stable else ("canonicalize", "stabilize")
        rewrite_graph(graph, include=rewrites, custom_rewrite=MergeOptimizer())
        if not stable:
            factor_sums(graph)
            MergeOptimizer().rewrite(graph)
    return NumPyFunction(graph.inputs, graph.outputs)


def evaluate(outputs: Sequence[Variable], point: dict[Variable, Any] | None = None) -> list[np.ndarray]:
    """Evaluate a graph once, as it stands."""
    point = point or {}
    return NumPyFunction(list(point), list(outputs))(*point.values())


def _loops_in_python(op: Any) -> bool:
    return isinstance(op.core_op if isinstance(op, Blockwise) else op, Scan)


class NumPyFunction:
    """A graph as a list of calls, each of which reads and writes numbered slots."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        nodes = list(toposort(outputs, blockers=inputs))
        slots = {v: i for i, v in enumerate(inputs)}
        self.dtypes = [getattr(v, "dtype", None) for v in inputs]
        self.initial: list[Any] = [None] * len(inputs)
        for v in [*(v for node in nodes for v in (*node.inputs, *node.outputs)), *outputs]:
            if v not in slots:
                slots[v] = len(slots)
                given = v.get_value(borrow=True) if isinstance(v, SharedVariable) else None
                self.initial.append(v.data if isinstance(v, Constant) else given)
        for node in nodes:  # or each lookup would copy the whole of a table that came from pandas
            if isinstance(node.op, AdvancedSubtensor) and isinstance(table := node.inputs[0], Constant):
                self.initial[slots[table]] = np.ascontiguousarray(table.data)
        last_use = {v: node for node in nodes for v in node.inputs if v not in outputs}
        self.calls = [
            (
                _kernel_for(node),
                [slots[v] for v in node.inputs],
                [slots[v] for v in node.outputs],
                [slots[v] for v in node.inputs if last_use.get(v) is node],  # freed while still in the cache
            )
            for node in nodes
        ]
        self.results = [slots[v] for v in outputs]

    def pruned(self) -> "NumPyFunction":
        """The function of the first output alone."""
        other, needed = copy.copy(self), {self.results[0]}
        other.results, other.calls = self.results[:1], []
        for call in reversed(self.calls):
            if needed.intersection(call[2]):
                other.calls.insert(0, call)
                needed.update(call[1])
        return other

    def __call__(self, *arguments: Any, watch: Callable[[Any], None] | None = None) -> list[np.ndarray]:
        slots = self.initial.copy()
        slots[: len(arguments)] = [a if t is None else np.asarray(a, t) for a, t in zip(arguments, self.dtypes)]
        with np.errstate(all="ignore"):
            for function, reads, writes, frees in self.calls:
                result = function(*[slots[i] for i in reads])
                if len(writes) == 1:
                    slots[writes[0]] = result
                else:
                    for i, value in zip(writes, result):
                        slots[i] = value
                if watch:
                    watch(result)
                for i in frees:
                    slots[i] = None
        return [slots[i] for i in self.results]


def _kernel_for(node: Apply) -> Kernel:
    op, is_batch = node.op, isinstance(node.op, Blockwise)
    if isinstance(op.core_op if is_batch else op, OpFromGraph):
        return _InnerGraph(node)
    fast = batch_kernel(op, node) if is_batch else kernel(op, node) if len(node.outputs) == 1 else None
    return fast or _Performed(node)


class _InnerGraph:
    def __init__(self, node: Apply) -> None:
        op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
        inputs = [v.type() for v in node.inputs] if op is not node.op else op.inner_inputs
        outputs = op.inner_outputs
        if op is not node.op:
            cores = [v.type() for v in op.inner_inputs]
            outputs = vectorize_graph(op.fgraph.bind(dict(zip(op.fgraph.inputs, cores))), dict(zip(cores, inputs)))
            outputs = [pt.atleast_Nd(v, n=wanted.ndim) for v, wanted in zip(outputs, node.outputs)]
        self.function = NumPyFunction(inputs, outputs)

    def __call__(self, *arguments: Any) -> Any:
        results = self.function(*arguments)
        return results[0] if len(results) == 1 else results


class _Performed:
    """An Op's own Python implementation, detached from the graph so that it pickles quickly."""

    def __init__(self, node: Apply) -> None:
        inputs = [v if isinstance(v, Constant) and np.size(v.data) < 8 else v.type() for v in node.inputs]
        self.node = Apply(node.op, inputs, [v.type() for v in node.outputs])
        self.node.op.prepare_node(self.node, None, None, "py")
        self.is_array = [hasattr(v.type, "broadcastable") and hasattr(v.type, "numpy_dtype") for v in inputs]

    def __call__(self, *arguments: Any) -> Any:
        storage: list[list[Any]] = [[None] for _ in self.node.outputs]
        arguments = tuple(
            np.asarray(a) if isinstance(a, np.generic) and t else a for a, t in zip(arguments, self.is_array)
        )
        self.node.op.perform(self.node, arguments, storage)
        return storage[0][0] if len(storage) == 1 else [cell[0] for cell in storage]


class LinkedFunction:
    """A graph compiled by one of PyTensor's linkers."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable], backend: str) -> None:
        # With the data as inputs, the linker's cache serves every data set.
        data = [
            v
            for v in graph_inputs(outputs)
            if isinstance(v, Constant) and isinstance(v.data, np.ndarray) and v.data.size > 16 and v.dtype != "bool"
        ]
        placeholders = [v.type() for v in data]
        outputs = clone_replace(list(outputs), dict(zip(data, placeholders)))
        mode = get_mode({"c": "CVM"}.get(backend, backend.upper()))
        self.function = pytensor.function([*inputs, *placeholders], outputs, mode=mode, on_unused_input="ignore")
        self.data = [v.data for v in data]

    def __call__(self, *arguments: Any) -> list[np.ndarray]:
        return [np.asarray(result) for result in self.function(*arguments, *self.data)]
