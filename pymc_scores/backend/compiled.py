"""From a PyTensor graph to a function on arrays.

Compiling with Numba costs seconds, and more than the whole of a typical score. Our graphs are evaluated on a batch of
many parameter vectors at once, so the work sits in a few large array operations, where NumPy is as fast. So a graph
runs as a list of NumPy calls, unless it has a `Scan`, which would loop in Python, or the user names a backend.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pytensor
from numpy.typing import ArrayLike
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.compile.mode import get_mode
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import MergeOptimizer, in2out
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import graph_inputs
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise

from pymc_scores.backend.graphs import frozen
from pymc_scores.backend.interpreter import NumPyFunction
from pymc_scores.backend.summing import factor_sums
from pymc_scores.errors import ScoreError
from pymc_scores.workers.settings import WITHOUT_C

type ArrayFunction = Callable[..., list[np.ndarray]]

BACKENDS = ("numpy", "numba", "jax", "c")
# We leave these PyTensor rewrites out because they are slow: they examine all that a product depends on. They have
# already had their chance, before the graph was differentiated.
FRUITLESS = ("dot_diag_to_elemwise", "selection_dot_to_indexing")
# We leave this rewrite out because, in PyTensor 3.3, it fails on a length that is 1 only when the graph is run.
UNSAFE = ("local_merge_alloc",)
LONGEST_CONSTANT = 16  # A longer constant array is taken for data, and not for a shape or a setting.


def check_backend(backend: str | None) -> None:
    """Raise unless `backend` is None or the name of a backend."""
    if backend is not None and backend not in BACKENDS:
        raise ScoreError(f"backend={backend!r} is unknown. Use None, to have one chosen, or one of {BACKENDS}.")


def compile_function(
    inputs: Sequence[Variable], outputs: Sequence[Variable], backend: str | None = None, *, stable: bool = False
) -> ArrayFunction:
    """A function from arrays for the `inputs` to a list of arrays for the `outputs`, which may be read-only.

    Invalid parameters give a log density of −inf. Shared variables, such as `pm.Data`, are fixed at their present
    values. Pass `stable` for a graph that is numerically stable already. That skips PyTensor's rewrites, which take
    most of the time for a second derivative.
    """
    check_backend(backend)
    # Rewrites change a graph in place, so they are given a copy.
    new_inputs = [v.type() for v in inputs]
    new_outputs = frozen(clone_replace(list(outputs), dict(zip(inputs, new_inputs))))
    graph = FunctionGraph(new_inputs, new_outputs, clone=False)
    in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
    if backend is None and any(_loops_in_python(node.op) for node in graph.apply_nodes):
        backend = "numba"
    if backend not in (None, "numpy"):
        return LinkedFunction(new_inputs, graph.outputs, backend)
    with WITHOUT_C:  # This keeps PyTensor from calling a C compiler during the rewrites.
        rewrites = () if stable else ("canonicalize", "stabilize")
        rewrite_graph(graph, include=rewrites, exclude=FRUITLESS + UNSAFE, custom_rewrite=MergeOptimizer())
        if not stable:
            factor_sums(graph)  # This moves factors and terms out of the sums over the observations.
            MergeOptimizer().rewrite(graph)
    return NumPyFunction(graph.inputs, graph.outputs)


def evaluate(outputs: Sequence[Variable], point: Mapping[Variable, ArrayLike] | None = None) -> list[np.ndarray]:
    """The values of the `outputs` when the inputs are as in `point`. The graph is run once, with no rewrites."""
    point = point or {}
    return NumPyFunction(list(point), list(outputs))(*point.values())


def given(function: ArrayFunction, *arguments: ArrayLike, but: int = 0) -> ArrayFunction:
    """The function with all its `arguments` fixed except number `but`, which becomes its only argument.

    If the function runs as NumPy calls, whatever depends only on the fixed arguments is computed once, here.
    """
    if isinstance(function, NumPyFunction):
        return function.given(*arguments, but=but)
    return lambda value: function(*arguments[:but], value, *arguments[but + 1 :])


def _loops_in_python(op: Op) -> bool:
    return isinstance(op.core_op if isinstance(op, Blockwise) else op, Scan)


class LinkedFunction:
    """A graph that PyTensor itself compiles, with Numba, JAX or C."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable], backend: str) -> None:
        # The data become inputs, so that code compiled for one data set is found in the cache for the next. Boolean
        # arrays stay constants: JAX cannot index by a mask that is an input, as the result's shape would be unknown.
        data = [
            v
            for v in graph_inputs(outputs)
            if isinstance(v, Constant)
            and isinstance(v.data, np.ndarray)
            and v.data.size > LONGEST_CONSTANT
            and v.dtype != "bool"
        ]
        placeholders = [v.type() for v in data]
        outputs = clone_replace(list(outputs), dict(zip(data, placeholders)))
        mode = get_mode("CVM" if backend == "c" else backend.upper())
        try:
            self.function = pytensor.function([*inputs, *placeholders], outputs, mode=mode, on_unused_input="ignore")
        except NotImplementedError as error:
            reason = str(error).partition("\n")[0]
            raise ScoreError(
                f"backend={backend!r} cannot compile this model ({reason}). Use backend='numpy'."
            ) from error
        self.data = [v.data for v in data]

    def __call__(self, *arguments: ArrayLike) -> list[np.ndarray]:
        return [np.asarray(result) for result in self.function(*arguments, *self.data)]
