"""Copies of a graph that are ready to be differentiated and batched."""

from collections.abc import Iterable, Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pymc.pytensorf import constant_fold, rewrite_pregrad
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import _vectorize_node, clone_replace
from pytensor.graph.rewriting.basic import PatternNodeRewriter, in2out, node_rewriter
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.tensor.rewriting.basic import local_elemwise_alloc
from pytensor.tensor.rewriting.blockwise import local_blockwise_alloc_inputs
from pytensor.tensor.rewriting.shape import ShapeFeature
from pytensor.tensor.rewriting.subtensor_lift import local_subtensor_of_alloc
from pytensor.tensor.shape import Shape
from pytensor.tensor.subtensor import AdvancedIncSubtensor

from pymc_scores.backend.sparse import sparse_product_as_indexing


def _is_one(var: Variable) -> bool:
    return all(var.type.broadcastable) and pt.get_underlying_scalar_constant_value(var, raise_not_constant=False) == 1


# PyMC computes the log probability of both outcomes in a logistic regression, and then picks one.
_ONE = {"pattern": "one", "constraint": _is_one}
_P = (pt.sigmoid, "x")
_ONE_LOGISTIC_TERM = PatternNodeRewriter(
    (pt.switch, "y", (pt.log, _P), (pt.log, (pt.sub, _ONE, _P))),
    (pt.neg, (pt.softplus, (pt.mul, "x", (pt.switch, "y", -1, 1)))),
    allow_multiple_clients=True,
)


def frozen(outputs: Sequence[Variable]) -> list[Variable]:
    """A copy of the graph with each shared variable's present value in its place."""
    shared = [v for v in graph_inputs(outputs) if isinstance(v, SharedVariable) and hasattr(v.type, "dtype")]
    return clone_replace(list(outputs), {v: v.type.constant_type(v.type, v.get_value(), v.name) for v in shared})


def simplified(graph: Variable) -> Variable:
    """A numerically stable copy of the graph, ready to be batched, with its shapes and constant parts worked out."""
    return simplified_together([graph])[0]


def simplified_together(graphs: list[Variable], are_stable: bool = False) -> list[Variable]:
    """What they share is rewritten once, and stays shared. Those that `are_stable` are spared the slow rewrites."""
    clone = FunctionGraph(outputs=graphs, features=[ShapeFeature()], clone=True, copy_inputs=False)
    in2out(sparse_product_as_indexing, _ifelse_as_switch, _ONE_LOGISTIC_TERM, _chance_of_zero).rewrite(clone)
    return (clone if are_stable else rewrite_pregrad(clone)).outputs


def vectorised(outputs: Sequence[Variable], batches: dict[Variable, Variable]) -> list[Variable]:
    """The graph for a batch of inputs. A member with invalid parameters gets −inf, and leaves the others alone."""
    graph = FunctionGraph(outputs=list(outputs), clone=True, copy_inputs=False)
    in2out(sparse_product_as_indexing, _ifelse_as_switch).rewrite(graph)
    in2out(local_check_parameter_to_ninf_switch, _known_shape, _aligned_indices).rewrite(graph)
    # A shape that is repeated for each member of a batch makes the Ops that read it loop in Python. These rewrites
    # undo that for the batches that the graph has already, and the loop below avoids it for the new one.
    in2out(local_subtensor_of_alloc, local_elemwise_alloc, local_blockwise_alloc_inputs).rewrite(graph)
    batched = dict(batches)
    for node in toposort(graph.outputs, blockers=batches):
        inputs = [batched.get(v, v) for v in node.inputs]
        if inputs == node.inputs:
            continue
        if isinstance(node.op, Shape):
            new = [inputs[0].shape[inputs[0].ndim - node.inputs[0].ndim :]]
        else:
            new = _vectorize_node(node.op, node, *inputs)
        for old, output in zip(node.outputs, new.outputs if isinstance(new, Apply) else new):
            # Some Ops, such as Reshape, forget which of several batch axes have length 1.
            if getattr(output, "ndim", 0) - getattr(old, "ndim", 0) > 1:
                shape = batch_shape(v.type.shape[: v.ndim - w.ndim] for v, w in zip(inputs, node.inputs) if v is not w)
                output = pt.specify_shape(output, (*shape, *[None] * old.ndim)) if 1 in shape else output
            batched[old] = output
    return [batched.get(v, v) for v in graph.outputs]


register_batching = _vectorize_node.register  # private to PyTensor, and the only way to batch an Op of our own


def batch_shape(shapes: Iterable[tuple[int | None, ...]]) -> tuple[int | None, ...]:
    """The static shape to which batch axes broadcast: 1 where all of them have length 1, and otherwise unknown."""
    lengths = np.broadcast_shapes(*(tuple(1 if n == 1 else 2 for n in shape) for shape in shapes))
    return tuple(1 if n == 1 else None for n in lengths)


@node_rewriter([pt.betainc])
def _chance_of_zero(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A hurdle needs a negative binomial's cdf at 0.

    That is a power, and the gradient of the general form is a long sum.
    """
    a, b, x = node.inputs
    (b,) = constant_fold([b], raise_not_constant=False)
    if isinstance(b, Variable) or (b != 1).any() or b.size > 1:
        return None
    return [(x**a).astype(node.outputs[0].dtype)]


@node_rewriter([IfElse])
def _ifelse_as_switch(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """The members of a batch may take different branches, so both are computed."""
    condition, *branches = node.inputs
    if_true = branches[: node.op.n_outs]
    if_false = branches[node.op.n_outs :]
    (known,) = constant_fold([condition], raise_not_constant=False)
    if not isinstance(known, Variable):
        return if_true if known else if_false
    if any(a.type.broadcastable != b.type.broadcastable for a, b in zip(if_true, if_false)):
        return None  # a switch would stretch the shorter branch
    return [pt.switch(condition, a, b) for a, b in zip(if_true, if_false)]


@node_rewriter([AdvancedIncSubtensor])
def _aligned_indices(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """In a batch of ``x[i[:, None], j].inc(y)``, PyTensor pads j on the wrong side and writes to the wrong cells."""
    x, y, *indices = node.inputs
    ndim = max((index.ndim for index in indices if index.dtype != "bool"), default=0)
    padded = [pt.atleast_Nd(index, n=ndim) if index.ndim and index.dtype != "bool" else index for index in indices]
    return None if all(a.ndim == b.ndim for a, b in zip(padded, indices)) else [node.op(x, y, *padded)]


@node_rewriter([Shape])
def _known_shape(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A known shape as a constant."""
    shape = node.inputs[0].type.shape
    return None if None in shape else [pt.constant(np.array(shape, np.int64))]
