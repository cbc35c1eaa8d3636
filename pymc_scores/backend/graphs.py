"""Copies of a graph that are ready to be differentiated and batched."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pymc.pytensorf import constant_fold, rewrite_pregrad
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.rewriting.shape import ShapeFeature
from pytensor.tensor.shape import Shape

from pymc_scores.backend.sparse import sparse_product_as_indexing


def frozen(outputs: Sequence[Variable]) -> list[Variable]:
    """A copy of the graph with each shared variable's present value in its place."""
    shared = [v for v in graph_inputs(outputs) if isinstance(v, SharedVariable) and hasattr(v.type, "dtype")]
    return clone_replace(list(outputs), {v: v.type.constant_type(v.type, v.get_value(), v.name) for v in shared})


def simplified(graph: Variable) -> Variable:
    """A numerically stable copy of the graph, ready to be batched, with its shapes and constant parts worked out."""
    clone = FunctionGraph(outputs=[graph], features=[ShapeFeature()], clone=True, copy_inputs=False)
    in2out(sparse_product_as_indexing, _ifelse_as_switch).rewrite(clone)
    return rewrite_pregrad(clone).outputs[0]


def vectorised(outputs: Sequence[Variable], batches: dict[Variable, Variable]) -> list[Variable]:
    """The graph for a batch of inputs. A member with invalid parameters gets −inf, and leaves the others alone."""
    graph = FunctionGraph(outputs=list(outputs), clone=True, copy_inputs=False)
    in2out(sparse_product_as_indexing, _ifelse_as_switch).rewrite(graph)
    in2out(local_check_parameter_to_ninf_switch, _known_shape).rewrite(graph)
    return vectorize_graph(graph.outputs, batches)


@node_rewriter([IfElse])
def _ifelse_as_switch(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """The members of a batch may take different branches, so both are computed."""
    condition, *branches = node.inputs
    if_true, if_false = branches[: node.op.n_outs], branches[node.op.n_outs :]
    (known,) = constant_fold([condition], raise_not_constant=False)
    if not isinstance(known, Variable):
        return if_true if known else if_false
    if any(a.type.broadcastable != b.type.broadcastable for a, b in zip(if_true, if_false)):
        return None  # a switch would stretch the shorter branch
    return [pt.switch(condition, a, b) for a, b in zip(if_true, if_false)]


@node_rewriter([Shape])
def _known_shape(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Make a known shape a constant. Otherwise it is batched too, and the Ops that read it loop in Python."""
    shape = node.inputs[0].type.shape
    return None if None in shape else [pt.constant(np.array(shape, np.int64))]
