"""Prepare a PyTensor graph to be differentiated, and to be evaluated on a batch of parameter vectors at once.

PyMC writes a log density for one value of the parameters, and we need it at thousands. `simplified` makes it
numerically stable, and `vectorised` gives its inputs leading batch axes. Both work on a copy, so the user's model is
never changed. The functions marked `@node_rewriter` are rewrites: each replaces one kind of node by an equivalent that
is faster, or that can be batched, and returns None where it does not apply. A `PatternNodeRewriter` is a rewrite given
as a pattern and its replacement. In both, a tuple is an operation with its arguments, and a string names an input.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pymc.pytensorf import constant_fold, rewrite_pregrad
from pytensor.compile.ops import ViewOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.conditional.op import IfElse
from pytensor.gradient import disconnected_grad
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
from pytensor.tensor.special import LogSumExp
from pytensor.tensor.subtensor import AdvancedIncSubtensor

from pymc_scores.backend.sparse import sparse_product_as_indexing


def _is_one(var: Variable) -> bool:
    return all(var.type.broadcastable) and pt.get_underlying_scalar_constant_value(var, raise_not_constant=False) == 1


# In a logistic regression PyMC computes both log(p) and log(1 − p), for p = sigmoid(x), and then picks one by the
# outcome y. This rewrite computes only the one that is needed, as −softplus(∓x).
_ONE = {"pattern": "one", "constraint": _is_one}
_P = (pt.sigmoid, "x")
_ONE_LOGISTIC_TERM = PatternNodeRewriter(
    (pt.switch, "y", (pt.log, _P), (pt.log, (pt.sub, _ONE, _P))),
    (pt.neg, (pt.softplus, (pt.mul, "x", (pt.switch, "y", -1, 1)))),
    allow_multiple_clients=True,
)

# A hurdle model divides by 1 − P(0), and PyMC takes P(0) from the distribution function of the count. For a tiny mean
# that rounds to 1, and the density becomes infinite. These closed forms of log P(0) keep their precision, and their
# gradients are far cheaper. The first is the Poisson's, and the others are the negative binomial's.
_LOG_CHANCES_OF_ZERO = [
    PatternNodeRewriter((pt.log, chance), closed_form, allow_multiple_clients=True)
    for chance, closed_form in [
        ((pt.gammaincc, _ONE, "mean"), (pt.neg, "mean")),
        ((pt.betainc, "n", _ONE, _P), (pt.neg, (pt.mul, "n", (pt.softplus, (pt.neg, "x"))))),
        ((pt.betainc, "n", _ONE, "p"), (pt.mul, "n", (pt.log, "p"))),
    ]
]


def frozen(outputs: Sequence[Variable]) -> list[Variable]:
    """A copy of the graph with each shared variable's present value in its place."""
    shared = [v for v in graph_inputs(outputs) if isinstance(v, SharedVariable) and hasattr(v.type, "dtype")]
    return clone_replace(list(outputs), {v: v.type.constant_type(v.type, v.get_value(), v.name) for v in shared})


def simplified(graph: Variable) -> Variable:
    """A numerically stable copy of the graph, ready to be batched, with its shapes and constant parts worked out."""
    return simplified_together([graph])[0]


def simplified_together(graphs: list[Variable], are_stable: bool = False) -> list[Variable]:
    """`simplified` for several graphs, whose common parts are rewritten once and stay shared.

    Pass `are_stable` for graphs that are numerically stable already, to skip the slow rewrites that make them so.
    """
    clone = FunctionGraph(outputs=graphs, features=[ShapeFeature()], clone=True, copy_inputs=False)
    in2out(_without_view).rewrite(clone)
    in2out(sparse_product_as_indexing, _ifelse_as_switch, _ONE_LOGISTIC_TERM).rewrite(clone)
    if not are_stable:
        clone = rewrite_pregrad(clone)
    in2out(*_LOG_CHANCES_OF_ZERO).rewrite(clone)
    return clone.outputs


def for_cheap_gradient(graph: Variable) -> Variable:
    """A copy of the graph in which each log-sum-exp is written out, so that its gradient reuses its exponentials.

    PyTensor's own gradient computes them twice more, which is most of the cost of a mixture's.
    """
    clone = FunctionGraph(outputs=[graph], clone=True, copy_inputs=False)
    in2out(_written_out_log_sum_exp).rewrite(clone)
    return clone.outputs[0]


def vectorised(outputs: Sequence[Variable], batches: dict[Variable, Variable]) -> list[Variable]:
    """The graph for a batch of inputs. `batches` maps each input to a version of it with extra leading axes.

    A member of the batch with invalid parameters gets a log density of −inf, and does not affect the others. An output
    that depends on none of these inputs gets no batch axes.
    """
    graph = FunctionGraph(outputs=list(outputs), clone=True, copy_inputs=False)
    in2out(sparse_product_as_indexing, _ifelse_as_switch).rewrite(graph)
    in2out(local_check_parameter_to_ninf_switch, _known_shape, _aligned_indices).rewrite(graph)
    # A shape that is repeated for each member of a batch makes the Ops that read it loop in Python. These rewrites
    # undo that for the batches that the graph has already, and the loop below avoids it for the new one.
    in2out(local_subtensor_of_alloc, local_elemwise_alloc, local_blockwise_alloc_inputs).rewrite(graph)
    batched = dict(batches)
    for node in toposort(graph.outputs, blockers=batches):
        inputs = [batched.get(v, v) for v in node.inputs]
        if inputs != node.inputs:
            batched.update(zip(node.outputs, _batched_outputs(node, inputs)))
    return [batched.get(v, v) for v in graph.outputs]


def _batched_outputs(node: Apply, inputs: list[Variable]) -> list[Variable]:
    """The outputs of one node when it is given these inputs, some of which have batch axes."""
    if isinstance(node.op, Shape):  # All members of a batch have the same shape, so it gets no batch axes.
        n_batch_axes = inputs[0].ndim - node.inputs[0].ndim
        return [inputs[0].shape[n_batch_axes:]]
    new = _vectorize_node(node.op, node, *inputs)
    outputs = []
    for old, output in zip(node.outputs, new.outputs if isinstance(new, Apply) else new):
        # Some Ops, such as Reshape, forget which of several batch axes have length 1, so we state that again.
        if getattr(output, "ndim", 0) - getattr(old, "ndim", 0) > 1:
            shape = batch_shape(v.type.shape[: v.ndim - w.ndim] for v, w in zip(inputs, node.inputs) if v is not w)
            if 1 in shape:
                output = pt.specify_shape(output, (*shape, *[None] * old.ndim))
        outputs.append(output)
    return outputs


# This is private to PyTensor, but it is the only way to tell PyTensor how to batch an Op of our own.
register_batching = _vectorize_node.register


def batch_shape(shapes: Iterable[tuple[int | None, ...]]) -> tuple[int | None, ...]:
    """The static shape to which batch axes broadcast: 1 where all of them have length 1, and otherwise unknown."""
    # The 2 stands for any length other than 1, including an unknown one.
    lengths = np.broadcast_shapes(*(tuple(1 if n == 1 else 2 for n in shape) for shape in shapes))
    return tuple(1 if n == 1 else None for n in lengths)


class _SharedGradient(ViewOp):
    """The identity, whose gradient is computed once however many parameters need it.

    In a mixture, that gradient is each component's share of each row's density. PyTensor's rewrites would otherwise
    merge its factors into the product for each parameter in turn, and so compute it several times over.
    """

    def pullback(self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Sequence[Variable]) -> list:
        return [self(cotangents[0])]


@node_rewriter([LogSumExp])
def _written_out_log_sum_exp(graph: FunctionGraph, node: Apply) -> list[Variable]:
    """Replace log Σ exp(x) by m + log Σ exp(x − m) for m = max x. That holds for any m, so m needs no gradient."""
    (x,) = node.inputs
    axis = node.op.axis
    largest = disconnected_grad(x.max(axis=axis, keepdims=True, initial=-np.inf))
    shift = pt.where(pt.isinf(largest), 0, largest)
    total = pt.exp(_SharedGradient()(x) - shift).sum(axis=axis)
    # PyTensor would recognise log(total), and turn it back. No precision is lost this way, since the largest term is 1.
    return [pt.log1p(total - 1) + shift.squeeze(axis)]


@node_rewriter([ViewOp])
def _without_view(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Drop the identity by which PyMC names a `Deterministic`, since it hides a pair such as log(exp(x)).

    Its subclasses, such as the one that stops a gradient, have a purpose and are kept.
    """
    return list(node.inputs) if type(node.op) is ViewOp else None


@node_rewriter([IfElse])
def _ifelse_as_switch(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Replace `ifelse` by `switch`, which computes both branches, since members of a batch may take different ones."""
    condition, *branches = node.inputs
    if_true = branches[: node.op.n_outs]
    if_false = branches[node.op.n_outs :]
    (known,) = constant_fold([condition], raise_not_constant=False)
    if not isinstance(known, Variable):
        return if_true if known else if_false
    if any(a.type.broadcastable != b.type.broadcastable for a, b in zip(if_true, if_false)):
        return None  # A switch would broadcast the shorter branch, and so change its shape.
    return [pt.switch(condition, a, b) for a, b in zip(if_true, if_false)]


@node_rewriter([AdvancedIncSubtensor])
def _aligned_indices(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Give all the integer indices in ``x[i[:, None], j].inc(y)`` the same number of axes.

    When PyTensor batches such an update, it would otherwise pad j on the wrong side and write to the wrong cells.
    """
    x, y, *indices = node.inputs
    ndim = max((index.ndim for index in indices if index.dtype != "bool"), default=0)
    padded = [pt.atleast_Nd(index, n=ndim) if index.ndim and index.dtype != "bool" else index for index in indices]
    return None if all(a.ndim == b.ndim for a, b in zip(padded, indices)) else [node.op(x, y, *padded)]


@node_rewriter([Shape])
def _known_shape(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Replace `x.shape` by a constant, if all its lengths are known before the graph is run."""
    shape = node.inputs[0].type.shape
    return None if None in shape else [pt.constant(np.array(shape, np.int64))]
