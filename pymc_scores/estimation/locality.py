"""Find all the full conditionals of a log density at once, from the structure of its PyTensor graph.

The full conditional of coordinate i is the log density as a function of that coordinate alone. Evaluating the whole
density once for each of n coordinates would cost n² operations. But a Markov field such as ``b * (v[1:] *
v[:-1]).sum()`` is a weighted sum of small terms, and each coordinate appears in only a few of them.

In that example the *term* is the array ``v[1:] * v[:-1]``, and its *weight* is b. The term is an elementwise function
of two *slots*, ``v[1:]`` and ``v[:-1]``. A slot is a shifted, indexed or transformed copy of the data, each of whose
elements reads one coordinate. We put trial values into one slot at a time, and add each element of the resulting term
to the coordinate that the slot reads there. This gives every conditional at a small multiple of the cost of the
density.

A variable of the graph is called *moving* if its value changes with the data.
"""

from collections.abc import Iterator

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.pad import Pad
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, IncSubtensor, Subtensor

from pymc_scores.graph.operations import dependents, operation, read_inputs

MAX_SLOTS = 16  # The cost of a term grows with the square of its number of slots, so a term with more is not split.
PADDING = -1  # The coordinate that is recorded for an element of a slot that holds a constant, and reads no data.


class _NotLocal(Exception):
    """A term is not an elementwise function of a few slots."""


class LocalTerms:
    """A log density of the data `value`, split into terms where its graph allows.

    Attributes
    ----------
    terms
        A list of (term, weight, slots), or None if the graph does not have this form.
    reads
        For each slot, an integer array of its shape: the position in the flattened data that each element reads.
    identity
        That array for the data themselves.
    moving
        The variables of the graph that change with the data.
    elementwise
        Whether each entry of the log density reads only the value at its own position in the data.
    """

    def __init__(self, log_density: TensorVariable, value: TensorVariable) -> None:
        self.value = value
        self.moving = dependents(log_density, value)
        self.identity = pt.arange(value.size).reshape(value.shape)
        if value.ndim > 0:
            self.identity = pt.specify_shape(self.identity, value.type.shape)
        self.reads: dict[Variable, TensorVariable] = {value: self.identity}
        for node in toposort([log_density], blockers=[value]):
            if node.outputs[0] in self.moving:
                self._record_if_slot(node)
        self.elementwise = self.reads.get(log_density) is self.identity
        self.terms: list[tuple[TensorVariable, TensorVariable, list[Variable]]] | None
        try:
            split = list(self._split(log_density, pt.ones(log_density.shape, "float64")))
            self.terms = [(term, weight, self._slots(term)) for term, weight in split]
        except _NotLocal:
            self.terms = None

    def conditional(self, trial: TensorVariable) -> TensorVariable:
        """For each i, the sum of the terms that read coordinate i, with that coordinate alone set to ``trial[i]``.

        This is the log of its full conditional density, up to a constant. `trial` and the result have the data's shape.
        """
        assert self.terms is not None
        total = pt.zeros(self.value.shape, "float64")
        at_trial = {self.value: trial}
        for term, weight, slots in self.terms:
            for position, slot in enumerate(slots):
                index = self.reads[slot]
                changed = {slot: self._rebuild(slot, at_trial)}
                if len(slots) == 1 and index is self.identity:
                    # Each element of the term is already at the place of its coordinate.
                    total += weight * self._rebuild(term, changed)
                    continue
                # Where two slots read the same coordinate, both must change. That element is counted under the first.
                counted = index >= 0  # This leaves out the padding.
                for other_position, other in enumerate(slots):
                    reads_same = pt.eq(self.reads[other], index)
                    if other is not slot:
                        changed[other] = pt.where(reads_same, self._rebuild(other, at_trial), other)
                    if other_position < position:
                        counted &= ~reads_same
                part = pt.where(counted, weight * self._rebuild(term, changed), 0.0)
                # Each element is added to the coordinate that it reads. Padding adds a zero to the first.
                target = pt.broadcast_to(pt.maximum(index, 0), part.shape).ravel()
                by_coordinate = pt.zeros([self.value.size], "float64")[target].inc(part.ravel())
                total += by_coordinate.reshape(total.shape)
        return pt.specify_shape(total, self.value.type.shape) if total.ndim else total

    def _record_if_slot(self, node: Apply) -> None:
        """Enter the node's output in `reads`, if it is a slot."""
        index = self._coordinates_read(node)
        if index is not None:
            self.reads[node.outputs[0]] = index

    def _moving_inputs(self, node: Apply) -> list[Variable]:
        """The node's inputs that change with the data, leaving out those of which it uses only the shape."""
        return [v for v in read_inputs(node) if v in self.moving]

    def _is_elementwise(self, node: Apply) -> bool:
        """Whether each element of the node's output depends only on the matching elements of its moving inputs."""
        table, *indices = node.inputs
        if isinstance(node.op, AdvancedSubtensor):
            # Looking discrete data up in a fixed table, as in table[v[1:], v[:-1]], is elementwise in the indices.
            return table not in self.moving and len(indices) == table.ndim == _advanced_axes(node)
        return isinstance(node.op, Elemwise | CheckAndRaise) and len(node.outputs) == 1

    def _rearranged_inputs(self, node: Apply) -> list[int]:
        """The positions of the inputs whose elements the node only rearranges, as by slicing, joining or padding.

        The list is empty if the node computes new values, or if the arrangement itself depends on the data.
        """
        op = node.op
        positions: list[int] = []
        if isinstance(op, Subtensor | AdvancedSubtensor | DimShuffle | Reshape | SpecifyShape | Alloc):
            positions = [0]
        elif isinstance(op, IncSubtensor | AdvancedIncSubtensor) and op.set_instead_of_inc:
            positions = [0, 1]  # These are the array and the values that are written into it.
        elif isinstance(op, Join | MakeVector):
            # A scalar input of a Join is its axis.
            positions = [i for i, var in enumerate(node.inputs) if var.ndim > 0 or isinstance(op, MakeVector)]
        elif isinstance(op, Pad) and op.pad_mode in ("constant", "edge", "wrap"):
            positions = [0, 2] if op.pad_mode == "constant" else [0]  # Input 2 is the constant to pad with.
        others = [var for i, var in enumerate(node.inputs) if i not in positions]
        return [] if any(var in self.moving for var in others) else positions

    def _coordinates_read(self, node: Apply) -> TensorVariable | None:
        """The coordinate that each element of the node's output reads, or None if that output is not a slot."""
        indices = {self.reads.get(var) for var in self._moving_inputs(node)}
        output = node.outputs[0]
        if None in indices:
            return None
        if self._is_elementwise(node):
            if len(indices) > 1:
                return None
            keeps_shape = self._moving_inputs(node)[0].type.broadcastable == output.type.broadcastable
            index = indices.pop()
            return index if keeps_shape else pt.broadcast_to(index, output.shape)
        positions = self._rearranged_inputs(node)
        if not positions:
            return None
        # Applying the same rearrangement to the inputs' coordinates gives those of the output.
        inputs = list(node.inputs)
        for i in positions:
            inputs[i] = self.reads[inputs[i]] if inputs[i] in self.moving else _padding(inputs[i])
        if isinstance(node.op, Pad):
            options = {"constant_values": PADDING} if node.op.pad_mode == "constant" else {}
            return pt.pad(inputs[0], inputs[1], mode=node.op.pad_mode, **options).astype("int64")
        return pt.stack(inputs) if isinstance(node.op, MakeVector) else node.op(*inputs)

    def _is_linear(self, node: Apply) -> bool:
        """Whether the node's output is linear in its moving inputs, apart from a constant."""
        op = operation(node)
        moving = self._moving_inputs(node)
        if isinstance(op, ps.Mul | Dot):
            return len(moving) == 1
        if isinstance(op, ps.TrueDiv):
            return node.inputs[1] not in self.moving
        if isinstance(op, ps.Switch):
            return node.inputs[0] not in self.moving
        return isinstance(op, ps.Add | ps.Sub | ps.Neg | ps.Identity | Sum) or bool(self._rearranged_inputs(node))

    def _split(self, var: Variable, weight: TensorVariable) -> Iterator[tuple[Variable, TensorVariable]]:
        """Pairs (term, its weight), such that their products sum to ``(weight * var).sum()``, up to a constant.

        The graph is followed down from `var` through its linear operations. What lies below those is a term.
        """
        node = var.owner
        if var in self.reads:
            yield var, weight
        elif isinstance(node.op, CheckAndRaise) or _is_cast_to_float(node):
            yield from self._split(node.inputs[0], weight)
        elif self._is_linear(node):
            for term, term_weight in self._weights_of_inputs(node, weight):
                yield from self._split(term, term_weight)
        elif isinstance(operation(node), Dot) and all(var.type.broadcastable[-2:]):
            # An inner product of two moving vectors, a row times a column, is the sum of their elementwise product.
            product = node.inputs[0] * node.inputs[1].mT
            transposed = product.owner.inputs[1]
            self.moving.update([product, transposed])
            self._record_if_slot(transposed.owner)
            yield product, weight
        else:
            yield var, weight

    def _weights_of_inputs(self, node: Apply, weight: TensorVariable) -> Iterator[tuple[Variable, TensorVariable]]:
        """Each moving input of a linear node with its weight, which is the gradient of ``(weight * output).sum()``."""
        # The node is applied again to stand-ins that are floats, since no gradient passes through an integer or a
        # boolean, such as v[1:] == v[:-1].
        stand_ins = {var: pt.cast(var, "float64").type() for var in self._moving_inputs(node)}
        inputs = [stand_ins.get(var, var) for var in node.inputs]
        if isinstance(node.op, Sum):
            output = inputs[0].sum(node.op.axis)
        elif isinstance(node.op, MakeVector):
            output = pt.stack(inputs)
        else:
            output = node.op(*inputs)
        weights = pt.grad(None, list(stand_ins.values()), known_grads={output: _like(weight, output)})
        originals = {stand_in: pt.cast(var, "float64") for var, stand_in in stand_ins.items()}
        return zip(stand_ins, graph_replace(weights, originals, strict=False))

    def _slots(self, term: Variable) -> list[Variable]:
        """The slots of which a term is an elementwise function. Raises `_NotLocal` if it is none, or has too many."""
        if term in self.reads:
            return [term]
        if not self._is_elementwise(term.owner):
            raise _NotLocal
        found = []
        for var in self._moving_inputs(term.owner):
            found += self._slots(var)
        slots = list(dict.fromkeys(found))
        if len(slots) > MAX_SLOTS:
            raise _NotLocal
        return slots

    def _rebuild(self, var: Variable, changed: dict[Variable, Variable]) -> TensorVariable:
        """The graph of `var`, with the replacements in `changed` made among its ancestors.

        Inputs that give only a shape keep reading the original data, and runtime checks on the way are dropped. Each
        variable that is rebuilt is added to `changed`, so that it is built only once.
        """
        if var in self.moving and var not in changed:
            node = var.owner
            moving = self._moving_inputs(var.owner)
            inputs = [self._rebuild(v, changed) if v in moving else v for v in node.inputs]
            changed[var] = inputs[0] if isinstance(node.op, CheckAndRaise) else node.op(*inputs)
        return changed.get(var, var)


def _advanced_axes(node: Apply) -> int:
    """The number of axes that an indexing node indexes by arrays, and not by slices."""
    return sum(not isinstance(entry, slice) for entry in node.op.idx_list)


def _is_cast_to_float(node: Apply) -> bool:
    return isinstance(operation(node), ps.Cast) and node.outputs[0].dtype.startswith("float")


def _padding(var: TensorVariable) -> TensorVariable:
    return pt.full_like(var, PADDING, dtype="int64")


def _like(weight: TensorVariable, output: TensorVariable) -> TensorVariable:
    """`weight` with the shape of `output`, and with the same axes marked as broadcastable."""
    return weight + pt.zeros_like(output)
